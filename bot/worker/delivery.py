"""Deliver a run's result to the bot: push the commit to the remote, then report."""

import logging

from crewboard.bot.client.errors import ClientError
from crewboard.bot.worker.api_client import WORKER_BACKOFF
from crewboard.bot.worker.context import WorkerContext
from crewboard.models.agents.runs import AgentUnavailable
from crewboard.models.agents.worker_protocol import (
    Assignment,
    EmptyResponse,
    RunResult,
)
from crewboard.models.core.errors import CrewboardError, InvalidInputError, NotFoundError, UnauthorizedError
from crewboard.scheduler.git import remote_refs
from crewboard.scheduler.retry import call_with_retry

log = logging.getLogger(__name__)

# The work has already cost money, so an unavailable remote is retried for about five minutes.
_MAX_RETRIES = 45
# Even a rejection may be transient: a remote can be busy, or have replicas that are not yet in sync.
_MAX_RETRIES_AFTER_REJECTION = 3
# Reporting may make the bot run `git fetch`.
_REPORT_TIMEOUT_SECONDS = 120


async def deliver_result(context: WorkerContext, assignment: Assignment, result: RunResult) -> None:
    """Push and report `result`. Raise `ClientError` if the token is rejected, so that a new token can report it."""
    await _report_result(context, assignment, await _push_commit(context, assignment, result))


async def _push_commit(context: WorkerContext, assignment: Assignment, result: RunResult) -> RunResult:
    """Push the commit of `result`, and return the result to report."""
    task, work = assignment.work_spec.task, result.work
    if not (work and work.commit and work.is_changed):
        return result
    commit = work.commit

    async def push_commit() -> None:
        await remote_refs.push_commit(context.get_repository(assignment), commit, task.id)

    def limit_retries(error: CrewboardError, failure_count: int) -> None:
        is_rejected = isinstance(error, remote_refs.PushRejectedError)
        if failure_count > (_MAX_RETRIES_AFTER_REJECTION if is_rejected else _MAX_RETRIES):
            raise error
        log.debug("%s", error.message)

    try:
        await call_with_retry(push_commit, CrewboardError, on_failure=limit_retries, backoff=WORKER_BACKOFF)
    except CrewboardError as error:
        return _build_undelivered_result(
            result, f"The work on #{task.id} could not be pushed. {error.message}"
        )
    return result


async def _report_result(context: WorkerContext, assignment: Assignment, result: RunResult) -> None:
    task_id = assignment.work_spec.task.id

    async def send_result() -> None:
        await context.client.call_with_retry(
            "finish",
            EmptyResponse,
            timeout_seconds=_REPORT_TIMEOUT_SECONDS,
            run=assignment.run,
            result=result,
        )
        log.info("Reported #%s: %s", task_id, _summarize_result(result))

    def handle_rejection(error: ClientError, failure_count: int) -> None:
        nonlocal result
        if error.code == UnauthorizedError.code:
            raise error
        log.warning("The bot rejected the report on #%s. %s", task_id, error.message)
        if error.code == NotFoundError.code:
            raise error
        is_invalid = error.code == InvalidInputError.code
        if result.work and failure_count > (_MAX_RETRIES_AFTER_REJECTION if is_invalid else _MAX_RETRIES):
            cause = (
                f"The bot could not get the work on #{task_id}. Do the two share a remote? {error.message}"
            )
            result = _build_undelivered_result(result, cause)

    try:
        await call_with_retry(send_result, ClientError, on_failure=handle_rejection, backoff=WORKER_BACKOFF)
    except ClientError as error:
        # The bot no longer knows the run, so there is nothing left to report.
        if error.code != NotFoundError.code:
            raise


def _build_undelivered_result(result: RunResult, cause: str) -> RunResult:
    """Return a result that stops the agent until a person intervenes.

    Otherwise every following slice would also be paid for and lost.
    """
    commit = result.work and result.work.commit
    detail = f"{cause}\nIt is kept in the worker's clone, as commit {commit}."
    return RunResult(exit=result.exit, usage=result.usage, unavailability=AgentUnavailable(detail=detail))


def _summarize_result(result: RunResult) -> str:
    work = result.work
    change_summary = f"commit {work.commit[:10]}" if work and work.commit and work.is_changed else "no change"
    return "; ".join(filter(None, (change_summary, result.error_message or (work.failure if work else None))))
