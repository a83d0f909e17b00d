from tests.support.tasks import add_claimed_slice, add_reported_slice


def list_inbox_kinds(member):
    return [item["kind"] for item in member("inbox")["items"]]


def test_rejection_stays_in_inbox_until_assignee_acts(owner, coder):
    task = add_reported_slice(coder)
    owner("verify", id=task, reject=True, note="No test")
    assert list_inbox_kinds(coder) == list_inbox_kinds(coder) == ["rejected"]
    assert ": #1 A slice\nNo test" in coder.request_text("inbox")
    assert list_inbox_kinds(owner) == []
    coder("report", id=task, evidence="4 passed")
    assert list_inbox_kinds(coder) == []


def test_comment_or_edit_does_not_hide_rejection(owner, coder):
    task = add_reported_slice(coder)
    owner("verify", id=task, reject=True, note="No test")
    owner("comment", id=task, text="See the wiki")
    owner("edit", id=task, priority="high")
    assert list_inbox_kinds(coder) == ["edited", "commented", "rejected"]


def test_own_comment_creates_no_inbox_item(owner, coder):
    coder("comment", id=add_claimed_slice(coder), text="Half way")
    assert list_inbox_kinds(coder) == []
    assert coder("show", id=1)["comments"][0]["text"] == "Half way"
    owner("comment", id=1, text="Good")
    assert list_inbox_kinds(coder) == ["commented"]


def test_inbox_item_expires_after_two_weeks(board, owner, coder):
    owner("cancel", id=add_claimed_slice(coder))
    board.advance_clock("13d")
    assert list_inbox_kinds(coder) == ["cancelled"]
    board.advance_clock("2d")
    assert list_inbox_kinds(coder) == []
