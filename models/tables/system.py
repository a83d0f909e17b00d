"""Tables for the bot's own state: events, idempotency records, pass runs, system values and hosts."""

from datetime import datetime
from typing import Any

from sqlalchemy import UniqueConstraint
from sqlmodel import Field

from crewboard.models.core.enums import PassName
from crewboard.models.tables.base import (
    CACHEABLE_TABLE,
    NEVER_REUSE_IDS,
    TableRow,
    get_table,
    make_bigint_column,
    make_c_collated_column,
    make_enum_column,
    make_json_column,
    make_partial_index,
)


class Event(TableRow, table=True):
    __table_args__ = (
        make_partial_index("ix_event_task", "task_id IS NOT NULL", "task_id", "id"),
        make_partial_index("ix_event_addressee", "addressee IS NOT NULL", "addressee", "at"),
        NEVER_REUSE_IDS,
    )

    id: int = make_bigint_column(primary_key=True)
    at: datetime
    type: str
    actor: str
    task_id: int | None = None
    # The member whose inbox shows the event.
    addressee: str | None = None
    data: dict[str, Any] | None = make_json_column(default=None)
    text: str | None = None


class IdempotencyRecord(TableRow, table=True):
    """A record that the request with this idempotency key was executed."""

    __tablename__ = "idempotency_record"

    key: str = Field(primary_key=True)
    at: datetime = Field(index=True)
    fingerprint: str = ""
    result: str | None = None


class PassRun(TableRow, table=True):
    __tablename__ = "pass_run"
    __table_args__ = (
        UniqueConstraint("name", "schedule_key"),
        make_partial_index("ix_pass_run_unfinished", "finished_at IS NULL", "name", "id"),
        NEVER_REUSE_IDS,
    )

    id: int = Field(primary_key=True)
    name: PassName = make_enum_column(PassName)
    # The key of the schedule's occurrence. None if a member requested the run.
    schedule_key: str | None = make_c_collated_column(default=None)
    # The single story that a morning run was requested to split.
    story_id: int | None = None
    requested_at: datetime
    finished_at: datetime | None = None
    counts: dict[str, int] = make_json_column(default={})
    error: str | None = None


class SystemValue(TableRow, table=True):
    """A named board-wide value."""

    __tablename__ = "system_value"
    __table_args__ = (CACHEABLE_TABLE,)

    name: str = Field(primary_key=True)
    value: Any = make_json_column()


class Host(TableRow, table=True):
    """A home directory, and the process that runs in it or last did."""

    name: str = Field(primary_key=True)
    pid: int
    version: str
    started_at: datetime
    # When the process was first detected as disconnected.
    gone_since: datetime | None = None
    # Set once Telegram has responded to the process.
    bot_username: str | None = None
    # A digest of each settings section that must match across processes.
    settings: dict[str, str] = make_json_column(default={})
    # Process-local state: the health of its loops, and the number of workers that wait for a claim there.
    loops: list[dict[str, Any]] = make_json_column(default=[])
    waiting_workers: int = 0
    # Jobs that were abandoned while the process was disconnected. It stops them if it reconnects.
    abandoned_job_ids: list[int] = make_json_column(default=[])


EVENT = get_table(Event)
IDEMPOTENCY_RECORD = get_table(IdempotencyRecord)
PASS_RUN = get_table(PassRun)
