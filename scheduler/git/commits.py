"""Obtain the commit of a slice's work: commit the changes in a worktree, or resolve the ref that a member reports.

A commit references each nested repository, such as a submodule, and contains none of its files.
git never runs with a nested repository's configuration, which the work may have written.
"""

import asyncio
import os
import re
from collections.abc import Sequence
from pathlib import Path

from crewboard.models.core.errors import InvalidInputError, quote_value
from crewboard.scheduler.git import git_directory
from crewboard.scheduler.git.command import GitError, run_git, try_git
from crewboard.scheduler.git.private_repository import PrivateRepository
from crewboard.scheduler.git.repository import FETCHED_REF_PREFIX, Repository

_GITLINK_MODE_PREFIX = "160000 "
_SETUP_EDITS_FILE_NAME = "crewboard-edited-by-setup"

# To reject an empty commit, git would run `git status`, including in nested repositories.
_COMMIT_ARGUMENTS = ("commit", "--quiet", "--allow-empty", "--cleanup=whitespace")
# Stored in the worktree's git directory, so that both are removed together.
_PATHSPEC_FILE_NAME = "crewboard-pathspecs"
_MAX_CLEANED_PATHS = 5000
_PATHSPEC_MAGIC_ENV = {"GIT_LITERAL_PATHSPECS": "0"}
_ABBREVIATED_HASH_PATTERN = re.compile(r"[0-9a-f]{7,64}", re.IGNORECASE)


async def record_setup_artifacts(worktree: Path) -> None:
    """Record the untracked files that the setup created, such as a .venv, to exclude them from the commit.

    Call this before the work starts.
    """
    # An empty directory created by the setup is meant for the work's files, so it is not excluded.
    options = ("-z", "--others", "--exclude-standard", "--directory", "--no-empty-directory")
    untracked = await run_git(worktree, "ls-files", *options)
    pathspecs = [".", *(f":(exclude,literal){path}" for path in untracked.split("\0")[:-1])]
    metadata_directory = await asyncio.to_thread(git_directory.get_worktree_git_directory, worktree)
    pathspec_file = metadata_directory / _PATHSPEC_FILE_NAME
    await asyncio.to_thread(pathspec_file.write_bytes, os.fsencode("\0".join(pathspecs)))
    await record_setup_submodule_edits(worktree)


async def commit_work(
    repository: Repository, worktree: Path, task_id: int, title: str, ignored_artifacts: Sequence[str] = ()
) -> str:
    """Commit any uncommitted changes, then pin and return the worktree's HEAD.

    `ignored_artifacts` holds gitignore patterns for new files that must not be committed.
    """
    private_repository = await PrivateRepository.from_worktree(worktree)
    await asyncio.to_thread(_remove_worktree_locks, private_repository.real_git_directory)
    await private_repository.import_commits()
    pathspec_options = await asyncio.to_thread(_build_pathspec_options, private_repository.real_git_directory)
    has_staged_changes = await _stage_changes(worktree, ignored_artifacts, pathspec_options)
    while await flatten_undeclared_repositories(repository, worktree):
        has_staged_changes = await _stage_changes(worktree, ignored_artifacts, pathspec_options)
    if has_staged_changes or await _index_differs_from_head(worktree):
        message = f"--message={title}\n\nCrewboard-Task: {task_id}"
        await run_git(worktree, *_COMMIT_ARGUMENTS, message, env=await repository.get_identity_env())
    commit = await private_repository.read_real_head()
    await repository.pin_commit(commit, task_id)
    return commit


async def resolve_reported_commit(repository: Repository, ref: str, task_id: int) -> str:
    """Resolve `ref`, locally or at the remote, and pin the commit so that it is never garbage-collected."""
    await repository.get_branch()
    if ref.upper() in ("HEAD", "@") or ref.endswith("_HEAD"):
        raise InvalidInputError(
            f"{quote_value(ref)} refers to a different commit in every checkout.",
            "Give the commit's hash, or its branch's name.",
        )
    commit = await repository.resolve_commit(ref)
    if not (commit and _ABBREVIATED_HASH_PATTERN.fullmatch(ref)):
        commit = await _fetch_and_resolve_ref(repository, ref, commit)
    if commit is None:
        raise InvalidInputError(
            f"The project {repository.name} has no commit {quote_value(ref)}.",
            "Commit in its repository or a worktree of it, or push to its remote, and then try again.",
        )
    await repository.pin_commit(commit, task_id)
    return commit


async def stage_gitlinks(worktree: Path) -> None:
    """Stage each gitlink. Call this before `git add`, which would otherwise run `git status` in each."""
    if gitlinks := await _list_gitlinks(worktree):
        await run_git(worktree, "update-index", "--no-assume-unchanged", "--", *gitlinks)
        await run_git(worktree, "update-index", "--remove", "--replace", "--", *gitlinks)
        await run_git(worktree, "update-index", "--assume-unchanged", "--", *await _list_gitlinks(worktree))


async def flatten_undeclared_repositories(repository: Repository, worktree: Path) -> bool:
    """Convert new nested repositories that are not submodules to plain directories.

    Their commits cannot be fetched, so their files would be lost with the worktree. Returns whether there were any.
    """
    if not (gitlinks := await _list_gitlinks(worktree)):
        return False
    declared = await try_git(worktree, "config", "--blob=:.gitmodules", "-z", "--get-regexp", r"\.path$")
    submodules = {entry.partition("\n")[2] for entry in declared.output.split("\0")}
    if not (undeclared_paths := [path for path in gitlinks if path not in submodules]):
        return False
    tip = await repository.get_tip()
    on_branch = _parse_gitlink_paths(await run_git(worktree, "ls-tree", "-z", tip, "--", *undeclared_paths))
    if new_paths := [path for path in undeclared_paths if path not in on_branch]:
        await run_git(worktree, "update-index", "--force-remove", "--", *new_paths)
        for path in new_paths:
            await asyncio.to_thread(_remove_path, worktree / path / ".git")
    return bool(new_paths)


async def record_setup_submodule_edits(worktree: Path) -> None:
    """Record the submodule files that the setup has patched. Call this after the setup."""
    metadata_directory = await asyncio.to_thread(git_directory.get_worktree_git_directory, worktree)
    if submodule_by_file := await _find_submodule_edits(worktree, metadata_directory):
        await asyncio.to_thread(
            (metadata_directory / _SETUP_EDITS_FILE_NAME).write_bytes,
            os.fsencode("\0".join(submodule_by_file)),
        )


async def describe_submodule_edits(worktree: Path) -> str | None:
    """Return an error message if the work changed submodule files, which the commit cannot contain.

    Call this after committing.
    """
    metadata_directory = await asyncio.to_thread(git_directory.get_worktree_git_directory, worktree)
    if not (submodule_by_file := await _find_submodule_edits(worktree, metadata_directory)):
        return None
    setup_edits_file = metadata_directory / _SETUP_EDITS_FILE_NAME
    setup_edits = await asyncio.to_thread(
        lambda: setup_edits_file.read_bytes() if setup_edits_file.exists() else b""
    )
    if not (work_edits := submodule_by_file.keys() - os.fsdecode(setup_edits).split("\0")):
        return None
    submodule = submodule_by_file[min(work_edits)]
    return (
        f"The work changed files inside the submodule {quote_value(submodule)}, which a commit of this project "
        "cannot contain. Commit that change in the submodule's own repository, then update the submodule to it."
    )


def _remove_worktree_locks(worktree_git_directory: Path) -> None:
    """Remove all lock files. The work has ended, so they belong to a killed git, the work's or an earlier bot's."""
    for lock in (*worktree_git_directory.glob("*.lock"), *worktree_git_directory.glob("reftable/*.lock")):
        lock.unlink()


def _build_pathspec_options(worktree_git_directory: Path) -> list[str]:
    """Return the options for `git add` that exclude the setup's artifacts."""
    file = worktree_git_directory / _PATHSPEC_FILE_NAME
    return ["--pathspec-file-nul", f"--pathspec-from-file={file}"] if file.exists() else []


async def _stage_changes(
    worktree: Path, ignored_artifacts: Sequence[str], pathspec_options: list[str]
) -> bool:
    """Stage all changes, and return whether `git add` found any."""
    await stage_gitlinks(worktree)
    if ignored_artifacts:
        await _delete_ignored_artifacts(worktree, ignored_artifacts)
    output = await run_git(worktree, "add", "--all", "--verbose", *pathspec_options, env=_PATHSPEC_MAGIC_ENV)
    return bool(output)


async def _index_differs_from_head(worktree: Path) -> bool:
    result = await try_git(worktree, "diff-index", "--cached", "--quiet", "HEAD", "--")
    return not result.ok


async def _delete_ignored_artifacts(worktree: Path, ignored_artifacts: Sequence[str]) -> None:
    patterns = [f"--exclude={pattern}" for pattern in ignored_artifacts]
    listing = await run_git(worktree, "ls-files", "-z", "--others", "--ignored", "--directory", *patterns)
    if listing:
        await run_git(worktree, "clean", "-ffdxq", "--", *listing.split("\0")[:-1][:_MAX_CLEANED_PATHS])


async def _fetch_and_resolve_ref(repository: Repository, ref: str, local_commit: str | None) -> str | None:
    """Fetch all branches and resolve `ref`, which may name a local branch, a remote one, or both."""
    if not await repository.has_remote():
        return local_commit
    try:
        await repository.fetch_branches("*")
    except GitError:
        if local_commit is None:
            raise
    name = ref.removeprefix("refs/heads/").removeprefix(f"{repository.settings.remote}/")
    remote_commit = await repository.resolve_commit(f"{FETCHED_REF_PREFIX}/{name}")
    if not (remote_commit and local_commit) or name != ref.removeprefix("refs/heads/"):
        return remote_commit or local_commit or await repository.resolve_commit(ref)
    merge_base = await repository.find_merge_base(remote_commit, local_commit)
    if merge_base not in (remote_commit, local_commit):
        raise InvalidInputError(
            f"The branch {quote_value(ref)} differs between the project's repository and its remote.",
            "Give the commit's hash instead.",
        )
    return local_commit if merge_base == remote_commit else remote_commit


async def _find_submodule_edits(worktree: Path, worktree_git_directory: Path) -> dict[str, str]:
    """Map each changed submodule file to its submodule.

    New files in a checked-out submodule are ignored, since they may be build output.
    """
    submodule_by_file: dict[str, str] = {}
    for path in await _list_gitlinks(worktree):
        index = await asyncio.to_thread(_find_submodule_index, worktree / path)
        selection_options = ["--modified"] if index else ["--others", "--exclude-standard"]
        git_env = {
            "GIT_DIR": str(worktree_git_directory),
            "GIT_WORK_TREE": ".",
            "GIT_INDEX_FILE": str(index or worktree_git_directory / "no-index"),
        }
        listing = await try_git(worktree / path, "ls-files", "-z", *selection_options, env=git_env)
        submodule_by_file |= {f"{path}/{name}": path for name in listing.output.split("\0")[:-1]}
    return submodule_by_file


def _find_submodule_index(submodule: Path) -> Path | None:
    metadata_directory = submodule / ".git"
    if metadata_directory.is_file():
        metadata_directory = git_directory.get_worktree_git_directory(submodule)
    index_file = metadata_directory / "index"
    return index_file if index_file.is_file() else None


def _remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        git_directory.delete_directory(path)
    else:
        path.unlink(missing_ok=True)


async def _list_gitlinks(worktree: Path) -> list[str]:
    if not await asyncio.to_thread(git_directory.may_have_gitlinks, worktree):
        return []
    return _parse_gitlink_paths(await run_git(worktree, "ls-files", "-z", "--stage"))


def _parse_gitlink_paths(entries: str) -> list[str]:
    return [
        entry.partition("\t")[2] for entry in entries.split("\0") if entry.startswith(_GITLINK_MODE_PREFIX)
    ]
