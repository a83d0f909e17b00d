import pytest

from tests.support.tasks import get_item_ids, get_task_status


def test_add_stores_all_fields_normalized(owner):
    owner("add", title="First")
    options = {
        "plan": "Do it\r\nwell",
        "acceptance": "It works",
        "priority": "HIGH",
        "tag": ["#UI", "api, ui"],
    }
    owner("add", title="  Fix\nthe   login ", after="#1", due="2027-03-14 17:00", **options)
    task = owner("show", id=2)
    assert (task["kind"], task["status"], task["title"]) == ("slice", "pending", "Fix the login")
    assert (task["plan"], task["acceptance"], task["priority"]) == ("Do it\nwell", "It works", "high")
    assert (task["tags"], task["after"], task["due"]) == (["ui", "api"], [1], "2027-03-14T17:00:00Z")


def test_slice_added_by_worker_is_not_claimable_until_accepted(owner, coder):
    assert coder("add", title="An idea")["status"] == "proposed"
    assert coder.assert_error("claim", id=1).code == "NOT_CLAIMABLE"
    assert coder.assert_error("accept", id=1).code == "FORBIDDEN"
    assert owner("accept", id=1)["status"] == "pending"
    assert owner.assert_error("accept", id=1).code == "INVALID_STATUS"
    assert coder("claim")["id"] == 1


def test_slice_of_proposed_story_is_accepted_with_story(board, owner, coder):
    coder("story", title="An idea")
    assert owner("add", title="A part", story=1)["status"] == "proposed"
    assert owner("accept", id=1)["status"] == "pending"
    assert get_task_status(board, 2) == "pending"


def test_slice_inherits_story_priority_by_default(owner):
    owner("story", title="Hurry", priority="urgent")
    assert owner("add", title="One", story=1)["priority"] == "urgent"
    assert owner("add", title="Two", story=1, priority="low")["priority"] == "low"


def test_invalid_options_are_reported_and_add_nothing(owner):
    owner("add", title="First")
    for options, expected_text in [
        ({"title": " "}, "Bad title: it is empty"),
        ({"title": "x" * 301}, "the limit is 300"),
        ({"plan": "x" * 64_001}, "the limit is 64,000"),
        ({"tag": [f"t{n}" for n in range(101)]}, "the limit is 100"),
        ({"priority": "hihg"}, "Did you mean high?"),
        ({"priorty": "high"}, "Did you mean priority?"),
        ({"due": "01/02/2027"}, "is not a time"),
        ({"after": 9}, "There is no task 9"),
        ({"story": 1}, "is a slice, not a story"),
    ]:
        error = owner.assert_error("add", **{"title": "Second"} | options)
        assert expected_text in error.message
        assert error.hint
    assert get_item_ids(owner("list", all=True)) == [1]


def test_text_at_length_limit_is_not_truncated(owner):
    task = owner("add", title="한" * 300, plan="😀" * 64_000)
    assert (task["title"], task["plan"]) == ("한" * 300, "😀" * 64_000)


@pytest.mark.parametrize("zone, due", [("Asia/Seoul", "05T14:59"), ("America/New_York", "06T04:59")])
def test_due_date_means_end_of_day_in_configured_timezone(new_board, zone, due):
    task = new_board(timezone=zone).owner("add", title="Soon", due="tomorrow")
    assert task["due"] == f"2027-01-{due}:00Z"
