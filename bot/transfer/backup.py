"""Copy a whole store: to a backup, from a backup, or from SQLite to PostgreSQL."""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from crewboard.bot.home import Home
from crewboard.bot.transfer.files import create_private_file
from crewboard.models import migrations
from crewboard.models.core.datetimes import get_system_time
from crewboard.models.core.errors import (
    ConflictError,
    CrewboardError,
    InvalidInputError,
    PersistenceError,
    ProcessRunningError,
    StartupError,
)
from crewboard.models.core.files import sync_path
from crewboard.models.jobs import execution
from crewboard.models.jobs.records import format_job_id
from crewboard.models.migrations import get_stored_revision, migrate_database, translate_database_errors
from crewboard.models.settings import Settings
from crewboard.models.store import snapshots
from crewboard.models.store.database import Database
from crewboard.models.store.snapshots import copy_board
from crewboard.models.store.sqlite import ReadOnlySQLite, SQLite
from crewboard.models.tables.jobs import Job
from crewboard.models.transfer import restore
from crewboard.scheduler.jobs.directory import JobDirectory

_NOTHING_CHANGED_HINT = "Nothing was changed."


def create_backup(home: Home, settings: Settings, file: Path, *, replace: bool) -> dict[str, Any]:
    database = home.get_database(settings)
    if not (database.is_shared or home.store_path.exists()):
        raise InvalidInputError(
            f"There is no store in {home.directory}.", "Check CREWBOARD_HOME, or first `run` the bot."
        )
    _reject_internal_file(home, file)
    revision = get_stored_revision(database) if database.is_shared else None
    if revision and revision != migrations.REVISIONS[-1]:
        raise StartupError(
            f"The store {database} has the older format {revision}, which this release cannot copy.",
            "Use pg_dump or the previous release's `backup`. `run` then migrates the store.",
        )
    with create_private_file(file, replace=replace) as temporary_path:
        snapshots.create_snapshot(database, temporary_path)
        backup_database = ReadOnlySQLite(temporary_path)
        if corruption := backup_database.find_corruption():
            raise PersistenceError(
                f"The copy is damaged ({corruption}), so no backup was saved.",
                "`doctor` checks the store itself.",
            )
        task_count = snapshots.run_read_transaction(backup_database, settings, restore.count_tasks)
        with translate_database_errors(backup_database, "could not be written"):
            snapshots.run_write_transaction(SQLite(temporary_path), settings, restore.erase_agent_secrets)
            snapshots.compact_snapshot(temporary_path)
    return {"file": str(file), "tasks": task_count, "bytes": file.stat().st_size}


def restore_backup(home: Home, settings: Settings, file: Path) -> dict[str, Any]:
    if pid := home.get_running_pid():
        raise ProcessRunningError(
            f"The bot is running, as process {pid}.", f"{_NOTHING_CHANGED_HINT} Stop it first."
        )
    _reject_internal_file(home, file)
    _validate_backup(file)
    with (
        home.acquire_lock(),
        tempfile.TemporaryDirectory(dir=home.directory, prefix=".restoring-") as directory,
    ):
        database = home.get_database(settings)
        current_database = _open_current_database(home, database, Path(directory))
        current_access, started_jobs = _read_current_state(current_database, settings)
        _require_no_running_jobs(home, started_jobs)
        staged_database = SQLite(Path(directory) / home.store_path.name)
        staged_database.path.touch(mode=0o600)
        snapshots.create_snapshot(ReadOnlySQLite(file), staged_database.path)
        migrate_database(staged_database)
        summary = snapshots.run_write_transaction(
            staged_database, settings, lambda tx: restore.finalize_restore(tx, current_access)
        )
        if current_database and summary["access_kept"]:
            snapshots.advance_sequences(staged_database, current_database)
        # This prevents restarting a job that is running according to the backup but has left no record.
        JobDirectory(home.jobs_directory).clear_boot_time()
        if database.is_shared:
            archive_path = _replace_server_database(home, database, staged_database)
        else:
            archive_path = _replace_store_file(home, staged_database.path)
    return summary | {"file": str(file), "replaced": archive_path and str(archive_path)}


def move_to_postgres(home: Home, settings: Settings) -> dict[str, Any]:
    source = SQLite(home.store_path)
    target = home.get_database(settings)
    if not target.is_shared:
        raise InvalidInputError(
            "The database setting is not set, so there is nowhere to move the board.",
            'Add database = "postgresql://USER:PASSWORD@HOST/NAME" at the top of config.toml.',
        )
    if not home.store_path.exists():
        raise InvalidInputError(
            f"There is no SQLite board in {home.directory}.",
            "Check CREWBOARD_HOME. `run` starts a new board.",
        )
    if pid := home.get_running_pid():
        raise ProcessRunningError(
            f"The bot is running, as process {pid}.", "Stop it first. Its jobs keep running."
        )
    with home.acquire_lock():
        migrate_database(source)
        row_counts = copy_board(source, target)
        # Archive the file, so that a bot without the `database` setting does not keep using the moved board.
        archive_path = home.store_path.with_suffix(".moved.db")
        snapshots.create_snapshot(source, archive_path)
        for suffix in snapshots.SQLITE_FILE_SUFFIXES:
            home.store_path.with_name(home.store_path.name + suffix).unlink(missing_ok=True)
    return {"database": str(target), "rows": row_counts, "kept": str(archive_path)}


def reject_unmoved_board(home: Home, database: Database) -> None:
    """Raise StartupError if the shared `database` is empty while the SQLite store holds a board.

    A new board there would look like total data loss, and would block `move`, which needs an empty database.
    """
    if not (database.is_shared and home.store_path.exists()):
        return
    if get_stored_revision(database) is None and get_stored_revision(ReadOnlySQLite(home.store_path)):
        raise StartupError(
            f"The database {database} is empty, and {home.store_path} holds a board.",
            "`move` copies that board to the database. To start a new board instead, move the file elsewhere.",
        )


def _reject_internal_file(home: Home, file: Path) -> None:
    store_files = [Path(f"{home.store_path}{suffix}") for suffix in snapshots.SQLITE_FILE_SUFFIXES]
    internal_files = (*store_files, home.config_path, home.owner_token_path, home.lock_path)
    if file.resolve() in [path.resolve() for path in internal_files]:
        raise ConflictError(f"{file} is one of the bot's own files.", "Give the path of a backup.")


def _open_current_database(home: Home, database: Database, directory: Path) -> Database | None:
    """Return the store to be replaced, in the current format, or None.

    A SQLite file must stay unchanged, so a copy in `directory` is migrated.
    """
    if database.is_shared:
        with (
            translate_database_errors(database, "cannot be restored"),
            database.open_engine_transaction(writing=True) as connection,
        ):
            database.require_unused(connection, "nothing can be restored there")
        if not get_stored_revision(database):
            return None
        migrate_database(database)
        return database
    if not home.store_path.exists():
        return None
    current_database = ReadOnlySQLite(home.store_path)
    with suppress(CrewboardError):
        if get_stored_revision(current_database) not in (None, migrations.REVISIONS[-1]):
            migrated_copy = SQLite(directory / "replaced.db")
            snapshots.create_snapshot(current_database, migrated_copy.path)
            migrate_database(migrated_copy)
            return migrated_copy
    return current_database


def _read_current_state(
    database: Database | None, settings: Settings
) -> tuple[restore.AccessState | None, list[Job]]:
    """Return the access state and the started jobs of the store to be replaced, as far as it is readable."""
    access_state = None
    started_jobs: list[Job] = []
    if database:
        # A store is often replaced because it is unreadable, so ignore any error.
        with suppress(Exception):
            access_state = snapshots.run_read_transaction(database, settings, restore.get_access_state)
            started_jobs = snapshots.run_read_transaction(
                database, settings, execution.list_jobs_with_process
            )
    return access_state, started_jobs


def _validate_backup(file: Path) -> None:
    hint = f"{_NOTHING_CHANGED_HINT} Give a file that `backup` wrote. For a file from `export`, use `import`."
    if not file.is_file():
        raise InvalidInputError(f"There is no file {file}.", hint)
    backup_database = ReadOnlySQLite(file)
    if corruption := backup_database.find_corruption():
        raise InvalidInputError(f"{file} is not a backup, or is damaged: {corruption}.", hint)
    try:
        revision = get_stored_revision(backup_database)
    except migrations.NewerFormatError as error:
        raise InvalidInputError(error.message, error.hint) from None
    except StartupError as error:
        raise InvalidInputError(error.message, hint) from None
    if revision is None:
        raise InvalidInputError(f"{file} is empty.", hint)


def _require_no_running_jobs(home: Home, started_jobs: list[Job]) -> None:
    """Raise if any of `started_jobs` is running. The restored store might lack it, and then nothing could stop it."""
    job_directory = JobDirectory(home.jobs_directory)
    job_ids = [format_job_id(job.id) for job in started_jobs if job_directory.read_status(job)[1]]
    if job_ids:
        raise ProcessRunningError(
            f"Jobs are still running: {', '.join(job_ids)}.",
            f"{_NOTHING_CHANGED_HINT} Wait for them, or start the bot and use `job cancel {job_ids[0]} --force`.",
        )


def _create_archive_path(home: Home) -> Path:
    directory = tempfile.mkdtemp(dir=home.directory, prefix=f"replaced-{get_system_time():%Y%m%d-%H%M%S}-")
    return Path(directory) / home.store_path.name


def _replace_server_database(home: Home, database: Database, staged_database: SQLite) -> Path | None:
    """Replace the board in a server `database`. Return the path of the previous board's archive, if any."""
    archive_path = None
    if get_stored_revision(database):
        snapshots.create_snapshot(database, archive_path := _create_archive_path(home))
    copy_board(staged_database, database, replace=True)
    return archive_path


def _replace_store_file(home: Home, staged_path: Path) -> Path | None:
    """Replace the store file atomically. Return the path of the previous store's archive, if any."""
    archive_path = None
    try:
        if home.store_path.exists():
            archive_path = _create_archive_path(home)
            for suffix in snapshots.SQLITE_FILE_SUFFIXES:
                if Path(f"{home.store_path}{suffix}").exists():
                    sync_path(Path(shutil.copy2(f"{home.store_path}{suffix}", archive_path.parent)))
            sync_path(archive_path.parent)
        sync_path(staged_path)
        # The old store's write-ahead log must never be applied to the new one.
        for suffix in snapshots.SQLITE_FILE_SUFFIXES[1:]:
            Path(f"{home.store_path}{suffix}").unlink(missing_ok=True)
        staged_path.replace(home.store_path)
        sync_path(home.directory)
    except OSError as error:
        raise PersistenceError(
            f"The backup could not replace the store: {error.strerror}.",
            "Free some disk space, and try again.",
        ) from None
    return archive_path
