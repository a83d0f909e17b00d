from datetime import datetime

from tests.support.jobs import JobBarrier, enqueue_job, get_job_log, run_job, wait_for_job_status
from tests.support.wait_utils import wait_until

COUNTER_COMMAND = "echo x >> count; wc -l < count | tr -d ' '"


def wait_for_try_end(board, try_number):
    def get_job_if_try_ended():
        job = board.owner("job inspect", id="j1")
        return len(job["tries"]) == try_number and job["status"] != "running" and job

    return wait_until(get_job_if_try_ended)


def test_retries_back_off_and_keep_each_log(board):
    board.owner("job enqueue", command=f"{COUNTER_COMMAND}; exit 5", cwd=str(board.directory))
    for try_number, seconds in enumerate((1, 2, 4), 1):
        job = wait_for_try_end(board, try_number)
        assert (job["status"], job["retries"]) == ("retrying", try_number - 1)
        assert round((datetime.fromisoformat(job["retry_at"]) - board.clock.time).total_seconds()) == seconds
        board.advance_clock(f"{seconds + 1}s")
    job = board.owner("job wait", id="j1")
    assert (job["status"], job["exit_code"], job["retries"], job["max_retries"]) == ("failed", 5, 3, 3)
    assert [job_try["exit_code"] for job_try in job["tries"]] == [5, 5, 5, 5]
    assert get_job_log(board, "j1") == "1\n--- try 2 ---\n2\n--- try 3 ---\n3\n--- try 4 ---\n4\n"
    assert get_job_log(board, "j1", only_try=2) == "2\n"
    assert get_job_log(board, "j1", tail=5) == "4\n"
    assert board.owner.assert_error("job logs", id="j1", only_try=5).code == "INVALID_INPUT"


def test_retrying_job_holds_no_slot(board):
    board.owner("job config", set=["max_concurrency=1"])
    wait_for_job_status(board, enqueue_job(board, "false", max_retries=1), "retrying")
    assert run_job(board, "true")["status"] == "completed"


def test_exhausted_retries_require_reset_count(board):
    run_job(board, 'test -e fixed && echo "$KEY"', env=["KEY=kept"])
    error = board.owner.assert_error("job retry", id="j1")
    assert error.code == "MAX_RETRIES_EXCEEDED"
    assert "--reset-count" in error.hint
    (board.directory / "fixed").touch()
    retried_job = board.owner("job retry", id="j1", reset_count=True)
    assert (retried_job["status"], retried_job["exit_code"], retried_job["finished_at"]) == (
        "pending",
        None,
        None,
    )
    job = board.owner("job wait", id="j1")
    assert (job["status"], job["env"]) == ("completed", [])
    assert get_job_log(board, "j1", only_try=2) == "kept\n"
    status = board.owner("job status")
    assert (status["completed"], status["failed"]) == (1, 0)


def test_only_failed_or_cancelled_job_can_be_retried(board):
    barrier = JobBarrier(board.directory / "barrier")
    job = wait_for_job_status(board, enqueue_job(board, barrier.wait_command), "running")
    error = board.owner.assert_error("job retry", id="j1")
    assert error.code == "INVALID_STATUS"
    assert f"PID {job['pid']}" in error.message
    board.owner("job cancel", id="j1", force=True)
    barrier.release()
    board.owner("job retry", id="j1")
    assert board.owner("job wait", id="j1")["status"] == "completed"
    assert board.owner.assert_error("job retry", id="j1", reset_count=True).code == "INVALID_STATUS"
