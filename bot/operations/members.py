"""Operations on the board's members and their credentials."""

import asyncio
from typing import Annotated

from crewboard.bot.operations.framework import (
    Arg,
    ChatPosition,
    Interface,
    NoParams,
    OperationCall,
    OperationRequest,
    Params,
    operation,
)
from crewboard.bot.operations.job_queries import require_web_url
from crewboard.bot.operations.shared_parameters import Paged, PagingParams, RoleChoice, build_member_arg
from crewboard.models.core.enums import OWNER_NAME, Role
from crewboard.models.core.field_types import Name, Page
from crewboard.models.core.files import write_private_file
from crewboard.models.members import auth, members, membership
from crewboard.models.members.members import MemberView
from crewboard.models.system import leadership
from crewboard.models.tables.members import Member

NewMemberName = Annotated[
    Name, Arg("Their name, in one word", positional=True, question="What is their name, in one word?")
]


class MemberWithToken(MemberView):
    token: str
    # For an agent: the URL that its MCP client connects to.
    mcp_url: str | None


class RemovedMember(MemberView):
    freed: list[int]


@operation("whoami", "GET /api/whoami", role=Role.WORKER)
def get_current_member(call: OperationCall, params: NoParams) -> MemberView:
    """See your name and role."""
    return members.build_member_view(members.get_member(call.tx, call.actor.name))


@operation("member list", "GET /api/members", role=Role.WORKER)
def list_members(call: OperationCall, params: PagingParams) -> Paged[MemberView]:
    """See who is on the board."""
    member_views = [members.build_member_view(member) for member in members.list_members(call.tx)]
    return params.fetch_page(
        call,
        Paged[MemberView],
        lambda limit, offset: Page(items=member_views[offset : offset + limit], total=len(member_views)),
    )


class InviteMemberParams(Params):
    name: NewMemberName
    role: Annotated[
        RoleChoice | None, Arg("A new member's role; worker unless given", chat=ChatPosition.WORD)
    ] = None


@operation(
    "member invite", "POST /api/members/{name}/invite", role=Role.OWNER, secret=True, aliases=("invite",)
)
def invite_member(call: OperationCall, params: InviteMemberParams) -> membership.InvitationView:
    """Make a single-use link that lets a person join in Telegram."""
    return membership.invite_member(
        call.tx, call.actor, params.name, params.role, leadership.get_bot_username(call.tx)
    )


class AddMemberParams(Params):
    name: NewMemberName
    role: Annotated[RoleChoice, Arg("What they may do", chat=ChatPosition.WORD)] = Role.WORKER
    agent: Annotated[bool, Arg("A program, not a person: its leases are shorter")] = False


@operation("member add", "POST /api/members", role=Role.OWNER, secret=True)
def add_member(call: OperationCall, params: AddMemberParams) -> MemberWithToken:
    """Add a member with a token for the CLI, REST and MCP, which is shown once.

    For an agent it also gives the lines that connect its program.
    """
    member = members.add_member(call.tx, call.actor, params.name, params.role, is_agent=params.agent)
    return _issue_member_token(call, member)


class MemberNameParams(Params):
    name: Annotated[Name, build_member_arg("Which member?")]


@operation("member token", "POST /api/members/{name}/token", role=Role.OWNER, secret=True)
def rotate_token(call: OperationCall, params: MemberNameParams) -> MemberWithToken:
    """Give a member a new token. Their old one stops working."""
    return _issue_member_token(call, members.get_member(call.tx, params.name))


@rotate_token.register_wait_step(condition=lambda request, member: member.name == OWNER_NAME)
async def update_owner_token_file(
    request: OperationRequest[MemberNameParams, MemberWithToken], owner: MemberWithToken | None
) -> MemberWithToken:
    assert owner
    await asyncio.to_thread(write_private_file, request.services.home.owner_token_path, owner.token)
    return owner


class SetRoleParams(MemberNameParams):
    role: Annotated[RoleChoice, Arg("Their new role", positional=True, question="Which role?")]


@operation("member role", "POST /api/members/{name}/role", role=Role.OWNER, destructive=True)
def set_role(call: OperationCall, params: SetRoleParams) -> MemberView:
    """Change a member's role."""
    return members.build_member_view(members.set_role(call.tx, call.actor, params.name, params.role))


@operation("member remove", "DELETE /api/members/{name}", role=Role.OWNER)
def remove_member(call: OperationCall, params: MemberNameParams) -> RemovedMember:
    """Remove a member immediately, and release the slices that they held."""
    member, released_ids = membership.remove_member(call.tx, call.actor, params.name)
    return RemovedMember(**dict(members.build_member_view(member)), freed=released_ids)


@operation(
    "open",
    "POST /api/sign-in-links",
    role=Role.WORKER,
    interfaces=Interface.CHAT | Interface.HTTP,
    secret=True,
)
def create_sign_in_link(call: OperationCall, params: NoParams) -> auth.SignInLink:
    """Get a link that signs you in to the web page.

    It works once, within 15 minutes.
    """
    return auth.create_sign_in_link(call.tx, call.actor, require_web_url(call))


def _issue_member_token(call: OperationCall, member: Member) -> MemberWithToken:
    token = auth.issue_token(call.tx, call.actor, member)
    url = call.services.settings.server.public_url or call.services.url
    mcp_url = f"{url}/mcp" if member.is_agent else None
    return MemberWithToken(**dict(members.build_member_view(member)), token=token, mcp_url=mcp_url)
