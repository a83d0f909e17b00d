"""Tables for jobs: every activity that has a log."""

from datetime import datetime
from enum import StrEnum
from typing import Any

from sqlalchemy import Index
from sqlmodel import Field

from crewboard.models.tables.base import (
    NEVER_REUSE_IDS,
    TableRow,
    get_table,
    make_bigint_column,
    make_enum_column,
    make_json_column,
    make_partial_index,
)


class Lane(StrEnum):
    """The category of a job. Each lane has its own slots, so no lane can starve another."""

    COMMAND = "command"
    AGENT = "agent"
    CHECK = "check"
    LANDING = "landing"
    # A queue's run, which has an id and a log but no process and no slot.
    RUN = "run"
    # An agent on a remote worker, which owns the process and the slots.
    REMOTE = "remote"


# The logs of these lanes are rows in the store, and no local runner starts or adopts their jobs.
LANES_WITHOUT_PROCESS = (Lane.RUN, Lane.REMOTE)


class JobStatus(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    RETRYING = "retrying"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"


UNFINISHED_JOB_STATUSES = (JobStatus.RUNNING, JobStatus.PENDING, JobStatus.RETRYING)
FINISHED_JOB_STATUSES = (JobStatus.COMPLETED, JobStatus.FAILED, JobStatus.CANCELLED)


class JobOutcome(StrEnum):
    """The result of a try."""

    EXITED = "exited"
    # Terminated by a signal that the bot did not send.
    SIGNALLED = "signalled"
    TIMED_OUT = "timed_out"
    SILENT = "silent"
    STOPPED = "stopped"
    COULD_NOT_START = "could_not_start"
    # The machine went down, or the job's shim was killed. The result is unknown.
    INTERRUPTED = "interrupted"


class Job(TableRow, table=True):
    __table_args__ = (
        Index("ix_job_order", "status", "lane", "id"),
        make_partial_index("ix_job_task", "task_id IS NOT NULL", "task_id"),
        make_partial_index("ix_job_retry", "retry_at IS NOT NULL", "retry_at"),
        make_partial_index("ix_job_finished", "finished_at IS NOT NULL", "has_log", "finished_at"),
        NEVER_REUSE_IDS,
    )

    id: int = Field(primary_key=True)
    # Part of the job's directory name, so that files of another store's job with the same id are never used.
    salt: str
    lane: Lane = make_enum_column(Lane)
    status: JobStatus = make_enum_column(JobStatus)
    task_id: int | None = None
    attempt: int | None = None
    created_by: str
    created_at: datetime
    # The member to notify in chat when the job finishes.
    notify_member: str | None = None

    max_retries: int = 0
    retries: int = 0
    retry_at: datetime | None = None
    timeout_seconds: float | None = None
    silence_seconds: float | None = None
    stop_requested_by: str | None = None

    # The number of tries so far, followed by the columns of the latest try.
    tries: int = 0
    host: str | None = None
    pid: int | None = None
    started_at: datetime | None = None
    ended_at: datetime | None = None
    outcome: JobOutcome | None = make_enum_column(JobOutcome, default=None)
    exit_code: int | None = None
    signal: int | None = None
    error: str | None = None

    finished_at: datetime | None = None
    has_log: bool = True

    label: str | None = None
    cwd: str | None = None
    earlier_tries: list[dict[str, Any]] | None = make_json_column(default=None)
    wrapper: list[str] | None = make_json_column(default=None)
    # These may contain secrets. They are never shown, and are erased once no further try can need them.
    env: dict[str, str] | None = make_json_column(default=None)
    stdin_file: str | None = None
    stdin_text: str | None = None
    meta: dict[str, Any] | None = make_json_column(default=None)
    command: str


class JobCounter(TableRow, table=True):
    """The number of jobs per lane and status. Counting rows would slow down as jobs accumulate."""

    __tablename__ = "job_counter"

    lane: Lane = make_enum_column(Lane, primary_key=True)
    status: JobStatus = make_enum_column(JobStatus, primary_key=True)
    job_count: int


class JobLine(TableRow, table=True):
    """A log line of a job without a process. It is committed with the change that it describes."""

    __tablename__ = "job_line"

    job_id: int = Field(primary_key=True, foreign_key="job.id", ondelete="CASCADE")
    number: int = Field(primary_key=True)
    at: datetime
    text: str


class DiscardedLog(TableRow, table=True):
    """A job directory that awaits deletion by the host that stores it."""

    __tablename__ = "discarded_log"

    directory_name: str = Field(primary_key=True)
    host: str | None = None


class SharedOutput(TableRow, table=True):
    """A chunk of the tail of a job's log, for the processes that do not have the log files."""

    __tablename__ = "shared_output"

    job_id: int = Field(primary_key=True, foreign_key="job.id", ondelete="CASCADE")
    number: int = Field(primary_key=True)
    # Byte offsets in the try's output.
    start: int = make_bigint_column(primary_key=True)
    end: int = make_bigint_column()
    received_at: float | None = None
    data: bytes


DISCARDED_LOG = get_table(DiscardedLog)
JOB = get_table(Job)
JOB_COUNTER = get_table(JobCounter)
JOB_LINE = get_table(JobLine)
SHARED_OUTPUT = get_table(SharedOutput)
