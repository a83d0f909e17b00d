"""The input and result types of a pass."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import batched

from crewboard.models.agents import dispatch, registry
from crewboard.models.core.errors import PersistenceError
from crewboard.models.settings.schema import AgentRole
from crewboard.models.store import Store, Transaction
from crewboard.models.system.state import PAUSE_TOPIC
from crewboard.models.tables.system import PassRun
from crewboard.models.tasks import actions
from crewboard.scheduler.supervisor import TaskSupervisor

log = logging.getLogger(__name__)

_BATCH_SIZE = 100


@dataclass
class PassContext:
    store: Store
    supervisor: TaskSupervisor
    run: PassRun
    failure_count: int = 0

    async def apply_to_each[R](
        self, ids: Sequence[int], transaction_function: Callable[[Transaction, int], R]
    ) -> list[R]:
        """Run `transaction_function` separately for each of `ids`, so that one failure never stops the pass."""
        results: list[R] = []
        for batch in batched(ids, _BATCH_SIZE, strict=False):
            outcomes = await asyncio.gather(
                *(self.store.write(transaction_function, id) for id in batch), return_exceptions=True
            )
            for id, outcome in zip(batch, outcomes, strict=True):
                if isinstance(outcome, PersistenceError):
                    raise outcome
                if isinstance(outcome, BaseException):
                    self.failure_count += 1
                    log.error("The %s pass failed on item %s.", self.run.name, id, exc_info=outcome)
                else:
                    results.append(outcome)
        return results

    async def wait_for_agents(self, role: AgentRole, task_ids: Sequence[int] | None = None) -> None:
        """Wait until agents with `role` have handled their requests or cannot run. Unhandled requests remain."""

        def is_in_progress(tx: Transaction) -> bool:
            has_requests = any(
                task_ids is None or task.id in task_ids
                for task in actions.list_tasks_awaiting_agent(tx, role)
            )
            return has_requests and dispatch.can_run_role(tx, role)

        with self.store.notifier.subscribe(registry.AGENTS_TOPIC, PAUSE_TOPIC) as subscription:
            while await self.store.read(is_in_progress):
                await subscription.wait()


@dataclass(frozen=True)
class PassResult:
    """The result of a pass.

    An interrupted pass runs again, so messages belong in `announce`, which commits with the pass's completion.
    """

    counts: dict[str, int]
    announce: Callable[[Transaction], None] | None = None
