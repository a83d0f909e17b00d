"""Execute a `run` slice. Its command may have side effects, so after a restart it is adopted, never rerun."""

from pathlib import Path

from crewboard.models.core.enums import RUNNER_ACTOR
from crewboard.models.store import Transaction
from crewboard.models.tasks import submissions
from crewboard.models.verification import schema
from crewboard.models.verification.records import get_proof
from crewboard.models.verification.schema import (
    CheckKind,
    CheckResult,
    CheckTarget,
    InfrastructureError,
    VerificationError,
)
from crewboard.scheduler.git import commits, remote_refs
from crewboard.scheduler.pipeline import checks
from crewboard.scheduler.pipeline.context import ActionContext
from crewboard.scheduler.pipeline.errors import require_passed


async def execute_run_slice(context: ActionContext) -> None:
    result, working_directory = await _run_or_adopt_command(context)
    require_passed(result)
    commit = await _commit_command_output(context, working_directory) if context.task.project else None
    evidence = schema.describe_check_result(result)
    await context.write_if_current(
        lambda tx, task: submissions.submit_report(tx, RUNNER_ACTOR, task.id, evidence, commit=commit)
    )


async def prepare_worktree(context: ActionContext, worktree: Path, earlier_commit: str | None = None) -> bool:
    """Check out the branch and run the setup. Return whether the changes of `earlier_commit` were applied."""

    async def run_setup() -> str | None:
        failed_setup = await checks.run_setup(context, worktree, CheckTarget.BASE)
        return schema.describe_check_result(failed_setup) if failed_setup else None

    repository = context.repository
    return await context.services.worktrees.prepare_worktree(
        repository,
        worktree,
        await repository.get_tip(),
        earlier_commit,
        run_setup if repository.settings.setup else None,
    )


async def _run_or_adopt_command(context: ActionContext) -> tuple[CheckResult, Path]:
    """Return the command's result, and the directory that it ran in."""
    task = context.task
    worktrees = context.services.worktrees
    started_command = await context.services.store.read(_find_started_command, context)
    if not task.project:
        if started_command:
            return await _adopt_command(context, started_command), context.working_directory
        return await _run_command(context, context.working_directory), context.working_directory

    worktree = worktrees.get_attempt_path(task, context.attempt_ref)
    if started_command:
        if job_worktree := await worktrees.find_job_worktree(started_command.job_id, worktree):
            return await _adopt_command(context, started_command), job_worktree
        if started_command.generation == task.generation:
            require_passed(await _adopt_command(context, started_command))
            raise InfrastructureError(
                f"The command ran as job {started_command.job} on another host, and its output files are there. "
                "A retry runs it again.",
                is_retryable=False,
            )
    await prepare_worktree(context, worktree)
    return await _run_command(context, worktree), worktree


async def _run_command(context: ActionContext, working_directory: Path) -> CheckResult:
    assert context.task.run, f"task {context.task.id} has no run command"
    return await checks.run_check(
        context, CheckKind.RUN, context.task.run, working_directory, CheckTarget.WORK
    )


async def _adopt_command(context: ActionContext, started_command: CheckResult) -> CheckResult:
    return (
        started_command if started_command.passed else await checks.wait_for_check(context, started_command)
    )


async def _commit_command_output(context: ActionContext, worktree: Path) -> str:
    task = context.task
    commit = await commits.commit_work(context.repository, worktree, task.id, task.title)
    if submodule_error := await commits.describe_submodule_edits(worktree):
        raise VerificationError(submodule_error)
    await remote_refs.push_commit_for_failover(context.services.store, context.repository, commit, task.id)
    return commit


def _find_started_command(tx: Transaction, context: ActionContext) -> CheckResult | None:
    """Return the attempt's command, unless an infrastructure error aborted it and this is the retry."""
    results = [check for check in get_proof(tx, context.attempt_ref).checks if check.kind is CheckKind.RUN]
    if results and (results[-1].passed or results[-1].generation == context.task.generation):
        return results[-1]
    return None
