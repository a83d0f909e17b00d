"""The steps of an agent run on the bot's host, in any role: start its job, wait for it, and finalize the run."""

import asyncio
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from crewboard.models.agents import runs
from crewboard.models.agents.runs import RunUsage
from crewboard.models.settings.schema import AgentSettings
from crewboard.models.tables.agents import AgentRun, RunOutcome
from crewboard.models.tables.jobs import Job
from crewboard.models.tables.tasks import Task
from crewboard.models.tasks.attempts import AttemptRef
from crewboard.scheduler.agents.program import (
    AgentOutput,
    AgentProgram,
    PreparedLaunch,
    PromptRenderer,
    find_job_error,
)
from crewboard.scheduler.pipeline.context import ActionContext, PipelineServices


@dataclass
class AgentRunContext:
    services: PipelineServices
    prompts: PromptRenderer
    run: AgentRun
    # A snapshot from when this context was created. The run's attempt is `attempt_ref`, not `task.attempt`.
    task: Task
    usage: RunUsage = field(default_factory=RunUsage)

    @property
    def agent(self) -> AgentSettings:
        return self.services.store.settings.agents[self.run.agent]

    @property
    def program(self) -> AgentProgram:
        return AgentProgram(self.run.agent, self.agent, self.run.role, self.run.charged_usd, self.prompts)

    @property
    def attempt_ref(self) -> AttemptRef:
        return AttemptRef.from_run(self.run)

    @property
    def action_context(self) -> ActionContext:
        return ActionContext(self.services, self.task, self.attempt_ref, self.run.generation)

    async def create_checkout(self, commit: str | None) -> Path:
        """Create a disposable checkout of `commit` for this run only, or an empty directory if `commit` is None."""
        working_directory = self.services.worktrees.get_attempt_path(
            self.task, self.attempt_ref, f"run{self.run.id}"
        )
        if commit:
            return await self.services.worktrees.create_worktree(
                self.action_context.repository, working_directory, commit
            )
        await asyncio.to_thread(working_directory.mkdir, parents=True, exist_ok=True)
        return working_directory

    async def start_agent(self, working_directory: Path, template: str, **values: Any) -> None:
        launch = await self.program.prepare_launch(working_directory, template, **values)
        await self.start_agent_job(working_directory, launch)

    async def start_agent_job(self, working_directory: Path, launch: PreparedLaunch) -> None:
        wrapper = await self.services.sandbox.build_wrapper(working_directory, self.agent)
        self.run = await self.services.store.write(
            runs.start_run_job,
            self.run,
            shlex.join(launch.spec.argv),
            working_directory,
            launch.spec.env,
            launch.spec.stdin,
            launch.prompt_json_digests,
            wrapper,
        )

    async def wait_for_output(self) -> AgentOutput:
        """Wait for the agent's output. Raise InfrastructureError if its job ended without a result of its own."""
        job, output = await self.wait_for_agent_job()
        if error := find_job_error(job):
            raise error
        return output

    async def wait_for_agent_job(self) -> tuple[Job, AgentOutput]:
        assert self.run.job_id is not None
        job = await self.services.jobs.wait_for_job(self.run.job_id)
        log_text = await self.services.jobs.logs.read_latest_try(job)
        output = await self.program.parse_output(
            job, log_text, self.run.prompt_json_digests, self.services.store.clock()
        )
        self.usage = output.usage
        return job, output

    async def finalize_run(
        self, outcome: RunOutcome, callback: runs.TaskCallback | None = None, note: str | None = None
    ) -> None:
        await self.services.store.write(runs.finalize_run, self.run, self.usage, outcome, callback, note)

    async def defer_run(self, unavailable_reason: runs.AgentUnavailable) -> None:
        await self.services.store.write(runs.defer_run, self.run, self.usage, unavailable_reason)
