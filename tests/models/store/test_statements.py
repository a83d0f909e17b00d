"""Detects SQL that SQLite accepts and PostgreSQL rejects, whichever database the other tests use."""

import pkgutil
from contextlib import closing
from importlib import import_module

import psycopg
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlmodel import SQLModel

from crewboard import bot, models, scheduler
from crewboard.models.store import Statement

pytestmark = pytest.mark.postgres


def iter_declared_statements():
    for package in (models, scheduler, bot):
        for module_info in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if not module_info.name.endswith(("__main__", "migrations.env", "wheel_build")):
                for name, value in vars(import_module(module_info.name)).items():
                    values = value.values() if isinstance(value, dict) else [value]
                    yield from (
                        (f"{module_info.name}.{name}", candidate)
                        for candidate in values
                        if isinstance(candidate, Statement)
                    )


def test_postgresql_accepts_every_declared_statement(new_board):
    board = new_board(start=False)
    dialect = board.database.engine.dialect
    statements = list(iter_declared_statements())
    errors = {}
    with closing(psycopg.connect(board.settings.database.get_secret_value(), autocommit=True)) as connection:
        for index, (name, statement) in enumerate(statements):
            try:
                connection.execute(f"PREPARE s{index} AS {statement.compile_for_dialect(dialect).sql}")
            except psycopg.Error as error:
                errors[name] = str(error)
    assert len(statements) > 80
    assert errors == {}


def test_migrations_match_declared_tables_on_postgresql(new_board):
    with new_board(start=False).database.open_engine_transaction() as connection:
        assert compare_metadata(MigrationContext.configure(connection), SQLModel.metadata) == []
