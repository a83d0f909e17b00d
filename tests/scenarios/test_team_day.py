"""Two people and an external agent use the real process for a day. Any unexpected message fails."""

import re
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from tests.support.telegram.users import Group
from tests.support.wait_utils import wait_until

pytestmark = pytest.mark.slow

SEOUL = ZoneInfo("Asia/Seoul")


def make_timestamp(day, hour, minute=0):
    return datetime(2027, 1, day, hour, minute, 1, tzinfo=SEOUL)


def test_workflow_from_joining_to_digest(telegram, new_board):
    board = new_board(chat=True, process=True, start=False, timezone="Asia/Seoul")
    board.clock.set_time(make_timestamp(4, 22))
    board.start()

    # 22:00. The owner opens the printed link, invites a worker, and adds a story.
    link = wait_until(
        lambda: re.search(r"https://t\.me/crew_test_bot\?start=(\w+)", board.output), "the owner's link"
    )
    owner, worker, team = board.create_non_member("owner"), board.create_non_member("worker"), Group(telegram)
    assert "Your role is owner" in owner.send_message(f"/start {link[1]}").text
    invitation = re.search(r"start=(\w+)", owner.send_message("/member invite worker").text)[1]
    assert "Your role is worker" in worker.send_message(f"/start {invitation}").text
    owner.assert_messages("worker has joined")
    assert "team's chat" in owner.send_message("/here", team).text
    agent = board.add_agent("coder")
    story = owner.send_message(
        "/story Checkout priority:urgent\n1. Add the cart\n2. Take payment\n3. Send the receipt", team
    )
    assert "The morning pass will split it" in story.text

    # 07:00. The morning pass splits the story and reserves the first slice for the only active worker.
    board.advance_clock(make_timestamp(5, 7))
    team.assert_messages()
    reserved = worker.assert_messages("Reserved for you: #2 Add the cart")
    assert agent.run_cli_json("claim")["error"]["code"] == "NOT_CLAIMABLE"
    worker.click_button(reserved, "Claim")
    assert "You have #2 Add the cart" in reserved.text

    board.advance_clock(make_timestamp(5, 8, 30))
    team.assert_messages("nothing needs you, 0 finished")

    # 10:00. The first report is rejected, and the second approved.
    board.advance_clock(make_timestamp(5, 10))
    worker.send_message("/report 2 12 passed")
    review = team.assert_messages("To verify: #2 Add the cart")
    assert "Only an orchestrator" in worker.click_button(review, "Approve")
    owner.click_button(review, "Reject")
    owner.send_reply(team.assert_messages("What is the gap in #2?"), "No test for an empty cart")
    team.assert_messages("Rejected #2")
    assert review.buttons == {}
    rejection = worker.assert_messages("No test for an empty cart")
    worker.click_button(rejection, "Report")
    worker.send_reply(worker.assert_messages("What is the evidence?"), "13 passed, with the empty cart")
    worker.assert_messages("Reported #2")
    review = team.assert_messages("13 passed, with the empty cart")
    owner.click_button(review, "Approve")
    assert "Approved #2" in review.text
    assert "▰▰▱▱▱▱▱▱ 1/3" in review.text

    # 10:00. The agent claims the next slice and sends no heartbeat, so the sweep releases it.
    assert agent.run_cli_json("claim")["data"]["title"] == "Take payment"
    board.advance_clock(make_timestamp(5, 12, 10))
    assert board.owner("show", id=3)["status"] == "pending"
    late_report = agent.run_cli("report", 3, "--evidence", "8 passed")
    assert (late_report.returncode, "kept as a comment" in late_report.stderr) == (1, True)
    agent.run_cli("claim", 3)
    assert agent.run_cli("report", 3, "--evidence", "-", stdin="9 passed\n").returncode == 0
    board.wait_until_idle()
    team.assert_messages("To verify: #3 Take payment")

    # 19:00. The evening pass lists the pending reviews.
    board.advance_clock(make_timestamp(5, 19))
    evening = team.assert_messages("1 slice waits for a verdict")
    owner.click_button(evening, "Approve #3")
    team.assert_messages("Approved #3")
    assert evening.buttons == {}

    # The next morning. Both workers were recently active, the agent more recently.
    board.advance_clock(make_timestamp(6, 7))
    assert [item["task"] for item in agent.run_cli_json("inbox")["data"]["items"]] == [4]
    board.advance_clock(make_timestamp(6, 8, 10))
    board.advance_clock(make_timestamp(6, 8, 30))
    digest = team.assert_messages("Wed 6 Jan: nothing needs you, 2 finished")
    assert all(
        expected_text in digest.text
        for expected_text in ("Add the cart", "Take payment", "Claimable (1)", "▰▰▰▰▰▱▱▱ 2/3")
    )
    owner.assert_messages()
    worker.assert_messages()

    assert board.stop() == 0
    assert "Traceback" not in board.output
