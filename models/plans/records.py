"""Queries for plans and their slices."""

from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import Column, String, Table, bindparam, cast, func, select

from crewboard.models.core.enums import CLOSED_STATUSES, OPEN_STATUSES, STOPPED_STATUSES, Status, TaskKind
from crewboard.models.core.errors import PlanNotFoundError, format_suggestion, quote_value
from crewboard.models.core.field_types import MAX_ID
from crewboard.models.store import Statement, Transaction
from crewboard.models.tables.plans import PLAN, PLAN_SLICE, Plan, PlanLocation
from crewboard.models.tables.tasks import DEPENDENCY, TASK


class PlanRow(NamedTuple):
    """A plan's columns, joined with those of its story."""

    id: int
    name: str
    location: PlanLocation
    queue: str | None
    position: int
    activated_at: datetime | None
    last_logged_event_id: int
    fixes: int | None
    is_finalized: bool
    title: str
    status: Status
    project: str | None
    slices_done: int
    slices_total: int
    created_by: str


class PlanSliceRow(NamedTuple):
    """A slice of a plan. If no plan file describes it, `key` is its task number and the paths are None."""

    id: int
    key: str
    reads: list[str] | None
    edits: list[str] | None
    creates: list[str] | None
    status: Status
    reason: str | None
    expires_at: datetime | None
    status_since: datetime


def _get_row_columns(row_type: type[PlanRow | PlanSliceRow], *tables: Table) -> list[Column[Any]]:
    return [next(table.c[name] for table in tables if name in table.c) for name in row_type._fields]


_select_plan_rows = select(*_get_row_columns(PlanRow, PLAN, TASK)).join_from(
    PLAN, TASK, PLAN.c.id == TASK.c.id
)
_is_story = TASK.c.kind == TaskKind.STORY
_SELECT_BY_ID = Statement[PlanRow](_select_plan_rows.where(PLAN.c.id == bindparam("plan")))
_SELECT_OPEN = Statement[PlanRow](
    _select_plan_rows.where(_is_story, TASK.c.status.in_(OPEN_STATUSES)).order_by(PLAN.c.position, PLAN.c.id)
)
_SELECT_QUEUED = Statement[PlanRow](
    _select_plan_rows.where(
        ~PLAN.c.is_finalized,
        PLAN.c.queue == bindparam("queue"),
        PLAN.c.location == PlanLocation.QUEUE,
        TASK.c.status.not_in(CLOSED_STATUSES),
    ).order_by(PLAN.c.position)
)
_SELECT_UNFINALIZED = Statement[PlanRow](
    _select_plan_rows.where(~PLAN.c.is_finalized).order_by(PLAN.c.queue, PLAN.c.position)
)
_SELECT_LANDED = Statement[PlanRow](
    _select_plan_rows.where(
        _is_story,
        TASK.c.status == Status.COMPLETED,
        TASK.c.closed_at > bindparam("since"),
        PLAN.c.queue == bindparam("queue"),
    ).order_by(TASK.c.closed_at)
)
_SELECT_LATEST = Statement[PlanRow](
    _select_plan_rows.order_by(PLAN.c.id.desc()).limit(bindparam("limit")).offset(bindparam("offset"))
)
_COUNT_PLANS = Statement[tuple[int]](select(func.count()).select_from(PLAN))

_slice_key = func.coalesce(PLAN_SLICE.c.key, "#" + cast(TASK.c.id, String)).label("key")
_SELECT_SLICES = Statement[PlanSliceRow](
    select(
        *(
            _slice_key if column.key == "key" else column
            for column in _get_row_columns(PlanSliceRow, TASK, PLAN_SLICE)
        )
    )
    .join_from(TASK, PLAN_SLICE, isouter=True)
    .where(TASK.c.story_id == bindparam("plan"))
    .order_by(TASK.c.id)
)
_SELECT_DEPENDENCIES = Statement[tuple[int, int]](
    select(DEPENDENCY.c.task_id, DEPENDENCY.c.after_id)
    .join(TASK, TASK.c.id == DEPENDENCY.c.task_id)
    .where(TASK.c.story_id == bindparam("plan"))
    .order_by(DEPENDENCY.c.after_id)
)


def find_plan(tx: Transaction, name: str) -> Plan | None:
    return tx.get_row(Plan, folded_name=name.casefold())


def get_plan(tx: Transaction, name: str) -> PlanRow:
    """Return the plan called `name`, or else the plan whose story has that number."""
    plan = find_plan(tx, name)
    if not plan and name.isdecimal() and int(name) <= MAX_ID:
        plan = tx.get_row(Plan, id=int(name))
    if not plan:
        suggestion_text = format_suggestion(name, (open_plan.name for open_plan in list_open_plans(tx)))
        raise PlanNotFoundError(
            f"There is no plan {quote_value(name)}.{suggestion_text}", "`plan list --all` shows every plan."
        )
    return get_plan_by_id(tx, plan.id)


def get_plan_by_id(tx: Transaction, plan_id: int) -> PlanRow:
    return tx.fetch_rows(_SELECT_BY_ID, plan=plan_id)[0]


def find_story_plan(tx: Transaction, story_id: int | None) -> PlanRow | None:
    return tx.fetch_first(_SELECT_BY_ID, plan=story_id) if story_id else None


def list_open_plans(tx: Transaction) -> list[PlanRow]:
    return tx.fetch_rows(_SELECT_OPEN)


def list_queued_plans(tx: Transaction, queue: str) -> list[PlanRow]:
    """Return the open plans in `queue`, front first."""
    return tx.fetch_rows(_SELECT_QUEUED, queue=queue)


def list_unfinalized_plans(tx: Transaction) -> list[PlanRow]:
    return tx.fetch_rows(_SELECT_UNFINALIZED)


def list_landed_plans(tx: Transaction, queue: str, since: datetime) -> list[PlanRow]:
    return tx.fetch_rows(_SELECT_LANDED, queue=queue, since=since)


def list_latest_plans(tx: Transaction, limit: int, offset: int) -> tuple[list[PlanRow], int]:
    return tx.fetch_rows(_SELECT_LATEST, limit=limit, offset=offset), tx.fetch_scalar(_COUNT_PLANS)


def list_plan_slices(tx: Transaction, plan_id: int) -> list[PlanSliceRow]:
    return tx.fetch_rows(_SELECT_SLICES, plan=plan_id)


def get_slice_dependencies(tx: Transaction, plan_id: int) -> dict[int, list[int]]:
    """Return a mapping from each slice's id to the ids of its prerequisites."""
    prerequisite_ids: dict[int, list[int]] = {}
    for task_id, after_id in tx.fetch_rows(_SELECT_DEPENDENCIES, plan=plan_id):
        prerequisite_ids.setdefault(task_id, []).append(after_id)
    return prerequisite_ids


def is_slice_stopped(plan_slice: PlanSliceRow) -> bool:
    """Return whether `plan_slice` has stopped. An error with a pending automatic retry does not count."""
    has_pending_retry = plan_slice.status is Status.ERRORED and plan_slice.expires_at is not None
    return plan_slice.status in STOPPED_STATUSES and not has_pending_retry


def list_stopped_slices(tx: Transaction, plan: PlanRow) -> list[PlanSliceRow]:
    if plan.status is not Status.BLOCKED:
        return []
    return list(filter(is_slice_stopped, list_plan_slices(tx, plan.id)))
