"""The team is notified of tasks that no agent will process."""

from datetime import datetime, timedelta

from crewboard.models.agents import remote_workers
from crewboard.models.agents.worker_protocol import RegisterRequest
from crewboard.models.core.enums import BOT_ACTOR, Actor, Role
from crewboard.models.system import state
from crewboard.models.tables.agents import Worker
from crewboard.models.tasks import edits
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
from tests.support.workers import get_worker_state


def test_tasks_waiting_for_unavailable_agents_are_announced_once(add_agent, start_board):
    weekly_limit_step = build_json_command(
        trouble="quota", detail="Weekly limit", reset_at=(START_TIME + timedelta(days=5)).isoformat()
    )
    add_agent("coder", "work", "touch a", weekly_limit_step)
    add_agent("judge", "review", APPROVE_COMMAND)
    board = start_board(chat=True)
    owner = board.add_person("owner")
    board.owner("pause", agent="judge")
    for title in ("For review", "For work"):
        board.owner("add", title=title)
    board.owner("add", title="By hand", project="none")
    assert "never claim" in board.owner.assert_error("assign", id=3, name="coder").message
    wait_until(
        lambda: (
            board.owner("show", id=1)["pending_action"] == "review"
            and wait_for_status(board.owner, 2, "pending")["attempt"]
        )
    )
    board.advance_clock("50m")
    owner.assert_messages()
    board.advance_clock("20m")
    notice = owner.assert_messages("3 tasks are not moving")
    assert all(
        expected_text in notice.text
        for expected_text in ("Weekly limit", "judge is paused", "only slices that have")
    )
    board.advance_clock("2h")
    owner.assert_messages()
    owner.click_button(notice, "Resume judge")
    wait_for_status(board.owner, 1, "completed")


def test_unclaimed_slice_is_skipped_by_all_agents_until_assigned(add_agent, start_board, tmp_path):
    barrier = ProcessBarrier(tmp_path)
    add_agent("first", "work", barrier.command)
    second = add_agent("second", "work", "touch a")
    board = start_board()
    board.owner("add", title="Finish it", proves="test -f a")
    barrier.wait_for_arrivals()
    assert "leave it alone" in board.owner.request_text("unclaim", id=1, reason="I will do it.")
    board.advance_clock("2h")
    assert (second.run_count, board.read_store(state.get_system_value, "stalls_notified")) == (0, [1])
    board.owner("assign", id=1, name="second")
    wait_for_status(board.owner, 1, "completed")


def test_repeated_rate_limits_increase_cooldown(add_agent, start_board):
    coder = add_agent("coder", "work", build_json_command(trouble="quota"))
    board = start_board()
    board.owner("add", title="Finish it")
    cooldown_minutes = []
    for run_count in range(1, 6):
        wait_until(
            lambda run_count=run_count: (
                coder.run_count == run_count and get_agent_state(board, "coder")["state"] == "resting"
            )
        )
        cooldown_end = datetime.fromisoformat(get_agent_state(board, "coder")["cooldown_until"])
        cooldown_minutes.append(round((cooldown_end - board.clock.time) / timedelta(minutes=1)))
        board.advance_clock(cooldown_end)
    assert cooldown_minutes == [30, 30, 60, 120, 120]


def test_removing_work_role_releases_slices_and_escalates_competitions(add_agent, start_board, tmp_path):
    barrier = ProcessBarrier(tmp_path)
    coder = add_agent("coder", "work", barrier.command)
    board = start_board()
    for title in ("Held", "Contested"):
        board.owner("add", title=title)
    barrier.wait_for_arrivals()
    board.owner("compete", id=2, plan=["a", "b"])
    board.update_settings(agents={"coder": coder.settings | {"roles": "review"}})
    board.restart()
    assert wait_for_escalation(board)["task"] == 2
    assert wait_for_status(board.owner, 1, "pending")["attempts_used"] == 0
    wait_until(lambda: board.owner("job inspect", id="j1")["status"] == "cancelled")


def test_stall_check_covers_all_slices_and_remote_workers(start_board, repo):
    board = start_board(
        chat=True,
        projects=repo.build_settings() | {"other": {"repo": str(repo.path)}},
        stale={"worker": "9h"},
    )
    owner = board.add_person("owner")
    capacity = {"name": "coder", "kind": "command", "slots": 1}
    for name in ("gone", "paused"):
        registration = RegisterRequest(
            instance="1", home_id="1", host="attic", projects=["app"], agents=[capacity]
        )
        board.add_agent(name)
        board.write_store(
            remote_workers.register_worker, Actor(name, Role.WORKER, is_agent=True), registration, []
        )
    board.owner("pause", agent="paused")
    projects = ["other", *[None] * 250, "app"]
    board.write_store(
        lambda tx: [edits.add_slice(tx, BOT_ACTOR, "Waits", project=project) for project in projects]
    )
    board.write_store(lambda tx: remote_workers.deregister_worker(tx, tx.get_row(Worker, name="gone"), []))
    board.advance_clock("2h")
    notice = owner.assert_messages("252 tasks are not moving")
    for expected_text in (
        "show_252",
        "Start crewboard worker on attic",
        "paused/coder is paused",
        "in its own settings",
    ):
        assert expected_text in notice.text
    owner.click_button(notice, "Resume paused")
    assert get_worker_state(board.owner, "paused")["agents"][0]["state"] == "idle"
