"""The enums and constants shared by the whole board."""

from dataclasses import dataclass
from enum import StrEnum

OWNER_NAME = "owner"


class TaskKind(StrEnum):
    STORY = "story"
    SLICE = "slice"


class Status(StrEnum):
    PROPOSED = "proposed"
    PENDING = "pending"
    IN_PROGRESS = "in_progress"
    REVIEW = "review"
    LANDING = "landing"
    BLOCKED = "blocked"
    ERRORED = "errored"
    UNMERGED = "unmerged"
    COMPLETED = "completed"
    CANCELLED = "cancelled"

    @property
    def phrase(self) -> str:
        """The status as a predicate that follows "is", such as "in review"."""
        return "in review" if self is Status.REVIEW else self.replace("_", " ")


CLOSED_STATUSES = (Status.COMPLETED, Status.CANCELLED)
STOPPED_STATUSES = (Status.BLOCKED, Status.ERRORED, Status.UNMERGED)
OPEN_STATUSES = tuple(status for status in Status if status not in CLOSED_STATUSES)


class Priority(StrEnum):
    """A task's priority. Members are declared highest first, which is the store's sort order."""

    URGENT = "urgent"
    HIGH = "high"
    NORMAL = "normal"
    LOW = "low"


class Role(StrEnum):
    WORKER = "worker"
    ORCHESTRATOR = "orchestrator"
    OWNER = "owner"

    def has_permissions_of(self, other: Role) -> bool:
        return _ROLE_ORDER.index(self) >= _ROLE_ORDER.index(other)


_ROLE_ORDER = tuple(Role)


class AttemptOutcome(StrEnum):
    """The result of an attempt."""

    APPROVED = "approved"
    REJECTED = "rejected"
    # The command or agent failed before it produced a report.
    FAILED = "failed"
    # The agent hit a quota or an authentication error. Does not count toward the slice's attempt limit.
    DEFERRED = "deferred"
    # Outcomes of a candidate in a competition.
    WON = "won"
    LOST = "lost"
    STALE = "stale"
    UNCLAIMED = "unclaimed"
    EXPIRED = "expired"
    CANCELLED = "cancelled"


class VerdictBasis(StrEnum):
    """The evidence or authority that a verdict is based on."""

    CHECKS = "checks"
    PERSON = "person"
    AGENT = "agent"
    OVERRIDE = "override"
    # Imported as completed from another tracker or board, and not verified on this board.
    IMPORTED = "imported"


class TaskAction(StrEnum):
    """The next automatic step of a task. A task has at most one."""

    # Check at claim time that the `proves` of a slice without a project fail.
    BASELINE = "baseline"
    RUN = "run"
    COMPETE = "compete"
    PROVE = "prove"
    LAND = "land"
    PLAN = "plan"
    REVIEW = "review"


# These wait for an agent whose role has the same name. The verification pipeline executes the others.
AGENT_ACTIONS = (TaskAction.PLAN, TaskAction.REVIEW)
PIPELINE_ACTIONS = tuple(action for action in TaskAction if action not in AGENT_ACTIONS)


class PassName(StrEnum):
    MORNING = "morning"
    EVENING = "evening"
    SWEEP = "sweep"
    DIGEST = "digest"
    SELF_CHECK = "self-check"


@dataclass(frozen=True, slots=True)
class Actor:
    """The identity that a change is attributed to."""

    name: str
    role: Role
    is_agent: bool

    @property
    def can_orchestrate(self) -> bool:
        return self.role is not Role.WORKER


BOT_ACTOR = Actor("crewboard", Role.ORCHESTRATOR, is_agent=True)
# The assignees of `run` slices and of slices in a competition. Their names are not valid member names.
RUNNER_ACTOR = Actor("crewboard:run", Role.WORKER, is_agent=True)
COMPETITION_ACTOR = Actor("crewboard:compete", Role.WORKER, is_agent=True)
