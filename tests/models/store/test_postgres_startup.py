"""Unusable databases and URLs at startup, and redaction of the password."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import SecretStr

from crewboard.models import migrations
from crewboard.models.core.errors import StartupError
from crewboard.models.settings.schema import parse_database_url
from crewboard.models.store.store import create_database
from tests.support.clients import run_cli

pytestmark = pytest.mark.postgres


def get_startup_error(new_board, database_url):
    with pytest.raises(StartupError) as exc_info:
        new_board(database=database_url)
    return f"{exc_info.value.message} {exc_info.value.hint}"


def test_connection_error_names_cause_without_password(new_board, postgres, tmp_path):
    valid_url = postgres.build_url("migrated")
    password = postgres.password
    for database_url, expected_text in [
        (valid_url.replace(str(postgres.directory), str(tmp_path)), "cannot be reached"),
        (valid_url.replace(password, f"{password}x"), "password authentication failed"),
        (postgres.build_url("absent"), '"absent" does not exist'),
        (f"{valid_url}&{password}", "cannot parse"),
        (valid_url.replace(password, f"a@{password}"), "write @ as %40"),
        (valid_url.replace(password, f"%{password}"), "% as %25"),
        (valid_url.replace("postgresql", "mysql"), "a URL like postgresql://"),
        (postgres.create_database(options="ENCODING LATIN1"), "encoded in LATIN1"),
    ]:
        error_message = get_startup_error(new_board, database_url)
        assert expected_text in error_message
        assert password not in error_message


def test_url_accepts_common_scheme_aliases():
    for scheme in ("postgres", "postgresql+psycopg", " postgresql"):
        assert parse_database_url(f"{scheme}://a:b%40c@h/d ").get_secret_value() == "postgresql://a:b%40c@h/d"


def test_database_with_foreign_tables_is_rejected(new_board, postgres):
    postgres.execute_sql("CREATE TABLE recipe (name text)", database_url := postgres.create_database())
    assert "a database of its own" in get_startup_error(new_board, database_url)


def test_concurrent_processes_migrate_once(postgres):
    database_url = SecretStr(postgres.create_database())
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: migrations.migrate_database(create_database(database_url, None)), range(3)))
    assert migrations.get_stored_revision(create_database(database_url, None)) == migrations.REVISIONS[-1]


def test_migration_is_rejected_while_another_process_runs(board, tmp_path, monkeypatch):
    migrations_directory = shutil.copytree(migrations.MIGRATIONS_DIRECTORY, tmp_path / "migrations")
    migration_source = (
        f"revision = '9000'\ndown_revision = {migrations.REVISIONS[-1]!r}\ndef upgrade(): pass\n"
    )
    (migrations_directory / "versions" / "9000_next.py").write_text(migration_source)
    monkeypatch.setattr(migrations, "MIGRATIONS_DIRECTORY", migrations_directory)
    monkeypatch.setattr(migrations, "REVISIONS", [*migrations.REVISIONS, "9000"])
    with pytest.raises(StartupError, match="Another Crewboard process is using"):
        migrations.migrate_database(board.database)
    board.restart()
    assert migrations.get_stored_revision(board.database) == "9000"


def test_password_is_absent_from_jobs_logs_and_responses(new_board, postgres):
    database_url = postgres.create_database("migrated")
    board = new_board(process=True, start=False, database=database_url, log_format="json")
    board.environment |= {"CREWBOARD_DATABASE": database_url, "PGPASSWORD": postgres.password}
    board.start()
    job = board.owner("job enqueue", command="env", cwd="/")["id"]
    board.owner("job wait", id=job)
    outputs = [board.owner("job logs", id=job)["text"], str(board.owner("status"))]
    postgres.stop()
    doctor = run_cli(board.environment | {"CREWBOARD_HOME": str(board.directory / "other")}, "doctor")
    assert board.stop() == 0

    assert "CREWBOARD_JOB" in outputs[0]
    assert "cannot be reached" in doctor.stdout
    assert '"message": "The database cannot be reached' in board.output
    assert postgres.password not in "".join([*outputs, doctor.stdout, doctor.stderr, board.output])
