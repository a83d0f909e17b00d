"""Several peers contact external servers, so the whole benchmark runs in a loopback-only namespace.

Isolating each command separately would add the cost of isolation to the peers' times only.
"""

import fcntl
import os
import shutil
import socket
import struct
import subprocess

_SET_INTERFACE_FLAGS = 0x8914
_INTERFACE_UP_FLAG = 1


def wrap_in_network_namespace(command):
    """Return `command` wrapped to run in its own network namespace, if the host permits one."""
    unshare = ["unshare", "--net", *(["--map-current-user", "--keep-caps"] if os.geteuid() else [])]
    is_permitted = shutil.which("unshare") and not subprocess.call(
        [*unshare, "true"], stderr=subprocess.DEVNULL
    )
    return [*unshare, "env", "CREWBOARD_BENCH_ISOLATED=1", *command] if is_permitted else command


def is_isolated():
    return "CREWBOARD_BENCH_ISOLATED" in os.environ


def enable_loopback():
    """Bring up the loopback interface, which is down in a new namespace."""
    if is_isolated():
        with socket.socket() as control_socket:
            fcntl.ioctl(
                control_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _INTERFACE_UP_FLAG)
            )
