"""The queue context that is attached to an escalation, so that one message is self-contained."""

from crewboard.models.core.enums import CLOSED_STATUSES, Status
from crewboard.models.core.field_types import View
from crewboard.models.plans.records import PlanRow, find_story_plan, list_landed_plans, list_queued_plans
from crewboard.models.queues import records
from crewboard.models.store import Transaction
from crewboard.models.tables.plans import PlanLocation, Queue
from crewboard.models.tables.tasks import Task


class SliceSummary(View):
    id: int
    title: str
    status: Status
    commit: str | None


class QueueEscalationSummary(View):
    name: str
    plan: str | None
    job_id: str | None
    # Whether the whole queue waits for the decision.
    parked: bool
    landed_plans: list[str]
    landed: list[SliceSummary]
    not_landed: list[SliceSummary]
    # The plans behind this one, and the pending corrections.
    waiting: list[str]
    corrections: list[str]


def find_queue_summary(tx: Transaction, subject: str, task: Task | None) -> QueueEscalationSummary | None:
    if name := records.parse_queue_subject(subject):
        queue = tx.get_row(Queue, name=name)
        return _build_queue_summary(tx, queue, None, None) if queue else None
    plan = find_story_plan(tx, task.story_id) if task else None
    if not (plan and plan.queue and plan.location is PlanLocation.QUEUE):
        return None
    return _build_queue_summary(tx, records.get_queue(tx, plan.queue), plan, task)


def _build_queue_summary(
    tx: Transaction, queue: Queue, plan: PlanRow | None, task: Task | None
) -> QueueEscalationSummary:
    plans = list_queued_plans(tx, queue.name)
    front = next((candidate for candidate in plans if candidate.slices_total), None)
    plan = plan or front
    slices = [SliceSummary.from_row(row) for row in tx.find_rows(Task, story_id=plan.id)] if plan else []
    job_id = queue.job_id or queue.last_job_id
    other_active_plans = [other for other in plans if other.activated_at and other != plan]
    corrections = [other for other in plans if plan and task and other.fixes in (task.id, plan.id)]
    is_front_or_active = plan == front or bool(plan and plan.activated_at)
    return QueueEscalationSummary(
        name=queue.name,
        plan=plan and plan.name,
        job_id=job_id and f"j{job_id}",
        parked=bool(
            queue.enabled_at and not queue.non_blocking and not other_active_plans and is_front_or_active
        ),
        landed_plans=[
            landed_plan.name for landed_plan in list_landed_plans(tx, queue.name, queue.enabled_at or tx.now)
        ],
        landed=[slice_summary for slice_summary in slices if slice_summary.status is Status.COMPLETED],
        not_landed=[slice_summary for slice_summary in slices if slice_summary.status not in CLOSED_STATUSES],
        waiting=[other.name for other in plans if plan and other.position > plan.position],
        corrections=[other.name for other in corrections],
    )
