from tests.support.tasks import add_claimed_slice, exhaust_attempts, get_task_status


def get_raise_count(owner):
    return owner("escalations")["items"][0]["times_raised"]


def test_question_has_options_and_answer_reaches_worker(owner, coder):
    task = add_claimed_slice(coder)
    assert coder("ask", id=task, question="Which?", option=["Red, dark", "Blue"])["status"] == "blocked"
    (item,) = owner("escalations")["items"]
    assert (item["id"], item["task"], item["text"], item["options"]) == (
        "e1",
        1,
        "Which?",
        ["Red, dark", "Blue"],
    )
    assert coder.assert_error("answer", id="e1", option=1).code == "FORBIDDEN"
    owner("answer", id="e1", option=2)
    details = coder("show", id=task)
    assert (details["status"], details["assignee"], details["attempt"]) == ("in_progress", "coder", 1)
    assert [(item["kind"], item["text"]) for item in coder("inbox")["items"]] == [("answered", "Blue")]
    assert "owner answered it" in owner.assert_error("answer", id="e1", option=1).message


def test_answer_reaches_next_attempt_by_any_member(board, owner, coder):
    exhaust_attempts(coder, owner("add", title="Hard")["id"])
    owner("answer", id=1, text="Start with the parser")
    assert "Start with the parser" in board.add_agent("next").request_text("claim")


def test_blocked_slice_keeps_assignee_indefinitely(board, owner, coder):
    coder("ask", id=add_claimed_slice(coder), question="Which?")
    board.advance_clock("5d")
    owner("answer", id="e1", text="Blue")
    board.advance_clock("1h")
    assert coder("report", id=1, evidence="It is blue")["status"] == "review"


def test_escalation_repeats_until_acknowledged(board, owner, coder, reviewer):
    coder("ask", id=add_claimed_slice(coder), question="Which?")
    for duration, expected_count in [("3h", 1), ("70m", 2), ("250m", 3)]:
        board.advance_clock(duration)
        assert get_raise_count(owner) == expected_count
    assert reviewer("ack", id="e1")["taken_by"] == "reviewer"
    board.advance_clock("1d")
    assert get_raise_count(owner) == 3
    owner("member remove", name="reviewer")
    board.advance_clock("10m")
    assert get_raise_count(owner) == 4


def test_second_question_on_same_slice_sends_notice(chat_board):
    owner, coder = chat_board.add_person("owner"), chat_board.add_agent("coder")
    task = add_claimed_slice(coder)
    for question in ("Which colour?", "Which size?"):
        coder("ask", id=task, question=question)
        message = owner.wait_for_message(question)
        chat_board.wait_until_idle()
        owner.send_reply(message, "Any")
    assert len(coder("show", id=task)["answers"]) == 2


def test_only_built_in_options_trigger_actions(board, owner, coder):
    coder("ask", id=add_claimed_slice(coder), question="The old order?", option=["Cancel it"])
    owner("answer", id="e1", option=1)
    exhaust_attempts(coder, owner("add", title="Hard")["id"])
    owner("answer", id="e2", text="Cancel")
    assert (get_task_status(board, 1), get_task_status(board, 2)) == ("in_progress", "cancelled")


def test_invalid_answer_changes_nothing(owner, coder):
    coder("ask", id=add_claimed_slice(coder), question="Which?", option="Red")
    for options in ({}, {"option": 2}, {"option": 1, "text": "Blue"}):
        assert owner.assert_error("answer", id="e1", **options).code == "INVALID_INPUT"
    assert owner.assert_error("ack", id="e9").code == "ESCALATION_NOT_FOUND"
    assert owner("escalations")["total"] == 1


def test_only_assignee_can_ask(owner, coder):
    assert owner.assert_error("ask", id=add_claimed_slice(coder), question="Why?").code == "FORBIDDEN"
    error = coder.assert_error("ask", id=owner("add", title="Free")["id"], question="Why?")
    assert "no work on it to pause" in error.message


def test_agent_question_answer_loop_is_capped(owner, coder, reviewer):
    task = add_claimed_slice(coder)
    for number in range(1, 11):
        coder("ask", id=task, question="Sure?")
        reviewer("answer", id=f"e{number}", text="Yes")
    coder("ask", id=task, question="Quite sure?")
    for operation, options in [
        ("answer", {"id": "e11", "text": "Yes"}),
        ("retry", {"id": task}),
        ("edit", {"id": task, "plan": "Go on"}),
    ]:
        assert reviewer.assert_error(operation, **options).code == "MAX_RETRIES_EXCEEDED"
    owner("answer", id="e11", text="Yes")
    assert coder("report", id=task, evidence="Done")["status"] == "review"
