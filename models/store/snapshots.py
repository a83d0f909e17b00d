"""Whole-store operations for `backup`, `restore` and `move`: snapshots, and copies between either engine."""

import pkgutil
import sqlite3
from collections.abc import Callable
from contextlib import closing
from importlib import import_module
from pathlib import Path

from sqlalchemy import Connection, Table, func, select
from sqlmodel import SQLModel

from crewboard.models import migrations, tables
from crewboard.models.core.datetimes import get_system_time
from crewboard.models.core.errors import ConflictError, PersistenceError, StartupError
from crewboard.models.settings import Settings
from crewboard.models.store.database import Database
from crewboard.models.store.sqlite import SQLite
from crewboard.models.store.transaction import Transaction

_COPY_BATCH_SIZE = 2000

# The suffixes of the files that make up a SQLite store.
SQLITE_FILE_SUFFIXES = ("", "-wal", "-shm", "-journal")


def list_tables() -> list[Table]:
    """Return all tables, each after the tables that it references."""
    for module in pkgutil.iter_modules(tables.__path__):
        import_module(f"{tables.__name__}.{module.name}")
    return SQLModel.metadata.sorted_tables


def copy_board(source: Database, target: Database, *, replace: bool = False) -> dict[str, int]:
    """Atomically copy a snapshot of `source` into `target`, and return the row count of each table.

    `target` must be empty unless `replace` is true. Ids are preserved, and no id that `source` has allocated is
    reused.
    """
    if migrations.get_stored_revision(source) != migrations.REVISIONS[-1]:
        raise StartupError(f"The store {source} is empty or in an older format.", "`run` migrates it.")
    is_new = migrations.get_stored_revision(target) is None
    with migrations.translate_database_errors(target, "could not be written"):
        with (
            source.open_engine_transaction() as source_connection,
            target.open_engine_transaction(writing=True) as target_connection,
        ):
            if replace and not is_new:
                for table in reversed(list_tables()):
                    target_connection.execute(table.delete())
            if not is_new and any(_count_rows(target_connection, table) for table in list_tables()):
                raise ConflictError(
                    f"{target} already contains a board.", "Nothing was changed. Specify an empty database."
                )
            target.require_unused(target_connection, "nothing can be copied there")
            migrations.upgrade_schema(target_connection)
            row_counts = {}
            for table in list_tables():
                rows = source_connection.execute(select(table).execution_options(yield_per=_COPY_BATCH_SIZE))
                target.load_rows(target_connection, table, rows)
                row_counts[table.name] = _count_rows(target_connection, table)
            target.set_last_ids(target_connection, source.get_last_ids(source_connection))
        return row_counts


def create_snapshot(database: Database, target: Path) -> None:
    """Write a consistent snapshot of `database` to the single file `target`, without blocking writers."""
    if not isinstance(database, SQLite):
        copy_board(database, SQLite(target))
        return
    try:
        database.copy_to_file(target)
        with closing(sqlite3.connect(target)) as connection:
            connection.execute("PRAGMA journal_mode=DELETE")
    except sqlite3.Error as error:
        raise PersistenceError(
            f"{database} could not be copied: {error}.",
            "Nothing was changed. Check the free space and the permissions.",
        ) from None


def compact_snapshot(path: Path) -> None:
    """Vacuum the database at `path` into a single file, leaving no deleted data in free pages."""
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript("PRAGMA journal_mode=DELETE; VACUUM")


def run_read_transaction[R](
    database: Database, settings: Settings, transaction_function: Callable[[Transaction], R]
) -> R:
    with database.open_transaction(settings, get_system_time()) as tx:
        return transaction_function(tx)


def run_write_transaction[R](
    database: Database, settings: Settings, transaction_function: Callable[[Transaction], R]
) -> R:
    """Run `transaction_function` in a write transaction on a store that no bot is using."""
    with database.open_transaction(settings, get_system_time(), writing=True) as tx:
        return transaction_function(tx)


def advance_sequences(database: Database, newer_database: Database) -> None:
    """Advance the sequences of `database` past every id that `newer_database` has allocated.

    An old button or message then never refers to a different task.
    """
    with (
        newer_database.open_engine_transaction() as source_connection,
        database.open_engine_transaction(writing=True) as target_connection,
    ):
        current_last_ids = database.get_last_ids(target_connection)
        last_ids = {
            name: max(last_id, current_last_ids.get(name, 0))
            for name, last_id in newer_database.get_last_ids(source_connection).items()
        }
        database.set_last_ids(target_connection, last_ids)


def _count_rows(connection: Connection, table: Table) -> int:
    return connection.execute(select(func.count()).select_from(table)).scalar_one()
