"""Detailed views of one task."""

from typing import Any

from sqlalchemy import ColumnElement, Label, bindparam, exists, select

from crewboard.models.core.enums import TaskKind
from crewboard.models.messages import escalations
from crewboard.models.store import Statement, Transaction
from crewboard.models.tables.base import TableRow, get_table
from crewboard.models.tables.messages import Escalation
from crewboard.models.tables.system import EVENT, Event
from crewboard.models.tables.tasks import Dependency, Recurrence, Task
from crewboard.models.tasks import attempts, dependencies, records, recurrences
from crewboard.models.tasks.views import (
    AnswerView,
    CommentView,
    EventView,
    TaskBrief,
    TaskDetail,
    TaskSummary,
    TaskView,
)

_MAX_EVENTS = 200

_latest_events_query = select(EVENT).where(EVENT.c.task_id == bindparam("task")).order_by(EVENT.c.id.desc())
_EVENTS = Statement[Event](_latest_events_query.limit(_MAX_EVENTS))
_is_comment = EVENT.c.type == "task:commented"
_COMMENTS = Statement[Event](_latest_events_query.where(_is_comment).limit(_MAX_EVENTS))


def _build_exists_column(model: type[TableRow], *conditions: ColumnElement[bool]) -> Label[bool]:
    table = get_table(model)
    return exists().where(table.c.task_id == bindparam("task"), *conditions).label(table.name)


# Most tasks have none of these rows, which a single query establishes.
_RELATED_ROW_FLAGS = Statement[tuple[bool, bool, bool, bool]](
    select(
        _build_exists_column(Recurrence),
        _build_exists_column(Dependency),
        _build_exists_column(Escalation),
        _build_exists_column(Event, _is_comment),
    )
)


def build_task_brief(tx: Transaction, task: Task) -> TaskBrief:
    return TaskBrief.from_row(task, **_load_related_fields(tx, task))


def build_new_task_brief(task: Task) -> TaskBrief:
    """Return the brief of a slice that was just added without a story, prerequisites or a recurrence."""
    return TaskBrief.from_row(task, attempts=[], after=[], story=None, answers=[], comments=[])


def build_task_detail(tx: Transaction, task: Task) -> TaskDetail:
    escalation = escalations.find_open_escalation(tx, escalations.format_task_subject(task.id))
    slices = tx.find_rows(Task, story_id=task.id) if task.kind is TaskKind.STORY else []
    return TaskDetail.from_row(
        task,
        **_load_related_fields(tx, task),
        events=[EventView.from_row(event) for event in reversed(tx.fetch_rows(_EVENTS, task=task.id))],
        slices=[TaskSummary.from_row(slice_task) for slice_task in slices],
        escalation=escalation and f"e{escalation.id}",
    )


def _load_related_fields(tx: Transaction, task: Task) -> dict[str, Any]:
    [flags] = tx.fetch_rows(_RELATED_ROW_FLAGS, task=task.id)
    has_recurrence, has_prerequisites, has_escalations, has_comments = flags
    task_escalations = tx.find_rows(Escalation, task_id=task.id) if has_escalations else []
    comments = tx.fetch_rows(_COMMENTS, task=task.id) if has_comments else []
    return {
        "attempts": attempts.list_attempt_views(tx, task.id) if task.attempt else [],
        "recurrence": recurrences.find_task_recurrence(tx, task) if has_recurrence else None,
        "after": dependencies.list_prerequisite_ids(tx, task) if has_prerequisites else [],
        "story": task.story_id and TaskView.from_row(records.get_task(tx, task.story_id)),
        "answers": [
            AnswerView(at=row.closed_at, actor=row.answered_by, text=row.answer, question=row.text)
            for row in task_escalations
            if row.closed_at and row.answered_by and row.answer
        ],
        "comments": [CommentView.from_row(event) for event in reversed(comments)],
    }
