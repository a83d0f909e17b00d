import pytest

from tests.support.jobs import JobBarrier, enqueue_job, wait_for_job_status

DEFAULTS = {
    "max_concurrency": 3,
    "promoter_interval_ms": 5000,
    "monitor_interval_ms": 30000,
    "default_max_retries": 3,
    "log_retention_days": 7,
    "completed_retention_days": 30,
    "max_pending": 100_000,
}


def test_settings_persist_until_reset(board):
    result = board.owner.run_cli(
        "job", "config", "--set", "max_concurrency=5", "--set", "default_max_retries=0"
    )
    assert "  max_concurrency:           5\n" in result.stdout
    board.restart()
    assert board.owner("job enqueue", command="true")["max_retries"] == 0
    assert board.owner.send_request("GET", "/api/jobs/config").json()["data"]["max_concurrency"] == 5
    assert board.owner.run_cli_json("job", "config", "--reset")["data"].items() >= DEFAULTS.items()


def test_raising_max_concurrency_starts_pending_jobs_immediately(board):
    barrier = JobBarrier(board.directory / "barrier")
    long_intervals = {"promoter_interval_ms": 3_600_000, "monitor_interval_ms": 3_600_000}
    assert board.owner.send_request(
        "PUT", "/api/jobs/config", json=long_intervals | {"max_concurrency": 1}
    ).is_success
    wait_for_job_status(board, enqueue_job(board, barrier.wait_command), "running")
    assert board.owner("job inspect", id=enqueue_job(board, "true"))["status"] == "pending"
    board.owner("job config", set={"max_concurrency": 2})
    assert board.owner("job wait", id="j2")["status"] == "completed"
    barrier.release()


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("max_concurency=5", "Did you mean max_concurrency?"),
        ("max_concurrency=0", "greater than or equal to 1"),
        ("max_concurrency=many", "valid integer"),
        ("max_concurrency", "KEY=VALUE"),
    ],
)
def test_one_invalid_setting_rejects_whole_update(board, setting, cause):
    assert cause in board.owner.assert_error("job config", set=["log_retention_days=1", setting]).message
    assert board.owner("job config").items() >= DEFAULTS.items()


def test_only_owner_changes_settings_and_never_with_get(board):
    lead = board.add_agent("lead", "orchestrator")
    assert lead.assert_error("job config", reset=True).code == "FORBIDDEN"
    assert board.owner.send_request("GET", "/api/jobs/config?set=max_concurrency=9").status_code == 400
    assert lead("job config")["max_concurrency"] == 3
