"""Parse a chat command's arguments. Quotes and flags are accepted but never required."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any
from zoneinfo import ZoneInfo

from crewboard.bot.chat.files import split_inline_file
from crewboard.bot.chat.shell_arguments import (
    find_shell_parameter,
    normalize_punctuation,
    parse_shell_command,
)
from crewboard.bot.operations.framework import ChatPosition, Operation, Parameter
from crewboard.bot.presentation import Command
from crewboard.models.core.datetimes import parse_timestamp
from crewboard.models.core.errors import InvalidInputError, quote_value

# Phone keyboards replace "--" with an em dash, and straight quotes with curly quotes.
_QUOTED = r"""["“„«][^"“”»]*["”“»]|['‘][^'‘’]*['’]"""
_TOKEN = re.compile(rf"(?:[\w—–-]+[:=])?(?:{_QUOTED})(?=\s|$)|\S+")
_FLAG = re.compile(r"(?:--|[—–]-?)(?P<name>[a-z][a-z_-]*)(?:=(?P<value>.*))?", re.IGNORECASE)
_LABEL = re.compile(r"(?P<name>[a-z][a-z_-]*):(?P<value>.*)", re.IGNORECASE)
_TIME_OF_DAY = re.compile(r"\d{1,2}:\d\d")
_BOOLEAN_LITERALS = ("yes", "no", "true", "false")


def parse_arguments(
    operation: Operation[Any, Any], text: str, initial_params: Mapping[str, Any] | None = None
) -> Command:
    """Parse `text` into a `Command` for `operation`.

    `initial_params` holds the values that a button or an earlier message has already supplied.
    """
    if shell_param := find_shell_parameter(operation):
        return parse_shell_command(operation, shell_param, text, initial_params or {})
    parser = _ArgumentParser(operation, dict(initial_params or {}))
    if operation.file_parameter:
        text, file_content = split_inline_file(text, parser.parse_label)
        if file_content:
            parser.values[operation.file_parameter.name] = file_content
    line, _, remaining_lines = text.partition("\n")
    # Labels and flags may come in either order.
    for consume in (
        parser.consume_labels,
        parser.consume_flags,
        parser.consume_labels,
        parser.consume_positionals,
    ):
        line = consume(line)
    if parser.parse_label(line) and not parser.expects_free_text:
        line, remaining_lines = "", f"{line}\n{remaining_lines}".rstrip()
    parser.consume_text(line, parser.consume_labelled_lines(remaining_lines))
    return Command(operation.name, parser.values)


@dataclass
class _ArgumentParser:
    """Each `consume_` step stores the values that it recognizes and returns the unparsed text."""

    operation: Operation[Any, Any]
    values: dict[str, Any]

    def consume_labels(self, line: str) -> str:
        """Consume the `key:value` tokens at the end of `line`."""
        tokens = list(_TOKEN.finditer(line))
        labels = []
        while trailing_label := self._parse_trailing_label([token[0] for token in tokens[-3:]]):
            parameter, value, length = trailing_label
            labels.append((parameter, value))
            del tokens[-length:]
        for parameter, value in reversed(labels):
            self._set_value(parameter, value)
        return line[: tokens[-1].end()] if tokens else ""

    def consume_flags(self, line: str) -> str:
        """Consume CLI-style flags. An unknown flag stays in the text, since evidence may mention --verbose."""
        tokens = list(_TOKEN.finditer(line))
        flags = [
            (index, *parsed_flag)
            for index, token in enumerate(tokens)
            if (parsed_flag := self._parse_flag(token[0]))
        ]
        end_indexes = [index for index, _, _ in flags[1:]] + [len(tokens)]
        remaining_text, offset = "", 0
        for (index, parameter, value), end in zip(flags, end_indexes, strict=False):
            consumed_tokens = tokens[index : index + 1]
            if value is None and not parameter.is_flag:
                consumed_tokens += self._select_value_tokens(parameter, tokens[index + 1 : end])
                value = line[consumed_tokens[1].start() : consumed_tokens[-1].end()]
            self._set_value(parameter, True if value is None else _strip_quotes(value))
            remaining_text += line[offset : consumed_tokens[0].start()].rstrip()
            offset = consumed_tokens[-1].end()
        return remaining_text + line[offset:]

    def consume_positionals(self, line: str) -> str:
        """Consume ids, names, and flags written as plain words, such as "approve"."""
        unfilled = [p for p in self._list_parameters_at(ChatPosition.WORD) if p.name not in self.values]
        for token in _TOKEN.finditer(line):
            option = self._find_option(token[0].rstrip(":,."))
            is_required_next = bool(unfilled) and unfilled[0].required
            if option and option.is_flag and not is_required_next and not self._is_in_free_text:
                self._set_value(option, True)
            elif label := self._parse_label_before_flag(token[0], line[token.end() :]):
                self._set_value(label[0], _strip_quotes(label[1]))
            elif unfilled and not self.parse_label(token[0]):
                parameter = unfilled[0] if unfilled[0].is_list else unfilled.pop(0)
                self._set_value(parameter, _strip_quotes(token[0]))
            else:
                return line[token.start() :]
        return ""

    def consume_labelled_lines(self, remaining_lines: str) -> str:
        """Consume the lines of `remaining_lines` that have the form `key: rest of the line`."""
        has_body = bool(self._list_parameters_at(ChatPosition.BODY, ChatPosition.REST))
        body: list[str] = []
        multiline_parameter: Parameter | None = None
        for line in remaining_lines.split("\n"):
            label = self.parse_label(line)
            if label is None or (has_body and _is_heading(*label)):
                if multiline_parameter:
                    self.values[multiline_parameter.name] += f"\n{line}"
                else:
                    body.append(line)
                continue
            parameter, value = label
            multiline_parameter = None
            if parameter.chat in (ChatPosition.BODY, ChatPosition.REST):
                body.append(value)
            else:
                self._set_value(parameter, _strip_quotes(value))
                # The following lines are the value of an empty label, or of any label if the command has no body.
                if _is_multiline(parameter) and not (has_body and value):
                    multiline_parameter = parameter
        return "\n".join(body).strip("\n")

    def consume_text(self, line: str, body: str) -> None:
        line = _strip_quotes(line.strip())
        if self._list_parameters_at(ChatPosition.REST):
            self._append_text(ChatPosition.REST, f"{line}\n{body}".strip())
            return
        if not line and any(p.name not in self.values for p in self._list_parameters_at(ChatPosition.LINE)):
            line, _, body = body.partition("\n")
        self._append_text(ChatPosition.LINE, line)
        self._append_text(ChatPosition.BODY, body)

    @property
    def expects_free_text(self) -> bool:
        """Whether a first line such as "plan: ..." is free text instead of an option."""
        return self.operation.has_title or bool(self._list_parameters_at(ChatPosition.REST))

    def parse_label(self, text: str) -> tuple[Parameter, str] | None:
        match = _LABEL.fullmatch(text)
        parameter = match and self._find_option(match["name"])
        return (parameter, match["value"].strip()) if match and parameter else None

    @property
    def _is_in_free_text(self) -> bool:
        # A title may start with "now", and the note of a rejection with "approve".
        has_flag = any(self.values.get(p.name) for p in self.operation.parameters.values() if p.is_flag)
        return self.operation.has_title or (self.expects_free_text and has_flag)

    def _parse_trailing_label(self, words: list[str]) -> tuple[Parameter, str, int] | None:
        """Return the option at the end of `words`, its value, and the number of words that it uses."""
        for start, word in enumerate(words):
            due = word.lower() == "due:" and self._find_option("due")
            value = " ".join(words[start + 1 :])
            if due and _is_time_expression(value):
                return due, value, len(words) - start
        words = words[-2:]
        if len(words) == 2 and (label := self.parse_label(words[0])):
            parameter, value = label
            # Phone keyboards insert a space after a colon. Removing it is safe if the value is a known choice.
            if not value and words[1].lower() in parameter.choices:
                return parameter, words[1], 2
            if value and parameter.is_free_text and _TIME_OF_DAY.fullmatch(words[1]):
                return parameter, f"{value} {words[1]}", 2
        label = self.parse_label(words[-1]) if words else None
        return (label[0], _strip_quotes(label[1]), 1) if label and label[1] else None

    def _parse_label_before_flag(self, word: str, rest: str) -> tuple[Parameter, str] | None:
        """Parse `word` as a label if a flag follows: in "status:failed force", "force" is not in the value."""
        label = self.parse_label(word)
        following = _TOKEN.search(rest)
        flag = following and self._find_option(following[0])
        is_one_word = label and label[1] and not label[0].is_free_text and not self.expects_free_text
        return label if is_one_word and flag and flag.is_flag else None

    def _parse_flag(self, word: str) -> tuple[Parameter, str | None] | None:
        match = _FLAG.fullmatch(word)
        parameter = match and self._find_option(match["name"])
        return (parameter, match["value"]) if match and parameter else None

    def _select_value_tokens(
        self, parameter: Parameter, following: list[re.Match[str]]
    ) -> list[re.Match[str]]:
        """Return one word or quoted string or, for unquoted free text, all tokens up to the next flag."""
        if not following:
            raise self._build_usage_error(f"The option {parameter.name} needs a value.")
        is_quoted = re.fullmatch(_QUOTED, following[0][0])
        return following if parameter.is_free_text and not is_quoted else following[:1]

    def _find_option(self, name: str) -> Parameter | None:
        name = name.lower().replace("-", "_")
        parameters = self.operation.parameters
        parameter = parameters.get(name) or parameters.get(name.removesuffix("s"))
        return parameter if parameter and not parameter.arg.positional else None

    def _list_parameters_at(self, *positions: ChatPosition) -> list[Parameter]:
        return [parameter for parameter in self.operation.parameters.values() if parameter.chat in positions]

    def _set_value(self, parameter: Parameter, value: Any) -> None:
        value = normalize_punctuation(value) if parameter.arg.shell else value
        if parameter.is_list:
            existing = self.values.get(parameter.name, [])
            self.values[parameter.name] = [*(existing if isinstance(existing, list) else [existing]), value]
        elif self.values.setdefault(parameter.name, value) != value:
            raise self._build_usage_error(f"The option {parameter.name} is given twice.")

    def _append_text(self, position: ChatPosition, text: str) -> None:
        if not text.strip():
            return
        if not self._list_parameters_at(position):
            raise self._build_usage_error(f"Unexpected argument {quote_value(text.strip())}.")
        name = self._list_parameters_at(position)[0].name
        self.values[name] = f"{self.values[name]}\n{text}" if name in self.values else text

    def _build_usage_error(self, message: str) -> InvalidInputError:
        return InvalidInputError(message, f"`help {self.operation.name}` shows the usage.")


def _is_heading(parameter: Parameter, value: str) -> bool:
    """Return whether the line belongs to the surrounding text, as "Now: the tests" and "Options:" do."""
    if parameter.is_flag:
        return value.lower() not in _BOOLEAN_LITERALS
    return not value and not _is_multiline(parameter)


def _is_time_expression(text: str) -> bool:
    """Return whether `text` parses as a time. Only syntax matters, so the date and zone are arbitrary."""
    try:
        return bool(parse_timestamp(text, datetime(2000, 1, 1, tzinfo=UTC), ZoneInfo("UTC")))
    except ValueError:
        return False


def _is_multiline(parameter: Parameter) -> bool:
    return parameter.is_free_text and not parameter.is_list


def _strip_quotes(text: str) -> str:
    return text[1:-1] if re.fullmatch(_QUOTED, text) else text
