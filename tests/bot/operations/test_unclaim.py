from tests.support.tasks import add_claimed_slice, add_reported_slice


def test_unclaim_requires_reason(coder):
    assert "reason is missing" in coder.assert_error("unclaim", id=add_claimed_slice(coder)).message
    task = coder("unclaim", id=1, reason="No compiler")
    assert (task["status"], task["assignee"], task["attempts_used"]) == ("pending", None, 1)


def test_human_unclaim_consumes_no_attempt(board):
    person = board.add_member("person")
    assert person("unclaim", id=add_claimed_slice(person), reason="Holiday")["attempts_used"] == 0


def test_only_orchestrator_can_unclaim_another_members_slice(board, owner, coder):
    task = add_claimed_slice(coder)
    assert board.add_agent("peer").assert_error("unclaim", id=task, reason="Mine").code == "FORBIDDEN"
    owner("unclaim", id=task, reason="Needed elsewhere")
    assert coder("inbox")["items"][0]["text"] == "Needed elsewhere"


def test_reported_slice_cannot_be_unclaimed(coder):
    assert coder.assert_error("unclaim", id=add_reported_slice(coder), reason="Oops").code == "INVALID_STATUS"
