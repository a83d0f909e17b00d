"""The loop that creates the slices of recurring tasks when they are due."""

import logging
from datetime import timedelta
from functools import partial

from crewboard.models.core.errors import PersistenceError
from crewboard.models.store import Store
from crewboard.models.store.signals import Subscription
from crewboard.models.tasks import recurrences
from crewboard.scheduler.reconcile import TICK, ReconcileResult, start_reconcile_loop
from crewboard.scheduler.supervisor import TaskSupervisor

log = logging.getLogger(__name__)

_MIN_INTERVAL = timedelta(milliseconds=50)


def start_recurrence_loop(store: Store, supervisor: TaskSupervisor) -> None:
    topics = (TICK, recurrences.RECURRENCE_TOPIC)
    start_reconcile_loop(supervisor, store, "recurring tasks", topics, partial(_create_due_slices, store))


async def _create_due_slices(store: Store, subscription: Subscription) -> ReconcileResult:
    # Read first, so that a due time that passes during this cycle is not missed.
    next_due_at = await store.read(recurrences.get_next_occurrence_time)
    error = None
    for recurrence_id in await store.read(recurrences.list_due_recurrences):
        try:
            await store.write(recurrences.process_recurrence, recurrence_id)
        except PersistenceError:
            raise
        except Exception:
            # One failing recurrence must not block the others.
            log.exception("The recurring task r%s failed.", recurrence_id)
            error = error or f"The recurring task r{recurrence_id} cannot be created. See the log."
    return ReconcileResult(next_due_at and max(next_due_at, store.clock() + _MIN_INTERVAL), error)
