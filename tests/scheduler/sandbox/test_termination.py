"""A sandboxed job terminates in the same way as any other job."""

import os
from datetime import timedelta

import pytest

from crewboard.models.core.enums import BOT_ACTOR
from crewboard.models.jobs import commands
from crewboard.models.settings import Settings
from crewboard.models.tables.jobs import JobOutcome, Lane
from crewboard.scheduler.jobs.shim.protocol import INTERRUPT_FIRST_VARIABLE
from crewboard.scheduler.sandbox.sandbox import Sandbox
from tests.support.processes import find_processes_in_directory
from tests.support.repos import ProcessBarrier, submit_slice, wait_for_idle_task
from tests.support.wait_utils import wait_until


@pytest.fixture
def start_job(board, tmp_path):
    sandbox = Sandbox(Settings(), board.home.directory, tmp_path / "worktrees")
    wrapper = board.run_coroutine(sandbox.build_wrapper(tmp_path))
    assert wrapper

    def enqueue_job(command, seconds=60, **options):
        options = {"lane": Lane.CHECK, "timeout": timedelta(seconds=seconds), "wrapper": wrapper} | options
        return board.run_coroutine(
            board.services.store.write(commands.enqueue_job, BOT_ACTOR, command, cwd=tmp_path, **options)
        )

    return enqueue_job


def wait_for_exit(board, job):
    job = board.run_coroutine(board.services.jobs.wait_for_job(job.id))
    return job.outcome, job.exit_code, job.signal


def test_exit_code_and_signal_are_propagated(board, start_job):
    expected_exits = {
        "exit 1": (JobOutcome.EXITED, 1, None),
        "exit 139": (JobOutcome.EXITED, 139, None),
        "kill -KILL $$": (JobOutcome.SIGNALLED, None, 9),
        "kill 0": (JobOutcome.SIGNALLED, None, 15),
        "yes | true; exit ${PIPESTATUS[0]}": (JobOutcome.EXITED, 141, None),
    }
    started = {command: start_job(command) for command in expected_exits}
    assert {command: wait_for_exit(board, job) for command, job in started.items()} == expected_exits


def test_cancel_sends_sigterm_to_every_process_with_grace_period(board, start_job, tmp_path):
    (tmp_path / "daemon").write_text(
        "trap 'sleep 0.1; touch cleaned_up; exit' TERM; touch ready; while :; do sleep 0.02; done"
    )
    job = start_job("trap 'exit 7' TERM; setsid bash daemon & wait")
    wait_until((tmp_path / "ready").exists)
    board.run_coroutine(board.services.store.write(commands.stop_job, BOT_ACTOR, job.id))
    assert wait_for_exit(board, job) == (JobOutcome.STOPPED, 7, None)
    assert (tmp_path / "cleaned_up").exists()
    assert not find_processes_in_directory(tmp_path)


def test_sigint_first_job_gets_sigterm_only_if_still_running(board, start_job, tmp_path):
    def start_and_stop_job(name, on_sigint, **options):
        traps = f"trap '{on_sigint}' INT; trap 'exit $((status + 1))' TERM"
        command = f"{traps}; touch {name}; while :; do sleep 0.1; done"
        job = start_job(command, env={INTERRUPT_FIRST_VARIABLE: "1"}, **options)
        wait_until((tmp_path / name).exists)
        board.run_coroutine(board.services.store.write(commands.stop_job, BOT_ACTOR, job.id))
        return job

    stopped = [
        start_and_stop_job("exits", "sleep 0.1; exit 10"),
        start_and_stop_job("continues", "status=20"),
        start_and_stop_job("unsandboxed", "sleep 0.1; exit 30", wrapper=()),
    ]
    assert [wait_for_exit(board, job)[1] for job in stopped] == [10, 21, 30]
    assert not find_processes_in_directory(tmp_path)


def test_process_ignoring_sigterm_is_killed_after_timeout_or_command_exit(board, start_job, tmp_path):
    hanging_job = start_job("trap '' TERM; setsid sleep 60 & sleep 60", seconds=2)
    exiting_job = start_job("trap '' TERM; setsid sleep 60 & exit 3")
    assert wait_for_exit(board, hanging_job) == (JobOutcome.TIMED_OUT, None, 9)
    assert wait_for_exit(board, exiting_job) == (JobOutcome.EXITED, 3, None)
    wait_until(lambda: not find_processes_in_directory(tmp_path), "every process to exit")


def test_sandboxed_job_survives_bot_kill(bubblewrap, new_board, repo, tmp_path):
    board = new_board(process=True, projects=repo.build_settings())
    barrier = ProcessBarrier(tmp_path)
    command = f"{barrier.command}; test ! -e {board.home.owner_token_path} && touch new"
    task_id = board.owner("add", title="Run it", run=command)["id"]
    barrier.wait_for_arrivals()
    board.kill()
    barrier.release()
    assert wait_for_idle_task(board.start().owner, task_id)["status"] == "completed"
    assert barrier.arrival_count == 1


def test_sandbox_start_failure_is_infrastructure_error(bubblewrap, new_board, repo, tmp_path, monkeypatch):
    (program := tmp_path / "tools/bwrap").parent.mkdir()
    program.write_text(f'#!/bin/sh\nexec {bubblewrap} --ro-bind {tmp_path}/needed /mnt "$@"\n')
    program.chmod(0o755)
    (tmp_path / "needed").mkdir()
    monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")
    board = new_board(projects=repo.build_settings())
    (tmp_path / "needed").rmdir()

    commit = repo.create_detached_commits({"new": ""})
    task = submit_slice(board, board.add_agent("coder"), commit, keeps=["true"])

    assert (task["status"], len(task["attempts"])) == ("errored", 1)
    assert "could not start: the sandbox failed" in task["reason"] and "needed" in task["reason"]
