"""Migrates a store, or stored JSON, to the current format. Each file in `versions` is named after its revision."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, inspect
from sqlalchemy.exc import DBAPIError

# Alembic is slow to import, and most startups do not need it.
lazy from alembic import command
lazy from alembic.config import Config

from crewboard.models.core.errors import StartupError
from crewboard.models.store.database import Database

MIGRATIONS_DIRECTORY = Path(__file__).parent
REVISIONS = sorted(path.name.partition("_")[0] for path in MIGRATIONS_DIRECTORY.glob("versions/[0-9]*.py"))

_UNCHANGED_HINT = "The store was not changed."


class NewerFormatError(StartupError):
    """The store was written by a later release."""


@contextmanager
def translate_database_errors(
    database: Database, failure_description: str, hint: str | None = None
) -> Iterator[None]:
    """Convert database errors raised in the block into StartupError."""
    try:
        yield
    except (DBAPIError, database.engine.dialect.loaded_dbapi.Error) as error:
        cause = getattr(error, "orig", error)
        if database.is_connection_error(cause):
            failure_description = "cannot be reached"
        first_line = str(cause).strip().splitlines()[0].rstrip(".")
        raise StartupError(
            f"The store {database} {failure_description}: {first_line}.",
            f"{_UNCHANGED_HINT} {hint or database.failure_hint}.",
        ) from None


def get_stored_revision(database: Database) -> str | None:
    """Return the store's revision, or None if it is empty.

    Raises StartupError if this release cannot open the store.
    """
    hint = None if database.is_shared else "Check its permissions, or restore a backup"
    with (
        translate_database_errors(database, "cannot be read", hint),
        database.open_engine_transaction() as connection,
    ):
        return _read_revision(database, connection)


def migrate_database(database: Database) -> None:
    """Bring `database` to the latest revision, in one transaction."""
    if get_stored_revision(database) == REVISIONS[-1]:
        return
    # SQLite's foreign keys are off on this connection: with them on, rebuilding a table deletes its child rows.
    with (
        translate_database_errors(database, "could not be migrated"),
        database.open_engine_transaction(writing=True) as connection,
    ):
        # Another process may have migrated the store while this one waited for the lock.
        if (revision := _read_revision(database, connection)) != REVISIONS[-1]:
            if revision:
                database.prepare_upgrade(connection, REVISIONS[-1])
            upgrade_schema(connection)
            if not database.is_shared:
                _check_foreign_keys(database, connection)


def upgrade_schema(connection: Connection) -> None:
    command.upgrade(build_alembic_config(connection), "head")


def build_alembic_config(connection: Connection) -> Config:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(MIGRATIONS_DIRECTORY).replace("%", "%%"))
    return config


def upgrade_json_from_0001(value: Any) -> Any:
    """Return `value`, a view that release 0.1.0 serialized to a file, in the current format."""
    return import_module(f"{__name__}.versions.0002_standard_names").convert_json(value)


def _read_revision(database: Database, connection: Connection) -> str | None:
    table_names = inspect(connection).get_table_names()
    if not table_names:
        return None
    is_crewboard_store = {"alembic_version", "pass_run"} <= set(table_names)
    query = "SELECT version_num FROM alembic_version"
    revision = connection.exec_driver_sql(query).scalar() if is_crewboard_store else None
    if revision is None:
        if database.is_shared:
            remedy = "Give the board a database of its own."
        else:
            remedy = "Move the file, or use another home directory."
        raise StartupError(
            f"{database} holds something other than a Crewboard store.", f"It was not changed. {remedy}"
        )
    if revision not in REVISIONS:
        raise NewerFormatError(
            f"The store {database} was written by a newer Crewboard (format {revision}).",
            f"{_UNCHANGED_HINT} Upgrade Crewboard.",
        )
    return str(revision)


def _check_foreign_keys(database: Database, connection: Connection) -> None:
    if violation := connection.exec_driver_sql("PRAGMA foreign_key_check").first():
        raise StartupError(
            f"The store {database} could not be migrated: "
            f"a row of {violation.table} would refer to a missing row of {violation.parent}.",
            f"{_UNCHANGED_HINT} Keep using the previous release, and please report this.",
        )
