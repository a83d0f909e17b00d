"""Manage the bot's worktrees. Callers never remove one: a cleanup loop removes those no longer needed."""

import asyncio
import hashlib
import os
import re
from pathlib import Path
from weakref import WeakValueDictionary

from crewboard.models.jobs.records import get_job, get_job_event_type
from crewboard.models.store import Store, Transaction
from crewboard.models.store.signals import Subscription
from crewboard.models.tables.agents import AgentRun
from crewboard.models.tables.jobs import JobStatus
from crewboard.models.tables.tasks import Attempt, Task
from crewboard.models.tasks import actions
from crewboard.models.tasks.attempts import AttemptRef
from crewboard.scheduler.git.repository import Repository, RepositoryRegistry
from crewboard.scheduler.git.worktrees import WorktreeDirectory
from crewboard.scheduler.reconcile import TICK, start_reconcile_loop
from crewboard.scheduler.supervisor import TaskSupervisor

# The task ID, then "a" and the attempt number, or "r" and the generation of the action that uses the worktree.
_WORKTREE_NAME_PATTERN = re.compile(r"(\d+)-([ar])(\d+)-\w+")
_JOB_STARTED_TOPIC = get_job_event_type(JobStatus.RUNNING)
_MAX_CLEANUP_DELAY_SECONDS = 0.1


def get_default_worktrees_directory(home: Path) -> Path:
    """Return a per-board directory outside `home`, so that a check searching parent directories finds no token."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return cache / "crewboard" / hashlib.sha256(bytes(home)).hexdigest()[:12]


class WorktreeManager(WorktreeDirectory):
    def __init__(self, root_directory: Path, store: Store, repositories: RepositoryRegistry) -> None:
        super().__init__(root_directory, repositories)
        self._store = store
        # Created since the cleanup loop's last scan.
        self._recently_created: set[Path] = set()
        self._locks: WeakValueDictionary[Path, asyncio.Lock] = WeakValueDictionary()

    def get_attempt_path(self, task: Task, attempt_ref: AttemptRef, purpose: str = "work") -> Path:
        """Return the path of an attempt's worktree.

        The worktree persists, across restarts too, until the attempt is reported or ended and no agent runs for it.
        """
        return self._build_path(task, f"a{attempt_ref.number}-{purpose}")

    def get_action_path(self, task: Task, attempt_ref: AttemptRef, purpose: str) -> Path:
        return self._build_path(task, f"r{task.generation}-{purpose}{attempt_ref.number}")

    async def find_job_worktree(self, job_id: int, default_path: Path) -> Path | None:
        """Return the worktree of `job_id`, possibly assigned by an earlier leader, or None if it is on another host."""
        job = await self._store.read(get_job, job_id)
        assert job.cwd, f"job {job_id} has a process, so it must have a cwd"
        job_worktree = Path(job.cwd)
        if job_worktree == default_path or await asyncio.to_thread(job_worktree.is_dir):
            return job_worktree
        return None

    def start_cleanup_loop(self, supervisor: TaskSupervisor) -> None:
        topics = (actions.ACTIONS_TOPIC, TICK)
        start_reconcile_loop(supervisor, self._store, "worktrees", topics, self._remove_obsolete_worktrees)

    async def _remove_obsolete_worktrees(self, subscription: Subscription) -> None:
        # The slice's next action has priority. Once its job is running, the bot is idle.
        with self._store.notifier.subscribe(_JOB_STARTED_TOPIC) as job_subscription:
            await job_subscription.wait(_MAX_CLEANUP_DELAY_SECONDS)
        self._recently_created.clear()
        if paths := await asyncio.to_thread(lambda: list(self.root_directory.glob("*/*"))):
            for path in await self._store.read(_find_obsolete_worktrees, paths):
                await self._remove_unless_in_use(path)

    async def _create_empty_worktree(self, repository: Repository, path: Path) -> None:
        async with self._get_path_lock(path):
            self._recently_created.add(path)
            await super()._create_empty_worktree(repository, path)

    async def _remove_unless_in_use(self, path: Path) -> None:
        """Remove `path` unless it was created after the store was queried."""
        async with self._get_path_lock(path):
            if path not in self._recently_created:
                await self.remove_worktree(path)

    def _build_path(self, task: Task, name: str) -> Path:
        return self.root_directory / str(task.project) / f"{task.id}-{name}"

    def _get_path_lock(self, path: Path) -> asyncio.Lock:
        return self._locks.setdefault(path, asyncio.Lock())


def _find_obsolete_worktrees(tx: Transaction, paths: list[Path]) -> list[Path]:
    def is_needed(task_id: str, owner_kind: str, number: str) -> bool:
        task = tx.get_row(Task, id=int(task_id))
        if task is None or owner_kind == "r":
            return task is not None and task.generation == int(number)
        attempt = tx.get_row(Attempt, task_id=task.id, number=int(number))
        is_open = attempt is not None and not (attempt.reported_at or attempt.ended_at)
        return is_open or not all(
            run.ended_at for run in tx.find_rows(AgentRun, task_id=task.id, attempt=int(number))
        )

    return [
        path
        for path in paths
        if (name := _WORKTREE_NAME_PATTERN.fullmatch(path.name)) and not is_needed(*name.groups())
    ]
