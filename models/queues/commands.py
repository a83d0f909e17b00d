"""Members' commands on a queue: run, pause, park, and answer its escalations."""

from collections.abc import Sequence
from contextlib import suppress

from crewboard.models.core.enums import CLOSED_STATUSES, Actor, Role, Status
from crewboard.models.core.errors import InvalidInputError, MaxRetriesExceededError
from crewboard.models.members.members import require_role
from crewboard.models.messages.escalations import close_escalation, raise_escalation, withdraw_escalation
from crewboard.models.plans.records import list_plan_slices, list_queued_plans, list_stopped_slices
from crewboard.models.plans.validation import PlanValidator, RepositoryFileIndex
from crewboard.models.queues import admission, escalations, records, scheduler
from crewboard.models.store import Transaction
from crewboard.models.system import events
from crewboard.models.tables.messages import Escalation, EscalationCause
from crewboard.models.tables.plans import Queue
from crewboard.models.tasks import blockers, edits
from crewboard.models.tasks.records import get_task

MAX_PARALLEL_PLANS = 32


def run_queues(
    tx: Transaction,
    actor: Actor,
    queue_names: Sequence[str],
    file_index: RepositoryFileIndex,
    *,
    non_blocking: bool,
    parallel_run: int,
) -> dict[str, int]:
    """Enable the queues with these options. Return each queue's job id; the job has ended if nothing could run."""
    if parallel_run > 1 and not non_blocking:
        command = " ".join(["queue run", *queue_names, f"--non-blocking --parallel-run {parallel_run}"])
        raise InvalidInputError(
            "Plans that run in parallel are not in strict order, so a parallel run must be non-blocking.",
            f"Write `{command}`.",
        )
    job_ids = {}
    for queue in _enable_queues(tx, actor, queue_names, file_index):
        queue = records.update_queue(tx, queue, non_blocking=non_blocking, parallel_run=parallel_run)
        _retry_errored_slices(tx, actor, queue)
        if queue.job_id is None:
            queue = scheduler.start_queue_run(tx, actor, queue)
        assert queue.job_id is not None
        job_ids[queue.name] = queue.job_id
    scheduler.advance_queues(tx, file_index)
    return job_ids


def nudge_queues(
    tx: Transaction, actor: Actor, queue_names: Sequence[str], file_index: RepositoryFileIndex
) -> None:
    """Enable the queues with their previous options. Only those that validate get a run."""
    _enable_queues(tx, actor, queue_names, file_index)
    scheduler.advance_queues(tx, file_index)


def list_unparked_queues(tx: Transaction) -> list[str]:
    """Return the default targets of `queue run` and `queue nudge`.

    A queue parked with a note waits for its answer unless it is named explicitly.
    """
    return [
        queue.name for queue in records.list_queues(tx) if not escalations.find_park_escalation(tx, queue)
    ]


def pause_queue(tx: Transaction, actor: Actor, queue: Queue) -> Queue:
    require_role(actor, Role.ORCHESTRATOR, "manage a queue")
    return scheduler.disable_queue(tx, actor, queue, f"{actor.name} paused the queue.")


def pause_and_delete_queue(tx: Transaction, actor: Actor, queue: Queue) -> Queue:
    queue = pause_queue(tx, actor, queue)
    withdraw_escalation(tx, actor, records.format_queue_subject(queue.name))
    scheduler.refresh_run_cards(tx)
    records.delete_queue(tx, actor, queue)
    return queue


def park_queue(tx: Transaction, actor: Actor, queue: Queue, note: str) -> Escalation:
    """Park `queue`, so that nothing in it starts until `note` is answered."""
    require_role(actor, Role.ORCHESTRATOR, "manage a queue")
    queue = scheduler.cancel_queue_run(tx, actor, queue, f"{actor.name} parked the queue: {note}")
    subject = records.format_queue_subject(queue.name)
    withdraw_escalation(tx, actor, subject)
    options = (escalations.CONTINUE_OPTION, escalations.PAUSE_OPTION)
    return raise_escalation(tx, actor, subject, EscalationCause.PARKED, note, options)


def handle_queue_answer(
    tx: Transaction, actor: Actor, escalation: Escalation, text: str
) -> Escalation | None:
    """Apply the answer to a queue's escalation. Return a stopped slice's escalation if it answers that one too."""
    queue = tx.get_row(Queue, name=records.parse_queue_subject(escalation.subject))
    if queue is None:
        return None
    if text == escalations.PAUSE_OPTION:
        pause_queue(tx, actor, queue)
        return None
    if text == escalations.CONTINUE_OPTION:
        _mark_enabled(tx, actor, queue)
    scheduler.reset_unclaimed_timeout(tx, [queue])
    if text in escalation.options:
        return None
    is_parked = escalation.cause is EscalationCause.PARKED
    if is_parked and (slice_escalation := escalations.find_front_slice_escalation(tx, queue)):
        return slice_escalation
    # A claim shows the slice's comments, so the answer reaches whoever works on it next.
    for plan in list_queued_plans(tx, queue.name)[:1]:
        for plan_slice in list_plan_slices(tx, plan.id):
            if plan_slice.status not in CLOSED_STATUSES:
                edits.record_comment(
                    tx, actor, get_task(tx, plan_slice.id), f"On “{escalation.text[:300]}”: {text}"
                )
    return None


def _enable_queues(
    tx: Transaction, actor: Actor, queue_names: Sequence[str], file_index: RepositoryFileIndex
) -> list[Queue]:
    require_role(actor, Role.ORCHESTRATOR, "manage a queue")
    # Process pending changes first, such as a run that was just cancelled.
    scheduler.advance_queues(tx, file_index)
    warnings = admission.find_cross_queue_overlaps(
        PlanValidator(tx, file_index), (queue.name for queue in records.list_queues(tx))
    )
    queues = []
    for queue in (records.get_queue(tx, name) for name in queue_names):
        if park_escalation := escalations.find_park_escalation(tx, queue):
            close_escalation(tx, park_escalation, actor)
        overlapping_names = {
            name
            for warning in warnings
            if warning.written and queue.name in warning.queues
            for name in warning.queues
        }
        queues.append(_mark_enabled(tx, actor, queue, overlaps=sorted(overlapping_names - {queue.name})))
    return queues


def _mark_enabled(tx: Transaction, actor: Actor, queue: Queue, **changes: object) -> Queue:
    if not queue.enabled_at:
        events.record_event(tx, actor, "queue:resumed", queue=queue.name)
    return records.update_queue(tx, queue, enabled_at=queue.enabled_at or tx.now, **changes)


def _retry_errored_slices(tx: Transaction, actor: Actor, queue: Queue) -> None:
    """Retry errored slices: they were never judged, and running the queue implies that the error is fixed."""
    for plan in list_queued_plans(tx, queue.name):
        for stopped_slice in list_stopped_slices(tx, plan):
            if stopped_slice.status is Status.ERRORED:
                # A slice that only a person may retry keeps its queue parked, and the other queues still start.
                with suppress(MaxRetriesExceededError):
                    blockers.retry_slice(tx, actor, stopped_slice.id)
