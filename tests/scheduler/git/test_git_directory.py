"""Each assumption that git_directory.py makes about git's files, checked against the installed git."""

import os
import subprocess
from pathlib import Path

import pytest

from crewboard.scheduler.git import git_directory
from tests.support.repos import Repo

MAIN_REF = "refs/heads/main"


@pytest.fixture
def common_directory(repo):
    return repo.path / ".git"


@pytest.fixture
def worktree(common_directory, tmp_path):
    path = tmp_path / "work trees" / "1-a1-work"
    git_directory.register_worktree(common_directory, path)
    return Repo(path)


def list_worktree_paths(repo):
    lines = repo.run_git("worktree", "list", "--porcelain").splitlines()
    return {Path(line.removeprefix("worktree ")) for line in lines if line.startswith("worktree ")}


def migrate_to_reftable(repo):
    if "--ref-format" not in subprocess.run(["git", "init", "-h"], capture_output=True, text=True).stdout:
        pytest.skip("this git has no reftable")
    repo.run_git("refs", "migrate", "--ref-format=reftable")


@pytest.mark.parametrize("object_format", ["sha1", "sha256"])
def test_loose_ref_file_holds_commit_hash(tmp_path, object_format):
    repo = Repo(tmp_path)
    repo.run_git("init", "--initial-branch=main", f"--object-format={object_format}")
    commit = repo.commit_files({})
    assert git_directory.read_loose_ref(tmp_path / ".git", MAIN_REF) == commit


def test_packed_ref_is_left_to_git_until_it_is_updated(repo, common_directory):
    repo.run_git("pack-refs", "--all")
    assert git_directory.read_loose_ref(common_directory, MAIN_REF) is None
    commit = repo.commit_files({})
    assert git_directory.read_loose_ref(common_directory, MAIN_REF) == commit


def test_symbolic_and_missing_refs_are_left_to_git(repo, common_directory):
    repo.run_git("symbolic-ref", "refs/heads/alias", MAIN_REF)
    assert git_directory.read_loose_ref(common_directory, "refs/heads/alias") is None
    assert git_directory.read_loose_ref(common_directory, "refs/heads/missing") is None


def test_reftable_refs_are_left_to_git(repo, common_directory):
    migrate_to_reftable(repo)
    assert git_directory.read_loose_ref(common_directory, MAIN_REF) is None
    assert git_directory.read_head_if_on_branch(common_directory, common_directory, MAIN_REF) is None


@pytest.mark.parametrize("switch_option", ["--detach", "--create=main2"])
def test_head_file_names_checked_out_branch(repo, common_directory, switch_option):
    head = git_directory.read_head_if_on_branch(common_directory, common_directory, MAIN_REF)
    assert head == repo.resolve_ref()
    repo.run_git("switch", switch_option)
    assert git_directory.read_head_if_on_branch(common_directory, common_directory, MAIN_REF) is None


def test_pointer_file_names_git_directory_of_worktree_and_of_submodule(repo, tmp_path):
    library = Repo.create(tmp_path / "library", {"a": ""})
    repo.run_git("-c", "protocol.file.allow=always", "submodule", "add", library.path, "vendor")
    for checkout in (repo.add_worktree(), Repo(repo.path / "vendor")):
        expected = Path(checkout.run_git("rev-parse", "--absolute-git-dir"))
        assert git_directory.get_worktree_git_directory(checkout.path).resolve() == expected


@pytest.mark.parametrize("ref_format", ["files", "reftable"])
def test_git_accepts_registered_worktree_before_and_after_checkout(
    repo, common_directory, tmp_path, ref_format
):
    if ref_format == "reftable":
        migrate_to_reftable(repo)
    worktree = Repo(tmp_path / "work")
    git_directory.register_worktree(common_directory, worktree.path)
    repo.run_git("fsck")
    repo.run_git("worktree", "prune", "--expire=now")
    assert list_worktree_paths(repo) == {repo.path, worktree.path}

    worktree.run_git("checkout", "--detach", "main")
    assert (worktree.path / "notes.txt").read_text() == "one\n"
    assert worktree.run_git("status", "--short") == ""
    assert repo.run_git("branch", "--list", "crewboard-*") == ""


def test_detached_head_of_registered_worktree_is_loose_ref(worktree):
    worktree.run_git("checkout", "--detach", "main")
    commit = worktree.commit_files({"new": ""})
    worktree_git_directory = git_directory.get_worktree_git_directory(worktree.path)
    assert git_directory.read_loose_ref(worktree_git_directory, "HEAD") == commit


def test_git_ignores_registration_without_gitdir_file(repo, worktree):
    worktree_git_directory = git_directory.get_worktree_git_directory(worktree.path)
    (worktree_git_directory / "gitdir").unlink()
    (worktree_git_directory / "commondir").write_text("")
    assert list_worktree_paths(repo) == {repo.path}
    repo.run_git("fsck")


def test_unregistering_keeps_user_worktree_whose_directory_is_absent(
    repo, common_directory, worktree, tmp_path
):
    user_worktree = repo.add_worktree()
    user_worktree.path.rename(tmp_path / "unmounted")
    git_directory.unregister_worktree(common_directory, worktree.path)
    assert list_worktree_paths(repo) == {repo.path, user_worktree.path}


def test_sync_ref_syncs_file_that_git_wrote_and_its_directories(repo, common_directory, monkeypatch):
    repo.run_git("update-ref", "refs/new/name", "main")
    synced_inodes = set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced_inodes.add(os.fstat(descriptor).st_ino))
    git_directory.sync_ref(common_directory, "refs/new/name")
    expected_paths = [common_directory / name for name in ("refs", "refs/new", "refs/new/name")]
    assert synced_inodes == {path.stat().st_ino for path in expected_paths}


@pytest.mark.parametrize("index_option", ["--index-version=2", "--index-version=4", "--split-index"])
def test_gitlink_is_visible_in_index_bytes(repo, worktree, index_option):
    worktree.run_git("checkout", "--detach", "main")
    commit = worktree.run_git("rev-parse", "HEAD")
    worktree.run_git("update-index", "--add", "--cacheinfo", f"160000,{commit},library")
    worktree.run_git("update-index", index_option)
    assert git_directory.may_have_gitlinks(worktree.path)


def test_index_without_gitlink_rules_out_nested_repositories(worktree):
    # An entry that is read from a tree has no timestamps or inode, which could contain the mode's bytes by chance.
    worktree.run_git("read-tree", "main")
    assert not git_directory.may_have_gitlinks(worktree.path)


def test_ref_list_matches_git_for_loose_packed_and_symbolic_refs(repo, common_directory):
    repo.run_git("branch", "packed")
    repo.run_git("tag", "--annotate", "--message=Release", "v1")
    repo.run_git("pack-refs", "--all")
    repo.run_git("update-ref", "refs/remotes/origin/main", repo.commit_files({}))
    repo.run_git("symbolic-ref", "refs/remotes/origin/HEAD", "refs/remotes/origin/main")
    (common_directory / "refs/heads/main.lock").write_text(repo.run_git("rev-parse", "packed"))
    prefixes = ("refs/heads/", "refs/tags/", "refs/remotes/")
    expected = repo.run_git("for-each-ref", "--format=%(objectname) %(refname)", *prefixes)
    assert sorted(git_directory.list_refs(common_directory, prefixes).splitlines()) == sorted(
        expected.splitlines()
    )


def test_ref_is_created_directly_only_in_a_directory_that_git_created(repo, common_directory):
    commit, refs_directory = repo.run_git("rev-parse", "main"), common_directory / "refs/pins"
    assert not git_directory.create_loose_ref(refs_directory, "2/pin", commit)
    repo.run_git("update-ref", "refs/pins/1/pin", commit)
    assert git_directory.create_loose_ref(refs_directory, "2/pin", commit)
    assert repo.run_git("rev-parse", "refs/pins/2/pin") == commit
    assert repo.run_git("for-each-ref", "--format=%(refname)", "refs/pins/2") == "refs/pins/2/pin"
