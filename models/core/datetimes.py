"""The injectable clock, and human-readable durations, times of day and dates."""

import calendar
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from zoneinfo import ZoneInfo

import pytimeparse2

from crewboard.models.core.errors import quote_value

type Clock = Callable[[], datetime]

MAX_DURATION = timedelta(days=3650)
END_OF_DAY = time(23, 59)

_DURATION_PATTERN = re.compile(r"(\d+(\.\d+)? ?(?!mo)[smhdw][a-z]* ?){1,5}")
_TIME_OF_DAY_PATTERN = re.compile(r"(?P<hour>\d{1,2})(:(?P<minute>\d\d)(:00)?)? ?(?P<meridiem>am|pm)?")
_WEEKDAY_NUMBERS = {
    name.lower(): number
    for names in (calendar.day_name, calendar.day_abbr)
    for number, name in enumerate(names)
}


def parse_duration(value: object) -> timedelta:
    if isinstance(value, timedelta):
        return value
    text = str(value).strip().lower()
    seconds = pytimeparse2.parse(text) if len(text) < 40 and _DURATION_PATTERN.fullmatch(text) else None
    if not isinstance(seconds, int | float):
        raise ValueError(f"{quote_value(value)} is not a duration. Write it like 90s, 10m, 2h, 3d or 1w")
    if seconds > MAX_DURATION.total_seconds():
        raise ValueError(f"{quote_value(value)} is longer than the limit of ten years")
    return timedelta(seconds=seconds)


def format_duration(duration: timedelta) -> str:
    """Format `duration` with its two largest units, such as "2h 5m", which `parse_duration` accepts."""
    remaining_seconds = round(abs(duration.total_seconds()))
    parts: list[str] = []
    for unit, unit_seconds in (("d", 86400), ("h", 3600), ("m", 60), ("s", 1)):
        amount, remaining_seconds = divmod(remaining_seconds, unit_seconds)
        if amount or parts:
            parts.append(f"{amount}{unit}" if amount else "")
    return " ".join(parts[:2]).strip() or "0s"


def parse_time_of_day(value: object) -> time:
    match = _TIME_OF_DAY_PATTERN.fullmatch(str(value).strip().lower())
    if match and (match["minute"] or match["meridiem"]):
        hour = int(match["hour"])
        minute = int(match["minute"] or 0)
        if hour <= (12 if match["meridiem"] else 23) and minute < 60:
            if match["meridiem"]:
                hour = hour % 12 + (12 if match["meridiem"] == "pm" else 0)
            return time(hour, minute)
    raise ValueError(f"{quote_value(value)} is not a time of day. Write it like 08:30")


def parse_timestamp(value: str, now: datetime, zone: ZoneInfo) -> datetime:
    """Parse `value` into a UTC timestamp. A date without a time means the end of that day in `zone`."""
    text = " ".join(value.lower().split())
    with suppress(ValueError):
        return now + parse_duration(text.removeprefix("in "))
    with suppress(ValueError, OverflowError):
        timestamp = _parse_local_timestamp(text, now.astimezone(zone))
        if 1970 < timestamp.year < 3000:
            return timestamp.replace(tzinfo=timestamp.tzinfo or zone).astimezone(UTC)
    raise ValueError(
        f"{quote_value(value)} is not a time. Write it like 2027-03-14, 2027-03-14 17:00, tomorrow, fri 9am or 3d"
    )


def get_system_time() -> datetime:
    return datetime.now(UTC)


def _parse_local_timestamp(text: str, local_now: datetime) -> datetime:
    today = local_now.date()
    with suppress(ValueError):
        timestamp = datetime.combine(today, parse_time_of_day(text))
        return timestamp if timestamp.time() > local_now.time() else timestamp + timedelta(days=1)
    day, _, time_text = text.partition(" ")
    with suppress(ValueError):
        time_of_day = parse_time_of_day(time_text.removeprefix("at ")) if time_text else END_OF_DAY
        timestamp = datetime.combine(_parse_date(day, today), time_of_day)
        is_past_weekday = day in _WEEKDAY_NUMBERS and timestamp < local_now.replace(tzinfo=None)
        return timestamp + timedelta(weeks=1) if is_past_weekday else timestamp
    return datetime.fromisoformat(text.upper())


def _parse_date(text: str, today: date) -> date:
    if text == "today":
        return today
    if text == "tomorrow":
        return today + timedelta(days=1)
    if text in _WEEKDAY_NUMBERS:
        return today + timedelta(days=(_WEEKDAY_NUMBERS[text] - today.weekday()) % 7)
    return date.fromisoformat(text)
