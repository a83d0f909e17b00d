"""The web chat: the same command handler as Telegram, rendered in the page."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable
from copy import replace
from dataclasses import dataclass
from typing import Annotated

from pydantic import Base64Bytes, BaseModel, Field
from starlette.responses import HTMLResponse, JSONResponse, Response

from crewboard.bot.chat.context import ChatContext
from crewboard.bot.chat.handler import ChatCommandHandler
from crewboard.bot.chat.parser import ParsedCommand
from crewboard.bot.presentation import Message, Renderer
from crewboard.bot.services import Services
from crewboard.bot.web.context import WebRequestContext
from crewboard.models.core.errors import InputTooLargeError
from crewboard.models.core.field_types import MAX_ID
from crewboard.models.members import auth
from crewboard.models.members.auth import Credential
from crewboard.models.messages import chats, web_chat
from crewboard.models.messages.outbox import ChatAddress
from crewboard.models.store import Transaction
from crewboard.models.system import events
from crewboard.models.tables.members import Member
from crewboard.models.tables.messages import WebChatMessage

log = logging.getLogger(__name__)

# Fits a command with several maximum-length texts. Parsing a message blocks the event loop.
MAX_MESSAGE_LENGTH = 200_000
_MAX_ECHO_LENGTH = 4000


class _ChatRequest(BaseModel):
    # An idempotency key, chosen by the page so that it can retry safely. With `\w`, the compiled pattern takes 7 MB.
    key: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{8,64}$")]
    # The id of the bot's message that was replied to, or whose button was pressed.
    message: Annotated[int, Field(ge=1, le=MAX_ID)] | None = None


class _Attachment(BaseModel):
    name: Annotated[str, Field(max_length=255)]
    content: Base64Bytes


class _MessageRequest(_ChatRequest):
    text: Annotated[str, Field(pattern=r"^[^\x00]*$")] = ""
    file: _Attachment | None = None


class _ButtonRequest(_ChatRequest):
    data: Annotated[str, Field(max_length=MAX_MESSAGE_LENGTH, pattern=r"^[^\x00]*$")]


@dataclass(frozen=True)
class _TranscriptEntry:
    row: WebChatMessage
    # None for the member's own message, and for a secret that must not be shown.
    message: Message | None
    keyboard: chats.Keyboard = ()
    accepts_reply: bool = False


class WebChat:
    def __init__(self, services: Services, renderer: Renderer) -> None:
        self._store = services.store
        self._renderer = renderer
        self._command_handler = ChatCommandHandler(services)
        # As in Telegram, each member's messages are processed in order.
        self._member_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._failed_templates: set[str] = set()

    async def show_transcript(self, context: WebRequestContext) -> Response:
        return HTMLResponse(await self._render_transcript(context))

    async def handle_message(self, context: WebRequestContext) -> Response:
        member = await context.authenticate_member()
        message_request = await context.parse_body(_MessageRequest)
        if len(text := message_request.text.strip()) > MAX_MESSAGE_LENGTH:
            raise InputTooLargeError(
                f"The message has {len(text):,} characters, and the limit is {MAX_MESSAGE_LENGTH:,}.",
                "Send only the relevant part, or attach a plan as a file.",
            )

        async def dispatch_message(chat_context: ChatContext) -> None:
            await self._store.write(self._record_member_message, member, message_request)
            chat_context = replace(
                chat_context,
                message_id=None,
                document=message_request.file.content if message_request.file else None,
            )
            await self._command_handler.handle_message(
                chat_context, text, ParsedCommand.from_text(text), message_request.message
            )

        return await self._process_request(context, member, message_request, dispatch_message)

    async def handle_button(self, context: WebRequestContext) -> Response:
        member = await context.authenticate_member()
        button_request = await context.parse_body(_ButtonRequest)

        async def dispatch_button(chat_context: ChatContext) -> str | None:
            await self._store.write(self._record_message_context, member, button_request.message)
            return await self._command_handler.handle_callback(chat_context, button_request.data)

        return await self._process_request(context, member, button_request, dispatch_button)

    async def _process_request(
        self,
        context: WebRequestContext,
        member: Member,
        request: _ChatRequest,
        dispatch: Callable[[ChatContext], Awaitable[str | None]],
    ) -> Response:
        chat_id = web_chat.get_chat_id(member.name)
        alert = None
        chat_context = ChatContext(
            f"pane:{member.name}:{request.key}",
            context.session,
            ChatAddress(chat_id),
            request.message,
            chat_id,
        )
        async with self._member_locks[member.name]:
            if not await self._store.read(events.has_idempotency_record, chat_context.idempotency_key):
                alert = await dispatch(chat_context)
            transcript = await self._render_transcript(context, with_secrets=True)
        return JSONResponse({"ok": True, "data": {"alert": alert, "transcript": transcript}})

    async def _render_transcript(self, context: WebRequestContext, *, with_secrets: bool = False) -> str:
        """Render the transcript.

        A secret appears only in the response to the member's own request, and is then erased.
        """
        member, entries = await self._store.read(self._load_entries, context.session, with_secrets)
        if any(entry.row.secret and entry.message for entry in entries):
            await self._store.write(web_chat.erase_secrets, web_chat.get_chat_id(member.name))
        message_data = [
            {
                "id": entry.row.id,
                "at": entry.row.at,
                "template": entry.row.template,
                "for_team": entry.row.chat_id == web_chat.TEAM_CHAT_ID,
                "secret": entry.row.secret,
                "user_input": entry.row.data if entry.row.template == web_chat.USER_INPUT_TEMPLATE else None,
                "html": entry.message and entry.message.html,
                "log": entry.message and entry.message.log_file and entry.message.log_file.job,
                "keyboard": entry.keyboard,
                "accepts_reply": entry.accepts_reply,
            }
            for entry in entries
        ]
        return await context.render_template(
            "transcript", messages=message_data, name=member.name, role=member.role
        )

    def _load_entries(
        self, tx: Transaction, credential: Credential, with_secrets: bool
    ) -> tuple[Member, list[_TranscriptEntry]]:
        member = auth.authenticate_member(tx, credential)
        rows = web_chat.list_recent_messages(tx, web_chat.get_chat_id(member.name))
        return member, [self._build_entry(tx, member, row, with_secrets) for row in rows]

    def _build_entry(
        self, tx: Transaction, member: Member, row: WebChatMessage, with_secrets: bool = False
    ) -> _TranscriptEntry:
        if row.template == web_chat.USER_INPUT_TEMPLATE or (row.secret and not (with_secrets and row.data)):
            return _TranscriptEntry(row, None)
        message = self._render_message(row, member)
        keyboard = [[(button.label, button.data) for button in buttons] for buttons in message.rows]
        stored_context = message.reply_command and web_chat.get_message_record(
            tx, web_chat.get_chat_id(member.name), row
        )
        accepts_reply = bool(stored_context.reply_command if stored_context else message.reply_command)
        return _TranscriptEntry(
            row, message, keyboard if row.keyboard is None else row.keyboard, accepts_reply
        )

    def _render_message(self, row: WebChatMessage, member: Member) -> Message:
        try:
            return self._renderer.render_chat(row.template, row.data, member.role)
        except Exception:
            if row.template not in self._failed_templates:
                self._failed_templates.add(row.template)
                log.exception("Failed to render the template %s.", row.template)
            return self._renderer.render_chat("notices/render_failed", {"template": row.template})

    def _record_member_message(
        self, tx: Transaction, member: Member, message_request: _MessageRequest
    ) -> None:
        chat_id = web_chat.get_chat_id(member.name)
        latest = web_chat.get_latest_message(tx, chat_id)
        self._record_message_context(tx, member, message_request.message or (latest.id if latest else None))
        echo = {
            "text": message_request.text.strip()[:_MAX_ECHO_LENGTH],
            "file": message_request.file and message_request.file.name,
        }
        web_chat.add_message(tx, chat_id, web_chat.USER_INPUT_TEMPLATE, echo)

    def _record_message_context(self, tx: Transaction, member: Member, message_id: int | None) -> None:
        """Store the keyboard and reply command of `message_id` for the command handler.

        They are known only after the message has been rendered.
        """
        chat_id = web_chat.get_chat_id(member.name)
        row = web_chat.get_visible_message(tx, chat_id, message_id)
        if row and not web_chat.get_message_record(tx, chat_id, row):
            entry = self._build_entry(tx, member, row)
            message = entry.message or Message(member.role)
            chats.record_message(
                tx,
                chat_id,
                row.id,
                sent_at=row.changed_at,
                keyboard=entry.keyboard,
                reply_command=message.reply_command.to_query_string() if message.reply_command else None,
                reply_field=message.reply_field,
                prompted_member=member.name if row.template == "prompt" else None,
            )
