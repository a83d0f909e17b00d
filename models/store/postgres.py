"""A PostgreSQL database, which several bot processes may share.

Each process also keeps one session open, for presence, notifications and leadership. The server releases a session's
advisory locks as soon as it closes, and closes it after an idle timeout. Leadership therefore never depends on the
clocks of two machines.
"""

import os
import secrets
from collections.abc import AsyncIterator, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from typing import Any
from zlib import crc32

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.types.json import set_json_loads
from pydantic import SecretStr
from pydantic_core import from_json, to_json
from sqlalchemy import URL, Connection, Table, column, text
from sqlmodel import SQLModel

from crewboard.models.core.errors import PersistenceError, StartupError
from crewboard.models.store.database import (
    SESSION_IDLE_TIMEOUT_SECONDS,
    DatabaseSession,
    DuplicateHostError,
    SharedDatabase,
)
from crewboard.models.store.postgres_pipeline import PipelinedConnection, to_postgres_text
from crewboard.models.store.signals import TopicNotifier
from crewboard.models.store.statement import Converter, Statement, get_encoder
from crewboard.models.store.transaction import Transaction

# The key of an advisory lock is a pair of integers. A board has a dedicated database, so no other program uses these.
_BOARD_LOCK_CLASS = 0x43524557
_HOST_LOCK_CLASS = _BOARD_LOCK_CLASS + 1

# Held by every write transaction.
_WRITE_LOCK = f"{_BOARD_LOCK_CLASS}, 1"
# Held by the leader's session.
_LEADER_LOCK = f"{_BOARD_LOCK_CLASS}, 2"
# Shared by the sessions of all running processes.
_RUNNING_LOCK = f"{_BOARD_LOCK_CLASS}, 3"

_SELECT_HELD_HOST_LOCKS = Statement[tuple[int]](
    text(
        f"SELECT objid FROM pg_locks WHERE locktype = 'advisory' AND classid = {_HOST_LOCK_CLASS} AND granted"
        " AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
    ).columns(column("objid"))
)

_NOTIFICATION_CHANNEL = "crewboard"

_MIN_SERVER_VERSION = 14
_MAX_NOTIFICATION_BYTES = 7900
# The URL can override these. They bound the wait for an unresponsive server.
_CONNECTION_DEFAULTS = {
    "application_name": "crewboard",
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 1,
    "keepalives_count": 5,
    "tcp_user_timeout": 10_000,
}
_SESSION_SETUP_SQL = """
    SET TimeZone = 'UTC'; SET DateStyle = 'ISO'; SET client_min_messages = error;
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'
"""
# Each statement is written for an index. With default settings, the planner would either replan it on every execution,
# which costs more than running it, or cache a plan made while the tables were nearly empty. Such a plan may also scan a
# whole index, to feed a join or avoid a sort, where a few lookups would suffice.
_PLANNER_SETUP_SQL = """
    SET plan_cache_mode = force_generic_plan; SET enable_seqscan = off; SET enable_bitmapscan = off;
    SET enable_mergejoin = off; SET enable_hashjoin = off; SET random_page_cost = 1;
    SET jit = off; SET max_parallel_workers_per_gather = 0
"""
# A process that hangs or is disconnected while it holds the write lock would block all others.
_WRITER_SETUP_SQL = "SET idle_in_transaction_session_timeout = '8s'"

# SQLSTATE prefixes: a broken connection, a server that is stopping or starting, a terminated session.
_CONNECTION_ERROR_SQLSTATES = ("08", "57P", "25P03")
# Insufficient resources, a cancelled statement, system and internal errors, a standby, a denied lock or privilege.
_DATABASE_FAILURE_SQLSTATES = ("53", "57", "58", "XX", "25006", "55P03", "42501")


class PostgresSession:
    def __init__(self, connection: psycopg.AsyncConnection[Any], origin_id: str) -> None:
        self._connection = connection
        self._origin_id = origin_id
        self._is_leader = False

    async def send_heartbeat(self, *, try_leader_lock: bool) -> bool:
        if try_leader_lock and not self._is_leader:
            self._is_leader = await self._try_lock(_LEADER_LOCK)
        else:
            await self._connection.execute("SELECT")
        return self._is_leader

    async def forward_notifications(self, notifier: TopicNotifier, duration_seconds: float) -> None:
        async for notification in self._connection.notifies(timeout=duration_seconds):
            origin_id, topics = from_json(notification.payload)
            if origin_id == self._origin_id:
                continue
            if topics:
                notifier.publish_topics(topics)
            else:
                notifier.notify_all_subscribers()

    async def _try_lock(self, lock: str) -> bool:
        cursor = await self._connection.execute(f"SELECT pg_try_advisory_lock({lock})")
        return await cursor.fetchone() == (True,)

    async def register_host(self, host: str) -> None:
        await self._connection.execute(
            f"SET idle_session_timeout = '{SESSION_IDLE_TIMEOUT_SECONDS}s'; LISTEN {_NOTIFICATION_CHANNEL};"
            f"SELECT pg_advisory_lock_shared({_RUNNING_LOCK})"
        )
        if not await self._try_lock(f"{_HOST_LOCK_CLASS}, {_get_host_lock_key(host)}"):
            raise DuplicateHostError(host)


class Postgres(SharedDatabase):
    failure_hint = "Check the database setting, and that PostgreSQL is running and has free disk space"
    # At this isolation level, each statement sees everything committed before the lock was granted.
    begin_write_statements = (
        "BEGIN ISOLATION LEVEL READ COMMITTED",
        f"SELECT pg_advisory_xact_lock({_WRITE_LOCK})",
    )
    begin_read_statement = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"

    def __init__(self, url: SecretStr) -> None:
        try:
            url_parameters = conninfo_to_dict(url.get_secret_value())
        except psycopg.Error, UnicodeError:
            # The driver's error message would quote the URL.
            raise StartupError(
                "The PostgreSQL driver cannot parse the database URL.",
                "Write it like postgresql://USER:PASSWORD@HOST:5432/NAME, and check any options after the ?.",
            ) from None
        env_parameters = {"password": password} if (password := os.environ.get("PGPASSWORD")) else {}
        self.parameters: dict[str, Any] = _CONNECTION_DEFAULTS | env_parameters | url_parameters
        self.parameters |= {"client_encoding": "UTF8", "autocommit": True}
        # Distinguishes this process's notifications from those of other processes.
        self.origin_id = secrets.token_hex(4)
        super().__init__(URL.create("postgresql+psycopg"), paramstyle="numeric_dollar")

    def __str__(self) -> str:
        host, port, name = (self.parameters.get(key) for key in ("host", "port", "dbname"))
        if str(host).startswith("/"):
            return f"postgresql:///{name or ''}?host={host}"
        return f"postgresql://{host or ''}{f':{port}' if port else ''}/{name or ''}"

    def list_credential_files(self) -> list[Path]:
        def resolve_path(key: str, variable: str, default: str) -> Path:
            return Path(self.parameters.get(key) or os.environ.get(variable) or Path.home() / default)

        key_path = resolve_path("sslkey", "PGSSLKEY", ".postgresql/postgresql.key")
        # If the bot has its own password, the password file stays available to the user's builds.
        if self.parameters.get("password"):
            return [key_path]
        return [key_path, resolve_path("passfile", "PGPASSFILE", ".pgpass")]

    def _open_connection(self) -> psycopg.Connection[Any]:
        connection = psycopg.connect(**self.parameters, cursor_factory=psycopg.RawCursor)
        connection.server_cursor_factory = psycopg.RawServerCursor
        try:
            self._check_server_compatibility(connection.info)
            connection.execute(_SESSION_SETUP_SQL)
        except BaseException:
            connection.close()
            raise
        return connection

    def _check_server_compatibility(self, server: psycopg.ConnectionInfo) -> None:
        if (version := server.server_version // 10_000) < _MIN_SERVER_VERSION:
            raise StartupError(
                f"The server of {self} is PostgreSQL {version}.", f"Use {_MIN_SERVER_VERSION} or later."
            )
        if (encoding := server.parameter_status("server_encoding")) not in ("UTF8", "SQL_ASCII"):
            raise StartupError(
                f"The database {self} is encoded in {encoding}, which cannot store all Unicode text.",
                "Create one in UTF-8: createdb --encoding UTF8 --template template0 NAME",
            )

    def create_connection(self, *, writing: bool) -> PipelinedConnection:
        connection = self._open_connection()
        connection.execute(f"{_PLANNER_SETUP_SQL}; {_WRITER_SETUP_SQL}" if writing else _PLANNER_SETUP_SQL)
        set_json_loads(from_json, connection)
        return PipelinedConnection(connection)

    def open_session(self, host: str) -> AbstractAsyncContextManager[DatabaseSession]:
        return _open_postgres_session(self.parameters, self.origin_id, host)

    def filter_connected_hosts(self, tx: Transaction, hosts: Collection[str]) -> set[str]:
        locked_keys = set(tx.fetch_column(_SELECT_HELD_HOST_LOCKS))
        return {host for host in hosts if _get_host_lock_key(host) in locked_keys}

    def flush_statements(self, cursor: PipelinedConnection) -> None:
        cursor.flush_statements()

    def rollback_sequences(self, cursor: PipelinedConnection, first_ids: Mapping[str, int]) -> None:
        # Safe only because the write lock is still held, so no other transaction has allocated a later id.
        for table, first_id in first_ids.items():
            cursor.execute("SELECT setval(pg_get_serial_sequence($1, 'id'), $2, false)", [table, first_id])

    def commit_transaction(self, cursor: PipelinedConnection, topics: Collection[str] = ()) -> None:
        if topics:
            payload = to_json([self.origin_id, list(topics)])
            if len(payload) > _MAX_NOTIFICATION_BYTES:
                # An empty list means all topics.
                payload = to_json([self.origin_id, []])
            cursor.execute(f"SELECT pg_notify('{_NOTIFICATION_CHANNEL}', $1)", [payload.decode()])
        cursor.execute("COMMIT")
        cursor.flush_statements()

    def is_database_failure(self, error: Exception) -> bool:
        return self.is_connection_error(error) or _get_sqlstate(error).startswith(_DATABASE_FAILURE_SQLSTATES)

    def is_connection_error(self, error: Exception) -> bool:
        if sqlstate := _get_sqlstate(error):
            return sqlstate.startswith(_CONNECTION_ERROR_SQLSTATES)
        # Client-side errors have no SQLSTATE. libpq reports a lost connection as a bare DatabaseError.
        return isinstance(error, psycopg.OperationalError) or type(error) is psycopg.DatabaseError

    def may_have_committed(self, error: Exception) -> bool:
        # Only severity ERROR, from a server that is still connected, guarantees a rollback.
        severity = error.diag.severity_nonlocalized if isinstance(error, psycopg.Error) else None
        return severity != "ERROR"

    def to_persistence_error(self, error: Exception) -> PersistenceError:
        # Unauthenticated clients see this too, since no token can be checked, so it omits the database's location.
        cause = "cannot be reached" if self.is_connection_error(error) else f"cannot be used ({error})"
        return PersistenceError(
            f"The database {cause}, so nothing was changed.", f"{self.failure_hint}, then try again."
        )

    def prepare_upgrade(self, connection: Connection, revision: str) -> None:
        self.require_unused(connection, "it cannot be migrated")

    def require_unused(self, connection: Connection, consequence: str) -> None:
        if not connection.exec_driver_sql(f"SELECT pg_try_advisory_xact_lock({_RUNNING_LOCK})").scalar():
            raise StartupError(
                f"Another Crewboard process is using {self}, so {consequence}.",
                "Nothing was changed. Stop every process that uses it, then try again.",
            )

    def load_rows(self, connection: Connection, table: Table, rows: Iterable[Sequence[Any]]) -> None:
        dialect = self.engine.dialect
        quote = dialect.identifier_preparer.quote
        encoders = [get_encoder(table_column.type, dialect) for table_column in table.c]

        def encode_value(encode: Converter | None, value: Any) -> str | None:
            return None if value is None else to_postgres_text(encode(value) if encode else value)

        driver: Any = connection.connection.driver_connection
        # Foreign keys are checked at the end of the statement, so a row may precede the row that it references.
        statement = f"COPY {quote(table.name)} ({', '.join(map(quote, table.c.keys()))}) FROM STDIN"
        with driver.cursor().copy(statement) as copy:
            for row in rows:
                copy.write_row(list(map(encode_value, encoders, row, strict=True)))
        connection.exec_driver_sql(f"ANALYZE {quote(table.name)}")

    def get_last_ids(self, connection: Connection) -> dict[str, int]:
        last_ids = {
            name: connection.exec_driver_sql(f"SELECT last_value FROM {sequence} WHERE is_called").scalar()
            for name, sequence in _get_sequence_names(connection).items()
        }
        return {name: last_id for name, last_id in last_ids.items() if last_id}

    def set_last_ids(self, connection: Connection, last_ids: Mapping[str, int]) -> None:
        for name, sequence in _get_sequence_names(connection).items():
            id_column = SQLModel.metadata.tables[name].autoincrement_column
            assert id_column is not None
            max_id = connection.exec_driver_sql(f'SELECT max("{id_column.name}") FROM "{name}"').scalar()
            last_id = max(last_ids.get(name, 0), max_id or 0)
            connection.exec_driver_sql("SELECT setval($1, $2, $3)", (sequence, last_id or 1, last_id > 0))


def _get_host_lock_key(host: str) -> int:
    """Return the key, within `_HOST_LOCK_CLASS`, of the lock that the running process of `host` holds."""
    return crc32(host.encode()) >> 1


@asynccontextmanager
async def _open_postgres_session(
    parameters: Mapping[str, Any], origin_id: str, host: str
) -> AsyncIterator[PostgresSession]:
    try:
        connection = await psycopg.AsyncConnection.connect(**parameters)
        try:
            postgres_session = PostgresSession(connection, origin_id)
            await postgres_session.register_host(host)
            yield postgres_session
        finally:
            await connection.close()
    except psycopg.Error as error:
        cause = str(error).strip().splitlines()[0].rstrip(".")
        raise PersistenceError(
            f"The database cannot be reached: {cause}.", "The bot keeps retrying."
        ) from None


def _get_sequence_names(connection: Connection) -> dict[str, str]:
    """Return the name of each table's id sequence, keyed by table name."""
    query = "SELECT pg_get_serial_sequence(quote_ident($1), $2)"
    return {
        name: connection.exec_driver_sql(query, (name, table.autoincrement_column.name)).scalar_one()
        for name, table in SQLModel.metadata.tables.items()
        if table.autoincrement_column is not None
    }


def _get_sqlstate(error: Exception) -> str:
    return (error.sqlstate or "") if isinstance(error, psycopg.Error) else ""
