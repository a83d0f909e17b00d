import pytest

from tests.support.repos import ProcessBarrier, Repo, submit_slice, wait_for_idle_task
from tests.support.wait_utils import wait_until

DONE_FILES = {"done.txt": "yes\n"}
PROVES = "test -f done.txt"


def test_landing_updates_checkout_and_preserves_uncommitted_changes(board, worker, repo):
    repo.write_files({"notes.txt": "half written\n", "scratch.txt": ""})
    commit = repo.create_detached_commits(DONE_FILES)
    task = submit_slice(board, worker, commit, proves=PROVES)
    assert task["status"] == "completed"
    assert repo.run_git("status", "--short").split() == ["M", "notes.txt", "??", "scratch.txt"]
    repo.commit_files({})
    assert repo.read_file("done.txt") == "yes"


def test_landing_on_other_branch_leaves_checkout_unchanged(board, worker, repo):
    repo.run_git("switch", "--create", "experiment")
    task = submit_slice(board, worker, repo.create_detached_commits(DONE_FILES), proves=PROVES)
    assert repo.resolve_ref() == task["commit"]
    assert repo.run_git("branch", "--show-current") == "experiment"
    assert not ((repo.path / "done.txt").exists())


@pytest.mark.parametrize("is_ignored", [False, True])
def test_conflicting_uncommitted_file_is_never_overwritten(board, worker, repo, is_ignored):
    commit = repo.create_detached_commits(DONE_FILES)
    repo.write_files({"done.txt": "mine\n", ".git/info/exclude": "done.txt" if is_ignored else ""})
    task = submit_slice(board, worker, commit, proves=PROVES)
    assert (task["status"], "done.txt" in task["reason"]) == ("unmerged", True)
    assert (repo.path / "done.txt").read_text() == "mine\n"

    repo.write_files({"done.txt": None})
    board.owner("answer", id="e1", text="Try again")
    task = wait_for_idle_task(worker, 1)
    assert (task["status"], len(task["attempts"]), repo.resolve_ref()) == ("completed", 1, commit)


def test_rebase_in_progress_blocks_landing(board, worker, repo):
    repo.commit_files({"notes.txt": "two\n"})
    commit = repo.create_detached_commits(DONE_FILES)
    repo.run_git("rebase", "--exec", "false", "HEAD~1", check=False)
    assert "rebase" in submit_slice(board, worker, commit, proves=PROVES)["reason"]


def test_advanced_branch_is_merged_and_rechecked_without_git_identity(board, worker, repo):
    commit = repo.create_detached_commits(DONE_FILES)
    concurrent_commit = repo.commit_files({"notes.txt": "two\n"})
    task = submit_slice(board, worker, commit, title="Finish it", proves=PROVES)
    assert (
        repo.run_git("log", "-1", "--format=%P|%an|%s")
        == f"{concurrent_commit} {commit}|Crewboard|Merge #1: Finish it"
    )
    assert task["attempts"][0]["proof"]["checks"][-1]["on"] == "merge"


def test_merge_uses_configured_git_identity(board, worker, repo):
    repo.run_git("config", "user.name", "The user")
    repo.run_git("config", "user.email", "user@example.invalid")
    repo.run_git("config", "merge.ff", "only")
    commit = repo.create_detached_commits(DONE_FILES)
    repo.commit_files({"notes.txt": "two\n"})
    submit_slice(board, worker, commit, proves=PROVES)
    assert repo.run_git("log", "-1", "--format=%an") == "The user"


def test_merge_that_fails_checks_does_not_land(board, worker, repo):
    commit = repo.create_detached_commits(DONE_FILES)
    tip = repo.commit_files({"strict.txt": ""})
    task = submit_slice(board, worker, commit, proves=PROVES, keeps="echo clash; test ! -f strict.txt")
    assert (task["status"], "clash" in task["reason"], repo.resolve_ref()) == ("unmerged", True, tip)


def test_merge_cannot_modify_protected_file(board, worker, repo):
    text = "".join(f"line {number}\n" for number in range(20))
    repo.commit_files({"draft.txt": text})
    commit = repo.create_detached_commits(DONE_FILES | {"draft.txt": text + "one more\n"})
    repo.commit_files({"draft.txt": None, "RULES.md": text})
    task = submit_slice(board, worker, commit, proves=PROVES, protect="RULES.md")
    assert "protected: RULES.md" in task["reason"]


@pytest.fixture
def conflicted_task(board, worker, repo):
    commit = repo.create_detached_commits(DONE_FILES | {"notes.txt": "the worker's\n"})
    repo.commit_files({"notes.txt": "the user's\n"})
    return submit_slice(board, worker, commit, proves=PROVES)


def test_conflict_files_and_commit_reach_next_worker(conflicted_task, board, repo):
    assert conflicted_task["status"] == "unmerged"
    assert "conflicts with main in notes.txt" in board.owner("escalations")["items"][0]["text"]
    assert conflicted_task["commit"] in repo.run_git("for-each-ref", "refs/crewboard")
    board.owner("retry", id=1)
    claim_output = board.add_agent("second").request_text("claim")
    assert "notes.txt" in claim_output
    assert conflicted_task["commit"][:10] in claim_output


def test_agent_retries_of_conflict_are_limited(conflicted_task, board, worker):
    orchestrator = board.add_agent("judge", "orchestrator")
    for _ in range(3):
        orchestrator("retry", id=1)
        worker("report", id=worker("claim")["id"], evidence="Redone.", commit=conflicted_task["commit"])
        assert wait_for_idle_task(orchestrator, 1)["status"] == "unmerged"
    assert orchestrator.assert_error("retry", id=1).code == "MAX_RETRIES_EXCEEDED"
    assert orchestrator.assert_error("answer", id="e4", text="Land it again").code == "MAX_RETRIES_EXCEEDED"
    assert board.owner("retry", id=1)["status"] == "pending"


def test_conflict_resolution_is_checked_and_lands(conflicted_task, board, repo):
    resolution = repo.create_detached_commits(DONE_FILES | {"notes.txt": "both\n"})
    assert board.owner("retry", id=1, commit=resolution)["status"] == "review"
    assert (wait_for_idle_task(board.owner, 1)["status"], repo.resolve_ref()) == ("completed", resolution)


def test_submitter_of_resolution_cannot_approve_it(conflicted_task, board, repo):
    board.owner("retry", id=1, commit=repo.create_detached_commits(DONE_FILES | {"conftest.py": ""}))
    wait_for_idle_task(board.owner, 1)
    assert board.owner.assert_error("verify", id=1, approve=True).code == "SELF_VERIFY"


def test_merge_is_tried_at_most_three_times_if_branch_keeps_advancing(new_board, repo):
    # The check simulates a user who commits between the merge and the branch update.
    board = new_board(projects=repo.build_settings(), sandbox={"mode": "off"})
    worker = board.add_agent("coder")
    commit = repo.create_detached_commits(DONE_FILES)
    repo.commit_files({"moved.txt": ""})
    commit_command = f"git -C {repo.path} -c user.name=u -c user.email=u commit -q --allow-empty -m more"
    task = submit_slice(
        board, worker, commit, proves=PROVES, keeps=f"test ! -f moved.txt || {commit_command}"
    )
    assert (task["status"], "each of 3 merges" in task["reason"]) == ("unmerged", True)
    assert repo.run_git("log", "--format=%s").split("\n").count("more") == 3


def test_landing_does_not_restore_commits_dropped_by_user(board, worker, repo):
    repo.commit_files({"mistake.txt": ""})
    submit_slice(board, worker, repo.create_detached_commits(DONE_FILES))
    repo.run_git("reset", "--hard", "HEAD~1")
    board.owner("verify", id=1, approve=True)
    assert "rewritten" in wait_for_idle_task(worker, 1)["reason"]


def test_concurrently_approved_slices_land_sequentially(board, worker, repo):
    commits = [repo.create_detached_commits({f"part{number}.txt": ""}) for number in range(5)]
    for number, commit in enumerate(commits):
        board.owner("add", title="Part", proves=f"test -f part{number}.txt")
        worker("report", id=worker("claim")["id"], evidence="Done.", commit=commit)
    assert [wait_for_idle_task(worker, number)["status"] for number in range(1, 6)] == ["completed"] * 5
    assert all(map(repo.has_landed, commits))
    assert repo.run_git("status", "--short") == ""


def test_landing_slice_cannot_be_cancelled_and_dependents_wait(board, worker, repo, tmp_path):
    barrier = ProcessBarrier(tmp_path)
    commit = repo.create_detached_commits(DONE_FILES)
    repo.commit_files({"moved.txt": ""})
    board.owner("add", title="First", proves=PROVES, keeps=f"test ! -f moved.txt || {{ {barrier.command}; }}")
    board.owner("add", title="Second", after=1)
    worker("report", id=worker("claim")["id"], evidence="Done.", commit=commit)
    barrier.wait_for_arrivals()
    assert board.owner.assert_error("cancel", id=1).code == "INVALID_STATUS"
    assert worker.assert_error("claim").code == "NOT_CLAIMABLE"
    barrier.release()
    assert worker("claim", wait="30s")["base"] == repo.resolve_ref()


@pytest.fixture
def remote(repo, tmp_path):
    remote = Repo.create(tmp_path / "remote", bare=True)
    repo.run_git("remote", "add", "origin", remote.path)
    repo.run_git("push", "origin", "main")
    return remote


def test_push_lands_on_current_remote_branch(new_board, repo, remote):
    board = new_board(projects=repo.build_settings(land="push"))
    initial_tip = repo.resolve_ref()
    other_clone = remote.create_clone()
    concurrent_commit = other_clone.commit_files({"theirs.txt": ""})
    other_clone.run_git("push")
    commit = repo.create_detached_commits(DONE_FILES)
    task = submit_slice(board, board.add_agent("coder"), commit, proves=PROVES)
    assert remote.has_landed(task["commit"])
    assert remote.has_landed(concurrent_commit)
    assert repo.resolve_ref() == initial_tip


def test_rejected_push_reports_remote_reason(new_board, repo, remote):
    remote.write_files({"hooks/pre-receive": "#!/bin/sh\necho main is protected\nexit 1\n"})
    (remote.path / "hooks/pre-receive").chmod(0o755)
    board = new_board(projects=repo.build_settings(land="push"))
    commit = repo.create_detached_commits(DONE_FILES)
    task = submit_slice(board, board.add_agent("coder"), commit, proves=PROVES)
    assert (task["status"], "main is protected" in task["reason"]) == ("unmerged", True)


@pytest.mark.parametrize("operation", ["answer", "retry"])
def test_manually_merged_conflict_completes_slice(conflicted_task, board, repo, operation):
    repo.run_git("merge", "--no-edit", "-Xours", conflicted_task["commit"])
    merged = repo.resolve_ref()
    if operation == "answer":
        board.owner("answer", id="e1", text="Land it again")
    else:
        board.owner("retry", id=1, commit="main")
    task = wait_for_idle_task(board.owner, 1)
    assert (task["status"], len(task["attempts"]), repo.resolve_ref()) == ("completed", 1, merged)


def test_relanding_unresolved_conflict_escalates_again(conflicted_task, board):
    board.owner("answer", id="e1", text="Land it again")
    assert wait_for_idle_task(board.owner, 1)["status"] == "unmerged"
    assert [item["id"] for item in board.owner("escalations")["items"]] == ["e2"]


def test_reopened_slice_is_not_completed_by_old_commit(board, worker, repo):
    commit = submit_slice(board, worker, repo.create_detached_commits(DONE_FILES), proves=PROVES)["commit"]
    board.owner("reopen", id=1)
    worker("report", id=worker("claim")["id"], evidence="Done before.", commit=commit)
    assert "on main already" in wait_for_idle_task(worker, 1)["attempts"][1]["note"]


def test_pause_defers_checks_and_landings_until_resume(board, worker, repo):
    submit_slice(board, worker, repo.create_detached_commits({"first.txt": ""}))
    initial_tip = repo.resolve_ref()
    board.owner("pause")
    board.owner("verify", id=1, approve=True)
    board.owner("add", title="Work", proves=PROVES)
    commit = repo.create_detached_commits(DONE_FILES)
    worker("report", id=worker("claim")["id"], evidence="Done.", commit=commit)
    board.advance_clock("1h")
    assert ([worker("show", id=n)["status"] for n in (1, 2)], repo.resolve_ref()) == (
        ["landing", "review"],
        initial_tip,
    )
    board.owner("resume")
    assert [wait_for_idle_task(worker, n)["status"] for n in (1, 2)] == ["completed"] * 2


def test_unmerged_commit_survives_cleanup_and_is_not_redone(board, worker, repo):
    commit = repo.create_detached_commits(DONE_FILES)
    repo.write_files({"done.txt": "mine\n"})
    submit_slice(board, worker, commit, proves=PROVES)
    board.restart().advance_clock("400d")
    wait_until(lambda: len(repo.run_git("worktree", "list").splitlines()) == 1, "the worktrees to be removed")
    repo.run_git("-c", "gc.reflogExpireUnreachable=now", "gc", "--prune=now")
    task = board.owner("show", id=1)
    assert (task["status"], task["commit"], len(task["attempts"])) == ("unmerged", commit, 1)
    assert repo.run_git("ls-tree", "--name-only", commit, "done.txt") == "done.txt"
    assert worker.assert_error("claim").code == "NOT_CLAIMABLE"


def test_approved_slice_cancelled_during_checks_never_lands(board, worker, repo, tmp_path):
    barrier = ProcessBarrier(tmp_path)
    commit = repo.create_detached_commits(DONE_FILES)
    board.owner("add", title="Work", keeps=barrier.command)
    worker("report", id=worker("claim")["id"], evidence="Done.", commit=commit)
    barrier.wait_for_arrivals()
    board.owner("verify", id=1, approve=True)
    board.owner("cancel", id=1)
    barrier.release()
    board.restart()
    later_task = submit_slice(
        board, worker, repo.create_detached_commits({"later.txt": ""}), proves="test -f later.txt"
    )
    assert (later_task["status"], wait_for_idle_task(worker, 1)["status"]) == ("completed", "cancelled")
    assert not repo.has_landed(commit)
