"""The bot's side of the remote worker protocol: registration, polling, and reports on runs.

Each report on a run's start, output or result is idempotent.
"""

import re
from collections.abc import Collection, Sequence
from datetime import datetime, timedelta

from crewboard.models.agents import availability, dispatch, registry, runs, work_results
from crewboard.models.agents.runs import RunUsage
from crewboard.models.agents.worker_protocol import ExitStatus, RegisterRequest, RegisterResponse, RunResult
from crewboard.models.core.datetimes import format_duration
from crewboard.models.core.enums import BOT_ACTOR, Actor, AttemptOutcome, Role, Status
from crewboard.models.core.errors import ConflictError, ForbiddenError, InvalidInputError, NotFoundError
from crewboard.models.jobs import execution
from crewboard.models.jobs.logs import MAX_LINE_LENGTH, append_line
from crewboard.models.jobs.records import get_job
from crewboard.models.members.auth import TOKEN_PREFIX
from crewboard.models.store import Transaction
from crewboard.models.system import events
from crewboard.models.tables.agents import AgentRun, AgentState, RunOutcome, Worker, WorkerPresence
from crewboard.models.tables.jobs import JobOutcome
from crewboard.models.tables.tasks import Task
from crewboard.models.tasks import leases
from crewboard.models.verification.schema import InfrastructureError

INFRASTRUCTURE_ERROR_COOLDOWN = timedelta(minutes=5)
_TOKEN_PATTERN = re.compile(rf"{TOKEN_PREFIX}[\w-]{{43,}}")

TOKEN_PER_WORKER_HINT = "Give each worker a token of its own, from `member add NAME --role worker --agent`."


def get_worker_run(tx: Transaction, actor: Actor, run_id: int) -> AgentRun:
    if run := tx.get_row(AgentRun, id=run_id, worker=actor.name):
        return run
    raise NotFoundError(f"The worker {actor.name} has no run {run_id}.", "`status` shows what it is running.")


def authorize_run_start(tx: Transaction, run: AgentRun, token_digest: str) -> bool:
    """Record `token_digest` and return whether the run may start.

    The worker generates the run's token and sends only its digest, so no response contains a secret.
    """
    if dispatch.must_stop_run(tx, run) or runs.find_run_task(tx, run) is None:
        return False
    tx.update_rows_returning(AgentRun, {"id": run.id}, token_digest=token_digest)
    return True


def append_run_log(
    tx: Transaction, run: AgentRun, start_position: int, end_position: int, lines: Sequence[str]
) -> int:
    """Append `lines` only if `start_position` matches the stored log position. Return the position to continue from."""
    if run.ended_at or start_position != run.log_position:
        return end_position if run.ended_at else run.log_position
    if lines:
        append_line(tx, runs.get_run_job_id(run), "".join(map(_sanitize_log_line, lines)))
    tx.update_rows_returning(AgentRun, {"id": run.id}, log_position=end_position)
    return end_position


def finish_remote_run(tx: Transaction, run: AgentRun, result: RunResult) -> None:
    if run.ended_at:
        if run.awaits_late_result:
            _record_late_result(tx, run, result)
        return
    job = get_job(tx, runs.get_run_job_id(run))
    run = _end_run_job(tx, run, result.exit, result.error_message)
    if result.work:
        work_results.save_attempt_commit(tx, run, result.work)
    if result.infrastructure_error:
        # Without a cooldown, one broken machine would claim every slice in turn, faster than the healthy ones.
        availability.start_cooldown(
            tx, run.agent, result.infrastructure_error, tx.now + INFRASTRUCTURE_ERROR_COOLDOWN
        )
        error = InfrastructureError(f"On the worker {run.worker}: {result.infrastructure_error}")
        runs.fail_run(tx, run, result.usage, error)
    elif result.unavailability or (result.work and not result.interruption):
        runs.submit_work_result(tx, run, result.usage, result.work, result.unavailability)
    elif job.stop_requested_by:
        runs.fail_run(tx, run, result.usage, runs.build_cancellation_error(job))
    else:
        reason = f"On the worker {run.worker}: {result.interruption or 'the run returned no result.'}"
        runs.finalize_run(
            tx,
            run,
            result.usage,
            RunOutcome.ABORTED,
            lambda tx, task: work_results.defer_slice(tx, task, reason),
            reason,
        )


def abandon_remote_run(tx: Transaction, run: AgentRun, reason: str) -> None:
    """Release the slice and the budget reservation of a run that its worker no longer reports."""
    has_started = run.token_digest is not None

    def release_slice(tx: Transaction, task: Task) -> None:
        # A started run uses an attempt, so a slice that crashes every machine that runs it is eventually escalated.
        outcome = AttemptOutcome.EXPIRED if has_started else AttemptOutcome.DEFERRED
        leases.release_lease(tx, BOT_ACTOR, task, outcome, reason, uses_attempt=has_started)

    run = _end_run_job(tx, run, ExitStatus(outcome=JobOutcome.INTERRUPTED), reason)
    runs.finalize_run(tx, run, RunUsage(), RunOutcome.ABORTED, release_slice, reason)
    tx.update_rows_returning(AgentRun, {"id": run.id}, awaits_late_result=has_started)


def register_worker(
    tx: Transaction, actor: Actor, registration: RegisterRequest, running: Collection[int]
) -> RegisterResponse:
    """Register a worker process.

    `running` lists the runs that a previous process left in its home directory and that it is about to report.
    """
    if actor.role is Role.OWNER:
        raise ForbiddenError("A worker cannot use an owner's token.", TOKEN_PER_WORKER_HINT)
    shared_projects = [project for project in registration.projects if project in tx.settings.projects]
    if not shared_projects:
        project_names = ", ".join(tx.settings.projects) or "none"
        raise InvalidInputError(
            f"The bot has none of this worker's projects. It has: {project_names}.",
            "Give the worker's [projects.NAME] section the same name as the bot's.",
        )
    columns = registration.model_dump(mode="json") | {
        "projects": shared_projects,
        "presence": WorkerPresence.CONNECTED,
        "seen_at": tx.now,
    }
    if existing_worker := tx.get_row(Worker, name=actor.name):
        # Only one process can use a home directory, so a previous process with the same home directory has exited.
        if existing_worker.home_id != registration.home_id and registry.is_polling(tx, existing_worker):
            raise ConflictError(
                f"The worker {actor.name} is already running on {existing_worker.host}.",
                TOKEN_PER_WORKER_HINT,
            )
        worker = registry.update_worker(tx, existing_worker, **columns, polling_until=None)
    else:
        worker = tx.insert_row_returning(Worker, name=actor.name, **columns)
    for agent in registry.get_agent_slots(worker):
        availability.ensure_agent_state(tx, agent)
    _abandon_worker_runs(tx, worker, running, f"The worker {worker.name} was restarted.")
    _record_worker_event(tx, worker, "joined")
    warnings = [
        f"The bot has no project {name}." for name in registration.projects if name not in shared_projects
    ]
    warnings += [
        _describe_unavailability(tx, availability.get_agent_state(tx, agent))
        for agent in registry.get_agent_slots(worker)
    ]
    return RegisterResponse(
        name=worker.name,
        projects=shared_projects,
        lease_seconds=tx.settings.stale.worker.total_seconds(),
        warnings=list(filter(None, warnings)),
    )


def get_registered_worker(tx: Transaction, actor: Actor, instance: str) -> Worker:
    worker = tx.get_row(Worker, name=actor.name)
    if worker is None or worker.instance != instance:
        host_suffix = f" on {worker.host}" if worker else ""
        raise ConflictError(
            f"Another process{host_suffix} has replaced this one as the worker {actor.name}.",
            TOKEN_PER_WORKER_HINT,
        )
    return worker


def record_poll(tx: Transaction, actor: Actor, worker: Worker) -> Worker:
    """Record a poll request from `worker`, which renews its leases."""
    if worker.presence is WorkerPresence.DISCONNECTED:
        return worker
    if worker.presence is WorkerPresence.LOST:
        _record_worker_event(tx, worker, "returned")
    if not registry.is_polling(tx, worker):
        tx.notify_topics(registry.WORKERS_TOPIC)
    for task in tx.find_rows(Task, assignee=worker.name, status=Status.IN_PROGRESS):
        leases.renew_lease_if_held(tx, actor, task)
    # Twice the poll timeout, so that the worker is not skipped between consecutive requests.
    until = tx.now + 2 * registry.get_poll_timeout(tx.settings)
    return registry.update_worker(
        tx, worker, presence=WorkerPresence.CONNECTED, seen_at=tx.now, polling_until=until
    )


def record_poll_disconnect(tx: Transaction, name: str, polled_at: datetime) -> None:
    """Record that a poll request was disconnected.

    Unless the worker has polled since `polled_at`, it gets no assignment until it polls again.
    """
    tx.update_rows_returning(Worker, {"name": name, "seen_at": polled_at}, polling_until=None)


def deregister_worker(tx: Transaction, worker: Worker, running: Collection[int]) -> None:
    """Mark `worker` as disconnected. It still reports the runs in `running`."""
    if worker.presence is not WorkerPresence.DISCONNECTED:
        _record_worker_event(tx, worker, "left")
    registry.update_worker(
        tx, worker, presence=WorkerPresence.DISCONNECTED, seen_at=tx.now, polling_until=None
    )
    _abandon_worker_runs(tx, worker, running, f"The worker {worker.name} was stopped.")


def expire_timed_out_workers(tx: Transaction) -> None:
    for worker in registry.list_timed_out_workers(tx):
        registry.update_worker(tx, worker, presence=WorkerPresence.LOST, polling_until=None)
        _record_worker_event(tx, worker, "lost")
    lease = tx.settings.stale.worker
    for run in runs.list_active_remote_runs(tx):
        if tx.find_rows(Worker, name=run.worker)[0].seen_at <= tx.now - lease:
            abandon_remote_run(
                tx, run, f"The worker {run.worker} sent no request for {format_duration(lease)}."
            )


def _sanitize_log_line(line: str) -> str:
    """Redact tokens and wrap `line`, because agents print longer lines than the store accepts."""
    line = _TOKEN_PATTERN.sub("[secret]", line).replace("\0", "\ufffd")
    return "".join(
        f"{line[start : start + MAX_LINE_LENGTH]}\n" for start in range(0, len(line) or 1, MAX_LINE_LENGTH)
    )


def _end_run_job(
    tx: Transaction, run: AgentRun, exit_status: ExitStatus | None, error: str | None
) -> AgentRun:
    try_result = execution.TryResult(
        **dict(exit_status or ExitStatus(outcome=JobOutcome.COULD_NOT_START)), error=error
    )
    execution.record_try_result(tx, get_job(tx, runs.get_run_job_id(run)), try_result)
    # A run that never started its agent has no `job_id`, and counts against no cap.
    return run if run.token_digest else tx.update_rows_returning(AgentRun, {"id": run.id}, job_id=None)[0]


def _record_late_result(tx: Transaction, run: AgentRun, result: RunResult) -> None:
    """Record the cost and the commit of a run that has already ended.

    The result no longer affects the task, but its cost counts, and the next attempt may continue from its work.
    """
    tx.update_rows_returning(AgentRun, {"id": run.id}, awaits_late_result=False)
    runs.record_late_usage(tx, run, result.usage)
    if result.work:
        work_results.save_attempt_commit(tx, run, result.work)


def _abandon_worker_runs(
    tx: Transaction, worker: Worker, excluded_run_ids: Collection[int], reason: str
) -> None:
    for run in runs.list_active_remote_runs(tx):
        if run.worker == worker.name and run.id not in excluded_run_ids:
            abandon_remote_run(tx, run, reason)


def _record_worker_event(tx: Transaction, worker: Worker, event_name: str) -> None:
    events.record_event(tx, BOT_ACTOR, f"worker:{event_name}", worker=worker.name, host=worker.host)
    tx.notify_topics(registry.WORKERS_TOPIC, registry.get_worker_topic(worker.name))


def _describe_unavailability(tx: Transaction, state: AgentState) -> str:
    if availability.is_available(tx, state.name):
        return ""
    cause = f"was paused by {state.paused_by}." if state.paused_by else f"cannot run. {state.error}"
    return f"The agent {state.name} {cause} To resume it: crewboard resume {state.name.partition('/')[0]}"
