"""Execute a work run: prepare a worktree, run the agent in it, and commit its changes.

The same steps serve the bot's own agents and a remote worker's. What differs is behind `WorkRunBackend`.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from crewboard.models.agents import replies
from crewboard.models.agents.work_results import WorkResult, WorkSpec
from crewboard.models.core.errors import CrewboardError
from crewboard.models.tables.jobs import Job
from crewboard.models.verification.schema import InfrastructureError
from crewboard.scheduler.agents.program import AgentOutput, AgentProgram, PreparedLaunch, find_job_error
from crewboard.scheduler.git import commits
from crewboard.scheduler.git.command import GitError
from crewboard.scheduler.git.repository import Repository

# Artifacts of running a project's tests, in case the project does not ignore them.
_DEFAULT_IGNORED_ARTIFACTS = (
    "__pycache__",
    ".pytest_cache",
    ".mypy_cache",
    ".ruff_cache",
    ".venv",
    "node_modules",
)


class WorkRunBackend(Protocol):
    async def has_agent_started(self) -> bool:
        """Return whether the agent was started before this process restarted. It is never started twice."""

    async def prepare_worktree(self) -> tuple[WorkSpec, bool]:
        """Create and set up the worktree. Return the work to do, and whether the worktree has earlier work."""

    async def start_agent(self, launch: PreparedLaunch) -> None: ...

    async def wait_for_agent(self) -> tuple[Job, AgentOutput]: ...

    async def get_base_commit(self) -> str:
        """Return the commit against which the work counts as a change."""


@dataclass(frozen=True)
class Workspace:
    repository: Repository
    worktree: Path
    task_id: int
    task_title: str


@dataclass(frozen=True)
class WorkRunResult:
    job: Job
    output: AgentOutput
    # None only together with `infrastructure_error`, if the worktree could not be read either.
    work: WorkResult | None
    # Set if the job ended without a result of its own.
    infrastructure_error: InfrastructureError | None


async def execute_work_run(
    backend: WorkRunBackend, program: AgentProgram, workspace: Workspace
) -> WorkRunResult:
    if not await backend.has_agent_started():
        work_spec, has_earlier_work = await backend.prepare_worktree()
        launch = await program.prepare_launch(
            workspace.worktree,
            "work",
            task=work_spec.task,
            keeps=work_spec.keeps,
            approach=work_spec.approach,
            has_earlier_work=has_earlier_work,
        )
        await backend.start_agent(launch)
    job, output = await backend.wait_for_agent()
    job_error = find_job_error(job)
    # However the agent ended, commit its work before the worktree is removed.
    try:
        work = await _collect_work(program, workspace, output, await backend.get_base_commit())
    except CrewboardError:
        if not job_error:
            raise
        work = None
    return WorkRunResult(job, output, work, job_error)


async def _collect_work(
    program: AgentProgram, workspace: Workspace, output: AgentOutput, base_commit: str
) -> WorkResult:
    repository, worktree = workspace.repository, workspace.worktree
    reply_fields: dict[str, Any] = {
        "objects": replies.extract_worker_reply(output.objects),
        "output_tail": output.output_tail,
    }
    ignored_artifacts = (
        *_DEFAULT_IGNORED_ARTIFACTS,
        *program.build_launch_spec("", worktree).ignored_artifacts,
    )
    try:
        commit = await commits.commit_work(
            repository, worktree, workspace.task_id, workspace.task_title, ignored_artifacts
        )
    except GitError as error:
        return WorkResult(**reply_fields, failure=f"The work could not be committed. {error.message}")
    is_changed = await repository.find_merge_base(base_commit, commit) != commit
    failure = output.stop_reason or await commits.describe_submodule_edits(worktree)
    # The exit code does not decide the outcome: any change is verified.
    if not failure and not is_changed and output.error_message:
        failure = f"The agent made no change. {output.error_message}"
    return WorkResult(**reply_fields, commit=commit, is_changed=is_changed, failure=failure)
