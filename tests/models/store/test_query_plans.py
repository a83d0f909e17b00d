"""SQLite replans a statement, at several times its execution cost, if a parameter may change the plan."""

from contextlib import closing

import pytest

from crewboard.models.core.enums import Status
from crewboard.models.store import Transaction
from crewboard.models.tasks import claims, queries

pytestmark = pytest.mark.sqlite


def test_common_queries_are_planned_once(new_board):
    board = new_board(start=False)
    authorizer_calls = []
    with closing(board.database.create_connection(writing=False)) as connection:
        # SQLite calls the authorizer for each table and column, and only while it plans a statement.
        connection.set_authorizer(lambda *arguments: authorizer_calls.append(arguments) or 0)
        for is_first in (True, False):
            authorizer_calls.clear()
            tx = Transaction(
                connection.cursor(), board.database.engine.dialect, board.clock(), board.settings
            )
            claims.find_best_claimable(tx, claims.ClaimFilter("coder"))
            queries.get_task_page(tx, queries.TaskFilter([Status.PENDING]), 20)
            assert bool(authorizer_calls) == is_first, authorizer_calls
