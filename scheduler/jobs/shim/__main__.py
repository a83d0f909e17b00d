"""The shim's event loop. It starts in the jobs directory, with the bot's socket as standard input."""

import ctypes
import errno
import json
import math
import os
import resource
import selectors
import signal
import sys
import time
from contextlib import suppress
from functools import partial

from crewboard.scheduler.jobs.shim.process import SupervisedProcess, build_start_failure_event
from crewboard.scheduler.jobs.shim.protocol import STATUS_PIPE_NAME, SpawnRequest, StatusEvent, StatusFile

_REQUEST_DESCRIPTOR = 0
_READ_BYTES = 1 << 16
_MIN_OPEN_FILE_LIMIT = 4096
_PR_SET_CHILD_SUBREAPER = 36
_MAX_SLEEP_SECONDS = 3600


class Shim:
    def __init__(self) -> None:
        self._environment = dict(os.environ)
        self._processes: list[SupervisedProcess] = []
        self._request_buffer = bytearray()
        # Opened read-write, so that it neither blocks nor raises EPIPE while no bot is running.
        self._status_pipe = os.open(STATUS_PIPE_NAME, os.O_RDWR | os.O_NONBLOCK)
        self._signal_pipe, wakeup_descriptor = os.pipe()
        os.set_blocking(wakeup_descriptor, False)
        signal.set_wakeup_fd(wakeup_descriptor, warn_on_full_buffer=False)
        # Handled rather than ignored, because jobs would inherit SIG_IGN.
        # Signals that stop the bot must not stop the shim.
        for signal_number in (signal.SIGCHLD, signal.SIGUSR1, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(signal_number, lambda signal_number, frame: None)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._signal_pipe, selectors.EVENT_READ, self._handle_signals)
        self._selector.register(_REQUEST_DESCRIPTOR, selectors.EVENT_READ, self._read_requests)

    def run_event_loop(self) -> None:
        """Run until the bot has disconnected, every job has ended and all output pipes are closed."""
        wake_at = math.inf
        while self._processes or len(self._selector.get_map()) > 1:
            for key, _ in self._selector.select(min(wake_at - time.monotonic(), _MAX_SLEEP_SECONDS)):
                key.data()
            deadlines = {
                supervised: deadline
                for supervised in self._processes
                if (deadline := supervised.poll_state()) is not None
            }
            self._processes = list(deadlines)
            wake_at = min(deadlines.values(), default=math.inf)

    def _read_requests(self) -> None:
        try:
            received = os.read(_REQUEST_DESCRIPTOR, _READ_BYTES)
        except ConnectionError:
            received = b""
        if not received:
            self._selector.unregister(_REQUEST_DESCRIPTOR)
            for supervised in self._processes:
                supervised.handle_disconnect()
        *lines, self._request_buffer = (self._request_buffer + received).split(b"\n")
        for line in lines:
            self._handle_spawn_request(json.loads(line))

    def _handle_spawn_request(self, request: SpawnRequest) -> None:
        try:
            status_file = StatusFile.try_claim(request["stem"])
        except OSError as error:
            is_disk_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            failure_event: StatusEvent = (
                {"disk_full": True} if is_disk_full else build_start_failure_event(error)
            )
            self._send_status({"stem": request["stem"], **failure_event})
            return
        if status_file:
            supervised = SupervisedProcess(request, status_file, self._send_status)
            self._processes.append(supervised)
            supervised.start_process(self._environment)
            if supervised.output_descriptor is not None:
                self._selector.register(
                    supervised.output_descriptor, selectors.EVENT_READ, partial(self._read_output, supervised)
                )

    def _read_output(self, supervised: SupervisedProcess) -> None:
        assert supervised.output_descriptor is not None
        with suppress(BlockingIOError):
            if data := os.read(supervised.output_descriptor, _READ_BYTES):
                supervised.handle_output(data)
            else:
                self._selector.unregister(supervised.output_descriptor)
                os.close(supervised.output_descriptor)
                supervised.output_descriptor = None

    def _handle_signals(self) -> None:
        signal_numbers = os.read(self._signal_pipe, _READ_BYTES)
        with suppress(ChildProcessError):
            while (wait_result := os.waitpid(-1, os.WNOHANG))[0]:
                pid, wait_status = wait_result
                for supervised in self._processes:
                    if supervised.process and supervised.process.pid == pid:
                        supervised.record_exit(wait_status)
        if signal.SIGUSR1 in signal_numbers:
            for supervised in self._processes:
                supervised.stop_if_requested()

    def _send_status(self, event: StatusEvent) -> None:
        # The pipe fills up while no bot is running. The next bot reads the status files instead.
        with suppress(BlockingIOError):
            os.write(self._status_pipe, json.dumps(event).encode() + b"\n")


def main() -> None:
    # Detach from the bot, so that stopping the bot's process tree does not stop the jobs.
    if os.fork():
        os._exit(0)
    if sys.platform == "linux":
        # In a container with no init, a job's orphans would never be reaped and its process group would never empty.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # Each job uses four descriptors here, and the default limit on macOS is 256.
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, _MIN_OPEN_FILE_LIMIT), hard_limit))
    Shim().run_event_loop()


if __name__ == "__main__":
    main()
