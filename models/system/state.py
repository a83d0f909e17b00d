"""Board-wide values, stored by name.

One of them is the global pause, which stops the bot from starting work. Running work continues to completion.
"""

from datetime import datetime
from typing import Any

from crewboard.models.core.enums import Actor
from crewboard.models.core.field_types import View
from crewboard.models.store import Transaction
from crewboard.models.system import events
from crewboard.models.tables.system import SystemValue

# Signalled when the bot is paused or resumed.
PAUSE_TOPIC = "pause"
_PAUSE_KEY = "paused"


class PauseState(View):
    by: str
    at: datetime


def get_system_value(tx: Transaction, name: str) -> Any:
    row = tx.get_row(SystemValue, name=name)
    return row.value if row else None


def get_system_timestamp(tx: Transaction, name: str) -> datetime | None:
    text = get_system_value(tx, name)
    return datetime.fromisoformat(text) if text else None


def set_system_value(tx: Transaction, name: str, value: Any) -> None:
    """Store `value` under `name`. None deletes the entry."""
    tx.delete_rows(SystemValue, name=name)
    if value is not None:
        tx.insert_row(SystemValue, name=name, value=value)


def get_pause_state(tx: Transaction) -> PauseState | None:
    stored_value = get_system_value(tx, _PAUSE_KEY)
    return PauseState.model_validate(stored_value) if stored_value else None


def is_paused(tx: Transaction) -> bool:
    return get_system_value(tx, _PAUSE_KEY) is not None


def set_paused(tx: Transaction, actor: Actor, *, paused: bool) -> bool:
    """Pause or resume the bot, and return whether the state changed."""
    if is_paused(tx) == paused:
        return False
    set_system_value(tx, _PAUSE_KEY, PauseState(by=actor.name, at=tx.now) if paused else None)
    events.record_event(tx, actor, "bot:paused" if paused else "bot:resumed")
    tx.notify_topics(PAUSE_TOPIC)
    return True
