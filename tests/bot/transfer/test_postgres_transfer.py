import json

import pytest
from sqlalchemy import select

from crewboard.models.core.errors import StartupError
from crewboard.models.store.snapshots import list_tables
from crewboard.models.store.sqlite import SQLite
from tests.support.clients import run_cli

pytestmark = pytest.mark.postgres


def read_all_rows(database):
    with database.open_engine_transaction() as connection:
        return {
            table.name: sorted(connection.execute(select(table)).all(), key=repr) for table in list_tables()
        }


def test_move_copies_all_rows_and_continues_id_sequences(new_board, postgres):
    board = new_board(database="")
    worker = board.add_agent("coder")
    board.owner("plan add", file='name: api\nslices:\n  - title: Añade 100% \\ 🙂\n    plan: "a\\tb\\nc"\n')
    task = board.owner("add", title="One", tag=["x"], due="2d")["id"]
    worker("claim", id=task)
    worker("report", id=task, evidence="It works")
    board.owner("job wait", id=board.owner("job enqueue", command="true", cwd="/")["id"])
    board.owner("job clean", force=True)
    original_task = board.owner("show", id=task)
    board.update_settings(database=postgres.create_database())
    assert "The bot is running" in run_cli(board.environment, "move").stderr
    board.stop()
    with pytest.raises(StartupError, match="holds a board"):
        board.start()

    move_result = json.loads(run_cli(board.environment, "move", "--json").stdout)["data"]
    assert not board.home.store_path.exists()
    assert read_all_rows(board.database) == read_all_rows(SQLite(move_result["kept"]))
    board.start()
    assert worker("show", id=task) == original_task
    assert board.owner("add", title="Next")["id"] == task + 1
    assert board.owner("job enqueue", command="true", cwd="/")["id"] == "j2"


def test_move_rejects_database_that_already_has_board(board, new_board):
    board.owner("add", title="Theirs")
    other = new_board(database="")
    other.stop()
    other.update_settings(database=board.settings.database.get_secret_value())
    result = run_cli(other.environment, "move")
    assert (result.returncode, "already contains a board" in result.stderr) == (1, True)
    assert other.home.store_path.exists()
    assert [task["title"] for task in board.owner("list")["items"]] == ["Theirs"]


def test_postgresql_board_backup_and_restore(board, tmp_path):
    board.owner("add", title="Before")
    assert run_cli(board.environment, "backup", tmp_path / "copy.db").returncode == 0
    board.owner("add", title="After")
    board.stop()
    restored = json.loads(run_cli(board.environment, "restore", tmp_path / "copy.db", "--json").stdout)

    assert len(read_all_rows(SQLite(restored["data"]["replaced"]))["task"]) == 2
    assert [task["title"] for task in board.start().owner("list")["items"]] == ["Before"]
    assert board.owner("add", title="Next")["id"] == 3
