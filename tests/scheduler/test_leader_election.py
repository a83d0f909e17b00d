"""Several processes on one database."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from crewboard.bot import app
from crewboard.models.core.errors import StartupError
from crewboard.models.system import leadership
from crewboard.models.tables.system import PassRun
from crewboard.scheduler import leader_election
from tests.support.wait_utils import wait_until

pytestmark = pytest.mark.postgres


def test_every_process_serves_requests_and_exactly_one_leads(new_board):
    first = new_board(chat=True)
    second = new_board(peer=first)
    ann = second.add_person("ann", "worker")
    worker = second.add_agent("coder")
    with ThreadPoolExecutor() as pool, second.owner.open_stream("/api/events?events=task:claimed") as events:
        claim = pool.submit(worker, "claim", wait="1m")
        wait_until(lambda: first.owner("status")["waiting_workers"] == 1, "the leader to hear of the worker")
        ann.send_message("/help")
        first.owner("add", title="One")
        assert claim.result()["title"] == "One"
        assert json.loads(next(events))["actor"] == "coder"

    status = second.owner("status")
    assert (status["healthy"], first.is_leader(), second.is_leader()) == (True, True, False)
    assert f"{first.name}: leads" in (text := second.owner.request_text("status"))
    assert f"{second.name} (this one): stands by" in text
    assert "Telegram: last heard" in text
    assert second.owner.request_operation("pass", {"name": "digest"}).is_success


def test_suspended_leader_is_replaced_and_repeats_nothing_on_resume(new_board):
    first = new_board(chat=True, process=True)
    second = new_board(peer=first)
    owner = first.add_person("owner")
    first.process.send_signal(signal.SIGSTOP)
    try:
        wait_until(second.is_leader, "the other to take over")
        second.advance_clock("1d")
    finally:
        first.process.send_signal(signal.SIGCONT)
    wait_until(lambda: "no longer the leader" in first.output, "the first to step down")

    owner.send_message("/add Once")
    assert [task["title"] for task in first.owner("list")["items"]] == ["Once"]
    assert [run.name for run in second.read_store(lambda tx: tx.find_rows(PassRun))].count("digest") == 1
    assert (first.is_leader(), second.is_leader()) == (False, True)
    assert "Traceback" not in first.output


def test_former_leader_cannot_write(new_board, monkeypatch):
    stores, original_function = [], app._start_leader_services
    monkeypatch.setattr(
        app,
        "_start_leader_services",
        lambda leader_services, *arguments: (
            stores.append(leader_services.store) or original_function(leader_services, *arguments)
        ),
    )
    board, written = new_board(), []
    board.write_store(leadership.begin_term, "another")
    with pytest.raises(leadership.LeadershipLostError):
        board.run_coroutine(stores[0].write(written.append))
    assert written == []
    # The process still holds the lock, so it starts a new term and the board keeps a leader.
    wait_until(board.is_leader, "a new term")


def test_processes_recover_from_database_restart(new_board, postgres):
    first = new_board()
    second = new_board(peer=first)
    worker = second.add_agent("coder")
    with ThreadPoolExecutor() as pool, second.owner.open_stream("/api/events?events=task:added") as events:
        claim = pool.submit(worker, "claim", wait="1m")
        wait_until(lambda: second.owner("status")["waiting_workers"] == 1, "the worker to wait")
        postgres.simulate_crash()
        wait_until(lambda: first.owner.send_request("GET", "/health").status_code == 503, "health to show it")
        added = pool.submit(first.owner, "add", title="During")
        postgres.start()
        assert claim.result()["id"] == added.result()["id"] == json.loads(next(events))["task_id"]

    job = second.owner("job enqueue", command="echo after", cwd="/")
    assert second.owner("job wait", id=job["id"])["exit_code"] == 0
    assert first.is_leader() != second.is_leader()


def test_settings_mismatch_names_differing_keys(new_board):
    first = new_board()
    agents = {"coder": {"kind": "command", "command": ["true"]}}
    second = new_board(peer=first, timezone="Asia/Seoul", budget={"attempts_per_slice": 9}, agents=agents)
    assert second.owner("status")["agents"][0]["state"] == "idle"
    (problem,) = first.owner("status")["problems"]
    assert f"{second.name} differ in these settings: timezone, budget, agents" in problem
    findings = first.owner.run_cli_json("doctor")["data"]["findings"]
    assert [finding["code"] for finding in findings if finding["check"] == "store"] == [
        "connected",
        "has_leader",
        "settings_differ",
    ]
    second.stop()
    wait_until(lambda: first.owner("status")["healthy"], "the problem to pass")


def test_copy_of_running_home_is_rejected(new_board, monkeypatch):
    first = new_board()
    copy = new_board(peer=first, start=False)
    copy.home.jobs_directory.mkdir()
    (copy.home.jobs_directory / "host").write_text(first.name)
    monkeypatch.setattr(leader_election, "SESSION_IDLE_TIMEOUT_SECONDS", -2)
    with pytest.raises(StartupError, match="Another running process is also named"):
        copy.start()
    assert first.is_leader()
