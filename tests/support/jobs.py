"""Helpers that block and release job commands, and inspect their processes."""

import json
import queue
import shlex
import subprocess
import threading
from contextlib import contextmanager, suppress

import psutil

from tests.support.clients import CREWBOARD
from tests.support.wait_utils import ACTIVE_BARRIERS, TIMEOUT_SECONDS, wait_until


class JobBarrier:
    """`wait_command` is shell code that blocks until `release()`, or for two minutes if the test fails."""

    def __init__(self, path):
        self._lock_path = path
        path.touch()
        ACTIVE_BARRIERS.append(self)
        self.wait_command = f"while [ -e {shlex.quote(str(path))} -a $SECONDS -lt 120 ]; do sleep 0.05; done"

    def release(self):
        self._lock_path.unlink(missing_ok=True)


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def wait_for_pid_file(path):
    """Return the pid that a job writes to `path`."""
    return int(wait_until(lambda: path.exists() and path.read_text().strip(), f"a pid in {path.name}"))


def enqueue_job(board, command, **params):
    """Enqueue `command` as the owner and return the job id.

    By default it runs in the board's directory, with no retries.
    """
    defaults = {"cwd": str(board.directory), "max_retries": 0}
    return board.owner("job enqueue", command=command, **defaults | params)["id"]


def run_job(board, command, **params):
    return board.owner("job wait", id=enqueue_job(board, command, **params))


def get_job_log(board, job_id, **params):
    return board.owner("job logs", id=job_id, **params)["text"]


def wait_for_job_status(board, job_id, status):
    return wait_until(
        lambda: (job := board.owner("job inspect", id=job_id))["status"] == status and job, status
    )


class OutputReader:
    """Reads a process's stdout line by line as it is written."""

    def __init__(self, process):
        self.process, self._lines = process, queue.SimpleQueue()
        threading.Thread(
            target=lambda: [*map(self._lines.put, process.stdout), self._lines.put("")], daemon=True
        ).start()

    def read_line(self):
        return self._lines.get(timeout=TIMEOUT_SECONDS)

    def read_json(self):
        return json.loads(self.read_line())

    def read_until_exit(self):
        return "".join(iter(self.read_line, "")), self.process.wait(TIMEOUT_SECONDS)


@contextmanager
def stream_cli_output(client, *arguments):
    """Run the CLI in the background and yield its output. The block starts once the bot has responded."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [CREWBOARD, *arguments, "--verbose"]
    with subprocess.Popen(command, env=client.environment, text=True, **pipes) as process:
        try:
            assert "-> 200" in process.stderr.readline()
            yield OutputReader(process)
        finally:
            process.kill()
