"""Reading and updating task rows. Only `lifecycle` changes a status."""

from collections.abc import Iterable
from typing import Any

from pydantic_core import from_json, to_json
from sqlalchemy import Select, String, bindparam, cast, func, select, text
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

from crewboard.models.core.enums import CLOSED_STATUSES, Status, TaskKind
from crewboard.models.core.errors import InvalidInputError, TaskNotFoundError
from crewboard.models.members.members import find_member
from crewboard.models.store import Statement, Transaction
from crewboard.models.tables.members import Member
from crewboard.models.tables.system import Event
from crewboard.models.tables.tasks import CLOSED_TASK_COUNTER, TASK, Task

# Up to this many tasks are looked up by id. With more, an index scan is faster.
MAX_POINT_LOOKUPS = 300

# Ids pass to and from the database as one string, at a tenth of the cost of one row per id.
type IdListStatement = Statement[tuple[str | None]]

# Closed tasks are most of a board, and too many to count on every request.
_CLOSED_COUNTERS = Statement[tuple[TaskKind, Status, int]](select(CLOSED_TASK_COUNTER))
# Both databases accept this syntax, but SQLAlchemy has no construct that covers both.
_ADD_TO_CLOSED_COUNTER = Statement[None](
    text(
        "INSERT INTO closed_task_counter (kind, status, task_count) VALUES (:kind, :status, :delta) "
        "ON CONFLICT (kind, status) "
        "DO UPDATE SET task_count = closed_task_counter.task_count + excluded.task_count"
    )
)


class _JsonArrayElements(FunctionElement[int]):
    inherit_cache = True


@compiles(_JsonArrayElements)
def _compile_for_sqlite(elements: _JsonArrayElements, compiler: SQLCompiler, **options: Any) -> str:
    return f"(SELECT value FROM json_each({compiler.process(elements.clauses, **options)}))"


@compiles(_JsonArrayElements, "postgresql")
def _compile_for_postgresql(elements: _JsonArrayElements, compiler: SQLCompiler, **options: Any) -> str:
    array = compiler.process(elements.clauses, **options)
    return f"(SELECT value::integer FROM json_array_elements_text({array}::json))"


# A statement with this condition takes `ids=encode_ids(...)`.
IN_ID_LIST = TASK.c.id.bool_op("IN")(_JsonArrayElements(bindparam("ids", type_=String)))


def get_task(tx: Transaction, task_id: int) -> Task:
    if task := tx.get_row(Task, id=task_id):
        return task
    raise TaskNotFoundError(f"There is no task {task_id}.", "`list --all` shows every task.")


def get_slice(tx: Transaction, task_id: int) -> Task:
    task = get_task(tx, task_id)
    if task.kind is TaskKind.STORY:
        raise InvalidInputError(
            f"Task {task.id} is a story, and work is done on its slices.", f"`show {task.id}` lists them."
        )
    return task


def get_story(tx: Transaction, task_id: int) -> Task:
    task = get_task(tx, task_id)
    if task.kind is TaskKind.SLICE:
        raise InvalidInputError(
            f"Task {task.id} is a slice, not a story.", "`list --kind story` shows the stories."
        )
    return task


def find_assignee(tx: Transaction, task: Task) -> Member | None:
    """Return the member who holds `task`, or None if it is unassigned, held by the bot, or its holder was removed."""
    return find_member(tx, task.assignee) if task.assignee else None


def was_accepted(tx: Transaction, task: Task) -> bool:
    """Return whether `task` has ever been accepted, as opposed to only proposed."""
    return any(
        (event.data or {}).get("status") == Status.PENDING for event in tx.find_rows(Event, task_id=task.id)
    )


def is_unplanned(tx: Transaction, story: Task) -> bool:
    """Return whether `story` has had no slices except proposals, open or declined."""
    return not any(was_accepted(tx, slice_task) for slice_task in tx.find_rows(Task, story_id=story.id))


def update_task(tx: Transaction, task: Task, **changes: object) -> Task:
    if "status" in changes:
        raise TypeError("changes must not include status; use lifecycle.transition_task")
    return tx.update_rows_returning(Task, {"id": task.id}, **changes)[0]


def adjust_closed_count(tx: Transaction, task: Task, delta: int) -> None:
    """Adjust the counter: `delta` is 1 for a task's row after a transition, and -1 for its row before."""
    if task.status in CLOSED_STATUSES:
        tx.execute_statement(_ADD_TO_CLOSED_COUNTER, kind=task.kind, status=task.status, delta=delta)


def get_closed_counts(tx: Transaction) -> dict[tuple[TaskKind, Status], int]:
    zero_counts = {(kind, status): 0 for kind in TaskKind for status in CLOSED_STATUSES}
    return zero_counts | {
        (kind, status): task_count for kind, status, task_count in tx.fetch_rows(_CLOSED_COUNTERS)
    }


def encode_ids(ids: Iterable[int]) -> str:
    return to_json(ids).decode()


def build_id_list_statement(query: Select[Any]) -> IdListStatement:
    """Build a statement for `fetch_ids` from a single-column `query`."""
    return Statement(select(func.aggregate_strings(cast(query.subquery().c[0], String), ",")))


def fetch_ids(tx: Transaction, statement: IdListStatement, /, **values: Any) -> list[int]:
    """Return the ids that `statement` selects, in no particular order."""
    ids: list[int] = from_json(f"[{tx.fetch_scalar(statement, **values) or ''}]")
    return ids
