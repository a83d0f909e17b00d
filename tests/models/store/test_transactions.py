"""Transaction guarantees that the models rely on, on both databases."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from crewboard.models.core.errors import OutcomeUnknownError, PersistenceError
from crewboard.models.store import database
from crewboard.models.system import state
from crewboard.models.tables.system import SystemValue
from tests.support.wait_utils import wait_until


def test_failed_write_does_not_affect_rest_of_batch(board):
    def violate_constraint(tx):
        state.set_system_value(tx, "rolled_back", 1)
        tx.insert_row(SystemValue, name="rolled_back", value=2)

    async def write_batch():
        store = board.services.store
        writes = [
            store.write(state.set_system_value, "before", 1),
            store.write(violate_constraint),
            store.write(state.set_system_value, "after", 1),
        ]
        return await asyncio.gather(*writes, return_exceptions=True)

    before, failed, after = board.run_coroutine(write_batch())
    assert (before, after) == (None, None)
    assert "unique" in str(failed).lower()
    values = [board.read_store(state.get_system_value, name) for name in ("before", "rolled_back", "after")]
    assert values == [1, None, 1]


def test_rejected_request_consumes_no_task_id(board):
    board.owner("add", title="One")
    valid_task = {"key": "a", "source": "a", "title": "Rolled back"}
    board.owner.assert_error(
        "transfer add", tasks=[valid_task, valid_task | {"key": "b", "story": "missing"}]
    )
    assert board.owner("add", title="Two")["id"] == 2


@pytest.mark.postgres
def test_writes_from_two_processes_are_serialized(new_board):
    first = new_board()

    def increment_counter(tx):
        state.set_system_value(tx, "counter", (state.get_system_value(tx, "counter") or 0) + 1)

    def submit_increment(board):
        board.run_coroutine(board.services.store.write(increment_counter))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(submit_increment, [first, new_board(peer=first)] * 100))
    assert first.read_store(state.get_system_value, "counter") == 200


@pytest.mark.postgres
def test_disconnect_during_commit_reports_unknown_outcome(board, postgres):
    # The deferred trigger runs during the commit and terminates its own session.
    postgres.execute_sql(
        """
        CREATE FUNCTION terminate_session() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_terminate_backend(pg_backend_pid()); RETURN NULL; END';
        CREATE CONSTRAINT TRIGGER terminate_session AFTER INSERT ON task DEFERRABLE INITIALLY DEFERRED
            FOR EACH ROW WHEN (NEW.title = 'Disconnect') EXECUTE FUNCTION terminate_session()
        """,
        board.settings.database.get_secret_value(),
    )
    error = board.owner.assert_error("add", title="Disconnect")
    assert (error.status, error.code) == (503, OutcomeUnknownError.code)
    assert "may or may not" in error.message
    assert board.owner("add", title="Next")["title"] == "Next"


@pytest.mark.postgres
def test_long_outage_returns_error_and_bot_recovers(board, postgres, monkeypatch):
    monkeypatch.setattr(database, "_RETRY_TIMEOUT_SECONDS", 0)
    postgres.stop()
    for error in (board.owner.assert_error("add", title="Lost"), board.owner.assert_error("list")):
        assert error.code == PersistenceError.code
        assert error.message == "The database cannot be reached, so nothing was changed."
    postgres.start()
    assert board.owner("list")["total"] == 0
    wait_until(lambda: board.owner("status")["healthy"], "the bot to be healthy")
