"""Reading and writing queue rows, and the flag that requests a queue update."""

from datetime import datetime

from sqlalchemy import select

from crewboard.models.core.enums import Actor, Role
from crewboard.models.core.errors import (
    ConflictError,
    InvalidInputError,
    QueueNotFoundError,
    format_suggestion,
    quote_value,
)
from crewboard.models.members.members import require_role
from crewboard.models.plans.records import PlanRow, list_queued_plans
from crewboard.models.plans.schema import NO_QUEUE
from crewboard.models.store import Statement, Transaction
from crewboard.models.system import events
from crewboard.models.system.state import get_system_timestamp, get_system_value, set_system_value
from crewboard.models.tables.plans import DEFAULT_QUEUE, QUEUE, Plan, Queue

MAX_QUEUES = 100
_SUBJECT_PREFIX = "queue:"

NUDGE_TOPIC = "queues_nudged"

_ALL_QUEUES = Statement[Queue](select(QUEUE).order_by(QUEUE.c.name != DEFAULT_QUEUE, QUEUE.c.name))


def format_queue_subject(name: str) -> str:
    """Return the subject of an escalation about the queue itself."""
    return _SUBJECT_PREFIX + name


def parse_queue_subject(subject: str) -> str | None:
    return subject.removeprefix(_SUBJECT_PREFIX) if subject.startswith(_SUBJECT_PREFIX) else None


def ensure_default_queue(tx: Transaction) -> None:
    if not tx.get_row(Queue, name=DEFAULT_QUEUE):
        tx.insert_row(Queue, name=DEFAULT_QUEUE)


def list_queues(tx: Transaction) -> list[Queue]:
    return tx.fetch_rows(_ALL_QUEUES)


def get_queue(tx: Transaction, name: str) -> Queue:
    if queue := tx.get_row(Queue, name=name):
        return queue
    suggestion = format_suggestion(name, (queue.name for queue in list_queues(tx)))
    raise QueueNotFoundError(
        f"There is no queue {quote_value(name)}.{suggestion}",
        "`queue list` shows the queues, and `queue create NAME` adds one.",
    )


def get_plan_queue(tx: Transaction, plan: PlanRow) -> Queue:
    """Return the queue of `plan`, which must be queued."""
    if plan.queue is None:
        raise ValueError(f"plan {plan.name} has no queue")
    return get_queue(tx, plan.queue)


def resolve_queue_name(tx: Transaction, name: str) -> str | None:
    """Return the name of an existing queue, or None for the pool."""
    return None if name == NO_QUEUE else get_queue(tx, name).name


def update_queue(tx: Transaction, queue: Queue, **changes: object) -> Queue:
    return tx.update_rows_returning(Queue, {"name": queue.name}, **changes)[0]


def create_queue(tx: Transaction, actor: Actor, name: str) -> Queue:
    require_role(actor, Role.ORCHESTRATOR, "manage a queue")
    if name in (NO_QUEUE, "all"):
        raise InvalidInputError(f"The queue name {quote_value(name)} is reserved.", "Choose another name.")
    if tx.get_row(Queue, name=name):
        raise ConflictError(f"There is already a queue {name}.", "`queue list` shows what is in it.")
    if len(list_queues(tx)) >= MAX_QUEUES:
        raise ConflictError(
            f"There are {MAX_QUEUES} queues, which is the limit.", "`queue delete` removes an empty one."
        )
    events.record_event(tx, actor, "queue:created", queue=name)
    return tx.insert_row_returning(Queue, name=name)


def delete_queue(tx: Transaction, actor: Actor, queue: Queue) -> None:
    require_role(actor, Role.ORCHESTRATOR, "manage a queue")
    if queue.name == DEFAULT_QUEUE:
        raise InvalidInputError(
            "The default queue cannot be deleted.", "`queue pause default` switches it off."
        )
    if plans := list_queued_plans(tx, queue.name):
        raise ConflictError(
            f"The queue {queue.name} still contains {plans[0].name}.",
            "First `queue move` or `queue remove` its plans.",
        )
    tx.update_rows_returning(Plan, {"queue": queue.name}, queue=DEFAULT_QUEUE)
    tx.delete_rows(Queue, name=queue.name)
    events.record_event(tx, actor, "queue:deleted", queue=queue.name)


def request_nudge(tx: Transaction) -> None:
    """Request a queue update. The flag commits with its cause, so it survives a crash or a failed loop."""
    if get_system_value(tx, NUDGE_TOPIC) is None:
        set_system_value(tx, NUDGE_TOPIC, tx.now)
    tx.notify_topics(NUDGE_TOPIC)


def get_nudge_time(tx: Transaction) -> datetime | None:
    return get_system_timestamp(tx, NUDGE_TOPIC)


def clear_nudge(tx: Transaction) -> None:
    set_system_value(tx, NUDGE_TOPIC, None)
