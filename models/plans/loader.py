"""Loads YAML or JSON into plain lists, mappings and strings, with no number or boolean coercion."""

import json
import re
import textwrap
from collections.abc import Iterable, Iterator
from typing import Any

lazy import yaml

from crewboard.models.core.errors import InputTooLargeError, InvalidInputError, quote_value
from crewboard.models.core.field_types import MAX_FILE_BYTES

MAX_DEPTH = 10
# Limits on the size of a document after alias expansion.
MAX_VALUES = 100_000
MAX_CHARACTERS = 4 * MAX_FILE_BYTES

_CODE_FENCE_PATTERN = re.compile(r"\s*```\w*\n(.*)```\s*", re.DOTALL)
# Chat apps and web pages indent text with non-breaking spaces.
_INDENT_PATTERN = re.compile(r"^[ \u00a0]*+(?:-[ \u00a0]++)?(?:\w++:[ \u00a0]++)?", re.MULTILINE)
_TASK_ID_AS_COMMENT_PATTERN = re.compile(r"(?:\bafter:|^\s*-)\s+#\d+\b", re.IGNORECASE)
_JSON_START_PATTERN = re.compile(r'\s*+\{\s*+"')
_JSON_STRING_REGEX = r'(?P<string>"(?:\\.|[^"\\\n])*+"?)'
_COMMENT_PATTERN = re.compile(rf"{_JSON_STRING_REGEX}|(?://|#)[^\n]*+|/\*(?s:.)*?(?:\*/|\Z)")
_TRAILING_COMMA_PATTERN = re.compile(rf"{_JSON_STRING_REGEX}|,(?=\s*+[\]}}])")
_QUOTING_HINT = (
    "Put quotes around a value that contains “: ” or “ #”, or that starts with one of * & ! [ { @ %."
)


def load_document(text: str) -> Any:
    if len(text.encode(errors="replace")) > MAX_FILE_BYTES:
        raise InputTooLargeError(
            f"The plan is larger than the limit of {MAX_FILE_BYTES >> 20} MiB.",
            "Split it into several plans.",
        )
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    if fence_match := _CODE_FENCE_PATTERN.fullmatch(text):
        text = textwrap.dedent(fence_match[1])
    # JSON is almost a subset of YAML, but may be indented with tabs and may contain escaped surrogate pairs.
    json_error = None
    try:
        return json.loads(
            _strip_json_extensions(text), object_pairs_hook=_build_mapping, parse_int=str, parse_float=str
        )
    except json.JSONDecodeError as error:
        json_error = _build_json_error(text, error) if _JSON_START_PATTERN.match(error.doc) else None
    except RecursionError:
        raise _build_depth_error("The plan") from None
    # YAML would parse a `//` or `/* */` comment as part of a value.
    if json_error and any(match[0].startswith("/") for match in _COMMENT_PATTERN.finditer(text)):
        raise json_error
    text = _INDENT_PATTERN.sub(lambda indent: indent[0].replace("\u00a0", " "), text)
    return _YamlLoader(text).parse_document(json_error)


def _build_depth_error(subject: str) -> InvalidInputError:
    return InvalidInputError(
        f"{subject} is nested more than {MAX_DEPTH} deep.",
        "A slice's field is a string or a list of strings.",
    )


def _build_json_error(text: str, error: json.JSONDecodeError) -> InvalidInputError:
    location = _format_location(text.split("\n"), error.lineno - 1)
    return InvalidInputError(
        f"The plan is not JSON. {location}: {error.msg.removesuffix(' at')}.",
        "Look for a missing comma, quote or bracket, there or at the end of the line before.",
    )


def _format_location(lines: list[str], index: int) -> str:
    line = "".join(lines[index : index + 1]).strip()
    return f"Line {index + 1}, {quote_value(line)}" if line else f"Line {index + 1}"


def _strip_json_extensions(text: str) -> str:
    """Remove the comments and trailing commas that editors allow in JSON, preserving line numbers."""
    for pattern in (_COMMENT_PATTERN, _TRAILING_COMMA_PATTERN):
        text = pattern.sub(lambda match: match["string"] or " " + "\n" * match[0].count("\n"), text)
    return text


def _build_mapping(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        _add_unique_key(mapping, key, value, "")
    return mapping


def _add_unique_key(mapping: dict[str, Any], key: str, value: Any, location: str) -> None:
    # Keys are case-insensitive because phone keyboards capitalize the start of each line.
    if key.lower() in mapping:
        raise InvalidInputError(
            f"The plan has a duplicate key{location}: {quote_value(key)} is given twice.",
            "Keep one. Several values go in a list, and each slice starts with a dash.",
        )
    mapping[key.lower()] = value


class _YamlLoader:
    """Builds values from parser events, so that parsing stops as soon as a limit is exceeded."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._lines = text.split("\n")
        self._events: Iterator[Any] = iter(())
        # Maps an anchor to its value, its expanded value count and its expanded character count.
        self._anchors: dict[str, tuple[Any, int, int]] = {}
        self._value_count = self._character_count = 0

    def parse_document(self, preferred_error: InvalidInputError | None) -> Any:
        try:
            self._events = yaml.parse(self._text.encode(errors="replace"), yaml.CBaseLoader)
            documents = [
                self._parse_value(event, 0) for event in self._events if isinstance(event, yaml.NodeEvent)
            ]
        except yaml.MarkedYAMLError as error:
            raise preferred_error or self._build_syntax_error(error) from None
        except yaml.YAMLError:
            raise InvalidInputError(
                "The plan contains control characters.", "Save it as plain text, in UTF-8."
            ) from None
        documents = [document for document in documents if document is not None]
        if len(documents) > 1:
            raise InvalidInputError(
                f"The file contains {len(documents)} documents.", "Give each plan a file of its own."
            )
        return documents[0] if documents else None

    def _parse_value(self, event: Any, depth: int) -> Any:
        line_number = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                alias = quote_value(f"*{event.anchor}")
                raise InvalidInputError(
                    f"Line {line_number} has the alias {alias}, which no earlier anchor defines.",
                    _QUOTING_HINT,
                )
            value, *size = self._anchors[str(event.anchor)]
            self._add_size(*size)
            return value
        # YAML would drop the "!" of `run: ! grep x`, which inverts the command's result.
        if event.tag:
            raise InvalidInputError(
                f"Line {line_number} has a YAML tag: a value starts with “!”.", _QUOTING_HINT
            )
        if depth > MAX_DEPTH:
            raise _build_depth_error(f"Line {line_number}")
        value_count, character_count = self._value_count, self._character_count
        self._add_size(1, len(getattr(event, "value", "")))
        if isinstance(event, yaml.ScalarEvent):
            value = self._parse_scalar(event, line_number)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._parse_value(item, depth + 1) for item in self._iter_collection_events()]
        else:
            value = self._parse_mapping(depth)
        if event.anchor:
            self._anchors[event.anchor] = (
                value,
                self._value_count - value_count,
                self._character_count - character_count,
            )
        return value

    def _parse_scalar(self, event: Any, line_number: int) -> str | None:
        if event.style or event.value not in ("", "~", "null"):
            return str(event.value)
        line = "".join(self._lines[line_number - 1 : line_number])
        if not event.value and _TASK_ID_AS_COMMENT_PATTERN.search(line):
            raise InvalidInputError(
                f"On line {line_number}, YAML takes the task's number for a comment.", 'Write it like "#12".'
            )
        return None

    def _parse_mapping(self, depth: int) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for event in self._iter_collection_events():
            location = f" on line {event.start_mark.line + 1}"
            if not isinstance(key := self._parse_value(event, depth + 1), str):
                raise InvalidInputError(f"The key{location} is not a string.", _QUOTING_HINT)
            _add_unique_key(fields, key, self._parse_value(next(self._events), depth + 1), location)
        merge_sources = fields.pop("<<", [])
        for defaults in merge_sources if isinstance(merge_sources, list) else [merge_sources]:
            if not isinstance(defaults, dict):
                raise InvalidInputError(
                    "A “<<” is followed by a value that is not a mapping.", "Write “<<: *name”."
                )
            fields = defaults | fields
        return fields

    def _iter_collection_events(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _add_size(self, value_count: int, character_count: int) -> None:
        self._value_count += value_count
        self._character_count += character_count
        if self._value_count > MAX_VALUES or self._character_count > MAX_CHARACTERS:
            raise InputTooLargeError(
                f"With its aliases expanded, the plan exceeds the limit of {MAX_VALUES:,} values "
                f"or {MAX_CHARACTERS >> 20} MiB.",
                "Use fewer aliases, or split it into several plans.",
            )

    def _build_syntax_error(self, error: yaml.MarkedYAMLError) -> InvalidInputError:
        line_index = error.problem_mark.line if error.problem_mark else 0
        line = "".join(self._lines[line_index : line_index + 1])
        if "\t" in line[: len(line) - len(line.lstrip())] and not self._text.lstrip().startswith("{"):
            return InvalidInputError(
                f"Line {line_index + 1} is indented with a tab.", "YAML is indented with spaces."
            )
        return InvalidInputError(
            f"The plan is not YAML or JSON. {_format_location(self._lines, line_index)}: {error.problem}.",
            f"Check its indentation. {_QUOTING_HINT}",
        )
