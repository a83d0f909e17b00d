"""Handle chat commands, replies to prompts, and button callbacks."""

from contextlib import suppress
from copy import replace
from typing import Any

from crewboard.bot.chat import deferred_replies, error_replies, parser
from crewboard.bot.chat.arguments import parse_arguments
from crewboard.bot.chat.context import ButtonCallback, ChatContext
from crewboard.bot.chat.files import attach_document
from crewboard.bot.chat.parser import ParsedCommand
from crewboard.bot.operations import get_catalog
from crewboard.bot.operations.framework import ChatPosition, Interface, OperationRequest
from crewboard.bot.operations.framework.request import RemoteTimeoutError
from crewboard.bot.presentation import ButtonAction, Command
from crewboard.bot.services import Services
from crewboard.models.core.errors import (
    ForbiddenError,
    InvalidInputError,
    PersistenceError,
    ShuttingDownError,
)
from crewboard.models.core.field_types import LiveView
from crewboard.models.messages import chats
from crewboard.models.store import Transaction
from crewboard.models.system import events
from crewboard.models.tables.messages import ChatMessage, DeferredReply
from crewboard.scheduler.retry import call_with_retry

# Updates are handled serially, so a command that waits this long for a git remote is postponed.
_REMOTE_TIMEOUT_SECONDS = 3


class ChatCommandHandler:
    """Methods raise only if the store cannot be written, in which case the same update may be retried."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._store = services.store

    async def handle_message(
        self, context: ChatContext, text: str, parsed: ParsedCommand | None, reply_to_id: int | None
    ) -> None:
        """Handle a message. `parsed` is its leading command; `reply_to_id` is the bot message it replies to."""
        prompt = None
        try:
            if parsed and (command := parser.resolve_command(parsed)):
                await self._execute_command(context, command)
            elif (
                parsed and not parsed.argument_text and (subcommands := parser.list_subcommands(parsed.name))
            ):
                await self._store.write(error_replies.reply_with_subcommands, context, subcommands)
            elif prompt := await self._store.read(
                _find_answered_prompt, context, reply_to_id, parsed is None
            ):
                command = _complete_command(prompt, text, has_file=context.document is not None)
                await self._execute_command(context, command, prompt)
            # In a group, any other message may be addressed to a person or to another bot.
            elif parsed and (context.chat_address.is_private or parsed.bot_username):
                raise parser.build_unknown_command_error(parsed)
            elif not parsed and (context.chat_address.is_private or reply_to_id):
                raise InvalidInputError(
                    "I only follow commands, and answers to my questions.", "`help` lists the commands."
                )
        except Exception as error:
            await self._handle_error(context, None, error, prompt)

    async def handle_callback(self, context: ChatContext, data: str) -> str | None:
        """Handle a button callback. Return the error text to show as an alert, if any."""
        data = await self._store.read(chats.decode_callback_data, data)
        command = Command.from_query_string(data[1:])
        if data[:1] in tuple(ButtonAction) and command.name in get_catalog(Interface.CHAT):
            callback = ButtonCallback(ButtonAction(data[0]), command)
            return await self._execute_command(replace(context, callback=callback), command)
        stale_button_error = InvalidInputError(
            "That button no longer works.", "`board` shows the current state."
        )
        context = replace(context, callback=ButtonCallback(ButtonAction.KEEP, command))
        return await self._handle_error(context, None, stale_button_error)

    async def resume_postponed_commands(self) -> None:
        """Resume the commands that were still postponed at the last shutdown."""
        for postponed in await self._store.read(lambda tx: tx.find_rows(DeferredReply, is_postponed=True)):
            self._services.supervisor.spawn_task(self._execute_postponed_command(postponed))

    async def _execute_postponed_command(self, postponed: DeferredReply) -> None:
        # The original idempotency key was recorded with the first reply. This key prevents a second execution.
        context = replace(
            deferred_replies.build_chat_context(postponed), idempotency_key=f"{postponed.key}:postponed"
        )

        async def execute_once() -> None:
            if not await self._store.read(events.has_idempotency_record, context.idempotency_key):
                command = Command.from_query_string(postponed.command)
                await self._execute_command(context, command, is_postponed=True)
            await self._store.write(lambda tx: tx.delete_rows(DeferredReply, key=postponed.key))

        with suppress(ShuttingDownError):
            await call_with_retry(execute_once, PersistenceError)

    async def _execute_command(
        self,
        context: ChatContext,
        command: Command,
        prompt: ChatMessage | None = None,
        *,
        is_postponed: bool = False,
    ) -> str | None:
        operation = command.operation

        def send_result(tx: Transaction, result: Any) -> None:
            is_waiting = request.must_wait(result)
            message_key = None
            if is_waiting:
                message_key = context.idempotency_key
            elif isinstance(result, LiveView):
                message_key = result.message_key
            context.send_reply(
                tx,
                operation.template,
                request.build_template_data(result, waiting=is_waiting),
                recipient=request.actor.name,
                secret=operation.secret,
                message_key=message_key,
            )
            if is_waiting:
                deferred_replies.record_deferred_reply(tx, context, request, result)
            if prompt:
                chats.close_prompt(tx, prompt)

        def postpone_request(tx: Transaction) -> DeferredReply:
            if prompt:
                chats.close_prompt(tx, prompt)
            return deferred_replies.postpone_command(tx, context, request)

        request = OperationRequest(
            self._services,
            operation,
            context.credential,
            command.params,
            confirmed=context.callback is not None and context.callback.action is ButtonAction.CONFIRM,
            chat_address=context.chat_address,
            on_commit=send_result,
            on_committed_error=lambda tx, error: context.send_new_reply(tx, "error", error.to_dict()),
            remote_timeout_seconds=None if is_postponed else _REMOTE_TIMEOUT_SECONDS,
        )
        try:
            await attach_document(request, context.document)
            result = await request.start()
            if not operation.writes:
                await self._store.write(send_result, result)
        except RemoteTimeoutError:
            postponed = await self._store.write(postpone_request)
            self._services.supervisor.spawn_task(self._execute_postponed_command(postponed))
            return None
        except Exception as error:
            return await self._handle_error(context, command, error, prompt)
        if request.must_wait(result):
            self._services.supervisor.spawn_task(deferred_replies.wait_and_reply(context, request, result))
        return None

    async def _handle_error(
        self,
        context: ChatContext,
        command: Command | None,
        error: Exception,
        prompt: ChatMessage | None = None,
    ) -> str | None:
        reply_error = error_replies.to_reply_error(error)
        # An invalid answer to one prompt must not discard the earlier answers.
        if (
            prompt
            and prompt.prompted_member
            and prompt.reply_field
            and type(reply_error) is InvalidInputError
        ):
            command = _get_prompt_command(prompt)
            reply_error = error_replies.build_reprompt_error(reply_error, prompt.reply_field)
        return await self._store.write(error_replies.reply_with_error, context, command, reply_error)


def _find_answered_prompt(
    tx: Transaction, context: ChatContext, reply_to_id: int | None, is_plain_text: bool
) -> ChatMessage | None:
    """Return the prompt that a message replies to. In a private chat, plain text answers the latest one."""
    chat_id = context.chat_address.chat_id
    prompt = None
    if reply_to_id:
        prompt = chats.find_reply_target(tx, chat_id, reply_to_id)
    elif is_plain_text and context.chat_address.is_private:
        prompt = chats.find_recent_prompt(tx, chat_id)
    member = context.credential.find_member(tx)
    if prompt and prompt.prompted_member and member and prompt.prompted_member != member.name:
        raise ForbiddenError(
            f"That question was for {prompt.prompted_member}.",
            "Send the command yourself. `help` lists them.",
        )
    return prompt


def _complete_command(prompt: ChatMessage, text: str, *, has_file: bool) -> Command:
    """Return the command of `prompt`, completed with `text`.

    Free text is used verbatim; any other answer is parsed as arguments.
    """
    command = _get_prompt_command(prompt)
    if command.operation.file_parameter and (text or has_file):
        return parse_arguments(command.operation, text, command.params)
    if not text:
        raise InvalidInputError("I can only read text.", "Reply to my question again, with text.")
    parameter = command.operation.parameters.get(prompt.reply_field) if prompt.reply_field else None
    if parameter and parameter.chat not in (ChatPosition.LINE, ChatPosition.WORD) and not parameter.arg.shell:
        return command.merge_params({parameter.name: text})
    return parse_arguments(command.operation, text, command.params)


def _get_prompt_command(prompt: ChatMessage) -> Command:
    assert prompt.reply_command, f"Message {prompt.message_id} has no reply_command."
    return Command.from_query_string(prompt.reply_command)
