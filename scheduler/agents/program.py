"""An agent program's input and output, on the bot's host or a remote worker's: prompt, command line and answer."""

import asyncio
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from jinja2 import (
    BytecodeCache,
    ChoiceLoader,
    Environment,
    FileSystemLoader,
    PackageLoader,
    StrictUndefined,
    pass_context,
)
from jinja2.runtime import Context

from crewboard.models.agents import replies
from crewboard.models.agents.replies import Json
from crewboard.models.agents.runs import AgentUnavailable, RunUsage, build_cancellation_error
from crewboard.models.core.datetimes import format_duration
from crewboard.models.core.enums import AttemptOutcome
from crewboard.models.core.field_types import sanitize_text
from crewboard.models.settings.schema import AgentRole, AgentSettings
from crewboard.models.tables.jobs import Job, JobOutcome, JobStatus
from crewboard.models.tasks.views import TaskBrief
from crewboard.models.verification.schema import CheckTarget, InfrastructureError
from crewboard.scheduler.agents import adapters
from crewboard.scheduler.agents.adapters import FailureKind, LaunchSpec
from crewboard.scheduler.pipeline.errors import was_terminated_externally

# Only the end of the output is parsed, since a program prints its answer last.
MAX_ANSWER_LENGTH = 1_000_000
_MAX_OBJECT_COUNT = 1000
_OUTPUT_TAIL_LENGTH = 3000


class PromptRenderError(Exception):
    pass


@dataclass(frozen=True)
class AgentOutput:
    objects: list[Json]
    output_tail: str
    unavailable_reason: AgentUnavailable | None
    # Set if the run timed out, hit the silence timeout or was killed, so its work is incomplete.
    stop_reason: str | None
    # The failure that the program itself reported.
    error_message: str | None
    usage: RunUsage


@dataclass(frozen=True)
class PreparedLaunch:
    spec: LaunchSpec
    # Digests of the JSON objects in the prompt. An object that the agent only repeats is not its answer.
    prompt_json_digests: list[str]


@dataclass(frozen=True)
class AgentProgram:
    name: str
    agent: AgentSettings
    role: AgentRole
    budget_usd: float
    prompts: PromptRenderer

    def build_launch_spec(self, prompt: str, working_directory: Path) -> LaunchSpec:
        return adapters.build_launch_spec(
            self.agent, self.role, prompt, working_directory=working_directory, budget_usd=self.budget_usd
        )

    async def prepare_launch(self, working_directory: Path, template: str, **values: Any) -> PreparedLaunch:
        """Render the prompt `template` with `values`, and build the command that passes it to the program."""

        def render_launch() -> PreparedLaunch:
            prompt = self.prompts.render_prompt(template, **values)
            digests = [
                replies.compute_object_digest(value) for value in adapters.extract_json_objects(prompt)
            ]
            return PreparedLaunch(self.build_launch_spec(prompt, working_directory), digests)

        return await asyncio.to_thread(render_launch)

    async def parse_output(
        self, job: Job, output: str, prompt_json_digests: Sequence[str], now: datetime
    ) -> AgentOutput:
        return await asyncio.to_thread(self._parse_output, job, output, prompt_json_digests, now)

    def _parse_output(
        self, job: Job, output: str, prompt_json_digests: Sequence[str], now: datetime
    ) -> AgentOutput:
        has_exited = job.outcome is JobOutcome.EXITED and not was_terminated_externally(job)
        # A program that was stopped may exit with any code.
        parsed_output = adapters.parse_output(self.agent, output, job.exit_code if has_exited else None, now)
        duration_seconds = (
            (job.ended_at - job.started_at).total_seconds() if job.ended_at and job.started_at else None
        )
        failure, unavailable_reason = parsed_output.failure, None
        if failure and failure.kind is not FailureKind.FAILED:
            is_transient = failure.kind is FailureKind.QUOTA
            unavailable_reason = AgentUnavailable(
                detail=failure.detail, is_transient=is_transient, until=failure.reset_at
            )
        return AgentOutput(
            replies.exclude_quoted_objects(
                adapters.extract_json_objects(parsed_output.answer[-MAX_ANSWER_LENGTH:])[-_MAX_OBJECT_COUNT:],
                prompt_json_digests,
            ),
            sanitize_text(parsed_output.answer[-_OUTPUT_TAIL_LENGTH:]).strip(),
            unavailable_reason,
            stop_reason=self._describe_stop_reason(job),
            error_message=failure.detail if failure and not unavailable_reason else None,
            usage=RunUsage(
                parsed_output.cost_usd,
                duration_seconds,
                was_stopped=bool(duration_seconds) and not has_exited,
            ),
        )

    def _describe_stop_reason(self, job: Job) -> str | None:
        name, agent = self.name, self.agent
        return {
            JobOutcome.TIMED_OUT: f"{name} was stopped at its time limit of {format_duration(agent.timeout)}.",
            JobOutcome.SILENT: f"{name} was stopped after {format_duration(agent.silence)} of silence.",
            JobOutcome.SIGNALLED: f"{name} was killed by signal {job.signal}.",
        }.get(job.outcome or JobOutcome.EXITED)


def find_job_error(job: Job) -> InfrastructureError | None:
    """Return the error for an agent's `job` that ended without a result of its own."""
    if job.status is JobStatus.CANCELLED:
        return build_cancellation_error(job)
    if job.outcome in (JobOutcome.INTERRUPTED, JobOutcome.COULD_NOT_START):
        return InfrastructureError(f"The agent's job j{job.id} was interrupted. {job.error or ''}".strip())
    if was_terminated_externally(job):
        return InfrastructureError(
            f"The agent's job j{job.id} was interrupted by SIGTERM, as when the machine shuts down."
        )
    return None


@pass_context
def _quote_data(context: Context, text: object, name: str) -> str:
    """Enclose `text` in delimiters that contain a random token, so that it cannot close its own block."""
    delimiter = f"{name}-{context['mark']}"
    return f"<data {delimiter}>\n{text}\n</data {delimiter}>"


class PromptRenderer:
    """A template in `override_directory` overrides the built-in one of that name."""

    def __init__(self, override_directory: Path, bytecode_cache: BytecodeCache | None = None) -> None:
        self._override_directory = override_directory
        loaders = [
            FileSystemLoader(override_directory, encoding="utf-8-sig"),
            PackageLoader("crewboard.templates", "prompts"),
        ]
        # Templates are reloaded on every render, so an edit applies from the next run.
        self._environment = Environment(
            loader=ChoiceLoader(loaders),
            undefined=StrictUndefined,
            line_statement_prefix="%",
            finalize=lambda value: value.phrase if isinstance(value, CheckTarget) else value,
            cache_size=0,
            bytecode_cache=bytecode_cache,
        )
        self._environment.filters["data"] = _quote_data

    def render_prompt(self, name: str, task: TaskBrief, **values: Any) -> str:
        # An attempt that was deferred by a quota or a login says nothing about the work.
        attempts = [attempt for attempt in task.attempts if attempt.outcome is not AttemptOutcome.DEFERRED]
        task = task.model_copy(update={"attempts": attempts})
        try:
            template = self._environment.get_template(f"{name}.j2")
            # A diff or a file name may not be valid text.
            return sanitize_text(template.render(values, task=task, mark=secrets.token_hex(4)))
        except Exception as error:
            raise PromptRenderError(
                f"The prompt {name}.j2 cannot be rendered: {error}. See {self._override_directory}."
            ) from error
