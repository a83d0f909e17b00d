"""The stored state of chats: the team chat, unreachable chats, and the messages that replies and buttons refer to."""

import hashlib
from collections.abc import Callable, Sequence
from datetime import timedelta

from sqlalchemy import bindparam, select, update

from crewboard.models.core.enums import BOT_ACTOR, Actor
from crewboard.models.core.errors import InvalidInputError
from crewboard.models.members import members
from crewboard.models.messages import outbox
from crewboard.models.messages.outbox import CONSOLE, TEAM_CHAT_KEY, ChatAddress
from crewboard.models.store import Statement, Transaction
from crewboard.models.system import events
from crewboard.models.system.state import get_system_value, set_system_value
from crewboard.models.tables.members import Member
from crewboard.models.tables.messages import (
    CHAT_MESSAGE,
    OUTBOX,
    ChatMessage,
    DeliveryMode,
    LongButton,
    MessagePurpose,
)

# Rows of buttons, each a (label, callback data) pair.
Keyboard = Sequence[Sequence[tuple[str, str]]]

_STORED_BUTTON_PREFIX = "~"
_MAX_CALLBACK_DATA_BYTES = 64
# After this, plain text is probably unrelated to the prompt. An explicit reply still answers it.
_IMPLICIT_REPLY_WINDOW = timedelta(hours=1)

_LATEST_MESSAGE = Statement[ChatMessage](
    select(CHAT_MESSAGE)
    .where(CHAT_MESSAGE.c.chat_id == bindparam("chat"))
    .order_by(CHAT_MESSAGE.c.message_id.desc())
    .limit(1)
)

_UPDATE_UNSENT = update(OUTBOX).where(OUTBOX.c.chat_id == bindparam("chat"), OUTBOX.c.sent_at.is_(None))
_ABANDON_UNSENT = Statement[None](
    _UPDATE_UNSENT.values(sent_at=bindparam("now"), failure=bindparam("reason"), data={})
)
_MIGRATE_UNSENT = Statement[None](_UPDATE_UNSENT.values(chat_id=bindparam("new_chat"), message_id=None))
_REDIRECT_TEAM_NOTICES = Statement[None](
    _UPDATE_UNSENT.where(
        OUTBOX.c.recipient.is_(None),
        OUTBOX.c.purpose != MessagePurpose.REPLY,
        OUTBOX.c.delivery.in_([DeliveryMode.SEND, DeliveryMode.UPDATE]),
    ).values(chat_id=bindparam("new_chat"), thread_id=bindparam("new_thread"))
)


def set_team_chat(tx: Transaction, actor: Actor, chat_address: ChatAddress) -> None:
    if chat_address.is_web_chat:
        raise InvalidInputError(
            "The web page shows the team's notices already.", "Send this in a Telegram group."
        )
    previous_chat = outbox.get_team_chat(tx)
    set_system_value(tx, TEAM_CHAT_KEY, list(chat_address))
    _redirect_team_notices(tx, previous_chat.chat_id, chat_address)
    events.record_event(tx, actor, "chat:chosen", chat_id=chat_address.chat_id)


def migrate_chat(tx: Transaction, old_id: int, new_id: int) -> None:
    """Handle a group's migration to a supergroup, in which message ids restart."""
    if outbox.get_team_chat(tx).chat_id == old_id:
        set_system_value(tx, TEAM_CHAT_KEY, list(ChatAddress(new_id)))
        events.record_event(tx, BOT_ACTOR, "chat:migrated", chat_id=new_id)
    tx.execute_statement(_MIGRATE_UNSENT, chat=old_id, new_chat=new_id)
    tx.delete_rows(ChatMessage, chat_id=old_id)
    tx.notify_topics(outbox.TOPIC)


def mark_unreachable(tx: Transaction, chat_id: int, reason: str) -> None:
    """Record that Telegram rejects messages to `chat_id`.

    A member's messages wait until the chat is reachable again; the team's are redirected to the owner.
    """
    member = tx.get_row(Member, telegram_id=chat_id)
    if member is None:
        unset_team_chat(tx, chat_id, reason)
        tx.execute_statement(_ABANDON_UNSENT, chat=chat_id, now=tx.now, reason=reason)
    elif not member.unreachable:
        members.update_member(tx, member, unreachable=reason)
        team_address = outbox.get_team_chat(tx)
        chat_address = CONSOLE if team_address.chat_id == chat_id else team_address
        data = {"name": member.name, "why": reason}
        outbox.enqueue_message(tx, chat_address, MessagePurpose.ALERT, "notices/unreachable", data)


def is_unreachable(tx: Transaction, chat_id: int) -> bool:
    member = tx.get_row(Member, telegram_id=chat_id)
    return bool(member and member.unreachable)


def mark_reachable(tx: Transaction, chat_id: int) -> None:
    tx.update_rows(Member, {"telegram_id": chat_id}, unreachable=None)
    tx.notify_topics(outbox.TOPIC)


def unset_team_chat(tx: Transaction, chat_id: int, reason: str) -> None:
    stored_address = get_system_value(tx, TEAM_CHAT_KEY)
    if stored_address and ChatAddress(*stored_address).chat_id == chat_id:
        set_system_value(tx, TEAM_CHAT_KEY, None)
        events.record_event(tx, BOT_ACTOR, "chat:lost", text=reason)
        outbox.notify_team(tx, "notices/team_chat_lost", {"why": reason}, MessagePurpose.ALERT)
        _redirect_team_notices(tx, chat_id, outbox.get_team_chat(tx))


def unlink_telegram_account(tx: Transaction, member: Member, reason: str) -> None:
    """Stop sending to the Telegram account that is about to be unlinked from `member`."""
    if member.telegram_id:
        members.update_member(tx, member, telegram_id=None)
        mark_unreachable(tx, member.telegram_id, reason)


def record_message(tx: Transaction, chat_id: int, message_id: int, **columns: object) -> None:
    _delete_message_record(tx, chat_id, message_id)
    tx.insert_row(ChatMessage, chat_id=chat_id, message_id=message_id, **{"sent_at": tx.now} | columns)


def reset_message(tx: Transaction, chat_id: int, message_id: int) -> None:
    """Clear the records of all parts of a message whose content is about to be replaced."""
    message = tx.get_row(ChatMessage, chat_id=chat_id, message_id=message_id)
    if message and message.first_part:
        parts_filter = {"chat_id": chat_id, "first_part": message.first_part}
        cleared_columns = dict.fromkeys(("message_key", "keyboard", "reply_command", "prompted_member"))
        tx.update_rows(ChatMessage, parts_filter, **cleared_columns)
    else:
        _delete_message_record(tx, chat_id, message_id)


def remove_buttons(
    tx: Transaction, chat_id: int, message_id: int, should_remove: Callable[[str], bool]
) -> Keyboard | None:
    """Remove the buttons whose command `should_remove` accepts.

    Return the remaining buttons, or None if the message is unknown.
    """
    where = {"chat_id": chat_id, "message_id": message_id}
    message = tx.get_row(ChatMessage, **where)
    if not (message and message.keyboard):
        return None
    rows = [
        [(label, data) for label, data in row if not should_remove(decode_callback_data(tx, data))]
        for row in message.keyboard
    ]
    remaining_rows = [row for row in rows if row]
    tx.update_rows(ChatMessage, where, keyboard=remaining_rows)
    return remaining_rows


def record_pending_message(tx: Transaction, chat_id: int, text: str, **columns: object) -> None:
    """Record a message before sending it.

    Telegram may deliver a copy whose id the bot never receives, and users can reply to that copy too.
    """
    record_message(tx, chat_id, _compute_placeholder_id(text), **columns)


def is_untracked_copy(tx: Transaction, chat_id: int, message_id: int, text: str) -> bool:
    if tx.get_row(ChatMessage, chat_id=chat_id, message_id=message_id):
        return False
    return tx.get_row(ChatMessage, chat_id=chat_id, message_id=_compute_placeholder_id(text)) is not None


def record_untracked_copy(tx: Transaction, chat_id: int, message_id: int, text: str) -> None:
    for row in tx.find_rows(ChatMessage, chat_id=chat_id, message_id=_compute_placeholder_id(text)):
        columns = {
            "message_key": row.message_key,
            "reply_command": row.reply_command,
            "reply_field": row.reply_field,
        }
        record_message(tx, chat_id, message_id, **columns)


def list_message_copies(tx: Transaction, chat_id: int, message_key: str) -> list[list[int]]:
    """Return each copy of the message `message_key`, oldest first, as the ids of its parts."""
    copies: dict[int, list[int]] = {}
    for record in tx.find_rows(ChatMessage, message_key=message_key):
        if record.chat_id == chat_id and record.message_id > 0:
            copies.setdefault(record.first_part or record.message_id, []).append(record.message_id)
    return list(copies.values())


def list_part_ids(tx: Transaction, chat_id: int, message_id: int) -> list[int]:
    message = tx.get_row(ChatMessage, chat_id=chat_id, message_id=message_id)
    if not (message and message.first_part):
        return [message_id]
    parts = tx.find_rows(ChatMessage, chat_id=chat_id, first_part=message.first_part)
    return [part.message_id for part in parts]


def find_reply_target(tx: Transaction, chat_id: int, message_id: int) -> ChatMessage | None:
    message = tx.get_row(ChatMessage, chat_id=chat_id, message_id=message_id)
    return message if message and message.reply_command else None


def find_recent_prompt(tx: Transaction, chat_id: int) -> ChatMessage | None:
    """Return the bot's last message in `chat_id` if it is a recent, open prompt to one member."""
    message = tx.fetch_first(_LATEST_MESSAGE, chat=chat_id)
    if not (message and message.prompted_member and message.reply_command):
        return None
    return message if tx.now - message.sent_at < _IMPLICIT_REPLY_WINDOW else None


def is_prompt(tx: Transaction, chat_id: int, message_id: int | None) -> bool:
    message = tx.get_row(ChatMessage, chat_id=chat_id, message_id=message_id)
    return bool(message and message.prompted_member)


def close_prompt(tx: Transaction, message: ChatMessage) -> None:
    if message.prompted_member:
        tx.update_rows(
            ChatMessage, {"chat_id": message.chat_id, "message_id": message.message_id}, reply_command=None
        )


def encode_callback_data(command: str) -> str:
    """Return `command` if it fits in callback data, or else the key of the row that `store_button` writes."""
    if len(command.encode()) <= _MAX_CALLBACK_DATA_BYTES:
        return command
    return _STORED_BUTTON_PREFIX + hashlib.sha256(command.encode()).hexdigest()[:32]


def store_button(tx: Transaction, command: str) -> None:
    tx.delete_rows(LongButton, digest=encode_callback_data(command))
    tx.insert_row(LongButton, digest=encode_callback_data(command), sent_at=tx.now, command=command)


def decode_callback_data(tx: Transaction, data: str) -> str:
    stored = tx.get_row(LongButton, digest=data) if data.startswith(_STORED_BUTTON_PREFIX) else None
    return stored.command if stored else data


def _redirect_team_notices(tx: Transaction, chat_id: int, chat_address: ChatAddress) -> None:
    tx.execute_statement(
        _REDIRECT_TEAM_NOTICES, chat=chat_id, new_chat=chat_address.chat_id, new_thread=chat_address.thread_id
    )
    tx.notify_topics(outbox.TOPIC)


def _delete_message_record(tx: Transaction, chat_id: int, message_id: int) -> None:
    tx.delete_rows(ChatMessage, chat_id=chat_id, message_id=message_id)


def _compute_placeholder_id(text: str) -> int:
    """Return a negative id for `text`; real ids are positive. Whitespace is ignored: Telegram alters it."""
    return -1 - int.from_bytes(hashlib.sha256("".join(text.split()).encode()).digest()[:7])
