"""Each approach is a bash line, which the scripted worker extracts from its prompt and executes."""

import pytest

from tests.support.repos import ProcessBarrier
from tests.support.scripted_agents import (
    APPROVE_COMMAND,
    build_json_command,
    wait_for_escalation,
    wait_for_status,
)
from tests.support.wait_utils import wait_until

RUN_APPROACH_COMMAND = 'eval "$(grep -A1 "^<data approach" "$PROMPT" | tail -1)"'
# The reviewer reports the findings that the candidate wrote to findings.json.
_PRINT_FINDINGS_COMMAND = """printf '{"verdict": "approve", "findings": %s}' "$(cat findings.json)" """
REVIEW_COMMAND = f"test -f findings.json && {_PRINT_FINDINGS_COMMAND} || {APPROVE_COMMAND}"


def build_approach(name, cost=None, finding=None):
    findings = (
        f"""echo '[{{"severity": "{finding}", "text": "A flaw."}}]' > findings.json""" if finding else "true"
    )
    return f"echo {name} > done.txt; {findings}; {build_json_command(cost_usd=cost)}"


@pytest.fixture
def start_competition(add_agent, start_board):
    def start_with_approaches(*approaches, **options):
        board = start_board(**options)
        board.owner("pause")
        board.owner("add", title="Finish it", proves="test -f done.txt")
        board.owner("compete", id=1, plan=approaches)
        board.owner("resume")
        return board

    add_agent("coder", "work", RUN_APPROACH_COMMAND, slots=5)
    return start_with_approaches


def test_candidates_are_ranked_and_losers_keep_commit_and_reason(add_agent, start_competition, repo):
    reviewer = add_agent("judge", "review", REVIEW_COMMAND, slots=5)
    board = start_competition(
        "touch nothing-useful",
        build_approach("grave", 0.01, "critical"),
        build_approach("untidy", 0.02, "low"),
        build_approach("unpriced"),
        build_approach("dear", 0.9),
        build_approach("best", 0.5),
        budget={"usd_per_run": 1},
    )
    task = wait_for_status(board.owner, 1, "completed")
    losers = [attempt for attempt in task["attempts"] if attempt["outcome"] == "lost"]
    causes = ("exited 1", "A critical finding", "more findings", "unknown amount", "cost more")
    assert all(
        cause in loser["note"] and "\n" not in loser["note"]
        for cause, loser in zip(causes, losers, strict=True)
    )
    assert all(loser["commit"] in repo.run_git("for-each-ref", "refs/crewboard") for loser in losers)
    assert (repo.read_file("done.txt"), task["basis"], task["attempts_used"], reviewer.run_count) == (
        "best",
        "agent",
        0,
        5,
    )
    assert "🏆 6. echo best" in board.owner.request_text("show", id=1)


def test_candidates_run_concurrently_and_faster_wins_on_equal_cost(start_competition, repo, tmp_path):
    slow_barrier, fast_barrier = ProcessBarrier(tmp_path), ProcessBarrier(tmp_path)
    board = start_competition(
        f"{slow_barrier.command}; {build_approach('slow', 0.1)}",
        f"{fast_barrier.command}; {build_approach('quick', 0.1)}",
    )
    slow_barrier.wait_for_arrivals()
    fast_barrier.wait_for_arrivals()
    fast_barrier.release()
    wait_until(lambda: (board.owner("show", id=1)["attempts"][1]["proof"] or {}).get("passed"))
    board.advance_clock("1m")
    slow_barrier.release()
    assert "slower" in wait_for_status(board.owner, 1, "completed")["attempts"][0]["note"]
    assert repo.read_file("done.txt") == "quick"


def test_results_are_escalated_if_no_candidate_qualifies(start_competition):
    board = start_competition("touch wrong", """printf '{"%s": "Too big."}' hand_back""")
    open_escalation = wait_for_escalation(board)
    assert (open_escalation["text"], open_escalation["tried"][1]["note"]) == (
        "No candidate qualified.",
        "Too big.",
    )


@pytest.mark.slow
def test_competition_survives_sigkill(start_competition, repo, tmp_path):
    barrier = ProcessBarrier(tmp_path)
    board = start_competition(
        f"{barrier.command}; {build_approach('cheap', 0.1)}",
        f"{barrier.command}; {build_approach('dear', 0.2)}",
        process=True,
    )
    barrier.wait_for_arrivals(2)
    board.kill()
    barrier.release()
    wait_for_status(board.start().owner, 1, "completed")
    assert (repo.read_file("done.txt"), barrier.arrival_count) == ("cheap", 2)


def test_cancelling_slice_stops_every_candidate(start_competition, tmp_path):
    barrier = ProcessBarrier(tmp_path)
    board = start_competition(f"{barrier.command}; true", f"{barrier.command}; :")
    barrier.wait_for_arrivals(2)
    board.owner("cancel", id=1)
    wait_until(lambda: not board.owner("status")["agents"][0]["running"])
    assert [attempt["outcome"] for attempt in board.owner("show", id=1)["attempts"]] == ["cancelled"] * 2


@pytest.mark.parametrize("is_blocked", [False, True], ids=["at work", "blocked"])
def test_competition_takes_over_slice_from_local_agent(add_agent, start_board, tmp_path, is_blocked):
    barrier = ProcessBarrier(tmp_path)
    add_agent(
        "coder",
        "work",
        build_json_command(hand_back="Too hard.") if is_blocked else barrier.command,
        RUN_APPROACH_COMMAND,
    )
    board = start_board()
    board.owner("add", title="Finish it", proves="test -f done.txt")
    wait_for_escalation(board) if is_blocked else barrier.wait_for_arrivals()
    board.owner("compete", id=1, plan=[build_approach("dear", 0.2), build_approach("cheap", 0.1)])
    task = wait_for_status(board.owner, 1, "completed")
    assert [attempt["outcome"] for attempt in task["attempts"][1:]] == ["lost", "won", "approved"]


def test_competition_requires_two_approaches_project_and_worker(start_board):
    board = start_board()
    board.owner("add", title="With a project")
    board.owner("add", title="Without", project="none")
    assert "from 2 to 8" in board.owner.assert_error("compete", id=1, plan=["a", "a"]).message
    assert "no agent has the role work" in board.owner.assert_error("compete", id=1, plan=["a", "b"]).message
    assert "has no project" in board.owner.assert_error("compete", id=2, plan=["a", "b"]).message
