"""The API for `crewboard worker`. Only that program calls it, so help and the MCP tool list omit it."""

import asyncio
from contextlib import suppress
from typing import Annotated

from pydantic import ConfigDict, Field

from crewboard.bot.operations.framework import (
    Arg,
    Interface,
    OperationCall,
    OperationRequest,
    Params,
    operation,
)
from crewboard.bot.operations.project_options import get_task_repository
from crewboard.bot.services import Services
from crewboard.models.agents import dispatch, registry, remote_workers, runs, worker_protocol
from crewboard.models.agents.worker_protocol import (
    Assignment,
    EmptyResponse,
    LogPosition,
    PollResponse,
    RegisterRequest,
    RegisterResponse,
    RunResult,
    StartRunResponse,
)
from crewboard.models.core.enums import Role
from crewboard.models.core.errors import CrewboardError, VersionMismatchError, quote_value
from crewboard.models.core.field_types import Title
from crewboard.models.jobs.records import get_job_topic
from crewboard.models.system.hosts import VERSION
from crewboard.models.tables.agents import AgentRun, Worker
from crewboard.models.tables.tasks import Task
from crewboard.models.tasks.records import get_task
from crewboard.scheduler.git import commits, remote_refs

VersionParam = Annotated[Title, Arg("The worker's version")]
InstanceParam = Annotated[Title, Arg("The id of the worker's process")]
RunningIdsParam = Annotated[worker_protocol.RunIds, Arg("The runs that it has not reported yet")]
RunIdParam = Annotated[worker_protocol.RunId, Arg("The run")]
LogPositionParam = Annotated[int, Field(ge=0, lt=2**53), Arg("An offset in the run's output")]


class HandshakeParams(Params):
    """Never change this model: every worker version uses it to detect a version mismatch."""

    model_config = ConfigDict(extra="ignore")

    version: VersionParam


@operation(
    "worker greet", "POST /api/worker/greet", role=Role.WORKER, writes=False, interfaces=Interface.WORKER
)
def check_handshake(call: OperationCall, params: HandshakeParams) -> EmptyResponse:
    """Check that the token and the version are accepted."""
    _require_same_version(params.version)
    return EmptyResponse()


class RegisterParams(Params):
    registration: Annotated[RegisterRequest, Arg("The worker's identity and capacity")]
    running: RunningIdsParam


@operation("worker join", "POST /api/worker/join", role=Role.WORKER, interfaces=Interface.WORKER)
def register_worker(call: OperationCall, params: RegisterParams) -> RegisterResponse:
    """Register the worker."""
    return remote_workers.register_worker(call.tx, call.actor, params.registration, params.running)


class PollParams(Params):
    version: VersionParam
    instance: InstanceParam
    running: RunningIdsParam
    stopping: Annotated[worker_protocol.RunIds, Arg("The runs that it is already stopping")]
    wait: Annotated[bool, Arg("Long-poll for assignments")]


@operation("worker listen", "POST /api/worker/listen", role=Role.WORKER, interfaces=Interface.WORKER)
def poll_assignments(call: OperationCall, params: PollParams) -> PollResponse:
    """Renew the leases, and wait for a run to start or to stop."""
    _require_same_version(params.version)
    worker = remote_workers.get_registered_worker(call.tx, call.actor, params.instance)
    worker = remote_workers.record_poll(call.tx, call.actor, worker)
    return dispatch.build_poll_response(call.tx, worker, params.running, params.stopping)


@poll_assignments.register_wait_step(
    condition=lambda request, response: response.assignments or (request.params.wait and not response.stop)
)
async def complete_poll(
    request: OperationRequest[PollParams, PollResponse], initial_response: PollResponse | None
) -> PollResponse:
    assert initial_response
    response = initial_response if initial_response.assignments else await _wait_for_poll_response(request)
    assignments = [
        await _resolve_assignment_base(request.services, assignment) for assignment in response.assignments
    ]
    return response.model_copy(update={"assignments": list(filter(None, assignments))})


class StartRunParams(Params):
    run: RunIdParam
    token_digest: Annotated[str, Field(pattern="^[0-9a-f]{64}$"), Arg("The SHA-256 of its agent's token")]


@operation("worker start", "POST /api/worker/start", role=Role.WORKER, interfaces=Interface.WORKER)
def start_run(call: OperationCall, params: StartRunParams) -> StartRunResponse:
    """Request permission to start the agent, once its worktree is ready."""
    run = remote_workers.get_worker_run(call.tx, call.actor, params.run)
    return StartRunResponse(granted=remote_workers.authorize_run_start(call.tx, run, params.token_digest))


class AppendLogParams(Params):
    run: RunIdParam
    after: LogPositionParam
    upto: LogPositionParam
    lines: Annotated[
        list[str], Field(max_length=worker_protocol.LOG_LINE_BATCH_SIZE + 2), Arg("The output lines")
    ]


@operation("worker log", "POST /api/worker/log", role=Role.WORKER, interfaces=Interface.WORKER)
def append_run_log(call: OperationCall, params: AppendLogParams) -> LogPosition:
    """Append to the log of a run's job."""
    run = remote_workers.get_worker_run(call.tx, call.actor, params.run)
    return LogPosition(
        position=remote_workers.append_run_log(call.tx, run, params.after, params.upto, params.lines)
    )


class FinishRunParams(Params):
    run: RunIdParam
    result: Annotated[RunResult, Arg("The run's result")]


@operation("worker finish", "POST /api/worker/finish", role=Role.WORKER, interfaces=Interface.WORKER)
def finish_run(call: OperationCall, params: FinishRunParams) -> EmptyResponse:
    """Report a run's result."""
    run = remote_workers.get_worker_run(call.tx, call.actor, params.run)
    remote_workers.finish_remote_run(call.tx, run, params.result)
    return EmptyResponse()


async def _receive_run_commit(request: OperationRequest[FinishRunParams, EmptyResponse]) -> FinishRunParams:
    params = request.params

    def get_run_task(call: OperationCall) -> Task:
        return get_task(call.tx, remote_workers.get_worker_run(call.tx, call.actor, params.run).task_id)

    task = await request.run_read(get_run_task)
    if commit := params.result.work and params.result.work.commit:
        repository = get_task_repository(request.services, task.id, task.project)
        await remote_refs.fetch_commit(repository, commit, task.id)
        await commits.resolve_reported_commit(repository, commit, task.id)
    return params


finish_run.register_prepare_step(_receive_run_commit, condition=lambda request: request.params.result.work)


class UnregisterParams(Params):
    instance: InstanceParam
    running: RunningIdsParam


@operation("worker leave", "POST /api/worker/leave", role=Role.WORKER, interfaces=Interface.WORKER)
def unregister_worker(call: OperationCall, params: UnregisterParams) -> EmptyResponse:
    """Stop accepting runs."""
    worker = remote_workers.get_registered_worker(call.tx, call.actor, params.instance)
    remote_workers.deregister_worker(call.tx, worker, params.running)
    return EmptyResponse()


def _require_same_version(version: str) -> None:
    if version != VERSION:
        raise VersionMismatchError(
            f"This worker is Crewboard {quote_value(version)}, and the bot is {quote_value(VERSION)}.",
            "Install the bot's version here, and start the worker again.",
        )


async def _wait_for_poll_response(request: OperationRequest[PollParams, PollResponse]) -> PollResponse:
    params, services = request.params, request.services

    def read_worker_runs(call: OperationCall) -> tuple[Worker, list[AgentRun]]:
        worker = remote_workers.get_registered_worker(call.tx, call.actor, params.instance)
        return worker, runs.list_active_worker_runs(call.tx, call.actor.name)

    def read_response(call: OperationCall) -> PollResponse:
        worker = remote_workers.get_registered_worker(call.tx, call.actor, params.instance)
        return dispatch.build_poll_response(call.tx, worker, params.running, params.stopping)

    worker, active_runs = await request.run_read(read_worker_runs)
    job_topics = [get_job_topic(run.job_id) for run in active_runs if run.job_id]
    topics = [registry.get_worker_topic(worker.name), *job_topics]
    timeout = registry.get_poll_timeout(services.settings)
    try:
        return await request.wait_until(
            topics, read_response, lambda response: response.assignments or response.stop, timeout
        )
    except asyncio.CancelledError, CrewboardError:
        services.supervisor.spawn_task(_mark_disconnected(services, worker))
        raise


async def _mark_disconnected(services: Services, worker: Worker) -> None:
    # If this write fails, the worker soon times out as disconnected anyway.
    with suppress(CrewboardError):
        await services.store.write(remote_workers.record_poll_disconnect, worker.name, worker.seen_at)


async def _resolve_assignment_base(services: Services, assignment: Assignment) -> Assignment | None:
    """Add the branch and base commit to `assignment`.

    They are read after the claim, so the base includes all of the slice's prerequisites.
    """
    task = assignment.work_spec.task
    try:
        repository = get_task_repository(services, task.id, task.project)
        base_fields = {
            "branch": await repository.get_branch(),
            "base": None if repository.lands_by_push else await repository.get_tip(),
        }
    except CrewboardError as error:
        result = RunResult(
            infrastructure_error=f"its base commit could not be resolved. {error.message} {error.hint}"
        )
        await services.store.write(
            lambda tx: remote_workers.finish_remote_run(
                tx, tx.find_rows(AgentRun, id=assignment.run)[0], result
            )
        )
        return None
    return assignment.model_copy(update=base_fields)
