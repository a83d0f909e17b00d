"""The protocol between the bot and a shim. A shim may outlive an upgrade, so file names and keys never change.

Requests are sent over a socket as JSON lines. Status events are appended to the try's status file, and repeated on
a named pipe that the currently running bot reads. A try's files share a path prefix, such as `j12-3fa9c1d0/1`.
"""

import fcntl
import json
import os
from contextlib import suppress
from typing import TypedDict

from crewboard.scheduler.jobs.shim.log_writer import open_private_file

STATUS_PIPE_NAME = "reports"
# The shim's own stdout and stderr.
SHIM_LOG_NAME = "keeper.log"
# The shim holds a lock on this file while it supervises the try.
STATUS_FILE_SUFFIX = ".record"
# The bot creates this file and sends SIGUSR1 to the shim.
STOP_FILE_SUFFIX = ".stop"
# A job with this environment variable is stopped with SIGINT before SIGTERM.
INTERRUPT_FIRST_VARIABLE = "CREWBOARD_INTERRUPT_FIRST"


class SpawnRequest(TypedDict):
    # The try's path prefix.
    stem: str
    argv: list[str]
    cwd: str
    env: dict[str, str]
    stdin_text: str | None
    stdin_file: str | None
    # The maximum run time, and the maximum time without output, in seconds.
    timeout: float | None
    silence: float | None
    # In bytes.
    log_limit: int
    # Whether to terminate the rest of the process group once the command has exited.
    stop_leftovers: bool
    # A remote worker's agent must stop spending once its lease is no longer renewed.
    stop_if_orphaned: bool


class StatusEvent(TypedDict, total=False):
    # The try's path prefix.
    stem: str
    # The shim's PID.
    keeper: int
    pid: int
    started: float
    # The log has new output.
    output: bool
    # The status file could not be written, so the try has not started and must be requested again.
    disk_full: bool
    ended: float
    outcome: str
    exit_code: int
    signal: int
    error: str


class StatusFile:
    """A try's status file, open for writing. Its lock tells the bot that a shim still supervises the try."""

    def __init__(self, path_prefix: str) -> None:
        with suppress(FileExistsError):
            os.mkdir(path_prefix.partition("/")[0], 0o700)  # noqa: PTH102
        self._descriptor = open_private_file(path_prefix + STATUS_FILE_SUFFIX)

    @classmethod
    def try_claim(cls, path_prefix: str) -> StatusFile | None:
        """Lock and return the try's status file, or None if it is already claimed, so a duplicate request runs once."""
        status_file = cls(path_prefix)
        try:
            fcntl.flock(status_file._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.fstat(status_file._descriptor).st_size:
                status_file.write({"keeper": os.getpid()})
                return status_file
        except BlockingIOError:
            pass
        except OSError:
            status_file.close()
            raise
        status_file.close()
        return None

    def write(self, event: StatusEvent) -> None:
        # The newline comes first, so that a line truncated by a full disk does not corrupt the next one.
        line = b"\n" + json.dumps(event).encode()
        while line:
            line = line[os.write(self._descriptor, line) :]

    def close(self) -> None:
        os.close(self._descriptor)
