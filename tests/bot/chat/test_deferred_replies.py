"""A waiting command gets an immediate reply, blocks no other command, and reports its outcome later."""

from tests.support.wait_utils import wait_until


def test_waiting_claim_does_not_block_and_sends_new_message_on_success(owner, worker):
    assert "Nothing is claimable yet" in worker.send_message("/claim wait:1h").text
    assert "You are worker" in worker.send_message("/whoami").text
    owner.send_message("/add Fix it")
    assert len(worker.wait_for_message("You have #1 Fix it").versions) == 1


def test_waiting_claim_reports_timeout(worker):
    worker.send_message("/claim wait:0.05")
    assert "/claim_wait_10m" in worker.wait_for_message("Waited").commands


def test_waiting_claim_survives_restart_and_is_deleted_once_fulfilled(chat_board, owner, worker):
    worker.send_message("/claim wait:1h")
    chat_board.restart()
    owner.send_message("/add One")
    worker.wait_for_message("You have #1")
    chat_board.restart()
    assert "Claim" in owner.send_message("/add Two").buttons
    status = chat_board.owner("status")
    assert (status["waiting_workers"], status["counts"]["pending"]) == (0, 1)


def test_restart_does_not_extend_wait_deadline(chat_board, worker):
    worker.send_message("/claim wait:1h")
    chat_board.advance_clock("2h")
    chat_board.restart()
    worker.wait_for_message("Waited")


def test_waiting_claim_of_removed_member_claims_nothing(chat_board, owner, worker):
    worker.send_message("/claim wait:1h")
    owner.send_message("/member remove worker")
    owner.send_message("/add Fix it")
    wait_until(lambda: chat_board.owner("status")["waiting_workers"] == 0)
    assert chat_board.owner("show", id=1)["status"] == "pending"


def test_waiting_report_delivers_verdict_after_restart(chat_board, owner, worker):
    owner.send_message("/add Fix it")
    worker.send_message("/claim 1")
    assert "I will tell you the verdict" in worker.send_message("/report 1 41 passed wait:1h").text
    chat_board.restart()
    owner.send_message("/verify 1 approve reran them")
    assert "reran them" in worker.wait_for_message("Approved: #1").text


def test_waiting_report_reports_timeout(owner, worker):
    owner.send_message("/add Fix it")
    worker.send_message("/claim 1")
    worker.send_message("/report 1 41 passed wait:0.05")
    worker.wait_for_message("No verdict yet on #1")


def test_pass_progress_message_is_replaced_by_counts(owner):
    owner.send_message("/pass sweep")
    assert owner.wait_for_message("The sweep pass has run").versions[0] == "⏳ Running the sweep pass…"


def test_story_is_split_immediately_with_now_option(owner):
    owner.send_message("/story Checkout now:yes\n- Cart\n- Payment")
    assert owner.wait_for_message("▱▱▱▱▱▱▱▱ 0/2").commands == ["/show_2", "/show_3"]


def test_plan_now_button_edits_its_message_even_if_split_finishes_before_delivery(telegram, owner):
    story = owner.send_message("/story Checkout\n- Cart\n- Payment")
    telegram.inject_fault("editMessageText", 502, "Bad Gateway")
    owner.click_button(story, "Plan now")
    assert owner.wait_for_message("0/2") is story
    owner.assert_messages()
