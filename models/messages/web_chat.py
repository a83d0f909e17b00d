"""The web chat. Each member has a private chat that also shows the team's notices.

The page reads messages from the store, so a message is delivered by the transaction that writes it.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sqlalchemy import bindparam, select, update

from crewboard.models.members import members
from crewboard.models.store import Statement, Transaction
from crewboard.models.tables.members import Member
from crewboard.models.tables.messages import WEB_CHAT_MESSAGE, ChatMessage, DeliveryMode, WebChatMessage

TOPIC = "web_chat"
TEAM_CHAT_ID = 0
# Telegram's ids have at most 52 bits.
FIRST_CHAT_ID = 1 << 60
# The template name that marks a message typed by the member.
USER_INPUT_TEMPLATE = ""

_MAX_PRIVATE_MESSAGES = 50
_MAX_TEAM_MESSAGES = 30

_LATEST_MESSAGES = Statement[WebChatMessage](
    select(WEB_CHAT_MESSAGE)
    .where(WEB_CHAT_MESSAGE.c.chat_id == bindparam("chat"))
    .order_by(WEB_CHAT_MESSAGE.c.id.desc())
    .limit(bindparam("limit"))
)
_REWRITE_MESSAGES = Statement[None](
    update(WEB_CHAT_MESSAGE)
    .where(WEB_CHAT_MESSAGE.c.message_key == bindparam("key"))
    .values(
        template=bindparam("new_template"),
        data=bindparam("new_data"),
        changed_at=bindparam("now"),
        keyboard=None,
    )
)


@dataclass(frozen=True, slots=True)
class WebChatOwner:
    """The credential of a web chat command that is resumed after a restart."""

    chat_id: int

    def find_member(self, tx: Transaction) -> Member | None:
        return next(
            (member for member in members.list_members(tx) if get_chat_id(member.name) == self.chat_id), None
        )


def get_chat_id(name: str) -> int:
    """Return the id of the web chat of the member `name`."""
    return FIRST_CHAT_ID + int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])


def add_message(
    tx: Transaction,
    chat_id: int,
    template: str,
    data: Mapping[str, Any],
    message_key: str | None = None,
    secret: bool = False,
) -> None:
    tx.insert_row(
        WebChatMessage,
        chat_id=chat_id,
        at=tx.now,
        changed_at=tx.now,
        message_key=message_key,
        secret=secret,
        template=template,
        data=data,
    )
    tx.notify_topics(TOPIC)


def rewrite_messages(tx: Transaction, message_key: str, template: str, data: Mapping[str, Any]) -> None:
    tx.execute_statement(_REWRITE_MESSAGES, key=message_key, new_template=template, new_data=data, now=tx.now)
    tx.notify_topics(TOPIC)


def deliver_message(
    tx: Transaction,
    chat_id: int,
    template: str,
    data: Mapping[str, Any],
    *,
    delivery: DeliveryMode = DeliveryMode.SEND,
    message_id: int | None = None,
    message_key: str | None = None,
    secret: bool = False,
    recipient: str | None = None,
) -> None:
    """Deliver a message, given an outbox row's columns. A reply is private, so it never replaces a team notice."""
    row_filter = {"id": message_id, "chat_id": chat_id}
    tx.notify_topics(TOPIC)
    if delivery is DeliveryMode.BUTTONS:
        tx.update_rows(WebChatMessage, row_filter, keyboard=data["keyboard"])
        return
    if delivery is DeliveryMode.UPDATE:
        new_values = {
            "template": template,
            "data": data,
            "message_key": message_key,
            "secret": secret,
            "keyboard": None,
            "changed_at": tx.now,
        }
        if message_id and tx.update_rows_returning(WebChatMessage, row_filter, **new_values):
            return
        if not message_id and message_key and tx.get_row(WebChatMessage, message_key=message_key):
            rewrite_messages(tx, message_key, template, data)
            return
    add_message(tx, chat_id, template, data, message_key, secret)


def list_recent_messages(tx: Transaction, chat_id: int) -> list[WebChatMessage]:
    """Return recent messages, oldest first.

    Private and team messages have separate limits, so a burst of notices hides no private messages.
    """
    private_rows = tx.fetch_rows(_LATEST_MESSAGES, chat=chat_id, limit=_MAX_PRIVATE_MESSAGES)
    team_rows = tx.fetch_rows(_LATEST_MESSAGES, chat=TEAM_CHAT_ID, limit=_MAX_TEAM_MESSAGES)
    return sorted(private_rows + team_rows, key=lambda row: row.id)


def get_latest_message(tx: Transaction, chat_id: int) -> WebChatMessage | None:
    return tx.fetch_first(_LATEST_MESSAGES, chat=chat_id, limit=1)


def get_visible_message(tx: Transaction, chat_id: int, message_id: int | None) -> WebChatMessage | None:
    row = tx.get_row(WebChatMessage, id=message_id)
    return row if row and row.chat_id in (chat_id, TEAM_CHAT_ID) else None


def get_message_record(tx: Transaction, chat_id: int, row: WebChatMessage) -> ChatMessage | None:
    """Return the `ChatMessage` record for the current version of `row`."""
    return tx.get_row(ChatMessage, chat_id=chat_id, message_id=row.id, sent_at=row.changed_at)


def erase_secrets(tx: Transaction, chat_id: int) -> None:
    tx.update_rows(WebChatMessage, {"chat_id": chat_id, "secret": True}, data={})


def clear_chat(tx: Transaction, name: str) -> None:
    tx.delete_rows(WebChatMessage, chat_id=get_chat_id(name))
    tx.delete_rows(ChatMessage, chat_id=get_chat_id(name))
