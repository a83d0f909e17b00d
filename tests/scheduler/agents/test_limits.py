"""Handling of agent errors, budget caps, and cost reporting."""

from datetime import timedelta

from tests.support.clock import START_TIME
from tests.support.repos import ProcessBarrier
from tests.support.scripted_agents import (
    APPROVE_COMMAND,
    build_json_command,
    get_agent_state,
    wait_for_escalation,
    wait_for_status,
)
from tests.support.wait_utils import wait_until

WORK_COMMAND = "touch part$CREWBOARD_TASK"


def add_slices(board, count):
    for number in range(1, count + 1):
        board.owner("add", title="Part", proves=f"test -f part{number}")


def test_quota_error_starts_cooldown_until_reset_and_consumes_no_attempt(add_agent, start_board):
    reset_at = START_TIME + timedelta(hours=5)
    report_quota = build_json_command(trouble="quota", detail="Weekly limit", reset_at=reset_at.isoformat())
    quota_step = f"touch half; {report_quota}"
    coder = add_agent("coder", "work", quota_step, f"test -f half && {WORK_COMMAND}")
    board = start_board()
    add_slices(board, 1)
    wait_until(
        lambda: board.owner("show", id=1)["attempts"][:1] and wait_for_status(board.owner, 1, "pending")
    )
    board.advance_clock("4h")
    assert (
        coder.run_count,
        get_agent_state(board, "coder")["state"],
        board.owner("escalations")["total"],
    ) == (
        1,
        "resting",
        0,
    )
    assert "coder: resting until today 14:00 · Weekly limit" in board.owner.request_text("digest")
    board.advance_clock("1h")
    assert wait_for_status(board.owner, 1, "completed")["attempts_used"] == 0


def test_another_agent_takes_over_during_cooldown(add_agent, start_board):
    add_agent("first", "work", build_json_command(trouble="quota"))
    add_agent("second", "work", WORK_COMMAND)
    board = start_board()
    add_slices(board, 1)
    assert wait_for_status(board.owner, 1, "completed")["assignee"] == "second"


def test_login_failure_stops_agent_and_escalates_once(add_agent, start_board, tmp_path):
    report_login_error = build_json_command(trouble="login", detail="Not logged in")
    login_step = f"test -f {tmp_path}/logged-in && {WORK_COMMAND} || {report_login_error}"
    coder = add_agent("coder", "work", login_step, slots=2)
    board = start_board()
    add_slices(board, 3)
    assert "Not logged in" in wait_for_escalation(board)["text"]
    wait_until(lambda: not get_agent_state(board, "coder")["running"])
    board.restart().advance_clock("3h")
    assert (coder.run_count <= 2, board.owner("escalations")["total"]) == (True, 1)
    (tmp_path / "logged-in").touch()
    board.owner("answer", id="e1", option=1)
    assert [wait_for_status(board.owner, number, "completed")["attempts_used"] for number in (1, 2, 3)] == [
        0,
        0,
        0,
    ]


def test_missing_program_is_handled_like_login_failure(start_board):
    board = start_board(agents={"coder": {"kind": "command", "command": ["/no/such/agent"]}})
    add_slices(board, 1)
    assert "missing" in wait_for_escalation(board)["text"]
    assert wait_for_status(board.owner, 1, "pending")["attempts_used"] == 0

    board.stop()
    board.home.config_path.write_text(board.home.config_path.read_text().partition("[agents")[0])
    assert board.start().owner("escalations")["total"] == 0


def test_run_cap_counts_successes_and_reviews_in_rolling_window(add_agent, start_board):
    coder, reviewer = add_agent("coder", "work", WORK_COMMAND), add_agent("judge", "review", APPROVE_COMMAND)
    board = start_board(budget={"agent_runs_per_day": 3})
    add_slices(board, 2)
    assert "cap of 3 runs" in wait_for_escalation(board)["text"]
    board.advance_clock("11h")
    assert coder.run_count + reviewer.run_count == 3
    board.clock.set_time(START_TIME + timedelta(hours=23, minutes=50))
    board.advance_clock("15m")
    for number in (1, 2):
        wait_for_status(board.owner, number, "completed")
    assert board.owner("escalations")["total"] == 0


def test_cost_is_reserved_at_start_so_parallel_runs_stay_under_cap(add_agent, start_board, tmp_path):
    barrier = ProcessBarrier(tmp_path)
    coder = add_agent(
        "coder", "work", f"{barrier.command}; {WORK_COMMAND}; {build_json_command(cost_usd=0.9)}", slots=5
    )
    board = start_board(budget={"usd_per_day": 2.5, "usd_per_run": 1})
    add_slices(board, 4)
    barrier.wait_for_arrivals(2)
    assert (len(get_agent_state(board, "coder")["running"]), board.owner("escalations")["total"]) == (2, 0)
    barrier.release()
    assert "$1.80 of their $2.50" in wait_for_escalation(board)["text"]
    assert coder.run_count == 2

    assert (
        board.add_agent("lead", "orchestrator").assert_error("answer", id="e1", option=2).code == "FORBIDDEN"
    )
    board.owner("answer", id="e1", option=2)
    wait_for_status(board.owner, 4, "completed")


def test_cost_is_shown_per_attempt_story_and_day_with_unknown_costs(add_agent, start_board):
    add_agent(
        "coder",
        "work",
        f"touch wrong; {build_json_command(cost_usd=0.5)}",
        f"touch part2; {build_json_command(cost_usd=0.25)}",
    )
    add_agent("judge", "review", APPROVE_COMMAND)
    board = start_board()
    board.owner("story", title="Parts")
    board.owner("add", title="Part", story=1, proves="test -f part2")
    task = wait_for_status(board.owner, 2, "completed")
    assert [(attempt["cost_usd"], attempt["unpriced_runs"]) for attempt in task["attempts"]] == [
        (0.5, 0),
        (0.25, 1),
    ]
    for operation, params in (("show", {"id": 1}), ("show", {"id": 2}), ("status", {}), ("digest", {})):
        assert "$0.75 and 1 run of unknown cost" in board.owner.request_text(operation, **params)


def test_unknown_cost_is_not_shown_as_zero(add_agent, start_board):
    add_agent("coder", "work", WORK_COMMAND)
    board = start_board()
    add_slices(board, 1)
    assert wait_for_status(board.owner, 1, "completed")["cost_usd"] is None
    output = board.owner.request_text("show", id=1) + board.owner.request_text("status")
    assert (output.count("cost unknown"), "$0.00" in output) == (3, False)


def test_paused_bot_or_agent_starts_no_run(add_agent, start_board):
    coder = add_agent("coder", "work", WORK_COMMAND)
    board = start_board()
    board.owner("pause")
    assert "coder is paused" in board.owner.request_text("pause", agent="coder")
    assert "Did you mean coder?" in board.owner.assert_error("pause", agent="codr").message
    add_slices(board, 1)
    board.advance_clock("1h")
    board.owner("resume")
    board.advance_clock("1h")
    assert coder.run_count == 0
    board.owner("resume", agent="coder")
    wait_for_status(board.owner, 1, "completed")
