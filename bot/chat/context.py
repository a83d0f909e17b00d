"""The context of one chat message or button callback, and the replies written in its transaction."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from crewboard.bot.chat.files import Attachment
from crewboard.bot.presentation import ButtonAction, Command
from crewboard.models.members.auth import Credential
from crewboard.models.messages import chats, outbox
from crewboard.models.messages.outbox import ChatAddress
from crewboard.models.store import Transaction
from crewboard.models.system import events
from crewboard.models.tables.messages import DeliveryMode, MessagePurpose


@dataclass(frozen=True)
class ButtonCallback:
    action: ButtonAction
    command: Command

    def has_same_target(self, data: str) -> bool:
        """Return whether the button with callback `data` targets the same object as this one."""
        other_command = Command.from_query_string(data[1:])
        return bool(
            other_command.params.get("id", other_command) == self.command.params.get("id", self.command)
        )


@dataclass(frozen=True)
class ChatContext:
    # The idempotency record commits in the same transaction as the changes and the reply.
    idempotency_key: str
    credential: Credential
    chat_address: ChatAddress
    # The user's message, or the bot's message whose button was pressed.
    message_id: int | None
    user_id: int | None = None
    callback: ButtonCallback | None = None
    # Attached to the message, or to the message that it replies to.
    document: Attachment | None = None

    def mark_handled(self, tx: Transaction) -> None:
        events.save_idempotency_record(tx, self.idempotency_key)

    def send_reply(self, tx: Transaction, template: str, data: Mapping[str, Any], **columns: Any) -> None:
        """Reply, and apply the pressed button's `ButtonAction`, if any, to its message."""
        if self.callback is None or self.message_id is None or self.callback.action is ButtonAction.KEEP:
            self.send_new_reply(tx, template, data, **columns)
        elif self.callback.action is ButtonAction.REMOVE:
            remaining_keyboard = chats.remove_buttons(
                tx, self.chat_address.chat_id, self.message_id, self.callback.has_same_target
            )
            if remaining_keyboard is not None:
                self._set_keyboard(tx, remaining_keyboard)
            self.send_new_reply(tx, template, data, **columns)
        elif outbox.was_updated_in_transaction(tx, self.chat_address.chat_id, self.message_id):
            self.mark_handled(tx)
        else:
            self.mark_handled(tx)
            chats.reset_message(tx, self.chat_address.chat_id, self.message_id)
            self.enqueue_reply(
                tx, template, data, delivery=DeliveryMode.UPDATE, message_id=self.message_id, **columns
            )

    def send_prompt(
        self, tx: Transaction, prompt: Mapping[str, Any], *, has_buttons: bool, recipient: str
    ) -> None:
        """Prompt for a missing value. A prompt that was answered with a button is replaced by the next one."""
        if not (self.callback and chats.is_prompt(tx, self.chat_address.chat_id, self.message_id)):
            self.send_new_reply(tx, "prompt", prompt, recipient=recipient)
        elif has_buttons:
            self.send_reply(tx, "prompt", prompt, recipient=recipient)
        else:
            # Only a new message can open the reply field.
            self._set_keyboard(tx, [])
            self.send_new_reply(tx, "prompt", prompt, recipient=recipient)

    def send_new_reply(self, tx: Transaction, template: str, data: Mapping[str, Any], **columns: Any) -> None:
        """Reply in a new message. In a group, the reply quotes the original message."""
        self.mark_handled(tx)
        quoted_id = None if self.chat_address.is_private else self.message_id
        self.enqueue_reply(tx, template, data, message_id=quoted_id, **columns)

    def enqueue_reply(
        self, tx: Transaction, /, template: str, data: Mapping[str, Any], **columns: Any
    ) -> None:
        outbox.enqueue_message(tx, self.chat_address, MessagePurpose.REPLY, template, data, **columns)

    def _set_keyboard(self, tx: Transaction, keyboard: chats.Keyboard) -> None:
        self.enqueue_reply(
            tx, "", {"keyboard": keyboard}, delivery=DeliveryMode.BUTTONS, message_id=self.message_id
        )
