"""Reading and writing an attempt's proof, including the other slices that its commit is stacked on.

Landing a stacked commit would also land the other slice's work, whatever its verdict.
"""

from collections.abc import Iterable
from typing import Any

from sqlalchemy import select

from crewboard.models.core.enums import BOT_ACTOR, AttemptOutcome, Status, TaskAction, TaskKind
from crewboard.models.jobs.commands import stop_task_jobs
from crewboard.models.store import Statement, Transaction
from crewboard.models.tables.tasks import TASK, Attempt, Task
from crewboard.models.tasks import actions
from crewboard.models.tasks.attempts import (
    AttemptRef,
    find_attempt,
    list_current_set_attempts,
    update_attempt,
)
from crewboard.models.tasks.records import get_task, update_task
from crewboard.models.verification.schema import CheckResult, Proof

_COMMITTED_SLICES_IN_REVIEW = Statement[Task](
    select(TASK).where(
        TASK.c.kind == TaskKind.SLICE, TASK.c.status == Status.REVIEW, TASK.c.commit.is_not(None)
    )
)


def get_proof(tx: Transaction, attempt_ref: AttemptRef) -> Proof:
    attempt = find_attempt(tx, attempt_ref)
    return Proof.model_validate((attempt and attempt.proof) or {})


def update_proof(tx: Transaction, attempt_ref: AttemptRef, /, **changes: Any) -> Proof:
    proof = get_proof(tx, attempt_ref).model_copy(update=changes)
    update_attempt(tx, attempt_ref, proof=proof)
    return proof


def record_check(tx: Transaction, attempt_ref: AttemptRef, result: CheckResult) -> None:
    """Add a check when it starts, or replace it when it ends."""
    other_checks = [check for check in get_proof(tx, attempt_ref).checks if check.job != result.job]
    update_proof(tx, attempt_ref, checks=[*other_checks, result])


def list_failed_proofs(tx: Transaction, task: Task) -> list[Proof]:
    """Return the proofs of the failed attempts in the current attempt set. Earlier sets are ignored."""
    failed_attempts = [
        attempt
        for attempt in list_current_set_attempts(tx, task)
        if attempt.outcome in (AttemptOutcome.REJECTED, AttemptOutcome.FAILED)
    ]
    return [Proof.model_validate(attempt.proof or {}) for attempt in failed_attempts[: task.attempts_used]]


def find_included_slices(tx: Transaction, task: Task, commits: Iterable[str]) -> list[int]:
    """Return the ids of the project's other slices for which one of `commits` was submitted."""
    task_ids = {attempt.task_id for commit in commits for attempt in tx.find_rows(Attempt, commit=commit)}
    other_ids = task_ids - {task.id}
    return [other_id for other_id in sorted(other_ids) if get_task(tx, other_id).project == task.project]


def describe_included_slices(included_task_ids: Iterable[int]) -> list[str]:
    return [
        f"It includes work on #{other_id} that has not landed, and would land that too."
        for other_id in included_task_ids
    ]


def reverify_stacked_slices(tx: Transaction, landed_task: Task) -> None:
    """Verify again the slices built on `landed_task`, which can now be judged by their own changes alone."""
    for task in tx.fetch_rows(_COMMITTED_SLICES_IN_REVIEW):
        if task.commit == landed_task.commit:
            continue
        if landed_task.id in get_proof(tx, AttemptRef.from_task(task)).included_task_ids:
            stop_task_jobs(tx, BOT_ACTOR, task.id)
            update_task(tx, task, **actions.prepare_action_changes(tx, task, TaskAction.PROVE))
