"""The transactional outbox. A message is a template and its data.

It is enqueued in the transaction of the change that it describes, and is marked as sent only after Telegram has
accepted it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import bindparam, func, select, update

from crewboard.models.core.enums import OWNER_NAME, Role
from crewboard.models.messages import web_chat
from crewboard.models.store import Statement, Transaction, as_unindexed_filter
from crewboard.models.system.state import get_system_value
from crewboard.models.tables.members import MEMBER, Member
from crewboard.models.tables.messages import OUTBOX, ChatMessage, DeliveryMode, MessagePurpose, OutboxMessage

TOPIC = "outbox"
TEAM_CHAT_KEY = "team_chat"

_SUPERSEDE_UNSENT = Statement[None](
    update(OUTBOX)
    .where(OUTBOX.c.message_key == bindparam("key"), as_unindexed_filter(OUTBOX.c.sent_at.is_(None)))
    .values(sent_at=bindparam("now"), failure="overtaken", data={})
)
_ADDRESSES_BY_MESSAGE_KEY = Statement[OutboxMessage](
    select(OUTBOX.c.chat_id, OUTBOX.c.thread_id, OUTBOX.c.recipient)
    .where(OUTBOX.c.message_key == bindparam("message_key"))
    .distinct()
)

# More pending notifications than this for one chat are sent as a summary that lists the first few.
BURST_THRESHOLD = 5
MAX_SUMMARY_ITEMS = 15

_unsent = OUTBOX.c.sent_at.is_(None)
_in_chat = OUTBOX.c.chat_id == bindparam("chat")
_is_unsent_notification = (_unsent, _in_chat, OUTBOX.c.purpose == MessagePurpose.NOTIFICATION)
_reachable = OUTBOX.c.chat_id.not_in(
    select(MEMBER.c.telegram_id).where(MEMBER.c.unreachable.is_not(None), MEMBER.c.telegram_id.is_not(None))
)

_PENDING_CHAT_IDS = Statement[tuple[int]](select(OUTBOX.c.chat_id).where(_unsent, _reachable).distinct())
_NEXT_UNSENT = Statement[OutboxMessage](
    select(OUTBOX).where(_unsent, _in_chat, _reachable).order_by(OUTBOX.c.purpose, OUTBOX.c.id).limit(1)
)
_UNSENT_BY_TEMPLATE = Statement[tuple[int]](
    select(OUTBOX.c.id).where(_unsent, _in_chat, OUTBOX.c.template == bindparam("template")).limit(1)
)
_UNSENT_ALERT_IDS = Statement[tuple[int]](
    select(OUTBOX.c.id)
    .where(_unsent, _in_chat, OUTBOX.c.purpose == MessagePurpose.ALERT)
    .limit(BURST_THRESHOLD)
)
_UNSENT_NOTIFICATIONS = Statement[OutboxMessage](
    select(OUTBOX).where(*_is_unsent_notification).order_by(OUTBOX.c.id).limit(MAX_SUMMARY_ITEMS)
)
_NOTIFICATION_COUNT_AND_LAST_ID = Statement[tuple[int, int]](
    select(func.count(), func.max(OUTBOX.c.id)).where(*_is_unsent_notification)
)
_MARK_NOTIFICATIONS_SENT = Statement[None](
    update(OUTBOX)
    .where(*_is_unsent_notification, OUTBOX.c.id <= bindparam("last_id"))
    .values(sent_at=bindparam("now"))
)
_BACKLOG = Statement[tuple[int, datetime | None]](
    select(func.count(), func.min(OUTBOX.c.created_at)).where(_unsent, _reachable)
)


class ChatAddress(NamedTuple):
    chat_id: int
    thread_id: int | None = None

    @property
    def is_private(self) -> bool:
        return self.chat_id > 0

    @property
    def is_web_chat(self) -> bool:
        """Whether this is a member's web chat."""
        return self.chat_id >= web_chat.FIRST_CHAT_ID


# The destination of notices while no chat is available: the bot's own terminal.
CONSOLE = ChatAddress(0)


@dataclass(frozen=True)
class MessageBatch:
    """The rows sent as one message: a single row, or a burst of `count` rows that ends at `last_id`."""

    rows: Sequence[OutboxMessage]
    count: int
    last_id: int
    # Determines which buttons are shown. None for the team, which gets all of them.
    reader_role: Role | None

    @property
    def first_row(self) -> OutboxMessage:
        return self.rows[0]


def enqueue_message(
    tx: Transaction,
    chat_address: ChatAddress,
    purpose: MessagePurpose,
    template: str,
    data: Mapping[str, Any],
    **columns: Any,
) -> None:
    if chat_address.is_web_chat:
        web_chat.deliver_message(tx, chat_address.chat_id, template, data, **columns)
        return
    tx.insert_row(
        OutboxMessage,
        created_at=tx.now,
        chat_id=chat_address.chat_id,
        thread_id=chat_address.thread_id,
        purpose=purpose,
        template=template,
        data=data,
        **columns,
    )
    tx.notify_topics(TOPIC)


def get_team_chat(tx: Transaction) -> ChatAddress:
    """Return the team chat, or else the owner's chat, or the console if the owner has not joined."""
    if stored_address := get_system_value(tx, TEAM_CHAT_KEY):
        return ChatAddress(*stored_address)
    owner = tx.get_row(Member, name=OWNER_NAME)
    return ChatAddress(owner.telegram_id) if owner and owner.telegram_id else CONSOLE


def notify_team(
    tx: Transaction,
    template: str,
    data: Mapping[str, Any],
    purpose: MessagePurpose = MessagePurpose.NOTIFICATION,
    message_key: str | None = None,
) -> None:
    enqueue_message(tx, get_team_chat(tx), purpose, template, data, message_key=message_key)
    web_chat.add_message(tx, web_chat.TEAM_CHAT_ID, template, data, message_key)


def notify_member(
    tx: Transaction,
    name: str,
    template: str,
    data: Mapping[str, Any],
    purpose: MessagePurpose = MessagePurpose.NOTIFICATION,
) -> None:
    """Notify the member `name` privately, in the web chat and in Telegram. Agents use their inbox."""
    member = tx.get_row(Member, name=name)
    if member and not (member.is_agent or member.removed_at):
        web_chat.add_message(tx, web_chat.get_chat_id(name), template, data)
    if member and member.telegram_id:
        enqueue_message(tx, ChatAddress(member.telegram_id), purpose, template, data, recipient=name)


def update_messages(tx: Transaction, message_key: str, template: str, data: Mapping[str, Any]) -> None:
    """Replace the content of all messages with `message_key`, whether sent or still pending."""
    _rewrite_messages(tx, message_key, template, data, DeliveryMode.UPDATE)


def finalize_messages(tx: Transaction, message_key: str, template: str, data: Mapping[str, Any]) -> None:
    """Write the final content of the sent messages with `message_key`, and drop the unsent ones."""
    _rewrite_messages(tx, message_key, template, data, DeliveryMode.FINALIZE)


def list_pending_chat_ids(tx: Transaction) -> list[int]:
    return tx.fetch_column(_PENDING_CHAT_IDS)


def get_next_batch(tx: Transaction, chat_id: int) -> MessageBatch | None:
    row = tx.fetch_first(_NEXT_UNSENT, chat=chat_id)
    if row is None:
        return None
    reader = tx.get_row(Member, name=row.recipient) if row.recipient else None
    role = reader.role if reader else None
    if row.purpose is MessagePurpose.NOTIFICATION:
        count, last_id = tx.fetch_rows(_NOTIFICATION_COUNT_AND_LAST_ID, chat=chat_id)[0]
        if count > BURST_THRESHOLD:
            return MessageBatch(tx.fetch_rows(_UNSENT_NOTIFICATIONS, chat=chat_id), count, last_id, role)
    return MessageBatch([row], 1, row.id, role)


def mark_sent(tx: Transaction, batch: MessageBatch, failure: str | None = None) -> None:
    row = batch.first_row
    if batch.count > 1:
        tx.execute_statement(_MARK_NOTIFICATIONS_SENT, chat=row.chat_id, last_id=batch.last_id, now=tx.now)
    else:
        erased: dict[str, object] = {"data": {}} if row.secret else {}
        tx.update_rows(
            OutboxMessage, {"id": row.id, "chat_id": row.chat_id}, sent_at=tx.now, failure=failure, **erased
        )


def has_pending_message(tx: Transaction, chat_id: int, template: str) -> bool:
    return tx.fetch_first(_UNSENT_BY_TEMPLATE, chat=chat_id, template=template) is not None


def has_alert_burst(tx: Transaction, chat_id: int) -> bool:
    return len(tx.fetch_rows(_UNSENT_ALERT_IDS, chat=chat_id)) == BURST_THRESHOLD


def was_updated_in_transaction(tx: Transaction, chat_id: int, message_id: int) -> bool:
    """Return whether `tx` has already updated the message through its message key."""
    message = tx.get_row(ChatMessage, chat_id=chat_id, message_id=message_id)
    if not (message and message.message_key):
        return False
    rows = tx.find_rows(OutboxMessage, message_key=message.message_key)
    return any(row.delivery is DeliveryMode.UPDATE and row.created_at == tx.now for row in rows)


def get_backlog(tx: Transaction) -> tuple[int, datetime | None]:
    """Return the number of deliverable unsent messages, and the creation time of the oldest."""
    return tx.fetch_rows(_BACKLOG)[0]


def _rewrite_messages(
    tx: Transaction, message_key: str, template: str, data: Mapping[str, Any], delivery: DeliveryMode
) -> None:
    web_chat.rewrite_messages(tx, message_key, template, data)
    existing_messages = tx.fetch_rows(_ADDRESSES_BY_MESSAGE_KEY, message_key=message_key)
    if existing_messages:
        tx.execute_statement(_SUPERSEDE_UNSENT, key=message_key, now=tx.now)
    for message in existing_messages:
        chat_address = ChatAddress(message.chat_id, message.thread_id)
        if chat_address != CONSOLE or delivery is DeliveryMode.UPDATE:
            purpose = MessagePurpose.ALERT if delivery is DeliveryMode.UPDATE else MessagePurpose.CLEANUP
            enqueue_message(
                tx,
                chat_address,
                purpose,
                template,
                data,
                message_key=message_key,
                delivery=delivery,
                recipient=message.recipient,
            )
