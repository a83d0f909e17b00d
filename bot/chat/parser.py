"""Resolve the operation that a message names. `arguments` parses the rest of the message."""

import re
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from crewboard.bot.chat.arguments import parse_arguments
from crewboard.bot.chat.shell_arguments import find_shell_parameter
from crewboard.bot.operations import get_catalog
from crewboard.bot.operations.framework import Interface, Operation
from crewboard.bot.presentation import Command
from crewboard.models.core.errors import NotFoundError, quote_value

_COMMAND = re.compile(r"/(?P<name>\w+)(?:@(?P<bot>\w+))?(?P<rest>.*)", re.DOTALL)


@dataclass(frozen=True)
class ParsedCommand:
    """A message that starts with a slash, split at the end of its command."""

    name: str
    bot_username: str | None
    argument_text: str

    @classmethod
    def from_text(cls, text: str) -> ParsedCommand | None:
        match = _COMMAND.fullmatch(text.strip().replace("\r\n", "\n"))
        return cls(match["name"].lower(), match["bot"], match["rest"]) if match else None

    @property
    def text(self) -> str:
        """The command with underscores expanded: `/claim_12` is `claim 12`."""
        return self.name.replace("_", " ") + self.argument_text

    @property
    def first_word(self) -> str:
        return self.name.partition("_")[0]


def resolve_command(parsed: ParsedCommand) -> Command | None:
    """Return the command that `parsed` names, or None if it names no operation."""
    operations_by_alias = _get_operations_by_alias()
    candidates = [alias for alias in operations_by_alias if alias.split()[0] == parsed.first_word]
    for alias in sorted(candidates, key=len, reverse=True):
        pattern = r"[^\S\n]+".join(word.replace("--", "(?:--|[—–])") for word in alias.split())
        if match := re.match(rf"{pattern}(?![\w-])", parsed.text, re.IGNORECASE):
            operation = operations_by_alias[alias]
            expanded_arguments = _expand_underscore_arguments(operation, parsed.name[match.end() + 1 :])
            return parse_arguments(
                operation, expanded_arguments + parsed.text[max(match.end(), len(parsed.name)) :]
            )
    # `/job make test` needs no subcommand.
    shell_operation = next(filter(find_shell_parameter, list_subcommands(parsed.name)), None)
    if shell_operation and parsed.argument_text:
        return parse_arguments(shell_operation, parsed.argument_text)
    return None


def list_subcommands(name: str) -> list[Operation[Any, Any]]:
    """Return the operations whose first word is `name`, such as "member"."""
    return [op for op in get_catalog(Interface.CHAT).values() if op.name.startswith(f"{name} ")]


def build_unknown_command_error(parsed: ParsedCommand) -> NotFoundError:
    has_subcommands = bool(list_subcommands(parsed.first_word))
    command_name = " ".join(parsed.text.split()[: 1 + has_subcommands])
    suggestion = "".join(
        f"Did you mean `{_get_operations_by_alias()[name].name}`? "
        for name in get_close_matches(command_name[:80], _get_operations_by_alias(), 1, 0.75)
    )
    list_hint = (
        f"`{parsed.first_word}` lists its subcommands." if has_subcommands else "`help` lists your commands."
    )
    return NotFoundError(f"There is no command {quote_value(command_name)}.", suggestion + list_hint)


def _get_operations_by_alias() -> dict[str, Operation[Any, Any]]:
    return {name: op for op in get_catalog(Interface.CHAT).values() for name in (op.name, *op.aliases)}


def _expand_underscore_arguments(operation: Operation[Any, Any], link_arguments: str) -> str:
    """Expand `link_arguments` into arguments.

    A command link sends only one word, so `/list_status_in_progress` means `/list --status in_progress`.
    """
    options = [p for p in operation.parameters.values() if not p.arg.positional]
    words: list[str] = []
    rest = f"{link_arguments}_" if link_arguments else ""
    while rest:
        matching_options = [option for option in options if rest.startswith(f"{option.name}_")]
        choices: tuple[str, ...] = ()
        if option := max(matching_options, key=lambda option: len(option.name), default=None):
            words.append(option.flag)
            rest = rest.removeprefix(f"{option.name}_")
            choices = option.choices
        if not (option and option.is_flag):
            word = next((word for word in choices if rest.startswith(f"{word}_")), rest.partition("_")[0])
            words.append(word)
            rest = rest[len(word) + 1 :]
    return " ".join(words)
