"""Lease, review and reservation deadlines, as column changes for a slice."""

import calendar
from datetime import UTC, datetime, time, timedelta
from typing import Any
from zoneinfo import ZoneInfo

from crewboard.models.store import Transaction

# A person is reminded when this fraction of their lease remains.
_REMINDER_FRACTION = 1 / 3


def compute_lease_deadlines(tx: Transaction, *, is_agent: bool) -> dict[str, Any]:
    if is_agent:
        return _compute_deadlines(tx, tx.settings.stale.agent_lease, None)
    duration = tx.settings.stale.person_lease
    return _compute_human_deadlines(tx, duration, duration * (1 - _REMINDER_FRACTION))


def compute_grace_deadlines(tx: Transaction) -> dict[str, Any]:
    """Return the deadlines for a person whose lease expired before they could be reminded."""
    return _compute_human_deadlines(tx, tx.settings.stale.person_lease * _REMINDER_FRACTION, None)


def compute_review_deadlines(tx: Transaction) -> dict[str, Any]:
    duration = tx.settings.stale.review
    return _compute_human_deadlines(tx, duration, duration / 2)


def compute_reservation_deadlines(tx: Transaction) -> dict[str, Any]:
    return _compute_deadlines(tx, tx.settings.stale.reservation, None)


def _compute_deadlines(
    tx: Transaction, duration: timedelta, reminder_delay: timedelta | None
) -> dict[str, Any]:
    return {"expires_at": tx.now + duration, "remind_at": reminder_delay and tx.now + reminder_delay}


def _compute_human_deadlines(
    tx: Transaction, duration: timedelta, reminder_delay: timedelta | None
) -> dict[str, Any]:
    if not tx.settings.stale.skip_weekends:
        return _compute_deadlines(tx, duration, reminder_delay)
    zone = tx.settings.timezone
    return {
        "expires_at": _add_weekday_time(tx.now, duration, zone),
        "remind_at": reminder_delay and _add_weekday_time(tx.now, reminder_delay, zone),
    }


def _add_weekday_time(timestamp: datetime, duration: timedelta, zone: ZoneInfo) -> datetime:
    """Return `timestamp` plus `duration`, not counting Saturdays and Sundays in `zone`."""
    while True:
        day = timestamp.astimezone(zone).date()
        midnight = datetime.combine(day + timedelta(days=1), time(), zone).astimezone(UTC)
        if day.weekday() < calendar.SATURDAY:
            if timestamp + duration < midnight:
                return timestamp + duration
            duration -= midnight - timestamp
        timestamp = midnight
