import json

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.support.jobs import JobBarrier, enqueue_job, run_job, stream_cli_output
from tests.support.wait_utils import TIMEOUT_SECONDS


def open_event_socket(client, query=""):
    url = f"{client.board.url.replace('http', 'ws')}/ws/events{query}"
    return connect(url, additional_headers={"Authorization": f"Bearer {client.token}"}, proxy=None)


def receive_events_until(socket, event_type):
    received = []
    while not received or received[-1]["type"] != event_type:
        received.append(json.loads(socket.recv(TIMEOUT_SECONDS)))
    return received


def list_stored_event_types(events):
    return [event["type"] for event in events if event["type"] != "queue:status_changed"]


def test_websocket_streams_task_job_and_queue_status_events(board):
    with open_event_socket(board.add_agent("bob")) as socket:
        board.owner("add", title="Slice")
        enqueue_job(board, "echo hunter2; exit 9")
        received = receive_events_until(socket, "job:failed")
        assert list_stored_event_types(received) == [
            "task:added",
            "job:enqueued",
            "job:started",
            "job:failed",
        ]
        assert (received[0]["task_id"], received[-1]["job_id"], received[-1]["data"]["exit_code"]) == (
            1,
            "j1",
            9,
        )
        assert receive_events_until(socket, "queue:status_changed")[-1]["data"]["failed"] == 1
    assert "hunter2" not in json.dumps(received)


def test_stream_resumes_from_event_id_after_restart(board):
    with open_event_socket(board.owner) as socket:
        board.owner("add", title="First")
        last_event_id = receive_events_until(socket, "task:added")[-1]["id"]
        board.restart()
        with pytest.raises(ConnectionClosed):
            socket.recv(TIMEOUT_SECONDS)
    for number in range(600):
        board.owner("comment", id=1, text=str(number))
    board.owner("cancel", id=1)
    with open_event_socket(board.owner, f"?after={last_event_id}&events=task:*") as socket:
        received = receive_events_until(socket, "task:cancelled")
    assert [event["text"] for event in received[:-1]] == [str(number) for number in range(600)]


def test_removed_member_is_disconnected_and_cannot_reconnect(board):
    bob = board.add_agent("bob")
    with open_event_socket(bob) as socket:
        board.owner("member remove", name="bob")
        assert json.loads(socket.recv(TIMEOUT_SECONDS))["error"]["code"] == "UNAUTHORIZED"
    with pytest.raises(InvalidStatus) as exception_info:
        open_event_socket(bob)
    assert exception_info.value.response.status_code == 401


def test_text_stream_of_removed_member_ends_with_error(board):
    headers = {"Authorization": f"Bearer {board.add_agent('bob').token}", "Accept": "text/plain"}
    with board.http.stream("GET", f"{board.url}/api/events", headers=headers) as response:
        board.owner("member remove", name="bob")
        text = response.read().decode()
    assert "Error: " in text and "Hint: " in text


def test_cli_filters_by_job_and_event_type(board):
    barrier = JobBarrier(board.directory / "barrier")
    for command in ("true", "false", "true"):
        enqueue_job(board, f"{barrier.wait_command}; {command}")
    with stream_cli_output(
        board.owner, "job", "watch", "-t", "j2", "--job", "j3", "-e", "job:failed,completed"
    ) as lines:
        barrier.release()
        assert sorted([lines.read_line(), lines.read_line()]) == [
            "2027-01-04 09:00:30  job:completed j3 exit_code=0\n",
            "2027-01-04 09:00:30  job:failed j2 exit_code=1\n",
        ]


def test_cli_misses_no_events_during_bot_restart(board):
    board.update_settings(server={"port": int(board.url.rpartition(":")[2])})
    with stream_cli_output(board.owner, "job", "watch", "--json", "--events", "job:*") as lines:
        board.restart()
        board.owner("add", title="Not a job")
        run_job(board, "true")
        assert [lines.read_json()["type"] for _ in range(3)] == [
            "job:enqueued",
            "job:started",
            "job:completed",
        ]


def test_filter_that_cannot_match_is_rejected(board):
    assert "Did you mean job:failed?" in board.owner.assert_error("job watch", events="task:failed").message
    assert (
        "Did you mean job:completed?" in board.owner.assert_error("job watch", events="job:complete").message
    )
    assert board.owner.assert_error("job watch", job="j9").code == "JOB_NOT_FOUND"
