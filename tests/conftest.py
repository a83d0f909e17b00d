"""Fixtures shared by all tests. The board API is in `tests/support/boards.py`."""

import asyncio
import gc
import itertools
import logging
import os
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support")
# If the environment disables bytecode caching, every process of the suite would recompile its imports.
sys.dont_write_bytecode = False
# Disable GC until collection ends: objects created before then live for the whole run.
gc.disable()
# A suite started in the background ignores SIGINT, and its child processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

from crewboard.models.migrations import migrate_database  # noqa: E402
from crewboard.models.settings.schema import AGENT_INSTALL_COMMANDS  # noqa: E402
from crewboard.models.store import sqlite  # noqa: E402
from tests.support import wait_utils  # noqa: E402
from tests.support.boards import ForkedBoard, ProcessBoard, ThreadBoard  # noqa: E402
from tests.support.telegram.server import FakeTelegram  # noqa: E402

pytest_plugins = ["tests.support.databases", "tests.support.lag_injection"]

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()
    # Each test creates and discards a whole bot, which the default threshold would scan dozens of times.
    gc.set_threshold(30_000)
    gc.enable()


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    """Enable GC in the xdist controller, which collects no tests."""
    gc.enable()


@pytest.fixture(scope="session")
def _path_without_agents(tmp_path_factory):
    """PATH, with each directory that has an agent program replaced by symlinks to its other entries."""
    directories = []
    # This interpreter comes first, because a version manager's `python3` shim takes six times as long to start.
    for directory in (Path(sys.executable).resolve().parent, *map(Path, os.get_exec_path())):
        if any(shutil.which(program, path=directory) for program in AGENT_INSTALL_COMMANDS):
            original, directory = directory.absolute(), tmp_path_factory.mktemp("path")
            for program in original.iterdir():
                if program.name not in AGENT_INSTALL_COMMANDS:
                    (directory / program.name).symlink_to(program)
        directories.append(str(directory))
    return os.pathsep.join(directories)


@pytest.fixture(autouse=True)
def _isolated_environment(monkeypatch, tmp_path, _path_without_agents):
    """Isolate tests from the developer's board, token, cache, agent programs and git identity."""
    for name in [
        name
        for name in os.environ
        if name.startswith(("CREWBOARD_", "TELEGRAM_", "GIT_", "XDG_", "EMAIL", "PYTEST_ADDOPTS"))
    ]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", _path_without_agents)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")


@pytest.fixture(autouse=True)
def _barrier_cleanup():
    """Release all barriers: jobs outlive their bot, and a blocked one would keep polling during later tests."""
    yield
    while wait_utils.ACTIVE_BARRIERS:
        wait_utils.ACTIVE_BARRIERS.pop().release()


@pytest.fixture(autouse=True)
def _unsynced_commits(monkeypatch):
    """Skip SQLite's fsync in this process, since only a power loss would show it. A bot in a subprocess keeps it."""
    monkeypatch.setattr(sqlite, "_WRITER_PRAGMAS", (*sqlite._WRITER_PRAGMAS, "synchronous=OFF"))


@pytest.fixture(autouse=True)
def _short_server_shutdown(monkeypatch):
    """Shorten uvicorn's fixed sleep of 100 ms at shutdown, which is half of a typical test's duration."""
    overrides = {"sleep": lambda seconds: asyncio.sleep(min(seconds, 0.01))}
    monkeypatch.setattr("uvicorn.server.asyncio", SimpleNamespace(vars(asyncio) | overrides))


@pytest.fixture(scope="session")
def _empty_store(tmp_path_factory):
    path = tmp_path_factory.mktemp("template") / "crewboard.db"
    migrate_database(sqlite.SQLite(path))
    return path


@pytest.fixture(scope="session")
def _compiled_templates(tmp_path_factory):
    """A template cache shared by all boards of all workers, as one board reuses its cache across restarts."""
    base_directory = tmp_path_factory.getbasetemp()
    run_directory = base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory
    cache_directory = run_directory / "compiled-templates"
    cache_directory.mkdir(exist_ok=True)
    return cache_directory


@pytest.fixture
def telegram():
    """The fake Telegram server. Fails the test if the bot sent a request that Telegram would reject."""
    with FakeTelegram() as fake:
        yield fake
    assert fake.violations == []


@pytest.fixture
def tracebacks():
    """Exceptions logged by the bot. The test fails unless it removes them from this list."""
    records = []
    handler = logging.Handler()
    handler.emit = lambda record: record.exc_info and records.append(handler.format(record))
    logging.getLogger().addHandler(handler)
    yield records
    logging.getLogger().removeHandler(handler)
    assert not records, "\n".join(records)


@pytest.fixture
def new_board(tmp_path, request, tracebacks, database_kind, _empty_store, _compiled_templates):
    """A factory: `new_board(chat=True, process=True, start=False, stale={...})`. All arguments are optional.

    With `real_clock=True` and `process`, it runs the installed command as a user would.
    On PostgreSQL, `new_board(peer=board)` starts another process of the same board.
    """
    postgres = request.getfixturevalue("postgres") if database_kind == "postgres" else None
    board_numbers, boards = itertools.count(1), []

    def create_board(*, chat=False, process=False, start=True, **options):
        directory = tmp_path / f"board{next(board_numbers)}"
        fake_telegram = request.getfixturevalue("telegram") if chat else None
        if postgres and not options.keys() & {"database", "peer"}:
            options["database"] = postgres.create_database("migrated")
        board_class = ProcessBoard if options.get("real_clock") else ForkedBoard if process else ThreadBoard
        board = board_class(directory, fake_telegram, **options)
        board.home.template_cache_directory.symlink_to(_compiled_templates)
        if not (postgres and options.get("database", True)):
            shutil.copy(_empty_store, board.home.store_path)
        boards.append(board)
        return board.start() if start else board

    yield create_board
    for board in boards:
        board.stop()
        board.http.close()


@pytest.fixture
def board(new_board):
    """A running bot with no Telegram token."""
    return new_board()


@pytest.fixture
def chat_board(telegram, new_board):
    """A running bot connected to the fake Telegram server."""
    return new_board(chat=True)
