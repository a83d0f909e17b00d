"""Tables for chat messages and escalations."""

from datetime import datetime
from enum import StrEnum
from typing import Any

from sqlalchemy import Index
from sqlmodel import Field

from crewboard.models.tables.base import (
    NEVER_REUSE_IDS,
    TableRow,
    get_table,
    make_bigint_column,
    make_enum_column,
    make_json_column,
    make_ordinal_column,
    make_partial_index,
)


class MessagePurpose(StrEnum):
    """The purpose of a message. Within a chat, messages are sent in this order, then oldest first."""

    REPLY = "reply"
    # Always delivered as a separate message.
    ALERT = "alert"
    # A burst of these is merged into one summary.
    NOTIFICATION = "notification"
    # Edits a message whose subject has been resolved.
    CLEANUP = "cleanup"


class DeliveryMode(StrEnum):
    SEND = "send"
    # Edit `message_id`, or the messages with this message key. Send a new message if there is none.
    UPDATE = "update"
    # Edit the messages with this message key. Send nothing if there is none.
    FINALIZE = "finalize"
    # Replace only the buttons of `message_id`.
    BUTTONS = "buttons"


class OutboxMessage(TableRow, table=True):
    __tablename__ = "outbox"
    __table_args__ = (
        make_partial_index("ix_outbox_unsent", "sent_at IS NULL", "chat_id", "purpose", "id"),
        make_partial_index("ix_outbox_sent", "sent_at IS NOT NULL", "sent_at"),
        make_partial_index("ix_outbox_message_key", "message_key IS NOT NULL", "message_key"),
        NEVER_REUSE_IDS,
    )

    id: int = make_bigint_column(primary_key=True)
    created_at: datetime
    chat_id: int = make_bigint_column()
    thread_id: int | None = make_bigint_column(default=None)
    purpose: MessagePurpose = make_ordinal_column(MessagePurpose)
    delivery: DeliveryMode = make_enum_column(DeliveryMode, default=DeliveryMode.SEND)
    # The member that the message is rendered for. None means the whole team.
    recipient: str | None = None
    # The message to reply to or edit.
    message_id: int | None = make_bigint_column(default=None)
    # Identifies a message that may be edited later.
    message_key: str | None = None
    # If true, `data` is erased after the message is sent.
    secret: bool = False
    sent_at: datetime | None = None
    # The reason that delivery was abandoned, if it was.
    failure: str | None = None
    template: str
    data: dict[str, Any] = make_json_column()


class ChatMessage(TableRow, table=True):
    """A sent message that may be edited later, or that accepts a reply."""

    __tablename__ = "chat_message"
    __table_args__ = (
        make_partial_index("ix_chat_message_message_key", "message_key IS NOT NULL", "message_key"),
    )

    chat_id: int = make_bigint_column(primary_key=True)
    message_id: int = make_bigint_column(primary_key=True)
    sent_at: datetime = Field(index=True)
    message_key: str | None = None
    # For each part of a split message, the id of the first part.
    first_part: int | None = make_bigint_column(default=None)
    # The current buttons, if a press can remove some. The keyboard in Telegram's callback may be one edit behind.
    keyboard: list[Any] | None = make_json_column(default=None)
    # The command that a reply completes, the parameter that it fills, and the only member who may reply.
    reply_command: str | None = None
    reply_field: str | None = None
    prompted_member: str | None = None


class LongButton(TableRow, table=True):
    """A button's command that exceeds Telegram's 64-byte limit on callback data."""

    __tablename__ = "long_button"

    digest: str = Field(primary_key=True)
    sent_at: datetime
    command: str


class DeferredReply(TableRow, table=True):
    """A chat command that has had an initial reply, and whose final result has not been sent yet."""

    __tablename__ = "deferred_reply"

    key: str = Field(primary_key=True)
    chat_id: int = make_bigint_column()
    thread_id: int | None = make_bigint_column(default=None)
    user_id: int = make_bigint_column()
    expires_at: datetime | None = None
    command: str
    first_result: str | None = None
    # The command has not been executed yet, because it was waiting for a git remote.
    is_postponed: bool = False


class EscalationCause(StrEnum):
    QUESTION = "question"
    ATTEMPTS = "attempts"
    PREREQUISITE = "prerequisite"
    UNVERIFIED = "unverified"
    UNPLANNED = "unplanned"
    ERRORED = "errored"
    UNMERGED = "unmerged"
    # The reviewer defers the verdict to a person.
    REVIEW = "review"
    AGENT = "agent"
    BUDGET = "budget"
    HEALTH = "health"
    # Queue causes: the next plan fails validation, nobody claims that plan, or a member has parked a note.
    UNRUNNABLE = "unrunnable"
    UNTAKEN = "untaken"
    PARKED = "parked"


class Escalation(TableRow, table=True):
    __table_args__ = (
        Index("ix_escalation_task", "task_id"),
        make_partial_index("ix_escalation_open", "closed_at IS NULL", "subject", unique=True),
        make_partial_index("ix_escalation_open_order", "closed_at IS NULL", "id"),
        NEVER_REUSE_IDS,
    )

    id: int = Field(primary_key=True)
    cause: EscalationCause = make_enum_column(EscalationCause)
    # The subject, such as "task:12". A subject has at most one open escalation.
    subject: str
    task_id: int | None = Field(None, foreign_key="task.id")
    raised_by: str
    raised_at: datetime
    times_raised: int = 1
    raise_again_at: datetime | None = None
    taken_by: str | None = None
    closed_at: datetime | None = None
    answered_by: str | None = None
    answer: str | None = None
    options: list[str] = make_json_column(default=[])
    text: str


class WebChatMessage(TableRow, table=True):
    __tablename__ = "web_chat_message"
    __table_args__ = (
        Index("ix_web_chat_message_chat", "chat_id", "id"),
        make_partial_index("ix_web_chat_message_message_key", "message_key IS NOT NULL", "message_key"),
        NEVER_REUSE_IDS,
    )

    id: int = make_bigint_column(primary_key=True)
    # The id of one member's web chat, or 0 for a message shown in every web chat.
    chat_id: int = make_bigint_column()
    at: datetime = Field(index=True)
    changed_at: datetime
    message_key: str | None = None
    # If true, `data` is erased after the message is shown.
    secret: bool = False
    # The remaining buttons, after a button press has removed some.
    keyboard: list[Any] | None = make_json_column(default=None)
    template: str
    data: dict[str, Any] = make_json_column()


OUTBOX = get_table(OutboxMessage)
CHAT_MESSAGE = get_table(ChatMessage)
LONG_BUTTON = get_table(LongButton)
ESCALATION = get_table(Escalation)
WEB_CHAT_MESSAGE = get_table(WebChatMessage)
