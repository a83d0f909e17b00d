"""Commands that are available only in chat."""

from typing import Annotated

from crewboard.bot.operations import get_catalog
from crewboard.bot.operations.framework import (
    Arg,
    ChatPosition,
    Interface,
    NoParams,
    OperationCall,
    Params,
    operation,
)
from crewboard.models.core.enums import Role
from crewboard.models.core.errors import InvalidInputError, format_suggestion, quote_value
from crewboard.models.core.field_types import Title, View
from crewboard.models.members import members
from crewboard.models.members.members import MemberView
from crewboard.models.messages import chats


class TeamChat(View):
    chat_id: int
    thread_id: int | None


@operation("here", role=Role.OWNER)
def set_team_chat(call: OperationCall, params: NoParams) -> TeamChat:
    """Make this group or topic the team's chat."""
    assert call.chat_address
    chats.set_team_chat(call.tx, call.actor, call.chat_address)
    return TeamChat.from_row(call.chat_address)


class SubscribeParams(Params):
    off: Annotated[bool, Arg("Unsubscribe")] = False


@operation("subscribe", role=Role.WORKER)
def subscribe_to_digest(call: OperationCall, params: SubscribeParams) -> MemberView:
    """Get the digest in private too."""
    member = members.get_member(call.tx, call.actor.name)
    return members.build_member_view(members.update_member(call.tx, member, subscribed=not params.off))


class HelpParams(Params):
    command: Annotated[Title | None, Arg("The command to explain", chat=ChatPosition.LINE)] = None


class OptionHelp(View):
    usage: str
    help: str


class CommandHelp(View):
    name: str
    subject: str
    summary: str
    details: str = ""
    usage: str = ""
    options: list[OptionHelp] = []


class HelpText(View):
    role: Role
    commands: list[CommandHelp]


@operation("help", role=Role.WORKER, writes=False)
def show_help(call: OperationCall, params: HelpParams) -> HelpText:
    """See your commands, or how to write one."""
    allowed = {
        name: op
        for name, op in get_catalog(Interface.CHAT).items()
        if call.actor.role.has_permissions_of(op.role)
    }
    command_name = (params.command or "").lstrip("/").replace("_", " ").lower()
    matches = [op for op in allowed.values() if command_name in (op.name, *op.aliases)] or [
        op for name, op in allowed.items() if not command_name or name.startswith(f"{command_name} ")
    ]
    if not matches:
        raise InvalidInputError(
            f"You have no command {quote_value(command_name)}.{format_suggestion(command_name, allowed)}",
            "`help` lists your commands.",
        )
    commands = [CommandHelp(name=op.name, subject=op.help_section, summary=op.summary) for op in matches]
    if len(matches) == 1:
        parameters = matches[0].parameters.values()
        commands[0].details = " ".join(matches[0].description.splitlines()[1:]).strip()
        commands[0].usage = " ".join(
            p.name.upper() for p in parameters if p.chat not in (None, ChatPosition.BODY)
        )
        commands[0].options = [
            OptionHelp(usage=matches[0].format_chat_usage(p), help=p.arg.help) for p in parameters
        ]
    return HelpText(role=call.actor.role, commands=commands)
