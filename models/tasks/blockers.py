"""Stopping and resuming slices.

A slice that needs a decision raises an escalation. After an infrastructure error the work was not judged, so the
slice uses no attempt and is retried first.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from sqlalchemy import select

from crewboard.models.core.enums import BOT_ACTOR, RUNNER_ACTOR, Actor, AttemptOutcome, Status, TaskKind
from crewboard.models.core.errors import InvalidStatusError, MaxRetriesExceededError
from crewboard.models.messages import escalations, outbox
from crewboard.models.store import Statement, Transaction
from crewboard.models.tables.messages import Escalation, EscalationCause
from crewboard.models.tables.tasks import TASK, Task
from crewboard.models.tasks import (
    actions,
    attempts,
    deadlines,
    dependencies,
    lifecycle,
    records,
    review_requests,
)
from crewboard.models.tasks.attempts import AttemptRef
from crewboard.models.tasks.views import TaskSummary

CANCEL_OPTION = "Cancel it"
RETRY_OPTION = "Try again"
REDO_OPTION = "Have it redone"
LAND_AGAIN_OPTION = "Land it again"
DEFAULT_OPTIONS = (RETRY_OPTION, CANCEL_OPTION)
CONFLICT_OPTIONS = (REDO_OPTION, LAND_AGAIN_OPTION, CANCEL_OPTION)
MAX_QUESTIONS = 10

_OPTIONS_BY_CAUSE = {
    EscalationCause.PREREQUISITE: ("Go on without it", CANCEL_OPTION),
    EscalationCause.UNVERIFIED: ("Review it now", CANCEL_OPTION),
}

MAX_ERROR_RETRIES = 2
_BACKOFF_FACTOR = 4

_SCHEDULED_RETRIES = Statement[Task](
    select(TASK)
    .where(TASK.c.kind == TaskKind.SLICE, TASK.c.status == Status.ERRORED, TASK.c.expires_at.is_not(None))
    .order_by(TASK.c.expires_at)
)


def ask_question(tx: Transaction, actor: Actor, task_id: int, question: str, options: Sequence[str]) -> Task:
    task = records.get_slice(tx, task_id)
    if task.status not in lifecycle.ASK.sources:
        raise InvalidStatusError(
            *lifecycle.describe_invalid_status(task, "there is no work on it to pause for a question")
        )
    return stop_slice(tx, actor, task, lifecycle.ASK, EscalationCause.QUESTION, question, options)


def enforce_question_limit(tx: Transaction, actor: Actor, task: Task) -> None:
    """Enforce `MAX_QUESTIONS` on agents.

    A question uses no attempt, so two agents could otherwise ask and answer indefinitely.
    """
    if not actor.is_agent or actor is BOT_ACTOR:
        return
    causes = [escalation.cause for escalation in tx.find_rows(Escalation, task_id=task.id)]
    if causes.count(EscalationCause.QUESTION) + causes.count(EscalationCause.UNPLANNED) > MAX_QUESTIONS:
        raise MaxRetriesExceededError(
            f"Task {task.id} has stopped for more than {MAX_QUESTIONS} questions.",
            "Only a person can answer it now.",
        )


def block_slice(tx: Transaction, task: Task, cause: EscalationCause, reason: str) -> Task:
    return stop_slice(
        tx, BOT_ACTOR, task, lifecycle.BLOCK, cause, reason, _OPTIONS_BY_CAUSE.get(cause, DEFAULT_OPTIONS)
    )


def stop_slice(
    tx: Transaction,
    actor: Actor,
    task: Task,
    transition: lifecycle.Transition,
    cause: EscalationCause,
    reason: str,
    options: Sequence[str],
    resumes_at: Status | None = None,
) -> Task:
    stage = resumes_at or task.status
    task = lifecycle.transition_task(
        tx, actor, task, transition, note=reason, reason=reason, resumes_at=stage
    )
    may_be_corrected = (
        cause in (EscalationCause.ATTEMPTS, EscalationCause.UNMERGED) and stage is Status.PENDING
    )
    if not (may_be_corrected and actions.request_correction(tx, task)):
        escalations.raise_escalation(
            tx, actor, escalations.format_task_subject(task.id), cause, reason, options, task.id
        )
    return task


def block_if_unable_to_proceed(tx: Transaction, task: Task, block_reason: str | None = None) -> Task:
    """Block `task` if it cannot proceed. Call when it has become pending or may have lost a prerequisite."""
    if task.status is not Status.PENDING:
        return task
    if block_reason:
        return block_slice(tx, task, EscalationCause.ATTEMPTS, block_reason)
    if task.attempts_used >= tx.settings.budget.attempts_per_slice:
        return block_slice(
            tx, task, EscalationCause.ATTEMPTS, f"The slice has used up its attempts ({task.attempts_used})."
        )
    if cancelled_tasks := list_cancelled_prerequisites(tx, task):
        formatted_ids = ", ".join(f"#{prerequisite.id}" for prerequisite in cancelled_tasks)
        return block_slice(
            tx, task, EscalationCause.PREREQUISITE, f"The slice comes after cancelled work: {formatted_ids}."
        )
    return task


def list_cancelled_prerequisites(tx: Transaction, task: Task) -> list[Task]:
    prerequisites = dependencies.list_unfinished_prerequisites(tx, task)
    return [prerequisite for prerequisite in prerequisites if prerequisite.status is Status.CANCELLED]


def is_stopped_by(tx: Transaction, task: Task, cause: EscalationCause) -> bool:
    escalation = escalations.find_open_escalation(tx, escalations.format_task_subject(task.id))
    return escalation is not None and escalation.cause is cause


def retry_slice(tx: Transaction, actor: Actor, task_id: int) -> Task:
    task = records.get_slice(tx, task_id)
    lifecycle.validate_transition(tx, actor, task, lifecycle.RETRY)
    if is_stopped_by(tx, task, EscalationCause.PREREQUISITE):
        task = dependencies.drop_cancelled_prerequisites(tx, task)
    return resume_slice(tx, actor, task, None)


def resume_slice(
    tx: Transaction, actor: Actor, task: Task, note: str | None, *, notify_holder: bool = True
) -> Task:
    """Return `task` to the stage at which it stopped, so that finished work is not repeated."""
    enforce_question_limit(tx, actor, task)
    stage = task.resumes_at or Status.PENDING
    changes: dict[str, Any] = {"stale_reviews": 0}
    # The bot's automatic retry after an infrastructure error grants no attempts, and counts towards the retry cap.
    if not (actor is BOT_ACTOR and task.status is Status.ERRORED and task.expires_at):
        changes |= attempts.grant_attempt_set(tx, actor, task) | attempts.grant_error_retries(actor, task)
    holder = records.find_assignee(tx, task)
    if stage is Status.REVIEW:
        changes |= deadlines.compute_review_deadlines(tx)
    elif stage is Status.IN_PROGRESS and holder:
        changes |= deadlines.compute_lease_deadlines(tx, is_agent=holder.is_agent)
    elif stage is Status.PENDING:
        changes["assignee"] = None
    elif stage is Status.IN_PROGRESS and task.assignee != RUNNER_ACTOR.name:
        reason = f"{task.assignee} was removed from the board."
        attempts.end_attempt(tx, actor, AttemptRef.from_task(task), AttemptOutcome.UNCLAIMED, reason)
        stage = Status.PENDING
        changes["assignee"] = None
    recipient = holder.name if holder and notify_holder and stage is Status.IN_PROGRESS else None
    task = lifecycle.transition_task(
        tx, actor, task, lifecycle.RETRY, to=stage, note=note, addressee=recipient, **changes
    )
    if stage is Status.REVIEW:
        review_requests.request_review(tx, task)
    if recipient and recipient != actor.name:
        outbox.notify_member(
            tx, recipient, "notices/resumed", {"task": TaskSummary.from_row(task), "actor": actor.name}
        )
    return block_if_unable_to_proceed(tx, task)


def record_infrastructure_error(
    tx: Transaction, task: Task, reason: str, *, is_retryable: bool = True
) -> Task:
    """Mark `task` as errored. While a retry is scheduled, `expires_at` holds its time and nothing is escalated."""
    if is_retryable and task.consecutive_error_count < MAX_ERROR_RETRIES:
        retry_at = tx.now + tx.settings.stale.errored * _BACKOFF_FACTOR**task.consecutive_error_count
        changes = {
            "reason": reason,
            "resumes_at": task.status,
            "expires_at": retry_at,
            "consecutive_error_count": task.consecutive_error_count + 1,
        }
        return lifecycle.transition_task(
            tx, BOT_ACTOR, task, lifecycle.ERROR, to=None, note=reason, addressee=None, **changes
        )
    if task.consecutive_error_count:
        error_count = task.consecutive_error_count + 1
        reason = f"The tools failed {error_count} times, so the work was never judged. {reason}"
    return stop_slice(tx, BOT_ACTOR, task, lifecycle.ERROR, EscalationCause.ERRORED, reason, DEFAULT_OPTIONS)


def get_next_retry_time(tx: Transaction) -> datetime | None:
    task = tx.fetch_first(_SCHEDULED_RETRIES)
    return task.expires_at if task else None


def retry_due_slices(tx: Transaction) -> None:
    for task in tx.fetch_rows(_SCHEDULED_RETRIES):
        if task.expires_at and task.expires_at <= tx.now:
            resume_slice(
                tx, BOT_ACTOR, task, "Automatic retry after an infrastructure error.", notify_holder=False
            )
