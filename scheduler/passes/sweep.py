"""Expire stale claims, repeat unanswered escalations, and delete expired records."""

from collections.abc import Callable

from crewboard.models.messages import escalations
from crewboard.models.reports import stalls
from crewboard.models.store import Transaction
from crewboard.models.system import retention
from crewboard.models.tasks import leases, recurrences
from crewboard.scheduler.jobs import directory
from crewboard.scheduler.passes.context import PassContext, PassResult


async def run_sweep_pass(context: PassContext) -> PassResult:
    store = context.store

    async def apply_to_due[R](
        list_ids: Callable[[Transaction], list[int]], handle_id: Callable[[Transaction, int], R]
    ) -> list[R]:
        return await context.apply_to_each(await store.read(list_ids), handle_id)

    deadline_outcomes = await apply_to_due(leases.list_due_task_ids, leases.handle_due_task)
    escalation_results = await apply_to_due(escalations.list_due_reminders, escalations.send_reminder)
    reminder_results = await apply_to_due(recurrences.list_pending_reminders, recurrences.send_due_reminder)
    stalled_tasks = await store.read(stalls.find_stalled_tasks)
    stall_count = await store.write(stalls.notify_stalled_tasks, stalled_tasks) if stalled_tasks else 0
    deleted_count = 0
    while batch_count := await store.write(retention.delete_expired_batch):
        deleted_count += batch_count
    counts = {name: deadline_outcomes.count(name) for name in leases.DEADLINE_COUNTER_NAMES}
    counts |= await directory.apply_job_retention(store)
    counts |= {
        "due_reminders": sum(reminder_results),
        "escalations_raised": sum(escalation_results),
        "records_deleted": deleted_count,
        "stalls_announced": stall_count,
    }
    return PassResult(counts)
