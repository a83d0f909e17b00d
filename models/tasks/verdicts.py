"""Review outcomes: approval, rejection and expiry."""

from contextlib import suppress
from typing import Any

from crewboard.models.core.datetimes import format_duration
from crewboard.models.core.enums import (
    BOT_ACTOR,
    PIPELINE_ACTIONS,
    Actor,
    AttemptOutcome,
    Status,
    VerdictBasis,
)
from crewboard.models.core.errors import ConfirmationRequiredError, ForbiddenError, InvalidStatusError
from crewboard.models.members import members
from crewboard.models.messages import outbox
from crewboard.models.store import Transaction
from crewboard.models.system import events
from crewboard.models.tables.messages import EscalationCause
from crewboard.models.tables.tasks import Task
from crewboard.models.tasks import attempts, blockers, deadlines, lifecycle, records
from crewboard.models.tasks.attempts import AttemptRef
from crewboard.models.tasks.views import TaskSummary
from crewboard.models.verification.records import get_proof, update_proof
from crewboard.models.verification.schema import HeldApproval

STALE_REVIEW_NOTE = "verify-stale"


def get_slice_in_review(tx: Transaction, task_id: int, attempt: int | None) -> Task:
    """Return the slice if it awaits a verdict. `attempt` prevents an old button from judging newer work."""
    task = records.get_slice(tx, task_id)
    if task.status is not Status.REVIEW:
        raise InvalidStatusError(*lifecycle.describe_invalid_status(task, "there is nothing to verify"))
    if attempt not in (None, task.attempt):
        raise InvalidStatusError(
            f"That was attempt {attempt} at task {task.id}, and attempt {task.attempt} is the one in review.",
            f"Read its evidence with `show {task.id}`.",
        )
    return task


def approve_slice(tx: Transaction, actor: Actor, task: Task, note: str | None) -> Task:
    return _apply_approval(tx, actor, task, lifecycle.APPROVE, _get_verdict_basis(actor), note)


def approve_with_override(
    tx: Transaction, actor: Actor, task: Task, note: str | None, *, confirmed: bool
) -> Task:
    """Approve `task` even if `actor` worked on it. Otherwise this is an ordinary approval."""
    if not attempts.has_ever_held(tx, task, actor.name):
        return approve_slice(tx, actor, task, note)
    lifecycle.validate_transition(tx, actor, task, lifecycle.OVERRIDE)
    if not confirmed:
        raise ConfirmationRequiredError(
            f"Approve your own work on task {task.id}? It will show as self-approved.",
            "Confirm with the button in chat, or at a terminal.",
        )
    return _apply_approval(tx, actor, task, lifecycle.OVERRIDE, VerdictBasis.OVERRIDE, note)


def apply_held_approval(tx: Transaction, task: Task, approval: HeldApproval) -> bool:
    """Apply `approval` after the checks have passed. Return False if its author has since lost the permission."""
    update_proof(tx, AttemptRef.from_task(task), approval=None)
    member = members.find_member(tx, approval.by)
    transition = lifecycle.OVERRIDE if approval.basis is VerdictBasis.OVERRIDE else lifecycle.APPROVE
    with suppress(ForbiddenError):
        if member:
            _apply_approval(tx, members.to_actor(member), task, transition, approval.basis, approval.note)
            return True
    return False


def reject_slice(
    tx: Transaction,
    actor: Actor,
    task: Task,
    note: str,
    basis: VerdictBasis | None = None,
    block_reason: str | None = None,
) -> Task:
    basis = basis or _get_verdict_basis(actor)
    attempts.end_attempt(tx, actor, AttemptRef.from_task(task), AttemptOutcome.REJECTED, note, basis)
    counter_changes = {
        "attempts_used": task.attempts_used + 1,
        "stale_reviews": 0,
        "consecutive_error_count": 0,
    }
    may_continue = not (block_reason or attempts.is_last_attempt(tx, task))
    return _return_for_rework(
        tx, actor, task, lifecycle.REJECT, note, may_continue, counter_changes, block_reason
    )


def expire_review(tx: Transaction, task: Task) -> Task:
    """Return a slice that nobody verified in time. This uses no attempt, and a second expiry is escalated."""
    if task.stale_reviews:
        timeout_text = format_duration(tx.settings.stale.review)
        return blockers.block_slice(
            tx, task, EscalationCause.UNVERIFIED, f"The slice has twice waited {timeout_text} for a verdict."
        )
    attempts.end_attempt(tx, BOT_ACTOR, AttemptRef.from_task(task), AttemptOutcome.STALE, STALE_REVIEW_NOTE)
    return _return_for_rework(
        tx, BOT_ACTOR, task, lifecycle.SEND_BACK, STALE_REVIEW_NOTE, True, {"stale_reviews": 1}
    )


def _apply_approval(
    tx: Transaction,
    actor: Actor,
    task: Task,
    transition: lifecycle.Transition,
    basis: VerdictBasis,
    note: str | None,
) -> Task:
    if task.pending_action in PIPELINE_ACTIONS:
        lifecycle.validate_transition(tx, actor, task, transition)
        update_proof(
            tx, AttemptRef.from_task(task), approval=HeldApproval(by=actor.name, basis=basis, note=note)
        )
        events.record_event(tx, actor, "task:approval_held", task.id, text=note)
        return task
    # A command that changed nothing has nothing to land.
    commit = (
        None if task.run and task.commit == get_proof(tx, AttemptRef.from_task(task)).base else task.commit
    )
    target_status = Status.LANDING if commit else Status.COMPLETED
    task = lifecycle.transition_task(
        tx, actor, task, transition, to=target_status, note=note, basis=basis, stale_reviews=0, commit=commit
    )
    attempts.end_attempt(tx, actor, AttemptRef.from_task(task), AttemptOutcome.APPROVED, note, basis)
    return task


def _return_for_rework(
    tx: Transaction,
    actor: Actor,
    task: Task,
    transition: lifecycle.Transition,
    note: str,
    may_continue: bool,
    changes: dict[str, Any],
    block_reason: str | None = None,
) -> Task:
    """Start the holder's next attempt, or release the slice if no attempt remains or the holder has left."""
    holder = records.find_assignee(tx, task)
    # A member who submitted a commit for a `run` slice does not become its holder.
    if holder and may_continue and not task.run:
        changes |= {
            "attempt": task.attempt + 1,
            **deadlines.compute_lease_deadlines(tx, is_agent=holder.is_agent),
        }
        task = lifecycle.transition_task(
            tx, actor, task, transition, note=note, addressee=holder.name, **changes
        )
        attempts.start_attempt(tx, AttemptRef.from_task(task), holder.name)
    else:
        changes |= {"to": Status.PENDING, "assignee": None, "addressee": task.assignee}
        task = lifecycle.transition_task(tx, actor, task, transition, note=note, **changes)
        task = blockers.block_if_unable_to_proceed(tx, task, block_reason)
    if holder and holder.name != actor.name:
        template = "notices/rejected" if transition is lifecycle.REJECT else "notices/sent_back"
        data = {"task": TaskSummary.from_row(task), "actor": actor.name, "note": note}
        outbox.notify_member(tx, holder.name, template, data)
    return task


def _get_verdict_basis(actor: Actor) -> VerdictBasis:
    if actor is BOT_ACTOR:
        return VerdictBasis.CHECKS
    return VerdictBasis.AGENT if actor.is_agent else VerdictBasis.PERSON
