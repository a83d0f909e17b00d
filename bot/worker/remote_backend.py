"""Execute a work run on a remote worker, and store its checkpoint.

The agent is not a stored job, so after a restart it is stopped, not adopted. Each unreported run has a checkpoint,
from which the worker's next start reports it.
"""

import asyncio
import copy
import json
import logging
import os
import shlex
import shutil
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path

from crewboard.bot.shutdown import await_unless_interrupted
from crewboard.bot.worker.context import WorkerContext
from crewboard.bot.worker.delivery import deliver_result
from crewboard.bot.worker.log_forwarder import LogForwarder
from crewboard.models.agents import runs
from crewboard.models.agents.remote_workers import INFRASTRUCTURE_ERROR_COOLDOWN
from crewboard.models.agents.runs import AgentUnavailable
from crewboard.models.agents.work_results import WorkSpec
from crewboard.models.agents.worker_protocol import (
    Assignment,
    ExitStatus,
    RunResult,
    StartRunResponse,
)
from crewboard.models.core.datetimes import get_system_time
from crewboard.models.core.field_types import View
from crewboard.models.core.files import write_private_file
from crewboard.models.jobs.records import JobConfig, get_job_directory_name
from crewboard.models.members import auth
from crewboard.models.migrations import upgrade_json_from_0001
from crewboard.models.settings.schema import AgentRole
from crewboard.models.tables.jobs import Job, JobOutcome
from crewboard.models.verification import schema
from crewboard.models.verification.schema import (
    CheckKind,
    CheckResult,
    CheckTarget,
    InfrastructureError,
    redact_url_credentials,
)
from crewboard.scheduler.agents.executor import WorkRunResult, Workspace, execute_work_run
from crewboard.scheduler.agents.program import AgentOutput, AgentProgram, PreparedLaunch, PromptRenderError
from crewboard.scheduler.git import remote_refs
from crewboard.scheduler.git.command import GitError
from crewboard.scheduler.git.repository import Repository
from crewboard.scheduler.jobs.standalone_runner import build_job_stub
from crewboard.scheduler.pipeline.errors import classify_job_outcome, to_infrastructure_error

log = logging.getLogger(__name__)

_CHECKPOINT_FILE_NAME = "run.json"
_LOG_RETENTION = timedelta(days=JobConfig().log_retention_days)


# The maximum line count and byte count.
_SETUP_OUTPUT_TAIL_LIMITS = (30, 2000)
# The agent's own `crewboard` commands connect in the same way as the worker.
_INHERITED_ENV_VARIABLES = ("CREWBOARD_ALLOW_HTTP",)


class RunCheckpoint(View):
    assignment: Assignment
    # Both are set just before the agent starts.
    tip: str = ""
    prompt_json_digests: list[str] = []


class _AgentUnavailableError(Exception):
    def __init__(self, unavailability: AgentUnavailable) -> None:
        self.unavailability = unavailability


class _RunInterruptedError(Exception):
    pass


class RemoteRunBackend:
    def __init__(self, context: WorkerContext, checkpoint: RunCheckpoint) -> None:
        self._context, self._checkpoint = context, checkpoint
        self.assignment = assignment = checkpoint.assignment
        self._task = assignment.work_spec.task
        self._worktree_directory = (
            context.worktrees.root_directory
            / str(self._task.project)
            / f"{self._task.id}-run{assignment.run}"
        )
        # Setup and agent are tries 1 and 2 of the bot's single job.
        self._setup_job, self._agent_job = (
            build_job_stub(assignment.job, assignment.salt, try_number, self._worktree_directory)
            for try_number in (1, 2)
        )
        self._base_commit = checkpoint.tip
        self.interrupt_reason: str | None = None
        self._interrupted = asyncio.Event()

    def interrupt_run(self, reason: str) -> None:
        """Stop any running process and start no more. Partial work is still submitted."""
        if not self.interrupt_reason:
            self.interrupt_reason = reason
            self._interrupted.set()
            for job in (self._setup_job, self._agent_job):
                self._context.jobs.job_directory.request_stop(job)

    async def run_to_completion(self) -> None:
        context, jobs_directory = self._context, self._context.jobs.job_directory.path
        async with LogForwarder(
            context.client, context.jobs, self.assignment.run, (self._setup_job, self._agent_job)
        ).forward_output():
            result = await self._execute_run()
        await deliver_result(context, self.assignment, result)
        # Work that could not be committed exists only in the worktree.
        if self._checkpoint.tip and not (result.work and result.work.commit):
            log.warning("The uncommitted work on #%s is kept in %s.", self._task.id, self._worktree_directory)
        else:
            await context.worktrees.remove_worktree(self._worktree_directory)
        await asyncio.to_thread(_delete_checkpoint, jobs_directory, self._agent_job)

    @property
    def _repository(self) -> Repository:
        return self._context.get_repository(self.assignment)

    @property
    def _program(self) -> AgentProgram:
        name = self.assignment.agent
        if name not in self._context.settings.agents:
            raise InfrastructureError(f"The agent {name} was removed from the settings.")
        return AgentProgram(
            name,
            self._context.settings.agents[name],
            AgentRole.WORK,
            self.assignment.budget_usd,
            self._context.prompts,
        )

    async def _execute_run(self) -> RunResult:
        try:
            workspace = Workspace(self._repository, self._worktree_directory, self._task.id, self._task.title)
            return self._to_run_result(await execute_work_run(self, self._program, workspace))
        except _RunInterruptedError:
            return RunResult(exit=ExitStatus(outcome=JobOutcome.STOPPED), interruption=self.interrupt_reason)
        except _AgentUnavailableError as unavailable_error:
            return RunResult(unavailability=unavailable_error.unavailability)
        except PromptRenderError as error:
            return RunResult(unavailability=AgentUnavailable(detail=str(error)))
        except Exception as error:
            return RunResult(
                infrastructure_error=to_infrastructure_error(error, f"The run on task {self._task.id}").reason
            )

    def _to_run_result(self, result: WorkRunResult) -> RunResult:
        job = result.job
        exit_status = ExitStatus(outcome=job.outcome, exit_code=job.exit_code, signal=job.signal)
        build_result = partial(RunResult, exit=exit_status, usage=result.output.usage, work=result.work)
        if job.outcome is JobOutcome.STOPPED:
            return build_result(interruption=self.interrupt_reason or "its agent was stopped.")
        if result.infrastructure_error:
            return build_result(infrastructure_error=result.infrastructure_error.reason)
        return build_result(unavailability=result.output.unavailable_reason)

    async def has_agent_started(self) -> bool:
        return await asyncio.to_thread(self._context.jobs.has_started, self._agent_job)

    async def prepare_worktree(self) -> tuple[WorkSpec, bool]:
        self._raise_if_interrupted()
        await self._save_checkpoint(self._checkpoint)
        self._base_commit, start_commit = await await_unless_interrupted(
            self._fetch_commits(), {self._interrupted.wait(): _RunInterruptedError()}
        )
        setup_command = self._repository.settings.setup or self.assignment.setup
        has_earlier_work = await self._context.worktrees.prepare_worktree(
            self._repository,
            self._worktree_directory,
            self._base_commit,
            start_commit,
            partial(self._run_setup, setup_command) if setup_command else None,
        )
        return self.assignment.work_spec, has_earlier_work

    async def start_agent(self, launch: PreparedLaunch) -> None:
        """Get the bot's permission and configure the job. `wait_for_agent` spawns it."""
        assignment, agent = self.assignment, self._program.agent
        token, digest = auth.generate_run_token(assignment.run)
        self._raise_if_interrupted()
        response = await self._context.client.call_with_retry(
            "start", StartRunResponse, run=assignment.run, token_digest=digest
        )
        if not response.granted:
            self.interrupt_run("the bot has withdrawn the run.")
        self._raise_if_interrupted()
        env = launch.spec.env | runs.build_run_environment(AgentRole.WORK, self._task.id, token)
        job = await self._configure_job(self._agent_job, shlex.join(launch.spec.argv), agent.timeout, env)
        self._agent_job = copy.replace(
            job, stdin_text=launch.spec.stdin, silence_seconds=agent.silence.total_seconds()
        )
        await self._save_checkpoint(
            RunCheckpoint(
                assignment=assignment, tip=self._base_commit, prompt_json_digests=launch.prompt_json_digests
            )
        )

    async def wait_for_agent(self) -> tuple[Job, AgentOutput]:
        job = await self._context.jobs.run_job(self._agent_job)
        log_text = await self._context.jobs.read_log_text(job)
        digests = self._checkpoint.prompt_json_digests
        return job, await self._program.parse_output(job, log_text, digests, get_system_time())

    async def get_base_commit(self) -> str:
        return self._base_commit

    async def _fetch_commits(self) -> tuple[str, str | None]:
        """Return the base commit, and the commit of any previous work that this machine can fetch."""
        repository, assignment = self._repository, self.assignment
        previous_commit = assignment.work_spec.start_commit
        try:
            tip = await repository.fetch_tip(assignment.branch)
            has_previous_commit = previous_commit and await remote_refs.fetch_commit(
                repository, previous_commit, self._task.id
            )
        except GitError as error:
            until = get_system_time() + INFRASTRUCTURE_ERROR_COOLDOWN
            raise _AgentUnavailableError(
                AgentUnavailable(detail=error.message, is_transient=True, until=until)
            ) from None
        if (
            assignment.base
            and assignment.base != tip
            and not await repository.resolve_commit(assignment.base)
        ):
            detail = (
                f"The bot's branch {assignment.branch} has commits that this worker's remote lacks. Push it, and "
                f'set land = "push" for the project {repository.name} in the bot\'s settings so that it stays pushed.'
            )
            raise _AgentUnavailableError(AgentUnavailable(detail=detail))
        return assignment.base or tip, previous_commit if has_previous_commit else None

    async def _run_setup(self, command: str) -> str | None:
        project, jobs = self._repository.settings, self._context.jobs
        job = await self._configure_job(self._setup_job, command, project.check_timeout, {})
        passed, exit_description = classify_job_outcome(await jobs.run_job(job))
        self._raise_if_interrupted()
        if passed:
            return None
        tail = redact_url_credentials(await jobs.read_log_text(self._setup_job, *_SETUP_OUTPUT_TAIL_LIMITS))
        name = f"j{self._setup_job.id}"
        check = CheckResult(
            kind=CheckKind.SETUP,
            command=command,
            on=CheckTarget.BASE,
            job=name,
            generation=0,
            ending=exit_description,
            tail=tail,
        )
        return schema.describe_check_result(check)

    async def _configure_job(self, job: Job, command: str, timeout: timedelta, env: Mapping[str, str]) -> Job:
        inherited_env = {name: os.environ[name] for name in _INHERITED_ENV_VARIABLES if name in os.environ}
        agent = self._program.agent if job is self._agent_job else None
        return copy.replace(
            job,
            command=command,
            timeout_seconds=timeout.total_seconds(),
            env={"CREWBOARD_URL": self._context.client.url, **inherited_env, **env},
            wrapper=await self._context.sandbox.build_wrapper(self._worktree_directory, agent),
        )

    async def _save_checkpoint(self, checkpoint: RunCheckpoint) -> None:
        await asyncio.to_thread(
            _write_checkpoint, self._context.jobs.job_directory.path, self._agent_job, checkpoint
        )
        self._checkpoint = checkpoint

    def _raise_if_interrupted(self) -> None:
        if self.interrupt_reason:
            raise _RunInterruptedError


def load_checkpoints(directory: Path) -> list[RunCheckpoint]:
    checkpoints = []
    for path in sorted(directory.glob(f"*/{_CHECKPOINT_FILE_NAME}")):
        # An unreadable checkpoint is skipped. The bot abandons its run, and its worktree is kept.
        with suppress(ValueError, TypeError):
            fields = json.loads(path.read_bytes())
            # Only release 0.1.0 wrote this key.
            if "quoted" in fields:
                fields = upgrade_json_from_0001(fields)
            checkpoints.append(RunCheckpoint.model_validate(fields))
    return checkpoints


def delete_old_logs(directory: Path) -> None:
    for path in directory.glob("j*/"):
        with suppress(FileNotFoundError):
            if (
                time.time() - path.stat().st_mtime > _LOG_RETENTION.total_seconds()
                and not (path / _CHECKPOINT_FILE_NAME).exists()
            ):
                shutil.rmtree(path, ignore_errors=True)


def _write_checkpoint(directory: Path, job: Job, checkpoint: RunCheckpoint) -> None:
    (directory / get_job_directory_name(job)).mkdir(mode=0o700, exist_ok=True)
    write_private_file(
        directory / get_job_directory_name(job) / _CHECKPOINT_FILE_NAME, checkpoint.model_dump_json()
    )


def _delete_checkpoint(directory: Path, job: Job) -> None:
    (directory / get_job_directory_name(job) / _CHECKPOINT_FILE_NAME).unlink(missing_ok=True)
