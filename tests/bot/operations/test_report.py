from concurrent.futures import ThreadPoolExecutor

from tests.support.tasks import add_claimed_slice, get_task_status
from tests.support.wait_utils import wait_until


def test_report_requires_evidence_and_moves_slice_to_review(coder):
    task = add_claimed_slice(coder)
    assert coder.assert_error("report", id=task).code == "INVALID_INPUT"
    assert coder.assert_error("report", id=task, evidence=" \n").code == "INVALID_INPUT"
    reported = coder("report", id=task, evidence="41 passed")
    assert (reported["status"], reported["attempts"][0]["evidence"]) == ("review", "41 passed")


def test_only_assignee_can_report(owner, coder):
    assert owner.assert_error("report", id=add_claimed_slice(coder), evidence="Trust me").code == "FORBIDDEN"
    assert (
        coder.assert_error("report", id=owner("add", title="Free")["id"], evidence="x").code
        == "INVALID_STATUS"
    )


def test_report_from_ended_attempt_is_rejected_and_saved_as_one_comment(board, owner, coder):
    task = add_claimed_slice(coder)
    board.advance_clock("3h")
    owner("claim", id=task)
    for _ in range(2):
        assert "kept as a comment" in coder.assert_error("report", id=task, evidence="8 passed").message
    details = owner("show", id=task)
    assert (details["assignee"], [comment["text"] for comment in details["comments"]]) == (
        "owner",
        ["8 passed"],
    )


def test_report_with_wrong_attempt_number_is_rejected(board, coder):
    task = add_claimed_slice(coder)
    board.advance_clock("3h")
    coder("claim", id=task)
    for wrong_attempt in (1, 3):
        error = coder.assert_error("report", id=task, evidence="Old", attempt=wrong_attempt)
        assert "not the current attempt at task 1: you are on attempt 2" in error.message
    assert coder("report", id=task, evidence="New", attempt=2)["status"] == "review"


def test_report_can_wait_for_verdict(board, owner, coder):
    task = add_claimed_slice(coder)
    with ThreadPoolExecutor() as pool:
        future = pool.submit(coder.request_text, "report", id=task, evidence="3 passed", wait="1m")
        wait_until(lambda: get_task_status(board, task) == "review")
        owner("verify", id=task, reject=True, note="No edge cases")
    assert "Rejected: #1" in future.result()
    assert "No edge cases" in future.result()


def test_report_persists_when_wait_times_out(coder):
    assert (
        coder("report", id=add_claimed_slice(coder), evidence="3 passed", wait="0.05s")["status"] == "review"
    )


def test_report_persists_when_shutdown_interrupts_wait(board, coder):
    task = add_claimed_slice(coder)
    with ThreadPoolExecutor() as pool:
        future = pool.submit(coder.assert_error, "report", id=task, evidence="3 passed", wait="1m")
        wait_until(lambda: get_task_status(board, task) == "review")
        board.restart()
    assert "was recorded" in future.result().hint
    assert get_task_status(board, task) == "review"
