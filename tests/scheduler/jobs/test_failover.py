"""Jobs whose process has lost leadership or has exited."""

import psutil
import pytest

from tests.support.wait_utils import wait_until

pytestmark = pytest.mark.postgres


@pytest.fixture
def board_pair(new_board):
    first = new_board()
    return first, new_board(peer=first)


def wait_for_job_pid(board, job):
    return wait_until(lambda: board.owner("job inspect", id=job)["pid"], "the job to start")


def transfer_leadership(first, second):
    first.stop()
    wait_until(
        lambda: second.is_leader() and second.get_process_status(first.name)["gone_since"],
        "the second process to become the leader",
    )


def test_any_process_serves_job_log(board_pair, tmp_path):
    first, second = board_pair
    command = f"seq 300000; until [ -e {tmp_path}/go ]; do sleep 0.02; done; printf 'the\\0end\\n'"
    job = second.owner("job enqueue", command=command, cwd="/")["id"]
    with second.owner.open_stream(f"/api/jobs/{job}/logs?follow&tail=1") as chunks:
        assert any("300000" in chunk for chunk in chunks)
        (tmp_path / "go").touch()
        assert any("the\\u0000end" in chunk for chunk in chunks)
    second.owner("job wait", id=job)

    local_log, replicated_log = (board.owner("job logs", id=job, tail=3) for board in board_pair)
    assert local_log == replicated_log
    assert local_log["text"] == "299999\n300000\nthe\0end\n"
    assert "bytes left out" in second.owner("job logs", id=job)["text"][:50]
    assert second.owner("job inspect", id=job)["host"] == first.name


def test_member_command_waits_for_its_own_process_and_is_never_rerun(board_pair, tmp_path):
    first, second = board_pair
    command = f"echo >> {tmp_path}/runs; until [ -e {tmp_path}/go ]; do sleep 0.02; done; exit 7"
    job = first.owner("job enqueue", command=command, cwd="/", max_retries=0)["id"]
    other = first.owner("job enqueue", command="sleep 100", cwd="/")["id"]
    wait_for_job_pid(first, job)
    sleep_process = psutil.Process(wait_for_job_pid(first, other))
    transfer_leadership(first, second)

    second.advance_clock("11m")
    (escalation,) = second.owner("escalations")["items"]
    assert f"only it has the result of {job}, {other}." in escalation["text"]
    assert second.owner("job cancel", id=other, force=True)["status"] == "cancelled"
    assert second.owner("job inspect", id=job)["status"] == "running"

    (tmp_path / "go").touch()
    first.start()
    wait_until(lambda: second.owner("job inspect", id=job)["exit_code"] == 7, "the job's exit code")
    wait_until(lambda: not sleep_process.is_running(), "the cancelled job to be stopped")
    assert (tmp_path / "runs").read_text() == "\n"


def test_new_leader_reruns_check_but_not_run_slice(board_pair, tmp_path):
    first, second = board_pair
    hang_command = f"[ -e {tmp_path}/go ] || sleep 100"
    checked = first.owner("add", title="Checked", keeps=[hang_command], cwd=str(tmp_path))["id"]
    worker = first.add_agent("coder")
    worker("claim", id=checked)
    worker("report", id=checked, evidence="Done")
    run = first.owner("add", title="Deploy", run="echo >> runs; sleep 100", cwd=str(tmp_path))["id"]
    sleep_processes = [
        psutil.Process(wait_for_job_pid(first, job))
        for job in wait_until(lambda: get_two_running_jobs(first))
    ]
    wait_until((tmp_path / "runs").exists)
    (tmp_path / "go").touch()
    transfer_leadership(first, second)

    def list_checks():
        return second.owner("show", id=checked)["attempts"][0]["proof"]["checks"]

    wait_until(lambda: [check["passed"] for check in list_checks()] == [True], "the check to pass")
    assert second.owner("show", id=run)["status"] == "in_progress"
    second.advance_clock("3m")
    wait_until(lambda: second.owner("show", id=run)["status"] == "errored", "the slice to be abandoned")
    second.advance_clock("1h")
    assert second.owner("show", id=run)["status"] == "errored"
    assert (tmp_path / "runs").read_text() == "\n"

    first.start()
    wait_until(
        lambda: not any(sleep_process.is_running() for sleep_process in sleep_processes),
        "the abandoned jobs to be stopped",
    )


def get_two_running_jobs(board):
    running = [job["id"] for job in board.owner("job status")["running_jobs"]]
    return running if len(running) == 2 else None
