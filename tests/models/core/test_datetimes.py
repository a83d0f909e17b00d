from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from crewboard.models.core.datetimes import format_duration, parse_duration, parse_timestamp

SEOUL = ZoneInfo("Asia/Seoul")
MONDAY_EVENING = datetime(2027, 1, 4, 18, 0, tzinfo=SEOUL)


@pytest.mark.parametrize(
    "text, expected_local_time",
    [
        ("2027-03-14", "03-14 23:59"),
        ("2027-03-14 17:00", "03-14 17:00"),
        ("2027-03-14T08:00:00Z", "03-14 17:00"),
        ("Today", "01-04 23:59"),
        ("tomorrow at 9 am", "01-05 09:00"),
        ("fri 12pm", "01-08 12:00"),
        ("monday 17:00", "01-11 17:00"),
        ("9:30", "01-05 09:30"),
        ("in 3 days", "01-07 18:00"),
        ("1h30m", "01-04 19:30"),
    ],
)
def test_time_is_parsed_in_user_timezone(text, expected_local_time):
    local_time = parse_timestamp(text, MONDAY_EVENING, SEOUL).astimezone(SEOUL)
    assert f"{local_time:%m-%d %H:%M}" == expected_local_time


@pytest.mark.parametrize(
    "text",
    ["01/02/2027", "2027-02-30", "25:00", "5", "5 march", "5 may", "3 dec", "1 month", "0001-01-01", "-1d"],
)
def test_ambiguous_or_invalid_time_is_rejected(text):
    with pytest.raises(ValueError, match="Write it like"):
        parse_timestamp(text, MONDAY_EVENING, SEOUL)


@given(st.integers(0, 23), st.integers(0, 59))
def test_formatted_duration_round_trips(hours, minutes):
    duration = timedelta(hours=hours, minutes=minutes)
    assert parse_duration(format_duration(duration)) == duration
