from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
from sqlalchemy.dialects import sqlite
from sqlmodel import UTCDateTime

from crewboard.models.store.statement import get_decoder, get_encoder

DIALECT = sqlite.dialect()
encode_timestamp = get_encoder(UTCDateTime(), DIALECT)
decode_timestamp = get_decoder(UTCDateTime(), DIALECT)


def test_ambiguous_local_times_round_trip():
    first = datetime(2027, 10, 31, 2, 30, tzinfo=ZoneInfo("Europe/Berlin"))
    stored = [decode_timestamp(encode_timestamp(timestamp)) for timestamp in (first, first.replace(fold=1))]
    assert stored == [datetime(2027, 10, 31, hour, 30, tzinfo=UTC) for hour in (0, 1)]
    assert all(timestamp.tzinfo is UTC for timestamp in stored)


def test_naive_datetime_is_rejected():
    with pytest.raises(ValueError, match="timezone"):
        encode_timestamp(datetime(2027, 1, 1))  # noqa: DTZ001


def test_stored_timestamp_matches_sqlalchemy_format():
    timestamp = datetime(2027, 1, 2, 3, 4, 5, tzinfo=UTC)
    sqlalchemy_processor = UTCDateTime().dialect_impl(DIALECT).bind_processor(DIALECT)
    assert encode_timestamp(timestamp) == sqlalchemy_processor(timestamp)
