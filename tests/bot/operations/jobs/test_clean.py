import os
import pty
import subprocess
from datetime import timedelta
from pathlib import Path

from crewboard.models.core.enums import BOT_ACTOR
from crewboard.models.jobs import commands
from crewboard.models.tables.jobs import Lane
from tests.support.clients import CREWBOARD
from tests.support.jobs import JobBarrier, enqueue_job, get_job_log, run_job


def list_job_ids(board):
    return board.owner.run_cli("job", "list", "--all", "-q").stdout.split()


def test_clean_requires_confirmation_and_deletes_only_completed_jobs_and_logs(board):
    logs = [Path(run_job(board, command)["log"]) for command in ("echo a", "echo b; false")]
    error = board.owner.assert_error("job clean")
    assert (error.code, error.message) == ("CONFIRMATION_REQUIRED", "Delete 1 completed job and its log?")
    assert board.owner.run_cli("job", "clean").returncode == 1
    assert board.owner.run_cli("job", "clean", "--dry-run").stdout == "Would delete 1 job: j1\n"
    assert list_job_ids(board) == ["j2", "j1"]
    assert board.owner.run_cli("job", "clean", "-f").stdout == "Deleted 1 job: j1\n"
    assert [log.parent.exists() for log in logs] == [False, True]
    assert board.owner("job status")["completed"] == 0
    response = board.owner.send_request("DELETE", "/api/jobs/clean?status=failed&force")
    assert response.json()["data"]["ids"] == ["j2"]
    assert enqueue_job(board, "true") == "j3"


def test_clean_prompts_for_confirmation_on_tty(board):
    run_job(board, "true")
    for answer, expected_ids in ((b"n\n", ["j1"]), (b"y\n", [])):
        master_fd, slave_fd = pty.openpty()
        os.write(master_fd, answer)
        result = subprocess.run(
            [CREWBOARD, "job", "clean"], env=board.environment, stdin=slave_fd, capture_output=True
        )
        os.close(master_fd)
        os.close(slave_fd)
        assert b"[y/N]" in result.stderr
        assert list_job_ids(board) == expected_ids


def test_before_and_keep_options_select_jobs(board):
    for _ in range(4):
        run_job(board, "true")
        board.advance_clock("1d")

    def list_selected_ids(**params):
        return board.owner("job clean", dry_run=True, **params)["ids"]

    assert list_selected_ids(keep=3) == ["j1"]
    assert list_selected_ids(before="36h") == ["j3", "j2", "j1"]
    assert list_selected_ids(before="2027-01-06") == ["j2", "j1"]
    assert list_selected_ids(before="36h", keep=2) == ["j2", "j1"]
    assert list_selected_ids(before="1w") == []
    assert "2027-03-01" in board.owner.assert_error("job clean", before="lately").hint
    assert "can't be cleaned" in board.owner.assert_error("job clean", status="running").message


def test_sweep_deletes_expired_logs_then_expired_records(board):
    barrier = JobBarrier(board.directory / "barrier")
    log = Path(run_job(board, "echo a; test -e fixed")["log"])
    run_job(board, "true")
    enqueue_job(board, barrier.wait_command)
    board.advance_clock("6d")
    assert log.exists()
    board.advance_clock("2d")
    assert not log.parent.exists()
    assert "has been deleted" in get_job_log(board, "j1")
    (board.directory / "fixed").touch()
    board.owner("job retry", id="j1", reset_count=True)
    board.owner("job wait", id="j1")
    assert get_job_log(board, "j1", only_try=2) == "a\n"
    board.advance_clock("23d")
    assert list_job_ids(board) == ["j3", "j1"]
    barrier.release()


def test_jobs_of_open_task_are_retained(board):
    task = board.owner("add", title="Slice")["id"]
    options = {"cwd": "/", "lane": Lane.CHECK, "timeout": timedelta(minutes=1), "task_id": task}
    board.run_coroutine(
        board.services.store.write(commands.enqueue_job, BOT_ACTOR, "echo checked", **options)
    )
    board.owner("job wait", id="j1")
    assert board.owner("job clean", lane="check", force=True)["count"] == 0
    board.advance_clock("40d")
    assert board.add_agent("bob")("job logs", id="j1")["text"] == "checked\n"
    board.owner("cancel", id=task)
    assert board.owner("pass", name="sweep")["jobs_deleted"] == 1
