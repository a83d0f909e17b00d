"""Task dependencies. Each slice stores a count of its unfinished prerequisites, so a claim needs no join."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import (
    CTE,
    FromClause,
    Select,
    bindparam,
    case,
    exists,
    func,
    literal_column,
    select,
    true,
    union_all,
    update,
)

from crewboard.models.core.enums import Status, TaskKind
from crewboard.models.core.errors import InvalidInputError
from crewboard.models.store import Statement, Transaction
from crewboard.models.tables.tasks import DEPENDENCY, TASK, Dependency, Task
from crewboard.models.tasks import records
from crewboard.models.tasks.records import build_id_list_statement, fetch_ids

_dependent_ids_query = select(DEPENDENCY.c.task_id).where(DEPENDENCY.c.after_id == bindparam("prerequisite"))
_ADJUST_WAITING_COUNT = Statement[None](
    update(TASK)
    .where(TASK.c.id.in_(_dependent_ids_query))
    .values(waiting_on=TASK.c.waiting_on + bindparam("delta"))
)
_DEPENDENTS = Statement[Task](select(TASK).where(TASK.c.id.in_(_dependent_ids_query)).order_by(TASK.c.id))
_PREREQUISITES = Statement[Task](
    select(TASK)
    .join(DEPENDENCY, DEPENDENCY.c.after_id == TASK.c.id)
    .where(DEPENDENCY.c.task_id == bindparam("task"))
    .order_by(TASK.c.id)
)


def build_reachability_cte(start: Select[Any], *, forwards: bool) -> CTE:
    """Return a CTE of the tasks in `start` and their transitive dependents.

    Unless `forwards` is set, it has their open transitive prerequisites instead.
    A story depends on its slices as a slice depends on its prerequisites.
    """
    reachable = start.cte(recursive=True)
    slice_table = TASK.alias()
    next_task = TASK.alias()
    # PostgreSQL allows only one self-reference in a recursive query, so each task is visited once per edge type.
    edge_types = union_all(
        *(select(literal_column(edge_type).label("edge_type")) for edge_type in "01")
    ).subquery()
    edges = [(DEPENDENCY.c.after_id, DEPENDENCY.c.task_id), (slice_table.c.id, slice_table.c.story_id)]
    joined: FromClause = reachable.join(edge_types, true())
    target_columns = []
    for edge_type, edge in enumerate(edges):
        source_column, target_column = edge if forwards else reversed(edge)
        joined = joined.outerjoin(
            source_column.table, source_column == case((edge_types.c.edge_type == edge_type, reachable.c.id))
        )
        target_columns.append(target_column)
    target_id = func.coalesce(*target_columns)
    is_finished = exists().where(
        next_task.c.id == target_id, next_task.c.kind == TaskKind.SLICE, next_task.c.closed_at.is_not(None)
    )
    return reachable.union(
        select(target_id)
        .select_from(joined)
        .where(target_id.is_not(None), true() if forwards else ~is_finished)
    )


_TRANSITIVE_DEPENDENT_IDS = build_id_list_statement(
    select(build_reachability_cte(select(TASK.c.id).where(TASK.c.id == bindparam("task")), forwards=True))
)


def list_prerequisite_ids(tx: Transaction, task: Task) -> list[int]:
    return [dependency.after_id for dependency in tx.find_rows(Dependency, task_id=task.id)]


def list_unfinished_prerequisites(tx: Transaction, task: Task) -> list[Task]:
    rows = tx.fetch_rows(_PREREQUISITES, task=task.id) if task.waiting_on else []
    return [row for row in rows if row.status is not Status.COMPLETED]


def list_dependents(tx: Transaction, task_id: int) -> list[Task]:
    return tx.fetch_rows(_DEPENDENTS, prerequisite=task_id)


def recount_dependents(tx: Transaction, task: Task) -> None:
    """Update the dependents' `waiting_on`. Call when `task` has just entered or left the completed status."""
    delta = -1 if task.status is Status.COMPLETED else 1
    tx.execute_statement(_ADJUST_WAITING_COUNT, prerequisite=task.id, delta=delta)


def replace_prerequisites(tx: Transaction, task: Task, prerequisite_ids: Sequence[int]) -> Task:
    prerequisites = [records.get_task(tx, prerequisite_id) for prerequisite_id in prerequisite_ids]
    dependent_ids = _find_transitive_dependent_ids(tx, task.id) if prerequisites else set()
    for prerequisite in prerequisites:
        if prerequisite.id in dependent_ids:
            raise InvalidInputError(
                f"Task {prerequisite.id} itself waits for this slice, so neither could ever start.",
                f"Omit it, or see what it waits for with `show {prerequisite.id}`.",
            )
        if prerequisite.status is Status.CANCELLED:
            raise InvalidInputError(
                f"Task {prerequisite.id} is cancelled, so nothing can wait for it.",
                f"Omit it, or first `reopen {prerequisite.id}`.",
            )
    return _store_prerequisites(tx, task, prerequisites)


def add_acyclic_prerequisites(tx: Transaction, task: Task, requested: Sequence[Task]) -> list[Task]:
    """Add prerequisites for an import, even cancelled ones. Return those omitted because they form a cycle."""
    dependent_ids = _find_transitive_dependent_ids(tx, task.id)
    accepted_by_id = {
        row.id: row
        for row in (*tx.fetch_rows(_PREREQUISITES, task=task.id), *requested)
        if row.id not in dependent_ids
    }
    _store_prerequisites(tx, task, list(accepted_by_id.values()))
    return [row for row in requested if row.id in dependent_ids]


def drop_cancelled_prerequisites(tx: Transaction, task: Task) -> Task:
    prerequisites = tx.fetch_rows(_PREREQUISITES, task=task.id)
    return _store_prerequisites(
        tx, task, [row for row in prerequisites if row.status is not Status.CANCELLED]
    )


def _store_prerequisites(tx: Transaction, task: Task, prerequisites: Sequence[Task]) -> Task:
    tx.delete_rows(Dependency, task_id=task.id)
    for prerequisite in prerequisites:
        tx.insert_row(Dependency, task_id=task.id, after_id=prerequisite.id)
    return records.update_task(
        tx, task, waiting_on=sum(row.status is not Status.COMPLETED for row in prerequisites)
    )


def _find_transitive_dependent_ids(tx: Transaction, task_id: int) -> set[int]:
    """Return `task_id` and the ids of all its transitive dependents."""
    return set(fetch_ids(tx, _TRANSITIVE_DEPENDENT_IDS, task=task_id))
