"""Scripted agents work overnight on a pytest project, in the real process. Any unexpected message fails."""

import shlex
from datetime import UTC, datetime

import pytest

from tests.support.repos import PYTEST, SAMPLE_PROJECT_FILES, ProcessBarrier, Repo
from tests.support.scripted_agents import (
    APPROVE_COMMAND,
    ScriptedAgent,
    build_json_command,
    get_agent_state,
    wait_for_escalation,
    wait_for_status,
)
from tests.support.wait_utils import wait_until

pytestmark = pytest.mark.slow

TEST_SOURCE = "from shop import discount\n\n\ndef test_discount():\n    assert discount(10) == 5\n"
SLICE = {
    "key": "discount",
    "title": "Add discounts",
    "edits": ["shop.py"],
    "creates": ["tests/test_discount.py"],
}
PLAN_COMMAND = build_json_command(
    name="discounts", slices=[SLICE | {"proves": [f"{PYTEST} tests/test_discount.py"]}]
)


def build_work_command(divisor):
    code = f"def discount(price):\n    return price // {divisor}\n"
    return f"echo {shlex.quote(code)} >> shop.py; echo {shlex.quote(TEST_SOURCE)} > tests/test_discount.py"


def make_timestamp(day, hour, minute=0):
    return datetime(2027, 1, day, hour, minute, 1, tzinfo=UTC)


def start_evening_board(new_board, tmp_path, *coder_steps, **settings):
    repo = Repo.create(tmp_path / "shop", SAMPLE_PROJECT_FILES)
    agents = {
        "planner": ScriptedAgent(
            tmp_path / "planner", "plan", f"{PLAN_COMMAND}; {build_json_command(cost_usd=0.2)}"
        ),
        "coder": ScriptedAgent(tmp_path / "coder", "work", *coder_steps),
        "reviewer": ScriptedAgent(
            tmp_path / "reviewer", "review", f"{APPROVE_COMMAND}; {build_json_command(cost_usd=0.1)}"
        ),
    }
    settings |= {
        "projects": repo.build_settings(check=PYTEST),
        "agents": {name: agent.settings for name, agent in agents.items()},
    }
    board = new_board(chat=True, process=True, start=False, **settings)
    board.clock.set_time(make_timestamp(4, 22))
    return board.start(), board.add_person("owner"), repo, agents


def test_chat_story_lands_on_main_without_intervention(telegram, new_board, tmp_path):
    board, owner, repo, _ = start_evening_board(
        new_board, tmp_path, f"{build_work_command(2)}; {build_json_command(cost_usd=0.7)}"
    )
    owner.send_message("/story Half-price discounts\nCustomers should be able to get half off.")
    board.advance_clock(make_timestamp(5, 7))
    wait_for_status(board.owner, 1, "completed")
    assert "def discount" in repo.read_file("shop.py")
    board.advance_clock(make_timestamp(5, 8, 30))
    digest = owner.assert_messages("nothing needs you, 1 finished")
    assert "3 of 100 runs, $1.00" in digest.text


def test_false_reports_exhausted_quota_and_restart_raise_one_escalation(telegram, new_board, tmp_path):
    barrier = ProcessBarrier(tmp_path)
    false_report = f"{build_json_command(evidence='All 2 tests pass.')}; {build_json_command(cost_usd=0.5)}"
    quota = build_json_command(
        trouble="quota", detail="Session limit reached", reset_at=make_timestamp(5, 3).isoformat()
    )
    steps = (
        f"{build_work_command(3)}; {false_report}",
        quota,
        f"{barrier.command}; {build_work_command(4)}; {false_report}",
        f"{build_work_command(10)}; {false_report}",
    )
    board, owner, repo, agents = start_evening_board(
        new_board, tmp_path, *steps, budget={"usd_per_day": 5, "usd_per_run": 1}
    )
    initial_tip = repo.resolve_ref()

    # 22:00. The first false report is rejected, and then the quota is exhausted.
    reply = owner.send_message("/story Half-price discounts --now")
    wait_until(lambda: "Add discounts" in reply.text, "the answer to show the plan")
    wait_until(lambda: get_agent_state(board, "coder")["state"] == "resting")
    board.advance_clock(make_timestamp(5, 2))
    assert agents["coder"].run_count == 2

    # 03:00. The agent is running again when the bot is killed.
    board.advance_clock(make_timestamp(5, 3, 5))
    barrier.wait_for_arrivals()
    board.kill()
    barrier.release()
    board.start()

    wait_for_escalation(board)
    board.wait_until_idle()
    escalation_message = owner.assert_messages("Needs a decision: #2 Add discounts")
    assert "used up its attempts (3)" in escalation_message.text
    assert "assert 1 == 5" in escalation_message.text
    assert "Try again" in escalation_message.buttons
    spend = board.owner("status")["spend"]
    assert spend["runs"] == 5
    assert spend["usd"] == 1.7
    assert agents["reviewer"].run_count == 0
    assert repo.resolve_ref() == initial_tip
