"""Deferred replies: a waiting command is acknowledged at once, and its result follows, even after a restart."""

from contextlib import suppress
from datetime import timedelta
from typing import Any

from crewboard.bot.chat import error_replies
from crewboard.bot.chat.context import ChatContext
from crewboard.bot.operations.framework import OperationRequest
from crewboard.bot.presentation import Command
from crewboard.bot.services import Services
from crewboard.models.members.auth import TelegramAccount
from crewboard.models.messages.outbox import ChatAddress
from crewboard.models.messages.web_chat import WebChatOwner
from crewboard.models.store import Transaction
from crewboard.models.tables.messages import DeferredReply, DeliveryMode


class _AlreadyRepliedError(Exception):
    pass


def record_deferred_reply(
    tx: Transaction, context: ChatContext, request: OperationRequest[Any, Any], initial_result: Any
) -> None:
    """Record that a final reply is pending. Call this in the transaction of the initial reply."""
    if request.operation.secret:
        return
    timeout = getattr(request.params, "wait", None)
    _insert_deferred_reply(
        tx,
        context,
        request,
        first_result=initial_result and initial_result.model_dump_json(),
        expires_at=tx.now + timeout if isinstance(timeout, timedelta) else None,
    )


def postpone_command(
    tx: Transaction, context: ChatContext, request: OperationRequest[Any, Any]
) -> DeferredReply:
    """Store a command that has not been executed yet, and tell the user that it is postponed."""
    context.send_new_reply(tx, "postponed", {"name": request.operation.name}, recipient=request.actor.name)
    return _insert_deferred_reply(tx, context, request, is_postponed=True)


def build_chat_context(deferred_reply: DeferredReply) -> ChatContext:
    chat_address = ChatAddress(deferred_reply.chat_id, deferred_reply.thread_id)
    user_id = deferred_reply.user_id
    credential = WebChatOwner(chat_address.chat_id) if chat_address.is_web_chat else TelegramAccount(user_id)
    return ChatContext(deferred_reply.key, credential, chat_address, None, user_id)


async def wait_and_reply(
    context: ChatContext, request: OperationRequest[Any, Any], initial_result: Any
) -> None:
    """Run the request's wait step, then post the final result."""
    operation = request.operation
    store = request.services.store
    has_replied = False

    def post_result(tx: Transaction, result: Any) -> None:
        nonlocal has_replied
        if result is None:
            return
        # A new leader resumes every wait, and the process that started this one may still be running.
        if not tx.delete_rows(DeferredReply, key=context.idempotency_key) and not operation.secret:
            raise _AlreadyRepliedError
        has_replied = True
        # The result may arrive much later, and only a new message triggers a notification.
        needs_new_message = initial_result is None or "wait" in request.raw_params
        edit_columns = {"delivery": DeliveryMode.UPDATE, "message_key": context.idempotency_key}
        context.enqueue_reply(
            tx,
            operation.template,
            request.build_template_data(result),
            recipient=request.actor.name,
            secret=operation.secret,
            **({} if needs_new_message else edit_columns),
        )

    request.on_commit = post_result
    request.on_committed_error = None
    try:
        result = await request.wait_for_result(initial_result)
    except _AlreadyRepliedError:
        return
    except Exception as error:
        await store.write(_fail_deferred_reply, context, error_replies.to_reply_error(error).to_dict())
    else:
        if not has_replied:
            with suppress(_AlreadyRepliedError):
                await store.write(post_result, result)


async def resume_deferred_replies(services: Services) -> None:
    """Resume the waits that the last shutdown interrupted. Call this before handling any update."""
    deferred_replies = await services.store.read(lambda tx: tx.find_rows(DeferredReply, is_postponed=False))
    for deferred_reply in deferred_replies:
        services.supervisor.spawn_task(_resume_deferred_reply(services, deferred_reply))


def _insert_deferred_reply(
    tx: Transaction, context: ChatContext, request: OperationRequest[Any, Any], **columns: Any
) -> DeferredReply:
    return tx.insert_row_returning(
        DeferredReply,
        key=context.idempotency_key,
        chat_id=context.chat_address.chat_id,
        thread_id=context.chat_address.thread_id,
        user_id=context.user_id,
        command=Command(request.operation.name, request.raw_params).to_query_string(),
        **columns,
    )


async def _resume_deferred_reply(services: Services, deferred_reply: DeferredReply) -> None:
    context = build_chat_context(deferred_reply)
    command = Command.from_query_string(deferred_reply.command)
    if deferred_reply.expires_at:
        remaining_seconds = (deferred_reply.expires_at - services.store.clock()).total_seconds()
        command = command.merge_params({"wait": f"{max(round(remaining_seconds), 1)}s"})
    try:
        operation = command.operation
        request = OperationRequest(
            services, operation, context.credential, command.params, chat_address=context.chat_address
        )
        await request.prepare_resume()
        stored_result = deferred_reply.first_result
        initial_result = stored_result and operation.result.model_validate_json(stored_result)
    except Exception as error:
        error_fields = error_replies.to_reply_error(error).to_dict()
        await services.store.write(_fail_deferred_reply, context, error_fields)
    else:
        await wait_and_reply(context, request, initial_result)


def _fail_deferred_reply(tx: Transaction, context: ChatContext, error_fields: dict[str, str]) -> None:
    tx.delete_rows(DeferredReply, key=context.idempotency_key)
    if member := context.credential.find_member(tx):
        context.enqueue_reply(tx, "error", error_fields, recipient=member.name)
