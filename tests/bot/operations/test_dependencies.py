"""Dependencies between slices (`after`)."""

import pytest

from tests.support.tasks import complete_slice, get_item_ids, get_task_status


@pytest.fixture
def dependency_chain(owner):
    owner("add", title="One")
    owner("add", title="Two", after=1)
    owner("add", title="Three", after="1, 2")


def test_claim_checks_prerequisites(dependency_chain, coder):
    assert "comes after 1, 2" in coder.assert_error("claim", id=3).message
    coder("claim", id=1)
    coder("report", id=1, evidence="3 passed")
    assert coder.assert_error("claim").code == "NOT_CLAIMABLE"


def test_reopening_prerequisite_makes_dependents_unclaimable(dependency_chain, owner, coder):
    complete_slice(coder, 1)
    assert get_item_ids(coder("list", claimable=True)) == [2]
    owner("reopen", id=1)
    assert get_item_ids(coder("list", claimable=True)) == [1]


def test_dependency_cycle_is_rejected(dependency_chain, owner):
    for after in (1, 2, 3):
        assert "neither could ever start" in owner.assert_error("edit", id=1, after=after).message


def test_slice_can_depend_on_any_story_except_its_own(owner, coder):
    owner("story", title="Shop", body="- Cart", now=True)
    dependent_id = owner("add", title="Launch", after=1)["id"]
    for after in (1, dependent_id):
        assert (
            "neither could ever start" in owner.assert_error("add", title="x", story=1, after=after).message
        )
    complete_slice(coder, 2)
    assert coder("claim")["id"] == dependent_id


def test_cancelled_prerequisite_blocks_dependents_until_resolved(dependency_chain, board, owner, coder):
    owner("cancel", id=1)
    assert "cancelled work: #1" in owner("show", id=2)["reason"]
    assert "is cancelled" in owner.assert_error("add", title="Four", after=1).message
    owner("answer", id="e1", text="go on without it")
    assert coder("claim")["id"] == 2
    owner("retry", id=3)
    assert owner("show", id=3)["after"] == [2]


def test_reopening_cancelled_prerequisite_unblocks_dependents(dependency_chain, board, owner):
    owner("cancel", id=1)
    owner("reopen", id=1)
    assert (get_task_status(board, 2), owner("show", id=2)["after"]) == ("pending", [1])
    assert owner("escalations")["total"] == 0


def test_proposal_with_cancelled_prerequisite_is_blocked_when_accepted(owner, coder):
    owner("add", title="One")
    coder("add", title="Two", after=1)
    owner("cancel", id=1)
    assert owner("accept", id=2)["status"] == "blocked"


def test_cancellation_that_blocks_many_slices_batches_notices(chat_board):
    owner, person = chat_board.owner, chat_board.add_person("owner")
    owner("add", title="One")
    for _ in range(12):
        owner("add", title="Later", after=1)
    person.read_new_messages()
    owner("cancel", id=1)
    chat_board.wait_until_idle()
    person.assert_messages(*["Needs a decision"] * 5, "7 things happened at once")
    assert owner("escalations")["total"] == 12
