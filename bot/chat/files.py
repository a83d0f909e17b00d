"""Read the value of a command's file parameter, from an attachment or from the rest of the message."""

import re
from collections.abc import Awaitable, Callable
from typing import Any

from crewboard.bot.chat.shell_arguments import normalize_punctuation
from crewboard.bot.operations.framework import OperationRequest
from crewboard.models.core.errors import InputTooLargeError, InvalidInputError
from crewboard.models.core.field_types import MAX_FILE_BYTES

# The content of an attached file, or a function that downloads it.
type Attachment = bytes | Callable[[], Awaitable[bytes]]

_FILE_START = re.compile(r"(?<!\S)(?:\{|---|```|#\s|\w+:(?!\S))")
_YAML_COMMAND_KEY = re.compile(r"(?P<indent>[\s-]*)(?:run|proves|keeps):", re.IGNORECASE)
_YAML_BLOCK_SCALAR = re.compile(r"(?P<indent>[\s-]*)\w+:\s+[|>][+-]?\s*")
_CURLY_QUOTED = r"[“„][^“”]*[”“]"
_YAML_QUOTED_VALUE = re.compile(
    rf"\s*+(?:-\s++\w+:|-|\w+:)\s++(?:{_CURLY_QUOTED}|\[(?:{_CURLY_QUOTED}|[^“”„\]])*+\])\s*",
)


async def attach_document(request: OperationRequest[Any, Any], document: Attachment | None) -> None:
    """Set the file parameter from `document`. The caller is authorized before any download."""
    parameter = request.operation.file_parameter
    if parameter is None or document is None:
        return
    await request.services.store.read(request.authorize_call)
    if parameter.name in request.raw_params:
        raise InvalidInputError("The message has both inline content and an attached file.", "Send only one.")
    content = document if isinstance(document, bytes) else await document()
    check_file_size(len(content))
    try:
        request.raw_params = {**request.raw_params, parameter.name: content.decode("utf-8-sig")}
    except UnicodeDecodeError:
        raise InvalidInputError(
            "The file is not UTF-8 text.", "Save it as UTF-8, and send it again."
        ) from None


def check_file_size(byte_count: int | None) -> None:
    if byte_count and byte_count > MAX_FILE_BYTES:
        raise InputTooLargeError(
            f"The file is larger than the limit of {MAX_FILE_BYTES >> 20} MiB.",
            "Split it into several files.",
        )


def split_inline_file(text: str, is_option: Callable[[str], object]) -> tuple[str, str]:
    """Split `text` into arguments and file content. An unindented line naming an option is an argument."""
    first_line, *lines = text.split("\n")
    start = next(
        (match.start() for match in _FILE_START.finditer(first_line) if not is_option(match[0])), None
    )
    if start is not None:
        first_line, lines = first_line[:start], [first_line[start:], *lines]
    options = [line for line in lines if is_option(line)]
    # Replacing an option with a blank line keeps the line numbers in error messages correct.
    file_content = "\n".join("" if is_option(line) else line for line in lines)
    arguments = "\n".join([first_line, *options])
    return arguments, _normalize_file_punctuation(file_content) if file_content.strip() else ""


def _normalize_file_punctuation(file_content: str) -> str:
    """Undo smart punctuation in commands and in quotes around a value. Free text is unchanged."""
    if file_content.lstrip().startswith("{"):
        return normalize_punctuation(file_content)
    lines = []
    indent: int | None = None
    is_command = False
    for line in file_content.split("\n"):
        depth = len(line) - len(line.lstrip())
        if indent is not None and line.strip() and depth + line.lstrip().startswith("-") <= indent:
            indent = None
        if indent is None and (
            block_start := _YAML_COMMAND_KEY.match(line) or _YAML_BLOCK_SCALAR.fullmatch(line)
        ):
            indent = len(block_start["indent"])
            is_command = block_start.re is _YAML_COMMAND_KEY
        if indent is None:
            lines.append(_normalize_yaml_quotes(line))
        else:
            lines.append(normalize_punctuation(line) if is_command else line)
    return "\n".join(lines)


def _normalize_yaml_quotes(line: str) -> str:
    """Replace curly quotes around values with single quotes, inside which YAML has no escape sequences."""
    if not _YAML_QUOTED_VALUE.fullmatch(line):
        return line
    return re.sub(_CURLY_QUOTED, lambda value: "'" + value[0][1:-1].replace("'", "''") + "'", line)
