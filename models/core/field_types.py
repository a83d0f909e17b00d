"""The pydantic types that the API is built from.

Each input type has its size limit and its normalization. Every result is a `View`.
"""

import re
import textwrap
from collections.abc import Callable
from enum import StrEnum
from typing import Annotated, Any, Protocol, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    WithJsonSchema,
)

from crewboard.models.core.errors import format_suggestion, quote_value

MAX_TITLE_LENGTH = 300
MAX_TEXT_LENGTH = 64_000
MAX_LIST_LENGTH = 100
MAX_FILE_BYTES = 1 << 20
# Large enough for a file of `MAX_FILE_BYTES` after JSON escaping or base64 encoding.
MAX_REQUEST_BYTES = 2 << 20
MAX_ID = 2**31 - 1

_MAX_JSON_DEPTH = 10
_NAME_PATTERN = re.compile(r"\w[\w.-]{0,31}")
_TAG_PATTERN = re.compile(r"\w[\w./:+-]{0,49}")
# PostgreSQL cannot store NUL, and no database can store a lone surrogate.
_UNSTORABLE_PATTERN = re.compile("[\x00\ud800-\udfff]")


def _validate_length(text: str, max_length: int) -> str:
    if len(text) > max_length:
        raise ValueError(f"it has {len(text):,} characters, and the limit is {max_length:,}")
    return text


def sanitize_text(text: str) -> str:
    return _UNSTORABLE_PATTERN.sub("\ufffd", text.replace("\r\n", "\n")).strip("\ufeff")


def sanitize_json(value: Any, depth: int = _MAX_JSON_DEPTH) -> Any:
    """Sanitize every string in `value`, and replace containers nested deeper than `depth` with None.

    JSON can encode a NUL or a lone surrogate, and can nest beyond Python's recursion limit.
    """
    if isinstance(value, dict) and depth:
        return {sanitize_text(key): sanitize_json(item, depth - 1) for key, item in value.items()}
    if isinstance(value, list) and depth:
        return [sanitize_json(item, depth - 1) for item in value]
    if isinstance(value, dict | list):
        return None
    return sanitize_text(value) if isinstance(value, str) else value


def _normalize_text(text: str) -> str:
    return sanitize_text(text).strip()


def _normalize_indented_text(text: str) -> str:
    return _validate_length(_normalize_text(textwrap.dedent(text.replace("\r\n", "\n"))), MAX_TEXT_LENGTH)


def _validate_not_empty(text: str) -> str:
    if not text:
        raise ValueError("it is empty")
    return text


def _normalize_title(text: str) -> str:
    return _validate_not_empty(_validate_length(" ".join(_normalize_text(text).split()), MAX_TITLE_LENGTH))


def _parse_name(text: str) -> str:
    name = text.strip().removeprefix("@")
    if not _NAME_PATTERN.fullmatch(name):
        raise ValueError(f"{quote_value(text)} is not a name. Use up to 32 letters, digits, dots and dashes")
    return name


def _parse_tag(text: str) -> str:
    tag = text.strip().removeprefix("#").casefold()
    if not _TAG_PATTERN.fullmatch(tag):
        raise ValueError(f"{quote_value(text)} is not a tag. Use one word of up to 50 characters")
    return tag


def make_id_parser(noun: str, prefix: str) -> Callable[[object], int]:
    """Return a parser for ids such as `12`, `#12` and, if `prefix` is "e", `e12`."""
    pattern = re.compile(rf"#?(?:{prefix})?([0-9]{{1,10}})[.,:]?", re.IGNORECASE)

    def parse_id(value: object) -> int:
        match = pattern.fullmatch(str(value).strip())
        if not match or int(match[1]) > MAX_ID:
            raise ValueError(f"{quote_value(value)} is not {noun}'s number. Write it like {prefix}12")
        return int(match[1])

    return parse_id


def make_enum_annotations[E: StrEnum](enum_type: type[E]) -> tuple[PlainValidator, WithJsonSchema]:
    """Return annotations that parse a member of `enum_type`, ignoring case and separators."""

    def normalize_value(member: object) -> str:
        return re.sub(r"[\s_-]+", "_", str(member).strip().lower())

    members_by_value = {normalize_value(member): member for member in enum_type}

    def parse_member(value: object) -> E:
        if (member := members_by_value.get(normalize_value(value))) is None:
            suggestion = format_suggestion(str(value), enum_type)
            raise ValueError(f"{quote_value(value)} is not one of {', '.join(enum_type)}.{suggestion}")
        return member

    json_schema = {"type": "string", "enum": [str(member) for member in enum_type]}
    return PlainValidator(parse_member), WithJsonSchema(json_schema)


def _to_list(value: Any) -> list[Any]:
    items = value if isinstance(value, list) else [value]
    if len(items) > MAX_LIST_LENGTH:
        raise ValueError(f"it has {len(items):,} entries, and the limit is {MAX_LIST_LENGTH}")
    return items


def _split_list_items(value: Any) -> list[Any]:
    items: list[Any] = []
    for item in _to_list(value):
        items += item.replace(",", " ").split() if isinstance(item, str) else [item]
    return _to_list(items)


def _remove_duplicates(items: list[Any]) -> list[Any]:
    return list(dict.fromkeys(items))


Title = Annotated[str, AfterValidator(_normalize_title)]
Text = Annotated[str, AfterValidator(lambda text: _validate_length(_normalize_text(text), MAX_TEXT_LENGTH))]
NonEmptyText = Annotated[Text, AfterValidator(_validate_not_empty)]
# Text that may contain a list. If it were only stripped, the later items of an indented list would appear nested under
# the first.
DedentedText = Annotated[str, AfterValidator(_normalize_indented_text)]
Name = Annotated[str, AfterValidator(_parse_name)]
Tag = Annotated[str, AfterValidator(_parse_tag)]
TaskId = Annotated[int, BeforeValidator(make_id_parser("a task", ""))]
EscalationId = Annotated[
    int, BeforeValidator(make_id_parser("an escalation", "e")), WithJsonSchema({"type": "string"})
]

# Both accept a single value in place of a list. `DelimitedList` also accepts "a, b". They are not `type` statements,
# because pydantic would give each such alias its own definition in the JSON schemas of the API and of MCP.
_Item = TypeVar("_Item")
UniqueList = Annotated[list[_Item], BeforeValidator(_to_list), AfterValidator(_remove_duplicates)]
DelimitedList = Annotated[list[_Item], BeforeValidator(_split_list_items), AfterValidator(_remove_duplicates)]


class NamedRow(Protocol):
    """Any named tuple, such as a row of a table."""

    def _asdict(self) -> dict[str, Any]: ...


class View(BaseModel):
    model_config = ConfigDict(json_schema_serialization_defaults_required=True)

    @classmethod
    def from_row(cls, row: NamedRow, **extra: Any) -> Self:
        """Build the view from the columns of `row` with matching names, plus the fields in `extra`."""
        return cls.model_validate(row._asdict() | extra)


class LiveView(View):
    """A result whose chat message is later updated in place, identified by its message key."""

    message_key: str | None = Field(None, exclude=True)


class Page[V: View](View):
    """One page of `items`, and the `total` number of items in the full list."""

    items: list[V]
    total: int
