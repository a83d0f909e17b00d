"""The event log, and the stored result of each idempotency key.

Recording an event also notifies its subscribers. A repeated request returns its stored result, and is not executed
again.
"""

from typing import Any

from sqlalchemy import bindparam, func, select

from crewboard.models.core.enums import Actor
from crewboard.models.core.errors import ConflictError, InvalidInputError
from crewboard.models.store import Statement, Transaction
from crewboard.models.tables.system import EVENT, Event, IdempotencyRecord

MAX_IDEMPOTENCY_KEY_LENGTH = 200

ANY_EVENT_TOPIC = "event"

_SELECT_LATEST_EVENT_ID = Statement[tuple[int]](select(func.max(EVENT.c.id)))
_SELECT_EVENTS_AFTER = Statement[Event](
    select(EVENT).where(EVENT.c.id > bindparam("after")).order_by(EVENT.c.id).limit(bindparam("limit"))
)


def get_task_topic(task_id: int) -> str:
    return f"task#{task_id}"


def get_latest_event_id(tx: Transaction) -> int:
    return tx.fetch_scalar(_SELECT_LATEST_EVENT_ID) or 0


def list_events_after(tx: Transaction, event_id: int, limit: int) -> list[Event]:
    return tx.fetch_rows(_SELECT_EVENTS_AFTER, after=event_id, limit=limit)


def record_event(
    tx: Transaction,
    actor: Actor,
    event_type: str,
    task_id: int | None = None,
    *,
    text: str | None = None,
    addressee: str | None = None,
    **data: Any,
) -> None:
    """Record an event such as "task:claimed".

    Signals `event_type`, its prefix ("task"), `ANY_EVENT_TOPIC` and the topic of `task_id`.
    """
    tx.insert_row(
        Event,
        at=tx.now,
        type=event_type,
        actor=actor.name,
        task_id=task_id,
        addressee=None if addressee == actor.name else addressee,
        data=data or None,
        text=text,
    )
    tx.notify_topics(ANY_EVENT_TOPIC, event_type, event_type.partition(":")[0])
    if task_id is not None:
        tx.notify_topics(get_task_topic(task_id))


def validate_idempotency_key(key: object) -> str | None:
    """Return the caller-supplied `key` as a validated string, or None if it is absent or empty."""
    text = "" if key is None else str(key)
    if len(text) > MAX_IDEMPOTENCY_KEY_LENGTH:
        raise InvalidInputError(
            f"The idempotency key is over {MAX_IDEMPOTENCY_KEY_LENGTH} characters.", "Use a UUID."
        )
    if "\0" in text:
        raise InvalidInputError("The idempotency key contains a NUL character.", "Use a UUID.")
    return text or None


def has_idempotency_record(tx: Transaction, key: str) -> bool:
    return tx.get_row(IdempotencyRecord, key=key) is not None


def save_idempotency_record(
    tx: Transaction, key: str, fingerprint: str = "", result: str | None = None
) -> None:
    """Store `key`. `result` is None if the response contained a secret or is never replayed."""
    tx.insert_row(IdempotencyRecord, key=key, at=tx.now, fingerprint=fingerprint, result=result)


def find_idempotent_result(tx: Transaction, key: str, fingerprint: str) -> str | None:
    idempotency_record = tx.get_row(IdempotencyRecord, key=key)
    if idempotency_record is None:
        return None
    if idempotency_record.fingerprint != fingerprint:
        raise ConflictError(
            "That idempotency key was used for a different request.", "Send a new key with each new request."
        )
    if idempotency_record.result is None:
        raise ConflictError(
            "That request was already executed, but its response contained a secret that is shown only once.",
            "Get a new one with `member token NAME` or `member invite NAME`.",
        )
    return idempotency_record.result
