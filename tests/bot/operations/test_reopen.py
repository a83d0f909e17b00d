from tests.support.tasks import complete_slice, get_task_status


def test_reopened_slice_is_unassigned_and_keeps_history(owner, coder):
    assert owner.assert_error("reopen", id=owner("add", title="One")["id"]).code == "INVALID_STATUS"
    complete_slice(coder, 1)
    task = owner("reopen", id=1)
    assert (task["status"], task["assignee"], task["basis"]) == ("pending", None, None)
    assert [attempt["outcome"] for attempt in coder("claim")["attempts"]] == ["approved", None]


def test_reopening_story_restores_only_slices_cancelled_with_it(board, owner, coder):
    owner("story", title="Shop", body="- Cart\n- Dropped before", now=True)
    proposal = coder("add", title="Never accepted", story=1)["id"]
    owner("cancel", id=3)
    owner("cancel", id=1)
    assert owner("reopen", id=1)["status"] == "pending"
    assert [get_task_status(board, slice_id) for slice_id in (2, 3, proposal)] == [
        "pending",
        "cancelled",
        "cancelled",
    ]


def test_story_cancelled_before_split_is_split_after_reopen(owner):
    owner("story", title="Shop", body="- Cart")
    owner("cancel", id=1)
    assert owner("pass", name="morning")["slices_made"] == 0
    owner("reopen", id=1)
    assert owner("pass", name="morning")["slices_made"] == 1


def test_completed_story_must_be_reopened_through_slice(owner, coder):
    owner("story", title="Shop", body="- Cart", now=True)
    complete_slice(coder, 2)
    assert "Reopen one of them" in owner.assert_error("reopen", id=1).hint


def test_agent_complete_reopen_loop_is_capped(owner, coder, reviewer):
    owner("add", title="One")
    for _ in range(3):
        complete_slice(coder, 1)
        reviewer("reopen", id=1)
    complete_slice(coder, 1)
    assert reviewer.assert_error("reopen", id=1).code == "MAX_RETRIES_EXCEEDED"
    assert owner("reopen", id=1)["status"] == "pending"
