"""The reconcile loop: read the desired state from the store, act on it, and wait for it to change.

Every effect outside the store is driven by such a loop. A loop keeps nothing that it cannot rebuild from the
store, so a restart loses no work.
"""

import asyncio
from collections.abc import Awaitable, Callable, Container, Hashable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial

from crewboard.models.core.errors import PersistenceError, ShuttingDownError
from crewboard.models.store import Store
from crewboard.models.store.signals import Subscription
from crewboard.scheduler.supervisor import LoopHealth, TaskSupervisor

# Published at least once a minute, so that a loop that has missed a notification still rechecks its state.
TICK = "tick"

_STORE_RETRY_SECONDS = 5


@dataclass(frozen=True)
class ReconcileResult:
    # When to run again even if no topic is published.
    next_run_at: datetime | None = None
    # Reported as the loop's health, until a cycle returns no error.
    error: str | None = None
    # Set if the cycle found nothing to do, so that a burst of writes does not cause a read after each one.
    is_throttled: bool = False


# Runs one cycle. It can request another one later through the subscription.
type ReconcileFunction = Callable[[Subscription], Awaitable[ReconcileResult | None]]


def start_reconcile_loop(
    supervisor: TaskSupervisor, store: Store, name: str, topics: Sequence[str], reconcile: ReconcileFunction
) -> asyncio.Task[None]:
    return supervisor.start_loop(
        name, partial(run_reconcile_loop, store, supervisor.get_health(name), topics, reconcile)
    )


async def run_reconcile_loop(
    store: Store, health: LoopHealth, topics: Sequence[str], reconcile: ReconcileFunction
) -> None:
    """Call `reconcile` now, and again whenever one of `topics` is published or its `next_run_at` arrives."""
    with store.notifier.subscribe(*topics) as subscription:
        while True:
            result = await reconcile(subscription) or ReconcileResult()
            if result.error:
                health.mark_unhealthy(result.error)
            else:
                health.mark_healthy()
            if result.is_throttled:
                await subscription.wait_throttled()
            elif result.next_run_at:
                await subscription.wait((result.next_run_at - store.clock()).total_seconds())
            else:
                await subscription.wait()


class KeyedTaskSet:
    """One background coroutine for each database row that needs one."""

    def __init__(self, supervisor: TaskSupervisor) -> None:
        self._supervisor = supervisor
        self._active_tasks: dict[Hashable, asyncio.Task[None]] = {}

    def discard_finished_tasks(self) -> None:
        """Call this before reading the rows, or a task that finished during the read would be started again."""
        self._active_tasks = {key: task for key, task in self._active_tasks.items() if not task.done()}

    def ensure_running(
        self, key: Hashable, operation: Callable[[], Awaitable[None]], subscription: Subscription
    ) -> None:
        """Start `operation` unless a task for `key` exists.

        If it fails with PersistenceError, `subscription` is woken after a delay so that the caller restarts it.
        """
        if key not in self._active_tasks:
            self._active_tasks[key] = self._supervisor.spawn_task(_run_to_completion(operation, subscription))

    def cancel_all_except(self, keys: Container[Hashable]) -> None:
        for key in [key for key in self._active_tasks if key not in keys]:
            self._active_tasks.pop(key).cancel()


async def _run_to_completion(operation: Callable[[], Awaitable[None]], subscription: Subscription) -> None:
    try:
        await operation()
    except ShuttingDownError:
        return
    except PersistenceError:
        await asyncio.sleep(_STORE_RETRY_SECONDS)
        asyncio.get_running_loop().call_soon(subscription.notify_subscriber)
