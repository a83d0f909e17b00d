from datetime import UTC, datetime

import pytest

from crewboard.models.core import schedules
from crewboard.models.tasks import recurrences
from tests.support.wait_utils import wait_until


def advance_clock(board, target):
    """Advance by a duration, or to an ISO timestamp."""
    board.advance_clock(datetime.fromisoformat(target) if "T" in target else target)
    wait_until(
        lambda: not board.read_store(recurrences.list_due_recurrences), "the recurring tasks to be created"
    )
    board.wait_until_idle()


def cancel_and_count_tasks(board):
    for task in board.owner("list")["items"]:
        board.owner("cancel", id=task["id"])
    return board.owner("list", all=True)["total"]


@pytest.mark.parametrize(
    "every, expected_next",
    [
        ("mon 09:00", "01-11 09:00"),
        ("Every Monday at 9:30am", "01-04 09:30"),
        ("daily 7am", "01-05 07:00"),
        ("weekends", "01-09 09:00"),
        ("weekdays 09:00", "01-05 09:00"),
        ("thurs, sat and sun 6pm", "01-07 18:00"),
        ("fri-mon 08:00", "01-08 08:00"),
        ("0 9 * * 0", "01-10 09:00"),
        ("0 9 * * 7", "01-10 09:00"),
        ("0 8 * * 1", "01-11 08:00"),
        ("monthly", "02-01 00:00"),
        ("18:00", "01-04 18:00"),
        ("36h", "01-05 21:05"),
    ],
)
def test_schedule_expression_yields_expected_next_occurrence(every, expected_next):
    monday = datetime(2027, 1, 4, 9, 5, tzinfo=UTC)
    assert (
        f"{schedules.parse_recurrence_rule(every, monday).get_next_due_time(monday, UTC):%m-%d %H:%M}"
        == expected_next
    )


def test_invalid_schedule_or_worker_role_adds_nothing(board):
    for every in ("sometimes", "mon 25:00", "mon 9", "0 9 31 2 *", "10s", "* * * * * *", "-", "0s"):
        assert board.owner.assert_error("add", title="Report", every=every).message.startswith("Bad every")
    assert board.add_agent("coder").assert_error("add", title="Report", every="1h").code == "FORBIDDEN"
    assert board.owner("list", all=True)["total"] == 0


def test_each_occurrence_creates_one_task_unless_previous_is_open(new_board):
    board = new_board(timezone="Asia/Seoul")
    first = board.owner("add", title="Report", plan="Write it", tag="ops", due="2h", every="tue 09:00")
    assert first["recurrence"]["next_at"] == "2027-01-05T00:00:00Z"
    advance_clock(board, "1d")
    board.owner("edit", id=1, priority="high")
    assert cancel_and_count_tasks(board) == 1
    advance_clock(board, "2027-01-11T23:59Z")
    assert cancel_and_count_tasks(board) == 1
    advance_clock(board, "2m")
    second = board.owner("show", id=2)
    assert [second[name] for name in ("status", "plan", "tags", "priority")] == [
        "pending",
        "Write it",
        ["ops"],
        "high",
    ]
    assert second["due"].startswith("2027-01-12T02:0")
    assert cancel_and_count_tasks(board) == 2
    advance_clock(board.restart(), "1h")
    assert cancel_and_count_tasks(board) == 2
    board.stop()
    board.clock.set_time(datetime(2027, 3, 1, tzinfo=UTC))
    advance_clock(board.start(), "1m")
    assert cancel_and_count_tasks(board) == 3


def test_occurrence_fires_once_across_dst_and_clock_changes(new_board):
    board = new_board(timezone="Europe/Berlin")
    advance_clock(board, "2027-03-27T12:00Z")
    board.owner("add", title="Nightly", every="daily 02:30")
    counts = []
    # 02:30 does not exist on 28 March and occurs twice on 31 October. The last two timestamps set the system clock
    # back.
    for timestamp in (
        "03-28T00:59",
        "03-28T01:01",
        "10-31T00:00",
        "10-31T00:31",
        "10-31T01:31",
        "10-31T00:00",
        "10-31T00:31",
    ):
        cancel_and_count_tasks(board)
        advance_clock(board, f"2027-{timestamp}Z")
        counts.append(cancel_and_count_tasks(board))
    assert counts == [1, 2, 3, 4, 4, 4, 4]


def test_recurrence_is_announced_listed_and_stopped_in_chat(new_board):
    board = new_board(chat=True, schedule={"digest": "off"})
    owner = board.add_person("owner")
    assert "recurs every mon 10:00 as r1" in owner.send_message("/add Report <b>\nevery: mon 10:00").text
    cancel_and_count_tasks(board)
    advance_clock(board, "1h")
    owner.assert_messages("Time for")
    assert "r1 Report <b>" in board.owner.run_cli("recurring", "list").stdout
    owner.click_button(owner.send_message("/recurring list"), "Stop r1")
    assert board.owner("recurring list")["total"] == 0
    cancel_and_count_tasks(board)
    advance_clock(board, "1w")
    assert cancel_and_count_tasks(board) == 2
