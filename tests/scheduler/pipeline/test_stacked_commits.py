"""A worker bases the next slice on its previous commit instead of on the target branch."""

import pytest

from tests.support.repos import submit_slice, wait_for_idle_task
from tests.support.wait_utils import wait_until


@pytest.fixture
def stacked_task(board, worker, repo):
    first = submit_slice(board, worker, repo.create_detached_commits({"first.txt": ""}))
    commit = repo.create_detached_commits({"second.txt": ""}, start=first["commit"])
    return submit_slice(board, worker, commit, proves="test -f second.txt")


def test_unreviewed_commit_does_not_land_with_verified_slice(stacked_task, repo):
    assert stacked_task["status"] == "review"
    assert "includes work on #1" in stacked_task["attempts"][0]["proof"]["concerns"][0]
    assert repo.run_git("ls-tree", "--name-only", "main") == "notes.txt"


def test_rejected_and_cancelled_commit_does_not_land_with_verified_slice(board, worker, repo):
    first = submit_slice(
        board, worker, repo.create_detached_commits({"notes.txt": "changed"}), protect="notes.txt"
    )
    board.owner("cancel", id=1)
    commit = repo.create_detached_commits({"second.txt": ""}, start=first["commit"])
    assert submit_slice(board, worker, commit, proves="test -f second.txt")["status"] == "review"


def test_second_slice_is_verified_alone_after_first_lands(stacked_task, board, repo):
    board.owner("verify", id=1, approve=True)
    wait_until(lambda: board.owner("show", id=2)["status"] == "completed")
    assert wait_for_idle_task(board.owner, 2)["attempts"][0]["proof"]["diff"]["paths"] == ["second.txt"]
    assert repo.resolve_ref() == stacked_task["commit"]


def test_chain_reported_together_lands_automatically(board, worker, repo):
    commits = ["main"]
    for number in range(4):
        commits.append(repo.create_detached_commits({f"part{number}": ""}, start=commits[-1]))
        board.owner("add", title="Part", proves=f"test -f part{number}")
    for commit in commits[1:]:
        worker("report", id=worker("claim")["id"], evidence="Done.", commit=commit)
    wait_until(lambda: board.owner("list", status="completed")["total"] == 4)
    assert repo.resolve_ref() == commits[-1]


def test_branch_that_merged_main_is_verified_on_its_own_changes(board, worker, repo):
    checkout = repo.add_worktree()
    checkout.commit_files({"mine.txt": ""})
    repo.commit_files({"theirs.txt": ""})
    checkout.run_git("merge", "--no-edit", "main")
    task = submit_slice(board, worker, checkout.resolve_ref("HEAD"), proves="test -f mine.txt")
    assert (task["status"], task["attempts"][0]["proof"]["diff"]["paths"]) == ("completed", ["mine.txt"])
