"""Format a command for each medium: callback data, a chat link, a CLI command line, or web markup.

Hints quote commands in CLI syntax, between backticks.
"""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qs, urlencode

from markupsafe import Markup

from crewboard.bot.operations import find_operation, get_catalog
from crewboard.bot.operations.framework import ChatPosition, Interface, Operation
from crewboard.bot.presentation.filters import escape_for_chat

QUOTED_COMMAND = re.compile(r"`([^`]+)`")

_PLAIN_WORD = re.compile(r"[a-z0-9]+")
_MAX_COMMAND_LINK_LENGTH = 64

# User text that would match a command or URL here is already in <code>: see `escape_for_chat`.
_LINKIFY_TOKEN = re.compile(
    r"<(?P<inert>code|pre|a)\b.*?</(?P=inert)>|<[^>]*>"
    r"|(?P<url>\bhttps?://(?:[\w./?#=%~+:-]|&amp;)*[\w/])|(?<![\w/])(?P<command>/[a-z][a-z0-9_]*)\b",
    re.DOTALL,
)
# In HTML a block element ends its own line and has a margin.
_BLOCK_END = re.compile(r"(</(?:pre|blockquote)>)\n+")


@dataclass(frozen=True)
class Command:
    name: str
    params: Mapping[str, Any]

    @classmethod
    def from_query_string(cls, text: str) -> Command:
        name, _, query = text.partition("?")
        return cls(name, flatten_query(parse_qs(query)))

    def to_query_string(self) -> str:
        query = {
            name: 1 if value is True else value for name, value in self.params.items() if value is not None
        }
        return f"{self.name}?{urlencode(query, doseq=True)}"

    @property
    def operation(self) -> Operation[Any, Any]:
        return get_catalog()[self.name]

    def merge_params(self, params: Mapping[str, Any]) -> Command:
        return Command(self.name, {**self.params, **params})

    def to_command_line(self) -> str | None:
        """Return the CLI command line, with a placeholder for each missing required parameter."""
        if not self.operation.interfaces & Interface.HTTP:
            return None
        words = ["crewboard", *self.name.split()]
        for name, parameter in self.operation.parameters.items():
            value = self.params.get(name, parameter.metavar if parameter.required else None)
            if value is None:
                continue
            for item in value if isinstance(value, list) else [value]:
                if not parameter.arg.positional:
                    words.append(parameter.flag)
                if not parameter.is_flag:
                    words.append(str(item))
        return shlex.join(words)


def flatten_query(query: Mapping[str, list[str]]) -> dict[str, Any]:
    return {name: values[0] if len(values) == 1 else values for name, values in query.items()}


def format_terminal_command(line: str) -> Markup:
    return Markup("`crewboard {}`").format(line)


def format_terminal_hint(hint: str) -> str:
    return QUOTED_COMMAND.sub(r"`crewboard \1`", hint)


def format_chat_command(line: str) -> Markup:
    """Format `line` as a command link if possible, or else as code to copy."""
    operation = find_operation(line)
    if operation is None or not operation.interfaces & Interface.CHAT:
        is_command_group = any(name.startswith(f"{line} ") for name in get_catalog(Interface.CHAT))
        return Markup("/{}" if is_command_group else "<code>crewboard {}</code>").format(line)
    # Chat has no file paths. If the argument is omitted, the bot prompts for the file.
    file_metavars = {p.metavar for p in operation.parameters.values() if p.chat is ChatPosition.FILE}
    words = [word for word in line.removeprefix(operation.name).split() if word not in file_metavars]
    if link := _build_command_link(operation, words):
        return Markup("/{}").format(link)
    chat_line = " ".join([operation.name, *_to_chat_arguments(operation, words)])
    return Markup("<code>/{}</code>").format(chat_line)


def format_chat_hint(hint: str) -> Markup:
    parts = QUOTED_COMMAND.split(hint)
    return Markup().join(
        format_chat_command(part) if index % 2 else escape_for_chat(part) for index, part in enumerate(parts)
    )


def linkify_chat_html(chat_html: str) -> Markup:
    """Make commands and URLs clickable on the web page. Telegram detects them without markup."""

    def linkify_match(match: re.Match[str]) -> str:
        if match["command"]:
            return f'<button type="button" class="command" data-say="{match[0]}">{match[0]}</button>'
        return f'<a href="{match[0]}" rel="noreferrer">{match[0]}</a>' if match["url"] else match[0]

    return Markup(_BLOCK_END.sub(r"\1", _LINKIFY_TOKEN.sub(linkify_match, chat_html)))


def format_web_hint(hint: str) -> Markup:
    parts = QUOTED_COMMAND.split(hint)
    return Markup().join(
        Markup("<code>crewboard {}</code>").format(part) if index % 2 else part
        for index, part in enumerate(parts)
    )


def _build_command_link(operation: Operation[Any, Any], words: list[str]) -> str | None:
    """Convert `list --status review` to `list_status_review`. Return None if the result is ambiguous."""
    options = {p.flag: p for p in operation.parameters.values() if not p.arg.positional}
    link_words = operation.name.split()
    pending_option = None
    for word in words:
        if pending_option is None and (option := options.get(word)):
            link_words.append(option.name)
            pending_option = None if option.is_flag else option
            continue
        is_choice = pending_option and word in pending_option.choices and "-" not in word
        looks_like_option = pending_option is None and f"--{word}" in options
        if not (is_choice or _PLAIN_WORD.fullmatch(word)) or looks_like_option:
            return None
        link_words.append(word)
        pending_option = None
    link = "_".join(link_words)
    return link if len(link) <= _MAX_COMMAND_LINK_LENGTH else None


def _to_chat_arguments(operation: Operation[Any, Any], words: list[str]) -> list[str]:
    """Convert `verify 1 --reject --note TEXT` to `verify 1 reject TEXT`, and `--story 3` to a final `story:3`."""
    options = {parameter.flag: parameter for parameter in operation.parameters.values()}
    positional_words, labelled_words = [], []
    remaining = iter(words)
    for word in remaining:
        option = options.get(word)
        if option is None:
            positional_words.append(word)
        elif option.is_flag:
            positional_words.append(operation.format_chat_usage(option))
        elif option.chat in (None, ChatPosition.BODY):
            labelled_words.append(f"{option.name}:{next(remaining, '')}")
    return positional_words + labelled_words
