"""The summaries that a member reads: the board, its daily history, and the member's inbox."""

from datetime import UTC, date, datetime, time, timedelta

from sqlalchemy import bindparam, exists, func, or_, select, text

from crewboard.models.agents import budget
from crewboard.models.agents.budget import DailyCostSummary
from crewboard.models.core.enums import STOPPED_STATUSES, Status, TaskKind
from crewboard.models.core.field_types import Page, View
from crewboard.models.store import Statement, Transaction
from crewboard.models.tables.system import EVENT, Event
from crewboard.models.tables.tasks import IS_IMPORTED_SQL, TASK
from crewboard.models.tasks import claims
from crewboard.models.tasks.queries import (
    TaskFilter,
    count_slices_by_status,
    get_task_page,
    list_first_slices,
)
from crewboard.models.tasks.views import TaskSummary

_INBOX_RETENTION = timedelta(days=14)
# A newer event for a slice supersedes older ones, unless it has one of these types.
_NON_SUPERSEDING_EVENT_TYPES = ("task:commented", "task:edited", "task:due", "task:overdue")
_MEMBER_ACTION_EVENT_TYPES = ("task:claimed", "task:reported", "task:unclaimed", "task:blocked")

_later_event = EVENT.alias("later")
_INBOX_ITEMS = Statement[Event](
    select(EVENT, TASK.c.title, TASK.c.status)
    .join(TASK, TASK.c.id == EVENT.c.task_id)
    .where(
        EVENT.c.addressee == bindparam("name"),
        EVENT.c.at >= bindparam("since"),
        TASK.c.status != Status.COMPLETED,
        ~exists().where(
            _later_event.c.task_id == EVENT.c.task_id,
            _later_event.c.id > EVENT.c.id,
            or_(
                (_later_event.c.addressee == bindparam("name"))
                & _later_event.c.type.not_in(_NON_SUPERSEDING_EVENT_TYPES),
                (_later_event.c.actor == bindparam("name"))
                & _later_event.c.type.in_(_MEMBER_ACTION_EVENT_TYPES),
            ),
        ),
    )
    .order_by(EVENT.c.id.desc())
)

BOARD_LIST_LIMIT = 20
_BOARD_FINISHED_LIMIT = 5

_select_completed_count = select(func.count()).where(
    TASK.c.kind == TaskKind.SLICE,
    TASK.c.status == Status.COMPLETED,
    TASK.c.closed_at >= bindparam("start"),
    TASK.c.closed_at < bindparam("end"),
)
# Separate counts, so that each reads only an index. An imported task often has only the date of its import.
_COUNT_COMPLETED = Statement[tuple[int]](_select_completed_count)
_COUNT_IMPORTED = Statement[tuple[int]](_select_completed_count.where(text(IS_IMPORTED_SQL)))

_READY_COUNT = Statement[tuple[int]](select(func.count()).select_from(TASK).where(*claims.READY))


class InboxItem(View):
    task: int
    title: str
    status: Status
    kind: str
    actor: str
    at: datetime
    text: str | None


class DailySummary(DailyCostSummary):
    completed: int


class History(View):
    """Daily summaries, oldest first, in the board's time zone."""

    days: list[DailySummary]


class Board(View):
    """Each list contains only its first few tasks. `counts` covers all slices."""

    counts: dict[Status, int]
    claimable: int
    stopped: list[TaskSummary]
    review: list[TaskSummary]
    in_progress: list[TaskSummary]
    finished: list[TaskSummary]
    stories: Page[TaskSummary]


def get_history(tx: Transaction, day_count: int) -> History:
    def get_day_start(day: date) -> datetime:
        return datetime.combine(day, time.min, tx.settings.timezone).astimezone(UTC)

    def count_completed_slices(day: date) -> int:
        time_range = {"start": get_day_start(day), "end": get_day_start(day + timedelta(days=1))}
        return int(
            tx.fetch_scalar(_COUNT_COMPLETED, **time_range) - tx.fetch_scalar(_COUNT_IMPORTED, **time_range)
        )

    return History(
        days=[
            DailySummary(**dict(costs), completed=count_completed_slices(costs.day))
            for costs in budget.list_daily_costs(tx, day_count)
        ]
    )


def build_board(tx: Transaction) -> Board:
    def list_slices(*statuses: Status, limit: int = BOARD_LIST_LIMIT) -> list[TaskSummary]:
        return list_first_slices(tx, statuses, limit)

    return Board(
        counts=count_slices_by_status(tx),
        claimable=tx.fetch_scalar(_READY_COUNT),
        stopped=list_slices(*STOPPED_STATUSES),
        review=list_slices(Status.REVIEW, Status.LANDING),
        in_progress=list_slices(Status.IN_PROGRESS),
        finished=list_slices(Status.COMPLETED, limit=_BOARD_FINISHED_LIMIT),
        stories=get_task_page(tx, TaskFilter(kind=TaskKind.STORY), BOARD_LIST_LIMIT),
    )


def list_inbox_items(tx: Transaction, name: str, limit: int, offset: int = 0) -> Page[InboxItem]:
    """Return the inbox of `name`, newest first. Reading changes nothing, so a lost response loses no items."""
    rows = tx.fetch_rows(_INBOX_ITEMS, name=name, since=tx.now - _INBOX_RETENTION)
    items = [
        InboxItem.from_row(row, task=row.task_id, kind=row.type.removeprefix("task:"))
        for row in rows[offset : offset + limit]
    ]
    return Page[InboxItem](items=items, total=len(rows))
