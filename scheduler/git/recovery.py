"""Repair the projects' repositories after a crash, before the new process modifies them."""

import asyncio
import logging
import os
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from crewboard.models.core.errors import CrewboardError
from crewboard.scheduler.git import branch_update, stale_locks
from crewboard.scheduler.git.command import GRACE_SECONDS, PARENT_PID_OPTION, TIMEOUT_SECONDS
from crewboard.scheduler.git.repository import LAST_FETCH_MARKER_NAME, Repository

log = logging.getLogger(__name__)

_FETCH_LOCK_NAMES = ("packed-refs.lock", "packed-refs.new", "shallow.lock", stale_locks.REFTABLE_LOCK_NAME)


async def recover_repositories(repositories: Iterable[Repository], worktrees_directory: Path) -> None:
    common_directories = {}
    for repository in repositories:
        # An unusable repository reports its error when it is first used.
        with suppress(CrewboardError):
            common_directories[repository.path] = await repository.get_common_directory()
    if common_directories:
        cancelled = threading.Event()
        try:
            await asyncio.to_thread(
                _stop_orphaned_git_processes, common_directories, worktrees_directory, cancelled
            )
        finally:
            cancelled.set()
    for path, common_directory in common_directories.items():
        try:
            await asyncio.to_thread(_remove_stale_ref_locks, path, common_directory)
            await branch_update.recover_interrupted_updates(common_directory)
        except (CrewboardError, OSError) as error:
            log.error("Crash recovery failed in the repository %s: %s", path, error)


def _stop_orphaned_git_processes(
    common_directories: dict[Path, Path], worktrees_directory: Path, cancelled: threading.Event
) -> None:
    """Stop the git commands of a killed bot, which keep running and would race with this bot's.

    A journaled fast-forward may finish first. Setting `cancelled` ends that wait and leaves the command running.
    """
    directories = [*common_directories, worktrees_directory]
    pending_commits = [
        commit
        for common_directory in common_directories.values()
        for commit in branch_update.list_pending_update_commits(common_directory)
    ]
    for process, arguments in _iter_orphaned_processes():
        working_directory = Path(arguments[arguments.index("-C") + 1])
        if arguments[-1] in pending_commits and "--ff-only" in arguments:
            log.warning("Waiting for the previous bot's git merge to finish in %s.", working_directory)
            while (
                not stale_locks.wait_for_exit(process, 0)
                and time.time() < process.create_time() + TIMEOUT_SECONDS
            ):
                if cancelled.wait(stale_locks.POLL_SECONDS):
                    return
        elif not any(map(working_directory.is_relative_to, directories)):
            continue
        for signal_number in (signal.SIGTERM, signal.SIGKILL):
            if not stale_locks.wait_for_exit(process, 0):
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal_number)
                stale_locks.wait_for_exit(process, GRACE_SECONDS)


def _iter_orphaned_processes() -> Iterator[tuple[psutil.Process, list[str]]]:
    for process in stale_locks.list_git_processes():
        with suppress(psutil.Error, OSError):
            arguments = process.cmdline()
            parent_option = next(
                (argument for argument in arguments if argument.startswith(PARENT_PID_OPTION)), None
            )
            # The bot makes each git a process group leader. Any other match is a fork of one, or belongs to a sandbox.
            if (
                parent_option not in (None, f"{PARENT_PID_OPTION}{process.ppid()}")
                and os.getpgid(process.pid) == process.pid
            ):
                yield process, arguments


def _remove_stale_ref_locks(path: Path, common_directory: Path) -> None:
    stale_locks.remove_bot_locks(list((common_directory / "refs/crewboard").rglob("*.lock")))
    with suppress(FileNotFoundError):
        lock_paths = [common_directory / name for name in _FETCH_LOCK_NAMES]
        last_fetch_at = (common_directory / LAST_FETCH_MARKER_NAME).stat().st_mtime
        stale_locks.remove_stale_locks(lock_paths, last_fetch_at, [path, common_directory])
