"""SIGKILL at each landing step. A `git` wrapper on PATH runs real git, then kills the bot at that step."""

import shutil

import pytest

from tests.support.repos import ProcessBarrier, wait_for_idle_task
from tests.support.wait_utils import TIMEOUT_SECONDS

pytestmark = pytest.mark.slow

GIT_WRAPPER = """#!/bin/sh
{git} "$@"
status=$?
[ -s {trigger_file} ] && case "$*" in *"$(cat {trigger_file})"*) rm {trigger_file} 2>/dev/null && kill -9 $PPID ;; esac
exit $status
"""
# Each entry is a git command and whether the target branch is checked out.
STEPS = [
    ("merge-base", True),
    ("checkout --quiet", True),
    ("merge --quiet --ff --commit", True),
    ("merge --quiet --ff-only", True),
    ("worktree list", False),
    ("update-ref -m", False),
]


def report_and_advance_branch(board, repo, number, **options):
    commit = repo.create_detached_commits({f"done{number}.txt": ""})
    board.owner("add", title="Work", **options)
    worker = board.add_agent(f"coder{number}")
    worker("report", id=worker("claim")["id"], evidence="Done.", commit=commit)
    wait_for_idle_task(worker, number)
    return commit, repo.commit_files({"moved.txt": str(number)})


def assert_landed_once(board, repo, number, commit, branch_tip):
    task = wait_for_idle_task(board.owner, number)
    assert (task["status"], len(task["attempts"])) == ("completed", 1)
    assert repo.run_git("log", "-1", "--format=%P", "main") == f"{branch_tip} {commit}"
    assert [event["type"] for event in task["events"]].count("task:landed") == 1
    assert repo.run_git("status", "--short") == ""


def test_landing_killed_after_any_step_lands_commit_exactly_once(new_board, repo, tmp_path):
    """All steps share one board, because bot startup dominates the test's duration."""
    trigger_file = tmp_path / "trigger"
    wrapper_path = tmp_path / "bin" / "git"
    wrapper_path.parent.mkdir()
    wrapper_path.write_text(GIT_WRAPPER.format(trigger_file=trigger_file, git=shutil.which("git")))
    wrapper_path.chmod(0o755)
    board = new_board(process=True, start=False, projects=repo.build_settings())
    board.environment["PATH"] = f"{wrapper_path.parent}:{board.environment['PATH']}"
    board.start()
    for number, (step, is_checked_out) in enumerate(STEPS, 1):
        print(f"Killed after: git {step}")
        commit, branch_tip = report_and_advance_branch(board, repo, number, keeps="true")
        if not is_checked_out:
            repo.run_git("switch", "--force-create", "experiment")

        trigger_file.write_text(step)
        board.owner.run_cli("verify", number, "--approve")
        assert board.process.wait(TIMEOUT_SECONDS) == -9
        assert_landed_once(board.start(), repo, number, commit, branch_tip)
        repo.run_git("switch", "main")


def test_landing_killed_during_checks_reruns_them_after_old_checks_exit(new_board, repo, tmp_path):
    barrier = ProcessBarrier(tmp_path)
    board = new_board(process=True, projects=repo.build_settings())
    lock_command = f"mkdir {tmp_path}/lock || exit; trap 'sleep 2; rmdir {tmp_path}/lock; exit' TERM"
    commit, branch_tip = report_and_advance_branch(
        board, repo, 1, keeps=f"test ! -f moved.txt || {{ {lock_command}; {barrier.command}; }}"
    )
    board.owner("verify", id=1, approve=True)
    barrier.wait_for_arrivals()
    board.kill()
    board.start()
    barrier.wait_for_arrivals(2)
    assert repo.resolve_ref() == branch_tip
    barrier.release()
    assert_landed_once(board, repo, 1, commit, branch_tip)


def test_run_slice_is_adopted_after_sigkill_and_not_rerun(new_board, repo, tmp_path):
    barrier = ProcessBarrier(tmp_path)
    board = new_board(process=True, projects=repo.build_settings())
    board.owner(
        "add", title="Generate", run=f"echo first >> made.txt; {barrier.command}; echo second >> made.txt"
    )
    barrier.wait_for_arrivals()
    board.kill()
    board.start()
    barrier.release()
    task = wait_for_idle_task(board.owner, 1)
    assert (task["status"], task["attempts_used"], barrier.arrival_count) == ("completed", 0, 1)
    assert repo.read_file("made.txt") == "first\nsecond"
