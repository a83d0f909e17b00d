from tests.support.jobs import (
    JobBarrier,
    enqueue_job,
    get_job_log,
    is_alive,
    run_job,
    wait_for_job_status,
    wait_for_pid_file,
)


def test_cancelled_pending_job_never_starts(board):
    barrier = JobBarrier(board.directory / "barrier")
    board.owner("job config", set=["max_concurrency=1"])
    enqueue_job(board, barrier.wait_command)
    assert board.owner("job cancel", id=enqueue_job(board, "touch ran"))["status"] == "cancelled"
    barrier.release()
    run_job(board, "true")
    assert not (board.directory / "ran").exists()


def test_cancelling_running_job_requires_force_and_kills_process_group(board):
    job_id = enqueue_job(board, "(sleep 100 & echo $! > grandchild; wait) & wait", max_retries=3)
    grandchild_pid = wait_for_pid_file(board.directory / "grandchild")
    error = board.owner.assert_error("job cancel", id=job_id)
    assert error.code == "PROCESS_RUNNING"
    assert "crewboard job cancel j1 --force" in error.hint
    job = board.owner.run_cli_json("job", "cancel", job_id, "-f")["data"]
    assert (job["status"], job["signal"], job["retries"]) == ("cancelled", 15, 0)
    assert not is_alive(grandchild_pid)


def test_cancel_sends_sigterm_then_sigkill(board):
    ignore_sigterm_command = "(trap '' TERM; sh -c 'echo $PPID' > child_pid; exec sleep 100) &"
    job_id = enqueue_job(board, f"trap 'echo terminated; exit 0' TERM; {ignore_sigterm_command} wait")
    child_pid = wait_for_pid_file(board.directory / "child_pid")
    assert board.owner("job cancel", id=job_id, force=True)["status"] == "cancelled"
    assert get_job_log(board, job_id) == "terminated\n"
    assert not is_alive(child_pid)


def test_timeout_fails_job_even_with_exit_code_zero(board):
    job = run_job(board, "trap 'exit 0' TERM; sleep 100 & wait", timeout="0.5s")
    assert (job["status"], job["outcome"]) == ("failed", "timed_out")


def test_retrying_job_can_be_cancelled(board):
    wait_for_job_status(board, enqueue_job(board, "false", max_retries=1), "retrying")
    assert board.owner("job cancel", id="j1")["status"] == "cancelled"
    board.advance_clock("1h")
    assert len(board.owner("job inspect", id="j1")["tries"]) == 1


def test_finished_job_cannot_be_cancelled(board):
    assert board.owner.assert_error("job cancel", id=run_job(board, "true")["id"]).code == "INVALID_STATUS"
