"""A rendered message, and the functions with which its template adds buttons, a prompt or a log file."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from crewboard.bot.presentation.command_links import Command
from crewboard.bot.presentation.filters import to_single_line, truncate_text
from crewboard.models.core.enums import Role

_MAX_LABEL_LENGTH = 48
_MAX_BUTTON_ROWS = 30


class ButtonAction(StrEnum):
    """What happens to the message when a button's command succeeds."""

    # The reply replaces the message.
    REPLACE = "="
    # Like REPLACE, and the press also counts as a person's confirmation.
    CONFIRM = "!"
    # The message's buttons for that task are removed, and the reply is a new message.
    REMOVE = "-"
    KEEP = "+"


@dataclass(frozen=True)
class Button:
    label: str
    command: Command
    action: ButtonAction

    @property
    def data(self) -> str:
        return self.action + self.command.to_query_string()


@dataclass(frozen=True)
class LogFile:
    """A job log to send as a file. It is read at send time, so the outbox stores only the job's name."""

    job: str
    only_try: int | None
    timestamps: bool


@dataclass
class Message:
    reader_role: Role | None
    html: str = ""
    rows: list[list[Button]] = field(default_factory=list)
    # The command that a reply completes, and the parameter that the reply's text fills.
    reply_command: Command | None = None
    reply_field: str = ""
    # Open the reader's reply field immediately.
    is_prompt: bool = False
    log_file: LogFile | None = None


_current_message: ContextVar[Message] = ContextVar("message")


@contextmanager
def collect_message(reader_role: Role | None) -> Iterator[Message]:
    message = Message(reader_role)
    token = _current_message.set(message)
    try:
        yield message
    finally:
        _current_message.reset(token)


def create_button(
    label: str, name: str, params: Mapping[str, Any] | None = None, /, **extra_params: Any
) -> Button | None:
    """Return a button for the command `name`, or None if the reader's role may not use it.

    A keyword such as `on_press="remove"` selects the `ButtonAction`.
    """
    action_name = extra_params.pop("on_press", None)
    command = Command(name, {**(params or {}), **extra_params})
    if not has_reader_role(command.operation.role):
        return None
    default_action = ButtonAction.REPLACE if command.operation.writes else ButtonAction.KEEP
    label = truncate_text(to_single_line(label), _MAX_LABEL_LENGTH) or "…"
    return Button(label, command, ButtonAction[action_name.upper()] if action_name else default_action)


def has_reader_role(role: str) -> bool:
    """Return whether the reader has `role` or a higher one. The team, as a reader, has every role."""
    reader_role = _current_message.get().reader_role
    return reader_role is None or reader_role.has_permissions_of(Role(role))


def add_button_row(*buttons: Button | None) -> None:
    rows = _current_message.get().rows
    if visible_buttons := [button for button in buttons if button]:
        rows.append(visible_buttons)
    del rows[_MAX_BUTTON_ROWS:]


def attach_log(job: str, only_try: int | None = None, timestamps: bool = False) -> None:
    _current_message.get().log_file = LogFile(job, only_try, timestamps)


def set_reply_command(
    reply_field: str, name: str, params: Mapping[str, Any], *, prompt: bool = False
) -> None:
    message = _current_message.get()
    message.reply_command = Command(name, params)
    message.reply_field = reply_field
    message.is_prompt = prompt
