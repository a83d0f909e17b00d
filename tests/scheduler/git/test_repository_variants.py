"""Repository layouts and git configurations that occur in practice."""

import os
import subprocess

import pytest

from tests.support.repos import Repo, submit_slice, wait_for_idle_task
from tests.support.wait_utils import wait_until

DONE_FILES = {"done.txt": "yes\n"}
PROVES = "test -f done.txt"
CUSTOM_GIT_CONFIG = {
    "merge.ff": "false",
    "merge.autoStash": "true",
    "branch.main.mergeOptions": "--no-ff --squash",
    "rerere.enabled": "true",
    "diff.renames": "copies",
    "diff.noprefix": "true",
    "diff.external": "false",
    "status.showUntrackedFiles": "no",
    "commit.gpgSign": "true",
    "color.ui": "always",
    "submodule.recurse": "true",
}


def create_bare_clone(repo):
    repo.run_git("clone", "--bare", ".", path := repo.path.with_name("the app.git"))
    return Repo(path)


def create_linked_worktree(repo):
    return repo.add_worktree()


def apply_custom_config(repo):
    for key, value in CUSTOM_GIT_CONFIG.items():
        repo.run_git("config", key, value)
    return repo


def migrate_to_reftable(repo):
    if "--ref-format" not in subprocess.run(["git", "init", "-h"], capture_output=True, text=True).stdout:
        pytest.skip("this git has no reftable")
    repo.run_git("refs", "migrate", "--ref-format=reftable")
    return repo


@pytest.mark.parametrize(
    "prepare_repository",
    [create_bare_clone, create_linked_worktree, apply_custom_config, migrate_to_reftable],
)
def test_run_slice_and_merged_report_land(new_board, tmp_path, prepare_repository):
    repo = Repo.create(tmp_path / "my äpp", {"notes.txt": "one\n"})
    repo.run_git("branch", "work", repo.create_detached_commits(DONE_FILES))
    project = prepare_repository(repo)
    board = new_board(projects=project.build_settings(setup="true"), worktrees=str(tmp_path / "work trees"))
    board.owner("add", title="Generate", run="echo made > made.txt")
    assert wait_for_idle_task(board.owner, 1)["status"] == "completed"
    assert submit_slice(board, board.add_agent("coder"), "work", proves=PROVES)["status"] == "completed"
    assert project.run_git("ls-tree", "--name-only", "main").split() == ["done.txt", "made.txt", "notes.txt"]
    assert repo.run_git("status", "--short") == ""


def test_worktree_removal_does_not_trust_files_left_by_job(new_board, repo, tmp_path):
    user_worktree = repo.add_worktree()
    worktree_root = tmp_path / "trees"
    board = new_board(projects=repo.build_settings(), sandbox={"mode": "off"}, worktrees=str(worktree_root))
    destructive_command = (
        f"cp {user_worktree.path}/.git .git; ln -s {user_worktree.path} link; mkdir -p a/b; chmod 0 a/b a"
    )
    commit = repo.create_detached_commits(DONE_FILES)
    task = submit_slice(
        board,
        board.add_agent("coder"),
        commit,
        keeps=destructive_command,
    )
    assert task["status"] == "review"
    wait_until(lambda: not any((worktree_root / "app").iterdir()), "the worktree to be removed")
    assert len(repo.run_git("worktree", "list").splitlines()) == 2
    assert user_worktree.run_git("status", "--short") == ""


def test_checks_see_all_files_despite_sparse_checkout(board, worker, repo):
    repo.commit_files({"near/a": "", "far/b": ""})
    commit = repo.create_detached_commits(DONE_FILES)
    repo.run_git("sparse-checkout", "set", "near")
    assert submit_slice(board, worker, commit, proves=PROVES, keeps="test -f far/b")["status"] == "completed"
    assert not (repo.path / "far").exists()


def test_setup_fetches_submodules_without_affecting_user_checkout(new_board, repo, tmp_path):
    library = Repo.create(tmp_path / "library", {"lib.txt": "1\n"})
    allow = "protocol.file.allow=always"
    repo.run_git("-c", allow, "submodule", "add", library.path, "vendor")
    repo.commit_files({})
    board = new_board(projects=repo.build_settings(setup=f"git -c {allow} submodule update --init"))
    commit = repo.create_detached_commits(DONE_FILES)
    task = submit_slice(
        board, board.add_agent("coder"), commit, proves=PROVES, keeps="test -f vendor/lib.txt"
    )
    assert (task["status"], repo.run_git("status", "--short")) == ("completed", "")
    assert Repo(repo.path / "vendor").run_git("rev-parse", "--show-toplevel") == str(repo.path / "vendor")


def test_missing_history_in_shallow_clone_consumes_no_attempt(new_board, repo, tmp_path):
    repo.run_git("branch", "work", repo.create_detached_commits(DONE_FILES))
    repo.commit_files({"later.txt": ""})
    repo.run_git("clone", "--depth=1", repo.path.as_uri(), shallow := tmp_path / "shallow")
    board = new_board(projects=Repo(shallow).build_settings())
    task = submit_slice(board, board.add_agent("coder"), "work", proves=PROVES)
    assert (task["status"], task["attempts_used"], "--unshallow" in task["reason"]) == ("errored", 0, True)
    Repo(shallow).run_git("fetch", "--unshallow")
    board.owner("retry", id=1)
    assert wait_for_idle_task(board.owner, 1)["status"] == "completed"


def test_unusual_file_names_are_supported(board, worker, repo):
    names = [os.fsdecode(b"caf\xe9"), "two\nlines", "a\ttab", ":(top)*", "--force", '<b>"x"']
    files = {f"{directory}{name}": "" for name in names for directory in ("", "tests/")}
    commit = repo.create_detached_commits(DONE_FILES | files)
    assert submit_slice(board, worker, commit, proves=PROVES)["status"] == "completed"
    task = submit_slice(
        board,
        worker,
        repo.create_detached_commits({f"docs/{name}.md": "" for name in names}),
        protect="docs/**/*.md",
    )
    assert task["attempts"][0]["note"].endswith(" and 1 more.")


def test_fetch_preserves_tags_and_tracking_branches(new_board, repo):
    bot_clone = repo.create_clone()
    bot_clone.run_git("tag", "not-pushed")
    bot_clone.run_git("config", "remote.origin.pruneTags", "true")
    repo.run_git("branch", "work", repo.create_detached_commits(DONE_FILES))
    initial_refs = bot_clone.run_git("for-each-ref", "refs/tags", "refs/remotes")
    board = new_board(projects=bot_clone.build_settings())
    assert submit_slice(board, board.add_agent("coder"), "work", proves=PROVES)["status"] == "completed"
    assert bot_clone.run_git("for-each-ref", "refs/tags", "refs/remotes") == initial_refs


def test_remote_password_is_redacted_in_messages(board, worker, repo, tmp_path, monkeypatch):
    repo.run_git("remote", "add", "origin", "mock://me:hunter2@127.0.0.1/app")
    (helper := tmp_path / "git-remote-mock").write_text('#!/bin/sh\necho "cannot reach $2" >&2; exit 1\n')
    helper.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    board.owner("add", title="Work", keeps="git remote -v; false")
    worker("claim")
    error = worker.assert_error("report", id=1, evidence="Done.", commit="work")
    assert "cannot reach mock://[secret]@127.0.0.1" in error.message
    worker("report", id=1, evidence="Done.", commit=repo.create_detached_commits(DONE_FILES))
    task = wait_for_idle_task(worker, 1)
    assert "mock://[secret]@127.0.0.1" in task["attempts"][0]["note"]
    assert "hunter2" not in str(task)


def test_approved_work_waits_for_project_removed_from_settings(board, worker, repo):
    commit = submit_slice(board, worker, repo.create_detached_commits(DONE_FILES))["commit"]
    board.home.config_path.write_text(
        board.home.config_path.read_text().replace("projects.app", "projects.other")
    )
    board.restart().owner("verify", id=1, approve=True)
    assert "There is no project “app”" in wait_for_idle_task(board.owner, 1)["reason"]
    board.update_settings()
    board.restart().owner("retry", id=1)
    assert (wait_for_idle_task(board.owner, 1)["status"], repo.resolve_ref()) == ("completed", commit)


def test_commit_fetched_without_history_reports_unshallow_hint(new_board, repo):
    clone = repo.create_clone()
    repo.run_git("branch", "work", commit := repo.create_detached_commits(DONE_FILES))
    clone.run_git("fetch", "--depth=1", repo.path.as_uri(), "work")
    board = new_board(projects=clone.build_settings())
    task = submit_slice(board, board.add_agent("coder"), commit, proves=PROVES)
    assert (task["status"], "--unshallow" in task["reason"]) == ("errored", True), task["reason"]
