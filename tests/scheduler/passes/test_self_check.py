import asyncio
import threading
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from crewboard.models.core.enums import PassName
from crewboard.models.system import pass_runs
from crewboard.scheduler.passes import scheduler


@pytest.fixture
def monitor():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.pings.append(self.path)
            self.send_response(server.status)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.pings, server.status = [], 200
        server.url = f"http://127.0.0.1:{server.server_port}/private-id"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_heartbeat_is_sent_only_while_healthy(new_board, monitor):
    board = new_board(schedule={"heartbeat_url": monitor.url, "self_check_every": "off"})
    assert board.owner("pass", name="self-check")["heartbeats_sent"] == 1

    loop_health = board.services.supervisor.get_health("example")
    loop_health.mark_unhealthy("The example loop is down.")
    board.advance_clock("3m")
    assert [board.owner("pass", name="self-check")["problems"] for _ in range(2)] == [1, 1]
    assert [item["text"] for item in board.owner("escalations")["items"]] == ["The example loop is down."]
    assert board.http.get(f"{board.url}/health").json()["data"]["status"] == "degraded"
    assert monitor.pings == ["/private-id"]

    loop_health.mark_unhealthy("The example loop is down for another reason.")
    board.owner("pass", name="self-check")
    board.owner("ack", id="e1")
    other_health = board.services.supervisor.get_health("other")
    other_health.mark_unhealthy("The other loop is down.")
    board.advance_clock("3m")
    board.owner("pass", name="self-check")
    (new_escalation,) = board.owner("escalations")["items"]
    assert (new_escalation["id"], new_escalation["taken_by"], "other loop" in new_escalation["text"]) == (
        "e2",
        None,
        True,
    )

    loop_health.mark_healthy()
    other_health.mark_healthy()
    assert board.owner("pass", name="self-check")["heartbeats_sent"] == 1
    assert board.owner("escalations")["total"] == 0


def test_failed_heartbeat_is_logged_without_url(new_board, monitor, caplog):
    monitor.status = 500
    result = new_board(schedule={"heartbeat_url": monitor.url}).owner("pass", name="self-check")
    assert (result["heartbeats_sent"], result["error"]) == (0, None)
    assert ("heartbeat request failed" in caplog.text, "private-id" in caplog.text) == (True, False)


def test_downtime_does_not_count_toward_pass_duration(board, monkeypatch):
    monkeypatch.setitem(scheduler.PASSES, PassName.EVENING, lambda context: asyncio.Event().wait())
    board.run_coroutine(board.services.store.write(pass_runs.request_pass, PassName.EVENING))
    board.clock.set_time(board.clock.time + timedelta(hours=5))
    assert "evening pass has not ended" in board.owner("status")["problems"][0]
    assert board.restart().owner("status")["problems"] == []


def test_new_problem_with_similar_wording_is_escalated_again(new_board):
    board = new_board(schedule={"self_check_every": "off"})
    for loop_name in ("first", "second"):
        board.services.supervisor.get_health(loop_name).mark_unhealthy(f"The same four words: {loop_name}.")
        board.advance_clock("3m")
        board.owner("pass", name="self-check")
    (escalation,) = board.owner("escalations")["items"]
    assert (escalation["id"], "second" in escalation["text"]) == ("e2", True)
