"""Dispatch Telegram updates, and ignore those that must have no effect."""

from contextlib import suppress
from functools import partial

from telegram import Bot, CallbackQuery, ChatMember, ChatMemberUpdated, Document, Message, Update
from telegram.constants import ChatID, MessageEntityType
from telegram.error import TelegramError

from crewboard.bot.chat import error_replies
from crewboard.bot.chat.context import ChatContext
from crewboard.bot.chat.files import Attachment, check_file_size
from crewboard.bot.chat.handler import ChatCommandHandler
from crewboard.bot.chat.parser import ParsedCommand
from crewboard.bot.services import Services
from crewboard.bot.telegram.outbox_dispatcher import OutboxDispatcher
from crewboard.models.core.errors import ConflictError, InvalidInputError, UnauthorizedError
from crewboard.models.members import members, membership
from crewboard.models.members.auth import TelegramAccount
from crewboard.models.messages import chats
from crewboard.models.messages.outbox import ChatAddress
from crewboard.models.store import Transaction
from crewboard.models.system import events

ALLOWED_UPDATE_TYPES = (Update.MESSAGE, Update.CALLBACK_QUERY, Update.MY_CHAT_MEMBER)


class UpdateHandler:
    def __init__(self, bot: Bot, services: Services, dispatcher: OutboxDispatcher) -> None:
        self._bot = bot
        self._services = services
        self._store = services.store
        self._dispatcher = dispatcher
        self._command_handler = ChatCommandHandler(services)

    async def handle_update(self, update: Update, idempotency_key: str) -> None:
        if update.message:
            await self._handle_message(update.message, idempotency_key)
        elif update.callback_query:
            await self._handle_callback(update.callback_query, idempotency_key)
        elif update.my_chat_member:
            await self._store.write(_handle_membership_change, update.my_chat_member, idempotency_key)

    async def _handle_message(self, message: Message, idempotency_key: str) -> None:
        if message.migrate_to_chat_id or message.migrate_from_chat_id:
            old_chat_id = message.migrate_from_chat_id or message.chat_id
            new_chat_id = message.migrate_to_chat_id or message.chat_id
            await self._store.write(chats.migrate_chat, old_chat_id, new_chat_id)
            return
        user = message.from_user
        text = message.text or message.caption or ""
        # Anonymous admins share one id, and a forwarded command was written by someone else.
        if not user or user.is_bot or user.id == ChatID.SERVICE_CHAT or message.sender_chat:
            return
        if message.forward_origin or message.via_bot or not (text or message.effective_attachment):
            return
        context = ChatContext(
            idempotency_key,
            TelegramAccount(user.id),
            _get_chat_address(message),
            message.message_id,
            user.id,
            document=_find_attachment(message),
        )
        if context.chat_address.is_private:
            await self._restore_reachability(message.chat_id)
        parsed = ParsedCommand.from_text(text)
        if parsed and not _has_leading_command(message):
            parsed = None
        if parsed and parsed.bot_username and parsed.bot_username.lower() != self._bot.username.lower():
            return
        if parsed and parsed.name == "start":
            await self._store.write(_handle_start_command, context, user.id, parsed.argument_text.strip())
            return
        reply_to_id = self._get_bot_message_id(message.reply_to_message)
        if not parsed:
            await self._dispatcher.wait_for_in_flight(message.chat_id)
            if reply_to_id and message.reply_to_message:
                await self._record_if_untracked(
                    message.chat_id, reply_to_id, message.reply_to_message.text or ""
                )
        await self._command_handler.handle_message(context, text, parsed, reply_to_id)

    async def _restore_reachability(self, chat_id: int) -> None:
        if await self._store.read(chats.is_unreachable, chat_id):
            await self._store.write(chats.mark_reachable, chat_id)

    async def _record_if_untracked(self, chat_id: int, message_id: int, text: str) -> None:
        if await self._store.read(chats.is_untracked_copy, chat_id, message_id, text):
            await self._store.write(chats.record_untracked_copy, chat_id, message_id, text)

    def _get_bot_message_id(self, message: Message | None) -> int | None:
        # In a topic, a message that is not a reply has the topic's first message as `reply_to_message`.
        is_from_bot = message and message.from_user and message.from_user.id == self._bot.id
        return message.message_id if message and is_from_bot and not message.forum_topic_created else None

    async def _handle_callback(self, query: CallbackQuery, idempotency_key: str) -> None:
        user, message = query.from_user, query.message
        if isinstance(message, Message):
            chat_address = _get_chat_address(message)
        else:
            chat_address = ChatAddress(message.chat.id if message else user.id)
        message_id = message.message_id if message else None
        context = ChatContext(idempotency_key, TelegramAccount(user.id), chat_address, message_id, user.id)
        alert = await self._command_handler.handle_callback(context, query.data or "")
        self._services.supervisor.spawn_task(self._acknowledge_callback(query, alert))

    async def _acknowledge_callback(self, query: CallbackQuery, alert: str | None) -> None:
        # This only stops the button's spinner, so errors such as "query is too old" are harmless.
        with suppress(TelegramError):
            await self._bot.answer_callback_query(query.id, alert, show_alert=bool(alert))


def _handle_start_command(tx: Transaction, context: ChatContext, user_id: int, code: str) -> None:
    """Handle `/start`, the only command that a non-member may use."""
    member = context.credential.find_member(tx)
    try:
        member = membership.redeem_invitation(tx, code, user_id) if code else member
    except ConflictError as conflict:
        context.send_new_reply(tx, "error", conflict.to_dict())
        return
    except UnauthorizedError:
        pass  # A member who opens their old link again just gets the welcome message again.
    if member:
        # The private chat may be new, in which case it has no menu yet.
        tx.notify_topics("chat")
        data = {"member": members.build_member_view(member), "is_private": context.chat_address.is_private}
        context.send_new_reply(tx, "welcome", data, recipient=member.name)
    else:
        error_replies.reject_non_member(tx, context, "bad_invitation" if code else "non_member")


def _handle_membership_change(tx: Transaction, change: ChatMemberUpdated, idempotency_key: str) -> None:
    # Replaying an old removal after a crash would undo a later `/here`.
    events.save_idempotency_record(tx, idempotency_key)
    if change.new_chat_member.status in (ChatMember.BANNED, ChatMember.LEFT):
        reason = "the bot was blocked" if change.chat.id > 0 else "the bot was removed from the group"
        chats.mark_unreachable(tx, change.chat.id, reason)
    else:
        chats.mark_reachable(tx, change.chat.id)


def _get_chat_address(message: Message) -> ChatAddress:
    # Reply threads in ordinary groups also have a thread id, which cannot be posted to.
    return ChatAddress(message.chat_id, message.message_thread_id if message.is_topic_message else None)


def _find_attachment(message: Message) -> Attachment | None:
    document = message.document or (message.reply_to_message.document if message.reply_to_message else None)
    return partial(_download_document, document) if document else None


async def _download_document(document: Document) -> bytes:
    """Download `document`, unless the size that Telegram reports exceeds the limit."""
    check_file_size(document.file_size)
    try:
        file = await document.get_file()
        check_file_size(file.file_size)
        return bytes(await file.download_as_bytearray())
    except TelegramError:
        raise InvalidInputError(
            "The file could not be downloaded from Telegram.", "Send it again, or paste its text."
        ) from None


def _has_leading_command(message: Message) -> bool:
    entities = message.entities or message.caption_entities
    return any(entity.type == MessageEntityType.BOT_COMMAND and entity.offset == 0 for entity in entities)
