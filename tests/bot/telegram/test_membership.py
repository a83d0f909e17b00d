import pytest

from crewboard.bot.operations import get_catalog
from crewboard.bot.operations.framework import Interface
from crewboard.models.core.enums import Role
from tests.support.wait_utils import wait_until

ACCESS_DENIED_MESSAGE = "This board is private. To join, ask its owner for an invitation link."


def create_invitation(board, name="newcomer", **options):
    return board.owner("member invite", name=name, **options)["code"]


def test_invitation_is_single_use(chat_board, owner):
    code = create_invitation(chat_board)
    first = chat_board.create_non_member()
    second = chat_board.create_non_member()
    assert "Welcome, newcomer. Your role is worker." in first.send_message(f"/start {code}").text
    owner.assert_messages("newcomer has joined")
    assert "used or expired" in second.send_message(f"/start {code}").text
    assert second.send_message("/board").text == ACCESS_DENIED_MESSAGE
    assert "Welcome, newcomer" in first.send_message(f"/start {code}").text


def test_invitation_expires(chat_board, owner):
    code = create_invitation(chat_board)
    chat_board.advance_clock(chat_board.clock.time + chat_board.settings.stale.invitation * 1.01)
    assert "used or expired" in chat_board.create_non_member().send_message(f"/start {code}").text


def test_existing_member_does_not_consume_invitation(chat_board, owner):
    code = create_invitation(chat_board)
    assert "on this board already, as owner" in owner.send_message(f"/start {code}").text
    assert "Welcome, newcomer" in chat_board.create_non_member().send_message(f"/start {code}").text


def test_non_member_gets_only_access_denied_message(chat_board, owner):
    task_message, non_member = owner.send_message("/add Secret plan"), chat_board.create_non_member()
    texts = [
        "/start",
        "hello",
        "/nonsense",
        "/member",
        "/show 1",
        "/show 99",
        "/add x --tag",
        "/verify 1 2 3",
    ]
    for text in texts + [f"/{name}" for name in get_catalog(Interface.CHAT)]:
        reply = chat_board.create_non_member().send_message(text)
        assert (reply.text, reply.buttons) == (ACCESS_DENIED_MESSAGE, {}), text
    for data in [*task_message.buttons.values(), "?nonsense"]:
        assert "This board is private" in non_member.click_button(task_message, data=data)
    assert chat_board.owner("show", id=1)["status"] == "pending"


def test_repeated_non_member_messages_cannot_fill_outbox(telegram, chat_board, owner):
    non_member = chat_board.create_non_member()
    telegram.inject_fault("sendMessage", 502, "Bad Gateway", chat_id=non_member.id, times=float("inf"))
    for _ in range(10):
        non_member.push_message("/board")
    wait_until(telegram.are_updates_confirmed)
    assert chat_board.owner("status")["unsent_messages"] == 1


def test_removed_member_loses_access_immediately(chat_board, owner, worker):
    owner.send_message("/add Fix the login")
    claim_message = worker.send_message("/claim 1")
    assert "Free again: #1" in owner.send_message("/member remove worker").text
    assert worker.send_message("/report 1 done").text == ACCESS_DENIED_MESSAGE
    assert "This board is private" in worker.click_button(claim_message, "Report")


def test_command_menu_matches_role(telegram, chat_board, owner, worker, team):
    def get_menu(chat, person=None):
        return telegram.menus.get((chat.id, person and person.id), [])

    wait_until(
        lambda: (
            "here" in get_menu(owner)
            and "here" in get_menu(team, owner)
            and get_menu(worker)
            and get_menu(team)
        )
    )
    assert telegram.menus[None, None] == ["start"]
    assert get_menu(worker) == get_menu(team)
    assert "claim" in get_menu(worker) and "verify" not in get_menu(worker)
    owner.send_message("/member role worker orchestrator")
    wait_until(lambda: "verify" in get_menu(worker) and "verify" in get_menu(team, worker))
    owner.send_message("/member remove worker")
    wait_until(lambda: get_menu(worker) == ["start"] and get_menu(team, worker) == get_menu(team))


def test_member_who_joined_in_group_gets_menu_after_private_start(telegram, chat_board, team):
    newcomer = chat_board.create_non_member()
    newcomer.block_bot(announced=False)
    assert (
        "Start me in private too"
        in newcomer.send_message(f"/start {create_invitation(chat_board)}", team).text
    )
    newcomer.unblock_bot()
    newcomer.send_message("/start")
    wait_until(lambda: "claim" in telegram.menus.get((newcomer.id, None), []))


@pytest.mark.parametrize("role", Role)
def test_help_lists_exactly_the_commands_of_role(chat_board, role):
    person = chat_board.add_person("someone", role)
    person.send_message("/help")
    listed_commands = {command for message in person.messages[1:] for command in message.commands} - {
        "/help_add"
    }
    allowed = [
        name
        for name, operation in get_catalog(Interface.CHAT).items()
        if role.has_permissions_of(operation.role)
    ]
    assert listed_commands == {"/" + name.replace(" ", "_") for name in allowed}


def test_help_shows_flags_in_chat_syntax(owner):
    assert "now:yes" in owner.send_message("/help story").text
    assert "\napprove — " in owner.send_message("/help verify").text
    assert owner.send_message("/help invite").headline == "/member invite NAME ROLE"
    assert "Did you mean verify?" in owner.send_message("/help verfy").text


def test_secret_is_never_generated_in_group(chat_board, owner, team):
    for command in ("/member invite guest", "/member add coder", "/member token owner", "/invite"):
        assert "Send the command to me in private" in owner.send_message(command, team).text
    assert chat_board.owner("member list")["total"] == 1


def test_secret_is_erased_from_store_after_delivery(chat_board, owner):
    for command in ("/member add coder", "/member invite guest", "/member token coder"):
        owner.send_message(command)
    owner.push_message("/member token owner")
    wait_until(lambda: any(method == "editMessageText" for method, _ in chat_board.telegram.calls))
    chat_board.stop()
    secrets = [message.text.rpartition("=")[2] for message in owner.messages[1:]]
    stored = b"".join(path.read_bytes() for path in chat_board.home.directory.glob("crewboard.db*"))
    assert [secret[:3] for secret in secrets] == ["cb_", "joi", "cb_", "cb_"]
    assert [secret for secret in secrets if secret.encode() in stored] == []
