"""The sandbox's init process: start the command, forward stop signals, and report the real exit status.

bubblewrap exits 1 if it cannot start, like a failed check, and converts a signal to an exit code. This process
therefore writes one line to the socket named by STATUS_VARIABLE before the command starts, and the wait status
afterwards.

It runs as a script without site-packages and imports only built-in modules (`posix`, not `os`), since its startup
time delays every job. A stored wrapper names this file and the interpreter of the release that built it, so keep the
path, and use no syntax newer than Python 3.11.
"""

import posix
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
else:
    # The same functions without the enums, whose import takes as long as bubblewrap's startup.
    import _signal as signal

STATUS_VARIABLE = "CREWBOARD_STATUS_FD"
# The delay before escalating to the next signal.
GRACE_SECONDS = 5
_NOT_EXECUTABLE_EXIT_CODE = 127
_ALL_OTHER_PROCESSES = -1


def main(argv: list[str]) -> None:
    if posix.getpid() != 1:
        sys.exit("This script signals every visible process, so it must run as PID 1 of a sandbox.")
    status_variable = posix.environ.pop(STATUS_VARIABLE.encode(), None)
    status_descriptor = int(status_variable) if status_variable else posix.open("/dev/null", posix.O_WRONLY)
    posix.set_inheritable(status_descriptor, False)
    is_stopping = False

    def terminate_processes(*_: object) -> None:
        nonlocal is_stopping
        if not is_stopping:
            is_stopping = True
            _forward_signal(signal.SIGTERM, _ALL_OTHER_PROCESSES)

    def interrupt_command(*_: object) -> None:
        _forward_signal(signal.SIGINT, -command_pid)

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGINT])
    signal.signal(signal.SIGINT, interrupt_command)
    posix.write(status_descriptor, b"started\n")
    command_pid = _spawn_command(argv, status_descriptor)
    signal.signal(signal.SIGTERM, terminate_processes)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM, signal.SIGINT])

    while (wait_result := posix.wait())[0] != command_pid:
        pass
    exit_code = posix.waitstatus_to_exitcode(wait_result[1])

    def exit_sandbox(*_: object) -> None:
        """Exit, after which the kernel kills all remaining processes in the namespace."""
        posix._exit(exit_code if exit_code >= 0 else 128 - exit_code)

    signal.signal(signal.SIGALRM, exit_sandbox)
    signal.alarm(GRACE_SECONDS)
    try:
        posix.write(status_descriptor, b"%d\n" % wait_result[1])
        terminate_processes()
        while True:
            posix.wait()
    finally:
        exit_sandbox()


def _forward_signal(signal_number: int, target_pid: int) -> None:
    try:
        posix.kill(target_pid, signal_number)
        posix.kill(target_pid, signal.SIGCONT)
    except ProcessLookupError:
        return


def _spawn_command(argv: list[str], status_descriptor: int) -> int:
    # Python ignores these signals, and the command would inherit that.
    ignored_signals = (signal.SIGPIPE, signal.SIGXFSZ)
    try:
        # A Python built for old systems, such as conda's, does not support `setsid` here. A job has no terminal anyway.
        return posix.posix_spawnp(
            argv[0], argv, posix.environ, setpgroup=0, setsigdef=ignored_signals, setsigmask=()
        )
    except OSError as error:
        print(f"{argv[0]}: {error.strerror}", file=sys.stderr)
        posix.write(status_descriptor, b"%d\n" % (_NOT_EXECUTABLE_EXIT_CODE << 8))
        sys.exit(_NOT_EXECUTABLE_EXIT_CODE)


if __name__ == "__main__":
    main(sys.argv[1:])
