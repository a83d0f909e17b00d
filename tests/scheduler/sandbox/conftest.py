"""All protected paths are in the temporary directory, which is writable in the sandbox: the worst case."""

import os
import shutil
import subprocess

import pytest

from tests.support.repos import Repo, wait_for_idle_task
from tests.support.scripted_agents import ScriptedAgent, wait_for_status


@pytest.fixture(scope="session")
def bubblewrap():
    """Return the bwrap path. The bot's probe is not used, so tests fail if it misses a working bubblewrap."""
    if not (program := shutil.which("bwrap")):
        assert not os.environ.get("EXPECT_BUBBLEWRAP"), "bubblewrap should have been installed."
        pytest.skip("bubblewrap is not installed")
    command = [program, "--unshare-user", "--unshare-pid", "--ro-bind", "/", "/", "--proc", "/proc", "true"]
    if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
        pytest.skip(f"bubblewrap does not work here: {result.stderr.strip()}")
    return program


@pytest.fixture(autouse=True)
def user_home(tmp_path, monkeypatch, _isolated_environment):
    """The home directory of the bot's user."""
    (home := tmp_path / "user").mkdir()
    monkeypatch.setenv("HOME", str(home))
    for name in ("GIT_CONFIG_GLOBAL", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name)
    return home


@pytest.fixture
def repo(tmp_path):
    return Repo.create(tmp_path / "src" / "app", {"notes.txt": "one\n"})


@pytest.fixture
def board(bubblewrap, new_board, repo):
    return new_board(projects=repo.build_settings())


@pytest.fixture
def run_slice():
    """`run_slice(board, command)` returns the slice once it has no pending action."""
    return lambda board, command, **params: wait_for_idle_task(
        board.owner, board.owner("add", title="Run it", run=command, **params)["id"]
    )


@pytest.fixture
def run_agent(bubblewrap, new_board, repo, tmp_path):
    """`run_agent(step)` returns the board and the slice that the agent worked on."""

    def run_step(step, **settings):
        agent = ScriptedAgent(tmp_path / "coder", "work", step)
        options = {"projects": repo.build_settings()} | settings
        board = new_board(agents={"coder": agent.settings}, **options)
        task_id = board.owner("add", title="The work", proves=["test -e done.txt"])["id"]
        return board, wait_for_status(board.owner, task_id, "completed", "blocked", "errored", "review")

    return run_step
