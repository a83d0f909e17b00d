"""`PipelinedConnection` uses undocumented parts of psycopg. Run these tests before raising psycopg's version cap."""

from contextlib import closing

import psycopg
import pytest

from crewboard.models.store.postgres_pipeline import PipelinedConnection

pytestmark = pytest.mark.postgres


@pytest.fixture
def connect(postgres):
    database_url = postgres.create_database()
    return lambda: psycopg.connect(database_url, autocommit=True, cursor_factory=psycopg.RawCursor)


@pytest.fixture
def pipeline(connect):
    with closing(PipelinedConnection(connect())) as connection:
        yield connection


def test_rows_match_psycopg_cursor(connect, pipeline):
    sql = """
        SELECT n, $1::text, $2::bytea, $3::bigint, $4::float8, $5::boolean, $6::timestamptz, $7::json
        FROM generate_series(1, $8::integer) AS n
    """
    values = ["é “x”", b"\x00\xff", 2**60, 0.1, True, "2027-01-02 03:04:05.000006Z", '{"a": [null]}']
    with connect() as connection:
        # Every execution after the first reuses the prepared statement and its loaders.
        for arguments in ([*values, 1], [*values, 0], [None] * len(values) + [2], [*values, 3]):
            pipeline.execute(sql, arguments)
            expected_rows = connection.execute(sql, arguments).fetchall()
            assert pipeline.fetchall() == expected_rows
            assert pipeline.rowcount == len(expected_rows) == arguments[-1]


def test_statements_are_deferred_until_flush(connect, pipeline):
    with connect() as connection:
        connection.execute("CREATE TABLE item (id integer)")
        pipeline.executemany("INSERT INTO item VALUES ($1)", [[1], [2]])
        assert connection.execute("SELECT count(*) FROM item").fetchone() == (0,)
        pipeline.flush_statements()
        assert connection.execute("SELECT count(*) FROM item").fetchone() == (2,)


def test_first_error_is_raised_with_diagnostics_and_connection_recovers(pipeline):
    pipeline.execute("SELECT 1 / $1::integer", [0])
    # The server skips this statement, including its preparation.
    pipeline.execute("SELECT 7")
    with pytest.raises(psycopg.errors.DivisionByZero) as exc_info:
        pipeline.flush_statements()
    assert (exc_info.value.sqlstate, exc_info.value.diag.severity_nonlocalized) == ("22012", "ERROR")

    pipeline.execute("SELECT 7")
    assert pipeline.fetchall() == [(7,)]
