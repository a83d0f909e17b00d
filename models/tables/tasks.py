"""Tables for tasks and their related rows. Members are referenced by name, which is never reassigned."""

from datetime import datetime
from typing import Any

from sqlalchemy import Index
from sqlmodel import Field

from crewboard.models.core.enums import AttemptOutcome, Priority, Status, TaskAction, TaskKind, VerdictBasis
from crewboard.models.tables.base import (
    NEVER_REUSE_IDS,
    TableRow,
    get_table,
    make_c_collated_column,
    make_enum_column,
    make_json_column,
    make_ordinal_column,
    make_partial_index,
)

_TASK_ORDER_COLUMNS = (
    "kind",
    "status",
    "held",
    "waiting_on",
    "priority",
    "id",
    "reserved_for",
    "run",
    "project",
)
# To use such a partial index, a query repeats its condition. With a bare `status = 'proposed'`, SQLite would replan
# every query that has `status = ?` on each execution, in case the index applied.
IS_PROPOSED_SQL = "(status = 'proposed') IS TRUE"
IS_IMPORTED_SQL = "(basis = 'imported') IS TRUE"


class Task(TableRow, table=True):
    __table_args__ = (
        # Covers the claim query, and the counts for the board and for lists.
        Index("ix_task_order", *_TASK_ORDER_COLUMNS),
        make_partial_index(
            "ix_task_run", "run IS NOT NULL", "kind", "status", "held", "waiting_on", "priority", "id"
        ),
        make_partial_index("ix_task_proposed", IS_PROPOSED_SQL, "created_by"),
        # The bot's agents search for work whenever a slice becomes claimable, and claim only slices with a project.
        make_partial_index("ix_task_project", "project IS NOT NULL", *_TASK_ORDER_COLUMNS),
        make_partial_index("ix_task_pending_action", "pending_action IS NOT NULL", "pending_action"),
        make_partial_index("ix_task_story", "story_id IS NOT NULL", "story_id", "status"),
        make_partial_index("ix_task_assignee", "assignee IS NOT NULL", "assignee", "status"),
        make_partial_index("ix_task_reserved", "reserved_for IS NOT NULL", "reserved_for"),
        make_partial_index("ix_task_expires", "expires_at IS NOT NULL", "expires_at"),
        make_partial_index("ix_task_remind", "remind_at IS NOT NULL", "remind_at"),
        make_partial_index("ix_task_due", "due IS NOT NULL", "status", "due"),
        make_partial_index("ix_task_imported", IS_IMPORTED_SQL, "kind", "status", "closed_at", "basis"),
        make_partial_index("ix_task_closed", "closed_at IS NOT NULL", "kind", "status", "closed_at"),
        NEVER_REUSE_IDS,
    )

    id: int = Field(primary_key=True)
    kind: TaskKind = make_enum_column(TaskKind)
    status: Status = make_enum_column(Status)
    priority: Priority = make_ordinal_column(Priority)
    title: str
    story_id: int | None = Field(None, foreign_key="task.id")
    tags: list[str] = make_json_column(default=[])
    due: datetime | None = None
    created_by: str
    created_at: datetime
    status_since: datetime
    closed_at: datetime | None = None

    assignee: str | None = None
    reserved_for: str | None = None
    # When the current reservation, lease or review expires, and when to send a reminder.
    expires_at: datetime | None = None
    remind_at: datetime | None = None
    # The number of prerequisites that have not completed.
    waiting_on: int = 0
    # The task's plan is shelved, or is queued and not yet active.
    held: bool = False

    # The number of the latest attempt, and how many attempts of the current attempt set are used.
    attempt: int = 0
    attempts_used: int = 0
    # The last attempt before the current attempt set. `attempts_used` cannot determine it, since one attempt may fail
    # to land twice.
    attempts_reset_after: int = 0
    agent_granted_attempts: bool = False
    stale_reviews: int = 0
    # Why the task stopped, and the status to resume at.
    reason: str | None = None
    resumes_at: Status | None = make_enum_column(Status, default=None)
    commit: str | None = None
    basis: VerdictBasis | None = make_enum_column(VerdictBasis, default=None)

    project: str | None = None
    # The working directory for the commands of a slice without a project.
    cwd: str | None = None
    proves: list[str] = make_json_column(default=[])
    keeps: list[str] = make_json_column(default=[])
    protect: list[str] = make_json_column(default=[])
    run: str | None = None
    # For a slice without a project: whether every `proves` command failed at claim time.
    failed_at_claim: bool = False
    # The next automatic step. `generation` increases whenever it changes, so that a stale result can be discarded.
    pending_action: TaskAction | None = make_enum_column(TaskAction, default=None)
    generation: int = 0
    # The number of consecutive infrastructure errors.
    consecutive_error_count: int = 0
    # The known cost of the bot's agent runs for this task, and the number of runs that reported no cost.
    cost_usd: float | None = None
    unpriced_runs: int = 0

    # A story's progress. Neither count includes cancelled slices.
    slices_total: int = 0
    slices_done: int = 0
    # Whether the story is a plan.
    planned: bool = False

    # Declared last, so that SQLite reads the other columns without scanning past long text.
    acceptance: str = ""
    plan: str = ""


class Attempt(TableRow, table=True):
    __table_args__ = (make_partial_index("ix_attempt_commit", '"commit" IS NOT NULL', "commit"),)

    task_id: int = Field(primary_key=True, foreign_key="task.id")
    number: int = Field(primary_key=True)
    worker: str
    started_at: datetime
    reported_at: datetime | None = None
    ended_at: datetime | None = None
    outcome: AttemptOutcome | None = make_enum_column(AttemptOutcome, default=None)
    ended_by: str | None = None
    basis: VerdictBasis | None = make_enum_column(VerdictBasis, default=None)
    commit: str | None = None
    cost_usd: float | None = None
    unpriced_runs: int = 0
    # The duration of the agent's run and, in a competition, its assigned approach.
    seconds: float | None = None
    approach: str | None = None
    note: str | None = None
    proof: dict[str, Any] | None = make_json_column(default=None)
    evidence: str | None = None


class Dependency(TableRow, table=True):
    __table_args__ = (Index("ix_dependency_after", "after_id"),)

    task_id: int = Field(primary_key=True, foreign_key="task.id")
    after_id: int = Field(primary_key=True, foreign_key="task.id")


class SearchWord(TableRow, table=True):
    __tablename__ = "search_word"
    __table_args__ = ({"sqlite_with_rowid": False},)

    # Whether the task is closed. First in the key, so that a search of open tasks reads no closed ones.
    closed: bool = Field(primary_key=True)
    word: str = make_c_collated_column(primary_key=True)
    task_id: int = Field(primary_key=True)


class ClosedTaskCounter(TableRow, table=True):
    __tablename__ = "closed_task_counter"
    __table_args__ = ({"sqlite_with_rowid": False},)

    kind: TaskKind = make_enum_column(TaskKind, primary_key=True)
    status: Status = make_enum_column(Status, primary_key=True)
    task_count: int


class Recurrence(TableRow, table=True):
    __table_args__ = (NEVER_REUSE_IDS,)

    id: int = Field(primary_key=True)
    every: str
    # The latest slice, which is copied to create the next.
    task_id: int = Field(foreign_key="task.id", unique=True)
    created_by: str
    created_at: datetime
    # The key and due time of the latest processed occurrence.
    schedule_key: str
    last_due_at: datetime
    created_count: int = 1
    skipped: int = 0
    stopped: bool = False


class DueReminder(TableRow, table=True):
    """The latest reminder sent for a task. It applies only to the due date `due`."""

    __tablename__ = "due_reminder"

    task_id: int = Field(primary_key=True, foreign_key="task.id")
    due: datetime
    overdue: bool


class ImportRecord(TableRow, table=True):
    """The origin of an imported task, which makes a repeated import idempotent."""

    __tablename__ = "import_record"
    __table_args__ = (make_partial_index("ix_import_record_source", "source IS NOT NULL", "source"),)

    # Identifies the task in its source tracker.
    key: str = Field(primary_key=True)
    task_id: int = Field(foreign_key="task.id", unique=True)
    at: datetime = Field(index=True)
    # The number of history parts received, and whether all parts and prerequisites have been imported.
    part_count: int = 1
    is_complete: bool = False
    # The task had checks or a command, which were imported only as a comment.
    had_commands: bool = False
    # Used to identify the task if its key changes.
    source: str | None = None
    fingerprint: dict[str, list[str]] | None = make_json_column(default=None)


TASK = get_table(Task)
ATTEMPT = get_table(Attempt)
DEPENDENCY = get_table(Dependency)
SEARCH_WORD = get_table(SearchWord)
CLOSED_TASK_COUNTER = get_table(ClosedTaskCounter)
DUE_REMINDER = get_table(DueReminder)
IMPORT_RECORD = get_table(ImportRecord)
