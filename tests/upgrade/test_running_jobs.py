"""Jobs that the real 0.1.0 started are finished by this release."""

import io
import subprocess
import sys
import tarfile
from contextlib import contextmanager

import pytest

from crewboard.models.migrations import get_stored_revision
from tests.support.boards import REPOSITORY
from tests.support.clients import Client
from tests.support.jobs import enqueue_job, get_job_log, wait_for_job_status
from tests.support.releases import RELEASE_COMMIT
from tests.support.repos import ProcessBarrier, Repo
from tests.support.scripted_agents import ScriptedAgent, wait_for_status
from tests.support.wait_utils import TIMEOUT_SECONDS, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.sqlite]


@pytest.fixture
def release_directory(tmp_path):
    """A directory for PYTHONPATH, with the `crewboard` package of 0.1.0."""
    git = ["git", "-C", REPOSITORY]
    if subprocess.run([*git, "cat-file", "-e", RELEASE_COMMIT], capture_output=True).returncode:
        pytest.skip(f"The commit {RELEASE_COMMIT} is not in this checkout's history.")
    packages = ["bot", "models", "scheduler", "templates"]
    archive = subprocess.run([*git, "archive", RELEASE_COMMIT, *packages], capture_output=True, check=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(tmp_path / "release/crewboard", filter="data")
    (tmp_path / "release/crewboard/__init__.py").touch()
    return tmp_path / "release"


@contextmanager
def run_release(board, release_directory):
    """Run 0.1.0 in the home directory of `board`, and stop it with SIGTERM, which leaves its jobs running."""
    command = [sys.executable, "-P", "-m", "crewboard.bot.cli", "run"]
    environment = board.environment | {"PYTHONPATH": str(release_directory)}
    with subprocess.Popen(command, env=environment, cwd=board.directory, stdin=subprocess.DEVNULL) as process:
        try:
            wait_until(
                lambda: board.home.address_path.exists() or process.poll() is not None, "0.1.0 to start"
            )
            board.url = board.home.address_path.read_text()
            board.owner = Client(board, "owner", board.home.owner_token_path.read_text())
            yield
        finally:
            process.terminate()
            process.wait(TIMEOUT_SECONDS)


def test_running_job_check_and_agent_survive_the_upgrade(new_board, release_directory, tmp_path):
    repo = Repo.create(tmp_path / "app", {"notes.txt": "one\n"})
    job_barrier, check_barrier, agent_barrier = (ProcessBarrier(tmp_path) for _ in range(3))
    coder = ScriptedAgent(tmp_path / "coder", "work", f"{agent_barrier.command}; touch by-agent.txt")
    board = new_board(
        process=True,
        real_clock=True,
        start=False,
        projects=repo.build_settings(),
        agents={"coder": coder.settings},
    )
    board.home.store_path.unlink()
    # The template cache that the tests share must not receive another release's templates.
    board.home.template_cache_directory.unlink()

    with run_release(board, release_directory):
        finishing_job = enqueue_job(board, f"echo before; {job_barrier.command}; echo after; exit 7")
        cancelled_job = enqueue_job(board, f"echo before; {ProcessBarrier(tmp_path).command}")
        agent_task = board.owner("add", title="By the agent", proves="test -f by-agent.txt")["id"]
        agent_barrier.wait_for_arrivals()
        worker = board.add_agent("outside-agent")
        checks = {"proves": "test -f by-hand.txt", "keeps": check_barrier.command}
        checked_task = board.owner("add", title="By hand", **checks)["id"]
        worker("claim", id=checked_task)
        commit = repo.create_detached_commits({"by-hand.txt": ""})
        worker("report", id=checked_task, evidence="It exists.", commit=commit)
        job_barrier.wait_for_arrivals()
        check_barrier.wait_for_arrivals()
        wait_until(lambda: get_job_log(board, cancelled_job), "the second job to start")
    assert get_stored_revision(board.database) == "0001"

    board.start()
    assert board.owner("job inspect", id=finishing_job)["status"] == "running"
    board.owner("job cancel", id=cancelled_job, force=True)
    assert wait_for_job_status(board, cancelled_job, "cancelled")["outcome"] == "stopped"
    for barrier in (job_barrier, check_barrier, agent_barrier):
        barrier.release()

    assert wait_for_job_status(board, finishing_job, "failed")["exit_code"] == 7
    assert get_job_log(board, finishing_job) == "before\nafter\n"
    for task_id in (agent_task, checked_task):
        task = wait_for_status(board.owner, task_id, "completed")
        assert [attempt["outcome"] for attempt in task["attempts"]] == ["approved"]
    assert (job_barrier.arrival_count, coder.run_count) == (1, 1)
    assert {"by-agent.txt", "by-hand.txt"} <= set(repo.run_git("ls-tree", "--name-only", "main").split())
