"""Move the target branch to a landed commit, without damaging a checkout that the user is working in.

If git is killed during an update, it leaves its locks, and possibly some of the commit's files, in the user's
checkout. So each update of a local branch is journaled. A rollback removes those, and preserves the user's changes.
"""

import asyncio
import fcntl
import json
import os
import secrets
from contextlib import suppress
from itertools import batched
from pathlib import Path
from typing import BinaryIO, NamedTuple

from crewboard.models.verification import diffs
from crewboard.models.verification.schema import LandingError
from crewboard.scheduler.git import git_directory, stale_locks
from crewboard.scheduler.git.command import (
    PUSH_ARGUMENTS,
    GitError,
    GitResult,
    list_push_rejections,
    run_git,
    try_git,
)
from crewboard.scheduler.git.repository import Repository

_PATH_BATCH_SIZE = 500
_JOURNAL_PREFIX = "crewboard-move-"
_CHECKOUT_LOCK_NAMES = ("index.lock", "HEAD.lock", "ORIG_HEAD.lock", stale_locks.REFTABLE_LOCK_NAME)

# git has no exit code for this case. It runs with LC_ALL=C, so these are never translated.
_DIRTY_WORKTREE_MESSAGES = (
    "would be overwritten",
    "would be removed",
    "would lose",
    "not concluded",
    "unmerged files",
)
_MAX_LISTED_FILES = 10


class BranchUpdate(NamedTuple):
    # Where git runs: the branch's checkout if it has one, otherwise the repository.
    working_directory: Path
    ref: str
    old_commit: str
    new_commit: str
    is_checked_out: bool


class _Checkout(NamedTuple):
    path: Path
    head: str


async def advance_branch(repository: Repository, old_commit: str, new_commit: str) -> bool:
    """Move the branch from `old_commit` to `new_commit`. Return False if it was moved concurrently."""
    ref = f"refs/heads/{await repository.get_branch()}"
    if repository.lands_by_push:
        remote = repository.settings.remote
        result = await try_git(repository.path, *PUSH_ARGUMENTS, remote, f"{new_commit}:{ref}")
        if result.ok:
            return True
    else:
        result = await _update_local_branch(repository, ref, old_commit, new_commit)
    tip = await repository.get_tip()
    if tip == new_commit or (result.ok and await repository.find_merge_base(tip, new_commit) == new_commit):
        return True
    if result.ok or tip != old_commit:
        return False
    if any(message in result.error_message for message in _DIRTY_WORKTREE_MESSAGES):
        checkout = await _find_checkout(repository, ref)
        files = [line.strip() for line in result.error_message.splitlines() if line.startswith("\t")]
        cause = diffs.format_path_list(files, _MAX_LISTED_FILES) or "a merge is not finished"
        raise LandingError(
            f"Uncommitted changes in {checkout.path if checkout else repository.path} block the landing: {cause}. "
            "Commit or stash them, then try again.",
            needs_work=False,
        )
    if rejections := list_push_rejections(result):
        message_lines = ["The remote rejected the push.", *rejections, result.error_message]
        raise LandingError("\n".join(message_lines), needs_work=False)
    raise GitError(f"The branch could not be updated: {result.error_message}")


async def run_journaled_update(common_directory: Path, update: BranchUpdate, *arguments: str) -> GitResult:
    """Run the git command that performs `update`. The journal remains unless git is seen to exit normally."""
    await recover_interrupted_updates(common_directory)
    path = common_directory / f"{_JOURNAL_PREFIX}{secrets.token_hex(4)}-{update.new_commit}"
    try:
        with await asyncio.to_thread(_write_journal, path, update):
            # An interrupted command could leave the user's checkout partially updated.
            result = await try_git(update.working_directory, *arguments, must_finish=True)
            await asyncio.to_thread(_finalize_update, path, update)
    except GitError:
        await recover_interrupted_updates(common_directory)
        raise
    return result


def list_pending_update_commits(common_directory: Path) -> list[str]:
    """Return the target commits of the updates that are in progress or were interrupted."""
    return [path.name.rpartition("-")[2] for path in _list_journals(common_directory)]


async def recover_interrupted_updates(common_directory: Path) -> None:
    """Leave each interrupted update either fully applied or fully rolled back."""
    for path in await asyncio.to_thread(_list_journals, common_directory):
        with (
            suppress(BlockingIOError, FileNotFoundError),
            await asyncio.to_thread(_open_locked_journal, path) as journal,
        ):
            # An empty journal was still being written, so its git command never started.
            content = journal.read()
            started_at = os.fstat(journal.fileno()).st_mtime
            if not content or await _rollback_update(common_directory, _parse_journal(content), started_at):
                await asyncio.to_thread(path.unlink)


async def _update_local_branch(
    repository: Repository, ref: str, old_commit: str, new_commit: str
) -> GitResult:
    checkout = await _find_checkout(repository, ref)
    common_directory = await repository.get_common_directory()
    if checkout is None:
        if await asyncio.to_thread(_is_being_rebased, common_directory, ref):
            raise LandingError(
                "The branch is being rebased. Finish the rebase, then try again.", needs_work=False
            )
        update = BranchUpdate(repository.path, ref, old_commit, new_commit, is_checked_out=False)
        return await run_journaled_update(
            common_directory, update, "update-ref", "-m", "crewboard: land", ref, new_commit, old_commit
        )
    if checkout.head != old_commit:
        return GitResult(ok=False, output="", error_message="")
    # In a checkout, update-ref would leave the old files, and the user's next commit would revert the slice.
    options = ("--quiet", "--ff-only", "--no-squash", "--no-autostash", "--no-overwrite-ignore")
    update = BranchUpdate(checkout.path, ref, old_commit, new_commit, is_checked_out=True)
    return await run_journaled_update(common_directory, update, "merge", *options, new_commit)


async def _find_checkout(repository: Repository, ref: str) -> _Checkout | None:
    if head := await repository.read_head_if_on_branch(ref):
        return _Checkout(repository.path, head)
    async with repository.worktree_list_lock:
        listing = await run_git(repository.path, "worktree", "list", "--porcelain")
    for lines in map(str.splitlines, listing.split("\n\n")):
        if f"branch {ref}" in lines and not any(line.startswith("prunable") for line in lines):
            return _Checkout(Path(lines[0].removeprefix("worktree ")), lines[1].removeprefix("HEAD "))
    return None


def _is_being_rebased(common_directory: Path, ref: str) -> bool:
    """Return whether `ref` is being rebased in any checkout.

    git lists such a checkout as detached, and would reset the branch if the rebase were aborted.
    """
    head_name_files = [
        *common_directory.glob("rebase-*/head-name"),
        *common_directory.glob("worktrees/*/rebase-*/head-name"),
    ]
    return any(file.read_text(errors="replace").strip() == ref for file in head_name_files)


def _list_journals(common_directory: Path) -> list[Path]:
    return list(common_directory.glob(f"{_JOURNAL_PREFIX}*"))


def _open_locked_journal(path: Path, mode: str = "rb") -> BinaryIO:
    """Open and lock a journal. The lock distinguishes a running bot's journal from a crashed bot's."""
    journal: BinaryIO = path.open(mode)  # type: ignore[assignment]
    try:
        fcntl.flock(journal, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        journal.close()
        raise
    return journal


def _write_journal(path: Path, update: BranchUpdate) -> BinaryIO:
    journal = _open_locked_journal(path, "wb")
    journal.write(json.dumps(update, default=str).encode())
    journal.flush()
    os.fsync(journal.fileno())
    return journal


def _finalize_update(journal_path: Path, update: BranchUpdate) -> None:
    """Sync the ref and delete the journal, before the store records the commit as landed."""
    git_directory.sync_ref(journal_path.parent, update.ref)
    journal_path.unlink()


def _parse_journal(content: bytes) -> BranchUpdate:
    working_directory, *other_fields = json.loads(content)
    return BranchUpdate(Path(working_directory), *other_fields)


async def _rollback_update(common_directory: Path, update: BranchUpdate, started_at: float) -> bool:
    """Roll back `update`. Return False if that must wait because a lock may belong to another process."""
    working_directory = update.working_directory
    git_dir_result = await try_git(working_directory, "rev-parse", "--absolute-git-dir")
    lock_paths = [common_directory / f"{update.ref}.lock", common_directory / stale_locks.REFTABLE_LOCK_NAME]
    if git_dir_result.ok:
        lock_names = _CHECKOUT_LOCK_NAMES if update.is_checked_out else ("HEAD.lock",)
        lock_paths += [Path(git_dir_result.output, name) for name in lock_names]
    working_directories = [working_directory, common_directory]
    if not await asyncio.to_thread(
        stale_locks.remove_stale_locks, lock_paths, started_at, working_directories
    ):
        return False
    if git_dir_result.ok and update.is_checked_out:
        head = await run_git(working_directory, "rev-parse", "HEAD", "--symbolic-full-name", "HEAD")
        if head.split() == [update.old_commit, update.ref]:
            await _rollback_fast_forward(working_directory, update.old_commit, update.new_commit, started_at)
    return True


async def _rollback_fast_forward(checkout: Path, old_commit: str, new_commit: str, started_at: float) -> None:
    """Undo a partial fast-forward from `old_commit` that began at `started_at`.

    Everything that is discarded also exists in `new_commit`.
    """
    listing = await _read_nul_separated_output(
        checkout, "diff-tree", "-r", "-z", "--no-renames", "--name-status", old_commit, new_commit
    )
    status_by_path = dict(zip(listing[1::2], listing[::2], strict=True))
    for path, status in status_by_path.items():
        if status != "D" and await _was_written_by_merge(checkout, path, new_commit, started_at):
            await asyncio.to_thread(_delete_file_and_empty_parents, checkout, path)
    differing_paths = set(
        await _read_nul_separated_output(
            checkout, "diff-index", "--cached", "-z", "--name-only", new_commit, "--"
        )
    )
    staged = [path for path in status_by_path if path not in differing_paths]
    for batch in batched(staged, _PATH_BATCH_SIZE, strict=False):
        await run_git(checkout, "reset", "--quiet", old_commit, "--", *batch)
    old_paths = [path for path, status in status_by_path.items() if status != "A"]
    for batch in batched(old_paths, _PATH_BATCH_SIZE, strict=False):
        # checkout-index writes only the missing files and fails on the others. It must finish, because a partially
        # written file would look like a change by the user.
        await try_git(checkout, "checkout-index", "--quiet", "--index", "--", *batch, must_finish=True)


async def _was_written_by_merge(checkout: Path, path: str, new_commit: str, started_at: float) -> bool:
    content = await asyncio.to_thread(_read_if_newer, checkout / path, started_at)
    if content is None:
        return False
    expected = await try_git(checkout, "cat-file", "--filters", f"{new_commit}:{path}")
    # The file that git was writing contains only a prefix of its content.
    return expected.ok and os.fsencode(expected.output).startswith(content.removesuffix(b"\n"))


def _read_if_newer(file: Path, started_at: float) -> bytes | None:
    with suppress(OSError):
        if file.lstat().st_mtime >= started_at:
            return bytes(file.readlink()) if file.is_symlink() else file.read_bytes()
    return None


def _delete_file_and_empty_parents(checkout: Path, path: str) -> None:
    """Delete `path` and any parents that become empty, since a directory may have replaced a file."""
    (checkout / path).unlink()
    with suppress(OSError):
        for parent in Path(path).parents[:-1]:
            (checkout / parent).rmdir()


async def _read_nul_separated_output(checkout: Path, *arguments: str) -> list[str]:
    return (await run_git(checkout, *arguments)).split("\0")[:-1]
