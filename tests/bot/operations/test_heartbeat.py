"""Lease renewal and expiry."""

from tests.support.tasks import add_claimed_slice, get_task_status


def test_agent_lease_expires_after_two_idle_hours(board, owner, coder):
    task = add_claimed_slice(coder)
    board.advance_clock("119m")
    assert get_task_status(board, task) == "in_progress"
    board.advance_clock("11m")
    assert get_task_status(board, task) == "pending"
    assert coder.assert_error("heartbeat", id=task).code == "INVALID_STATUS"
    assert coder("inbox")["items"][0]["kind"] == "expired"


def test_any_call_on_slice_renews_agent_lease(board, reviewer):
    task = add_claimed_slice(reviewer)
    for operation, options in [
        ("heartbeat", {}),
        ("show", {}),
        ("comment", {"text": "Busy"}),
        ("edit", {"tag": "x"}),
    ]:
        board.advance_clock("90m")
        reviewer(operation, id=task, **options)
    board.advance_clock("90m")
    assert get_task_status(board, task) == "in_progress"


def test_only_assignee_renews_lease(board, owner, coder, reviewer):
    task = add_claimed_slice(coder)
    board.advance_clock("90m")
    assert owner.assert_error("heartbeat", id=task).code == "FORBIDDEN"
    reviewer("show", id=task)
    reviewer("comment", id=task, text="How is it going?")
    board.advance_clock("40m")
    assert get_task_status(board, task) == "pending"


def test_new_claim_starts_new_lease(board, coder):
    task = add_claimed_slice(coder)
    board.advance_clock("110m")
    coder("unclaim", id=task, reason="Stuck")
    board.add_agent("next")("claim", id=task)
    board.advance_clock("110m")
    assert get_task_status(board, task) == "in_progress"


def test_human_lease_lasts_days_and_sends_reminder_before_expiry(chat_board):
    person = chat_board.add_person("person")
    person.send_message(f"/claim {chat_board.owner('add', title='One')['id']}")
    chat_board.advance_clock("47h")
    person.assert_messages()
    chat_board.advance_clock("2h")
    person.assert_messages("Still on #1")
    chat_board.advance_clock("22h")
    person.assert_messages()
    chat_board.advance_clock("2h")
    person.assert_messages("No longer yours")


def test_late_reminder_extends_human_lease_by_one_day(board):
    task = add_claimed_slice(board.add_member("person"))
    board.advance_clock("5d")
    assert get_task_status(board, task) == "in_progress"
    board.advance_clock("25h")
    assert get_task_status(board, task) == "pending"


def test_bot_downtime_does_not_expire_lease(board, coder):
    task = add_claimed_slice(coder)
    board.stop()
    board.clock.set_time(board.clock.time.replace(hour=17))
    board.start().owner("pass", name="sweep")
    assert coder("heartbeat", id=task)["attempts_used"] == 0
