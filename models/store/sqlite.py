"""The default database: a SQLite file in the home directory."""

import sqlite3
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import closing
from itertools import batched
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Table

from crewboard.models.core.errors import PersistenceError
from crewboard.models.store.database import Database

# Secrets pass through the outbox, so deleted content is also overwritten.
_WRITER_PRAGMAS = (
    "journal_mode=WAL",
    "synchronous=FULL",
    "foreign_keys=ON",
    "secure_delete=FAST",
    "temp_store=MEMORY",
)
# Every write invalidates a reader's cache, so the default of 2 MB per reader would rarely be reused.
_READER_PRAGMAS = ("query_only=ON", "cache_size=-512")
_INSERT_BATCH_SIZE = 1000


class SQLite(Database):
    is_shared = False
    failure_hint = "Check the free space and permissions of the bot's home directory"
    begin_write_statements = ("BEGIN IMMEDIATE",)
    begin_read_statement = "BEGIN"

    def __init__(self, path: Path) -> None:
        self.path = path
        super().__init__(URL.create("sqlite", database=str(path)))

    def __str__(self) -> str:
        return str(self.path)

    def _open_connection(self) -> sqlite3.Connection:
        return sqlite3.connect(
            self.path, isolation_level=None, check_same_thread=False, cached_statements=512
        )

    def create_connection(self, *, writing: bool) -> Any:
        connection = self._open_connection()
        for pragma in _WRITER_PRAGMAS if writing else _READER_PRAGMAS:
            connection.execute(f"PRAGMA {pragma}")
        return connection

    def flush_statements(self, cursor: Any) -> None:
        """Do nothing: SQLite defers no statements."""

    def rollback_sequences(self, cursor: Any, first_ids: Mapping[str, int]) -> None:
        """Do nothing: SQLite rolls back its sequences with the rows."""

    def commit_transaction(self, cursor: Any, topics: Collection[str] = ()) -> None:
        cursor.execute("COMMIT")

    def is_database_failure(self, error: Exception) -> bool:
        return _get_error_code(error) & 0xFF not in (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CONSTRAINT)

    def is_connection_error(self, error: Exception) -> bool:
        return False

    def may_have_committed(self, error: Exception) -> bool:
        # The commit record was written, and the next startup may find it intact.
        return _get_error_code(error) == sqlite3.SQLITE_IOERR_FSYNC

    def to_persistence_error(self, error: Exception) -> PersistenceError:
        return PersistenceError(
            f"The store cannot be used ({error}), so nothing was changed.",
            f"{self.failure_hint}, then try again.",
        )

    def prepare_upgrade(self, connection: Connection, revision: str) -> None:
        self.copy_to_file(self.path.with_suffix(f".before-{revision}.db"))

    def require_unused(self, connection: Connection, consequence: str) -> None:
        """Do nothing: a SQLite store has one home directory, whose lock shows whether a bot is running."""

    def copy_to_file(self, target: Path) -> None:
        with closing(self._open_connection()) as source, closing(sqlite3.connect(target)) as copy:
            source.backup(copy)

    def load_rows(self, connection: Connection, table: Table, rows: Iterable[Sequence[Any]]) -> None:
        column_names = table.c.keys()
        for batch in batched(rows, _INSERT_BATCH_SIZE, strict=False):
            connection.execute(table.insert(), [dict(zip(column_names, row, strict=True)) for row in batch])

    def get_last_ids(self, connection: Connection) -> dict[str, int]:
        return {row.name: row.seq for row in connection.exec_driver_sql("SELECT * FROM sqlite_sequence")}

    def set_last_ids(self, connection: Connection, last_ids: Mapping[str, int]) -> None:
        for table, last_id in last_ids.items():
            connection.exec_driver_sql("DELETE FROM sqlite_sequence WHERE name = ?", (table,))
            connection.exec_driver_sql("INSERT INTO sqlite_sequence VALUES (?, ?)", (table, last_id))


class ReadOnlySQLite(SQLite):
    """A store that is inspected from outside the bot, without any change to its files."""

    def _open_connection(self) -> sqlite3.Connection:
        # Without a write-ahead log the file is complete and not in use, and even a read-only connection would leave a
        # log behind.
        mode = "mode=ro" if Path(f"{self.path.resolve()}-wal").exists() else "immutable=1"
        return sqlite3.connect(f"{self.path.as_uri()}?{mode}", uri=True, isolation_level=None)

    def find_corruption(self) -> str | None:
        """Describe the first integrity or foreign key error in the file, or return None."""
        try:
            with closing(self._open_connection()) as connection:
                integrity_result: str = connection.execute("PRAGMA integrity_check(1)").fetchone()[0]
                violation = connection.execute("PRAGMA foreign_key_check").fetchone()
        except sqlite3.DatabaseError as error:
            return str(error)
        if integrity_result != "ok":
            return integrity_result
        return f"a row of {violation[0]} refers to a missing {violation[2]}" if violation else None


def _get_error_code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR)
