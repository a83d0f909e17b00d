"""Work runs on the bot's own host. The agent is a stored job, so a restarted bot adopts it."""

from dataclasses import dataclass
from pathlib import Path

from crewboard.models.agents import runs, work_results
from crewboard.models.agents.work_results import WorkSpec
from crewboard.models.core.enums import BOT_ACTOR
from crewboard.models.jobs.commands import stop_job
from crewboard.models.store import Transaction
from crewboard.models.tables.agents import AgentRun
from crewboard.models.tables.jobs import Job
from crewboard.models.verification.schema import InfrastructureError
from crewboard.scheduler.agents.executor import Workspace, execute_work_run
from crewboard.scheduler.agents.program import AgentOutput, PreparedLaunch
from crewboard.scheduler.agents.run_context import AgentRunContext
from crewboard.scheduler.git import remote_refs
from crewboard.scheduler.pipeline import checks, run_slices


async def execute_local_work_run(context: AgentRunContext) -> None:
    task, repository, store = context.task, context.action_context.repository, context.services.store
    workspace = Workspace(repository, await _locate_worktree(context), task.id, task.title)
    result = await execute_work_run(_LocalBackend(context, workspace), context.program, workspace)
    if result.infrastructure_error:
        if result.work:
            await store.write(work_results.save_attempt_commit, context.run, result.work)
        raise result.infrastructure_error
    if result.work and result.work.commit and result.work.is_changed:
        await remote_refs.push_commit_for_failover(store, repository, result.work.commit, task.id)
    await store.write(
        runs.submit_work_result, context.run, context.usage, result.work, result.output.unavailable_reason
    )


async def _locate_worktree(context: AgentRunContext) -> Path:
    worktrees, job_id = context.services.worktrees, context.run.job_id
    default_worktree = worktrees.get_attempt_path(context.task, context.attempt_ref)
    if not job_id:
        return default_worktree
    if worktree := await worktrees.find_job_worktree(job_id, default_worktree):
        return worktree
    await context.services.store.write(stop_job, BOT_ACTOR, job_id)
    raise InfrastructureError(f"The agent's job j{job_id} is on a host that is no longer the leader.")


@dataclass(frozen=True)
class _LocalBackend:
    context: AgentRunContext
    workspace: Workspace

    async def has_agent_started(self) -> bool:
        return self.context.run.job_id is not None

    async def prepare_worktree(self) -> tuple[WorkSpec, bool]:
        task, action_context = self.context.task, self.context.action_context
        attempt_ref = self.context.attempt_ref

        def read_work_spec(tx: Transaction) -> tuple[WorkSpec, bool]:
            attempt_runs = tx.find_rows(AgentRun, task_id=task.id, attempt=attempt_ref.number)
            has_run = any(run.job_id for run in attempt_runs)
            return work_results.build_work_spec(tx, attempt_ref), has_run

        work_spec, has_run = await self.context.services.store.read(read_work_spec)
        await checks.stop_stale_checks(action_context)
        start_commit = work_spec.start_commit
        if start_commit and not await remote_refs.fetch_commit(
            self.workspace.repository, start_commit, task.id
        ):
            start_commit = None
        if start_commit and has_run and await self._can_reuse_worktree(start_commit):
            return work_spec, True
        return work_spec, await run_slices.prepare_worktree(
            action_context, self.workspace.worktree, start_commit
        )

    async def start_agent(self, launch: PreparedLaunch) -> None:
        await self.context.start_agent_job(self.workspace.worktree, launch)

    async def wait_for_agent(self) -> tuple[Job, AgentOutput]:
        return await self.context.wait_for_agent_job()

    async def get_base_commit(self) -> str:
        return await self.workspace.repository.get_tip()

    async def _can_reuse_worktree(self, start_commit: str) -> bool:
        """After a question, an edit or an infrastructure error, the worktree is reused unless the branch moved."""
        repository = self.workspace.repository
        if not await self.context.services.worktrees.is_prepared(repository, self.workspace.worktree):
            return False
        tip = await repository.get_tip()
        return await repository.find_merge_base(tip, start_commit) == tip
