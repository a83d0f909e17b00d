"""Job behavior that checks, agents and queue runs rely on."""

import sys
from datetime import timedelta

import pytest

from crewboard.models.core.enums import BOT_ACTOR
from crewboard.models.jobs.commands import enqueue_job
from crewboard.models.jobs.logs import append_line, begin_run, finish_run
from crewboard.models.jobs.records import get_job
from crewboard.models.tables.jobs import JobOutcome, JobStatus, Lane
from tests.support.jobs import JobBarrier, is_alive, run_job, wait_for_pid_file
from tests.support.processes import find_processes_in_directory
from tests.support.wait_utils import wait_until


def run_write(board, transaction_function, *arguments, **options):
    return board.run_coroutine(board.services.store.write(transaction_function, *arguments, **options))


def enqueue_check(board, command, **options):
    defaults = {"cwd": board.directory, "lane": Lane.CHECK, "timeout": timedelta(minutes=1)}
    return run_write(board, enqueue_job, BOT_ACTOR, command, **defaults | options)


def wait_for_result(board, job):
    finished_job = board.run_coroutine(board.services.jobs.wait_for_job(job.id))
    return finished_job, board.run_coroutine(board.services.jobs.logs.read_latest_try(finished_job))


def test_job_records_exit_code_stdout_and_stderr(board):
    job, log = wait_for_result(board, enqueue_check(board, "echo out; echo err >&2; pwd; exit 137"))
    assert (job.status, job.outcome, job.exit_code, job.signal) == ("failed", "exited", 137, None)
    assert log == f"out\nerr\n{board.directory}\n"
    assert board.run_coroutine(board.services.jobs.logs.read_tail(job, line_count=1)) == str(board.directory)


def test_signal_is_not_reported_as_exit_code(board):
    job, _ = wait_for_result(board, enqueue_check(board, "kill -9 $$"))
    assert (job.outcome, job.exit_code, job.signal) == (JobOutcome.SIGNALLED, None, 9)


def test_missing_working_directory_is_start_failure(board):
    job, _ = wait_for_result(board, enqueue_check(board, "true", cwd=board.directory / "gone"))
    assert (job.status, job.outcome) == (JobStatus.FAILED, JobOutcome.COULD_NOT_START)
    assert job.error.endswith("gone")


@pytest.mark.parametrize(("limit", "outcome"), [("timeout", "timed_out"), ("silence_timeout", "silent")])
def test_timeout_or_silence_limit_stops_job(board, limit, outcome):
    job, _ = wait_for_result(board, enqueue_check(board, "sleep 50", **{limit: timedelta(seconds=0.2)}))
    assert (job.status, job.outcome) == (JobStatus.FAILED, outcome)


def test_stdin_accepts_text_or_file_and_wrapper_prefixes_command(board):
    (board.directory / "prompt").write_text("from a file")
    assert wait_for_result(board, enqueue_check(board, "wc -c", stdin="é" * 200_000))[1].strip() == "400000"
    assert (
        wait_for_result(board, enqueue_check(board, "cat", stdin=board.directory / "prompt"))[1]
        == "from a file"
    )
    assert (
        wait_for_result(board, enqueue_check(board, "cat; echo $W", wrapper=["env", "W=wrapped"]))[1]
        == "wrapped\n"
    )


def test_secrets_are_deleted_from_store_after_job_starts(board):
    barrier = JobBarrier(board.directory / "barrier")
    job = enqueue_check(
        board, f"{barrier.wait_command}; echo $CREWBOARD_TOKEN", env={"CREWBOARD_TOKEN": "cb_1"}, stdin="text"
    )
    started = wait_until(lambda: (row := board.read_store(get_job, job.id)).pid and row)
    barrier.release()
    assert (started.env, started.stdin_text) == (None, None)
    assert wait_for_result(board, job)[1] == "cb_1\n"


def test_job_inherits_no_bot_secrets_or_owner_identity(new_board, monkeypatch):
    board = new_board(start=False)
    monkeypatch.setenv("CREWBOARD_STALE__REVIEW", "77h")
    monkeypatch.setenv("TELEGRAM_BOT_TOKEN", "")
    board.start()
    command = f"env; CREWBOARD_HOME={board.home.directory} {sys.executable} -m crewboard.bot.cli whoami"
    job, log = wait_for_result(board, enqueue_check(board, command))
    assert "77h" not in log
    assert "TELEGRAM_BOT_TOKEN" not in log
    assert job.exit_code == 1
    assert "CREWBOARD_TOKEN is empty or malformed" in log


def test_background_processes_of_check_are_killed(board):
    job, _ = wait_for_result(board, enqueue_check(board, "sleep 50 & echo $! > child"))
    assert job.status is JobStatus.COMPLETED
    assert not is_alive(wait_for_pid_file(board.directory / "child"))


def test_cancelling_task_stops_its_jobs(board):
    task = board.owner("add", title="Slice")
    job = enqueue_check(board, "sleep 50 & echo $! > child; wait", task_id=task["id"], attempt=1)
    child = wait_for_pid_file(board.directory / "child")
    board.owner("cancel", id=task["id"])
    job, _ = wait_for_result(board, job)
    assert (job.status, job.outcome) == (JobStatus.CANCELLED, JobOutcome.STOPPED)
    assert not is_alive(child)


def test_full_lane_does_not_block_other_lanes(board):
    barrier = JobBarrier(board.directory / "barrier")
    blocked_jobs = [enqueue_check(board, barrier.wait_command, lane=Lane.COMMAND) for _ in range(4)]
    assert wait_for_result(board, enqueue_check(board, "true"))[0].status is JobStatus.COMPLETED
    assert [board.read_store(get_job, job.id).status for job in blocked_jobs] == ["running"] * 3 + ["pending"]
    barrier.release()
    assert wait_for_result(board, blocked_jobs[-1])[0].status is JobStatus.COMPLETED


def test_job_can_be_awaited_after_restart(board):
    barrier = JobBarrier(board.directory / "barrier")
    job = enqueue_check(board, f"echo $$ > pid; echo once; {barrier.wait_command}; exit 4")
    wait_for_pid_file(board.directory / "pid")
    board.restart()
    barrier.release()
    job, log = wait_for_result(board, job)
    assert (job.exit_code, job.tries, log) == (4, 1, "once\n")


def test_run_has_log_without_process_and_survives_restart(board):
    run = run_write(board, begin_run, BOT_ACTOR, "queue run default")
    run_write(board, append_line, run.id, "api started\napi landed")
    board.restart()
    assert board.read_store(get_job, run.id).status is JobStatus.RUNNING
    run_write(board, finish_run, run.id, succeeded=True)
    job, log = wait_for_result(board, run)
    assert (job.status, job.pid, log) == (JobStatus.COMPLETED, None, "api started\napi landed\n")


def test_shim_is_not_started_until_first_job(board):
    board.advance_clock("1d")
    assert not find_processes_in_directory(board.home.jobs_directory)
    run_job(board, "true")
    assert find_processes_in_directory(board.home.jobs_directory)
