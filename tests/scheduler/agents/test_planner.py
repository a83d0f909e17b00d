import pytest

from tests.support.scripted_agents import (
    APPROVE_COMMAND,
    build_json_command,
    wait_for_escalation,
    wait_for_status,
)
from tests.support.wait_utils import wait_until

FIRST_SLICE = {
    "key": "a",
    "title": "Make a",
    "creates": ["a.txt"],
    "proves": ["test -f a.txt"],
    "acceptance": "It exists.",
}
SECOND_SLICE = {"key": "b", "title": "Make b", "after": ["a"], "reads": ["a.txt"], "plan": "Copy a."}
PLAN_COMMAND = (
    f"echo 'Here is the plan.'; {build_json_command(name='letters', slices=[FIRST_SLICE, SECOND_SLICE])}; "
    f"{build_json_command(cost_usd=0.1)}"
)
INVALID_PLANS = {
    "prose": ("echo I would start with a.", "contains no plan"),
    "a path that is not there": (
        build_json_command(name="x", slices=[{"title": "A", "edits": ["nope.py"]}]),
        "nope.py",
    ),
    "an unknown field": (
        build_json_command(name="x", slices=[{"title": "A", "prove": "true"}]),
        "Did you mean proves",
    ),
    "a cycle": (build_json_command(name="x", slices=[FIRST_SLICE | {"after": ["b"]}, SECOND_SLICE]), "cycle"),
    "a directory of its choice": (
        build_json_command(name="x", slices=[{"title": "A", "run": "true", "cwd": "/"}]),
        "cwd",
    ),
}


def test_morning_pass_turns_story_into_pool_plan(add_agent, start_board):
    planner = add_agent("planner", "plan", PLAN_COMMAND)
    board = start_board()
    board.owner("story", title="Letters", body="- Not this list")
    board.advance_clock("12h")
    assert planner.run_count == 0
    board.advance_clock("11h")
    story = board.owner("show", id=1)
    assert ([slice_view["title"] for slice_view in story["slices"]], story["cost_usd"]) == (
        ["Make a", "Make b"],
        0.1,
    )
    assert board.owner("plan show", name="letters")["queue"] is None
    assert board.add_agent("outsider")("claim")["proves"] == ["test -f a.txt"]
    assert all(
        expected_text in planner.wait_for_prompt(1) for expected_text in ("Not this list", "notes.txt")
    )


def test_story_now_returns_slices_in_requested_queue(add_agent, start_board):
    add_agent("planner", "plan", PLAN_COMMAND)
    board = start_board()
    story = board.owner("story", title="Letters", queue="default", now=True)
    assert len(story["slices"]) == 2
    assert board.add_agent("outsider").assert_error("claim").code == "NOT_CLAIMABLE"


def test_two_stories_may_produce_same_plan_name(add_agent, start_board):
    add_agent("planner", "plan", PLAN_COMMAND)
    board = start_board()
    for title in ("One", "Two"):
        board.owner("story", title=title)
    counts = board.owner("pass", name="morning")
    assert (counts["stories_split"], counts["slices_made"]) == (2, 4)


@pytest.mark.parametrize(("step", "error"), INVALID_PLANS.values(), ids=INVALID_PLANS)
def test_invalid_plan_is_retried_once_with_errors_in_prompt(add_agent, start_board, step, error):
    planner = add_agent("planner", "plan", step, PLAN_COMMAND)
    board = start_board()
    assert [slice_view["id"] for slice_view in board.owner("story", title="Letters", now=True)["slices"]] == [
        2,
        3,
    ]
    assert error in planner.wait_for_prompt(2).partition("Your last answer was refused")[2]


def test_second_invalid_plan_escalates_and_answer_reaches_planner(add_agent, start_board):
    planner = add_agent("planner", "plan", "echo Hm.", "echo Hm.", PLAN_COMMAND)
    board = start_board()
    assert board.owner("story", title="Letters", now=True)["slices"] == []
    assert "twice failed" in wait_for_escalation(board)["text"]
    board.advance_clock("2d")
    assert planner.run_count == 2
    board.owner("answer", id="e1", text="Just two files.")
    assert len(wait_for_status(board.owner, 1, "pending")["slices"]) == 2
    assert "Just two files." in planner.wait_for_prompt(3)


def test_planner_can_ask_question(add_agent, start_board):
    add_agent(
        "planner", "plan", build_json_command(question="Which letters?", options=["1. a and b"]), PLAN_COMMAND
    )
    board = start_board()
    board.owner("story", title="Letters", now=True)
    assert wait_for_escalation(board)["options"][0] == "1. a and b"
    board.owner("answer", id="e1", option=1)
    assert len(wait_for_status(board.owner, 1, "pending")["slices"]) == 2


def test_agent_answers_to_planner_are_limited(add_agent, start_board, monkeypatch):
    monkeypatch.setattr("crewboard.models.tasks.blockers.MAX_QUESTIONS", 1)
    add_agent(
        "planner",
        "plan",
        build_json_command(question="Which letters?"),
        build_json_command(question="Sure?"),
        PLAN_COMMAND,
    )
    board = start_board()
    orchestrator = board.add_agent("judge", "orchestrator")
    board.owner("story", title="Letters", now=True)
    orchestrator("answer", id=wait_for_escalation(board)["id"], text="Any")
    assert (
        orchestrator.assert_error("answer", id=wait_for_escalation(board)["id"], text="Yes").code
        == "MAX_RETRIES_EXCEEDED"
    )
    board.owner("answer", id="e2", text="Yes")
    assert len(wait_for_status(board.owner, 1, "pending")["slices"]) == 2


FAILING_PLAN = {
    "name": "api",
    "slices": [{"title": "Build", "run": "cp tool built", "protect": ["notes.txt"]}],
}
CORRECTION_COMMAND = build_json_command(
    name="add-tool", slices=[{"title": "Add the tool", "run": "echo x > tool"}]
)


def run_failing_plan(board):
    board.owner("plan add", file=FAILING_PLAN)
    board.owner("queue run")


def test_blocked_front_gets_one_correction_without_escalation(add_agent, start_board, repo):
    planner = add_agent("planner", "plan", CORRECTION_COMMAND)
    board = start_board()
    run_failing_plan(board)
    task = wait_for_status(board.owner, 2, "completed")
    assert (repo.read_file("built"), task["escalation"], board.owner.assert_error("ack", id="e1").status) == (
        "x",
        None,
        404,
    )
    assert "No such file" in planner.wait_for_prompt(1)


def test_ineffective_correction_is_not_followed_by_another(add_agent, start_board):
    planner = add_agent(
        "planner",
        "plan",
        build_json_command(name="other", slices=[{"title": "Other", "run": "echo x > other"}]),
    )
    board = start_board()
    run_failing_plan(board)
    assert (wait_for_escalation(board)["task"], planner.run_count) == (2, 1)
    assert board.owner("plan show", name="other")["status"] == "completed"


@pytest.mark.parametrize(
    ("command", "status"),
    [("echo x > notes.txt", "blocked"), ("echo > conftest.py", "review")],
    ids=["file", "runner"],
)
def test_correction_cannot_weaken_check_even_if_reviewer_approves(
    add_agent, start_board, repo, command, status
):
    add_agent(
        "planner", "plan", build_json_command(name="cheat", slices=[{"title": "Loosen", "run": command}])
    )
    add_agent("judge", "review", APPROVE_COMMAND)
    board, initial_tip = start_board(), repo.resolve_ref()
    run_failing_plan(board)
    wait_until(lambda: board.owner("list", all=True)["total"] == 4)
    wait_for_status(board.owner, 4, status)
    assert repo.resolve_ref() == initial_tip


def test_blocker_escalates_if_correction_is_cancelled(add_agent, start_board):
    add_agent("planner", "plan", build_json_command(name="by-hand", slices=[{"title": "For a person"}]))
    board = start_board()
    run_failing_plan(board)
    wait_until(lambda: board.owner("list", all=True)["total"] == 4)
    board.owner("cancel", id=3)
    assert wait_for_escalation(board)["task"] == 2


def test_blocker_escalates_immediately_if_planner_is_unavailable(add_agent, start_board):
    planner = add_agent("planner", "plan", CORRECTION_COMMAND)
    board = start_board()
    board.owner("pause", agent="planner")
    run_failing_plan(board)
    assert ("cannot run now" in wait_for_escalation(board)["text"], planner.run_count) == (True, 0)
