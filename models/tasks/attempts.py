"""A slice's attempts, and the cap on their number.

Attempts are granted in sets of `budget.attempts_per_slice`. Only those in the current set count towards the cap.
"""

from typing import Any, NamedTuple, Self

from sqlalchemy import bindparam, select

from crewboard.models.core.enums import Actor, AttemptOutcome, Status, VerdictBasis
from crewboard.models.core.errors import MaxRetriesExceededError
from crewboard.models.store import Statement, Transaction
from crewboard.models.tables.agents import AgentRun
from crewboard.models.tables.tasks import ATTEMPT, TASK, Attempt, Task
from crewboard.models.tasks.views import AttemptView

# Conditions on an attempt row that is joined to its task's row.
_IN_CURRENT_SET = ATTEMPT.c.number > TASK.c.attempts_reset_after
IS_USED_IN_CURRENT_SET = _IN_CURRENT_SET & (ATTEMPT.c.number > TASK.c.attempt - TASK.c.attempts_used)

_task_attempts_query = (
    select(ATTEMPT).join(TASK).where(TASK.c.id == bindparam("task")).order_by(ATTEMPT.c.number.desc())
)
_CURRENT_SET_ATTEMPTS = Statement[Attempt](_task_attempts_query.where(_IN_CURRENT_SET))
_USED_ATTEMPTS = Statement[Attempt](_task_attempts_query.where(IS_USED_IN_CURRENT_SET))


class AttemptRef(NamedTuple):
    """The key of one attempt. In a competition several are open at once, and `Task.attempt` is only the latest."""

    task_id: int
    number: int

    @classmethod
    def from_task(cls, task: Task) -> Self:
        """Return the latest attempt of `task`. Code that may handle a competition's candidate must not use this."""
        return cls(task.id, task.attempt)

    @classmethod
    def from_run(cls, run: AgentRun) -> Self:
        return cls(run.task_id, run.attempt)

    @classmethod
    def from_row(cls, attempt: Attempt) -> Self:
        return cls(attempt.task_id, attempt.number)


def start_attempt(tx: Transaction, attempt_ref: AttemptRef, worker: str, approach: str | None = None) -> None:
    tx.insert_row(Attempt, **attempt_ref._asdict(), worker=worker, started_at=tx.now, approach=approach)


def find_attempt(tx: Transaction, attempt_ref: AttemptRef) -> Attempt | None:
    return tx.get_row(Attempt, **attempt_ref._asdict())


def update_attempt(tx: Transaction, attempt_ref: AttemptRef, **changes: object) -> None:
    tx.update_rows(Attempt, attempt_ref._asdict(), **changes)


def end_attempt(
    tx: Transaction,
    actor: Actor,
    attempt_ref: AttemptRef,
    outcome: AttemptOutcome,
    note: str | None,
    basis: VerdictBasis | None = None,
) -> None:
    update_attempt(
        tx, attempt_ref, ended_at=tx.now, outcome=outcome, ended_by=actor.name, note=note, basis=basis
    )


def end_attempt_if_open(
    tx: Transaction, actor: Actor, attempt_ref: AttemptRef, outcome: AttemptOutcome, note: str | None
) -> None:
    if (attempt := find_attempt(tx, attempt_ref)) and not attempt.ended_at:
        end_attempt(tx, actor, attempt_ref, outcome, note)


def end_open_attempts(tx: Transaction, actor: Actor, task: Task, outcome: AttemptOutcome) -> None:
    for attempt in tx.find_rows(Attempt, task_id=task.id):
        if not attempt.ended_at:
            end_attempt(tx, actor, AttemptRef.from_row(attempt), outcome, None)


def list_attempt_views(tx: Transaction, task_id: int) -> list[AttemptView]:
    return [AttemptView.from_row(attempt) for attempt in tx.find_rows(Attempt, task_id=task_id)]


def has_ever_held(tx: Transaction, task: Task, name: str) -> bool:
    return tx.get_row(Attempt, task_id=task.id, worker=name) is not None


def list_current_set_attempts(tx: Transaction, task: Task) -> list[Attempt]:
    """Return the attempts in the current attempt set, latest first."""
    return tx.fetch_rows(_CURRENT_SET_ATTEMPTS, task=task.id)


def list_used_attempts(tx: Transaction, task: Task) -> list[Attempt]:
    """Return the latest `task.attempts_used` attempts in the current attempt set, latest first."""
    return tx.fetch_rows(_USED_ATTEMPTS, task=task.id)


def is_last_attempt(tx: Transaction, task: Task) -> bool:
    """Return whether using the current attempt exhausts the attempt set."""
    return task.attempts_used + 1 >= tx.settings.budget.attempts_per_slice


def grant_attempt_set(tx: Transaction, actor: Actor, task: Task) -> dict[str, Any]:
    """Return the changes that grant a new attempt set.

    An agent may grant only one, so that no loop runs without a person.
    """
    if not actor.is_agent:
        return _build_attempt_reset(tx, task) | {"agent_granted_attempts": False}
    if task.attempts_used and not task.agent_granted_attempts:
        return _build_attempt_reset(tx, task) | {"agent_granted_attempts": True}
    if task.attempts_used >= tx.settings.budget.attempts_per_slice:
        raise MaxRetriesExceededError(
            f"Task {task.id} has used up its attempts, and an agent has already granted it a new set.",
            f"Only a person can `retry {task.id}` now.",
        )
    return {}


def grant_error_retries(actor: Actor, task: Task) -> dict[str, Any]:
    """Return the changes that reset the error count.

    Errors use no attempt, so an agent's single grant applies here too.
    """
    if not (actor.is_agent and task.status is Status.ERRORED):
        return {"consecutive_error_count": 0}
    if task.agent_granted_attempts:
        raise MaxRetriesExceededError(
            f"Task {task.id} has errored, and an agent has already retried it.",
            f"Only a person can `retry {task.id}` now.",
        )
    return {"consecutive_error_count": 0, "agent_granted_attempts": True}


def _build_attempt_reset(tx: Transaction, task: Task) -> dict[str, Any]:
    latest_attempt = find_attempt(tx, AttemptRef.from_task(task)) if task.attempt else None
    # An open attempt belongs to the new set.
    is_open = latest_attempt is not None and not latest_attempt.ended_at
    return {"attempts_used": 0, "attempts_reset_after": task.attempt - 1 if is_open else task.attempt}
