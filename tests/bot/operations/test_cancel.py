from tests.support.tasks import add_claimed_slice, complete_slice, get_task_status


def test_cancel_ends_attempt_and_notifies_assignee(owner, coder):
    task = add_claimed_slice(coder)
    assert coder.assert_error("cancel", id=task).code == "FORBIDDEN"
    assert owner("cancel", id=task, reason="Not needed")["assignee"] is None
    assert owner("show", id=task)["attempts"][0]["outcome"] == "cancelled"
    assert [(item["kind"], item["text"]) for item in coder("inbox")["items"]] == [("cancelled", "Not needed")]
    assert owner.assert_error("cancel", id=task).code == "INVALID_STATUS"


def test_cancelled_story_is_not_marked_completed(board, owner, coder):
    owner("story", title="Shop", body="1. Cart\n2. Pay\n3. Ship", now=True)
    complete_slice(coder, 2)
    assert owner("cancel", id=1)["status"] == "cancelled"
    assert [get_task_status(board, slice_id) for slice_id in (2, 3, 4)] == [
        "completed",
        "cancelled",
        "cancelled",
    ]
    assert owner("escalations")["total"] == 0


def test_story_is_cancelled_when_all_slices_are_cancelled(board, owner):
    owner("story", title="Shop", body="- Cart", now=True)
    owner("cancel", id=2)
    assert get_task_status(board, 1) == "cancelled"


def test_cancel_withdraws_open_question(owner, coder):
    coder("ask", id=add_claimed_slice(coder), question="Which?")
    owner("cancel", id=1)
    assert "no longer applies" in owner.assert_error("answer", id="e1", text="That").message
