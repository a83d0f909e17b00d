import sqlite3
from contextlib import closing, contextmanager

import pytest

from tests.support.telegram.users import Group
from tests.support.wait_utils import TIMEOUT_SECONDS, wait_until


@pytest.fixture
def agent(chat_board):
    return chat_board.add_agent("coder")


@contextmanager
def simulate_outage(board, chat):
    """Make every `sendMessage` to `chat` fail until the `with` block exits."""
    fault = board.telegram.inject_fault(
        "sendMessage", 502, "Bad Gateway", chat_id=chat.id, times=float("inf")
    )
    yield
    # An in-flight send was selected before the block exited, so it must fail too.
    initial_skip = fault.skip
    wait_until(lambda: fault.skip != initial_skip or not board.owner("status")["unsent_messages"])
    fault.times = 0
    board.wait_until_idle()


def test_delivery_order_is_replies_then_escalations_then_notices(telegram, chat_board, owner, team, agent):
    chat_board.owner("add", title="Work")
    agent("claim", id=1)
    with simulate_outage(chat_board, team):
        agent("add", title="First idea")
        agent("add", title="Second idea")
        agent("ask", id=1, question="How?")
        owner.push_message("/whoami", team)
        owner.push_message("/show 1", team)
        wait_until(telegram.are_updates_confirmed)
    team.assert_messages("You are owner", "#1 Work", "coder asks", "First idea", "Second idea")


def test_notice_burst_is_batched_into_one_summary(chat_board, team, agent):
    with simulate_outage(chat_board, team):
        for number in range(20):
            agent("add", title=f"Idea {number} for /tmp")
    summary = team.assert_messages("20 things happened at once")
    assert "coder proposes #15" in summary.text and "and 5 more" in summary.text
    assert summary.commands == []


def test_review_notice_resolved_before_delivery_is_dropped(chat_board, team, agent):
    chat_board.owner("add", title="Work")
    agent("claim", id=1)
    with simulate_outage(chat_board, team):
        agent("report", id=1, evidence="41 passed")
        chat_board.owner("verify", id=1, approve=True)
    team.assert_messages()


def test_failing_chat_does_not_block_other_chats(chat_board, owner, team, agent):
    with simulate_outage(chat_board, team):
        agent("add", title="An idea")
        owner.push_message("/whoami")
        owner.wait_for_message("You are owner")
        team.assert_messages()
    team.assert_messages("An idea")


def test_429_response_delays_send_by_retry_after(telegram, owner):
    telegram.inject_fault("sendMessage", 429, "Too Many Requests: retry after 1", retry_after=1)
    before = owner.messages[-1].sent_at
    assert owner.send_message("/whoami").sent_at - before >= 1
    assert len(owner.messages) == 2


@pytest.mark.parametrize(("after_effect", "copies"), [(False, 1), (True, 2)])
def test_dropped_connection_gives_at_least_once_delivery(telegram, owner, after_effect, copies):
    telegram.inject_fault("sendMessage", None, after_effect=after_effect)
    owner.send_message("/whoami")
    assert [message.text[:7] for message in owner.messages[1:]] == ["You are"] * copies


def test_unsent_messages_are_delivered_after_restart(chat_board, team, agent):
    with simulate_outage(chat_board, team):
        agent("add", title="An idea")
        chat_board.restart()
    team.assert_messages("An idea")


def add_long_slice(board):
    words = [f"file{number}.py" for number in range(400)]
    board.owner("add", title="Long", plan=" ".join(words[:200]), acceptance="\n".join(words[200:]))
    return words


def test_long_message_is_delivered_in_full_with_buttons_on_last_part(chat_board, owner):
    words = add_long_slice(chat_board)
    owner.send_message("/claim 1")
    *parts, last = owner.messages[1:]
    assert [word for part in (*parts, last) for word in part.text.split() if ".py" in word] == words
    assert parts and not any(part.buttons for part in parts) and last.buttons


def test_failure_during_multipart_message_repeats_no_part(telegram, chat_board, owner):
    words = add_long_slice(chat_board)
    telegram.inject_fault("sendMessage", 502, "Bad Gateway", skip=2)
    owner.send_message("/claim 1")
    assert [word for part in owner.messages for word in part.text.split() if ".py" in word] == words


def test_rejected_markup_falls_back_to_plain_text_without_user_entities(telegram, owner):
    telegram.inject_fault("sendMessage", 400, "Bad Request: can't parse entities: Unexpected end tag")
    added = owner.send_message("/add 🙂 <b> & /cancel_1")
    assert "parse_mode" not in added.params
    assert (added.headline, added.commands) == ("➕ Added #1 🙂 <b> & /cancel_1", [])
    assert "Claim" in added.buttons


def test_message_with_rejected_buttons_is_resent_without_them(telegram, owner):
    telegram.inject_fault("sendMessage", 400, "Bad Request: BUTTON_DATA_INVALID")
    added = owner.send_message("/add Fix it")
    assert (added.params["parse_mode"], added.buttons) == ("HTML", {})


def test_permanently_rejected_message_does_not_block_later_messages(telegram, owner):
    telegram.inject_fault("sendMessage", 400, "Bad Request: something new", times=2)
    assert owner.send_message("/whoami") is None
    assert "Board" in owner.send_message("/board").text


@pytest.mark.parametrize("announced", [True, False])
def test_team_chat_follows_supergroup_migration(telegram, chat_board, owner, agent, announced):
    group = Group(telegram, "group")
    owner.send_message("/here", group)
    supergroup = group.upgrade_to_supergroup(announced=announced)
    agent("add", title="An idea")
    chat_board.wait_until_idle()
    supergroup.assert_messages("An idea")
    assert chat_board.owner("status")["telegram"]["team_chat"] == supergroup.id


@pytest.mark.parametrize("announced", [True, False])
def test_messages_stay_queued_while_member_blocks_bot(chat_board, owner, worker, team, announced):
    owner.send_message("/add Fix it")
    worker.block_bot(announced=announced)
    owner.send_message("/assign 1 worker")
    team.assert_messages("I can't write to worker")
    assert "can't be written to" in owner.send_message("/member list").text
    worker.unblock_bot()
    worker.send_message("/start")
    assert "Reserved for you: #1" in "".join(message.text for message in worker.messages)


@pytest.mark.parametrize("announced", [True, False])
def test_notices_fall_back_to_owner_when_bot_is_removed_from_team_chat(
    chat_board, owner, team, agent, announced
):
    team.remove_bot(owner if announced else None)
    agent("add", title="An idea")
    chat_board.wait_until_idle()
    owner.assert_messages("I have lost the team's chat", "An idea")


def test_notices_fall_back_to_owner_when_topic_is_deleted(telegram, chat_board, owner, agent):
    owner.send_message("/here", Group(telegram).create_topic())
    telegram.topics.clear()
    agent("add", title="An idea")
    chat_board.wait_until_idle()
    owner.assert_messages("I have lost the team's chat", "An idea")


def test_quiet_hours_silence_notices_but_not_replies(new_board):
    board = new_board(chat=True, start=False, timezone="Asia/Seoul")
    board.update_settings(telegram={"quiet_hours": "17:00-18:30"})
    owner, agent = board.start().add_person("owner"), board.add_agent("coder")
    assert not owner.send_message("/whoami").params.get("disable_notification")
    for duration, is_silent in (("1m", True), ("30m", False)):
        board.advance_clock(duration)
        agent("add", title="An idea")
        board.wait_until_idle()
        assert bool(owner.assert_messages("An idea").params.get("disable_notification")) is is_silent


def test_notices_are_printed_to_stdout_without_telegram_token(capfd, new_board):
    board = new_board()
    board.add_agent("coder")("add", title="An \x1b[31midea")
    board.wait_until_idle()
    output = capfd.readouterr().out
    assert "coder proposes #1 An idea" in output and "crewboard accept 1" in output


def test_unparsable_api_response_blocks_only_its_own_chat(
    telegram, chat_board, owner, team, agent, tracebacks
):
    fault = telegram.inject_fault(
        "sendMessage", 200, "A proxy's idea of success", chat_id=team.id, times=float("inf")
    )
    agent("add", title="An idea")
    wait_until(lambda: tracebacks)
    owner.push_message("/whoami")
    owner.wait_for_message("You are owner")
    assert not any("loop failed" in traceback for traceback in tracebacks)
    fault.times = 0
    team.wait_for_message("An idea")
    tracebacks.clear()


@pytest.mark.sqlite
def test_change_is_rolled_back_if_its_notice_cannot_be_stored(chat_board, team, agent, tracebacks):
    chat_board.owner("story", title="Shop", body="- Cart", now=True)
    agent("claim", id=2)
    with closing(sqlite3.connect(chat_board.home.store_path, timeout=TIMEOUT_SECONDS)) as store:
        store.execute("CREATE TRIGGER broken BEFORE INSERT ON outbox BEGIN SELECT RAISE(ABORT, 'No.'); END")
        agent.assert_error("ask", id=2, question="Which colour?")
        store.execute("DROP TRIGGER broken")
    assert "No." in tracebacks.pop()
    assert (agent("show", id=2)["status"], chat_board.owner("escalations")["total"]) == ("in_progress", 0)
    agent("ask", id=2, question="Which colour?")
    chat_board.wait_until_idle()
    team.assert_messages("Which colour?")


def test_unknown_chat_is_tried_once_and_notice_falls_back_to_owner(telegram, chat_board, owner, team, agent):
    fault = telegram.inject_fault(
        "sendMessage", 400, "Bad Request: chat not found", chat_id=team.id, times=100
    )
    agent("add", title="An idea")
    chat_board.wait_until_idle()
    owner.assert_messages("chat not found", "An idea")
    assert fault.times == 99
