from tests.support.tasks import add_reported_slice, get_task_status


def test_review_reminder_is_sent_once_at_half_of_timeout(telegram, new_board):
    board = new_board(chat=True, schedule={"evening": "off", "digest": "off"})
    owner = board.add_person("owner")
    add_reported_slice(board.add_agent("coder"))
    board.wait_until_idle()
    board.advance_clock("11h")
    owner.assert_messages("To verify")
    board.advance_clock("2h")
    owner.assert_messages("Still waiting for a verdict")
    board.advance_clock("2h")
    owner.assert_messages()


def test_stale_review_returns_to_worker_without_consuming_attempt(board):
    task = add_reported_slice(board.add_agent("coder"))
    board.advance_clock("23h")
    assert get_task_status(board, task) == "review"
    board.advance_clock("70m")
    details = board.owner("show", id=task)
    assert (details["status"], details["assignee"], details["attempts_used"]) == ("in_progress", "coder", 0)
    assert (details["attempts"][0]["note"], details["attempts"][0]["evidence"]) == (
        "verify-stale",
        "3 passed",
    )


def test_review_stale_twice_blocks_and_resumes_in_review(board):
    coder = board.add_agent("coder")
    task = add_reported_slice(coder)
    board.advance_clock("25h")
    coder("report", id=task, evidence="3 passed")
    board.advance_clock("25h")
    assert get_task_status(board, task) == "blocked"
    board.owner("answer", id="e1", text="Review it now")
    assert board.owner("verify", id=task, approve=True)["status"] == "completed"
