"""Remove the lock files of a killed git process, never those of a running one."""

import logging
import time
from contextlib import suppress
from pathlib import Path

import psutil

log = logging.getLogger(__name__)

POLL_SECONDS = 0.02
REFTABLE_LOCK_NAME = "reftable/tables.list.lock"
# A running git holds a ref lock for much less than this.
_MAX_LOCK_HOLD_SECONDS = 0.5
# The maximum error of the process start time that the system reports.
_START_TIME_TOLERANCE_SECONDS = 2
_EXIT_TIMEOUT_SECONDS = 5


def remove_bot_locks(lock_paths: list[Path]) -> None:
    """Remove stale `lock_paths` that only a bot acquires, though possibly another board's bot."""
    for lock_path in lock_paths:
        with suppress(FileNotFoundError):
            _remove_if_unchanged(lock_path)


def remove_stale_locks(lock_paths: list[Path], started_at: float, working_directories: list[Path]) -> bool:
    """Delete each of `lock_paths` modified since `started_at`.

    Returns False if a lock must remain because it may belong to another process.
    """
    for lock_path in lock_paths:
        with suppress(FileNotFoundError):
            if (modified_at := lock_path.stat().st_mtime) >= started_at:
                possible_holders = _find_possible_lock_holders(working_directories, started_at, modified_at)
                if not all(wait_for_exit(process, _EXIT_TIMEOUT_SECONDS) for process in possible_holders):
                    return False
                if lock_path.stat().st_mtime == modified_at:
                    _remove_if_unchanged(lock_path)
    return True


def wait_for_exit(process: psutil.Process, timeout_seconds: float) -> bool:
    """Return whether `process` exits within `timeout_seconds`.

    Unlike psutil's wait, this treats an unreaped zombie as exited, as needed in a container with no init.
    """
    deadline = time.monotonic() + timeout_seconds
    with suppress(psutil.NoSuchProcess):
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() >= deadline:
                return False
            time.sleep(POLL_SECONDS)
    return True


def list_git_processes() -> list[psutil.Process]:
    return [process for process in psutil.process_iter(["name"]) if process.info["name"] == "git"]


def _remove_if_unchanged(lock_path: Path) -> None:
    modified_at = lock_path.stat().st_mtime
    time.sleep(min(max(modified_at + _MAX_LOCK_HOLD_SECONDS - time.time(), 0), _MAX_LOCK_HOLD_SECONDS))
    if lock_path.stat().st_mtime == modified_at:
        log.warning("Removing the stale lock %s, left by a killed git command.", lock_path)
        lock_path.unlink()


def _find_possible_lock_holders(
    working_directories: list[Path], earliest: float, latest: float
) -> list[psutil.Process]:
    """Return the git processes in `working_directories` that started between `earliest` and `latest`.

    The user may have removed the bot's lock and be editing a commit message under a lock of their own.
    """
    processes = []
    for process in list_git_processes():
        with suppress(psutil.Error):
            is_in_interval = (
                earliest - _START_TIME_TOLERANCE_SECONDS
                <= process.create_time()
                <= latest + _START_TIME_TOLERANCE_SECONDS
            )
            if is_in_interval and any(
                Path(process.cwd()).is_relative_to(directory.resolve()) for directory in working_directories
            ):
                processes.append(process)
    return processes
