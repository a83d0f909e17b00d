"""Schedules: cron expressions in wall-clock time, fixed intervals, and the recurrence rules that describe them."""

import calendar
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, time, timedelta
from typing import ClassVar
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from crewboard.models.core.datetimes import parse_duration, parse_time_of_day
from crewboard.models.core.errors import quote_value

_EPOCH = datetime.fromtimestamp(0, UTC)
_SECOND = timedelta(seconds=1)
_CRON_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
}

MIN_RECURRENCE_INTERVAL = timedelta(minutes=1)
_DEFAULT_TIME_OF_DAY = time(9)

# Cron numbers weekdays from Sunday (0).
_CRON_WEEKDAY_NUMBERS = {
    spelling: (number + 1) % 7
    for number, name in enumerate(map(str.lower, calendar.day_name))
    for spelling in (f"{name}s", *(name[:length] for length in range(3, len(name) + 1)))
}
_WEEKDAY_GROUPS = {
    **dict.fromkeys(("day", "daily"), range(7)),
    **dict.fromkeys(("weekday", "weekdays"), range(1, 6)),
    **dict.fromkeys(("weekend", "weekends"), (0, 6)),
}
_INTERVAL_ALIASES = {"minute": "1m", "hour": "1h", "hourly": "1h", "week": "1w", "weekly": "1w"}
_WEEKDAYS_AND_TIME_PATTERN = re.compile(r"([a-z][a-z,– -]*?)(?: (?:at )?(\d[\d:]* ?(?:am|pm)?))?")


@dataclass(frozen=True)
class Occurrence:
    """One due time of a schedule. `key` is deterministic, and keys sort chronologically."""

    key: str
    due_at: datetime


@dataclass(frozen=True)
class CronSchedule:
    """A cron expression with standard semantics: Sunday is 0 or 7.

    Occurrences are keyed by wall-clock time. Those in a repeated hour are therefore due once, and those in a
    skipped hour are due when the clock moves forward.
    """

    # The furthest that the wall clock can move back, through daylight saving time or a time zone change.
    max_clock_rollback: ClassVar[timedelta] = timedelta(days=1)
    expression: str

    @classmethod
    def from_text(cls, value: object) -> CronSchedule:
        text = str(value).strip()
        try:
            if ":" in text or text.lower().endswith(("am", "pm")):
                time_of_day = parse_time_of_day(text)
                return cls(f"{time_of_day.minute} {time_of_day.hour} * * *")
            expression = _CRON_ALIASES.get(text, text)
            if len(expression.split()) != 5:
                raise CronSimError("it needs five fields")
            next(CronSim(expression, _EPOCH))
        except (CronSimError, StopIteration) as error:
            cause = str(error).lower() or "it never matches a date"
            raise ValueError(
                f"{quote_value(text)} is neither a time like 08:30 nor a cron line like 30 8 * * 1-5: {cause}"
            ) from None
        return cls(expression)

    def get_latest_occurrence(self, now: datetime, zone: ZoneInfo) -> Occurrence:
        wall_time = next(CronSim(self.expression, _to_wall_time(now, zone) + _SECOND, reverse=True))
        return Occurrence(wall_time.isoformat(), _to_utc(wall_time, zone))

    def get_next_due_time(self, now: datetime, zone: ZoneInfo) -> datetime:
        wall_times = CronSim(self.expression, _to_wall_time(now, zone))
        timestamps = (_to_utc(wall_time, zone) for wall_time in wall_times)
        return next(timestamp for timestamp in timestamps if timestamp > now)


@dataclass(frozen=True)
class IntervalSchedule:
    """A fixed period in UTC, so that wall-clock changes do not affect it."""

    max_clock_rollback: ClassVar[timedelta] = timedelta(0)
    period: timedelta
    start: datetime = _EPOCH

    def get_latest_occurrence(self, now: datetime, zone: ZoneInfo) -> Occurrence:
        due_at = now - (now - self.start) % self.period
        return Occurrence(due_at.isoformat(), due_at)

    def get_next_due_time(self, now: datetime, zone: ZoneInfo) -> datetime:
        return self.get_latest_occurrence(now, zone).due_at + self.period


type Schedule = CronSchedule | IntervalSchedule


def parse_recurrence_rule(value: str, start: datetime) -> Schedule:
    """Parse `value` into a schedule. An interval counts from `start`; other rules use wall-clock time."""
    text = " ".join(value.lower().split()).strip("\"'“”").removeprefix("every ")
    if interval := _try_parse_interval(text):
        if interval < MIN_RECURRENCE_INTERVAL:
            raise ValueError(f"{quote_value(value)} is too frequent. The minimum interval is 1m")
        return IntervalSchedule(interval, start.replace(microsecond=0))
    if (match := _WEEKDAYS_AND_TIME_PATTERN.fullmatch(text)) and (weekdays := _parse_weekdays(match[1])):
        time_of_day = parse_time_of_day(match[2]) if match[2] else _DEFAULT_TIME_OF_DAY
        weekday_field = ",".join(map(str, sorted(weekdays)))
        return CronSchedule(f"{time_of_day.minute} {time_of_day.hour} * * {weekday_field}")
    if len(text.split()) == 5 and not text[0].isalpha():
        return CronSchedule.from_text(text)
    with suppress(ValueError):
        return CronSchedule.from_text("@monthly" if text in ("month", "monthly") else text)
    raise ValueError(
        f"{quote_value(value)} is not a schedule. Write it like mon 09:00, daily 7am, weekdays 09:00, 12h, "
        "or as a cron line like 30 8 1 * *"
    )


def _to_wall_time(now: datetime, zone: ZoneInfo) -> datetime:
    return now.astimezone(zone).replace(tzinfo=None, microsecond=0, fold=0)


def _to_utc(wall_time: datetime, zone: ZoneInfo) -> datetime:
    timestamp = wall_time.replace(tzinfo=zone).astimezone(UTC)
    exists = _to_wall_time(timestamp, zone) == wall_time
    return timestamp if exists else _to_utc(wall_time + timedelta(minutes=1), zone)


def _try_parse_interval(text: str) -> timedelta | None:
    try:
        return parse_duration(_INTERVAL_ALIASES.get(text, text))
    except ValueError:
        return None


def _parse_weekdays(text: str) -> set[int]:
    """Return the cron numbers of the weekdays in `text`, or an empty set if any token is not a weekday."""
    weekdays: set[int] = set()
    for token in re.sub(r" ?[–-] ?", "-", text).replace(",", " ").replace(" and ", " ").split():
        first, _, last = token.partition("-")
        if token in _WEEKDAY_GROUPS:
            weekdays.update(_WEEKDAY_GROUPS[token])
        elif first in _CRON_WEEKDAY_NUMBERS and (last or first) in _CRON_WEEKDAY_NUMBERS:
            start = _CRON_WEEKDAY_NUMBERS[first]
            end = _CRON_WEEKDAY_NUMBERS[last or first]
            weekdays.update((start + step) % 7 for step in range((end - start) % 7 + 1))
        else:
            return set()
    return weekdays
