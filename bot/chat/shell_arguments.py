"""Parse shell text typed in chat, and undo the smart punctuation that phone keyboards insert.

Options are recognized only around the shell command, so it keeps its own flags.
"""

import re
import shlex
from collections.abc import Mapping
from typing import Any

from crewboard.bot.operations.framework import ChatPosition, Operation, Parameter
from crewboard.bot.presentation import Command

_SMART_PUNCTUATION = re.compile(
    r"""
    (?P<literal>\\.|"(?:\\.|[^"\\])*"|'[^']*')
    | (?P<double>[“„”][^“”]*[”“]|«[^\s«»][^«»\n]*(?<!\s)»)
    | (?P<single>[‘’‚][^‘’]*[’‘])
    | (?P<unpaired>[—–…«»“”„‘’\u00a0])
    """,
    re.VERBOSE | re.DOTALL,
)
# Telegram's desktop app writes « and » for << and >>.
_ASCII_PUNCTUATION_TABLE = str.maketrans(
    {"—": "--", "–": "--", "…": "...", "«": "<<", "»": ">>", "\u00a0": " "}
    | dict.fromkeys("“”„", '"')
    | dict.fromkeys("‘’", "'")
)
_ASCII_QUOTE_TABLE = {code: text for code, text in _ASCII_PUNCTUATION_TABLE.items() if text in "\"'"}
_OPTION_DASH = re.compile(r"(?<!\S)[—–](?=[a-z])")

_OPTION_VALUE = r"""(?P<value>"[^"]*"|'[^']*'|\S+)"""
_LEADING_OPTION = re.compile(
    rf"\s*(?:(?P<flag>--?[a-z][\w-]*)(?:=|\s+)|(?P<label>[a-z][\w-]*):){_OPTION_VALUE}(?=\s|$)"
)
_TRAILING_OPTION = re.compile(rf"(?<=\s)(?P<label>[a-z][\w-]*):{_OPTION_VALUE}$")
_LABELLED_LINE = re.compile(r"(?P<label>[a-z][\w-]*):\s*(?P<value>\S.*)", re.IGNORECASE)


def normalize_punctuation(text: str) -> str:
    """Replace smart punctuation in `text` with ASCII.

    Straight quotes show that no substitution took place, so their content is unchanged.
    """

    def replace_match(match: re.Match[str]) -> str:
        if match["literal"] or match["unpaired"]:
            return match["literal"] or match["unpaired"].translate(_ASCII_PUNCTUATION_TABLE)
        quote = '"' if match["double"] else "'"
        # A dash inside quotes is free text and is kept, unless it starts an option.
        return quote + _OPTION_DASH.sub("--", match[0][1:-1]).translate(_ASCII_QUOTE_TABLE) + quote

    return _SMART_PUNCTUATION.sub(replace_match, text)


def find_shell_parameter(operation: Operation[Any, Any]) -> Parameter | None:
    """Return the parameter that takes the whole message as shell text, if there is one."""
    return next(
        (p for p in operation.parameters.values() if p.arg.shell and p.chat is ChatPosition.REST), None
    )


def parse_shell_command(
    operation: Operation[Any, Any], shell: Parameter, text: str, initial_params: Mapping[str, Any]
) -> Command:
    """Parse `text` as a shell command with options.

    Options precede the command, end its first line as `key:value`, or are the last lines of the message.
    """
    values = dict(initial_params)

    def consume_option(match: re.Match[str] | None) -> re.Match[str] | None:
        option = match and _find_matching_option(operation, match)
        if not (match and option) or (option is shell and not _is_quoted(match["value"])):
            return None
        value = match["value"][1:-1] if _is_quoted(match["value"]) else match["value"]
        values[option.name] = [*values.get(option.name, ()), value] if option.is_list else value
        return match

    rest = normalize_punctuation(text).strip()
    while option_match := consume_option(_LEADING_OPTION.match(rest)):
        rest = rest[option_match.end() :]
    lines = re.sub(rf"^(?:{shell.flag}|{shell.arg.short})(?:=|\s+)", "", rest.strip()).split("\n")
    while lines[1:] and consume_option(_LABELLED_LINE.fullmatch(lines[-1])):
        lines.pop()
    while (
        (option_match := _TRAILING_OPTION.search(lines[0]))
        and _has_balanced_quotes(lines[0][: option_match.start()])
        and consume_option(option_match)
    ):
        lines[0] = lines[0][: option_match.start()].rstrip()
    if command := "\n".join(lines).strip():
        # Text follows, so the quotes after --command belong to the shell, as in --command "./my script" now.
        prefix = f"{shlex.quote(values[shell.name])} " if shell.name in values else ""
        values[shell.name] = prefix + command
    return Command(operation.name, values)


def _find_matching_option(operation: Operation[Any, Any], match: re.Match[str]) -> Parameter | None:
    flag = match.groupdict().get("flag")
    name = (match["label"] or "").lower().replace("-", "_")
    for parameter in operation.parameters.values():
        if flag and flag in (parameter.flag, parameter.arg.short):
            return parameter
        # `npm run env:check` sets no variable.
        is_plausible = parameter.metavar != "KEY=VALUE" or "=" in match["value"]
        if name == parameter.name and is_plausible and not parameter.arg.shell:
            return parameter
    return None


def _is_quoted(value: str) -> bool:
    return len(value) > 1 and value[0] == value[-1] and value[0] in "\"'"


def _has_balanced_quotes(line: str) -> bool:
    """Return whether every quote in `line` is closed."""
    try:
        shlex.split(line)
    except ValueError:
        return False
    return True
