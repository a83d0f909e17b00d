import pytest


@pytest.fixture
def question(owner, worker, team):
    owner.send_message("/add Store the orders")
    worker.send_message("/claim 1")
    worker.send_message("/ask 1 Which database?\noption: SQLite\noption: PostgreSQL")
    return team.assert_messages("worker asks about #1")


def test_button_answers_escalation(owner, worker, team, question):
    owner.click_button(question, "PostgreSQL")
    assert "owner: PostgreSQL" in question.text and question.buttons == {}
    assert "📤 Report" in worker.assert_messages("PostgreSQL").buttons
    team.assert_messages()


def test_reply_answers_escalation_and_second_reply_is_rejected(owner, worker, team, question):
    owner.send_reply(question, "Neither: use files")
    team.assert_messages("Answered e1")
    worker.assert_messages("Neither: use files")
    assert question.buttons == {}
    owner.send_reply(question, "SQLite")
    team.assert_messages("owner answered it")


def test_reply_to_copy_with_lost_send_response_answers_escalation(telegram, owner, worker, team):
    owner.send_message("/add Store the <orders> & items")
    worker.send_message("/claim 1")
    telegram.inject_fault("sendMessage", None, chat_id=team.id, after_effect=True)
    worker.send_message("/ask 1 Which database?")
    first, second = team.read_new_messages()
    owner.send_reply(first, "SQLite")
    worker.assert_messages("SQLite")
    assert [(copy.headline[:13], copy.buttons) for copy in (first, second)] == [("✅ Answered e1", {})] * 2


def test_worker_cannot_answer_escalation(chat_board, worker, team, question):
    worker.send_reply(question, "SQLite")
    team.assert_messages("Only an orchestrator")
    assert chat_board.owner("escalations")["total"] == 1


def test_escalation_repeats_until_acknowledged_and_all_copies_are_updated(chat_board, owner, team, question):
    chat_board.advance_clock("4h 10m")
    reminder = team.assert_messages("waiting for 4h")
    owner.click_button(reminder, "on it")
    assert "owner is on it" in reminder.text and "owner is on it" in question.text
    chat_board.advance_clock("4h 10m")
    team.assert_messages()
    owner.send_message("/answer e1 SQLite")
    assert [(copy.headline[:13], copy.buttons) for copy in (question, reminder)] == [
        ("✅ Answered e1", {})
    ] * 2


def test_acknowledgement_edits_message_in_place(owner, team, question):
    owner.click_button(question, "on it")
    team.assert_messages()
    assert list(question.buttons) == ["SQLite", "PostgreSQL"]
    owner.send_reply(question, "SQLite")
    assert question.buttons == {}


def test_escalation_can_be_answered_from_digest(owner, worker, question):
    assert "/answer_e1" in owner.send_message("/digest").commands
    owner.click_button(prompt := owner.send_message("/answer_e1"), "SQLite")
    assert "Answered e1" in prompt.text
    worker.assert_messages("SQLite")


def test_multipart_escalation_is_edited_per_part_in_every_copy(chat_board, owner, worker, team):
    owner.send_message("/add Store the orders")
    worker.send_message("/claim 1")
    # This many entities split the text into two messages.
    worker.send_message("/ask 1 Which of these? " + " ".join(f"a{number}.py" for number in range(100)))
    chat_board.advance_clock("5h")
    parts = team.read_new_messages()
    assert len(parts) == 4
    owner.click_button(parts[-1], "on it")
    assert ["Which of these?" in part.text for part in parts] == [True, False] * 2
    assert [("owner is on it" in part.text, "a99.py" in part.text) for part in parts] == [
        (False, False),
        (True, True),
    ] * 2
    chat_board.owner("answer", id="e1", text="All")
    chat_board.wait_until_idle()
    assert [("Answered" in part.text, "owner: All" in part.text) for part in parts] == [
        (True, False),
        (False, True),
    ] * 2
    team.assert_messages()


def test_edit_that_shortens_multipart_message_clears_unused_parts(chat_board, owner):
    chat_board.owner("add", title="Tidy", plan=" ".join(f"a{number}.py" for number in range(100)))
    chat_board.owner("cancel", id=1)
    owner.send_message("/show 1")
    first, last = owner.messages[-2:]
    owner.click_button(last, "Reopen")
    assert (first.text, last.headline) == ("…", "⚪ Reopened #1 Tidy")
    owner.assert_messages()
