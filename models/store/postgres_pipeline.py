"""A connection that defers statements until a result is needed, then sends them in one round trip.

This module drives libpq through `psycopg.pq`, because psycopg's cursors spend longer on a statement than the server
does. With `Connection.pipeline()` instead, the PostgreSQL lifecycle benchmark loses about 15% of its throughput, and
the bot uses about 55% more CPU time.

It is the only module that depends on parts of psycopg that have no stability guarantee: `error_from_result`, and
the `set_pgresult` and `load_rows` methods of `Transformer`. pyproject.toml therefore caps psycopg's minor version,
and tests/models/store/test_postgres_pipeline.py compares the results with those of psycopg's own cursor.
"""

import select
from collections.abc import Iterable, Sequence
from itertools import count
from typing import Any

import psycopg
from psycopg.adapt import Transformer
from psycopg.errors import error_from_result
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGresult

_MAX_PENDING_RESULTS = 1000
_SUCCESS_STATUSES = (ExecStatus.COMMAND_OK, ExecStatus.TUPLES_OK)


class PipelinedConnection:
    """The subset of the DB-API connection and cursor that the store uses. Prepares each statement once."""

    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self._connection = connection
        self._pgconn = connection.pgconn
        self._pgconn.enter_pipeline_mode()
        self._loaders: dict[str, psycopg.abc.Transformer] = {}
        self._poller = select.poll()
        self._poller.register(self._pgconn.socket, select.POLLIN)
        self._statement_names: dict[str, bytes] = {}
        self._statement_counter = count()
        # One entry per pending result: the SQL if it is the result of a prepare, otherwise None.
        self._pending_results: list[str | None] = []
        self._last_result: PGresult
        self._last_sql = ""

    def cursor(self) -> PipelinedConnection:
        return self

    def execute(self, sql: str, arguments: Sequence[Any] = ()) -> None:
        self._enqueue_statement(sql, arguments)
        self._last_sql = sql
        if len(self._pending_results) > _MAX_PENDING_RESULTS:
            self.flush_statements()

    def executemany(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        for arguments in rows:
            self.execute(sql, arguments)

    def fetchall(self) -> list[Any]:
        self.flush_statements()
        return self._load_rows(self._last_sql, self._last_result)

    @property
    def rowcount(self) -> int:
        self.flush_statements()
        return self._last_result.command_tuples or 0

    def flush_statements(self) -> None:
        if not self._pending_results:
            return
        pending_results, self._pending_results = self._pending_results, []
        self._send_pipeline()
        failed_result = None
        for prepared_sql in pending_results:
            self._last_result = result = self._read_next_result()
            if result.status not in _SUCCESS_STATUSES:
                failed_result = failed_result or result
                if prepared_sql:
                    del self._statement_names[prepared_sql]
        self._read_next_result()  # The result of the sync point.
        if failed_result:
            raise error_from_result(failed_result)

    def rollback(self) -> None:
        self.execute("ROLLBACK")
        self.flush_statements()

    def close(self) -> None:
        self._connection.close()

    def _load_rows(self, sql: str, result: PGresult) -> list[Any]:
        if not result.ntuples:
            return []
        is_new = sql not in self._loaders
        if is_new:
            self._loaders[sql] = Transformer(self._connection)
        loader = self._loaders[sql]
        loader.set_pgresult(result, set_loaders=is_new)
        rows = loader.load_rows(0, result.ntuples, tuple)
        loader.set_pgresult(None, set_loaders=False)
        return rows

    def _enqueue_statement(self, sql: str, arguments: Sequence[Any]) -> None:
        values = [None if value is None else to_postgres_text(value).encode() for value in arguments]
        if (name := self._statement_names.get(sql)) is None:
            name = self._statement_names[sql] = b"s%d" % next(self._statement_counter)
            self._pgconn.send_prepare(name, sql.encode())
            self._pending_results.append(sql)
        self._pgconn.send_query_prepared(name, values)
        self._pending_results.append(None)

    def _send_pipeline(self) -> None:
        self._pgconn.pipeline_sync()
        while self._pgconn.flush():
            self._poller.modify(self._pgconn.socket, select.POLLIN | select.POLLOUT)
            self._poller.poll()
            self._poller.modify(self._pgconn.socket, select.POLLIN)
            self._pgconn.consume_input()

    def _read_next_result(self) -> PGresult:
        # libpq returns one None between the results of two statements. A second None means that no result will arrive.
        for _ in range(2):
            while self._pgconn.is_busy():
                self._poller.poll()
                self._pgconn.consume_input()
            if result := self._pgconn.get_result():
                return result
        raise psycopg.OperationalError("the connection was lost")


def to_postgres_text(value: object) -> str:
    """Return `value` in PostgreSQL's text format.

    NUL, which program output may contain, is replaced because PostgreSQL text cannot store it.
    """
    return f"\\x{value.hex()}" if type(value) is bytes else str(value).replace("\0", "\ufffd")
