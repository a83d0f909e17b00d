from tests.support.tasks import add_claimed_slice, get_item_ids


def test_reserved_slice_is_claimable_only_by_its_member(owner, coder):
    owner("add", title="One")
    task = owner("assign", id=1, name="@Coder")
    assert (task["status"], task["assignee"], task["reserved_for"]) == ("pending", None, "coder")
    assert "reserved for coder" in owner.assert_error("claim", id=1).message
    assert (get_item_ids(owner("list", claimable=True)), get_item_ids(coder("list", mine=True))) == ([], [1])
    assert coder("claim")["reserved_for"] is None


def test_reservation_expires(board, owner, coder):
    owner("assign", id=owner("add", title="One")["id"], name="coder")
    board.advance_clock("70m")
    assert [item["kind"] for item in coder("inbox")["items"]] == ["lapsed"]
    assert owner("claim")["attempts_used"] == 0


def test_reassignment_ends_previous_reservation(owner, coder, reviewer):
    owner("assign", id=owner("add", title="One")["id"], name="coder")
    owner("assign", id=1, name="reviewer")
    assert [member("inbox")["items"][0]["kind"] for member in (coder, reviewer)] == ["lapsed", "reserved"]


def test_assign_requires_orchestrator_known_member_and_pending_slice(owner, coder):
    owner("add", title="One")
    assert coder.assert_error("assign", id=1, name="coder").code == "FORBIDDEN"
    assert "Did you mean coder?" in owner.assert_error("assign", id=1, name="codr").message
    assert owner.assert_error("assign", id=add_claimed_slice(coder), name="owner").code == "INVALID_STATUS"
