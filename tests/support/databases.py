"""A pytest plugin that selects the database for each test.

By default the store tests and the scenarios run on both, tests marked `postgres` on PostgreSQL, and the rest on
SQLite. Those that use PostgreSQL are marked `slow`. `--database postgres` runs every test on PostgreSQL unless it is
marked `sqlite`.
"""

from pathlib import Path

import pytest
from pydantic import SecretStr

from crewboard.models.migrations import migrate_database
from crewboard.models.store.store import create_database
from tests.support.postgres import Cluster, find_bin_directory

DATABASE_KINDS = ("sqlite", "postgres")
_TESTS_DIRECTORY = Path(__file__).parents[1]
_DUAL_DATABASE_DIRECTORIES = (_TESTS_DIRECTORY / "scenarios", _TESTS_DIRECTORY / "models/store")
_POSTGRES_MISSING_MESSAGE = "PostgreSQL's programs are not installed. On Debian: sudo apt install postgresql"


def pytest_addoption(parser):
    parser.addoption(
        "--database", choices=DATABASE_KINDS, help="the database for all tests that support both"
    )
    parser.addoption("--require-postgres", action="store_true", help="fail if PostgreSQL is not installed")


def pytest_configure(config):
    for kind in DATABASE_KINDS:
        config.addinivalue_line("markers", f"{kind}: the test runs only on this database")
    if config.getoption("require_postgres") and not find_bin_directory():
        raise pytest.UsageError(_POSTGRES_MISSING_MESSAGE)


def pytest_generate_tests(metafunc):
    test = metafunc.definition
    if "database_kind" not in metafunc.fixturenames or _get_required_kind(test):
        return
    if any(map(test.path.is_relative_to, _DUAL_DATABASE_DIRECTORIES)):
        metafunc.parametrize("database_kind", ["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])


def pytest_itemcollected(item):
    if item.get_closest_marker("postgres") or "postgres" in item.fixturenames:
        item.add_marker(pytest.mark.slow)


def pytest_terminal_summary(terminalreporter):
    if not find_bin_directory():
        terminalreporter.write_line(
            f"The tests on PostgreSQL were skipped. {_POSTGRES_MISSING_MESSAGE}", yellow=True
        )


@pytest.fixture
def database_kind(request):
    return _get_required_kind(request.node) or "sqlite"


@pytest.fixture(scope="session")
def _cluster():
    if not find_bin_directory():
        pytest.skip(_POSTGRES_MISSING_MESSAGE)
    with Cluster() as cluster:
        cluster.execute_sql("CREATE DATABASE migrated")
        migrate_database(create_database(SecretStr(cluster.build_url("migrated")), None))
        yield cluster


@pytest.fixture
def postgres(_cluster):
    """The PostgreSQL server for this test's boards. A test may stop or restart it."""
    yield _cluster
    _cluster.start()
    _cluster.drop_test_databases()


def _get_required_kind(test):
    """Return the database that a marker of `test` or `--database` selects, or None."""
    marked_kinds = (kind for kind in DATABASE_KINDS if test.get_closest_marker(kind))
    return next(marked_kinds, test.config.getoption("database"))
