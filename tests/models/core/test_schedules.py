from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from crewboard.models.core.schedules import CronSchedule

# Each date is shortly before a DST transition: of one hour, of half an hour, or at midnight.
DST_TRANSITIONS = [
    ("America/New_York", "2027-03-13"),
    ("America/New_York", "2027-11-06"),
    ("Australia/Lord_Howe", "2027-04-02"),
    ("Australia/Lord_Howe", "2027-10-01"),
    ("America/Havana", "2027-03-13"),
    ("America/Havana", "2027-11-06"),
]


@pytest.mark.parametrize(
    "weekday, day", [("0", "Sun"), ("7", "Sun"), ("1", "Mon"), ("6", "Sat"), ("fri", "Fri")]
)
def test_weekday_numbers_follow_cron_convention(weekday, day):
    cron = CronSchedule.from_text(f"30 8 * * {weekday}")
    due_at = cron.get_next_due_time(datetime(2027, 1, 5, tzinfo=UTC), ZoneInfo("UTC"))
    assert f"{due_at:%a %H:%M}" == f"{day} 08:30"


@given(st.sampled_from(DST_TRANSITIONS), st.sampled_from([0, 1, 2, 3, 8]), st.sampled_from([0, 15, 30]))
def test_daily_schedule_fires_once_per_day_across_dst_transition(transition, hour, minute):
    zone_name, day = transition
    zone = ZoneInfo(zone_name)
    cron = CronSchedule.from_text(f"{hour}:{minute:02}")
    start = datetime.fromisoformat(day).replace(tzinfo=zone)
    now = start.astimezone(UTC) - timedelta(seconds=1)
    days = []
    for _ in range(4):
        now = cron.get_next_due_time(now, zone)
        assert cron.get_latest_occurrence(now, zone).due_at == now
        days.append((now.astimezone(zone).date() - start.date()).days)
    assert days == [0, 1, 2, 3]


@pytest.mark.parametrize(("zone_name", "day"), DST_TRANSITIONS)
def test_daily_schedule_keeps_local_time_across_dst_transition(zone_name, day):
    zone = ZoneInfo(zone_name)
    cron = CronSchedule.from_text("09:00")
    now = datetime.fromisoformat(day).replace(tzinfo=zone).astimezone(UTC)
    times = []
    for _ in range(4):
        now = cron.get_next_due_time(now, zone)
        times.append(now.astimezone(zone))
    assert {f"{time:%H:%M}" for time in times} == {"09:00"}
    assert times[0].utcoffset() != times[-1].utcoffset()
