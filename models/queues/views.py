"""Queue state derived from the store alone, for lists, the status, the digest and the self-check."""

from datetime import datetime, timedelta
from enum import StrEnum

from crewboard.models.core.datetimes import format_duration
from crewboard.models.core.field_types import View
from crewboard.models.jobs.records import format_job_id
from crewboard.models.messages.escalations import find_open_escalation, format_task_subject
from crewboard.models.plans.records import list_landed_plans, list_queued_plans, list_stopped_slices
from crewboard.models.plans.views import PlanSummary, build_plan_summary
from crewboard.models.queues import escalations, records
from crewboard.models.store import Transaction
from crewboard.models.system import pass_runs
from crewboard.models.system.state import is_paused
from crewboard.models.tables.jobs import Job, JobStatus
from crewboard.models.tables.messages import EscalationCause
from crewboard.models.tables.plans import Queue


class QueueStatus(StrEnum):
    RUNNING = "running"
    PARKED = "parked"
    # Enabled, with plans that start once the bot resumes or their stories are split.
    WAITING = "waiting"
    EMPTY = "empty"
    OFF = "off"


class QueueState(View):
    name: str
    state: QueueStatus
    on: bool
    non_blocking: bool
    parallel_run: int
    job_id: str | None
    last_job_id: str | None
    # Front first. `plans` may contain only the first few of `total`.
    plans: list[PlanSummary]
    total: int
    landed: list[str]
    # Why the queue is parked, and the escalation to answer.
    reason: str | None
    escalation: str | None
    overlaps: list[str]


def has_stale_job(tx: Transaction, queue: Queue) -> bool:
    """Return whether the queue still references a run job that has ended."""
    return bool(queue.job_id and not tx.get_row(Job, id=queue.job_id, status=JobStatus.RUNNING))


def get_queue_state(
    tx: Transaction, queue: Queue, *, since: datetime | None = None, plan_limit: int | None = None
) -> QueueState:
    """Return the queue's state. `landed` counts from `since`, or by default from when the queue was enabled."""
    plans = list_queued_plans(tx, queue.name)
    job_id = None if has_stale_job(tx, queue) else queue.job_id
    escalation = escalations.find_queue_escalation(tx, queue)
    reason = escalation and escalation.text
    if escalation and escalation.cause is EscalationCause.UNRUNNABLE:
        # The last line is the remedy, which the escalation itself shows.
        reason = escalation.text.rpartition("\n")[0]
    first_stop = next(
        ((plan, stopped_slice) for plan in plans for stopped_slice in list_stopped_slices(tx, plan)), None
    )
    if first_stop and not escalation:
        plan, stopped_slice = first_stop
        escalation = find_open_escalation(tx, format_task_subject(stopped_slice.id))
        reason = f"{plan.name}: #{stopped_slice.id} is {stopped_slice.status}."
        if stopped_slice.reason:
            reason += f" {stopped_slice.reason.rstrip()}"
    if job_id:
        status = QueueStatus.WAITING if is_paused(tx) else QueueStatus.RUNNING
    elif reason and (queue.enabled_at or escalations.find_park_escalation(tx, queue)):
        status = QueueStatus.PARKED
    elif not plans:
        status = QueueStatus.EMPTY
    else:
        status = QueueStatus.WAITING if queue.enabled_at else QueueStatus.OFF
    return QueueState.from_row(
        queue,
        state=status,
        on=queue.enabled_at is not None,
        job_id=job_id and format_job_id(job_id),
        last_job_id=queue.last_job_id and format_job_id(queue.last_job_id),
        plans=[build_plan_summary(tx, plan) for plan in plans[:plan_limit]],
        total=len(plans),
        landed=[plan.name for plan in list_landed_plans(tx, queue.name, since or queue.enabled_at or tx.now)],
        reason=reason,
        escalation=escalation and f"e{escalation.id}",
    )


def list_notable_queues(tx: Transaction, since: datetime | None = None) -> list[QueueState]:
    """Return the queues that contain or have landed plans, each with only its front."""
    queue_states = (
        get_queue_state(tx, queue, since=since, plan_limit=1) for queue in records.list_queues(tx)
    )
    return [
        queue_state
        for queue_state in queue_states
        if queue_state.total or queue_state.landed or queue_state.reason
    ]


def find_scheduler_problems(tx: Transaction, timeout: timedelta) -> dict[str, str]:
    """Return the symptoms of a queue loop that has not responded within `timeout`, by problem code."""
    messages = {}
    if (since := records.get_nudge_time(tx)) and pass_runs.get_uptime_since(tx, since) >= timeout:
        messages["nudge_unanswered"] = (
            f"The queues loop has not answered a nudge for {format_duration(tx.now - since)}."
        )
    for queue in records.list_queues(tx):
        job = tx.get_row(Job, id=queue.job_id)
        if job and job.finished_at and pass_runs.get_uptime_since(tx, job.finished_at) >= timeout:
            messages[f"queue_unvalidated:{queue.name}"] = (
                f"The run {format_job_id(job.id)} has ended, and its queue {queue.name} was never validated."
            )
    return messages
