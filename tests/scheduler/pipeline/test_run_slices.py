import pytest

from tests.support.repos import ProcessBarrier, wait_for_idle_task
from tests.support.wait_utils import wait_until


def test_bot_runs_commits_checks_and_lands_run_slice(new_board, repo):
    board = new_board(projects=repo.build_settings(setup="mkdir -p env && touch env/junk"))
    board.owner(
        "add", title="Regenerate", run="echo made > client.txt; rm notes.txt", keeps="test -s client.txt"
    )
    task = wait_for_idle_task(board.owner, 1)
    assert (task["status"], task["basis"]) == ("completed", "checks")
    assert repo.run_git("ls-tree", "-r", "--name-only", "main") == "client.txt"
    assert repo.run_git("log", "-1", "--format=%s") == "Regenerate"


def test_chained_run_slices_see_landed_commits_and_leave_no_worktree(board, repo):
    board.owner("pause")
    board.owner("add", title="First", run="echo a > a.txt", keeps="test -f a.txt")
    board.owner("add", title="Second", run="git show HEAD:a.txt > b.txt", keeps="cmp a.txt b.txt", after=1)
    board.owner("add", title="Third", run="echo c > c.txt", after=2)
    board.owner("add", title="Never started", run="true", after=3)
    repo.write_files({"c.txt": "uncommitted"})
    board.owner("resume")
    wait_until(lambda: board.owner("show", id=3)["status"] == "unmerged", "the third landing to fail")
    assert (repo.read_file("b.txt"), len(board.owner("show", id=2)["attempts"])) == ("a", 1)
    pinned = repo.run_git("for-each-ref", "--format=%(subject)", "refs/crewboard/tasks")
    assert pinned.split() == ["First", "Second", "Third"]
    wait_until(lambda: len(repo.run_git("worktree", "list").splitlines()) == 1, "the worktrees to be removed")


def test_run_without_changes_completes_without_commit(board, repo):
    initial_tip = repo.resolve_ref()
    board.owner("add", title="Smoke test", run="true")
    assert (wait_for_idle_task(board.owner, 1)["status"], repo.resolve_ref()) == ("completed", initial_tip)


def test_run_with_same_failure_twice_blocks(board):
    board.owner("add", title="Build", run="echo no rule for target; exit 2")
    task = wait_for_idle_task(board.owner, 1)
    assert (task["status"], [attempt["outcome"] for attempt in task["attempts"]]) == (
        "blocked",
        ["failed"] * 2,
    )
    assert "exited 2" in task["attempts"][0]["note"]
    assert "no rule for target" in task["attempts"][0]["note"]


def test_run_slice_must_pass_its_checks(board, repo):
    board.owner("add", title="Rewrite", run="echo changed > notes.txt", protect="notes.txt")
    assert (wait_for_idle_task(board.owner, 1)["status"], repo.read_file("notes.txt")) == ("blocked", "one")


def test_only_bot_claims_run_slice_and_only_after_prerequisites(board, worker):
    board.owner("add", title="First", project="none")
    board.owner("add", title="Second", run="true", after=1)
    worker("report", id=worker("claim")["id"], evidence="Done.")
    assert wait_for_idle_task(worker, 2)["status"] == "pending"
    board.owner("verify", id=1, approve=True)
    assert worker.assert_error("claim", id=2).code == "NOT_CLAIMABLE"
    assert wait_for_idle_task(worker, 2)["status"] == "completed"


def test_stale_run_slice_is_reported_again_without_rerun(board, tmp_path):
    (barrier := ProcessBarrier(tmp_path)).release()
    board.owner("add", title="Configure", run=f"{barrier.command}; touch pytest.ini")
    assert wait_for_idle_task(board.owner, 1)["status"] == "review"
    board.advance_clock("25h")
    task = wait_for_idle_task(board.owner, 1)
    assert (task["status"], task["attempt"], barrier.arrival_count) == ("review", 2, 1)


def test_run_slice_without_project_runs_in_cwd(board, tmp_path):
    board.owner.run_cli(
        "add", "Touch", "--project", "none", "--run", "touch made", "--cwd", ".", cwd=tmp_path
    )
    assert (wait_for_idle_task(board.owner, 1)["status"], (tmp_path / "made").exists()) == ("completed", True)


def test_run_output_in_directory_created_by_setup_is_committed(new_board, repo):
    board = new_board(projects=repo.build_settings(setup="mkdir generated"))
    board.owner("add", title="Generate", run="echo made > generated/client.txt")
    task = wait_for_idle_task(board.owner, 1)
    assert task["status"] == "completed"
    assert repo.read_file("generated/client.txt") == "made"


@pytest.mark.parametrize("review_outcome", ["rejected", "stale"])
def test_commit_from_retry_is_never_treated_as_command_output(board, repo, review_outcome):
    board.owner("add", title="Build", run="false")
    wait_for_idle_task(board.owner, 1)
    commit = repo.create_detached_commits({"forged.txt": ""})
    board.add_agent("lead", "orchestrator")("retry", id=1, commit=commit)
    assert wait_for_idle_task(board.owner, 1)["status"] == "review"
    if review_outcome == "stale":
        board.advance_clock("25h")
    else:
        board.owner("verify", id=1, reject=True, note="No.")
    task = wait_for_idle_task(board.owner, 1)
    assert (task["status"], task["attempts"][-1]["outcome"]) == ("blocked", "failed")
