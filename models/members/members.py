"""Members and their roles."""

from datetime import datetime, timedelta

from sqlalchemy import select

from crewboard.models.core.enums import BOT_ACTOR, OWNER_NAME, Actor, Role
from crewboard.models.core.errors import (
    ConflictError,
    ForbiddenError,
    InvalidInputError,
    MemberNotFoundError,
    format_suggestion,
)
from crewboard.models.core.field_types import View
from crewboard.models.store import Statement, Transaction
from crewboard.models.system import events
from crewboard.models.tables.members import MEMBER, Invitation, Member

_LAST_SEEN_RESOLUTION = timedelta(minutes=1)
_SELECT_ACTIVE_MEMBERS = Statement[Member](
    select(MEMBER).where(MEMBER.c.removed_at.is_(None)).order_by(MEMBER.c.folded_name)
)


class MemberView(View):
    name: str
    role: Role
    is_agent: bool
    is_run_by_bot: bool
    on_telegram: bool
    unreachable: str | None
    subscribed: bool
    seen_at: datetime | None


def build_member_view(member: Member) -> MemberView:
    return MemberView.from_row(member, on_telegram=member.telegram_id is not None)


def to_actor(member: Member) -> Actor:
    return Actor(member.name, member.role, member.is_agent)


def require_role(actor: Actor, role: Role, action_description: str) -> None:
    if not actor.role.has_permissions_of(role):
        raise ForbiddenError(
            f"Only an {role} can {action_description}, and your role is {actor.role}.",
            f"Ask an {role} to do it. `member list` shows who they are.",
        )


def list_members(tx: Transaction) -> list[Member]:
    return tx.fetch_rows(_SELECT_ACTIVE_MEMBERS)


def find_member(tx: Transaction, name: str) -> Member | None:
    member = tx.get_row(Member, folded_name=name.casefold())
    return member if member and not member.removed_at else None


def get_member(tx: Transaction, name: str) -> Member:
    if member := find_member(tx, name):
        return member
    suggestion_text = format_suggestion(name, (member.name for member in list_members(tx)))
    raise MemberNotFoundError(
        f"No member is called {name}.{suggestion_text}", "`member list` shows everyone."
    )


def update_member(tx: Transaction, member: Member, **changes: object) -> Member:
    return tx.update_rows_returning(Member, {"name": member.name}, **changes)[0]


def add_member(tx: Transaction, actor: Actor, name: str, role: Role, *, is_agent: bool) -> Member:
    _validate_role(role, is_agent)
    if name.casefold() == BOT_ACTOR.name:
        raise ConflictError(f"The name {name} is reserved for the bot.", "Choose another name.")
    existing_member = tx.get_row(Member, folded_name=name.casefold())
    if existing_member and not existing_member.removed_at:
        raise ConflictError(
            f"There is already a member called {existing_member.name}.",
            f"Choose another name, or get them a new token with `member token {existing_member.name}`.",
        )
    if existing_member:
        # A name keeps its history, so members cannot verify their own work by leaving and rejoining.
        member = update_member(
            tx, existing_member, role=role, is_agent=is_agent, added_at=tx.now, removed_at=None
        )
    else:
        member = tx.insert_row_returning(
            Member, name=name, folded_name=name.casefold(), role=role, is_agent=is_agent, added_at=tx.now
        )
    events.record_event(tx, actor, "member:added", member=member.name, role=role)
    return member


def ensure_owner(tx: Transaction) -> Member:
    return find_member(tx, OWNER_NAME) or add_member(tx, BOT_ACTOR, OWNER_NAME, Role.OWNER, is_agent=False)


def set_role(tx: Transaction, actor: Actor, name: str, role: Role) -> Member:
    member = get_member(tx, name)
    require_external_member(member)
    _validate_role(role, member.is_agent)
    if role is not Role.OWNER:
        require_not_first_owner(member)
        tx.delete_rows(Invitation, invited_by=member.name)
    events.record_event(tx, actor, "member:role_changed", member=member.name, role=role)
    return update_member(tx, member, role=role)


def require_external_member(member: Member) -> None:
    if member.is_run_by_bot:
        raise ConflictError(
            f"{member.name} is an agent that the bot runs, defined in the settings.",
            "Change it in config.toml, or stop it for now with `pause AGENT`.",
        )


def require_not_first_owner(member: Member) -> None:
    if member.name == OWNER_NAME:
        raise ForbiddenError(
            f"The member {OWNER_NAME} always stays an owner, so that nobody is locked out.",
            f"To transfer it to another Telegram account, use `member invite {OWNER_NAME}`.",
        )


def is_last_seen_stale(member: Member, now: datetime) -> bool:
    return member.seen_at is None or now - member.seen_at >= _LAST_SEEN_RESOLUTION


def update_last_seen(tx: Transaction, member: Member) -> None:
    update_member(tx, member, seen_at=tx.now)


def _validate_role(role: Role, is_agent: bool) -> None:
    if is_agent and role is Role.OWNER:
        raise InvalidInputError("An agent cannot be an owner.", "Make it a worker or an orchestrator.")
