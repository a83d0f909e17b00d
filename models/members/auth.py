"""Credentials: how each kind is issued, and which member it authenticates.

The kinds are a bearer token (of a member, or of one agent run), a Telegram account, a web session and a watch link.
"""

import copy
import hashlib
import hmac
import re
import secrets
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Protocol

from sqlalchemy import bindparam, select

from crewboard.models.agents import registry
from crewboard.models.core.enums import Actor, Role
from crewboard.models.core.errors import ForbiddenError, UnauthorizedError
from crewboard.models.core.field_types import View
from crewboard.models.members import members
from crewboard.models.settings.schema import AgentRole
from crewboard.models.store import Statement, Transaction
from crewboard.models.system import events
from crewboard.models.system.state import get_system_value, set_system_value
from crewboard.models.tables.agents import AgentRun
from crewboard.models.tables.jobs import Job, Lane
from crewboard.models.tables.members import MEMBER, TOKEN, Member, SignInCode, Token, WebSession
from crewboard.models.tables.tasks import Task

TOKEN_PREFIX = "cb_"
# The token of one agent run: "cb_run_12_" followed by a secret.
_RUN_TOKEN_PATTERN = re.compile(rf"{TOKEN_PREFIX}run_([0-9]{{1,9}})_[\w-]{{43}}")

_SELECT_MEMBER_BY_TOKEN = Statement[Member](
    select(MEMBER).join(TOKEN).where(TOKEN.c.digest == bindparam("digest"))
)

# An explicit allowlist, so that agent runs are denied a new operation by default.
_RUN_READ_OPERATIONS = ("show", "list", "board", "plan show", "plan list", "whoami", "help")
_RUN_JOB_READ_OPERATIONS = ("job logs", "job inspect")
# The bot commits and reports on behalf of its workers. Planners and reviewers are read-only.
_WORKER_RUN_WRITE_OPERATIONS = ("ask", "comment", "heartbeat", "unclaim")

WEB_SECRET_PREFIX = "web_"
SESSION_TOPIC = "session"
SIGN_IN_CODE_LIFETIME = timedelta(minutes=15)
SESSION_LIFETIME = timedelta(days=30)

WATCH_TOKEN_PREFIX = "watch_"
WATCH_LINK_LIFETIME = timedelta(hours=24)

_SIGNING_KEY_NAME = "watch_link_key"
_WATCH_TOKEN_PATTERN = re.compile(rf"{WATCH_TOKEN_PREFIX}j([0-9]{{1,18}})-([0-9]{{1,11}})-[0-9a-f]{{32}}")


class Credential(Protocol):
    def find_member(self, tx: Transaction) -> Member | None: ...


@dataclass(frozen=True, slots=True, repr=False)
class BearerToken:
    token: str

    def find_member(self, tx: Transaction) -> Member | None:
        if (run := self.find_agent_run(tx)) is None:
            return tx.fetch_first(_SELECT_MEMBER_BY_TOKEN, digest=hash_secret(self.token))
        if run.worker is None:
            return tx.get_row(Member, name=registry.get_agent_actor(tx.settings, run.agent, run.role).name)
        # The run acts under its remote worker's name, but has the restrictions of the bot's own agents.
        [worker] = tx.find_rows(Member, name=run.worker)
        return copy.replace(worker, role=Role.WORKER, is_agent=True, is_run_by_bot=True)

    def find_agent_run(self, tx: Transaction) -> AgentRun | None:
        """Return the agent run that this token belongs to, or None if there is none or it has ended."""
        match = _RUN_TOKEN_PATTERN.fullmatch(self.token)
        return tx.get_row(AgentRun, id=int(match[1]), token_digest=hash_secret(self.token)) if match else None


@dataclass(frozen=True, slots=True)
class TelegramAccount:
    user_id: int

    def find_member(self, tx: Transaction) -> Member | None:
        return tx.get_row(Member, telegram_id=self.user_id)


class SignInLink(View):
    name: str
    link: str
    expires_at: datetime


@dataclass(frozen=True, slots=True, repr=False)
class SessionCredential:
    """The credential of a web session.

    A browser sends a cookie to every port of a host, so `cookie` alone grants only read access. Writes also require
    `key`, which the browser stores where only this origin's scripts can read it.
    """

    cookie: str
    key: str | None = None

    def find_member(self, tx: Transaction) -> Member | None:
        row = tx.get_row(WebSession, digest=hash_secret(self.cookie))
        if row is None or row.expires_at <= tx.now:
            return None
        if self.key is not None and hash_secret(self.key) != row.key_digest:
            return None
        return members.find_member(tx, row.member)


@dataclass(frozen=True, slots=True, repr=False)
class WatchLink:
    """A credential that reads as its issuer and is revoked with their access. Use it only for `job_id`.

    It is signed, so creating one needs no write.
    """

    token: str
    job_id: int
    expires_at: datetime

    @classmethod
    def from_token(cls, token: str) -> WatchLink | None:
        match = _WATCH_TOKEN_PATTERN.fullmatch(token)
        return cls(token, int(match[1]), datetime.fromtimestamp(int(match[2]), UTC)) if match else None

    def find_member(self, tx: Transaction) -> Member | None:
        if self.expires_at <= tx.now:
            return None
        # The link does not identify its issuer, so each member's signature is compared.
        for member in members.list_members(tx):
            if hmac.compare_digest(self.token, _sign_watch_token(tx, self.job_id, self.expires_at, member)):
                return member
        return None


def authenticate_member(tx: Transaction, credential: Credential) -> Member:
    """Return the member that `credential` identifies, or raise UnauthorizedError.

    Call this in the transaction that does the work, so that a removal takes effect immediately.
    """
    member = credential.find_member(tx)
    if member is None or member.removed_at:
        raise UnauthorizedError(
            "This board is private, and that token is missing, wrong or revoked.",
            "Ask its owner for a token or an invitation.",
        )
    return member


def generate_run_token(run_id: int) -> tuple[str, str]:
    """Return a new token for the run `run_id`, and its digest."""
    token = f"{TOKEN_PREFIX}run_{run_id}_{secrets.token_urlsafe(32)}"
    return token, hash_secret(token)


def hash_secret(secret: str) -> str:
    # The secrets are long and random, so a slow hash would add no protection.
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def revoke_credentials(tx: Transaction, member: Member) -> None:
    for table in (Token, SignInCode, WebSession):
        tx.delete_rows(table, member=member.name)


def issue_token(tx: Transaction, actor: Actor, member: Member, host: str | None = None) -> str:
    """Issue a new token for `member`, and revoke all of their tokens, sign-in codes and sessions.

    A leaked token may have been used to sign in. With `host`, the token is for one of several home directories and
    replaces only the token of that host.
    """
    members.require_external_member(member)
    token = TOKEN_PREFIX + secrets.token_urlsafe(32)
    if host:
        tx.delete_rows(Token, host=host)
    else:
        revoke_credentials(tx, member)
    tx.insert_row(Token, digest=hash_secret(token), member=member.name, host=host)
    events.record_event(tx, actor, "member:token_issued", member=member.name)
    return token


def enforce_run_scope(tx: Transaction, credential: Credential, operation: str, target_id: object) -> None:
    """Raise ForbiddenError if `credential` is a run token and `operation` is outside its scope.

    A run token covers one attempt. `target_id` is the id of the task or job that the request names.
    """
    run = credential.find_agent_run(tx) if isinstance(credential, BearerToken) else None
    if run and not _is_allowed_for_run(tx, run, operation, target_id):
        raise ForbiddenError(
            f"This token covers one run on task {run.task_id}, and cannot be used to {operation}.",
            "Finish your work and reply as your instructions specify. The bot does the rest.",
        )


def create_sign_in_link(tx: Transaction, actor: Actor, base_url: str) -> SignInLink:
    if actor.is_agent:
        raise ForbiddenError(
            "The web page is for people, and you are an agent.", "`board` shows the same data."
        )
    code = _generate_web_secret()
    expires_at = tx.now + SIGN_IN_CODE_LIFETIME
    tx.insert_row(SignInCode, digest=hash_secret(code), member=actor.name, expires_at=expires_at)
    # Browsers never send the fragment, so a link preview cannot consume the code and a proxy cannot log it.
    return SignInLink(name=actor.name, link=f"{base_url}/signin#{code}", expires_at=expires_at)


def create_session(tx: Transaction, code: str) -> SessionCredential:
    """Exchange the single-use `code` of a sign-in link for a session."""
    row = tx.get_row(SignInCode, digest=hash_secret(code))
    if row is None or row.expires_at <= tx.now:
        raise UnauthorizedError("That link is mistyped, used or expired.", "Get a new one with `open`.")
    tx.delete_rows(SignInCode, digest=row.digest)
    member = members.get_member(tx, row.member)
    cookie = _generate_web_secret()
    key = _generate_web_secret()
    tx.insert_row(
        WebSession,
        digest=hash_secret(cookie),
        key_digest=hash_secret(key),
        member=member.name,
        expires_at=tx.now + SESSION_LIFETIME,
    )
    events.record_event(tx, members.to_actor(member), "member:signed_in", member=member.name)
    return SessionCredential(cookie, key)


def delete_session(tx: Transaction, session: SessionCredential) -> None:
    tx.delete_rows(WebSession, digest=hash_secret(session.cookie))
    tx.notify_topics(SESSION_TOPIC)


def ensure_signing_key(tx: Transaction) -> None:
    if not get_system_value(tx, _SIGNING_KEY_NAME):
        set_system_value(tx, _SIGNING_KEY_NAME, secrets.token_hex(32))


def create_watch_url(
    tx: Transaction, job_id: int, issuer_name: str, local_url: str | None = None
) -> str | None:
    """Return a signed URL for watching the job `job_id`.

    Return None if there is no base URL that the reader could open, or if the issuer is one of the bot's agents,
    since the link would outlive its run.
    """
    base_url = tx.settings.server.public_url or local_url
    if not base_url or (member := members.get_member(tx, issuer_name)).is_run_by_bot:
        return None
    return f"{base_url}/watch/{_sign_watch_token(tx, job_id, tx.now + WATCH_LINK_LIFETIME, member)}"


def _is_allowed_for_run(tx: Transaction, run: AgentRun, operation: str, target_id: object) -> bool:
    if operation in _RUN_JOB_READ_OPERATIONS:
        # Allow the checks of the run's task, but not the output of a competing agent or of the reviewer.
        job = tx.get_row(Job, id=target_id, task_id=run.task_id)
        return job is not None and job.lane not in (Lane.AGENT, Lane.REMOTE)
    if operation in _WORKER_RUN_WRITE_OPERATIONS and run.role is AgentRole.WORK and target_id == run.task_id:
        return tx.get_row(Task, id=run.task_id, attempt=run.attempt) is not None
    return operation in _RUN_READ_OPERATIONS


def _generate_web_secret() -> str:
    return WEB_SECRET_PREFIX + secrets.token_hex(24)


def _sign_watch_token(tx: Transaction, job_id: int, expires_at: datetime, issuer: Member) -> str:
    signing_key: str = get_system_value(tx, _SIGNING_KEY_NAME)
    payload = f"{WATCH_TOKEN_PREFIX}j{job_id}-{int(expires_at.timestamp())}"
    # Issuing a new token invalidates the issuer's links, and adding a removed name again does not restore them.
    issuer_token = tx.get_row(Token, member=issuer.name)
    message = f"{payload} {issuer_token and issuer_token.digest} {issuer.added_at.timestamp()} {issuer.name}"
    return f"{payload}-{hmac.new(signing_key.encode(), message.encode(), 'sha256').hexdigest()[:32]}"
