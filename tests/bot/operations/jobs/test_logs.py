import json
import re
from pathlib import Path

import pytest
from websockets.sync.client import connect

from tests.support.jobs import (
    JobBarrier,
    enqueue_job,
    get_job_log,
    run_job,
    stream_cli_output,
    wait_for_job_status,
)
from tests.support.wait_utils import wait_until

TIMESTAMP_PATTERN = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}\+00:00 "


def test_full_log_and_tail_match_log_file(board):
    job = run_job(board, "seq 100; printf '  no newline'")
    full_log = "".join(f"{n}\n" for n in range(1, 101)) + "  no newline"
    assert board.owner.run_cli("job", "logs", "j1").stdout == full_log == Path(job["log"]).read_text()
    assert board.owner.run_cli("job", "logs", "j1", "-n", "2").stdout == "100\n  no newline"
    assert board.owner.run_cli_json("job", "logs", "j1", "--tail", "0")["data"]["text"] == ""
    assert board.owner.request_text("job logs", id="j1", tail=1000) == full_log


def test_timestamps_mark_start_of_each_line(board):
    barrier = JobBarrier(board.directory / "barrier")
    enqueue_job(board, f"printf 'one\\ntw'; {barrier.wait_command}; sleep 0.05; printf 'o\\nthree\\n'")
    wait_until(lambda: get_job_log(board, "j1"))
    barrier.release()
    board.owner("job wait", id="j1")
    timestamp_match = re.fullmatch(
        f"({TIMESTAMP_PATTERN})one\n({TIMESTAMP_PATTERN})two\n({TIMESTAMP_PATTERN})three\n",
        get_job_log(board, "j1", timestamps=True),
    )
    assert timestamp_match[1] == timestamp_match[2] < timestamp_match[3]


def test_binary_output_and_escape_codes_are_sanitized_for_terminal(board):
    run_job(board, r"printf '\033[31mred\033[0m \033]0;title\007\377\000 50%%\r100%%\r\n'")
    assert board.owner.run_cli("job", "logs", "j1").stdout == "red ]0;title\ufffd 50%\n100%\n"
    assert get_job_log(board, "j1").startswith("\x1b[31mred")


def test_oversized_log_keeps_head_and_tail(board):
    board.owner("job config", set=["max_log_mb=1"])
    job = run_job(board, "echo first; head -c 30000000 /dev/zero | tr '\\0' x; echo; echo last")
    assert sum(file.stat().st_size for file in Path(job["log"]).parent.glob("*.log*")) <= 1 << 20
    text = board.owner.run_cli("job", "logs", "j1").stdout
    log_match = re.fullmatch(r"first\n(x+)\n--- ([\d,]+) bytes left out ---\n(x+)\nlast\n", text)
    assert len(log_match[1]) + int(log_match[2].replace(",", "")) + len(log_match[3]) == 30_000_000
    assert get_job_log(board, "j1", tail=1) == "last\n"


def test_job_with_infinite_output_can_be_cancelled(board):
    board.owner("job config", set=["max_log_mb=1"])
    enqueue_job(board, "yes")
    wait_until(lambda: "left out" in get_job_log(board, "j1"))
    assert run_job(board, "true")["status"] == "completed"
    assert board.owner("job cancel", id="j1", force=True)["status"] == "cancelled"


def test_follow_streams_output_until_last_try_ends(board):
    barrier = JobBarrier(board.directory / "barrier")
    board.owner("job config", set=["promoter_interval_ms=3600000", "monitor_interval_ms=3600000"])
    enqueue_job(board, f"echo started; {barrier.wait_command}; printf over; false", max_retries=1)
    with stream_cli_output(board.owner, "job", "logs", "j1", "-f") as lines:
        assert lines.read_line() == "started\n"
        barrier.release()
        wait_for_job_status(board, "j1", "retrying")
        board.advance_clock("2s")
        assert lines.read_until_exit() == ("over\n--- try 2 ---\nstarted\nover", 0)


@pytest.mark.slow
def test_follow_resumes_without_duplicates_after_bot_is_killed(new_board):
    board = new_board(process=True)
    board.update_settings(server={"port": int(board.url.rpartition(":")[2])})
    barrier = JobBarrier(board.directory / "barrier")
    enqueue_job(board, f"seq 3; {barrier.wait_command}; seq 4 6")
    with stream_cli_output(board.owner, "job", "logs", "j1", "--follow", "--json") as lines:
        first = lines.read_json()["text"]
        board.kill()
        barrier.release()
        board.start()
        remaining_output, status = lines.read_until_exit()
    items = [json.loads(line) for line in remaining_output.splitlines()]
    assert first + "".join(item["text"] for item in items) == "1\n2\n3\n4\n5\n6\n"
    assert (status, items[-1]["status"], items[-1]["exit_code"]) == (0, "completed", 0)


def test_cursor_never_splits_multibyte_character(board):
    barrier = JobBarrier(board.directory / "barrier")
    enqueue_job(board, rf"printf 'caf\303'; {barrier.wait_command}; printf '\251'")
    first = wait_until(lambda: (log := board.owner("job logs", id="j1"))["text"] and log)
    barrier.release()
    board.owner("job wait", id="j1")
    assert (first["text"], get_job_log(board, "j1", after=first["cursor"])) == ("caf", "é")


def test_stalled_reader_blocks_neither_job_nor_bot(board):
    barrier = JobBarrier(board.directory / "barrier")
    enqueue_job(board, f"{barrier.wait_command}; head -c 15000000 /dev/zero | tr '\\0' x")
    headers = {"Authorization": f"Bearer {board.owner.token}"}
    with board.http.stream(
        "GET", f"{board.url}/api/jobs/j1/logs?follow", headers=headers
    ) as stalled_response:
        barrier.release()
        assert board.owner("job wait", id="j1")["status"] == "completed"
        assert run_job(board, "true")["status"] == "completed"
        assert sum(len(json.loads(line)["text"]) for line in stalled_response.iter_lines()) == 15_000_000


def test_log_streams_over_websocket(board):
    enqueue_job(board, "echo hello")
    url = board.url.replace("http", "ws") + "/ws/jobs/j1/logs?follow"
    with connect(
        url, additional_headers={"Authorization": f"Bearer {board.owner.token}"}, proxy=None
    ) as socket:
        assert "".join(json.loads(message)["text"] for message in socket) == "hello\n"


def test_read_without_follow_terminates_while_log_grows(board):
    enqueue_job(board, "yes")
    wait_until(lambda: get_job_log(board, "j1", tail=1))
    assert board.owner.run_cli("job", "logs", "j1").stdout.startswith("y\ny\n")
    board.owner("job cancel", id="j1", force=True)
