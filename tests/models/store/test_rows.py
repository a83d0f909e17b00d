"""Rows are the immutable named tuples that `TableRow` describes to mypy, with the values that SQLAlchemy reads."""

import copy

import pytest
from sqlalchemy import select

from crewboard.models.core.enums import Priority, Status
from crewboard.models.store import Transaction
from crewboard.models.tables.base import build_row
from crewboard.models.tables.tasks import TASK, Task


def test_stored_row_matches_sqlalchemy_result(board):
    board.owner("add", title="Fix the export", tag=["billing"], priority="high", due="2d")
    [task] = board.read_store(Transaction.find_rows, Task)
    with board.database.open_engine_transaction() as connection:
        assert task._asdict() == connection.execute(select(TASK)).mappings().one()
    assert task.priority is Priority.HIGH
    assert task.status is Status.PENDING


def test_built_row_has_defaults_and_is_immutable():
    task = build_row(Task, id=7, title="Fix the export")
    assert (task.id, task.attempt, task.tags, task.created_at) == (7, 0, [], None)
    assert copy.replace(task, attempt=2)._asdict() == task._asdict() | {"attempt": 2}
    with pytest.raises(AttributeError):
        task.attempt = 2
