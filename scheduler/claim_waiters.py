"""Members waiting to claim a slice. A new slice wakes only the longest-waiting member that matches it."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from crewboard.models.store import Store, Transaction
from crewboard.models.store.signals import Subscription
from crewboard.models.tasks import claims, lifecycle
from crewboard.models.tasks.claims import ClaimFilter
from crewboard.scheduler.reconcile import start_reconcile_loop
from crewboard.scheduler.supervisor import TaskSupervisor


@dataclass(eq=False)
class _Waiter:
    claim_filter: ClaimFilter
    notified: asyncio.Event = field(default_factory=asyncio.Event)
    attempted: asyncio.Event = field(default_factory=asyncio.Event)


class ClaimWaiterQueue:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._waiters: list[_Waiter] = []

    def __len__(self) -> int:
        return len(self._waiters)

    async def wait_for_claim[R](
        self, claim_filter: ClaimFilter, timeout_seconds: float, try_claim: Callable[[], Awaitable[R | None]]
    ) -> R | None:
        """Call `try_claim` whenever it is likely to succeed, until it does or `timeout_seconds` elapse."""
        deadline = asyncio.get_running_loop().time() + timeout_seconds
        waiter = _Waiter(claim_filter)
        self._waiters.append(waiter)
        # A slice may have become claimable since the caller's own attempt.
        self._store.notifier.publish_topics([lifecycle.WORK_AVAILABLE_TOPIC])
        try:
            while True:
                # The timeout never interrupts a claim, which could otherwise commit and be reported as failed.
                try:
                    async with asyncio.timeout_at(deadline):
                        await waiter.notified.wait()
                except TimeoutError:
                    return None
                waiter.notified.clear()
                if (result := await try_claim()) is not None:
                    return result
                waiter.attempted.set()
        finally:
            self._waiters.remove(waiter)
            waiter.attempted.set()

    def start(self, supervisor: TaskSupervisor) -> None:
        topics = [lifecycle.WORK_AVAILABLE_TOPIC]
        start_reconcile_loop(supervisor, self._store, "claims", topics, self._notify_matching_waiters)

    async def _notify_matching_waiters(self, subscription: Subscription) -> None:
        while self._waiters and (
            waiter := await self._store.read(_find_first_matching_waiter, list(self._waiters))
        ):
            if waiter in self._waiters:
                waiter.attempted.clear()
                waiter.notified.set()
                await waiter.attempted.wait()


def _find_first_matching_waiter(tx: Transaction, waiters: list[_Waiter]) -> _Waiter | None:
    if not claims.has_ready_slice(tx):
        return None
    return next((waiter for waiter in waiters if claims.find_best_claimable(tx, waiter.claim_filter)), None)
