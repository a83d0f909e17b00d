"""Escalations about a queue itself. A stopped slice has its own escalation, with a queue summary attached."""

from crewboard.models.core.datetimes import format_duration
from crewboard.models.core.enums import BOT_ACTOR, CLOSED_STATUSES, Status
from crewboard.models.messages import escalations
from crewboard.models.plans.records import PlanRow, list_queued_plans, list_stopped_slices
from crewboard.models.plans.validation import PlanValidator
from crewboard.models.queues import records
from crewboard.models.queues.admission import AdmissionDecision
from crewboard.models.store import Transaction
from crewboard.models.system.state import is_paused
from crewboard.models.tables.messages import Escalation, EscalationCause
from crewboard.models.tables.plans import Queue
from crewboard.models.tables.tasks import Task
from crewboard.models.tasks import dependencies

CONTINUE_OPTION = "Go on"
CHECK_AGAIN_OPTION = "Check again"
KEEP_WAITING_OPTION = "Keep waiting"
PAUSE_OPTION = "Pause the queue"


def find_queue_escalation(tx: Transaction, queue: Queue) -> Escalation | None:
    return escalations.find_open_escalation(tx, records.format_queue_subject(queue.name))


def find_park_escalation(tx: Transaction, queue: Queue) -> Escalation | None:
    """Return the unanswered escalation with which a member parked `queue`, if any."""
    escalation = find_queue_escalation(tx, queue)
    return escalation if escalation and escalation.cause is EscalationCause.PARKED else None


def reconcile_queue_escalation(validator: PlanValidator, queue: Queue, decision: AdmissionDecision) -> None:
    """Raise the escalation that `decision` requires, and close one that no longer applies.

    An open escalation is identified by its stored text, so rewording these texts raises each open one again.
    """
    tx = validator.tx
    open_escalation = find_queue_escalation(tx, queue)
    cause, option = EscalationCause.UNRUNNABLE, CHECK_AGAIN_OPTION
    texts = [
        f"{blocker.cause}\n{blocker.remedy}" for blocker in decision.blockers if blocker.needs_escalation
    ]
    if not texts:
        cause, option = EscalationCause.UNTAKEN, KEEP_WAITING_OPTION
        texts = [
            text
            for plan in decision.admitted
            if (text := _describe_unclaimed_plan(validator, plan, open_escalation))
        ]
    if open_escalation and open_escalation.text not in texts:
        escalations.close_escalation(tx, open_escalation)
    if texts:
        escalations.raise_escalation(
            tx, BOT_ACTOR, records.format_queue_subject(queue.name), cause, texts[0], (option, PAUSE_OPTION)
        )


def find_front_slice_escalation(tx: Transaction, queue: Queue) -> Escalation | None:
    """Return the escalation of the slice at which the front has stopped."""
    stopped_slices = [
        stopped_slice
        for plan in list_queued_plans(tx, queue.name)[:1]
        for stopped_slice in list_stopped_slices(tx, plan)
    ]
    if not stopped_slices:
        return None
    return escalations.find_open_escalation(tx, escalations.format_task_subject(stopped_slices[0].id))


def _describe_unclaimed_plan(
    validator: PlanValidator, plan: PlanRow, open_escalation: Escalation | None
) -> str | None:
    tx = validator.tx
    timeout = tx.settings.stale.untaken
    since = tx.now - timeout
    if not plan.activated_at or any(
        plan_slice.status_since > since
        or plan_slice.status not in (Status.PENDING, Status.PROPOSED, *CLOSED_STATUSES)
        for plan_slice in validator.list_slices(plan.id)
    ):
        return None
    wait_reason = _describe_wait_reason(validator, plan)
    text = f"Nobody has taken up the plan {plan.name} for {format_duration(timeout)}. {wait_reason}"
    # A restart or a pause delays a new escalation, but does not close an open one.
    is_due = plan.activated_at <= since and not is_paused(tx)
    return text if is_due or (open_escalation and open_escalation.text == text) else None


def _describe_wait_reason(validator: PlanValidator, plan: PlanRow) -> str:
    slices = [
        task for task in validator.tx.find_rows(Task, story_id=plan.id) if task.status not in CLOSED_STATUSES
    ]
    if any(task.status is Status.PENDING and not task.waiting_on for task in slices):
        return "It needs a worker to claim its slices."
    if proposed := next((task for task in slices if task.status is Status.PROPOSED), None):
        return f"Its slice #{proposed.id} is only proposed. Accept or cancel that."
    prerequisite_ids = {
        other.id
        for task in slices
        for other in dependencies.list_unfinished_prerequisites(validator.tx, task)
    }
    external_ids = sorted(prerequisite_ids - {task.id for task in slices})
    return f"It comes after work outside the plan: {', '.join(f'#{task_id}' for task_id in external_ids)}."
