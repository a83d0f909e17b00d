"""Path utilities. Every job start makes hundreds of these calls, so pure results are cached."""

import os
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

_CACHE_SIZE = 1024
_cached_path = lru_cache(_CACHE_SIZE)(Path)


@lru_cache(_CACHE_SIZE)
def get_ancestors(path: Path) -> tuple[Path, ...]:
    """Return the ancestors of `path`, nearest first."""
    return tuple(_cached_path(str(parent)) for parent in path.parents)


def resolve_paths(paths: Iterable[Path]) -> set[Path]:
    return {_resolve_with_procfs(path) or _cached_path(os.path.realpath(path)) for path in paths}


def resolve_existing_paths(paths: Iterable[Path]) -> set[Path]:
    # Unlike Path.exists, os.access does not raise for a directory without search permission.
    return resolve_paths(path for path in paths if os.access(path, os.F_OK))


def _resolve_with_procfs(path: Path) -> Path | None:
    """Resolve `path` on Linux in one system call, where `realpath` makes one per component."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_PATH)
        try:
            name = os.readlink(f"/proc/self/fd/{descriptor}")  # noqa: PTH115
            # A file that was just replaced, as login files often are, must be hidden under its real name.
            return None if name.endswith(" (deleted)") else _cached_path(name)
        finally:
            os.close(descriptor)
    return None


def ensure_directories(directories: Iterable[Path]) -> list[Path]:
    directories = list(directories)
    for directory in directories:
        with suppress(OSError):
            directory.mkdir(mode=0o700, parents=True)
    return directories


def list_entries(directory: Path) -> list[os.DirEntry[str]]:
    """Return the entries of `directory`, or an empty list if it is not a readable directory."""
    with suppress(OSError):
        return list(os.scandir(directory))
    return []


def list_symlinks(directories: Iterable[Path]) -> list[Path]:
    return [
        Path(entry) for directory in directories for entry in list_entries(directory) if entry.is_symlink()
    ]
