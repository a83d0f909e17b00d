"""Removes secrets from a backup, and prepares a restored one to run, given what has happened since it was taken."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sqlalchemy import bindparam, func, null, select, update

from crewboard.models.core.enums import BOT_ACTOR, OWNER_NAME
from crewboard.models.jobs.records import transition_job
from crewboard.models.messages import web_chat
from crewboard.models.messages.outbox import TEAM_CHAT_KEY
from crewboard.models.store import Statement, Transaction
from crewboard.models.system import events, state
from crewboard.models.tables.jobs import JOB, UNFINISHED_JOB_STATUSES, Job, JobOutcome, JobStatus, Lane
from crewboard.models.tables.members import Invitation, Member, SignInCode, Token, WebSession
from crewboard.models.tables.messages import OUTBOX, DeferredReply
from crewboard.models.tables.system import EVENT
from crewboard.models.tables.tasks import TASK

_COUNT_TASKS = Statement[tuple[int]](select(func.count()).select_from(TASK))
_SELECT_LAST_EVENT_TIME = Statement[tuple[datetime]](select(EVENT.c.at).order_by(EVENT.c.id.desc()).limit(1))
_COUNT_UNFINISHED_JOBS = Statement[tuple[int]](
    select(func.count()).where(JOB.c.status.in_(UNFINISHED_JOB_STATUSES), JOB.c.lane != Lane.RUN)
)
_DROP_UNSENT_MESSAGES = Statement[None](
    update(OUTBOX)
    .where(OUTBOX.c.sent_at.is_(None))
    .values(sent_at=bindparam("now"), failure="restored", data={})
)
_ERASE_AGENT_SECRETS = Statement[None](
    update(JOB).where(JOB.c.lane == Lane.AGENT, JOB.c.status.in_(UNFINISHED_JOB_STATUSES)).values(env=null())
)


@dataclass(frozen=True)
class AccessState:
    """The members, tokens and team chat of a board."""

    # When the owner was added, which identifies the board.
    owner_added_at: datetime | None
    members: list[Member]
    tokens: list[Token]
    team_chat: object


def count_tasks(tx: Transaction) -> int:
    return int(tx.fetch_scalar(_COUNT_TASKS))


def erase_agent_secrets(tx: Transaction) -> None:
    """Erase the environment of unfinished agent jobs, which holds API keys and the run's token."""
    tx.execute_statement_returning(_ERASE_AGENT_SECRETS)


def get_access_state(tx: Transaction) -> AccessState:
    owner = tx.get_row(Member, name=OWNER_NAME)
    owner_added_at = owner.added_at if owner else None
    return AccessState(
        owner_added_at, tx.find_rows(Member), tx.find_rows(Token), state.get_system_value(tx, TEAM_CHAT_KEY)
    )


def finalize_restore(tx: Transaction, current_access: AccessState | None) -> dict[str, Any]:
    """Prepare a restored store to run, and return a summary for the user.

    `current_access` comes from the store that is being replaced.
    """
    is_same_board = (
        current_access is not None
        and current_access.owner_added_at is not None
        and current_access.owner_added_at == get_access_state(tx).owner_added_at
    )
    if current_access and is_same_board:
        _apply_access_state(tx, current_access)
    # These have probably been used, revoked or delivered since the backup.
    for table in (Invitation, SignInCode, WebSession, DeferredReply):
        tx.delete_rows(table)
    for job in tx.find_rows(Job, status=JobStatus.PENDING, lane=Lane.AGENT):
        changes = {"outcome": JobOutcome.COULD_NOT_START, "error": "a backup was restored"}
        transition_job(tx, BOT_ACTOR, job, JobStatus.FAILED, **changes)
    summary = {
        "tasks": count_tasks(tx),
        "last_change": tx.fetch_scalar(_SELECT_LAST_EVENT_TIME),
        "unfinished_jobs": tx.fetch_scalar(_COUNT_UNFINISHED_JOBS),
        "dropped_messages": tx.execute_statement_returning(_DROP_UNSENT_MESSAGES, now=tx.now),
        "access_kept": is_same_board,
    }
    # Work that is pending in the backup may already have been run and paid for.
    state.set_paused(tx, BOT_ACTOR, paused=True)
    events.record_event(tx, BOT_ACTOR, "bot:restored")
    return summary


def _apply_access_state(tx: Transaction, current_access: AccessState) -> None:
    """Apply `current_access`, so that no removed member, replaced token or former team chat is restored."""
    state.set_system_value(tx, TEAM_CHAT_KEY, current_access.team_chat)
    tx.delete_rows(Token)
    for member in tx.find_rows(Member):
        tx.update_rows_returning(Member, {"name": member.name}, telegram_id=None)
    for member in current_access.members:
        # The name may now belong to a different member.
        if member.removed_at or not tx.get_row(Member, name=member.name, added_at=member.added_at):
            web_chat.clear_chat(tx, member.name)
        columns = member._asdict()
        if not tx.update_rows_returning(Member, {"name": member.name}, **columns):
            tx.insert_row(Member, **columns)
    for token in current_access.tokens:
        tx.insert_row(Token, **token._asdict())
