"""The state changes that the verification pipeline makes: claiming `run` slices, and recording results."""

from collections.abc import Iterable
from typing import NamedTuple

from sqlalchemy import bindparam, func, select

from crewboard.models.core.enums import (
    BOT_ACTOR,
    PIPELINE_ACTIONS,
    RUNNER_ACTOR,
    Actor,
    AttemptOutcome,
    Status,
    TaskAction,
    TaskKind,
    VerdictBasis,
)
from crewboard.models.core.errors import InvalidInputError
from crewboard.models.settings.schema import AgentRole
from crewboard.models.store import Statement, Transaction
from crewboard.models.system import events
from crewboard.models.system.state import is_paused
from crewboard.models.tables.members import Member
from crewboard.models.tables.messages import EscalationCause
from crewboard.models.tables.plans import Plan
from crewboard.models.tables.tasks import TASK, Task
from crewboard.models.tasks import (
    actions,
    blockers,
    claims,
    leases,
    lifecycle,
    review_requests,
    submissions,
    verdicts,
)
from crewboard.models.tasks.attempts import (
    AttemptRef,
    end_attempt_if_open,
    grant_attempt_set,
    grant_error_retries,
    start_attempt,
    update_attempt,
)
from crewboard.models.tasks.deadlines import compute_review_deadlines
from crewboard.models.tasks.records import get_task, update_task
from crewboard.models.verification import checks, records
from crewboard.models.verification.diffs import DiffSummary
from crewboard.models.verification.schema import CheckKind, LandingError, VerificationError

_STARTABLE_COMMAND_SLICES = Statement[Task](
    select(TASK)
    .where(*claims.STARTABLE, TASK.c.run.is_not(None))
    .order_by(TASK.c.priority, TASK.c.id)
    .limit(bindparam("limit"))
)
# If only the id were selected, SQLite would scan the index of all slices, which covers every required column.
_ANY_PENDING_COMMAND_SLICE = Statement[Task](
    select(TASK)
    .where(TASK.c.kind == TaskKind.SLICE, TASK.c.status == Status.PENDING, TASK.c.run.is_not(None))
    .limit(1)
)
_ACTIVE_COMMAND_COUNT = Statement[tuple[int]](
    select(func.count()).where(TASK.c.pending_action == TaskAction.RUN)
)

_IDS_IN_REVIEW = Statement[tuple[int]](
    select(TASK.c.id)
    .where(TASK.c.kind == TaskKind.SLICE, TASK.c.status == Status.REVIEW, TASK.c.generation > 0)
    .order_by(TASK.c.id)
)


class VerificationFindings(NamedTuple):
    proven: bool
    concerns: list[str]
    worker_wrote_test: bool


def reset_proof(tx: Transaction, task: Task, attempt_ref: AttemptRef) -> None:
    """Clear an earlier generation's results, because the checks or the branch may have changed."""
    previous_checks = records.get_proof(tx, attempt_ref).checks
    run_checks = [check for check in previous_checks if task.run and check.kind is CheckKind.RUN]
    records.update_proof(
        tx, attempt_ref, checks=run_checks, passed=None, proven=False, concerns=[], review=None
    )


def record_diff(
    tx: Transaction,
    task: Task,
    attempt_ref: AttemptRef,
    base: str,
    commits: Iterable[str],
    diff: DiffSummary,
    digest: str,
) -> tuple[list[int], bool]:
    """Store the diff. Return the ids of other slices included in `commits`, and whether this diff has failed before."""
    included_task_ids = records.find_included_slices(tx, task, commits)
    records.update_proof(
        tx, attempt_ref, base=base, diff=diff, diff_digest=digest, included_task_ids=included_task_ids
    )
    has_failed_before = any(proof.diff_digest == digest for proof in records.list_failed_proofs(tx, task))
    return included_task_ids, has_failed_before


def record_checks_passed(tx: Transaction, task: Task, findings: VerificationFindings) -> None:
    proof = records.update_proof(tx, AttemptRef.from_task(task), passed=True, **findings._asdict())
    task = actions.finish_action(tx, task, consecutive_error_count=0)
    events.record_event(
        tx, BOT_ACTOR, "task:checked", task.id, text=" ".join(proof.concerns) or None, proven=proof.proven
    )
    if proof.approval and verdicts.apply_held_approval(tx, task, proof.approval):
        return
    if not (tx.settings.schedule.judge_at_once and try_automatic_review(tx, task.id)):
        review_requests.request_review(tx, task)


def list_ids_in_review(tx: Transaction) -> list[int]:
    return tx.fetch_column(_IDS_IN_REVIEW)


def try_automatic_review(tx: Transaction, task_id: int) -> bool:
    """Request a reviewer agent or, without one, approve the slice if allowed. Return False if a person must decide."""
    task = get_task(tx, task_id)
    is_awaiting_verdict = task.status is Status.REVIEW and task.pending_action not in PIPELINE_ACTIONS
    if not (is_awaiting_verdict and checks.needs_verification(task)):
        return False
    proof = records.get_proof(tx, AttemptRef.from_task(task))
    if proof.review or (proof.concerns and _is_agent_correction(tx, task)):
        return False
    if actions.request_agent(tx, task, AgentRole.REVIEW):
        return True
    if not proof.proven or proof.concerns:
        return False
    note = "The command exited 0." if task.run else "Its proof fails without the work and passes with it."
    verdicts.approve_slice(tx, BOT_ACTOR, task, note)
    return True


def record_landed(tx: Transaction, task: Task, branch: str, landed_as: str) -> None:
    records.update_proof(tx, AttemptRef.from_task(task), landed_as=landed_as, not_landed=None)
    lifecycle.transition_task(
        tx,
        BOT_ACTOR,
        task,
        lifecycle.LAND,
        note=f"{branch} is at {landed_as[:10]}",
        consecutive_error_count=0,
    )
    records.reverify_stacked_slices(tx, task)


def record_landing_failure(tx: Transaction, task: Task, error: LandingError) -> None:
    records.update_proof(tx, AttemptRef.from_task(task), not_landed=error.reason)
    assert task.commit, f"task {task.id} is landing, so it must have a commit"
    reason = f"{error.reason}\nIts commit {task.commit[:10]} is approved, and is kept."
    options: tuple[str, ...] = blockers.DEFAULT_OPTIONS
    if error.needs_work:
        reason += f" If you merge it yourself, choose “{blockers.LAND_AGAIN_OPTION}” afterwards."
        options = blockers.CONFLICT_OPTIONS
    stage = Status.PENDING if error.needs_work else Status.LANDING
    # Use an attempt, or an agent could have a conflict redone indefinitely.
    task = update_task(tx, task, attempts_used=task.attempts_used + 1)
    blockers.stop_slice(
        tx,
        BOT_ACTOR,
        task,
        lifecycle.FAIL_LANDING,
        EscalationCause.UNMERGED,
        reason,
        options,
        resumes_at=stage,
    )


def submit_resolution(tx: Transaction, actor: Actor, task: Task, commit: str) -> Task:
    """Start a new attempt directly in review. `actor` has then held the slice, and cannot approve it.

    If `commit` is the one that was already approved, it needs no review and returns to landing.
    """
    lifecycle.validate_transition(tx, actor, task, lifecycle.RETRY)
    if task.status is Status.UNMERGED and commit == task.commit:
        return blockers.resume_slice(tx, actor, update_task(tx, task, resumes_at=Status.LANDING), None)
    if task.waiting_on:
        raise InvalidInputError(
            f"Task {task.id} comes after work that has not completed.",
            f"First `retry {task.id}` with no commit.",
        )
    note = f"{actor.name} submitted a commit instead."
    end_attempt_if_open(tx, actor, AttemptRef.from_task(task), AttemptOutcome.UNCLAIMED, note)
    changes = (
        grant_attempt_set(tx, actor, task) | grant_error_retries(actor, task) | compute_review_deadlines(tx)
    )
    changes |= {"assignee": actor.name, "attempt": task.attempt + 1, "commit": commit}
    task = lifecycle.transition_task(tx, actor, task, lifecycle.RETRY, to=Status.REVIEW, **changes)
    attempt_ref = AttemptRef.from_task(task)
    start_attempt(tx, attempt_ref, actor.name)
    evidence = "A resolution, submitted with retry."
    update_attempt(tx, attempt_ref, reported_at=tx.now, evidence=evidence, commit=commit)
    return task


def record_verification_failure(tx: Transaction, task: Task, failure: VerificationError) -> Task:
    """Use up the attempt. A repeated diff or failure blocks the slice, whoever works on it."""
    proof = records.update_proof(
        tx,
        AttemptRef.from_task(task),
        passed=False,
        proven=False,
        approval=None,
        failure_digest=failure.digest,
    )
    failed_proofs = records.list_failed_proofs(tx, task)
    block_reason = None
    if proof.diff_digest and proof.diff_digest in (other.diff_digest for other in failed_proofs):
        block_reason = "The slice is making no progress: the same change was submitted twice."
    elif failure.digest in (other.failure_digest for other in failed_proofs):
        block_reason = "The slice is making no progress: it has failed in the same way twice."
    if task.status is Status.REVIEW:
        return verdicts.reject_slice(tx, BOT_ACTOR, task, failure.note, VerdictBasis.CHECKS, block_reason)
    return leases.release_lease(
        tx, BOT_ACTOR, task, AttemptOutcome.FAILED, failure.note, uses_attempt=True, block_reason=block_reason
    )


def list_startable_command_slices(tx: Transaction) -> list[Task]:
    free_slot_count = tx.settings.budget.commands_at_once - tx.fetch_scalar(_ACTIVE_COMMAND_COUNT)
    tasks = tx.fetch_rows(_STARTABLE_COMMAND_SLICES, limit=max(free_slot_count, 0))
    return [] if tasks and is_paused(tx) else tasks


def list_startable_if_any_pending(tx: Transaction) -> list[Task] | None:
    """Return the startable command slices, or None if no command slice is pending, startable or not."""
    return list_startable_command_slices(tx) if tx.fetch_first(_ANY_PENDING_COMMAND_SLICE) else None


def claim_command_slices(tx: Transaction) -> None:
    """Claim the startable command slices. They have no lease, because the bot monitors their jobs across restarts."""
    for task in list_startable_command_slices(tx):
        task = lifecycle.transition_task(
            tx, RUNNER_ACTOR, task, lifecycle.CLAIM, assignee=RUNNER_ACTOR.name, attempt=task.attempt + 1
        )
        start_attempt(tx, AttemptRef.from_task(task), RUNNER_ACTOR.name)
        submissions.resubmit_if_review_expired(tx, RUNNER_ACTOR, task)


def _is_agent_correction(tx: Transaction, task: Task) -> bool:
    """Return whether `task` belongs to a correction written by an agent.

    A correction must not weaken a check, so no agent may approve one that has concerns.
    """
    plan = tx.get_row(Plan, id=task.story_id)
    author = tx.get_row(Member, name=task.created_by)
    return bool(plan and plan.fixes and (author is None or author.is_agent))
