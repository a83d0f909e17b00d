import re

from tests.support.jobs import JobBarrier, enqueue_job, run_job, wait_for_job_status


def list_job_ids(board, **params):
    return [job["id"] for job in board.owner("job list", **params)["items"]]


def test_list_filters_jobs_and_status_counts_them(board):
    barrier = JobBarrier(board.directory / "barrier")
    board.owner("job config", set=["max_concurrency=1"])
    for command in ("true", "false", "true"):
        run_job(board, command)
    for _ in range(3):
        enqueue_job(board, f"echo 'a < b'; {barrier.wait_command}")
    wait_for_job_status(board, "j4", "running")
    board.advance_clock("135s")

    assert list_job_ids(board) == ["j4", "j5", "j6"]
    assert list_job_ids(board, all=True) == ["j4", "j5", "j6", "j3", "j2", "j1"]
    assert list_job_ids(board, all=True, limit=2, page=2) == ["j6", "j3"]
    assert list_job_ids(board, status="completed") == ["j3", "j1"]
    assert list_job_ids(board, lane="check", all=True) == []
    assert board.owner.run_cli("job", "list", "-s", "failed", "-q").stdout == "j2\n"
    table = board.owner.run_cli("job", "list", "-n", "2").stdout.splitlines()
    assert table[0].split() == ["ID", "STATUS", "COMMAND", "CREATED", "ELAPSED", "RETRIES"]
    assert re.fullmatch(r"j4 +running +echo 'a < b'; while.*… +2m 15s ago +2m 15s +0/0", table[2])
    assert table[-1].startswith("Showing 2 of 3 jobs")

    status = board.owner("job status")
    assert [status[name] for name in ("pending", "running", "completed", "failed")] == [2, 1, 2, 1]
    text = board.owner.request_text("job status")
    assert "Running:     1 / 1 (max concurrency)" in text
    assert re.search(r"Running Jobs:\n  j4 +echo 'a < b'.* 2m 15s", text)
    assert text.endswith(f"Persistence: {board.home.directory} (healthy)\n")
    barrier.release()


def test_status_reports_unwritable_log_directory(board):
    run_job(board, "true")
    board.home.jobs_directory.rename(board.directory / "moved")
    persistence = board.owner("job status")["persistence"]
    assert not persistence["healthy"]
    assert "cannot be written" in persistence["problem"]


def test_inspect_shows_timeline_and_metadata(board):
    job = run_job(board, "echo hi; exit 3", metadata={"task_dir": "tasks/login"}, timeout="10m")
    board.advance_clock("2m")
    assert board.owner.request_text("job inspect", id="j1") == (
        f"Job: j1\n{'─' * 40}\n"
        "Status:      failed: exit code 3\n"
        "Command:     echo hi; exit 3\n"
        f"CWD:         {board.directory}\n"
        "\nTimeline:\n"
        "  Created:   2027-01-04 09:00:30 (2m ago) by owner\n"
        "  Started:   2027-01-04 09:00:30 (2m ago)\n"
        "  Finished:  2027-01-04 09:00:30 (2m ago)\n"
        "  Elapsed:   0s\n"
        "\nExecution:\n"
        f"  PID:       {job['pid']} on {job['host']}\n"
        "  Exit code: 3\n"
        f"  Log:       {job['log']}\n"
        "  Retries:   0 / 0\n"
        "  Timeout:   10m\n"
        "\nMetadata:\n"
        "  task_dir: tasks/login\n"
    )


def test_unknown_job_id_returns_not_found(board):
    for operation in ("job inspect", "job logs", "job cancel", "job retry", "job wait"):
        error = board.owner.assert_error(operation, id="j9")
        assert (error.status, error.code) == (404, "JOB_NOT_FOUND")
    result = board.owner.run_cli("job", "logs", "j9", "--follow")
    assert result.returncode == 1
    assert result.stderr == "Error: There is no job j9.\nHint: `crewboard job list --all` shows every job.\n"


def test_wait_supports_timeout_and_check_exit_status(board):
    barrier = JobBarrier(board.directory / "barrier")
    wait_for_job_status(board, enqueue_job(board, f"{barrier.wait_command}; exit 2"), "running")
    assert board.owner("job wait", id="j1", timeout="0.05s")["status"] == "running"
    barrier.release()
    assert board.owner.run_cli("job", "wait", "j1").stdout.startswith("Job j1 failed: exit code 2")
    assert board.owner.run_cli("job", "wait", "j1", "--check").returncode == 1
    assert board.owner.run_cli("job", "wait", enqueue_job(board, "true"), "--check").returncode == 0


def test_worker_sees_job_status_but_no_sensitive_fields(board):
    worker, barrier = board.add_agent("bob"), JobBarrier(board.directory / "barrier")
    job_id = enqueue_job(
        board, f"echo hunter2; {barrier.wait_command}", metadata={"key": "hunter2"}, env=["hunter2=x"]
    )
    wait_for_job_status(board, job_id, "running")
    for operation, params in (("job list", {}), ("job status", {}), ("job inspect", {"id": job_id})):
        for response_text in (
            worker.request_operation(operation, params).text,
            worker.request_text(operation, **params),
        ):
            assert "j1" in response_text
            assert "hunter2" not in response_text
    for operation in ("job logs", "job cancel", "job retry"):
        assert worker.assert_error(operation, id=job_id).code == "FORBIDDEN"
    assert worker.assert_error("job logs", id=job_id, follow=True).code == "FORBIDDEN"
    assert worker.assert_error("job enqueue", command="true").code == "FORBIDDEN"
    assert worker.assert_error("job clean", force=True).code == "FORBIDDEN"
    barrier.release()
