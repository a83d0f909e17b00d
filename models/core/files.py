"""Atomic, durable file writes."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PRIVATE_MODE = 0o600


@contextmanager
def write_atomically(path: Path, *, mode: int = _PRIVATE_MODE, replace: bool = True) -> Iterator[Path]:
    """Yield an empty temporary file, which is synced and renamed to `path` unless the block raises.

    The umask applies to `mode`. With `replace=False`, raise FileExistsError if `path` exists by then.
    """
    # git ignores files with this suffix, so `path` can be a ref.
    temporary_path = path.with_name(f"crewboard-{secrets.token_hex(8)}.lock")
    temporary_path.touch(mode, exist_ok=False)
    try:
        yield temporary_path
        sync_path(temporary_path)
        if not replace:
            path.touch(mode, exist_ok=False)
        temporary_path.replace(path)
    except BaseException:
        temporary_path.unlink(missing_ok=True)
        raise
    # Some file systems cannot sync a directory.
    with suppress(OSError):
        sync_path(path.parent)


def write_private_file(path: Path, text: str) -> None:
    """Atomically replace `path` with a file that contains `text` and that only its owner can read."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def sync_path(path: Path) -> None:
    """Flush the file or directory at `path` to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
