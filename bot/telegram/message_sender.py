"""Send one message batch to Telegram, and handle the response."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from telegram import (
    Bot,
    ForceReply,
    InlineKeyboardButton,
    InlineKeyboardMarkup,
    LinkPreviewOptions,
    MessageEntity,
    ReplyParameters,
)
from telegram.constants import FileSizeLimit, ParseMode
from telegram.error import BadRequest, ChatMigrated, Forbidden, RetryAfter, TelegramError

from crewboard.bot.presentation import ButtonAction, Message, Renderer
from crewboard.bot.presentation.buttons import LogFile
from crewboard.bot.presentation.filters import strip_markup
from crewboard.bot.services import Services
from crewboard.bot.telegram.client import describe_telegram_error, get_retry_delay
from crewboard.bot.telegram.message_splitter import split_message
from crewboard.bot.telegram.outbox_dispatcher import RateLimiter, RetryLaterError, render_batch
from crewboard.models.core.errors import JobNotFoundError
from crewboard.models.messages import chats, outbox
from crewboard.models.messages.chats import Keyboard
from crewboard.models.messages.outbox import MessageBatch
from crewboard.models.store import Store, Transaction
from crewboard.models.tables.messages import DeliveryMode, MessagePurpose, OutboxMessage

log = logging.getLogger(__name__)

# Telegram's error text varies between versions, so errors are identified by substring.
_CHAT_UNAVAILABLE_ERRORS = (
    "chat not found",
    "not enough rights",
    "have no rights",
    "chat_write_forbidden",
    "chat_restricted",
)
_TOPIC_UNAVAILABLE_ERRORS = ("thread not found", "topic_closed", "topic_deleted")
_MESSAGE_UNAVAILABLE_ERRORS = ("message to edit not found", "can't be edited", "message_id_invalid")
_ERRORS_WITHOUT_FALLBACK = (
    *_CHAT_UNAVAILABLE_ERRORS,
    *_TOPIC_UNAVAILABLE_ERRORS,
    *_MESSAGE_UNAVAILABLE_ERRORS,
    "not modified",
)
_UPLOAD_TIMEOUT_SECONDS = 300
_NO_PREVIEW = LinkPreviewOptions(is_disabled=True)


# Replaces a part that an edited message no longer needs.
_UNUSED_PART_PLACEHOLDER = "…"


class TelegramTransport:
    """Makes rate-limited Bot API calls. A message whose markup is rejected is sent again with less markup."""

    def __init__(self, bot: Bot, store: Store, rate_limiter: RateLimiter) -> None:
        self._bot = bot
        self._store = store
        self._rate_limiter = rate_limiter

    async def send_message(self, row: OutboxMessage, markup: str, buttons: Any) -> int:
        settings = self._store.settings
        quiet_hours = settings.telegram.quiet_hours
        local_time = self._store.clock().astimezone(settings.timezone).time()
        is_silent = row.purpose is not MessagePurpose.REPLY and quiet_hours and local_time in quiet_hours
        reply_parameters = None
        if row.delivery is DeliveryMode.SEND and row.message_id:
            reply_parameters = ReplyParameters(row.message_id, allow_sending_without_reply=True)
        sent_message = await self._call_with_fallback(
            self._bot.send_message,
            row,
            markup,
            reply_markup=buttons,
            message_thread_id=row.thread_id,
            reply_parameters=reply_parameters,
            disable_notification=bool(is_silent),
        )
        return int(sent_message.message_id)

    async def edit_message(self, row: OutboxMessage, message_id: int, markup: str, buttons: Any) -> bool:
        """Edit the message `message_id`. Return False if it can no longer be edited."""
        try:
            await self._call_with_fallback(
                self._bot.edit_message_text, row, markup, message_id=message_id, reply_markup=buttons
            )
        except BadRequest as error:
            if not _matches_error(error, (*_MESSAGE_UNAVAILABLE_ERRORS, "not modified")):
                raise
            return not _matches_error(error, _MESSAGE_UNAVAILABLE_ERRORS)
        return True

    async def _call_with_fallback(self, method: Any, row: OutboxMessage, markup: str, **options: Any) -> Any:
        options |= {"chat_id": row.chat_id, "link_preview_options": _NO_PREVIEW}
        await self._rate_limiter.acquire_slot(row.chat_id)
        try:
            return await method(text=markup, parse_mode=ParseMode.HTML, **options)
        except BadRequest as error:
            if _matches_error(error, _ERRORS_WITHOUT_FALLBACK):
                raise
            log.warning("Telegram rejected %s (%s); resending with less markup.", row.template, error.message)
            if _matches_error(error, ("button", "reply markup")):
                options |= {"text": markup, "parse_mode": ParseMode.HTML, "reply_markup": None}
            else:
                options |= _build_code_block_options(strip_markup(markup).strip())
        await self._rate_limiter.acquire_slot(row.chat_id)
        return await method(**options)

    async def send_file(self, row: OutboxMessage, name: str, content: bytes) -> None:
        """Send `content` as a document. If it exceeds the upload limit, send only its end."""
        await self._rate_limiter.acquire_slot(row.chat_id)
        await self._bot.send_document(
            row.chat_id,
            content[-FileSizeLimit.FILESIZE_UPLOAD :],
            filename=name,
            message_thread_id=row.thread_id,
            disable_notification=True,
            write_timeout=_UPLOAD_TIMEOUT_SECONDS,
            read_timeout=_UPLOAD_TIMEOUT_SECONDS,
        )

    async def replace_buttons(self, chat_id: int, message_id: int, rows: Keyboard) -> None:
        await self._rate_limiter.acquire_slot(chat_id)
        with suppress(BadRequest):
            await self._bot.edit_message_reply_markup(
                chat_id, message_id, reply_markup=_build_inline_keyboard(rows)
            )


class MessageSender:
    """Renders and sends a batch, and records the result. A `copy` holds the part ids of one sent message."""

    def __init__(self, bot: Bot, services: Services, renderer: Renderer, rate_limiter: RateLimiter) -> None:
        self._transport = TelegramTransport(bot, services.store, rate_limiter)
        self._store = services.store
        self._logs = services.jobs.logs
        self._renderer = renderer
        # For each row sent in several parts, the ids of the parts already sent, so that a retry repeats none.
        self._sent_part_ids: dict[int, list[int]] = {}

    async def send_batch(self, batch: MessageBatch) -> None:
        row = batch.first_row
        try:
            if row.delivery is DeliveryMode.BUTTONS:
                await self._replace_buttons(batch)
            else:
                await self._send_message(batch)
        except RetryAfter as error:
            raise RetryLaterError(None, get_retry_delay(error)) from None
        except ChatMigrated as error:
            await self._store.write(chats.migrate_chat, row.chat_id, error.new_chat_id)
        except (Forbidden, BadRequest) as error:
            reason = error.message.removeprefix("Forbidden: ").lower()
            log.warning("Telegram rejected a message to chat %s: %s", row.chat_id, reason)
            if isinstance(error, Forbidden) or _matches_error(error, _CHAT_UNAVAILABLE_ERRORS):
                await self._store.write(chats.mark_unreachable, row.chat_id, reason)
            else:
                is_topic_error = _matches_error(error, _TOPIC_UNAVAILABLE_ERRORS)
                await self._store.write(_abandon_batch, batch, reason, is_topic_unavailable=is_topic_error)
        except TelegramError as error:
            raise RetryLaterError(describe_telegram_error(error)) from None
        self._sent_part_ids.pop(row.id, None)

    async def _send_message(self, batch: MessageBatch) -> None:
        row = batch.first_row
        message = render_batch(
            self._renderer,
            batch,
            lambda name, data: self._renderer.render_chat(name, data, batch.reader_role),
        )
        reply_markup = await self._build_reply_markup(message)
        parts = split_message(message.html)
        # A prompt's text does not identify its command, and a resent prompt opens the reply field anyway.
        if message.reply_command and row.template != "prompt":
            await self._store.write(_record_pending_parts, batch, message, parts)
        existing_copies = []
        if row.delivery is not DeliveryMode.SEND:
            existing_copies = await self._store.read(_find_copies_to_edit, row)
        copies = [copy for copy in existing_copies if await self._edit_copy(row, copy, parts, reply_markup)]
        if row.delivery is not DeliveryMode.FINALIZE:
            edited_ids = copies.pop() if copies else []
            sent_ids = self._sent_part_ids.setdefault(row.id, [])
            for index in range(len(edited_ids) + len(sent_ids), len(parts)):
                # Buttons are attached to the last part.
                buttons = reply_markup if index == len(parts) - 1 else None
                sent_ids.append(await self._transport.send_message(row, parts[index], buttons))
            copies.append(edited_ids + sent_ids)
        if message.log_file and row.delivery is DeliveryMode.SEND:
            await self._send_log(row, message.log_file)
        await self._store.write(_record_sent_batch, batch, message, copies)

    async def _edit_copy(
        self, row: OutboxMessage, copy: list[int], parts: list[str], reply_markup: Any
    ) -> bool:
        """Edit each message in `copy` to the corresponding part. Return False if one no longer exists."""
        texts = [_UNUSED_PART_PLACEHOLDER] * (len(copy) - len(parts)) + parts
        edited = [
            await self._transport.edit_message(
                row, message_id, texts[index], None if texts[index + 1 :] else reply_markup
            )
            for index, message_id in enumerate(copy)
        ]
        return all(edited)

    async def _send_log(self, row: OutboxMessage, file: LogFile) -> None:
        job_id = int(file.job.removeprefix("j"))
        try:
            text = await self._logs.read_full_log(job_id, file.only_try, timestamps=file.timestamps)
        except JobNotFoundError:
            return
        if text:
            await self._transport.send_file(row, f"{file.job}.log", text.encode())

    async def _build_reply_markup(self, message: Message) -> InlineKeyboardMarkup | ForceReply | None:
        if message.is_prompt:
            return ForceReply(selective=True)
        for callback_data in (button.data for row in message.rows for button in row):
            if chats.encode_callback_data(callback_data) != callback_data:
                await self._store.write(chats.store_button, callback_data)
        return _build_inline_keyboard(_build_keyboard_rows(message))

    async def _replace_buttons(self, batch: MessageBatch) -> None:
        row = batch.first_row
        # A group's messages cannot be edited after its migration to a supergroup.
        if row.message_id:
            await self._transport.replace_buttons(row.chat_id, row.message_id, row.data["keyboard"])
        await self._store.write(outbox.mark_sent, batch)


def _build_inline_keyboard(rows: Keyboard) -> InlineKeyboardMarkup | None:
    buttons = [[InlineKeyboardButton(label, callback_data=data) for label, data in row] for row in rows]
    return InlineKeyboardMarkup(buttons) if buttons else None


def _matches_error(error: TelegramError, fragments: Sequence[str]) -> bool:
    return any(fragment in error.message.lower() for fragment in fragments)


def _build_keyboard_rows(message: Message) -> chats.Keyboard:
    return [
        [(button.label, chats.encode_callback_data(button.data)) for button in row] for row in message.rows
    ]


def _find_copies_to_edit(tx: Transaction, row: OutboxMessage) -> list[list[int]]:
    if row.message_id:
        return [chats.list_part_ids(tx, row.chat_id, row.message_id)]
    return chats.list_message_copies(tx, row.chat_id, row.message_key) if row.message_key else []


def _build_message_columns(batch: MessageBatch, message: Message) -> dict[str, object]:
    row = batch.first_row
    return {
        "message_key": row.message_key if batch.count == 1 else None,
        "reply_command": message.reply_command.to_query_string() if message.reply_command else None,
        "reply_field": message.reply_field,
        "prompted_member": row.recipient if row.template == "prompt" else None,
    }


def _record_pending_parts(
    tx: Transaction, batch: MessageBatch, message: Message, parts: Sequence[str]
) -> None:
    for part in parts:
        chats.record_pending_message(
            tx, batch.first_row.chat_id, strip_markup(part), **_build_message_columns(batch, message)
        )


def _record_sent_batch(
    tx: Transaction, batch: MessageBatch, message: Message, copies: Sequence[Sequence[int]]
) -> None:
    has_removable_buttons = any(
        button.action is ButtonAction.REMOVE for row in message.rows for button in row
    )
    for copy in copies:
        for message_id in copy:
            chats.record_message(
                tx,
                batch.first_row.chat_id,
                message_id,
                first_part=copy[0] if copy[1:] else None,
                keyboard=_build_keyboard_rows(message) if has_removable_buttons else None,
                **_build_message_columns(batch, message),
            )
    outbox.mark_sent(tx, batch)


def _abandon_batch(tx: Transaction, batch: MessageBatch, reason: str, *, is_topic_unavailable: bool) -> None:
    row = batch.first_row
    if is_topic_unavailable and outbox.get_team_chat(tx) == (row.chat_id, row.thread_id):
        chats.unset_team_chat(tx, row.chat_id, reason)
    else:
        outbox.mark_sent(tx, batch, reason)


def _build_code_block_options(text: str) -> dict[str, Any]:
    """Return the options that send `text` as a code block. In plain text, Telegram would detect users' commands."""
    block = MessageEntity(MessageEntity.PRE, 0, len(text))
    return {"text": text, "entities": MessageEntity.adjust_message_entities_to_utf_16(text, [block])}
