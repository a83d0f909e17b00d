"""Tables for agents: their runs, their availability, and the remote workers that run them."""

from datetime import datetime
from enum import StrEnum
from typing import Any

from sqlalchemy import Index
from sqlmodel import Field

from crewboard.models.settings.schema import AgentRole
from crewboard.models.tables.base import (
    NEVER_REUSE_IDS,
    TableRow,
    get_table,
    make_bigint_column,
    make_enum_column,
    make_json_column,
    make_partial_index,
)


class RunOutcome(StrEnum):
    ANSWERED = "answered"
    # The run failed, timed out, or returned an unusable reply.
    FAILED = "failed"
    # The run hit a quota or an authentication error. Does not count against the task.
    DEFERRED = "deferred"
    # The task changed state during the run, or the machine failed.
    ABORTED = "aborted"


class AgentRun(TableRow, table=True):
    __tablename__ = "agent_run"
    __table_args__ = (
        Index("ix_agent_run_task", "task_id"),
        Index("ix_agent_run_started", "started_at"),
        make_partial_index("ix_agent_run_open", "ended_at IS NULL", "id"),
        NEVER_REUSE_IDS,
    )

    id: int = Field(primary_key=True)
    agent: str
    role: AgentRole = make_enum_column(AgentRole)
    task_id: int = Field(foreign_key="task.id")
    attempt: int
    # The task's generation when the run began. The result is valid only while that is unchanged.
    generation: int
    started_at: datetime
    # None until the run's directory is ready.
    job_id: int | None = None
    token_digest: str | None = None
    # Digests of the JSON objects in the prompt. An object that the agent only echoes is not its reply.
    prompt_json_digests: list[str] = make_json_column(default=[])

    ended_at: datetime | None = None
    outcome: RunOutcome | None = make_enum_column(RunOutcome, default=None)
    seconds: float | None = None
    # None means unknown, not zero.
    cost_usd: float | None = None
    # The amount counted against the budget. While the run is active, its maximum possible cost.
    charged_usd: float
    note: str | None = None

    # The remote worker that executes the run, or None for the bot's own machine.
    worker: str | None = None
    # The amount of output received from the remote worker, as an offset that the worker defines.
    log_position: int = make_bigint_column(default=0)
    # The run was abandoned while its agent was running, and the worker may still report its result and cost.
    awaits_late_result: bool = False


class AgentState(TableRow, table=True):
    __tablename__ = "agent_state"

    name: str = Field(primary_key=True)
    paused_by: str | None = None
    cooldown_until: datetime | None = None
    stopped: bool = False
    # The reason for the cooldown or the stop.
    error: str | None = None
    # Whether the agent has ever reported the cost of a run.
    reports_cost: bool = False


class WorkerPresence(StrEnum):
    CONNECTED = "connected"
    DISCONNECTED = "disconnected"
    # The worker timed out.
    LOST = "lost"


class Worker(TableRow, table=True):
    """A member whose agents run on its own machine, under `crewboard worker`."""

    name: str = Field(primary_key=True, foreign_key="member.name")
    presence: WorkerPresence = make_enum_column(WorkerPresence)
    # Identifiers of the worker's process and of its home directory.
    instance: str
    home_id: str
    host: str
    projects: list[str] = make_json_column()
    agents: list[dict[str, Any]] = make_json_column()
    seen_at: datetime
    # Set while the worker has an open poll request. Only then is it assigned a new run.
    polling_until: datetime | None = None


AGENT_RUN = get_table(AgentRun)
WORKER = get_table(Worker)
