import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest

from tests.support.tasks import add_claimed_slice, complete_slice, get_task_status
from tests.support.wait_utils import wait_until


@pytest.fixture
def start_waiting_claim(board):
    """A function that starts a claim through a client method and returns its future once the claim is waiting."""
    with ThreadPoolExecutor(4) as pool:

        def start_claim(call, **options):
            initial_count = count_waiters(board)
            future = pool.submit(call, "claim", wait="1m", **options)
            wait_until(lambda: count_waiters(board) > initial_count, "the claim to wait")
            return future

        yield start_claim


def count_waiters(board):
    return board.owner("status")["waiting_workers"]


def test_claims_are_ordered_by_priority_then_age(owner, coder):
    for priority in ("low", "normal", "urgent", "high", "urgent"):
        owner("add", title=priority, priority=priority)
    assert [coder("claim")["id"] for _ in range(5)] == [3, 5, 4, 2, 1]
    assert coder.assert_error("claim").code == "NOT_CLAIMABLE"


def test_claimed_slice_cannot_be_claimed_again(owner, coder):
    error = owner.assert_error("claim", id=add_claimed_slice(coder))
    assert (error.status, error.code) == (409, "NOT_CLAIMABLE")
    assert "in progress with coder" in error.message
    assert owner.assert_error("claim", id=99).code == "TASK_NOT_FOUND"


def test_claim_can_filter_by_tag(owner, coder):
    owner("add", title="Other", priority="urgent")
    owner("add", title="Docs", tag="docs")
    assert "the tag docs" in coder.assert_error("claim", id=1, tag="docs").message
    assert coder("claim", tag="Docs")["id"] == 2


def test_unclaimed_slice_is_not_offered_to_same_worker(owner, coder):
    coder("unclaim", id=add_claimed_slice(coder), reason="No compiler")
    assert coder.assert_error("claim").code == "NOT_CLAIMABLE"
    assert owner("claim")["attempts"][0]["note"] == "No compiler"


def test_new_slice_goes_to_oldest_matching_waiter(board, owner, start_waiting_claim):
    tag_filtered_agent, first, second = (board.add_agent(name) for name in ("filtered", "first", "second"))
    futures = [
        start_waiting_claim(tag_filtered_agent, tag="docs"),
        start_waiting_claim(first),
        start_waiting_claim(second),
    ]
    owner("add", title="One")
    owner("add", title="Two")
    assert [future.result()["id"] for future in futures[1:]] == [1, 2]
    owner("add", title="Three", tag="docs")
    assert futures[0].result()["id"] == 3


def test_waiter_gets_slice_when_prerequisite_completes(board, owner, coder, start_waiting_claim):
    owner("add", title="One")
    owner("add", title="Two", after=1)
    future = start_waiting_claim(board.add_agent("next"), id=2)
    complete_slice(coder, 1)
    assert future.result()["assignee"] == "next"


def test_wait_timeout_and_excessive_wait_are_reported(coder):
    assert "Waited" in coder.assert_error("claim", wait="0.05s").message
    assert "maximum wait" in coder.assert_error("claim", wait="2d").message


def test_waiting_claim_on_closed_slice_fails_immediately(owner, coder):
    owner("cancel", id=owner("add", title="One")["id"])
    assert "cancelled" in coder.assert_error("claim", id=1, wait="1h").message


def test_disconnected_client_claims_nothing(board, owner, coder):
    address = urlsplit(board.url)
    with socket.create_connection((address.hostname, address.port)) as connection:
        head = f"POST /api/tasks/claim?wait=1m HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {coder.token}"
        connection.sendall(f"{head}\r\n\r\n".encode())
        wait_until(lambda: count_waiters(board) == 1)
    wait_until(lambda: count_waiters(board) == 0)
    assert get_task_status(board, owner("add", title="One")["id"]) == "pending"


def test_member_removed_while_waiting_claims_nothing(board, owner, coder, start_waiting_claim):
    removed, other = start_waiting_claim(coder.assert_error), start_waiting_claim(board.add_agent("other"))
    owner("member remove", name="coder")
    owner("add", title="One")
    assert (removed.result().code, other.result()["id"]) == ("UNAUTHORIZED", 1)


def test_shutdown_ends_waiting_claim(board, coder, start_waiting_claim):
    future = start_waiting_claim(coder.assert_error)
    board.stop()
    assert future.result().code == "SHUTTING_DOWN"
