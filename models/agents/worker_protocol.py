"""Messages between a remote worker and the bot. Both run the same version, so none needs backward compatibility."""

from typing import Annotated

from pydantic import Field

from crewboard.models.agents.runs import AgentUnavailable, RunUsage
from crewboard.models.agents.work_results import WorkResult, WorkSpec
from crewboard.models.core.field_types import MAX_ID, MAX_LIST_LENGTH, Name, Text, Title, View
from crewboard.models.settings.schema import AgentKind
from crewboard.models.tables.jobs import JobOutcome

LOG_LINE_BATCH_SIZE = 2000

RunId = Annotated[int, Field(ge=1, le=MAX_ID)]
RunIds = Annotated[list[RunId], Field(max_length=10_000)]
_ExitCode = Annotated[int, Field(ge=0, le=255)]


class AgentCapacity(View):
    """One of a worker's agents and its slot count."""

    name: Name
    kind: AgentKind
    slots: int = Field(ge=1, le=200)


class RegisterRequest(View):
    """A worker's identity and capabilities."""

    instance: Title
    home_id: Title
    host: Title
    projects: list[Name] = Field(max_length=MAX_LIST_LENGTH)
    agents: list[AgentCapacity] = Field(min_length=1, max_length=MAX_LIST_LENGTH)


class RegisterResponse(View):
    name: str
    # The worker's projects that the bot also has.
    projects: list[str]
    # The worker is marked lost after this long without a request.
    lease_seconds: float
    # Why any of the worker's agents currently gets no assignments.
    warnings: list[str]


class Assignment(View):
    run: int
    job: int
    salt: str
    agent: str
    budget_usd: float
    work_spec: WorkSpec
    # The bot's setup command, used if the worker's settings define none.
    setup: str | None
    branch: str = ""
    # The tip of the branch on which the bot lands work. None if that branch is on the remote.
    base: str | None = None


class PollResponse(View):
    assignments: list[Assignment]
    # The runs whose agents must stop.
    stop: list[int]
    lease_seconds: float


class StartRunResponse(View):
    """Whether an agent may start."""

    granted: bool


class LogPosition(View):
    position: int


class ExitStatus(View):
    outcome: JobOutcome
    exit_code: _ExitCode | None = None
    signal: _ExitCode | None = None


class RunResult(View):
    """The result of a run. At most one of its three error fields is set."""

    exit: ExitStatus | None = None
    usage: RunUsage = RunUsage()
    work: WorkResult | None = None
    # An infrastructure error: the tools or the machine failed.
    infrastructure_error: Text | None = None
    unavailability: AgentUnavailable | None = None
    # Why the worker stopped the agent. This counts against neither the agent nor the slice.
    interruption: Text | None = None

    @property
    def error_message(self) -> str | None:
        if self.unavailability:
            return self.unavailability.detail
        return self.infrastructure_error or self.interruption


class EmptyResponse(View):
    pass
