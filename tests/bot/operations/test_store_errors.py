from crewboard.bot.operations.framework import OperationRequest
from crewboard.models.core.errors import PersistenceError


def test_store_error_during_wait_reports_preceding_write_as_saved(board, monkeypatch):
    async def raise_persistence_error(*_):
        raise PersistenceError("The database cannot be reached, so nothing was changed.", "Try again.")

    coder, task = board.add_agent("coder"), board.owner("add", title="One")["id"]
    coder("claim", id=task)
    monkeypatch.setattr(OperationRequest, "run_read", raise_persistence_error)
    error = coder.assert_error("report", id=task, evidence="It works", wait="1m")
    assert (error.code, error.message.startswith("The change was saved")) == ("OUTCOME_UNKNOWN", True)
    assert board.owner("show", id=task)["status"] == "review"
