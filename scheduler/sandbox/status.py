"""The parent's end of the socket on which a sandbox's init process reports its status."""

import os
import socket
from collections.abc import Sequence
from contextlib import suppress

from crewboard.scheduler.sandbox import init

_READ_BYTES = 1 << 16


def is_sandboxed(argv: Sequence[str]) -> bool:
    return init.__file__ in argv


class StatusSocket:
    """Start the wrapper with `environment` and `child_descriptor`, then close that descriptor."""

    def __init__(self) -> None:
        self._socket, child_socket = socket.socketpair()
        self._socket.setblocking(False)
        self.child_descriptor = child_socket.detach()
        self.environment = {init.STATUS_VARIABLE: str(self.child_descriptor)}
        self._received = b""

    def has_started(self) -> bool:
        return bool(self._read_status())

    def get_returncode(self) -> int | None:
        """Return the command's own exit code, negative for a signal, or None if the sandbox itself was killed."""
        with suppress(ValueError, IndexError, OverflowError):
            return os.waitstatus_to_exitcode(int(self._read_status().split()[-1]))
        return None

    def close(self) -> None:
        self._socket.close()

    def _read_status(self) -> bytes:
        with suppress(BlockingIOError, ConnectionError):
            self._received += self._socket.recv(_READ_BYTES)
        return self._received
