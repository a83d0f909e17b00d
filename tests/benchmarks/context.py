"""The context passed to each benchmark row: the installed wheel, empty homes and running bots."""

import json
import os
import shutil
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

from crewboard.bot.home import Home
from tests.benchmarks import boards, peers

ROOT = Path(__file__).parents[2]


def install_wheel(scratch):
    # Build from a copy, because setuptools would package files that an earlier build left in build/.
    source = shutil.copytree(ROOT, scratch / "source", ignore=shutil.ignore_patterns(".*", "build", "tests"))
    subprocess.run([peers.UV, "build", "--quiet", "--wheel", "--out-dir", scratch, source], check=True)
    wheel = next(scratch.glob("*.whl"))
    peers.install_in_new_venv(
        scratch / "venv", "--constraint", ROOT / "constraints.txt", f"{wheel}[postgres]"
    )


class BenchmarkContext:
    def __init__(self, scratch):
        self.scratch = scratch
        self.python = scratch / "venv/bin/python"
        self.crewboard = scratch / "venv/bin/crewboard"

    def create_environment(self, **variables):
        """Return clean environment variables whose HOME is a new, empty directory."""
        home = tempfile.mkdtemp(dir=self.scratch)
        return {"HOME": home, "PATH": os.defpath, "LANG": "C.UTF-8", "TZ": "UTC"} | variables

    @contextmanager
    def run_bot(self, tasks=0, **settings):
        """Run `crewboard run` on a board with `tasks` tasks. `server__port=0` sets `port` in [server]."""
        settings = {"server__port": 0} | settings
        environment = self.create_environment(
            **{f"CREWBOARD_{k.upper()}": str(v) for k, v in settings.items()}
        )
        home = Home(Path(environment["HOME"]) / ".crewboard")
        home.create_directories()
        if tasks:
            boards.copy_store(tasks, home.store_path)
        with run_process([self.crewboard, "run"], environment) as process:
            wait_until(home.address_path.exists, process)
            yield RunningBot(
                process, home, environment, home.address_path.read_text(), home.owner_token_path.read_text()
            )
        shutil.rmtree(environment["HOME"])


@dataclass
class RunningBot:
    process: subprocess.Popen
    home: Home
    # The CLI authenticates as the owner in this environment.
    environment: dict
    url: str
    token: str

    def call_api(self, method, path, **body):
        """Send one REST request as the owner, assert that it succeeds, and return its data."""
        with closing(HTTPConnection(self.url.removeprefix("http://"))) as connection:
            connection.request(method, path, json.dumps(body), {"Authorization": f"Bearer {self.token}"})
            response = json.load(connection.getresponse())
        assert response["ok"], response
        return response["data"]

    def issue_token(self, member):
        """Issue and return a token for `member`."""
        return self.call_api("POST", f"/api/members/{member}/token")["token"]


@contextmanager
def run_process(command, environment, **options):
    """Run `command` for the duration of the block. Attach its stderr to any exception that the block raises."""
    with (
        tempfile.TemporaryFile("w+") as stderr_file,
        subprocess.Popen(
            command,
            env=environment,
            cwd=environment["HOME"],
            stdout=subprocess.DEVNULL,
            stderr=stderr_file,
            **options,
        ) as process,
    ):
        try:
            yield process
        except Exception as error:
            stderr_file.seek(0)
            error.add_note(f"stderr of {command[0]}: {stderr_file.read()[-2000:]}")
            raise
        finally:
            process.terminate()


def wait_until(condition, process):
    deadline = time.monotonic() + 60
    while not condition():
        assert process.poll() is None, f"{process.args} exited with status {process.returncode}."
        assert time.monotonic() < deadline, f"{process.args} was not ready within 60 s."
        time.sleep(0.02)
