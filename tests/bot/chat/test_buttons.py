from copy import copy

import pytest


@pytest.fixture
def review_message(owner, worker, team):
    owner.send_message("/add Fix the login")
    worker.send_message("/claim 1")
    worker.send_message("/report 1 41 passed")
    return team.assert_messages("To verify: #1")


def test_button_press_edits_message_with_result(owner, team, review_message):
    assert owner.click_button(review_message, "Approve") == ""
    assert (review_message.headline, review_message.buttons) == ("✅ Approved #1 Fix the login", {})
    team.assert_messages()


def test_verdict_through_another_interface_removes_buttons(chat_board, review_message):
    chat_board.owner("verify", id=1, approve=True)
    chat_board.wait_until_idle()
    assert (review_message.headline, review_message.buttons) == ("✅ Approved by owner: #1 Fix the login", {})


def test_reject_prompts_for_note_and_uses_reply_verbatim(chat_board, owner, worker, team, review_message):
    owner.click_button(review_message, "Reject")
    prompt = team.assert_messages("owner: What is the gap in #1?")
    assert prompt.reply_markup == {"force_reply": True, "selective": True}
    assert chat_board.owner("show", id=1)["status"] == "review"
    owner.send_reply(prompt, "approve only after --override is tested\nattempt: 2")
    team.assert_messages("Rejected #1")
    worker.assert_messages("approve only after --override is tested\nattempt: 2")
    assert review_message.buttons == {}


def test_only_prompted_member_can_reply_to_prompt(chat_board, owner, team, review_message):
    other = chat_board.add_person("other", "orchestrator")
    owner.click_button(review_message, "Reject")
    other.send_reply(team.assert_messages("What is the gap"), "I like it")
    team.assert_messages("That question was for owner")


def test_stale_button_cannot_verify_newer_attempt(chat_board, owner, worker, review_message):
    approve = review_message.buttons["✅ Approve"]
    owner.send_message("/verify 1 reject no test")
    worker.send_message("/report 1 42 passed")
    assert owner.click_button(review_message, data=approve).endswith(
        "in review.\nRead its evidence with /show_1."
    )
    assert chat_board.owner("show", id=1)["status"] == "review"


def test_button_press_is_authorized_like_command(worker, review_message):
    assert "Only an orchestrator" in worker.click_button(review_message, "Approve")
    assert "Only an orchestrator" in worker.click_button(review_message, data="!verify?id=1&override=1")
    assert "To verify" in review_message.text


def test_invalid_callback_data_is_reported(owner):
    board = owner.send_message("/board")
    for data in ("x", "=", "=vanished?id=1", "~" + "0" * 32, "🙂"):
        assert "no longer works" in owner.click_button(board, data=data), data


def test_button_press_is_applied_when_callback_query_has_expired(telegram, chat_board, owner, review_message):
    telegram.inject_fault(
        "answerCallbackQuery", 400, "Bad Request: query is too old and response timeout expired"
    )
    owner.push_callback_query(review_message, review_message.buttons["✅ Approve"])
    chat_board.wait_until_idle()
    assert "Approved #1" in review_message.text


def test_result_is_sent_as_new_message_if_original_was_deleted(telegram, owner, team, review_message):
    telegram.sent.remove(review_message)
    owner.click_button(review_message, "Approve")
    team.assert_messages("Approved #1")


def test_sole_owner_can_override_with_buttons(owner):
    owner.click_button(task_message := owner.send_message("/add Fix the login"), "Claim")
    owner.click_button(task_message, "Report")
    owner.assert_messages("What is the evidence?")
    owner.send_message("41 passed")
    owner.click_button(owner.messages[-1], "Approve")
    owner.click_button(offer := owner.assert_messages("You worked on task 1"), "Approve my own work")
    assert offer.headline == "✅ Self-approved #1 Fix the login"


def test_override_is_offered_only_to_owners_and_requires_confirmation(chat_board, owner):
    other = chat_board.add_person("other", "orchestrator")
    for number, person in enumerate((owner, other), 1):
        for text in ("/add Fix it", f"/claim {number}", f"/report {number} done"):
            person.send_message(text)
    assert "Approve" not in str(other.send_message("/show 2").buttons)
    owner.click_button(owner.send_message("/show 1"), "Approve my own work")
    question = owner.assert_messages("It will show as self-approved")
    assert chat_board.owner("show", id=1)["status"] == "review"
    owner.click_button(question, "Yes")
    assert "Self-approved #1" in question.text


def test_worker_messages_omit_unauthorized_buttons(owner, worker):
    assert list(owner.send_message("/add Fix it").buttons) == ["Claim", "Assign"]
    assert list(worker.send_message("/show 1").buttons) == ["Claim"]


def test_command_without_arguments_is_completed_by_buttons_in_one_message(owner, review_message):
    prompt = owner.send_message("/verify")
    owner.click_button(prompt, "#1 Fix the login")
    assert "41 passed" in prompt.text
    owner.click_button(prompt, "Approve")
    assert "Approved #1" in prompt.text
    owner.assert_messages()


def test_choice_followed_by_text_prompt_removes_buttons(owner, worker):
    owner.send_message("/add Fix it")
    worker.send_message("/claim 1")
    worker.click_button(prompt := worker.send_message("/report"), "#1")
    assert worker.assert_messages("evidence").text.startswith("What is the evidence?")
    assert prompt.buttons == {}


def test_prompt_never_replaces_digest(owner, review_message):
    digest = owner.send_message("/digest")
    owner.click_button(digest, "Verify")
    owner.assert_messages("Which slice?")
    assert digest.versions == [digest.text] and digest.buttons


def test_typed_choice_may_include_remaining_arguments(owner):
    owner.send_message("/add Fix it")
    assert "Which slice?" in owner.send_message("/claim").text
    assert "You have #1" in owner.send_message("1").text
    owner.send_message("/report")
    assert "Reported #1" in owner.send_message("1 41 passed").text


def test_plain_text_answers_only_recent_prompt_and_only_once(chat_board, owner):
    owner.send_message("/add")
    assert "Added #1 Fix it" in owner.send_message("Fix it").text
    assert "I only follow commands" in owner.send_message("thanks").text
    prompt = owner.send_message("/add")
    chat_board.advance_clock("2h")
    assert "I only follow commands" in owner.send_message("good morning").text
    assert "Added #2 Ship it" in owner.send_message("Ship it", reply_to=prompt).text
    assert "I only follow commands" in owner.send_message("Ship it", reply_to=prompt).text


def test_reply_may_start_with_absolute_path(owner):
    assert (
        "Added #1 /tmp is full"
        in owner.send_message("/tmp is full", reply_to=owner.send_message("/add")).text
    )


def test_voice_reply_gets_error_message(owner):
    prompt, voice = owner.send_message("/add"), {"file_id": "v", "file_unique_id": "v", "duration": 3}
    assert "I can only read text" in owner.send_message("", reply_to=prompt, voice=voice).text


def test_list_paginates_in_place_with_filter_over_callback_data_limit(chat_board, owner):
    title_prefix = "Überprüfung der Zahlungsabwicklung im Warenkorb"
    for number in range(24):
        chat_board.owner("add", title=f"{title_prefix} {number}" if number else "Other")
    page = owner.send_message(f"/list {title_prefix}")
    assert (page.headline, list(page.buttons)) == ("23 tasks", ["Next ›"])
    listed_commands = page.commands
    chat_board.restart()
    for _ in range(2):
        owner.click_button(page, "Next")
        listed_commands += page.commands
    assert sorted(listed_commands) == sorted(f"/show_{number}" for number in range(2, 25))
    assert page.text.endswith("Page 3 of 3") and list(page.buttons) == ["‹ Back"]
    owner.assert_messages()


def test_out_of_range_page_has_back_button(owner):
    owner.send_message("/add Fix it")
    page = owner.send_message("/list page:7")
    assert "There is no page 7" in page.text
    owner.click_button(page, "Back")
    assert "Fix it" in page.text


def test_claim_from_list_removes_only_that_button(chat_board, worker):
    for title in ("One", "Two"):
        chat_board.owner("add", title=title)
    list_message = worker.send_message("/list claimable")
    worker.click_button(list_message, "Claim #1")
    worker.assert_messages("You have #1")
    assert list(list_message.buttons) == ["Claim #2"]


def test_accepting_proposal_by_command_removes_its_buttons(owner, worker, team):
    worker.send_message("/add An idea")
    proposal = team.assert_messages("worker proposes #1")
    owner.send_message("/accept 1")
    assert (proposal.headline, proposal.buttons) == ("⚪ Accepted by owner: #1 An idea", {})


def test_stale_button_cannot_cancel_task_whose_status_changed(chat_board, owner, worker):
    worker.send_message("/add An idea")
    proposed = owner.send_message("/show 1")
    owner.send_message("/accept 1")
    worker.send_message("/claim 1")
    assert "Task 1 is in progress with worker" in owner.click_button(proposed, "Decline")
    assert "nothing for the command retry to act on" in owner.send_message("/retry").text
    worker.send_message("/ask 1 Which way?")
    blocked = owner.send_message("/show 1")
    owner.send_message("/retry 1")
    assert "was not cancelled" in owner.click_button(blocked, "Cancel")
    worker.send_message("/ask 1 And now?")
    owner.click_button(blocked, "Cancel")
    assert chat_board.owner("show", id=1)["status"] == "cancelled"


def test_rapid_presses_on_list_do_not_restore_removed_buttons(chat_board, worker):
    for title in "ABC":
        chat_board.owner("add", title=title)
    list_message = worker.send_message("/list claimable")
    stale_copy = copy(list_message)
    for label in ("Claim #1", "Claim #3"):
        worker.click_button(stale_copy, label)
    assert list(list_message.buttons) == ["Claim #2"]


def test_verdict_through_any_interface_removes_slice_from_evening_list(chat_board, owner, team):
    agent = chat_board.add_agent("ada")
    for title in "ABCD":
        agent(
            "report", id=agent("claim", id=chat_board.owner("add", title=title)["id"])["id"], evidence="Done"
        )
    for _ in range(2):
        owner.send_message("/pass evening")
    earlier_message, list_message = [
        message for message in team.read_new_messages() if message.text.startswith("🌙")
    ]
    assert "A newer list" in earlier_message.text and not earlier_message.buttons
    owner.click_button(list_message, "Reject #1")
    owner.send_reply(team.assert_messages("What is the gap in #1?"), "No test")
    chat_board.owner("verify", id=2, approve=True)
    chat_board.wait_until_idle()
    assert "2 slices wait" in list_message.text and {label[-1] for label in list_message.buttons} == {
        "3",
        "4",
    }
    stale_copy = copy(list_message)
    for label in ("Approve #3", "Approve #4"):
        owner.click_button(stale_copy, label)
    assert (list_message.text, list_message.buttons) == (
        "🌙 Nothing on the evening's list waits any more",
        {},
    )
