"""Slice leases: their renewal and release, and the handling of a slice's expired deadlines."""

from datetime import timedelta

from sqlalchemy import bindparam, select, union, update

from crewboard.models.agents import registry
from crewboard.models.core.enums import BOT_ACTOR, Actor, AttemptOutcome, Status
from crewboard.models.core.errors import ForbiddenError, InvalidStatusError
from crewboard.models.members import members
from crewboard.models.messages import outbox
from crewboard.models.settings.schema import AgentRole
from crewboard.models.store import Statement, Transaction
from crewboard.models.tables.tasks import TASK, Task
from crewboard.models.tasks import (
    attempts,
    blockers,
    claims,
    deadlines,
    lifecycle,
    records,
    review_requests,
    verdicts,
)
from crewboard.models.tasks.attempts import AttemptRef
from crewboard.models.tasks.views import TaskSummary

_RESTART_GRACE_PERIOD = timedelta(minutes=10)

DEADLINE_COUNTER_NAMES = (
    "reservations_lapsed",
    "holders_reminded",
    "leases_ended",
    "reviews_chased",
    "reviews_sent_back",
)

_EXTEND_LEASES = Statement[None](
    update(TASK)
    .where(TASK.c.status == Status.IN_PROGRESS, TASK.c.expires_at < bindparam("until"))
    .values(expires_at=bindparam("until"))
)

_DUE_TASK_IDS = Statement[tuple[int]](
    union(
        *(
            select(TASK.c.id).where(column <= bindparam("now"))
            for column in (TASK.c.expires_at, TASK.c.remind_at)
        )
    )
)


def is_lease_holder(actor: Actor, task: Task | TaskSummary) -> bool:
    return task.status is Status.IN_PROGRESS and task.assignee == actor.name


def renew_lease_if_held(tx: Transaction, actor: Actor, task: Task) -> Task:
    if not is_lease_holder(actor, task):
        return task
    return records.update_task(tx, task, **deadlines.compute_lease_deadlines(tx, is_agent=actor.is_agent))


def renew_lease(tx: Transaction, actor: Actor, task_id: int) -> Task:
    task = records.get_slice(tx, task_id)
    if task.status is not Status.IN_PROGRESS:
        raise InvalidStatusError(*lifecycle.describe_invalid_status(task, "it has no lease to renew"))
    if not is_lease_holder(actor, task):
        raise ForbiddenError(
            f"Task {task.id} is held by {task.assignee}, so you can't renew its lease.",
            "Stop work on it. `list --mine` shows what you hold.",
        )
    return renew_lease_if_held(tx, actor, task)


def unclaim_slice(tx: Transaction, actor: Actor, task_id: int, reason: str) -> Task:
    task = records.get_slice(tx, task_id)
    return _block_if_unclaimed_by_all(tx, release_slice(tx, actor, task, reason, uses_attempt=actor.is_agent))


def release_slice(
    tx: Transaction, actor: Actor, task: Task, reason: str, *, uses_attempt: bool = False
) -> Task:
    return release_lease(tx, actor, task, AttemptOutcome.UNCLAIMED, reason, uses_attempt=uses_attempt)


def expire_lease(tx: Transaction, task: Task) -> Task:
    reason = f"The lease expired with no heartbeat from {task.assignee}."
    return release_lease(tx, BOT_ACTOR, task, AttemptOutcome.EXPIRED, reason, uses_attempt=True)


def remind_lease_holder(tx: Transaction, task: Task) -> None:
    assert task.assignee, f"task {task.id} is in progress, so it must have an assignee"
    is_expired = task.expires_at is not None and task.expires_at <= tx.now
    changes = deadlines.compute_grace_deadlines(tx) if is_expired else {"remind_at": None}
    summary = TaskSummary.from_row(records.update_task(tx, task, **changes))
    outbox.notify_member(tx, task.assignee, "notices/lease_ending", {"task": summary})


def extend_leases_after_downtime(tx: Transaction) -> None:
    """Extend leases by a grace period, because nobody could renew one while the bot was down."""
    tx.execute_statement_returning(
        _EXTEND_LEASES, until=tx.now + min(_RESTART_GRACE_PERIOD, tx.settings.stale.agent_lease)
    )


def release_lease(
    tx: Transaction,
    actor: Actor,
    held_task: Task,
    outcome: AttemptOutcome,
    reason: str,
    *,
    uses_attempt: bool,
    block_reason: str | None = None,
) -> Task:
    """End an attempt that was never reported, and release its slice."""
    transition = lifecycle.EXPIRE if outcome is AttemptOutcome.EXPIRED else lifecycle.UNCLAIM
    attempts_used = held_task.attempts_used + uses_attempt
    task = lifecycle.transition_task(
        tx,
        actor,
        held_task,
        transition,
        note=reason,
        addressee=held_task.assignee,
        assignee=None,
        attempts_used=attempts_used,
    )
    attempts.end_attempt(tx, actor, AttemptRef.from_task(task), outcome, reason)
    task = blockers.block_if_unable_to_proceed(tx, task, block_reason)
    if held_task.assignee and held_task.assignee != actor.name:
        data = {"task": TaskSummary.from_row(task), "actor": actor.name, "reason": reason}
        outbox.notify_member(tx, held_task.assignee, "notices/taken_back", data)
    return task


def list_due_task_ids(tx: Transaction) -> list[int]:
    return sorted(tx.fetch_column(_DUE_TASK_IDS, now=tx.now))


def handle_due_task(tx: Transaction, task_id: int) -> str | None:
    """Handle the due deadline, and return its name in `DEADLINE_COUNTER_NAMES`.

    The slice may have changed since it was listed.
    """
    task = records.get_task(tx, task_id)
    is_expired = task.expires_at is not None and task.expires_at <= tx.now
    is_reminder_due = task.remind_at is not None and task.remind_at <= tx.now
    match task.status:
        case Status.PENDING if is_expired:
            claims.expire_reservation(tx, task)
            return "reservations_lapsed"
        case Status.IN_PROGRESS if (holder := records.find_assignee(tx, task)) and holder.is_run_by_bot:
            # The bot monitors this worker's process, so the bot renews the lease.
            renew_lease_if_held(tx, members.to_actor(holder), task)
        case Status.IN_PROGRESS if is_reminder_due:
            remind_lease_holder(tx, task)
            return "holders_reminded"
        case Status.IN_PROGRESS if is_expired:
            expire_lease(tx, task)
            return "leases_ended"
        case Status.REVIEW if is_expired:
            verdicts.expire_review(tx, task)
            return "reviews_sent_back"
        case Status.REVIEW if is_reminder_due:
            review_requests.send_review_reminder(tx, task)
            return "reviews_chased"
    return None


def _block_if_unclaimed_by_all(tx: Transaction, task: Task) -> Task:
    """Block a slice that every local and remote worker has unclaimed, which would otherwise wait unnoticed."""
    used_attempts = attempts.list_used_attempts(tx, task)
    unclaimed_attempts = [attempt for attempt in used_attempts if attempt.outcome is AttemptOutcome.UNCLAIMED]
    workers = {
        *registry.list_agents_with_role(tx.settings, AgentRole.WORK),
        *registry.list_online_workers(tx, task.project),
    }
    if not (workers and workers <= {attempt.worker for attempt in unclaimed_attempts}):
        return task
    return blockers.block_if_unable_to_proceed(
        tx, task, f"{unclaimed_attempts[0].worker} handed it back: {unclaimed_attempts[0].note}"
    )
