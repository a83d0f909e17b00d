"""Runs `crewboard ...` in a process forked after the imports, which take longer than most tests."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

from crewboard.bot.cli import main

_FORKSERVER_CONTEXT = multiprocessing.get_context("forkserver")
_FORKSERVER_CONTEXT.set_forkserver_preload(["pytest", "tests.support.preloaded"])


class ForkedProcess:
    """A substitute for `subprocess.Popen`. It is a session leader and appends its output to `output`."""

    def __init__(self, arguments, environment, output, entry_point=main):
        self.args = arguments
        self._process = _FORKSERVER_CONTEXT.Process(
            target=_run_child, args=(entry_point, arguments, environment, output)
        )
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def send_signal(self, signal_number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal_number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _run_child(entry_point, arguments, environment, output):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    time.tzset()
    output_fd = os.open(output, os.O_WRONLY | os.O_APPEND)
    for stream_fd in (1, 2):
        os.dup2(output_fd, stream_fd)
    sys.exit(entry_point(arguments))
