"""The task records that `import` receives and `export` writes, and the keys that identify a task across boards."""

import re
from datetime import UTC, date, datetime
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AwareDatetime, BaseModel, ConfigDict, Field, model_validator
from sqlalchemy import bindparam, select

from crewboard.models.core.enums import Priority, Status, TaskKind
from crewboard.models.core.field_types import (
    MAX_ID,
    DelimitedList,
    Name,
    NonEmptyText,
    Tag,
    Text,
    Title,
    View,
    sanitize_json,
)
from crewboard.models.store import Statement, Transaction
from crewboard.models.tables.system import Event
from crewboard.models.tables.tasks import TASK, ImportRecord, Task
from crewboard.models.tasks import details
from crewboard.models.tasks.views import AnswerView, AttemptView, CommentView, TaskView

# Small enough that no other write waits long for one batch.
IMPORT_BATCH_SIZE = 200
MAX_IMPORTED_PREREQUISITES = 1000
MAX_HISTORY_PART_SIZE = 500
MAX_FINGERPRINT_HASHES = 8
VALID_YEARS = range(1971, 3000)

EXPORT_FORMAT = "crewboard"
EXPORT_VERSION = 2
_EXPORT_PAGE_SIZE = 200

_SELECT_TASKS_AFTER = Statement[Task](
    select(TASK).where(TASK.c.id > bindparam("after")).order_by(TASK.c.id).limit(_EXPORT_PAGE_SIZE)
)
_NATIVE_KEY_PATTERN = re.compile(r"crewboard:([0-9]{1,10}):")


def _validate_year(value: date) -> date:
    if value.year not in VALID_YEARS:
        raise ValueError(f"the year {value.year} is out of range")
    return value.astimezone(UTC) if isinstance(value, datetime) else value


ImportedTimestamp = Annotated[AwareDatetime, AfterValidator(_validate_year)]
ImportedDate = Annotated[date, AfterValidator(_validate_year)]
ImportKey = Title


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class ImportedComment(_StrictModel):
    actor: Title
    at: ImportedTimestamp | None = None
    text: NonEmptyText


class ImportedAttempt(AttemptView):
    started_at: ImportedTimestamp
    reported_at: ImportedTimestamp | None = None
    ended_at: ImportedTimestamp | None = None

    @model_validator(mode="before")
    @classmethod
    def _sanitize_input(cls, value: Any) -> Any:
        return sanitize_json(value)


class TaskFingerprint(_StrictModel):
    """Identifies a task from a tracker whose keys can change.

    Two tasks with the same `source` are equal if they share a hash in each field.
    """

    # Hashes of the backlog that contains the task.
    backlog: list[ImportKey] = Field(max_length=MAX_FINGERPRINT_HASHES)
    # A hash of the task's whole text, followed by a hash of each part.
    words: list[ImportKey] = Field(min_length=1, max_length=MAX_FINGERPRINT_HASHES)


class ImportedTask(_StrictModel):
    key: ImportKey
    # The human-readable reference, such as "beads bd-12".
    source: Title
    fingerprint: TaskFingerprint | None = None
    kind: TaskKind = TaskKind.SLICE
    title: Title
    status: Literal[Status.PROPOSED, Status.COMPLETED, Status.CANCELLED] = Status.PROPOSED
    priority: Priority = Priority.NORMAL
    story: ImportKey | None = None
    project: Name | None = None
    tags: DelimitedList[Tag] = []
    plan: Text = ""
    acceptance: Text = ""
    due: ImportedTimestamp | ImportedDate | None = None
    created_at: ImportedTimestamp | None = None
    closed_at: ImportedTimestamp | None = None
    had_commands: bool = False
    # A long history is sent in parts. From each part after the first, only the comments and attempts are read.
    part: int = Field(0, ge=0)
    comments: list[ImportedComment] = Field([], max_length=MAX_HISTORY_PART_SIZE)
    attempts: list[ImportedAttempt] = Field([], max_length=MAX_HISTORY_PART_SIZE)


class TaskLink(_StrictModel):
    """The prerequisites of a task. Sent after all tasks are imported, and completes the task's import."""

    key: ImportKey
    after: list[ImportKey] = Field([], max_length=MAX_IMPORTED_PREREQUISITES)


class ExportedTask(TaskView):
    key: str
    closed_at: datetime | None
    # An earlier import removed the task's checks or command.
    had_commands: bool
    after: list[int]
    attempts: list[AttemptView]
    answers: list[AnswerView]
    comments: list[CommentView]


class ExportPage(View):
    items: list[ExportedTask]


def get_task_key(tx: Transaction, task: Task) -> str:
    import_record = tx.get_row(ImportRecord, task_id=task.id)
    return import_record.key if import_record else _format_native_key(task)


def find_task_by_key(tx: Transaction, key: str) -> Task | None:
    """Return the task that was imported under `key`, or that this board exported under it."""
    if import_record := tx.get_row(ImportRecord, key=key):
        return tx.get_row(Task, id=import_record.task_id)
    match = _NATIVE_KEY_PATTERN.match(key)
    task = tx.get_row(Task, id=int(match[1])) if match and int(match[1]) <= MAX_ID else None
    return task if task and _format_native_key(task) == key else None


def find_record_by_fingerprint(tx: Transaction, imported_task: ImportedTask) -> ImportRecord | None:
    """Return the record of the same task under another key, after a rewording or a backlog rename."""
    if imported_task.fingerprint is None:
        return None
    for import_record in tx.find_rows(ImportRecord, source=imported_task.source):
        if all(
            set(hashes) & set((import_record.fingerprint or {}).get(field_name, ()))
            for field_name, hashes in imported_task.fingerprint
        ):
            return import_record
    return None


def build_identity_columns(imported_task: ImportedTask) -> dict[str, object]:
    """Return the columns by which the next import identifies `imported_task`."""
    columns: dict[str, object] = {"key": imported_task.key}
    if imported_task.fingerprint:
        columns |= {"source": imported_task.source, "fingerprint": imported_task.fingerprint.model_dump()}
    return columns


def export_tasks(tx: Transaction, after_id: int) -> ExportPage:
    return ExportPage(
        items=[_export_task(tx, task) for task in tx.fetch_rows(_SELECT_TASKS_AFTER, after=after_id)]
    )


def _format_native_key(task: Task) -> str:
    return f"crewboard:{task.id}:{task.created_at:%Y%m%dT%H%M%S.%f}"


def _export_task(tx: Transaction, task: Task) -> ExportedTask:
    brief = details.build_task_brief(tx, task)
    return ExportedTask.from_row(
        task,
        key=get_task_key(tx, task),
        had_commands=tx.get_row(ImportRecord, task_id=task.id, had_commands=True) is not None,
        after=brief.after,
        attempts=brief.attempts,
        answers=brief.answers,
        # A brief contains only the latest comments.
        comments=[
            CommentView.from_row(event)
            for event in tx.find_rows(Event, task_id=task.id, type="task:commented")
        ],
    )
