"""Build the command line of each agent kind and parse its output. This package has no side effects."""

from copy import replace
from datetime import datetime, timedelta
from pathlib import Path

from crewboard.models.settings.schema import AgentKind, AgentRole, AgentSettings
from crewboard.scheduler.agents.adapters import aider, claude, codex, command, gemini, openai, opencode
from crewboard.scheduler.agents.adapters.base import (
    AgentFailure,
    FailureKind,
    FinishedRun,
    Invocation,
    LaunchSpec,
    ParsedOutput,
)
from crewboard.scheduler.agents.adapters.error_classifier import redact_secrets
from crewboard.scheduler.agents.adapters.json_extractor import extract_json_objects

__all__ = [
    "AgentFailure",
    "FailureKind",
    "LaunchSpec",
    "ParsedOutput",
    "build_launch_spec",
    "extract_json_objects",
    "parse_output",
]

_ADAPTERS = {
    AgentKind.CLAUDE: claude.ADAPTER,
    AgentKind.CODEX: codex.ADAPTER,
    AgentKind.GEMINI: gemini.ADAPTER,
    AgentKind.OPENCODE: opencode.ADAPTER,
    AgentKind.AIDER: aider.ADAPTER,
    AgentKind.COMMAND: command.ADAPTER,
    AgentKind.OPENAI: openai.ADAPTER,
}
# Exit codes of a shell that cannot execute the program.
_NOT_EXECUTABLE_EXIT_CODES = (126, 127)
_MAX_RESET_DELAY = timedelta(days=32)


def build_launch_spec(
    agent: AgentSettings, role: AgentRole, prompt: str, *, working_directory: Path, budget_usd: float
) -> LaunchSpec:
    """Return the command that runs `agent` in `working_directory`."""
    launch_spec = _ADAPTERS[agent.kind].build_launch_spec(
        Invocation(agent, role, prompt, working_directory, budget_usd)
    )
    return replace(
        launch_spec,
        env=launch_spec.env | {name: value.get_secret_value() for name, value in agent.env.items()},
    )


def parse_output(agent: AgentSettings, output: str, exit_code: int | None, now: datetime) -> ParsedOutput:
    """Parse `output`, which is interleaved stdout and stderr and may contain a gap.

    `exit_code` is None for a run that was stopped. The `reset_at` of a returned failure is always after `now`.
    """
    run = FinishedRun(agent, output, exit_code, now)
    parsed_output = _ADAPTERS[agent.kind].parse_output(run)
    if not (failure := parsed_output.failure or _classify_exit_code(run)):
        return parsed_output
    reset_at = failure.reset_at if failure.kind is FailureKind.QUOTA else None
    if reset_at and not now < reset_at <= now + _MAX_RESET_DELAY:
        reset_at = None
    return replace(
        parsed_output, failure=AgentFailure(failure.kind, redact_secrets(failure.detail, agent), reset_at)
    )


def _classify_exit_code(run: FinishedRun) -> AgentFailure | None:
    if run.exit_code in _NOT_EXECUTABLE_EXIT_CODES:
        last_line = run.output.rstrip().rpartition("\n")[2]
        return AgentFailure(FailureKind.ACCESS, f"A program is missing or cannot be run. {last_line}")
    return AgentFailure(FailureKind.FAILED, f"The program exited {run.exit_code}.") if run.exit_code else None
