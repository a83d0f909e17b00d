"""The input and output types of all adapters."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from pathlib import Path

from crewboard.models.settings.schema import AgentRole, AgentSettings

_ENTER_EMPTY_DIRECTORY_SCRIPT = (
    'empty=$(mktemp -d "$1") && cd "$empty" || exit 126; shift; export PWD; '
    "trap 'rm -rf \"$empty\"' EXIT; trap 'exit 143' TERM"
)


@dataclass(frozen=True)
class Invocation:
    """The parameters of one agent run."""

    agent: AgentSettings
    role: AgentRole
    prompt: str
    working_directory: Path
    budget_usd: float

    @property
    def may_edit(self) -> bool:
        return self.role is AgentRole.WORK

    @property
    def isolated_prompt(self) -> str:
        return f"You start in an empty directory. The files are in {self.working_directory}\n\n{self.prompt}"

    def build_argv(self, program: str, *arguments: str) -> list[str]:
        """Return the command line. The user's `args` come last, where most programs give them precedence."""
        model = [f"--model={self.agent.model}"] if self.agent.model else []
        return [*(self.agent.command or [program]), *arguments, *model, *self.agent.args]

    def wrap_in_empty_directory(self, argv: list[str], setup_command: str = ":") -> list[str]:
        """Wrap `argv` so that it starts in an empty temporary directory.

        Use this for a program that cannot be told to ignore the hooks and configuration of its working directory.
        The directory is a sibling of the checkout, because programs search parent directories and /tmp is
        world-writable. The shell command `setup_command` runs in it first.
        """
        script = f'{_ENTER_EMPTY_DIRECTORY_SCRIPT}; {setup_command} && "$@"'
        return ["sh", "-c", script, "sh", f"{self.working_directory}_XXXXXX", *argv]


@dataclass(frozen=True)
class LaunchSpec:
    argv: list[str]
    # Added to the bot's environment.
    env: dict[str, str] = field(default_factory=dict, repr=False)
    stdin: str = ""
    # gitignore patterns of files that the program creates in the worktree and that must not be committed.
    ignored_artifacts: tuple[str, ...] = ()


class FailureKind(StrEnum):
    # Transient: a quota, a rate limit, an overload or an outage.
    QUOTA = "quota"
    # Requires user action: login, billing, a missing program or rejected arguments.
    ACCESS = "access"
    FAILED = "failed"


@dataclass(frozen=True)
class AgentFailure:
    kind: FailureKind
    detail: str
    reset_at: datetime | None = None


@dataclass(frozen=True)
class ParsedOutput:
    answer: str = ""
    # None if unknown.
    cost_usd: float | None = None
    failure: AgentFailure | None = None


@dataclass(frozen=True)
class FinishedRun:
    """The raw result of one run. `exit_code` is None if the run was stopped or killed."""

    agent: AgentSettings
    output: str
    exit_code: int | None
    now: datetime

    def calculate_cost(self, input_tokens: float | None, output_tokens: float | None) -> float | None:
        """Return the cost at the prices in the agent's settings. Cached tokens are charged in full."""
        input_price, output_price = self.agent.usd_per_million_in, self.agent.usd_per_million_out
        if input_price is None or output_price is None or input_tokens is None or output_tokens is None:
            return None
        return (input_tokens * input_price + output_tokens * output_price) / 1_000_000


@dataclass(frozen=True)
class Adapter:
    build_launch_spec: Callable[[Invocation], LaunchSpec]
    parse_output: Callable[[FinishedRun], ParsedOutput]
