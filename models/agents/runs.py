"""The lifecycle of a local or remote agent run, from budget reservation to finalization and usage accounting."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import AwareDatetime, Field
from sqlalchemy import bindparam, select

from crewboard.models.agents import (
    availability,
    budget,
    competitions,
    plan_results,
    registry,
    review_results,
    work_results,
)
from crewboard.models.agents.work_results import WorkResult
from crewboard.models.core.enums import BOT_ACTOR, TaskAction
from crewboard.models.core.field_types import Text, View
from crewboard.models.jobs.commands import enqueue_job
from crewboard.models.members import auth
from crewboard.models.settings.schema import AgentRole
from crewboard.models.store import Statement, Transaction
from crewboard.models.tables.agents import AGENT_RUN, AgentRun, AgentState, RunOutcome
from crewboard.models.tables.jobs import Job, Lane
from crewboard.models.tables.tasks import Attempt, Task
from crewboard.models.tasks import actions, blockers
from crewboard.models.tasks.attempts import AttemptRef, find_attempt, update_attempt
from crewboard.models.tasks.records import get_task, update_task
from crewboard.models.verification.schema import InfrastructureError

type TaskCallback = Callable[[Transaction, Task], object]

_active_runs_query = select(AGENT_RUN).where(AGENT_RUN.c.ended_at.is_(None)).order_by(AGENT_RUN.c.id)
_ACTIVE_RUNS = Statement[AgentRun](_active_runs_query)
_ACTIVE_RUNS_ON_WORKER = Statement[AgentRun](
    _active_runs_query.where(AGENT_RUN.c.worker == bindparam("worker"))
)

_NonNegativeFloat = Annotated[float, Field(ge=0, allow_inf_nan=False)]


@dataclass(frozen=True)
class RunUsage:
    cost_usd: _NonNegativeFloat | None = None
    seconds: _NonNegativeFloat | None = None
    # The agent was stopped before it could report its cost.
    was_stopped: bool = False


class AgentUnavailable(View):
    """A quota or authentication error, which concerns the agent and not the task."""

    detail: Text
    # True if it clears by itself, at `until` when that is known. Otherwise a person must act.
    is_transient: bool = False
    until: AwareDatetime | None = None


def list_active_runs(tx: Transaction) -> list[AgentRun]:
    return tx.fetch_rows(_ACTIVE_RUNS)


def list_active_remote_runs(tx: Transaction) -> list[AgentRun]:
    return [run for run in list_active_runs(tx) if run.worker]


def list_active_worker_runs(tx: Transaction, worker: str) -> list[AgentRun]:
    return tx.fetch_rows(_ACTIVE_RUNS_ON_WORKER, worker=worker)


def get_run_job_id(run: AgentRun) -> int:
    """Return the id of the job of `run`, which must have one. An active remote run always does."""
    if run.job_id is None:
        raise ValueError(f"run {run.id} has no job")
    return run.job_id


def format_run_label(run: AgentRun) -> str:
    return f"{run.agent}: {run.role} #{run.task_id}"


def build_run_environment(role: AgentRole, task_id: int, token: str) -> dict[str, str]:
    return {"CREWBOARD_ROLE": role, "CREWBOARD_TASK": str(task_id), "CREWBOARD_TOKEN": token}


def create_run(tx: Transaction, agent: str, role: AgentRole, task: Task, attempt_ref: AttemptRef) -> AgentRun:
    budget.withdraw_budget_escalation(tx)
    return tx.insert_row_returning(
        AgentRun,
        agent=agent,
        role=role,
        task_id=task.id,
        attempt=attempt_ref.number,
        generation=task.generation,
        started_at=tx.now,
        charged_usd=budget.get_run_reservation(tx),
    )


def find_run_task(tx: Transaction, run: AgentRun) -> Task | None:
    """Return the run's task, or None if its generation has changed and the result is stale."""
    task = get_task(tx, run.task_id)
    return task if task.generation == run.generation else None


def start_run_job(
    tx: Transaction,
    run: AgentRun,
    command: str,
    working_directory: Path,
    env: Mapping[str, str],
    stdin: str,
    prompt_json_digests: Sequence[str],
    wrapper: Sequence[str],
) -> AgentRun:
    """Enqueue the run's job. Both rows commit together, so a restart adopts the job and never starts a second."""
    if find_run_task(tx, run) is None:
        raise actions.StaleGenerationError
    agent = tx.settings.agents[run.agent]
    token, digest = auth.generate_run_token(run.id)
    job = enqueue_job(
        tx,
        BOT_ACTOR,
        command,
        cwd=working_directory,
        lane=Lane.AGENT,
        label=format_run_label(run),
        timeout=agent.timeout,
        silence_timeout=agent.silence,
        task_id=run.task_id,
        attempt=run.attempt,
        env={**env, **build_run_environment(run.role, run.task_id, token)},
        stdin=stdin,
        wrapper=wrapper,
    )
    return tx.update_rows_returning(
        AgentRun,
        {"id": run.id},
        job_id=job.id,
        token_digest=digest,
        prompt_json_digests=list(prompt_json_digests),
    )[0]


def end_run(
    tx: Transaction, run: AgentRun, usage: RunUsage, outcome: RunOutcome, note: str | None = None
) -> None:
    tx.update_rows_returning(
        AgentRun, {"id": run.id}, ended_at=tx.now, outcome=outcome, note=note, token_digest=None
    )
    _charge_run(tx, run, usage, run.charged_usd)
    if run.job_id:
        _add_to_totals(tx, run, usage.cost_usd, unpriced_delta=int(usage.cost_usd is None))
    tx.notify_topics(registry.AGENTS_TOPIC, actions.ACTIONS_TOPIC)


def record_late_usage(tx: Transaction, run: AgentRun, usage: RunUsage) -> None:
    """Record `usage` for a run that has already ended with an unknown cost."""
    _charge_run(tx, run, usage, budget.get_run_reservation(tx))
    if usage.cost_usd is not None:
        _add_to_totals(tx, run, usage.cost_usd, unpriced_delta=-1)


def record_run_error(tx: Transaction, run: AgentRun, task: Task, error: InfrastructureError) -> None:
    """Record `error`. Every branch ends the request or counts towards a cap, so no error repeats indefinitely."""
    if run.role is AgentRole.WORK and task.pending_action is not TaskAction.COMPETE:
        blockers.record_infrastructure_error(tx, task, error.reason, is_retryable=error.is_retryable)
    elif error.is_retryable and _count_aborted_runs(tx, run) <= blockers.MAX_ERROR_RETRIES:
        return  # The request stays pending, so it is retried.
    elif run.role is AgentRole.PLAN:
        plan_results.abandon_planning(tx, task, error.reason)
    elif run.role is AgentRole.REVIEW:
        review_results.apply_review_result(tx, run, task, [], error.reason, saw_full_diff=False)
    else:
        competitions.eliminate_candidate(tx, AttemptRef.from_run(run), error.reason)


def finalize_run(
    tx: Transaction,
    run: AgentRun,
    usage: RunUsage,
    outcome: RunOutcome,
    callback: TaskCallback | None = None,
    note: str | None = None,
) -> None:
    """Record the run's usage, and call `callback` if the task still awaits the run's result."""
    task = find_run_task(tx, run)
    end_run(tx, run, usage, outcome if task else RunOutcome.ABORTED, note)
    if task and callback:
        callback(tx, task)


def defer_run(
    tx: Transaction,
    run: AgentRun,
    usage: RunUsage,
    unavailability: AgentUnavailable,
    callback: TaskCallback | None = None,
) -> None:
    if unavailability.is_transient:
        availability.start_cooldown(tx, run.agent, unavailability.detail, unavailability.until)
    else:
        availability.stop_agent(tx, run.agent, unavailability.detail)
    finalize_run(tx, run, usage, RunOutcome.DEFERRED, callback, unavailability.detail)


def fail_run(tx: Transaction, run: AgentRun, usage: RunUsage, error: InfrastructureError) -> None:
    finalize_run(
        tx,
        run,
        usage,
        RunOutcome.ABORTED,
        lambda tx, task: record_run_error(tx, run, task, error),
        error.reason,
    )


def submit_work_result(
    tx: Transaction,
    run: AgentRun,
    usage: RunUsage,
    work_result: WorkResult | None,
    unavailability: AgentUnavailable | None,
) -> None:
    """Finalize a run in the work role."""
    if work_result:
        work_results.save_attempt_commit(tx, run, work_result)
    if unavailability:
        defer_run(
            tx,
            run,
            usage,
            unavailability,
            lambda tx, task: work_results.defer_slice(tx, task, unavailability.detail),
        )
    elif work_result:
        outcome = RunOutcome.FAILED if work_result.failure else RunOutcome.ANSWERED
        finalize_run(
            tx,
            run,
            usage,
            outcome,
            lambda tx, task: work_results.apply_work_result(tx, run, task, work_result),
            work_result.failure,
        )


def build_cancellation_error(job: Job) -> InfrastructureError:
    return InfrastructureError(
        f"{job.stop_requested_by} cancelled the agent's job j{job.id}.", is_retryable=False
    )


def _charge_run(tx: Transaction, run: AgentRun, usage: RunUsage, reserved_usd: float) -> None:
    state = tx.get_row(AgentState, name=run.agent)
    # An agent that usually reports a cost, but was stopped first, has probably spent its whole reservation.
    estimated_usd = reserved_usd if usage.was_stopped and state and state.reports_cost else 0
    charged_usd = estimated_usd if usage.cost_usd is None else usage.cost_usd
    tx.update_rows_returning(
        AgentRun, {"id": run.id}, seconds=usage.seconds, cost_usd=usage.cost_usd, charged_usd=charged_usd
    )
    if usage.cost_usd:
        tx.update_rows_returning(AgentState, {"name": run.agent}, reports_cost=True)
    if run.role is AgentRole.WORK:
        update_attempt(tx, AttemptRef.from_run(run), seconds=usage.seconds)


def _add_to_totals(tx: Transaction, run: AgentRun, cost: float | None, *, unpriced_delta: int) -> None:
    def compute_totals(row: Task | Attempt) -> dict[str, float | None]:
        known_cost = row.cost_usd if cost is None else round((row.cost_usd or 0) + cost, 6)
        return {"cost_usd": known_cost, "unpriced_runs": row.unpriced_runs + unpriced_delta}

    task = get_task(tx, run.task_id)
    for charged_task in filter(None, (task, tx.get_row(Task, id=task.story_id))):
        update_task(tx, charged_task, **compute_totals(charged_task))
    attempt_ref = AttemptRef.from_run(run)
    if run.role is not AgentRole.PLAN and (attempt := find_attempt(tx, attempt_ref)):
        update_attempt(tx, attempt_ref, **compute_totals(attempt))


def _count_aborted_runs(tx: Transaction, run: AgentRun) -> int:
    """Count the aborted runs for the same request as `run`, including `run`."""
    request_key = {
        "task_id": run.task_id,
        "attempt": run.attempt,
        "generation": run.generation,
        "role": run.role,
    }
    return len(tx.find_rows(AgentRun, **request_key, outcome=RunOutcome.ABORTED))
