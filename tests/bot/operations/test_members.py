import pytest

from crewboard.bot.operations import get_catalog
from crewboard.bot.operations.framework import Interface
from crewboard.models.core.enums import Role
from tests.support.clients import Client, run_cli
from tests.support.tasks import add_claimed_slice, add_reported_slice, get_task_status


@pytest.mark.parametrize("role", [Role.WORKER, Role.ORCHESTRATOR])
def test_operations_requiring_higher_role_are_forbidden(board, role):
    member = board.add_member("member", role)
    restricted_operations = [
        operation
        for operation in get_catalog(Interface.HTTP).values()
        if not role.has_permissions_of(operation.role)
    ]
    assert restricted_operations
    for operation in restricted_operations:
        method, path = operation.routes[0]
        path = "/".join("1" if part.startswith("{") else part for part in path.split("/"))
        assert member.send_request(method, path).json()["error"]["code"] == "FORBIDDEN", operation.name


@pytest.mark.sqlite
def test_secrets_are_stored_only_as_hashes(board, owner):
    response = owner.request_operation("member add", {"name": "coder"}, {"Idempotency-Key": "k"})
    secrets = [response.json()["data"]["token"], owner("member invite", name="guest")["code"], owner.token]
    stored = b"".join(path.read_bytes() for path in board.home.directory.glob("crewboard.db*"))
    assert b"coder" in stored
    assert not [secret for secret in secrets if secret.encode() in stored]


def test_new_token_revokes_previous_token(board, owner, coder):
    renewed_client = Client(board, "coder", owner("member token", name="coder")["token"])
    assert (coder.assert_error("whoami").code, renewed_client("whoami")["name"]) == ("UNAUTHORIZED", "coder")


def test_local_cli_works_after_owner_token_is_rotated_or_deleted(board, owner):
    owner("member token", name="owner")
    assert run_cli(board.environment, "whoami", "-q").stdout == "owner\n"
    board.home.owner_token_path.unlink()
    assert board.restart().owner("whoami")["role"] == "owner"
    assert board.home.owner_token_path.stat().st_mode & 0o777 == 0o600


def test_role_change_applies_immediately(owner, reviewer):
    owner("member role", name="reviewer", role="worker")
    assert reviewer("add", title="One")["status"] == "proposed"


def test_invalid_names_and_roles_are_rejected(owner, coder):
    for subcommand, options, expected_text in [
        ("add", {"name": "CODER"}, "already a member"),
        ("add", {"name": "Crewboard"}, "reserved for the bot"),
        ("add", {"name": "two words"}, "is not a name"),
        ("add", {"name": "x", "role": "admin"}, "worker, orchestrator, owner"),
        ("add", {"name": "x", "role": "owner", "agent": True}, "cannot be an owner"),
        ("role", {"name": "coder", "role": "owner"}, "cannot be an owner"),
        ("role", {"name": "owner", "role": "worker"}, "always stays an owner"),
        ("remove", {"name": "owner"}, "always stays an owner"),
        ("invite", {"name": "coder"}, "invitations are for people"),
        ("token", {"name": "nobody"}, "No member is called"),
    ]:
        assert expected_text in owner.assert_error(f"member {subcommand}", **options).message
    assert [member["name"] for member in coder("member list")["items"]] == ["coder", "owner"]


def test_removal_applies_immediately_and_releases_slices(board, owner, coder):
    held, reported, asked = add_claimed_slice(coder), add_reported_slice(coder), add_claimed_slice(coder)
    coder("ask", id=asked, question="Which?")
    reserved = owner("assign", id=owner("add", title="Next")["id"], name="coder")["id"]
    assert owner("member remove", name="coder")["freed"] == [held, reserved]
    assert coder.assert_error("report", id=held, evidence="x").code == "UNAUTHORIZED"
    assert get_task_status(board, reported) == "review"
    owner("verify", id=reported, reject=True, note="No test")
    owner("answer", id="e1", text="Blue")
    assert [owner("claim")["id"] for _ in range(4)] == [held, reported, asked, reserved]


def test_readding_member_does_not_restore_old_token(board, owner, coder):
    owner("member remove", name="coder")
    board.add_agent("coder")
    assert coder.assert_error("whoami").code == "UNAUTHORIZED"


def test_invitation_is_single_use(chat_board):
    code = chat_board.owner("member invite", name="guest", role="orchestrator")["code"]
    assert "Your role is orchestrator" in chat_board.create_non_member().send_message(f"/start {code}").text
    assert "used or expired" in chat_board.create_non_member().send_message(f"/start {code}").text


def test_invitation_is_invalidated_by_expiry_replacement_or_removal(chat_board):
    def create_invitation(name, inviter=chat_board.owner):
        return inviter("member invite", name=name)["code"]

    expired = create_invitation("late")
    chat_board.wait_until_idle()
    chat_board.advance_clock("73h")
    invalid_codes = [
        expired,
        create_invitation("twice"),
        create_invitation("gone"),
        create_invitation("friend", chat_board.add_member("partner", "owner")),
    ]
    create_invitation("twice")
    for name in ("gone", "partner"):
        chat_board.owner("member remove", name=name)
    for code in invalid_codes:
        assert "used or expired" in chat_board.create_non_member().send_message(f"/start {code}").text
