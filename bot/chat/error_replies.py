"""Chat replies for commands that cannot run: a prompt for more input, or an error message."""

from collections.abc import Sequence
from typing import Any

from crewboard.bot.chat.context import ChatContext
from crewboard.bot.operations.framework import Operation
from crewboard.bot.operations.framework.parameters import remove_secret_params
from crewboard.bot.operations.framework.request import to_crewboard_error
from crewboard.bot.presentation import Command
from crewboard.bot.presentation.command_links import format_chat_hint
from crewboard.bot.presentation.filters import strip_markup, truncate_text
from crewboard.models.core.enums import Role
from crewboard.models.core.errors import (
    ConfirmationRequiredError,
    CrewboardError,
    MissingInputError,
    PersistenceError,
    SelfVerifyError,
    ShuttingDownError,
)
from crewboard.models.members import rate_limits
from crewboard.models.messages import outbox
from crewboard.models.store import Transaction
from crewboard.models.system import events

_NON_MEMBER_ALERT = "This board is private. Ask its owner for an invitation."
# Telegram's limit for the text of `answerCallbackQuery`.
_MAX_ALERT_LENGTH = 200


def to_reply_error(error: Exception) -> CrewboardError:
    """Convert `error` to a user-facing error. Re-raise it if it prevents storing a reply."""
    if isinstance(error, PersistenceError | ShuttingDownError):
        raise error
    return to_crewboard_error(error, "A chat command")


def reply_with_error(
    tx: Transaction, context: ChatContext, command: Command | None, error: CrewboardError
) -> str | None:
    """Reply with a prompt or an error message. For a rejected button callback, return the alert text."""
    if events.has_idempotency_record(tx, context.idempotency_key):
        return None
    member = context.credential.find_member(tx)
    if member is None:
        return reject_non_member(tx, context)
    # A prompt or a button would have to store the secret, so such a command is rejected instead.
    if command and remove_secret_params(command.params, command.operation.parameters) != command.params:
        command = None
    data: dict[str, Any] = error.to_dict() | {"command": command, "me": member.name}
    may_override = command and "override" in command.operation.parameters and member.role is Role.OWNER
    if command and isinstance(error, MissingInputError):
        data |= {"question": error.question, "field": error.field, "choices": error.choices}
        data["mention"] = None if context.chat_address.is_private else context.user_id
        context.send_prompt(tx, data, has_buttons=bool(error.choices), recipient=member.name)
    elif command and isinstance(error, ConfirmationRequiredError):
        context.send_new_reply(tx, "confirm", data, recipient=member.name)
    elif may_override and isinstance(error, SelfVerifyError):
        context.send_new_reply(tx, "self_verify", data, recipient=member.name)
    elif context.callback:
        context.mark_handled(tx)
        return _format_alert(error)
    else:
        context.send_new_reply(tx, "error", data, recipient=member.name)
    return None


def build_reprompt_error(error: CrewboardError, field: str) -> MissingInputError:
    return MissingInputError(error.message, error.hint, question=_format_plain_text(error), field=field)


def reply_with_subcommands(
    tx: Transaction, context: ChatContext, subcommands: Sequence[Operation[Any, Any]]
) -> None:
    if member := context.credential.find_member(tx):
        allowed = [
            {"name": op.name, "summary": op.summary}
            for op in subcommands
            if member.role.has_permissions_of(op.role)
        ]
        context.send_new_reply(tx, "subcommands", {"commands": allowed}, recipient=member.name)
    else:
        reject_non_member(tx, context)


def reject_non_member(tx: Transaction, context: ChatContext, template: str = "non_member") -> str | None:
    """Tell a non-member only how to request access. Replies are rate-limited to protect the outbox."""
    if context.callback:
        context.mark_handled(tx)
        return _NON_MEMBER_ALERT
    chat_id = context.chat_address.chat_id
    is_duplicate = outbox.has_pending_message(tx, chat_id, template)
    if is_duplicate or not rate_limits.try_acquire_non_member_reply(tx, chat_id):
        context.mark_handled(tx)
    else:
        context.send_new_reply(tx, template, {})
    return None


def _format_plain_text(error: CrewboardError) -> str:
    return f"{error.message}\n{strip_markup(format_chat_hint(error.hint))}"


def _format_alert(error: CrewboardError) -> str:
    full_text = _format_plain_text(error)
    if len(full_text) <= _MAX_ALERT_LENGTH:
        return full_text
    return truncate_text(error.message, _MAX_ALERT_LENGTH)
