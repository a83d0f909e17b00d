"""Tables for members and their credentials. Secrets are stored only as hashes."""

from datetime import datetime

from sqlmodel import Field

from crewboard.models.core.enums import Role
from crewboard.models.tables.base import (
    CACHEABLE_TABLE,
    TableRow,
    get_table,
    make_bigint_column,
    make_enum_column,
)


class Member(TableRow, table=True):
    __table_args__ = (CACHEABLE_TABLE,)

    name: str = Field(primary_key=True)
    folded_name: str = Field(unique=True)
    role: Role = make_enum_column(Role)
    is_agent: bool
    # An agent defined in the settings. It has no permanent token and no lease to renew.
    is_run_by_bot: bool = False
    added_at: datetime
    seen_at: datetime | None = None
    removed_at: datetime | None = None
    # Also the id of the member's private chat with the bot.
    telegram_id: int | None = make_bigint_column(default=None, unique=True)
    # The reason that Telegram rejects messages to that chat, while it does.
    unreachable: str | None = None
    subscribed: bool = False


class Token(TableRow, table=True):
    __table_args__ = (CACHEABLE_TABLE,)

    digest: str = Field(primary_key=True)
    member: str = Field(foreign_key="member.name", index=True)
    # Set for an owner token that belongs to one of several home directories.
    host: str | None = None


class Invitation(TableRow, table=True):
    digest: str = Field(primary_key=True)
    member: str = Field(foreign_key="member.name")
    invited_by: str
    expires_at: datetime


class SignInCode(TableRow, table=True):
    __tablename__ = "sign_in_code"

    digest: str = Field(primary_key=True)
    member: str = Field(foreign_key="member.name")
    expires_at: datetime


class WebSession(TableRow, table=True):
    __tablename__ = "web_session"

    # Digests of the cookie, which grants read access, and of the key, which writes also require.
    digest: str = Field(primary_key=True)
    key_digest: str
    member: str = Field(foreign_key="member.name")
    expires_at: datetime


MEMBER = get_table(Member)
TOKEN = get_table(Token)
INVITATION = get_table(Invitation)
SIGN_IN_CODE = get_table(SignInCode)
WEB_SESSION = get_table(WebSession)
