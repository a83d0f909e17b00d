import random
from datetime import timedelta
from functools import wraps

import httpx
import pytest

from crewboard.bot.operations import get_catalog
from tests.support.telegram.users import Group
from tests.support.wait_utils import wait_until


def get_problems(board):
    return " ".join(board.owner("status")["problems"])


def test_unparsable_update_is_skipped(telegram, owner, tracebacks):
    telegram.push_update("message", {"message_id": 1, "date": "soon", "chat": {"id": 1}})
    assert "You are owner" in owner.send_message("/whoami").text
    assert "Failed to handle update" in tracebacks.pop()


def test_lower_update_id_is_handled_after_idle_week(telegram, chat_board, owner):
    chat_board.advance_clock("8d")
    telegram.next_update_id = 5
    assert "You are owner" in owner.send_message("/whoami").text


def test_redelivered_updates_are_not_reapplied(telegram, chat_board, owner):
    team, first_update_id = Group(telegram), telegram.next_update_id

    def send_updates():
        team.remove_bot(owner)
        del telegram.chat_errors[team.id]
        owner.push_message("/here", team)
        owner.push_message("/add Fix it")
        chat_board.wait_until_idle()

    send_updates()
    chat_board.stop()
    telegram.next_update_id = first_update_id
    chat_board.start()
    send_updates()
    assert chat_board.owner("list")["total"] == 1
    assert chat_board.owner("status")["telegram"]["team_chat"] == team.id
    owner.assert_messages("Added #1")


def test_second_poller_is_reported_until_conflicts_stop(telegram, chat_board, owner):
    def poll_and_check_conflict():
        httpx.post(f"{telegram.url}/bot{telegram.token}/getUpdates", trust_env=False, verify=False)
        return "ANOTHER PROGRAM IS POLLING" in get_problems(chat_board)

    wait_until(poll_and_check_conflict)
    assert "ANOTHER PROGRAM IS POLLING" in owner.send_message("/status").text
    assert "ANOTHER PROGRAM IS POLLING" in get_problems(chat_board)
    chat_board.advance_clock("90s")
    owner.send_message("/whoami")
    assert get_problems(chat_board) == ""


def test_webhook_is_removed_and_pending_updates_are_kept(telegram, chat_board, owner):
    chat_board.stop()
    telegram.webhook = True
    owner.push_message("/add Fix it")
    chat_board.start()
    owner.wait_for_message("Added #1")


def test_bot_starts_while_telegram_is_down_and_connects_later(telegram, new_board):
    fault = telegram.inject_fault("getMe", None, times=float("inf"))
    board = new_board(chat=True)
    wait_until(lambda: "Telegram cannot be reached" in get_problems(board))
    assert board.owner("add", title="Fix it")["id"] == 1
    fault.times = 0
    assert "Fix it" in board.add_person("owner").send_message("/list").text
    assert get_problems(board) == ""


def test_revoked_token_is_reported_and_other_services_keep_running(telegram, new_board):
    board = new_board(chat=True, process=True)
    owner = board.add_person("owner")
    telegram.revoke_token()
    wait_until(lambda: "TELEGRAM REJECTS THE BOT'S TOKEN" in board.output)
    board.add_agent("coder")("add", title="An idea")
    assert board.owner("pass", name="sweep")["finished"]
    assert "@BotFather" in get_problems(board)
    telegram.revoked = False
    owner.wait_for_message("An idea")
    assert board.stop() == 0
    all_output = board.output + "".join(log.read_text() for log in board.home.directory.rglob("*.log"))
    assert telegram.token.partition(":")[2] not in all_output and "Traceback" not in all_output


@pytest.mark.slow
def test_every_command_is_applied_once_and_answered_across_sigkill(telegram, new_board):
    board = new_board(chat=True, process=True)
    owner, rng, titles = board.add_person("owner"), random.Random(2), []
    wait_reply = owner.send_message("/claim tag:late wait:1h")
    for _ in range(4):
        for _ in range(25):
            titles.append(f"Slice {len(titles)}.")
            owner.push_message(f"/add {titles[-1]}")
            owner.push_message(f"/comment 1 {titles[-1]}")
        target_count = len(telegram.sent) + rng.randint(1, 12)
        with telegram.changed:
            assert telegram.changed.wait_for(
                lambda target_count=target_count: len(telegram.sent) >= target_count, 40
            )
            board.process.kill()
        board.process.wait()
        board.start()
    board.wait_until_idle()

    # On PostgreSQL, an /add that is killed before its commit leaves a gap in the task IDs.
    tasks = {task["id"]: task["title"] for task in board.owner("list", limit=1000)["items"]}
    assert list(tasks.values()) == titles
    assert [event["text"] for event in board.owner("show", id=1)["events"][1:]] == titles
    replies = [message.headline for message in owner.messages[owner.messages.index(wait_reply) + 1 :]]
    added = [reply for reply in replies if "Added #" in reply]
    assert list(dict.fromkeys(added)) == [f"➕ Added #{n} {title}" for n, title in tasks.items()]
    # A kill after Telegram accepts a message, but before the delivery is recorded, duplicates that one message.
    assert len(titles) <= len(replies) - len(added) and len(replies) <= 2 * len(titles) + 4
    last = board.owner("add", title="At last", tag="late")["id"]
    owner.wait_for_message(f"You have #{last} At last")


def test_command_that_raises_gets_error_reply_and_polling_continues(monkeypatch, owner, tracebacks):
    assert "You are owner" in owner.send_message("/whoami").text
    whoami = get_catalog()["whoami"]
    # The command menu, which may still be syncing, is built from the handlers' docstrings.
    monkeypatch.setattr(whoami, "handler", wraps(whoami.handler)(lambda call, params: 1 / 0))
    assert "an internal error" in owner.send_message("/whoami").text
    assert "ZeroDivisionError" in tracebacks.pop()
    assert "Board" in owner.send_message("/board").text


def test_late_report_is_rejected_once_and_evidence_is_saved(chat_board, owner, worker):
    owner.send_message("/add Fix it")
    worker.send_message("/claim 1")
    owner.send_message("/unclaim 1 needed elsewhere")
    worker.read_new_messages()
    worker.push_message("/report 1 41 passed")
    chat_board.wait_until_idle()
    worker.assert_messages("kept as a comment")
    assert len(chat_board.owner("show", id=1)["comments"]) == 1


def test_poller_retries_indefinitely_and_reports_last_success(telegram, chat_board, owner):
    conflict_description = "Conflict: terminated by other getUpdates request"
    fault = telegram.inject_fault("getUpdates", 409, conflict_description, times=float("inf"))
    wait_until(lambda: "ANOTHER PROGRAM IS POLLING" in get_problems(chat_board))
    chat_board.clock.set_time(chat_board.clock.time + timedelta(minutes=7))
    wait_until(lambda: fault.skip < -30, "thirty polls to fail")
    assert "Telegram: last heard 7m ago" in chat_board.owner.request_text("status")
    owner.push_message("/whoami")
    fault.times = 0
    owner.wait_for_message("You are owner")
