"""Runs the real `crewboard worker` as a process with its own home directory and clone."""

import signal

import tomlkit

from tests.support.clients import build_clean_environment
from tests.support.forks import ForkedProcess
from tests.support.wait_utils import TIMEOUT_SECONDS, wait_until


class RemoteWorker:
    """A worker process. Keyword arguments are its settings."""

    process = None

    def __init__(self, directory, token, url, **settings):
        self.home = directory / "home"
        self.home.mkdir(parents=True)
        (self.home / "config.toml").write_text(tomlkit.dumps(settings))
        self.environment = build_clean_environment(
            directory, CREWBOARD_HOME=str(self.home), CREWBOARD_TOKEN=token, CREWBOARD_URL=url
        )
        self._output_path = directory / "output"
        self._output_path.touch()

    @property
    def output(self):
        """The combined output of every start."""
        return self._output_path.read_text()

    def spawn_process(self, *arguments):
        self.process = ForkedProcess(["worker", *arguments], self.environment, self._output_path)
        return self

    def start(self, *arguments):
        registration_count = self.output.count("Working for")
        self.spawn_process(*arguments)
        wait_until(
            lambda: self.output.count("Working for") > registration_count or not self.is_alive(),
            "the worker to register",
        )
        assert self.is_alive(), self.output
        return self

    def wait_for_output(self, fragment):
        wait_until(lambda: fragment in self.output, f"the worker to print “{fragment}”")

    def is_alive(self):
        return self.process is not None and self.process.poll() is None

    def wait_for_exit(self):
        return self.process.wait(TIMEOUT_SECONDS)

    def stop(self, signal_number=signal.SIGTERM):
        self.process.send_signal(signal_number)
        return self.wait_for_exit()

    def kill(self):
        if self.is_alive():
            self.stop(signal.SIGKILL)


def get_worker_state(client, name):
    return next((worker for worker in client("status")["workers"] if worker["name"] == name), {"state": None})


def wait_for_worker_state(client, name, state):
    wait_until(lambda: get_worker_state(client, name)["state"] == state, f"the worker {name} to be {state}")
