"""Limits on a program in a tight loop, and on a non-member who keeps sending messages."""

import json
from contextlib import ExitStack
from datetime import timedelta

from crewboard.bot import services
from crewboard.models.members import rate_limits
from crewboard.models.tables.system import IdempotencyRecord
from crewboard.models.tasks import edits
from tests.support.tasks import add_claimed_slice
from tests.support.wait_utils import wait_until
from tests.support.web_client import WebClient


def test_write_rate_limit_is_per_member_and_notifies_team_once(new_board):
    board = new_board(chat=True, budget={"agent_changes_per_day": 24, "person_changes_per_day": 40})
    person = board.add_person("owner")
    looping_agent = board.add_agent("looping")
    other = board.add_agent("other")
    task = add_claimed_slice(looping_agent)
    looping_agent("comment", id=task, text="x" * 20_000)
    for _ in range(3):
        looping_agent("add", title="An idea")
    for _ in range(3):
        error = looping_agent.assert_error("comment", id=task, text="Again")
    assert (error.status, error.code) == (429, "TOO_MANY_REQUESTS")
    assert "limit of 24 changes a day" in error.message and "agent_changes_per_day" in error.hint
    assert len(looping_agent("show", id=task)["comments"]) == 1
    board.wait_until_idle()
    assert sum("looping has made 24 changes" in message.text for message in person.messages) == 1

    other("comment", id=task, text="Nobody else is slowed")
    idempotency_records = board.read_store(lambda tx: tx.find_rows(IdempotencyRecord))
    heartbeat_response = looping_agent.send_request(
        "POST", f"/api/tasks/{task}/heartbeat", headers={"Idempotency-Key": "beat"}
    )
    assert heartbeat_response.status_code == 200
    assert board.read_store(lambda tx: tx.find_rows(IdempotencyRecord)) == idempotency_records
    assert looping_agent("ask", id=task, question="May I go on?")["status"] == "blocked"
    board.owner("answer", id="e1", text="Yes")
    assert looping_agent("report", id=task, evidence="Done")["status"] == "review"
    board.clock.set_time(board.clock.time + timedelta(minutes=61))
    looping_agent("comment", id=task, text="One an hour")
    assert looping_agent.assert_error("comment", id=task, text="Two").code == "TOO_MANY_REQUESTS"

    board.owner("add", title="Long", plan="x" * 50_000)
    assert "limit of 40 changes" in board.owner.assert_error("add", title="More").message
    assert "From the phone" in person.send_message("/add From the phone").text
    board.owner("member remove", name="looping")


def test_comment_and_proposal_limits_are_enforced(board, monkeypatch):
    monkeypatch.setattr(edits, "MAX_COMMENTS", 20)
    monkeypatch.setattr(edits, "MAX_PROPOSALS", 2)
    coder = board.add_agent("coder")
    many_comments_task, long_comments_task = (
        coder("add", title=title)["id"] for title in ("Chatty", "Wordy")
    )
    for operation in ("add", "story"):
        error = coder.assert_error(operation, title="One more")
        assert error.code == "LIMIT_REACHED"
        assert "2 proposals waiting" in error.message
    board.owner("accept", id=many_comments_task)
    coder("add", title="One more")

    for _ in range(20):
        coder("comment", id=many_comments_task, text="Again")
    assert (
        "limit is 20 comments" in coder.assert_error("comment", id=many_comments_task, text="Again").message
    )
    for _ in range(16):
        coder("comment", id=long_comments_task, text="x" * (edits.MAX_TOTAL_COMMENT_LENGTH // 16))
    assert "1,000,000 characters" in coder.assert_error("comment", id=long_comments_task, text="x").message
    assert [len(coder("show", id=task)["comments"]) for task in (many_comments_task, long_comments_task)] == [
        20,
        16,
    ]


def test_late_report_error_mentions_full_comments(board, monkeypatch):
    monkeypatch.setattr(edits, "MAX_COMMENTS", 1)
    coder, task = board.add_agent("coder"), board.owner("add", title="Chatty")["id"]
    coder("comment", id=coder("claim")["id"], text="On it")
    board.advance_clock("3h")
    assert coder.assert_error("report", id=task, evidence="8 passed").message == (
        "Task 1 is pending, so this report does not count. "
        "The comment limit is reached, so keep your evidence yourself."
    )


def test_waits_and_streams_share_one_limit_and_release_capacity(board, monkeypatch):
    monkeypatch.setattr(services, "MAX_OPEN_WAITS", 2)
    ada = board.add_member("ada")
    web_client = WebClient.create_signed_in(ada)

    def is_full():
        return ada.assert_error("claim", wait="1s").code == "TOO_MANY_REQUESTS"

    with ExitStack() as exit_stack:
        lines = exit_stack.enter_context(ada.open_stream("/api/events"))
        page = exit_stack.enter_context(web_client.open_event_stream("/live"))
        assert next(page)["event"] == "changed"
        wait_until(is_full)
        error = ada.assert_error("watch")
        assert error.status == 429
        assert "2 waits and streams open" in error.message
        with board.owner.open_stream("/api/events") as owner_lines:
            ada("add", title="All else works")
            assert json.loads(next(lines))["type"] == json.loads(next(owner_lines))["type"] == "task:added"

    def has_capacity():
        with (
            ada.open_stream("/api/events?after=0") as first,
            ada.open_stream("/api/events?after=0") as second,
        ):
            return "cursor" in json.loads(next(first)).keys() & json.loads(next(second)).keys()

    wait_until(has_capacity)


def test_replies_to_non_members_are_rate_limited_but_invitations_work(chat_board, monkeypatch):
    monkeypatch.setattr(
        rate_limits, "MAX_NON_MEMBER_REPLIES", rate_limits.MAX_NON_MEMBER_REPLIES_PER_CHAT + 1
    )
    chat_board.add_person("owner")
    first, second, third = (chat_board.create_non_member() for _ in range(3))
    replies = [
        first.send_message("/start wrong") for _ in range(rate_limits.MAX_NON_MEMBER_REPLIES_PER_CHAT + 1)
    ]
    assert [bool(reply) for reply in replies] == [True] * rate_limits.MAX_NON_MEMBER_REPLIES_PER_CHAT + [
        False
    ]
    assert (bool(second.send_message("/board")), third.send_message("/board")) == (True, None)
    assert (
        "Welcome"
        in first.send_message(f"/start {chat_board.owner('member invite', name='ada')['code']}").text
    )
    chat_board.clock.set_time(chat_board.clock.time + timedelta(hours=1))
    assert "private" in third.send_message("/board").text
