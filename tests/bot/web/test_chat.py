from tests.support.jobs import JobBarrier, enqueue_job
from tests.support.wait_utils import wait_until
from tests.support.web_client import WebClient, parse_buttons

PLAN = b"\xef\xbb\xbfname: api\r\nslices:\r\n  - title: Add the table\r\n"


def wait_for_message(web_client, text):
    return wait_until(
        lambda: [message for message in web_client.get_chat_messages() if text in message.text], text
    )[-1]


def reload_message(web_client, original):
    return next(message for message in web_client.get_chat_messages() if message.id == original.id)


def test_command_without_arguments_prompts_and_accepts_one_reply(board, owner):
    question = owner.send_message("/add")
    assert "data-reply" in question.html
    assert "#1 Fix the login" in owner.send_message("Fix the login").text
    assert "data-reply" not in wait_for_message(owner, "to finish").html
    assert "I only follow commands" in owner.send_message("Another", reply_to=question).text
    assert board.owner("list")["total"] == 1


def test_button_click_edits_message_or_removes_button(board, owner):
    added = owner.send_message("/add One")
    claimed = owner.click_button(added, "Claim")
    assert claimed.id == added.id
    assert "📤 Report" in parse_buttons(claimed.html)
    board.owner("add", title="Two")
    board.owner("add", title="Three")
    list_message = owner.send_message("/list claimable:yes")
    assert 'data-say="/show_2"' in list_message.html
    owner.click_button(list_message, "Claim #2")
    assert list(parse_buttons(reload_message(owner, list_message).html)) == ["Claim #3"]
    assert "can't be claimed" in WebClient.create_signed_in(board.add_member("tester")).click_button(
        list_message, "Claim #2"
    )


def test_members_see_team_notices_and_only_their_own_replies(board):
    tester = board.add_member("tester")
    board.owner("add", title="One")
    tester("claim", id=1)
    tester("report", id=1, evidence="It works")
    owner, worker = WebClient.create_signed_in(board.owner), WebClient.create_signed_in(tester)
    review = wait_for_message(owner, "To verify")
    assert list(parse_buttons(wait_for_message(worker, "To verify").html)) == ["Details"]
    assert "Only an orchestrator" in worker.click_button(review, "Approve")
    owner.click_button(review, "Reject")
    owner.send_message("No test for an empty cart")
    resolved_review, rejection = worker.get_chat_messages()
    assert (resolved_review.id, resolved_review.for_team, rejection.for_team) == (review.id, True, False)
    assert "To verify" not in resolved_review.text
    assert "No test for an empty cart" in rejection.text
    assert rejection.id not in [message.id for message in owner.get_chat_messages()]


def test_reply_answers_escalation_also_sent_to_telegram(chat_board):
    telegram_user, owner = chat_board.add_person("owner"), WebClient.create_signed_in(chat_board.owner)
    worker = chat_board.add_agent("coder")
    chat_board.owner("add", title="One")
    worker("claim", id=1)
    worker("ask", id=1, question="Which port?")
    chat_board.wait_until_idle()
    question = wait_for_message(owner, "Which port?")
    owner.send_message("Use 443", reply_to=question)
    chat_board.wait_until_idle()
    assert "Answered e1" in reload_message(owner, question).text
    assert "Use 443" in telegram_user.messages[-1].text


def test_plan_file_can_be_attached_to_command_or_reply(board, owner):
    assert "not UTF-8 text" in owner.send_message("/plan add", file=b"\xff\xfe").text
    assert "Add the table" in owner.send_message("/plan add", file=PLAN).text
    owner.send_message("/plan add")
    owner.send_message("", file=PLAN.replace(b"api", b"web"))
    assert [plan["name"] for plan in board.owner("plan list")["items"]] == ["api", "web"]


def test_duplicate_message_is_executed_once(board, owner):
    assert owner.send_message("/add One", key="the-same-key") == owner.send_message(
        "/add One", key="the-same-key"
    )
    assert board.owner("list")["total"] == 1


def test_secret_is_shown_once(owner):
    assert "cb_" in owner.send_message("/member add coder agent:yes role:worker").text
    assert "was shown once" in owner.get_chat_messages()[-1].text
    assert "cb_" not in owner.post("/chat/say", {"key": "12345678", "text": "/whoami"}).text


def test_wait_survives_restart(board, owner, tmp_path):
    barrier = JobBarrier(tmp_path / "barrier")
    owner.send_message(f"/job wait {enqueue_job(board, barrier.wait_command)}")
    board.restart()
    barrier.release()
    wait_for_message(owner, "Job j1 completed")


def test_web_chat_cannot_become_team_chat(board, owner):
    assert "Send this in a Telegram group" in owner.send_message("/here").text
    assert board.owner("status")["telegram"]["team_chat"] is None


def test_subscriber_gets_one_digest(board, owner):
    owner.send_message("/subscribe")
    initial_count = len(owner.get_chat_messages())
    board.owner("pass", name="digest")
    assert len(owner.get_chat_messages()) == initial_count + 1
