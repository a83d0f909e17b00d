"""Read and write user-specified files, and convert OS errors to user-facing errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from crewboard.models.core.errors import (
    ConflictError,
    InvalidInputError,
)
from crewboard.models.core.files import write_atomically

MAX_BACKLOG_FILE_MIB = 512
# The limit for a file that holds one task or a tracker's settings.
MAX_TASK_FILE_MIB = 16
NOTHING_IMPORTED_HINT = "Nothing was imported."


@contextmanager
def open_backlog_file(path: Path, max_mib: int = MAX_BACKLOG_FILE_MIB) -> Iterator[TextIO]:
    """Open `path` as UTF-8 text with universal newlines."""
    try:
        if not path.is_file():
            raise InvalidInputError(
                f"{path} is not a file.",
                f"{NOTHING_IMPORTED_HINT} Save the backlog in a file, and give that path.",
            )
        if path.stat().st_size > max_mib << 20:
            raise InvalidInputError(
                f"{path} is larger than the limit of {max_mib} MiB.", f"{NOTHING_IMPORTED_HINT} Split it."
            )
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except OSError as error:
        raise InvalidInputError(
            f"{path} cannot be read: {error.strerror}.", f"{NOTHING_IMPORTED_HINT} Check its permissions."
        ) from None
    except UnicodeError:
        raise InvalidInputError(
            f"{path} is not text in UTF-8.", f"{NOTHING_IMPORTED_HINT} Save it as UTF-8."
        ) from None


def read_task_file(path: Path) -> str:
    with open_backlog_file(path, MAX_TASK_FILE_MIB) as file:
        return file.read()


@contextmanager
def create_private_file(path: Path, *, replace: bool) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `path` if the block exits without an exception."""
    if path.exists() and not path.is_file():
        raise InvalidInputError(f"{path} is not a file.", "Give the name of the file to write.")
    exists_error = ConflictError(
        f"There is already a file {path}.", "Choose another name, or replace it with --force."
    )
    if path.exists() and not replace:
        raise exists_error
    try:
        with write_atomically(path, replace=replace) as temporary_path:
            yield temporary_path
    except FileExistsError:
        raise exists_error from None
    except OSError as error:
        raise InvalidInputError(
            f"{path} cannot be written: {error.strerror}.",
            "Check that its directory exists and has free space.",
        ) from None
