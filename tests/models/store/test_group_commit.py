"""Writes in one batch share cached reads of rarely changed tables. No write may see a stale row."""

import asyncio
import threading

from crewboard.models.core.errors import InvalidInputError
from crewboard.models.system import state


def write_in_one_batch(board, *transaction_functions):
    async def submit_writes():
        store = board.services.store
        all_queued = threading.Event()
        blocking_write = asyncio.ensure_future(store.write(lambda tx: all_queued.wait()))
        writes = [asyncio.ensure_future(store.write(function)) for function in transaction_functions]
        await asyncio.sleep(0)
        all_queued.set()
        await blocking_write
        return await asyncio.gather(*writes, return_exceptions=True)

    return board.run_coroutine(submit_writes())


def test_batched_write_sees_earlier_writes_but_not_rolled_back_ones(board):
    def read_value(tx):
        return state.get_system_value(tx, "colour")

    def write_and_fail(tx):
        state.set_system_value(tx, "colour", "blue")
        raise InvalidInputError(read_value(tx), "")

    before, _, after, error, last = write_in_one_batch(
        board,
        read_value,
        lambda tx: state.set_system_value(tx, "colour", "red"),
        read_value,
        write_and_fail,
        read_value,
    )
    assert (before, after, error.message, last) == (None, "red", "blue", "red")
