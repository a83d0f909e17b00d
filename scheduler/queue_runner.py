"""Advance the queues whenever they are nudged. No state is kept in memory, so a restart loses nothing."""

import asyncio
from contextlib import suppress

from crewboard.models.plans.validation import ProjectNotIndexedError, RepositoryFileIndex
from crewboard.models.queues.records import NUDGE_TOPIC, ensure_default_queue, list_queues
from crewboard.models.queues.scheduler import advance_queues, needs_advance, reset_unclaimed_timeout
from crewboard.models.store import Store, Transaction
from crewboard.models.store.signals import Subscription
from crewboard.models.tasks import actions
from crewboard.scheduler.git.file_index import read_file_index
from crewboard.scheduler.git.repository import RepositoryRegistry
from crewboard.scheduler.reconcile import run_reconcile_loop
from crewboard.scheduler.supervisor import TaskSupervisor

LOOP_NAME = "queues"
_MAX_DEBOUNCE_SECONDS = 0.1


class QueueRunner:
    def __init__(self, store: Store, supervisor: TaskSupervisor, repositories: RepositoryRegistry) -> None:
        self._store = store
        self._supervisor = supervisor
        self._repositories = repositories

    async def start(self) -> None:
        await self._store.write(_initialize_queues)
        self._supervisor.start_loop(LOOP_NAME, self._run_loop)

    async def _run_loop(self) -> None:
        with self._store.notifier.subscribe(actions.STORY_ACTION_TOPIC) as action_subscription:

            async def reconcile_queues(nudge_subscription: Subscription) -> None:
                await _debounce_actions(action_subscription, nudge_subscription)
                if await self._store.read(needs_advance):
                    await self._advance_queues()

            health = self._supervisor.get_health(LOOP_NAME)
            await run_reconcile_loop(self._store, health, (NUDGE_TOPIC, "job:cancelled"), reconcile_queues)

    async def _advance_queues(self) -> None:
        # Tracking an active plan needs no file index. Only admitting a plan does.
        file_index = RepositoryFileIndex()
        while True:
            try:
                return await self._store.write(advance_queues, file_index)
            except ProjectNotIndexedError:
                file_index = await read_file_index(self._store, self._repositories, file_index.projects)


async def _debounce_actions(action_subscription: Subscription, nudge_subscription: Subscription) -> None:
    """Wait briefly, so that a slice's next action runs first and rapid actions are logged together.

    Any other nudge ends the wait.
    """
    with suppress(TimeoutError):
        async with asyncio.timeout(_MAX_DEBOUNCE_SECONDS):
            while await action_subscription.wait(0):
                await nudge_subscription.wait()


def _initialize_queues(tx: Transaction) -> None:
    ensure_default_queue(tx)
    if enabled_queues := [queue for queue in list_queues(tx) if queue.enabled_at]:
        reset_unclaimed_timeout(tx, enabled_queues)
