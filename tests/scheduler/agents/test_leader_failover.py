"""Agent runs that are active when another process becomes the leader."""

import shutil

import pytest

from tests.support.repos import ProcessBarrier, Repo
from tests.support.scripted_agents import APPROVE_COMMAND, build_json_command, wait_for_status
from tests.support.wait_utils import wait_until

pytestmark = pytest.mark.postgres

PROVES = "test -f done.txt"
WORK_COMMAND = "echo yes > done.txt"


@pytest.fixture
def active_run(add_agent, start_board, new_board, tmp_path):
    barrier = ProcessBarrier(tmp_path)
    coder = add_agent(
        "coder",
        "work",
        f"{barrier.command}; {WORK_COMMAND}; {build_json_command(cost_usd=0.25)}",
        WORK_COMMAND,
    )
    first = start_board(worktrees=str(tmp_path / "first"))
    second = new_board(peer=first, worktrees=str(tmp_path / "second"), start=False)
    first.owner("add", title="Finish it", proves=PROVES)
    barrier.wait_for_arrivals()
    first.stop()
    yield first, second, coder, barrier
    barrier.release()


def test_result_is_used_if_process_restarts_on_same_host(active_run):
    first, second, coder, barrier = active_run
    assert second.start().is_leader()
    first.start()
    barrier.release()
    task = wait_for_status(second.owner, 1, "completed")
    assert ([attempt["outcome"] for attempt in task["attempts"]], coder.run_count, task["cost_usd"]) == (
        ["approved"],
        1,
        0.25,
    )


def test_run_is_retried_without_consuming_attempt_if_worktree_is_on_another_host(active_run, tmp_path):
    _, second, coder, _ = active_run
    shutil.rmtree(tmp_path / "first")
    assert "no longer the leader" in wait_for_status(second.start().owner, 1, "errored")["reason"]
    wait_until(
        lambda: second.owner("job inspect", id="j1")["status"] == "cancelled", "its job to be given up"
    )
    second.advance_clock("1m")
    task = wait_for_status(second.owner, 1, "completed")
    assert ([attempt["outcome"] for attempt in task["attempts"]], coder.run_count) == (["approved"], 2)


def test_new_leader_with_own_clone_reviews_and_lands_previous_leaders_commits(
    add_agent, start_board, new_board, repo, tmp_path
):
    origin = Repo.create(tmp_path / "origin", bare=True)
    repo.run_git("push", "--quiet", origin.path, "main")
    add_agent("coder", "work", WORK_COMMAND)
    add_agent("judge", "review", APPROVE_COMMAND)
    first = start_board(projects=origin.create_clone().build_settings(land="push"))
    first.owner("pause", agent="judge")
    first.owner("add", title="By an agent", proves=PROVES)
    first.owner("add", title="By a command", run="touch made.txt")
    wait_until(
        lambda: all(first.owner("show", id=id)["pending_action"] == "review" for id in (1, 2)),
        "both to await review",
    )
    second = new_board(peer=first, projects=origin.create_clone().build_settings(land="push"), start=False)
    first.stop()
    second.start().owner("resume", agent="judge")
    for id in (1, 2):
        assert origin.has_landed(wait_for_status(second.owner, id, "completed")["commit"])
