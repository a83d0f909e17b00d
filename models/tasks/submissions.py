"""Submission of work for review."""

from crewboard.models.core.enums import Actor, AttemptOutcome
from crewboard.models.core.errors import (
    InvalidInputError,
    InvalidStatusError,
    LimitReachedError,
    MissingInputError,
)
from crewboard.models.store import Transaction
from crewboard.models.tables.tasks import Task
from crewboard.models.tasks import attempts, deadlines, edits, leases, lifecycle, records, review_requests
from crewboard.models.tasks.attempts import AttemptRef


def submit_report(
    tx: Transaction,
    actor: Actor,
    task_id: int,
    evidence: str,
    attempt: int | None = None,
    commit: str | None = None,
) -> Task:
    task = records.get_slice(tx, task_id)
    is_current = leases.is_lease_holder(actor, task) and attempt in (None, task.attempt)
    if not is_current and attempts.has_ever_held(tx, task, actor.name):
        raise _handle_late_report(tx, actor, task, f"{evidence}\nCommit: {commit}" if commit else evidence)
    if is_current:
        validate_report_commit(task, commit)
    attempts.update_attempt(
        tx, AttemptRef.from_task(task), reported_at=tx.now, evidence=evidence, commit=commit
    )
    task = lifecycle.transition_task(
        tx, actor, task, lifecycle.REPORT, commit=commit, **deadlines.compute_review_deadlines(tx)
    )
    review_requests.request_review(tx, task)
    return task


def validate_report_commit(task: Task, commit: str | None) -> None:
    if task.project and not commit:
        raise MissingInputError(
            f"Task {task.id} belongs to the project {task.project}, so its report must name a commit.",
            f"Commit your work, then `report {task.id} --evidence TEXT --commit REF`.",
            question=f"Which commit has your work on #{task.id}? Give its hash, or its branch.",
            field="commit",
        )
    if commit and not task.project:
        raise InvalidInputError(
            f"Task {task.id} has no project, so it takes no commit.", "Put it in the evidence instead."
        )


def resubmit_if_review_expired(tx: Transaction, holder: Actor, task: Task) -> bool:
    """Resubmit work that was returned only because its review expired, so that no agent or command runs again."""
    previous_attempt = attempts.find_attempt(tx, AttemptRef(task.id, task.attempt - 1))
    if previous_attempt is None or previous_attempt.worker != holder.name:
        return False
    if previous_attempt.outcome is not AttemptOutcome.STALE:
        return False
    assert previous_attempt.evidence is not None, f"task {task.id} was in review, so it must have evidence"
    submit_report(tx, holder, task.id, previous_attempt.evidence, commit=previous_attempt.commit)
    return True


def _handle_late_report(tx: Transaction, actor: Actor, task: Task, evidence: str) -> InvalidStatusError:
    evidence_note = "Your evidence was kept as a comment."
    try:
        edits.save_late_submission(tx, actor, task, evidence)
    except LimitReachedError:
        evidence_note = "The comment limit is reached, so keep your evidence yourself."
    message, hint = lifecycle.describe_invalid_status(task, "this report does not count")
    if leases.is_lease_holder(actor, task):
        message = f"That is not the current attempt at task {task.id}: you are on attempt {task.attempt}."
        hint = f"`show {task.id}` says how any earlier one ended. Then report on this one."
    return InvalidStatusError(f"{message} {evidence_note}", hint, keep_changes=True)
