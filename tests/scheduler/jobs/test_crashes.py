"""The bot process is killed before, during and after a job. Each job runs once and keeps its result."""

import os
import random
import re
import signal
from pathlib import Path

import psutil
import pytest

from crewboard.models.core.enums import BOT_ACTOR
from crewboard.models.jobs import commands, execution, records
from crewboard.models.jobs.records import get_job_config
from tests.support.jobs import (
    JobBarrier,
    enqueue_job,
    get_job_log,
    is_alive,
    run_job,
    wait_for_job_status,
    wait_for_pid_file,
)
from tests.support.wait_utils import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def process_board(new_board):
    board = new_board(process=True)
    board.owner("job config", set=["promoter_interval_ms=3600000", "monitor_interval_ms=3600000"])
    return board


def mark_running_without_launch(board, command):
    def run_transaction(tx):
        commands.enqueue_job(tx, BOT_ACTOR, command, cwd=board.directory, max_retries=0)
        execution.fill_slots(tx, get_job_config(tx), board.name)

    board.write_store(run_transaction)


def get_shim_pid(job):
    return psutil.Process(job["pid"]).ppid()


def test_jobs_run_once_if_bot_is_killed_before_during_or_after(process_board):
    first = JobBarrier(process_board.directory / "first")
    second = JobBarrier(process_board.directory / "second")
    process_board.owner("job config", set=["max_concurrency=2"])
    enqueue_job(
        process_board, f"echo ends-unseen >> ran; echo $$ > one; {first.wait_command}; echo unseen; exit 11"
    )
    enqueue_job(
        process_board, f"echo adopted >> ran; echo $$ > two; {second.wait_command}; echo adopted; exit 12"
    )
    enqueue_job(process_board, "echo pending >> ran; exit 13")
    pids = [wait_for_pid_file(process_board.directory / name) for name in ("one", "two")]
    os.killpg(process_board.process.pid, signal.SIGKILL)
    process_board.process.wait()
    first.release()
    wait_until(lambda: "ended" in next(process_board.home.jobs_directory.glob("j1-*/1.record")).read_text())

    process_board.start()
    assert process_board.owner("job inspect", id="j1")["exit_code"] == 11
    assert re.fullmatch(r"\d{4}-\S+ unseen\n", get_job_log(process_board, "j1", timestamps=True))
    assert process_board.owner("job inspect", id="j2")["pid"] == pids[1]
    second.release()
    assert [process_board.owner("job wait", id=id)["exit_code"] for id in ("j2", "j3")] == [12, 13]
    assert get_job_log(process_board, "j2") == "adopted\n"

    process_board.kill()
    process_board.start()
    run_job(process_board, "true")
    assert sorted((process_board.directory / "ran").read_text().split()) == [
        "adopted",
        "ends-unseen",
        "pending",
    ]


def test_jobs_run_once_if_bot_is_killed_repeatedly_while_draining(process_board):
    rng = random.Random(3)
    for _ in range(4):
        for _ in range(rng.randint(10, 25)):
            enqueue_job(
                process_board,
                'echo $CREWBOARD_JOB >> ran; sleep 0.0$((RANDOM % 4)); exit "${CREWBOARD_JOB#j}"',
            )
        process_board.kill()
        process_board.start()
    wait_until(lambda: process_board.owner("job list")["total"] == 0)
    finished = process_board.owner("job list", all=True, limit=1000)["items"]
    assert sorted((process_board.directory / "ran").read_text().split()) == sorted(
        job["id"] for job in finished
    )
    assert all(f"j{job['exit_code']}" == job["id"] for job in finished)


def test_log_cap_and_timeout_apply_while_bot_is_down(process_board):
    barrier = JobBarrier(process_board.directory / "barrier")
    process_board.owner("job config", set=["max_log_mb=1"])
    enqueue_job(
        process_board,
        f"echo $$ > pid; echo first; {barrier.wait_command}; seq 2000000; sleep 100",
        timeout="4s",
    )
    pid = wait_for_pid_file(process_board.directory / "pid")
    process_board.kill()
    barrier.release()
    wait_until(lambda: not is_alive(pid))
    assert (
        sum(file.stat().st_size for file in process_board.home.jobs_directory.glob("j1-*/*.log*")) <= 1 << 20
    )
    process_board.start()
    assert process_board.owner("job wait", id="j1")["outcome"] == "timed_out"


def test_job_marked_running_but_never_launched_is_launched(board):
    board.stop()
    mark_running_without_launch(board, "echo once")
    board.start()
    assert board.owner("job wait", id="j1")["status"] == "completed"
    assert get_job_log(board, "j1") == "once\n"


def test_job_without_record_is_interrupted_after_reboot(board):
    board.stop()
    mark_running_without_launch(board, "touch ran")
    (board.home.jobs_directory / "boot").write_text("1000")
    board.start()
    job = board.owner("job wait", id="j1")
    assert (job["status"], job["outcome"], job["exit_code"]) == ("failed", "interrupted", None)
    assert not (board.directory / "ran").exists()


def test_recorded_but_unsent_stop_is_executed_after_restart(board):
    enqueue_job(board, "echo $$ > pid; exec sleep 100")
    pid = wait_for_pid_file(board.directory / "pid")
    board.stop()
    board.write_store(lambda tx: commands.stop_job(tx, BOT_ACTOR, 1))
    board.start()
    assert board.owner("job wait", id="j1")["status"] == "cancelled"
    assert not is_alive(pid)


def test_duplicate_spawn_request_runs_job_once(board):
    run_job(board, "echo x >> ran")

    async def resend_spawn_request():
        board.services.jobs._shim_client.spawn_job(board.read_store(records.get_job, 1), 1 << 20)

    board.run_coroutine(resend_spawn_request())
    run_job(board, "true")
    assert (board.directory / "ran").read_text() == "x\n"


def test_killed_shim_interrupts_its_jobs_and_is_replaced(board):
    job = wait_for_job_status(board, enqueue_job(board, "exec sleep 100"), "running")
    os.kill(get_shim_pid(job), signal.SIGKILL)
    assert board.owner("job wait", id="j1")["outcome"] == "interrupted"
    wait_until(lambda: not is_alive(job["pid"]))
    assert run_job(board, "true")["status"] == "completed"


def test_shim_ignores_sigterm_and_exits_after_last_job(board):
    barrier = JobBarrier(board.directory / "barrier")
    shim_pid = get_shim_pid(
        wait_for_job_status(board, enqueue_job(board, f"{barrier.wait_command}; exit 6"), "running")
    )
    os.kill(shim_pid, signal.SIGTERM)
    board.stop()
    barrier.release()
    wait_until(lambda: not is_alive(shim_pid))
    assert board.start().owner("job inspect", id="j1")["exit_code"] == 6


def test_daemon_holding_output_pipe_neither_blocks_job_nor_is_killed(board):
    barrier = JobBarrier(board.directory / "barrier")
    job = run_job(board, f"({barrier.wait_command}; echo late && touch survived) & echo done")
    assert job["status"] == "completed"
    barrier.release()
    wait_until((board.directory / "survived").exists)
    assert Path(job["log"]).read_text() == "done\n"


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="Only Linux has a file that is always full.")
def test_job_waits_while_disk_is_full(board):
    barrier = JobBarrier(board.directory / "barrier")
    board.owner("job config", set=["max_concurrency=1"])
    enqueue_job(board, barrier.wait_command)
    enqueue_job(board, "echo once")
    status_file = board.home.jobs_directory / f"j2-{board.read_store(records.get_job, 2).salt}" / "1.record"
    status_file.parent.mkdir()
    status_file.symlink_to("/dev/full")
    barrier.release()
    assert "disk is full" in wait_until(lambda: board.owner("job status")["persistence"]["problem"])
    status_file.unlink()
    assert board.owner("job wait", id="j2")["status"] == "completed"
    wait_until(lambda: board.owner("job status")["persistence"]["healthy"])
