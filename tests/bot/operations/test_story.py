from tests.support.tasks import complete_slice, get_item_ids, get_task_status


def list_slice_titles(story):
    return [slice_task["title"] for slice_task in story["slices"]]


def test_story_status_is_derived_from_slices(board, owner, coder):
    owner("story", title="Shop", body="- Cart\n- Pay", now=True)
    assert get_task_status(board, 1) == "pending"
    coder("claim", id=2)
    assert get_task_status(board, 1) == "in_progress"
    coder("ask", id=2, question="Which?")
    assert get_task_status(board, 1) == "blocked"
    owner("cancel", id=2)
    assert get_task_status(board, 1) == "pending"
    story = complete_slice(coder, 3)["story"]
    assert (story["status"], story["slices_done"], story["slices_total"]) == ("completed", 1, 1)
    owner("reopen", id=3)
    assert get_task_status(board, 1) == "pending"


def test_numbered_list_creates_sequential_slices(owner, coder):
    story = owner("story", title="Shop", body="1. Cart\n2. Pay\n3. Ship", tag="web", now=True)
    assert list_slice_titles(story) == ["Cart", "Pay", "Ship"]
    assert get_item_ids(coder("list", claimable=True, tag="web")) == [2]
    complete_slice(coder, 2)
    assert get_item_ids(coder("list", claimable=True)) == [3]


def test_uniformly_indented_list_keeps_all_items(owner):
    story = owner("story", title="Shop", body="\r\n    - Cart\r\n    - Pay\r\n      - by card\r\n", now=True)
    assert list_slice_titles(story) == ["Cart", "Pay"]


def test_list_over_limit_is_rejected_by_story_edit_and_answer(owner):
    oversized_list = "- x\n" * 201
    assert "limit is 200" in owner.assert_error("story", title="Big", body=oversized_list).message
    owner("story", title="Vague", now=True)
    assert "limit is 200" in owner.assert_error("edit", id=1, plan=oversized_list).message
    assert "limit is 200" in owner.assert_error("answer", id="e1", text=oversized_list).message


def test_story_without_list_escalates_once_and_is_split_by_answer(owner):
    assert owner("story", title="Vague", body="Make it nice", now=True)["escalation"] == "e1"
    assert owner("pass", name="morning")["questions_asked"] == 0
    owner("answer", id="e1", text="1. Colours\n2. Fonts")
    assert list_slice_titles(owner("show", id=1)) == ["Colours", "Fonts"]


def test_story_without_list_can_become_one_slice(owner):
    owner("story", title="Vague", body="Make it nice", now=True)
    owner("answer", id="e1", option=1)
    slice_task = owner("show", id=2)
    assert (slice_task["title"], slice_task["plan"], slice_task["story_id"]) == ("Vague", "Make it nice", 1)


def test_story_is_split_only_once_and_only_when_accepted(owner, coder):
    assert coder.assert_error("story", title="Idea", body="- One", now=True).code == "FORBIDDEN"
    story = coder("story", title="Idea", body="- One")["id"]
    assert owner("pass", name="morning")["stories_split"] == 0
    assert "only proposed" in owner.assert_error("split", id=story).message
    owner("accept", id=story)
    assert list_slice_titles(owner("split", id=story)) == ["One"]
    assert "has slices already" in owner.assert_error("split", id=story).message


def test_proposed_slice_does_not_prevent_story_split(owner, coder):
    owner("story", title="Shop", body="- Cart\n- Pay")
    coder("add", title="Coupons", story=1)
    assert owner("pass", name="morning")["slices_made"] == 2


def test_declining_proposed_slice_leaves_story_pending(board, owner, coder):
    owner("story", title="Shop", body="- Cart\n- Pay")
    coder("add", title="Coupons", story=1)
    owner("cancel", id=2)
    assert get_task_status(board, 1) == "pending"
    assert owner("pass", name="morning")["slices_made"] == 2


def test_story_cannot_be_claimed_reported_or_verified(owner):
    owner("story", title="Shop")
    for operation, options in [("claim", {}), ("report", {"evidence": "x"}), ("verify", {"approve": True})]:
        assert "is a story" in owner.assert_error(operation, id=1, **options).message


def test_cancelled_slices_are_not_recreated(board, owner, coder):
    owner("story", title="Shop", body="- Cart", now=True)
    coder("add", title="Coupons", story=1)
    owner("cancel", id=2)
    assert owner("pass", name="morning")["slices_made"] == 0
    owner("cancel", id=3)
    assert get_task_status(board, 1) == "cancelled"
