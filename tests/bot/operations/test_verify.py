import pytest

from crewboard.models.core.errors import SelfVerifyError
from crewboard.models.members import members
from crewboard.models.tasks import verdicts
from tests.support.mcp import open_mcp_connections
from tests.support.tasks import add_claimed_slice, add_reported_slice, get_task_status

CONFIRMATION_HEADERS = {"Crewboard-Confirmed": "yes"}


def test_verdict_records_verifier_and_basis(owner, coder, reviewer):
    for verifier, basis in [(owner, "person"), (reviewer, "agent")]:
        task = verifier("verify", id=add_reported_slice(coder), approve=True, note="Reran it")
        attempt = task["attempts"][0]
        assert (task["status"], task["basis"]) == ("completed", basis)
        assert (attempt["ended_by"], attempt["note"]) == (verifier.name, "Reran it")


def test_rejection_requires_note_and_starts_next_attempt(owner, coder):
    task = add_reported_slice(coder)
    assert "needs a note" in owner.assert_error("verify", id=task, reject=True).message
    rejected = owner("verify", id=task, approve=False, note="No test")
    assert (rejected["status"], rejected["assignee"], rejected["attempt"]) == ("in_progress", "coder", 2)
    assert rejected["attempts"][0]["evidence"] == "3 passed"


def test_verdict_requires_exactly_one_of_approve_and_reject(owner, coder):
    task = add_reported_slice(coder)
    for options in ({}, {"approve": True, "reject": True}, {"override": True, "approve": False}):
        assert owner.assert_error("verify", id=task, note="x", **options).code == "INVALID_INPUT"


def test_verify_requires_reported_slice_and_orchestrator_role(board, owner, coder):
    assert owner.assert_error("verify", id=add_claimed_slice(coder), approve=True).code == "INVALID_STATUS"
    assert (
        board.add_member("peer").assert_error("verify", id=add_reported_slice(coder), approve=True).code
        == "FORBIDDEN"
    )


def test_verdict_for_earlier_attempt_is_rejected(owner, coder):
    task = add_reported_slice(coder)
    owner("verify", id=task, reject=True, note="No test")
    coder("report", id=task, evidence="4 passed")
    assert "attempt 2 is the one" in owner.assert_error("verify", id=task, approve=True, attempt=1).message


def test_self_approval_is_rejected_over_rest_and_cli(board, owner, reviewer):
    for member in (owner, reviewer):
        task = add_reported_slice(member)
        error = member.assert_error("verify", id=task, approve=True)
        assert (error.status, error.code) == (403, "SELF_VERIFY")
        assert member.run_cli_json("verify", task, "--approve")["error"]["code"] == "SELF_VERIFY"
        assert get_task_status(board, task) == "review"


def test_previous_assignee_cannot_approve_slice(coder, reviewer):
    task = add_claimed_slice(reviewer)
    reviewer("unclaim", id=task, reason="Half done")
    coder("claim", id=task)
    coder("report", id=task, evidence="3 passed")
    assert reviewer.assert_error("verify", id=task, approve=True).code == "SELF_VERIFY"


def test_readded_member_cannot_self_approve(board, owner, reviewer):
    task = add_reported_slice(reviewer)
    owner("member remove", name="reviewer")
    readded_member = board.add_member("REVIEWER", "orchestrator")
    assert readded_member.assert_error("verify", id=task, approve=True).code == "SELF_VERIFY"


def test_only_human_owner_can_override(board, reviewer):
    for member in (reviewer, board.add_member("lead", "orchestrator")):
        response = member.request_operation(
            "verify", {"id": add_reported_slice(member), "override": True}, CONFIRMATION_HEADERS
        )
        assert response.json()["error"]["code"] == "SELF_VERIFY"


def test_override_requires_confirmation_and_is_shown_in_every_view(owner):
    task = add_reported_slice(owner)
    piped_result = owner.run_cli_json("verify", task, "--approve", "--override", stdin="y\n")
    assert piped_result["error"]["code"] == "CONFIRMATION_REQUIRED"
    response = owner.request_operation("verify", {"id": task, "override": True}, CONFIRMATION_HEADERS)
    assert response.json()["data"]["basis"] == "override"
    for text in (
        owner.request_text("show", id=task),
        owner.request_text("board"),
        owner.request_text("digest"),
    ):
        assert "self-approved" in text


def test_override_on_another_members_slice_is_normal_approval(owner, coder):
    assert owner("verify", id=add_reported_slice(coder), override=True)["basis"] == "person"


def test_self_approval_is_rejected_in_chat(chat_board):
    lead = chat_board.add_person("lead", "orchestrator")
    for line in ("/add One", "/claim 1", "/report 1 3 passed"):
        lead.send_message(line)
    error_reply = lead.send_message("/verify 1 approve")
    assert ("can't approve it" in error_reply.text, error_reply.buttons) == (True, {})
    assert "Only an owner" in lead.send_message("/verify 1 approve --override").text
    lead.click_button(error_reply, data="!verify?id=1&override=1")
    assert get_task_status(chat_board, 1) == "review"


def test_owner_override_in_chat_requires_confirmation_button(chat_board):
    owner = chat_board.add_person("owner")
    for line in ("/add One", "/claim 1", "/report 1 3 passed"):
        owner.send_message(line)
    question = owner.send_message("/verify 1 approve --override")
    assert get_task_status(chat_board, 1) == "review"
    owner.click_button(question, "Yes")
    assert chat_board.owner("show", id=1)["basis"] == "override"


def test_model_layer_rejects_self_approval(board, reviewer):
    task = add_reported_slice(reviewer)

    def approve_own_task(tx):
        verdicts.approve_slice(
            tx,
            members.to_actor(members.get_member(tx, "reviewer")),
            verdicts.get_slice_in_review(tx, task, None),
            None,
        )

    with pytest.raises(SelfVerifyError):
        board.write_store(approve_own_task)
    assert get_task_status(board, task) == "review"


def test_no_interface_can_approve_unreported_slice(chat_board):
    owner, chat_user = chat_board.owner, chat_board.add_person("owner")
    pending_id = owner("add", title="Waiting")["id"]
    claimed_id = add_claimed_slice(chat_board.add_agent("coder"))
    with open_mcp_connections() as connect:
        mcp_client = connect(owner)
        for task, status in ((pending_id, "pending"), (claimed_id, "in_progress")):
            error = owner.assert_error("verify", id=task, approve=True)
            assert error.code == "INVALID_STATUS"
            assert owner.run_cli_json("verify", task, "--approve")["error"]["message"] == error.message
            assert mcp_client.assert_error("task_verify", id=task, approve=True).code == error.code
            assert error.message in chat_user.send_message(f"/verify {task} approve").text
            assert get_task_status(chat_board, task) == status
