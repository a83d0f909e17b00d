"""Filtered task lists.

A list is read one status at a time in index order, so no long list is sorted. Each condition on a search word, a tag,
a member or a story is one index range scan.
"""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import chain, islice
from typing import Any, NamedTuple

from sqlalchemy import Column, ColumnElement, and_, bindparam, case, func, select

from crewboard.models.core.enums import CLOSED_STATUSES, OPEN_STATUSES, STOPPED_STATUSES, Status, TaskKind
from crewboard.models.core.field_types import Page
from crewboard.models.store import Statement, Transaction, as_unindexed_filter
from crewboard.models.tables.tasks import SEARCH_WORD, TASK, Task
from crewboard.models.tasks import claims, records, search_index
from crewboard.models.tasks.records import (
    IN_ID_LIST,
    MAX_POINT_LOOKUPS,
    IdListStatement,
    build_id_list_statement,
    encode_ids,
    fetch_ids,
)
from crewboard.models.tasks.views import TaskSummary

MAX_SEARCH_WORDS = 12

_MAX_CODE_POINT = "\U0010ffff"

# Statuses that need attention come first.
_STATUS_ORDER = (
    *STOPPED_STATUSES,
    Status.REVIEW,
    Status.LANDING,
    Status.IN_PROGRESS,
    Status.PENDING,
    Status.PROPOSED,
    *CLOSED_STATUSES,
)

type TaskGroup = tuple[TaskKind, Status]

_IDS_IN_WORD_RANGE = build_id_list_statement(
    select(SEARCH_WORD.c.task_id).where(
        SEARCH_WORD.c.closed == bindparam("closed"),
        SEARCH_WORD.c.word >= bindparam("first"),
        SEARCH_WORD.c.word <= bindparam("last"),
    )
)

_IN_GROUP = and_(TASK.c.kind == bindparam("kind"), TASK.c.status == bindparam("status"))
_OPEN_SORT_KEY = (TASK.c.held, TASK.c.waiting_on, TASK.c.priority, TASK.c.id)
_CLOSED_SORT_KEY = (TASK.c.closed_at.desc(), TASK.c.id.desc())

_CLOSED_COUNT_BY_MEMBER = Statement[tuple[int]](
    select(func.count()).where(TASK.c.assignee == bindparam("member"), TASK.c.status.in_(CLOSED_STATUSES))
)
_TASKS_BY_ID = Statement[Task](select(TASK).where(IN_ID_LIST))


def _build_paged_statement(query: Any) -> Statement[Any]:
    return Statement(query.limit(bindparam("limit")).offset(bindparam("offset")))


def _build_sort_rank(column: ColumnElement[Any], order: Sequence[str]) -> ColumnElement[int]:
    return case({value: index for index, value in enumerate(order)}, value=column)


# The order of the whole list in a single statement.
_SORTED_IDS = _build_paged_statement(
    select(TASK.c.id)
    .where(IN_ID_LIST)
    .order_by(
        _build_sort_rank(TASK.c.status, _STATUS_ORDER),
        _build_sort_rank(TASK.c.kind, tuple(TaskKind)),
        TASK.c.closed_at.desc(),
        case((TASK.c.closed_at.is_not(None), TASK.c.id)).desc(),
        *_OPEN_SORT_KEY,
    )
)


@dataclass(frozen=True)
class TaskFilter:
    statuses: Sequence[Status] = OPEN_STATUSES
    kind: TaskKind | None = None
    claimable_by: str | None = None
    # Held by this member, or reserved for them.
    member: str | None = None
    story_id: int | None = None
    tag: str | None = None
    search: str | None = None
    project: str | None = None


class _IndexFilter(NamedTuple):
    """The values of the conditions that the ordering index can evaluate."""

    project: str | None = None
    claimant: str | None = None

    @property
    def shape(self) -> tuple[bool, bool]:
        return bool(self.project), bool(self.claimant)


def find_matching_ids(
    tx: Transaction,
    statuses: tuple[Status, ...],
    search_text: str | None,
    tag: str | None,
    member: str | None,
    story_id: int | None,
) -> set[int] | None:
    """Return the ids that match every given condition, or None if none is given.

    The result may include tasks in other statuses, unless `can_index_filter_statuses` is true for `statuses`.
    """

    def find_ids_in_word_range(first: str, last: str) -> Iterable[int]:
        closed_flags = {status in CLOSED_STATUSES for status in statuses}
        return chain.from_iterable(
            fetch_ids(tx, _IDS_IN_WORD_RANGE, closed=closed, first=first, last=last)
            for closed in closed_flags
        )

    def iter_condition_matches() -> Iterator[Iterable[int]]:
        """Yield the ids that match each condition, the most selective condition first."""
        if story_id:
            yield fetch_ids(tx, _build_column_match_statement(TASK.c.story_id, statuses), value=story_id)
        if tag:
            yield find_ids_in_word_range(search_index.format_tag_word(tag), search_index.format_tag_word(tag))
        words = search_index.extract_words(search_text) if search_text else set()
        longest_words = sorted(words, key=len, reverse=True)[:MAX_SEARCH_WORDS]
        if search_text and not longest_words:
            yield []
        for word in longest_words:
            yield find_ids_in_word_range(word, word + _MAX_CODE_POINT)
        if member:
            held = _build_column_match_statement(TASK.c.assignee, statuses)
            reserved = _build_column_match_statement(TASK.c.reserved_for, statuses)
            yield fetch_ids(tx, held, value=member) + fetch_ids(tx, reserved, value=member)

    matching_ids: set[int] | None = None
    for matches in iter_condition_matches():
        matching_ids = set(matches) if matching_ids is None else matching_ids.intersection(matches)
        if not matching_ids:
            break
    return matching_ids


def can_index_filter_statuses(statuses: Sequence[Status]) -> bool:
    """Return whether the search index, which stores only open or closed, can select exactly `statuses`."""
    return set(statuses) in (set(OPEN_STATUSES), set(CLOSED_STATUSES), set(Status))


def get_task_page(tx: Transaction, task_filter: TaskFilter, limit: int, offset: int = 0) -> Page[TaskSummary]:
    rows, total = find_tasks(tx, task_filter, limit, offset)
    return Page[TaskSummary](items=[TaskSummary.from_row(row) for row in rows], total=total)


def find_tasks(
    tx: Transaction, task_filter: TaskFilter, limit: int, offset: int = 0
) -> tuple[list[Task], int]:
    statuses = tuple(status for status in _STATUS_ORDER if status in task_filter.statuses)
    kinds = (task_filter.kind,) if task_filter.kind else tuple(TaskKind)
    groups = [(kind, status) for status in statuses for kind in kinds]
    index_filter = _IndexFilter(task_filter.project, task_filter.claimable_by)
    if not groups:
        return [], 0
    has_no_other_condition = task_filter == TaskFilter(task_filter.statuses, member=task_filter.member)
    if task_filter.member and has_no_other_condition and set(CLOSED_STATUSES) < set(statuses):
        # One member may have closed most of the board. A page of open tasks needs only the count of the closed ones.
        open_statuses = [status for status in statuses if status not in CLOSED_STATUSES]
        rows, total = find_tasks(tx, copy.replace(task_filter, statuses=open_statuses), limit, offset)
        if len(rows) == limit:
            return rows, total + tx.fetch_scalar(_CLOSED_COUNT_BY_MEMBER, member=task_filter.member)
    ids = find_matching_ids(
        tx, statuses, task_filter.search, task_filter.tag, task_filter.member, task_filter.story_id
    )
    if ids is None:
        return _read_group_page(tx, _count_groups(tx, groups, index_filter), index_filter, limit, offset)
    if ids and (task_filter.kind or any(index_filter) or not can_index_filter_statuses(statuses)):
        statement = _build_filtered_ids_statement(
            kinds, statuses, index_filter.shape, restrict_to_ids=len(ids) <= MAX_POINT_LOOKUPS
        )
        ids = ids.intersection(fetch_ids(tx, statement, **index_filter._asdict(), ids=encode_ids(ids)))
    return _read_match_page(tx, groups, ids, limit, offset), len(ids)


def list_first_slices(tx: Transaction, statuses: Sequence[Status], limit: int) -> list[TaskSummary]:
    """Return the first `limit` slices, without the cost of counting the rest."""
    sizes = {(TaskKind.SLICE, status): limit for status in statuses}
    return [TaskSummary.from_row(row) for row in _read_group_page(tx, sizes, _IndexFilter(), limit, 0)[0]]


def count_slices_by_status(tx: Transaction, statuses: Sequence[Status] = tuple(Status)) -> dict[Status, int]:
    sizes = _count_groups(tx, [(TaskKind.SLICE, status) for status in statuses], _IndexFilter())
    return {status: size for (_, status), size in sizes.items()}


@lru_cache
def _build_column_match_statement(column: Column[object], statuses: tuple[Status, ...]) -> IdListStatement:
    return build_id_list_statement(
        select(TASK.c.id).where(column == bindparam("value"), TASK.c.status.in_(statuses))
    )


def _count_groups(
    tx: Transaction, groups: Sequence[TaskGroup], index_filter: _IndexFilter
) -> dict[TaskGroup, int]:
    has_closed = any(status in CLOSED_STATUSES for _, status in groups)
    closed_counts = records.get_closed_counts(tx) if has_closed and not any(index_filter) else {}
    count_statement = _build_count_statement(index_filter.shape)
    values = index_filter._asdict()
    return {
        (kind, status): closed_counts[kind, status]
        if (kind, status) in closed_counts
        else tx.fetch_scalar(count_statement, **values, kind=kind, status=status)
        for kind, status in groups
    }


def _read_group_page(
    tx: Transaction, sizes: dict[TaskGroup, int], index_filter: _IndexFilter, limit: int, offset: int
) -> tuple[list[Task], int]:
    rows: list[Task] = []
    for (kind, status), size in sizes.items():
        if offset < size and len(rows) < limit:
            statement = _build_ordered_statement(
                index_filter.shape, closed=status in CLOSED_STATUSES, full_rows=True
            )
            values = {"kind": kind, "status": status, "limit": limit - len(rows), "offset": offset}
            rows += tx.fetch_rows(statement, **index_filter._asdict(), **values)
        offset = max(0, offset - size)
    return rows, sum(sizes.values())


def _read_match_page(
    tx: Transaction, groups: Sequence[TaskGroup], ids: set[int], limit: int, offset: int
) -> list[Task]:
    """Return one page of `ids` in list order.

    With many matches, an index scan soon fills the page. The scan is abandoned once sorting would cost less.
    """
    page_size = min(limit, len(ids) - offset)
    if page_size <= 0:
        return []
    scanned_ids = islice(_scan_ids_in_order(tx, groups), len(ids) if len(ids) > MAX_POINT_LOOKUPS else 0)
    page_ids = list(islice(filter(ids.__contains__, scanned_ids), offset, offset + page_size))
    if len(page_ids) < page_size:
        page_ids = tx.fetch_column(_SORTED_IDS, ids=encode_ids(ids), limit=limit, offset=offset)
    rows = {row.id: row for row in tx.fetch_rows(_TASKS_BY_ID, ids=encode_ids(page_ids))}
    return [rows[task_id] for task_id in page_ids]


def _scan_ids_in_order(tx: Transaction, groups: Sequence[TaskGroup]) -> Iterator[int]:
    for kind, status in groups:
        statement = _build_ordered_statement(
            _IndexFilter().shape, closed=status in CLOSED_STATUSES, full_rows=False
        )
        offset, limit = 0, MAX_POINT_LOOKUPS
        while True:
            yield from (
                ids := tx.fetch_column(statement, kind=kind, status=status, limit=limit, offset=offset)
            )
            if len(ids) < limit:
                break
            offset, limit = offset + limit, max(MAX_POINT_LOOKUPS, offset // 2)


def _build_conditions(in_project: bool, claimable: bool) -> list[ColumnElement[bool]]:
    conditions: list[ColumnElement[bool]] = []
    if in_project:
        conditions.append(claims.IN_PROJECT)
    if claimable:
        conditions += [*claims.READY, claims.NOT_RESERVED_FOR_ANOTHER]
    return conditions


@cache
def _build_count_statement(shape: tuple[bool, bool]) -> Statement[tuple[int]]:
    return Statement(select(func.count()).where(_IN_GROUP, *_build_conditions(*shape)))


@cache
def _build_ordered_statement(shape: tuple[bool, bool], *, closed: bool, full_rows: bool) -> Statement[Any]:
    query = select(TASK if full_rows else TASK.c.id).where(_IN_GROUP, *_build_conditions(*shape))
    if closed:
        return _build_paged_statement(query.where(TASK.c.closed_at.is_not(None)).order_by(*_CLOSED_SORT_KEY))
    return _build_paged_statement(query.order_by(*_OPEN_SORT_KEY))


@lru_cache
def _build_filtered_ids_statement(
    kinds: tuple[TaskKind, ...],
    statuses: tuple[Status, ...],
    shape: tuple[bool, bool],
    *,
    restrict_to_ids: bool,
) -> IdListStatement:
    condition = and_(TASK.c.kind.in_(kinds), TASK.c.status.in_(statuses), *_build_conditions(*shape))
    return build_id_list_statement(
        select(TASK.c.id).where(IN_ID_LIST & as_unindexed_filter(condition) if restrict_to_ids else condition)
    )
