"""The bot's git commands, killed or orphaned. A smudge filter blocks each one while it writes a file."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from crewboard.bot import shutdown
from crewboard.scheduler.git import stale_locks
from crewboard.scheduler.git.repository import LAST_FETCH_MARKER_NAME
from tests.support import boards
from tests.support.clocked_run import run_with_manual_clock
from tests.support.repos import ProcessBarrier, Repo, submit_slice, wait_for_idle_task
from tests.support.wait_utils import wait_until

pytestmark = pytest.mark.slow

OLD_FILES = {
    ".gitattributes": "m-blocked filter=slow\n",
    "a-changed": "old\n",
    "b-gone": "old\n",
    "z-changed": "old\n",
}
NEW_FILES = {
    "a-changed": "new\n",
    "b-gone": None,
    "c/added": "new\n",
    "m-blocked": "new\n",
    "z-changed": "new\n",
}


@pytest.fixture
def repo(tmp_path):
    return Repo.create(tmp_path / "app", OLD_FILES | {"notes.txt": "one\n"})


def block_checkouts(repo, tmp_path):
    barrier = ProcessBarrier(tmp_path)
    repo.run_git("config", "filter.slow.smudge", f"{barrier.command}; cat")
    return barrier


def find_blocked_git(barrier, bot):
    """Return the git process that is blocked in the filter. The bot may be running other git commands too."""
    barrier.wait_for_arrivals()
    return next(process for process in barrier.get_first_process().parents() if process.ppid() == bot.pid)


def list_errors(task):
    return [event["text"] for event in task["events"] if event["type"] in ("task:errored", "task:unmerged")]


def test_restart_cleans_up_after_previous_git_processes(new_board, repo, tmp_path):
    board = new_board(process=True, projects=repo.build_settings())
    commit = repo.create_detached_commits(NEW_FILES)
    worker = board.add_agent("coder")
    submit_slice(board, worker, commit)
    repo.write_files({"notes.txt": "half written\n"})

    # The bot and git are both killed during a landing.
    barrier = block_checkouts(repo, tmp_path)
    board.owner("verify", id=1, approve=True)
    git = find_blocked_git(barrier, psutil.Process(board.process.pid))
    board.kill()
    os.killpg(git.pid, signal.SIGKILL)
    barrier.release()
    assert (repo.path / "a-changed").read_text() == "new\n" and (repo.path / ".git/index.lock").exists()
    later_commit = repo.create_detached_commits({"m-blocked": "later\n"}, start=commit)
    stale_files = (
        "refs/heads/main.lock",
        f"refs/crewboard/tasks/2/{later_commit}.lock",
        LAST_FETCH_MARKER_NAME,
        "packed-refs.lock",
    )
    repo.write_files({f".git/{name}": "" for name in stale_files})
    task = wait_for_idle_task(board.start().owner, 1)
    assert (task["status"], list_errors(task), repo.resolve_ref()) == ("completed", [], commit)
    assert repo.run_git("status", "--short") == "M notes.txt"

    # Only the bot is killed, and its git process is still checking out the commit to verify.
    barrier = block_checkouts(repo, tmp_path)
    board.owner("add", title="Later", proves="grep later m-blocked")
    worker("report", id=worker("claim")["id"], evidence="Done.", commit=later_commit)
    git = find_blocked_git(barrier, psutil.Process(board.process.pid))
    board.kill()
    board.start()
    assert not git.is_running() or git.status() == psutil.STATUS_ZOMBIE
    barrier.release()
    task = wait_for_idle_task(board.owner, 2)
    assert (task["status"], list_errors(task)) == ("completed", [])
    assert [*repo.path.glob(".git/**/*.lock"), *repo.path.glob(".git/crewboard-move*")] == []


def test_shutdown_terminates_git_but_waits_for_landing(new_board, repo, tmp_path):
    board = new_board(process=True, projects=repo.build_settings())
    commit = repo.create_detached_commits(NEW_FILES)
    worker = board.add_agent("coder")
    barrier = block_checkouts(repo, tmp_path)
    board.owner("add", title="Blocked", keeps="grep new m-blocked")
    worker("report", id=worker("claim")["id"], evidence="Done.", commit=commit)
    git = find_blocked_git(barrier, psutil.Process(board.process.pid))
    assert (board.stop(), git.is_running()) == (0, False)
    barrier.release()
    task = wait_for_idle_task(board.start().owner, 1)
    assert (task["status"], list_errors(task)) == ("review", [])

    barrier = block_checkouts(repo, tmp_path)
    board.owner("verify", id=1, approve=True)
    barrier.wait_for_arrivals()
    board.process.terminate()
    wait_until(lambda: f"Waiting for git merge to finish in {repo.path}." in board.output, "the log message")
    barrier.release()
    assert (board.stop(), repo.resolve_ref(), repo.run_git("status", "--short")) == (0, commit, "")
    task = wait_for_idle_task(board.start().owner, 1)
    assert (task["status"], list_errors(task)) == ("completed", [])
    assert "Traceback" not in board.output


def run_with_short_stop_timeout(arguments):
    shutdown._SHUTDOWN_TIMEOUT_SECONDS = 0.1
    return run_with_manual_clock(arguments)


def test_hung_landing_does_not_block_shutdown_of_current_or_next_bot(new_board, repo, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(boards, "run_with_manual_clock", run_with_short_stop_timeout)
        board = new_board(process=True, projects=repo.build_settings())
        commit = repo.create_detached_commits(NEW_FILES)
    submit_slice(board, board.add_agent("coder"), commit)
    barrier = block_checkouts(repo, tmp_path)
    board.owner("verify", id=1, approve=True)
    git = find_blocked_git(barrier, psutil.Process(board.process.pid))
    assert (board.stop(), "Shutdown timed out" in board.output) == (1, True)
    board.process = board.spawn_process()
    wait_until(lambda: board.output.count("Waiting for the previous bot's git merge") == 1, "the log message")
    assert (board.stop(), git.is_running(), "Traceback" in board.output) == (0, True, False)
    barrier.release()
    task = wait_for_idle_task(board.start().owner, 1)
    assert task["status"] == "completed"
    assert repo.resolve_ref() == commit
    assert repo.run_git("status", "--short") == ""


def test_unresponsive_remote_does_not_block_shutdown(new_board, repo):
    clone = repo.create_clone()
    barrier = clone.block_fetches()
    board = new_board(chat=True, process=True, projects=clone.build_settings())
    worker = board.add_agent("coder")
    person = board.add_person("ada")
    commit = repo.create_detached_commits(NEW_FILES)
    repo.run_git("branch", "work", commit)
    for title in ("Over REST", "In chat"):
        board.owner("add", title=title)
    worker("claim", id=1)
    person.send_message("/claim 2")
    with ThreadPoolExecutor() as pool:
        report = pool.submit(worker.assert_error, "report", id=1, evidence="Done.", commit=commit)
        git = find_blocked_git(barrier, psutil.Process(board.process.pid))
        assert (board.stop(), git.is_running()) == (0, False)
    assert report.result().code == "SHUTTING_DOWN"

    board.start()
    person.push_message(f"/report 2 Done. commit:{commit}")
    barrier.wait_for_arrivals(2)
    assert board.stop() == 0
    barrier.release()
    board.start()
    wait_until(lambda: board.owner("show", id=2)["status"] == "review", "the command to be resumed")
    assert "Traceback" not in board.output


def test_rollback_of_killed_landing_preserves_later_user_edits(board, worker, repo, tmp_path):
    submit_slice(board, worker, repo.create_detached_commits(NEW_FILES))
    barrier = block_checkouts(repo, tmp_path)
    board.owner("verify", id=1, approve=True)
    git = find_blocked_git(barrier, psutil.Process())
    repo.write_files({"z-changed": "mine\n", "c/added": "ne"})
    os.killpg(git.pid, signal.SIGKILL)
    assert "killed by signal 9" in wait_for_idle_task(worker, 1)["reason"]
    assert repo.run_git("status", "--short") == "M z-changed"
    assert not (repo.path / ".git/index.lock").exists() and not (repo.path / "c").exists()


def test_lock_older_than_landing_is_not_removed(board, worker, repo, tmp_path):
    submit_slice(board, worker, repo.create_detached_commits(NEW_FILES))
    barrier = block_checkouts(repo, tmp_path)
    lock = repo.path / ".git/refs/heads/main.lock"
    lock.touch()
    os.utime(lock, (time.time() - 60,) * 2)
    board.owner("verify", id=1, approve=True)
    os.killpg(find_blocked_git(barrier, psutil.Process()).pid, signal.SIGKILL)
    assert wait_for_idle_task(worker, 1)["status"] == "errored"
    assert list(repo.path.glob(".git/**/*.lock")) == [lock]


def test_work_is_committed_despite_stale_locks_in_worktree(new_board, repo):
    board = new_board(projects=repo.build_settings(), sandbox={"mode": "off"})
    board.owner("add", title="Generate", run="touch made.txt $(git rev-parse --git-dir)/{index,HEAD}.lock")
    assert wait_for_idle_task(board.owner, 1)["status"] == "completed"


def test_partially_fetched_commit_is_fetched_again(new_board, repo):
    clone = repo.create_clone()
    board = new_board(projects=clone.build_settings())
    worker = board.add_agent("coder")
    first = repo.create_detached_commits({"one": "1"})
    second = repo.create_detached_commits({"two": "2"})
    repo.run_git("branch", "first", first)
    submit_slice(board, worker, first)
    repo.run_git("branch", "second", second)
    object_file = f".git/objects/{second[:2]}/{second[2:]}"
    (clone.path / object_file).parent.mkdir(exist_ok=True)
    (clone.path / object_file).write_bytes((repo.path / object_file).read_bytes())
    assert submit_slice(board, worker, second, proves="test -f two")["status"] == "completed"


def test_lock_is_kept_while_user_git_process_may_hold_it(repo, tmp_path, monkeypatch):
    monkeypatch.setattr(stale_locks, "_EXIT_TIMEOUT_SECONDS", 0)
    barrier = ProcessBarrier(tmp_path)
    lock = repo.path / ".git/index.lock"
    started_at = time.time() - 1
    repo.write_files({"notes.txt": "two\n"})
    with ThreadPoolExecutor() as pool:
        pending_commit = pool.submit(
            repo.run_git, "-c", f"core.editor={barrier.command}; echo Mine >", "commit", "--all"
        )
        barrier.wait_for_arrivals()
        was_removed = stale_locks.remove_stale_locks([lock], started_at, [repo.path])
        lock_exists = lock.exists()
        barrier.release()
    assert (was_removed, lock_exists, "Mine" in pending_commit.result()) == (False, True, True)
