import hashlib
import shutil
import sqlite3
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlmodel import SQLModel

from crewboard.models import migrations
from crewboard.models.core.errors import StartupError
from crewboard.models.store.sqlite import SQLite

pytestmark = pytest.mark.sqlite


def execute_sql(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


def write_garbage(path):
    path.write_bytes(b"not a database, " * 100)


def truncate_store(path):
    path.write_bytes(path.read_bytes()[:6000])


def create_foreign_database(path):
    path.unlink()
    execute_sql(path, "CREATE TABLE recipe (name TEXT)")


def set_newer_revision(path):
    execute_sql(path, "UPDATE alembic_version SET version_num = '9999'")


@pytest.mark.parametrize(
    "corrupt_store, expected_text",
    [
        (write_garbage, "cannot be read"),
        (truncate_store, "cannot be read"),
        (create_foreign_database, "other than"),
        (set_newer_revision, "a newer"),
    ],
)
def test_unusable_store_is_rejected_and_unmodified(new_board, corrupt_store, expected_text):
    board = new_board(start=False)
    corrupt_store(board.home.store_path)
    original_bytes = board.home.store_path.read_bytes()
    with pytest.raises(StartupError, match=expected_text):
        board.start()
    assert board.home.store_path.read_bytes() == original_bytes


def test_migrations_match_declared_tables(new_board):
    with SQLite(new_board(start=False).home.store_path).engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), SQLModel.metadata) == []


@pytest.fixture
def install_migration(board, tmp_path, monkeypatch):
    """Return a function that adds one task, stops the board and installs one more migration."""

    def install_statements(*statements):
        board.owner("add", title="Kept")
        board.stop()
        migrations_directory = tmp_path / "migrations"
        shutil.copytree(migrations.MIGRATIONS_DIRECTORY, migrations_directory)
        header = f"from alembic import op\nrevision = '9000'\ndown_revision = {migrations.REVISIONS[-1]!r}\n"
        steps = "".join(f"    op.execute({statement!r})\n" for statement in statements)
        (migrations_directory / "versions" / "9000_next.py").write_text(f"{header}def upgrade():\n{steps}")
        monkeypatch.setattr(migrations, "MIGRATIONS_DIRECTORY", migrations_directory)
        monkeypatch.setattr(migrations, "REVISIONS", [*migrations.REVISIONS, "9000"])

    return install_statements


def test_store_is_backed_up_before_migration(board, install_migration):
    install_migration("UPDATE task SET title = 'Migrated'")
    assert board.start().owner("show", id=1)["title"] == "Migrated"
    assert execute_sql(board.home.directory / "crewboard.before-9000.db", "SELECT title FROM task") == [
        ("Kept",)
    ]


@pytest.mark.parametrize("invalid_statement", ["DROP TABLE missing", "DELETE FROM member"])
def test_failed_migration_or_foreign_key_violation_changes_nothing(
    board, install_migration, invalid_statement
):
    install_migration("UPDATE task SET title = 'Migrated'", invalid_statement)
    with pytest.raises(StartupError, match="could not be migrated"):
        board.start()
    assert execute_sql(board.home.store_path, "SELECT title FROM task") == [("Kept",)]


def test_released_migration_is_unchanged():
    source = (migrations.MIGRATIONS_DIRECTORY / "versions/0001_initial.py").read_bytes()
    assert (
        hashlib.sha256(source).hexdigest()
        == "b23fdabb2bb01a0e0dfd4d71a4b08960b98ac050dc4baf9c3bd4408058dfd9ef"
    )


def test_json_conversion_leaves_user_chosen_keys_unchanged():
    user_data = {"slot": 1, "chore": 2, "errand": 3, "outcome": "put_off"}
    message = {
        "params": user_data,
        "result": {"metadata": user_data, "queues": {"slot": {"let_through": True}}},
    }
    assert migrations.upgrade_json_from_0001(message) == {
        "params": user_data,
        "result": {"metadata": user_data, "queues": {"slot": {"is_active": True}}},
    }
