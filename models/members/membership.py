"""Joining and leaving the board.

An invitation links a Telegram account to a member, is single-use, and expires. Removing a member releases their
tasks, reservations and escalations.
"""

import secrets
from datetime import datetime

from crewboard.models.core.enums import Actor, Role, Status
from crewboard.models.core.errors import ConflictError, InvalidInputError, UnauthorizedError
from crewboard.models.core.field_types import View
from crewboard.models.members import auth, members
from crewboard.models.members.auth import hash_secret
from crewboard.models.messages import chats, escalations, outbox, web_chat
from crewboard.models.store import Transaction
from crewboard.models.system import events
from crewboard.models.tables.members import Invitation, Member
from crewboard.models.tables.tasks import Task
from crewboard.models.tasks import claims, leases

INVITATION_CODE_PREFIX = "join_"


class InvitationView(View):
    name: str
    role: Role
    code: str
    link: str | None
    expires_at: datetime


def invite_member(
    tx: Transaction, actor: Actor, name: str, role: Role | None, bot_username: str | None
) -> InvitationView:
    """Invite a new member, or an existing member's Telegram account, replacing any earlier invitation."""
    member = members.find_member(tx, name)
    if member is None:
        member = members.add_member(tx, actor, name, role or Role.WORKER, is_agent=False)
    if member.is_agent:
        raise InvalidInputError(
            f"{member.name} is an agent, and invitations are for people.",
            f"Give it a token with `member token {member.name}`.",
        )
    if role and role is not member.role:
        raise ConflictError(
            f"{member.name} is already a member, with the role {member.role}.",
            f"Omit the role, or first change it with `member role {member.name} {role}`.",
        )
    code = INVITATION_CODE_PREFIX + secrets.token_hex(16)
    expires_at = tx.now + tx.settings.stale.invitation
    tx.delete_rows(Invitation, member=member.name)
    tx.insert_row(
        Invitation, digest=hash_secret(code), member=member.name, invited_by=actor.name, expires_at=expires_at
    )
    events.record_event(tx, actor, "member:invited", member=member.name)
    link = f"https://t.me/{bot_username}?start={code}" if bot_username else None
    return InvitationView(name=member.name, role=member.role, code=code, link=link, expires_at=expires_at)


def redeem_invitation(tx: Transaction, code: str, telegram_id: int) -> Member:
    invitation = tx.get_row(Invitation, digest=hash_secret(code))
    if invitation is None or invitation.expires_at <= tx.now:
        raise UnauthorizedError(
            "That invitation is mistyped, used or expired.", "Ask the board's owner for a new one."
        )
    linked_member = tx.get_row(Member, telegram_id=telegram_id)
    if linked_member and linked_member.name != invitation.member:
        raise ConflictError(
            f"You are on this board already, as {linked_member.name}.",
            "The invitation is unused, so forward it to the person that it is for.",
        )
    tx.delete_rows(Invitation, digest=invitation.digest)
    member = members.get_member(tx, invitation.member)
    if member.telegram_id not in (None, telegram_id):
        chats.unlink_telegram_account(tx, member, "the member moved to another account")
    member = members.update_member(tx, member, telegram_id=telegram_id, unreachable=None, seen_at=tx.now)
    events.record_event(tx, members.to_actor(member), "member:joined", member=member.name)
    if invitation.invited_by != member.name:
        data = {"member": members.build_member_view(member)}
        outbox.notify_member(tx, invitation.invited_by, "notices/joined", data)
    return member


def remove_member(tx: Transaction, actor: Actor, name: str) -> tuple[Member, list[int]]:
    """Remove the member `name`. Return that member and the ids of the released slices.

    Slices that the member has already reported stay in review.
    """
    member = members.get_member(tx, name)
    members.require_not_first_owner(member)
    members.require_external_member(member)
    auth.revoke_credentials(tx, member)
    web_chat.clear_chat(tx, member.name)
    tx.delete_rows(Invitation, member=member.name)
    tx.delete_rows(Invitation, invited_by=member.name)
    chats.unlink_telegram_account(tx, member, "the member was removed")
    member = members.update_member(
        tx, member, removed_at=tx.now, telegram_id=None, unreachable=None, subscribed=False, seen_at=None
    )
    events.record_event(tx, actor, "member:removed", member=member.name)
    escalations.release_acknowledgements(tx, member.name)

    reason = f"{member.name} was removed from the board."
    claimed_tasks = tx.find_rows(Task, assignee=member.name, status=Status.IN_PROGRESS)
    reserved_tasks = tx.find_rows(Task, reserved_for=member.name)
    for task in claimed_tasks:
        leases.release_slice(tx, actor, task, reason)
    for task in reserved_tasks:
        claims.expire_reservation(tx, task)
    return member, [task.id for task in claimed_tasks + reserved_tasks]
