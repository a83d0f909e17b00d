"""Runs that the host aborts. An abort is not attributed to the agent or to its work."""

from contextlib import suppress

import psutil
import pytest

from crewboard.models.tasks import stories
from tests.support.repos import ProcessBarrier
from tests.support.scripted_agents import (
    APPROVE_COMMAND,
    build_json_command,
    wait_for_escalation,
    wait_for_status,
)
from tests.support.wait_utils import wait_until

pytestmark = pytest.mark.slow

PLAN_COMMAND = build_json_command(
    name="finish", slices=[{"title": "Finish it", "proves": ["test -f done.txt"]}]
)
WORK_COMMAND = "echo yes > done.txt"
SIGTERM_COMMAND = "kill -TERM $$"


def test_planner_and_reviewer_are_rerun_after_power_loss(add_agent, start_board, repo, tmp_path):
    barrier = ProcessBarrier(tmp_path)
    planner = add_agent("planner", "plan", barrier.command, PLAN_COMMAND)
    reviewer = add_agent("judge", "review", barrier.command, APPROVE_COMMAND)
    board = start_board()
    board.owner("add", title="Hand in")
    board.owner("claim", id=1)
    board.owner("report", id=1, evidence="Done.", commit=repo.create_detached_commits({"a.txt": "a"}))
    board.owner("story", title="Finish it")
    board.run_coroutine(board.services.store.write(stories.split_story, 2))
    barrier.wait_for_arrivals(2)
    pid = wait_until(lambda: board.owner("job inspect", id="j1")["pid"])
    board.stop()
    shim_process = psutil.Process(pid).parent()
    assert "crewboard.scheduler.jobs.shim" in " ".join(shim_process.cmdline())
    for process in (shim_process, *shim_process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    board.start()
    wait_for_status(board.owner, 1, "completed")
    wait_until(lambda: board.owner("show", id=2)["slices"], "the plan")
    assert (planner.run_count, reviewer.run_count, board.owner("escalations")["total"]) == (2, 2, 0)


def test_sigterm_consumes_no_attempt_or_candidate_and_is_retried_only_twice(add_agent, start_board):
    coder = add_agent("coder", "work", "exit 143", WORK_COMMAND, SIGTERM_COMMAND, WORK_COMMAND)
    reviewer = add_agent(
        "judge", "review", SIGTERM_COMMAND, SIGTERM_COMMAND, SIGTERM_COMMAND, APPROVE_COMMAND
    )
    board = start_board()
    board.owner("add", title="Finish it", proves="test -f done.txt")
    assert wait_for_status(board.owner, 1, "errored")["attempts_used"] == 0
    board.advance_clock("1m")
    assert "SIGTERM" in wait_for_escalation(board)["text"]
    assert (coder.run_count, reviewer.run_count) == (2, 3)

    board.owner("pause")
    board.owner("add", title="Contested", proves="test -f done.txt")
    board.owner("compete", id=2, plan=["a", "b"])
    board.owner("resume")
    attempts = wait_for_status(board.owner, 2, "completed")["attempts"]
    assert coder.run_count == 5
    assert [attempt["note"][:9] for attempt in attempts if attempt["outcome"] == "lost"] == ["It passed"]
