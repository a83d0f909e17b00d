"""Many clients write to the real process at once, and it is then killed."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from crewboard.models.tables.tasks import Task
from tests.support.clients import CREWBOARD
from tests.support.wait_utils import wait_until

pytestmark = pytest.mark.slow


def test_exactly_one_of_sixteen_concurrent_claims_succeeds(new_board):
    board = new_board(process=True)
    board.owner("add", title="Contended")
    # Each process blocks on a line of stdin, so that all have started before any claims.
    command = ["sh", "-c", 'read go; exec "$0" claim 1 --json', CREWBOARD]
    processes = [
        subprocess.Popen(
            command,
            env=board.add_agent(f"claimant{index}").environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        for index in range(16)
    ]
    for process in processes:
        process.stdin.write(b"\n")
        process.stdin.flush()
    responses = [json.loads(process.communicate()[0]) for process in processes]
    (winner,) = [response["data"]["assignee"] for response in responses if response["ok"]]
    error_codes = [response["error"]["code"] for response in responses if not response["ok"]]
    assert error_codes == ["NOT_CLAIMABLE"] * 15

    board.kill()
    assert [attempt["worker"] for attempt in board.start().owner("show", id=1)["attempts"]] == [winner]


def test_store_is_intact_after_sigkill_with_forty_writers(new_board):
    board, accepted = new_board(process=True), []
    owner = board.owner

    def write_until_disconnected():
        with suppress(httpx.TransportError):
            while True:
                accepted.append(owner("add", title="Part")["id"])

    with ThreadPoolExecutor(40) as pool:
        writers = [pool.submit(write_until_disconnected) for _ in range(40)]
        try:
            wait_until(lambda: len(accepted) >= 80)
        finally:
            board.kill()
    for writer in writers:
        writer.result()
    assert set(accepted) <= {task.id for task in board.start().read_store(lambda tx: tx.find_rows(Task))}
    assert len(set(accepted)) == len(accepted)
    if not board.database.is_shared:
        with board.database.open_engine_transaction() as store:
            assert store.exec_driver_sql("PRAGMA integrity_check").scalar() == "ok"
