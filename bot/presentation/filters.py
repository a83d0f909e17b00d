"""Template filters: escape users' text, and format times, numbers and progress."""

import html
import re
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any
from zoneinfo import ZoneInfo

from markupsafe import Markup, escape
from pydantic_core import to_json

from crewboard.models.core.datetimes import END_OF_DAY, Clock, format_duration
from crewboard.models.core.enums import Status
from crewboard.models.verification.schema import CheckTarget

# Colour codes, other control characters, and bidirectional formatting marks. Telegram drops those marks, the line
# separators and three combining accents before it detects commands, so they are removed here first.
_CONTROL_CHARACTERS = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\u030a\u0333\u033f]"
)
_HTML_TAG = re.compile(r"<[^>]*>")
_WORD = re.compile(r"""([("'“‘\[]*)(\S+?)([)"'”’\].,:;!?]{0,5})(?=\s|$)""")
# Text that Telegram would detect as a command, hashtag, cashtag or mention, even if escaped.
_ACTION_ENTITY = re.compile(
    r"(?<![^\W_])/\w|(?<![A-Za-z0-9])(#[\d·\u200c\u0d80-\u0dff]*[^\W\d]|\$1?[A-Z])|@\w"
)
# Also text that Telegram would detect as a link, and words so long that a message split may fall inside them.
_NEEDS_CODE_MARKUP = re.compile(
    rf"{_ACTION_ENTITY.pattern}|://|[^\s.]\.[^\W\d]{{2}}|\d\.\d+\.\d+\.\d|(?<!\S)\S{{900}}"
)
_WEB_URL = re.compile(r"https?://(([a-z0-9-]+\.)+[a-z]{2,}(:\d{1,4})?([/?#][\w./?#=&%~+:-]*)?)", re.ASCII)

_PROGRESS_BAR_WIDTH = 8


def strip_control_characters(text: str) -> str:
    return _CONTROL_CHARACTERS.sub("", text)


def sanitize_output(text: str) -> str:
    """Strip control characters from program output. Each redraw of a progress bar becomes its own line."""
    return strip_control_characters(text.replace("\r\n", "\n").replace("\r", "\n"))


def escape_for_chat(text: str) -> Markup:
    """Escape `text` for chat, and wrap anything clickable in <code>. Web URLs remain links."""
    text = strip_control_characters(text)
    if not _NEEDS_CODE_MARKUP.search(text):
        return escape(text)
    parts = _WORD.split(text)
    return Markup().join(
        format_inline_code(part)
        if index % 4 == 2 and _NEEDS_CODE_MARKUP.search(part) and not _is_safe_url(part)
        else part
        for index, part in enumerate(parts)
    )


def format_inline_code(text: object) -> Markup:
    return Markup("<code>{}</code>").format(strip_control_characters(str(text)))


def format_code_block(text: str) -> Markup:
    return Markup("<pre>{}</pre>").format(strip_control_characters(text))


def strip_markup(markup: str) -> str:
    return html.unescape(_HTML_TAG.sub("", markup))


def to_single_line(text: str) -> str:
    return " ".join(strip_control_characters(text).split())


def truncate_text(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1].rstrip() + "…"


def truncate_middle(text: str, limit: int) -> str:
    """Truncate the middle of `text`, since the last lines of output usually hold the result."""
    return text if len(text) <= limit else f"{text[: limit // 3]}\n…\n{text[-(2 * limit // 3) :]}"


def format_progress_bar(done: int, total: int) -> str:
    """Return a progress bar that is full only if `done` equals `total`, and empty only if `done` is 0."""
    filled = done * _PROGRESS_BAR_WIDTH // total if total else 0
    filled = max(filled, min(done, 1))
    return f"{'▰' * filled}{'▱' * (_PROGRESS_BAR_WIDTH - filled)} {done}/{total}"


def format_count(number: int, singular: str, plural: str | None = None) -> str:
    return f"{number:,} {singular if number == 1 else plural or singular + 's'}"


def build_filters(zone: ZoneInfo, clock: Clock) -> dict[str, Callable[..., Any]]:
    def to_local_time(timestamp: str) -> datetime:
        return datetime.fromisoformat(timestamp).astimezone(zone)

    def format_date(timestamp: str) -> str:
        date = to_local_time(timestamp)
        text = f"{date:%a} {date.day} {date:%b}"
        return text if date.year == clock().astimezone(zone).year else f"{text} {date.year}"

    def format_relative_time(timestamp: str) -> str:
        local_time = to_local_time(timestamp)
        today = clock().astimezone(zone).date()
        relative_day_names = {
            today + timedelta(days): word for days, word in ((-1, "yesterday"), (0, "today"), (1, "tomorrow"))
        }
        date = relative_day_names.get(local_time.date()) or format_date(timestamp)
        return date if local_time.time() == END_OF_DAY else f"{date} {local_time:%H:%M}"

    def format_age(timestamp: str) -> str:
        return format_duration(clock() - to_local_time(timestamp))

    return {
        "check_target": lambda target: CheckTarget(target).phrase,
        "date": format_date,
        "relative_time": format_relative_time,
        "age": format_age,
        "timestamp": lambda timestamp: f"{to_local_time(timestamp):%Y-%m-%d %H:%M:%S}",
        "is_past": lambda timestamp: to_local_time(timestamp) < clock(),
        "duration": lambda seconds: format_duration(timedelta(seconds=seconds)),
        "json_text": lambda value: value if isinstance(value, str) else to_json(value).decode(),
        "sanitize_output": lambda output: sanitize_output(output).rstrip(),
        "status_label": lambda status: Status(status).phrase,
        "progress_bar": format_progress_bar,
        "pluralize": format_count,
        "truncate_text": truncate_text,
        "truncate_middle": truncate_middle,
        "single_line": to_single_line,
        "code": format_inline_code,
        "pre": format_code_block,
    }


def _is_safe_url(word: str) -> bool:
    # If Telegram does not detect it as a URL, no part of it may become another entity.
    url_match = len(word) < 900 and _WEB_URL.fullmatch(word)
    return bool(url_match and not _ACTION_ENTITY.search(url_match[1]))
