from datetime import UTC, datetime

import pytest

from tests.support.tasks import add_reported_slice

DISABLED_PASSES = {"digest": "off", "evening": "off"}


def test_team_is_reminded_once_before_and_after_each_due_date(new_board):
    board = new_board(chat=True, schedule=DISABLED_PASSES)
    owner = board.add_person("owner")
    board.owner("add", title="Tax return", due="3d")
    board.owner("cancel", id=board.owner("add", title="Dropped", due="3d")["id"])
    for step, expected_messages in [
        ("47h", []),
        ("2h", ["Due tomorrow"]),
        ("12h", []),
        ("12h", ["Overdue since"]),
        ("2d", []),
    ]:
        board.advance_clock(step)
        owner.assert_messages(*expected_messages)
    board.owner("edit", id=1, due="2h")
    board.advance_clock("1h")
    owner.assert_messages("Due today")


def test_assignee_is_reminded_instead_and_halfway_for_short_deadline(new_board):
    board = new_board(chat=True, schedule=DISABLED_PASSES)
    owner, worker = board.add_person("owner"), board.add_person("worker", "worker")
    board.owner("add", title="Tax return", due="4h")
    worker.send_message("/claim 1")
    owner.read_new_messages()
    board.advance_clock("1h")
    worker.assert_messages()
    board.advance_clock("90m")
    worker.assert_messages("Due today")
    owner.assert_messages()


def test_agent_receives_reminder_in_inbox(board):
    coder = board.add_agent("coder")
    coder("claim", id=board.owner("add", title="Tax return", due="30m")["id"])
    board.advance_clock("40m")
    assert [item["kind"] for item in coder("inbox")["items"]] == ["overdue"]


@pytest.mark.parametrize(
    "skip_weekends, review_expiry, lease_expiry",
    [(True, "2027-01-11T07:00", "2027-01-13T07:00"), (False, "2027-01-09T07:00", "2027-01-11T07:00")],
)
def test_weekends_can_be_excluded_from_human_deadlines(new_board, skip_weekends, review_expiry, lease_expiry):
    board = new_board(timezone="Asia/Seoul", stale={"skip_weekends": skip_weekends})
    board.advance_clock(datetime(2027, 1, 8, 7, tzinfo=UTC))
    coder = board.add_agent("coder")
    assert board.owner("show", id=add_reported_slice(coder))["expires_at"].startswith(review_expiry)
    for member, expected_expiry in ((board.owner, lease_expiry), (coder, "2027-01-08T09:00")):
        assert member("claim", id=board.owner("add", title="Work")["id"])["expires_at"].startswith(
            expected_expiry
        )
