"""Recurring tasks, which create a slice for each occurrence, and due date reminders."""

from datetime import datetime, timedelta

from sqlalchemy import bindparam, exists, select

from crewboard.models.core import schedules
from crewboard.models.core.enums import BOT_ACTOR, CLOSED_STATUSES, OPEN_STATUSES, Actor, Role, Status
from crewboard.models.core.errors import InvalidInputError, NotFoundError
from crewboard.models.core.schedules import Schedule
from crewboard.models.members import members
from crewboard.models.members.members import require_role
from crewboard.models.messages import outbox
from crewboard.models.store import Statement, Transaction
from crewboard.models.system import events
from crewboard.models.tables.tasks import DUE_REMINDER, TASK, DueReminder, Recurrence, Task
from crewboard.models.tasks import edits, records
from crewboard.models.tasks.views import RecurrenceView, TaskSummary
from crewboard.models.verification import checks

_ACCEPTED_STATUSES = tuple(status for status in OPEN_STATUSES if status is not Status.PROPOSED)

_TASKS_NEAR_DUE_DATE = Statement[tuple[int, datetime, datetime]](
    select(TASK.c.id, TASK.c.created_at, TASK.c.due)
    .where(
        TASK.c.status.in_(_ACCEPTED_STATUSES),
        TASK.c.due <= bindparam("warning_end"),
        ~exists().where(
            DUE_REMINDER.c.task_id == TASK.c.id,
            DUE_REMINDER.c.due == TASK.c.due,
            DUE_REMINDER.c.overdue | (TASK.c.due > bindparam("now")),
        ),
    )
    .order_by(TASK.c.due)
)

RECURRENCE_TOPIC = "recurrence"
MAX_RECURRENCES = 500

_COPIED_FIELDS = ("priority", "plan", "acceptance", "tags", *checks.CHECK_FIELDS)
# Larger than any daylight saving or timezone change: an occurrence this far ahead was recorded with a wrong clock.
_MAX_CLOCK_SKEW = timedelta(days=2)


def start_recurrence(tx: Transaction, actor: Actor, task: Task, every: str) -> None:
    """Make the newly added `task` the first of a recurring series."""
    require_role(actor, Role.ORCHESTRATOR, "make a task recur")
    if task.story_id:
        raise InvalidInputError("A story with a recurring slice would never be done.", "Omit the story.")
    if len(list_active_recurrences(tx)) >= MAX_RECURRENCES:
        raise InvalidInputError(
            f"There are {MAX_RECURRENCES} recurring tasks, which is the limit.", "See `recurring list`."
        )
    try:
        schedule = schedules.parse_recurrence_rule(every, tx.now)
        occurrence = schedule.get_latest_occurrence(tx.now, tx.settings.timezone)
    except ValueError as error:
        raise InvalidInputError(f"Bad every: {error}.", "In a cron line, Sunday is 0 or 7.") from None
    row = tx.insert_row_returning(
        Recurrence,
        every=every.strip("\"'“”").removeprefix("every "),
        task_id=task.id,
        created_by=actor.name,
        created_at=tx.now,
        schedule_key=occurrence.key,
        last_due_at=occurrence.due_at,
    )
    events.record_event(tx, actor, f"{RECURRENCE_TOPIC}:started", task.id, text=every, recurrence=row.id)


def stop_recurrence(tx: Transaction, actor: Actor, recurrence_id: int) -> Recurrence:
    require_role(actor, Role.ORCHESTRATOR, "stop a recurring task")
    if not (row := tx.get_row(Recurrence, id=recurrence_id)):
        raise NotFoundError(f"There is no recurring task r{recurrence_id}.", "`recurring list` shows them.")
    if not row.stopped:
        events.record_event(tx, actor, f"{RECURRENCE_TOPIC}:stopped", row.task_id, recurrence=row.id)
    return tx.update_rows_returning(Recurrence, {"id": row.id}, stopped=True)[0]


def list_active_recurrences(tx: Transaction) -> list[Recurrence]:
    return tx.find_rows(Recurrence, stopped=False)


def build_recurrence_view(tx: Transaction, row: Recurrence) -> RecurrenceView:
    return RecurrenceView.from_row(
        row,
        id=f"r{row.id}",
        next_at=None if row.stopped else _parse_schedule(row).get_next_due_time(tx.now, tx.settings.timezone),
        task=TaskSummary.from_row(records.get_task(tx, row.task_id)),
    )


def find_task_recurrence(tx: Transaction, task: Task) -> RecurrenceView | None:
    row = tx.get_row(Recurrence, task_id=task.id, stopped=False)
    return build_recurrence_view(tx, row) if row else None


def list_due_recurrences(tx: Transaction) -> list[int]:
    return [
        row.id
        for row in list_active_recurrences(tx)
        if _is_occurrence_due(tx, row) or _is_recorded_in_future(tx, row)
    ]


def get_next_occurrence_time(tx: Transaction) -> datetime | None:
    active_schedules = map(_parse_schedule, list_active_recurrences(tx))
    due_times = (schedule.get_next_due_time(tx.now, tx.settings.timezone) for schedule in active_schedules)
    return min(due_times, default=None)


def process_recurrence(tx: Transaction, recurrence_id: int) -> None:
    """Process the latest occurrence in the transaction that records it. Several missed ones count as one."""
    row = tx.get_row(Recurrence, id=recurrence_id, stopped=False)
    if not row or not (_is_occurrence_due(tx, row) or _is_recorded_in_future(tx, row)):
        return
    occurrence = _parse_schedule(row).get_latest_occurrence(tx.now, tx.settings.timezone)
    tx.update_rows_returning(
        Recurrence, {"id": row.id}, schedule_key=occurrence.key, last_due_at=occurrence.due_at
    )
    if _is_recorded_in_future(tx, row):
        return
    latest_task = records.get_task(tx, row.task_id)
    if latest_task.status not in CLOSED_STATUSES:
        tx.update_rows_returning(Recurrence, {"id": row.id}, skipped=row.skipped + 1)
        return
    due = None
    if latest_task.due and latest_task.due > latest_task.created_at:
        due = tx.now + (latest_task.due - latest_task.created_at)
    copied_fields = {name: getattr(latest_task, name) for name in _COPIED_FIELDS}
    task = edits.add_slice(tx, BOT_ACTOR, latest_task.title, due=due, **copied_fields)
    row = tx.update_rows_returning(
        Recurrence, {"id": row.id}, task_id=task.id, created_count=row.created_count + 1
    )[0]
    if not task.run:
        outbox.notify_team(tx, "notices/recurred", {"recurrence": build_recurrence_view(tx, row)})


def list_pending_reminders(tx: Transaction) -> list[int]:
    rows = tx.fetch_rows(_TASKS_NEAR_DUE_DATE, now=tx.now, warning_end=tx.now + tx.settings.stale.due_warning)
    return [task_id for task_id, created_at, due in rows if _is_reminder_due(tx, created_at, due)]


def send_due_reminder(tx: Transaction, task_id: int) -> bool:
    """Send a reminder if one is still due. The task may have changed since it was listed."""
    task = records.get_task(tx, task_id)
    if task.status not in _ACCEPTED_STATUSES or not task.due:
        return False
    if not _is_reminder_due(tx, task.created_at, task.due):
        return False
    overdue = task.due <= tx.now
    last_reminder = tx.get_row(DueReminder, task_id=task.id, due=task.due)
    if last_reminder and last_reminder.overdue >= overdue:
        return False
    tx.delete_rows(DueReminder, task_id=task.id)
    tx.insert_row(DueReminder, task_id=task.id, due=task.due, overdue=overdue)
    # Once the task is reported or stopped, its holder can no longer speed it up.
    name = task.assignee if task.status is Status.IN_PROGRESS else task.reserved_for
    holder = members.find_member(tx, name) if name else None
    event = "task:overdue" if overdue else "task:due"
    events.record_event(tx, BOT_ACTOR, event, task.id, addressee=holder.name if holder else None)
    data = {"task": TaskSummary.from_row(task), "overdue": overdue}
    if holder and holder.telegram_id and not holder.unreachable:
        outbox.notify_member(tx, holder.name, "notices/due", data)
    else:
        outbox.notify_team(tx, "notices/due", data)
    return True


def _parse_schedule(row: Recurrence) -> Schedule:
    return schedules.parse_recurrence_rule(row.every, row.created_at)


def _is_occurrence_due(tx: Transaction, row: Recurrence) -> bool:
    return _parse_schedule(row).get_latest_occurrence(tx.now, tx.settings.timezone).key > row.schedule_key


def _is_recorded_in_future(tx: Transaction, row: Recurrence) -> bool:
    return row.last_due_at > tx.now + _MAX_CLOCK_SKEW


def _is_reminder_due(tx: Transaction, created_at: datetime, due: datetime) -> bool:
    """Return whether to remind now. A task with a short deadline is reminded halfway, not as soon as it is added."""
    return tx.now >= due - min(tx.settings.stale.due_warning, abs(due - created_at) / 2)
