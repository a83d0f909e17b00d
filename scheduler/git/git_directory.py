"""Direct access to files in the git directory, as described in gitrepository-layout(5).

Only four things are done here instead of by a git command. test_git_directory.py checks what each assumes.

- Registering a worktree. A killed `git worktree add` leaves a partial worktree that breaks other git commands, and
  `git worktree prune` would also drop the user's worktrees on an unmounted disk.
- Syncing a ref. git does not sync a ref's directories, so a power failure could lose a commit that the store names.
- Reading refs, and creating a pin ref. A ref that is not stored as a plain file is left to git.
- Ruling out nested repositories from the bytes of the index.

The last two each save git processes on every slice. With git's commands, a one-slice plan takes over 10% longer.
"""

import hashlib
import os
import re
import shutil
import stat
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from crewboard.models.core.files import sync_path, write_atomically

_HASH_PATTERN = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
# Excludes lock files and files such as "main (conflicted copy)", which git also ignores.
_REF_NAME_PATTERN = re.compile(r"[^\x00-\x20]+(?<!\.lock)")
# With core.sharedRepository, git sets the permissions of each file itself.
_SHARED_REPOSITORY_MODE = stat.S_IWGRP | stat.S_ISGID
_GITLINK_MODE_BYTES = (0o160000).to_bytes(4)
_PREPARED_MARKER_NAME = "crewboard-prepared"
_UNBORN_HEAD = "ref: refs/heads/crewboard-unborn"


def read_loose_ref(git_directory: Path, name: str) -> str | None:
    """Return the commit of ref `name`, or None if it is packed, symbolic, in a reftable or missing."""
    with suppress(OSError):
        if match := _HASH_PATTERN.fullmatch(os.fsdecode((git_directory / name).read_bytes()).strip()):
            return match[0]
    return None


def list_refs(common_directory: Path, prefixes: tuple[str, ...]) -> str | None:
    """Return the refs under `prefixes` in packed-refs format, or None for a reftable."""
    if (common_directory / "reftable").is_dir():
        return None
    refs = {}
    # Read loose refs first, since git packs a ref before it deletes the loose file.
    for directory, _, names in (entry for prefix in prefixes for entry in os.walk(common_directory / prefix)):
        for name in names:
            with suppress(FileNotFoundError):
                ref = f"{directory}/{name}".removeprefix(f"{common_directory}/")
                refs[ref] = os.fsdecode(Path(directory, name).read_bytes()).strip()
    with suppress(FileNotFoundError):
        for line in os.fsdecode((common_directory / "packed-refs").read_bytes()).split("\n"):
            commit, _, ref = line.partition(" ")
            if ref.startswith(prefixes):
                refs.setdefault(ref, commit)
    resolved_refs = ((refs.get(value.removeprefix("ref: "), value), ref) for ref, value in refs.items())
    return "\n".join(
        f"{commit} {ref}"
        for commit, ref in resolved_refs
        if _HASH_PATTERN.fullmatch(commit) and _REF_NAME_PATTERN.fullmatch(ref)
    )


def create_loose_ref(refs_directory: Path, name: str, commit: str) -> bool:
    """Create an immutable ref. Return False unless git has created `refs_directory` and it is not shared."""
    ref = refs_directory / name
    with suppress(OSError):
        if not refs_directory.stat().st_mode & _SHARED_REPOSITORY_MODE:
            ref.parent.mkdir(exist_ok=True)
            with write_atomically(ref, mode=0o666) as temporary_path:
                temporary_path.write_text(f"{commit}\n")
            sync_path(refs_directory)
            return True
    return False


def read_head_if_on_branch(git_directory: Path, common_directory: Path, ref: str) -> str | None:
    """Return the commit of `ref` if it is a loose ref and HEAD in `git_directory` points to it."""
    with suppress(OSError):
        if (git_directory / "HEAD").read_bytes() == os.fsencode(f"ref: {ref}\n"):
            return read_loose_ref(common_directory, ref)
    return None


def sync_ref(common_directory: Path, name: str) -> None:
    """Sync the file of ref `name`, which git has written, and its parent directories."""
    ref = Path(name)
    for path in (ref, *ref.parents[:-1]):
        # The ref may be packed or in a reftable, and some file systems cannot sync a directory.
        with suppress(OSError):
            sync_path(common_directory / path)


def get_worktree_git_directory(worktree: Path) -> Path:
    pointer = os.fsdecode((worktree / ".git").read_bytes())
    return worktree / pointer.removeprefix("gitdir: ").rstrip("\n")


def list_index_files(git_directory: Path) -> list[Path]:
    """Return the index, and the shared files that hold most of its entries if it is split."""
    return [*git_directory.glob("index"), *git_directory.glob("sharedindex.*")]


def may_have_gitlinks(worktree: Path) -> bool:
    """Return False only if the index has no gitlink. Every index version stores an entry's mode as four bytes."""
    index_files = list_index_files(get_worktree_git_directory(worktree))
    return any(_GITLINK_MODE_BYTES in file.read_bytes() for file in index_files)


def write_lines(text_by_path: Mapping[Path, str]) -> None:
    for file, text in text_by_path.items():
        file.write_bytes(os.fsencode(text and f"{text}\n"))


def register_worktree(common_directory: Path, worktree: Path) -> None:
    """Create an empty worktree. Unlike `git worktree add`, this never exposes a partial one to other commands."""
    directory = _get_registration_directory(common_directory, worktree)
    worktree.mkdir(parents=True)
    directory.parent.mkdir(exist_ok=True)
    directory.mkdir()
    if (common_directory / "reftable").is_dir():
        (directory / "reftable").mkdir()
    write_lines(
        {
            directory / "HEAD": _UNBORN_HEAD,
            directory / "commondir": "../..",
            worktree / ".git": f"gitdir: {directory}",
            # Written last, because this file makes git recognize the worktree.
            directory / "gitdir": str(worktree.resolve() / ".git"),
        }
    )


def is_worktree_registered(common_directory: Path, worktree: Path) -> bool:
    return _get_registration_directory(common_directory, worktree).exists()


def mark_worktree_prepared(common_directory: Path, worktree: Path) -> None:
    (_get_registration_directory(common_directory, worktree) / _PREPARED_MARKER_NAME).touch()


def is_worktree_prepared(common_directory: Path, worktree: Path) -> bool:
    """Return whether `worktree` is complete: neither partially created nor partially removed."""
    directory = _get_registration_directory(common_directory, worktree)
    return all(
        file.exists() for file in (directory / _PREPARED_MARKER_NAME, directory / "gitdir", worktree / ".git")
    )


def unregister_worktree(common_directory: Path, worktree: Path) -> None:
    """Unregister `worktree` only. `git worktree prune` would also drop the user's on an unmounted disk."""
    directory = _get_registration_directory(common_directory, worktree)
    (directory / "gitdir").unlink(missing_ok=True)
    delete_directory(directory)


def delete_directory(directory: Path) -> None:
    """Delete `directory`, even if a job has removed permissions, as Go does in its module cache."""
    shutil.rmtree(directory, ignore_errors=True)
    with suppress(OSError):
        if not directory.is_symlink():
            directory.chmod(0o700)
            for parent, names, _ in os.walk(directory):
                for subdirectory in (Path(parent, name) for name in names):
                    if not subdirectory.is_symlink():
                        subdirectory.chmod(0o700)
            shutil.rmtree(directory)


def _get_registration_directory(common_directory: Path, worktree: Path) -> Path:
    """Return the git directory of `worktree` without reading its `.git`, which a job may have rewritten.

    The hash distinguishes worktrees of two boards that have the same name.
    """
    return (
        common_directory / "worktrees" / f"{worktree.name}-{hashlib.sha256(bytes(worktree)).hexdigest()[:8]}"
    )
