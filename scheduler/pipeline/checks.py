"""Run a check, a setup or a `run` command as a sandboxed job, and record its result on the attempt."""

from pathlib import Path

from crewboard.models.core.enums import BOT_ACTOR
from crewboard.models.jobs.commands import enqueue_job, stop_job
from crewboard.models.jobs.records import format_job_id
from crewboard.models.store import Transaction
from crewboard.models.tables.jobs import Job, JobOutcome, JobStatus, Lane
from crewboard.models.tables.tasks import Task
from crewboard.models.verification.records import record_check
from crewboard.models.verification.schema import (
    CheckKind,
    CheckResult,
    CheckTarget,
    InfrastructureError,
    describe_check_result,
    redact_url_credentials,
)
from crewboard.scheduler.pipeline.context import ActionContext
from crewboard.scheduler.pipeline.errors import classify_job_outcome, require_passed

_OUTPUT_TAIL_LINE_COUNT = 30


async def run_required_checks(context: ActionContext, working_directory: Path, target: CheckTarget) -> None:
    """Run every `proves` and `keeps` command in `working_directory`, and raise on the first failure."""
    keeps = [command for command in context.keeps if command not in context.task.proves]
    for kind, commands in ((CheckKind.PROVES, context.task.proves), (CheckKind.KEEPS, keeps)):
        for command in commands:
            require_passed(await run_check(context, kind, command, working_directory, target))


async def run_check(
    context: ActionContext, kind: CheckKind, command: str, working_directory: Path, target: CheckTarget
) -> CheckResult:
    """Run `command` in `working_directory`, which holds the tree `target`, and return its result."""
    wrapper = await context.services.sandbox.build_wrapper(working_directory)
    pending_result = await context.write_if_current(
        _enqueue_check, context, kind, command, working_directory, target, wrapper
    )
    return await wait_for_check(context, pending_result)


async def wait_for_check(context: ActionContext, pending_result: CheckResult) -> CheckResult:
    """Wait for a command to end. Raises InfrastructureError if it ended without a result of its own."""
    job = await context.services.jobs.wait_for_job(pending_result.job_id)
    tail = redact_url_credentials(await context.services.jobs.logs.read_tail(job, _OUTPUT_TAIL_LINE_COUNT))
    passed, exit_description = classify_job_outcome(job)
    result = pending_result.model_copy(
        update={"passed": passed, "exit_code": job.exit_code, "ending": exit_description, "tail": tail}
    )
    await context.write_if_current(lambda tx, _task: record_check(tx, context.attempt_ref, result))
    if passed is None:
        # On a host that is only disconnected, a command with side effects may still be running.
        is_lost = job.outcome is JobOutcome.INTERRUPTED and job.host != context.services.jobs.host
        is_final = job.status is JobStatus.CANCELLED or (is_lost and result.kind is CheckKind.RUN)
        raise InfrastructureError(describe_check_result(result), is_retryable=not is_final)
    return result


async def stop_stale_checks(context: ActionContext) -> None:
    """Stop this attempt's setup and check jobs that outlived a restart, before they rerun in the same directory."""
    job_filter = {"task_id": context.task.id, "attempt": context.attempt_ref.number, "lane": Lane.CHECK}
    for job in await context.services.store.read(lambda tx: tx.find_rows(Job, **job_filter)):
        if not job.ended_at:
            await context.services.store.write(stop_job, BOT_ACTOR, job.id)
            await context.services.jobs.wait_for_job(job.id)


async def run_setup(
    context: ActionContext, working_directory: Path, target: CheckTarget
) -> CheckResult | None:
    """Run the project's setup. Return its result if it failed, otherwise None."""
    command = context.repository.settings.setup
    if not command:
        return None
    result = await run_check(context, CheckKind.SETUP, command, working_directory, target)
    return None if result.passed else result


def _enqueue_check(
    tx: Transaction,
    task: Task,
    context: ActionContext,
    kind: CheckKind,
    command: str,
    working_directory: Path,
    target: CheckTarget,
    wrapper: list[str],
) -> CheckResult:
    budget = tx.settings.budget
    lane = Lane.LANDING if target is CheckTarget.MERGE else Lane.CHECK
    timeout = context.repository.settings.check_timeout if task.project else budget.check_timeout
    if kind is CheckKind.RUN:
        lane = Lane.AGENT
        timeout = budget.command_timeout
    label = f"{kind} of #{task.id}, on {target.phrase}"
    job = enqueue_job(
        tx,
        BOT_ACTOR,
        command,
        cwd=working_directory,
        lane=lane,
        label=label,
        timeout=timeout,
        task_id=task.id,
        attempt=context.attempt_ref.number,
        wrapper=wrapper,
    )
    pending_result = CheckResult(
        kind=kind, command=command, on=target, job=format_job_id(job.id), generation=task.generation
    )
    record_check(tx, context.attempt_ref, pending_result)
    return pending_result
