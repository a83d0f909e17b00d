"""Tables for plans and queues."""

from datetime import datetime
from enum import StrEnum

from sqlalchemy import Index
from sqlmodel import Field

from crewboard.models.tables.base import (
    TableRow,
    get_table,
    make_bigint_column,
    make_enum_column,
    make_json_column,
)

DEFAULT_QUEUE = "default"


class PlanLocation(StrEnum):
    POOL = "pool"
    QUEUE = "queue"
    # The plan is invalid, removed or cancelled. Its slices are not claimable.
    SHELF = "shelf"


class Queue(TableRow, table=True):
    name: str = Field(primary_key=True)
    # While this is set, the bot starts a run whenever a plan is ready.
    enabled_at: datetime | None = None
    non_blocking: bool = False
    parallel_run: int = 1
    # The jobs of the current and previous runs. Not foreign keys, since finished jobs can be deleted.
    job_id: int | None = None
    last_job_id: int | None = None
    # The queues that shared a path with this one when it was started.
    overlaps: list[str] = make_json_column(default=[])
    # The key of the queue's status message in chat, and a digest of its content.
    message_key: str | None = None
    message_digest: str | None = None


class Plan(TableRow, table=True):
    __table_args__ = (Index("ix_plan_order", "is_finalized", "queue", "position"),)

    id: int = Field(primary_key=True, foreign_key="task.id")
    name: str
    folded_name: str = Field(unique=True)
    location: PlanLocation = make_enum_column(PlanLocation)
    # The queue that the plan is in, was last in, or joins once it is valid. None means the pool.
    queue: str | None = Field(None, foreign_key="queue.name")
    position: int = 0
    activated_at: datetime | None = None
    # The id of the last event of its slices that was written to the run's log.
    last_logged_event_id: int = make_bigint_column(default=0)
    # The task that this plan corrects.
    fixes: int | None = Field(None, foreign_key="task.id")
    # The story has closed, and all resulting updates are complete.
    is_finalized: bool = False


class PlanSlice(TableRow, table=True):
    """The fields of a slice that a plan file defines, beyond the task's own columns."""

    __tablename__ = "plan_slice"

    task_id: int = Field(primary_key=True, foreign_key="task.id")
    key: str
    reads: list[str] = make_json_column(default=[])
    edits: list[str] = make_json_column(default=[])
    creates: list[str] = make_json_column(default=[])


QUEUE = get_table(Queue)
PLAN = get_table(Plan)
PLAN_SLICE = get_table(PlanSlice)
