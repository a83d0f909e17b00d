"""Extract JSON from program and model output."""

import json
import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

type Json = dict[str, Any]

MAX_EVENT_COUNT = 20_000
_MAX_EVENT_SCAN_LENGTH = 8 << 20

_OBJECT_START_PATTERN = re.compile(r'\{\s*+"(?:[^"\\\n]|\\.){0,200}+"\s*+:')
_OBJECT_LINE_PATTERN = re.compile(r'^\{ ?".*\}(?=[ \r]*$)', re.MULTILINE)
_DECODER = json.JSONDecoder()
_INITIAL_WINDOW_SIZE = 512
# A token truncated by the window, such as `false` or an escape, fails within this distance of the window's end.
_MAX_TOKEN_LENGTH = 16


def extract_json_objects(text: str) -> list[Json]:
    """Return the non-empty top-level objects in prose, code fences or JSON lines, in order."""
    objects: list[Json] = []
    position = 0
    while start_match := _OBJECT_START_PATTERN.search(text, position):
        value, position = _decode_object(text, start_match.start())
        if value:
            objects.append(value)
    return objects


def _decode_object(text: str, start: int) -> tuple[Json | None, int]:
    """Return the object at index `start`, if any, and the index at which to resume the search.

    The window grows gradually because JSONDecodeError counts the lines of all text before the error.
    """
    window_size = _INITIAL_WINDOW_SIZE
    while True:
        window = text[start : start + window_size]
        try:
            value, length = _DECODER.raw_decode(window)
        except json.JSONDecodeError as error:
            is_truncated = error.pos > window_size - _MAX_TOKEN_LENGTH or error.msg.startswith("Unterminated")
            if not is_truncated or len(window) < window_size:
                return None, start + max(error.pos, 1)
            window_size *= 4
        except RecursionError, ValueError:
            # The previous, smaller window was entirely inside this object, however many lines it spanned.
            search_start = window_size // 4 if window_size > _INITIAL_WINDOW_SIZE else 0
            return None, start + (window.find("\n", search_start) + 1 or len(window))
        else:
            return value, start + length


def iter_json_lines(text: str) -> Iterator[Json]:
    """Yield each line that is one complete object: the program's own events, but nothing that they quote."""
    return _decode_lines(_OBJECT_LINE_PATTERN.finditer(text))


def _decode_lines(lines: Iterable[re.Match[str]]) -> Iterator[Json]:
    for line in lines:
        try:
            yield json.loads(line[0])
        except RecursionError, ValueError:
            continue


def parse_events(text: str) -> list[Json]:
    """Return the most recent events. Decoding an entire log could take twenty times its size in memory."""
    lines = deque(
        _OBJECT_LINE_PATTERN.finditer(text, max(len(text) - _MAX_EVENT_SCAN_LENGTH, 0)), MAX_EVENT_COUNT
    )
    return [event for event in _decode_lines(lines) if get_string(event, "type")]


def find_last_event(events: list[Json], *types: str) -> Json:
    return next((event for event in reversed(events) if event["type"] in types), {})


def get_nested_value(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def get_string(value: Any, *keys: str) -> str:
    return nested_value if isinstance(nested_value := get_nested_value(value, *keys), str) else ""


def get_number(value: Any, *keys: str) -> float | None:
    nested_value = get_nested_value(value, *keys)
    return float(nested_value) if type(nested_value) in (int, float) and 0 <= nested_value < 1e15 else None
