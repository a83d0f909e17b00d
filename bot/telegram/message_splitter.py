"""Split a long message into parts within Telegram's limits, each with balanced markup."""

import html
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

# Telegram allows 4,096 characters and 100 entities. UTF-16 units are the stricter way to count.
MAX_UTF16_UNITS = 4000
MAX_ENTITIES = 90

_HTML_TOKEN = re.compile(r"</[^>]+>|<[^>]+>|[^<]+")
# A line, or else as many whole words as fit in 1,000 characters. A split word could parse as a command.
_TEXT_SPAN = re.compile(r".{0,999}\n|.{1,1000}\Z|.{0,999}\s|.{1000}")
# Commands and URLs also become entities, without any tag.
_AUTODETECTED_ENTITY = re.compile(r"(?<![\w/])/\w|https?://")


class _TextSpan(NamedTuple):
    """Text, its enclosing opening tags, and the number of entities that start at or within it."""

    text: str
    tags: tuple[str, ...] = ()
    entity_count: int = 0


@dataclass
class _MessagePart:
    spans: list[_TextSpan] = field(default_factory=list)
    unit_count: int = 0
    entity_count: int = 0

    def try_add_spans(self, spans: list[_TextSpan]) -> bool:
        """Add all of `spans` if they fit, and otherwise none. Return whether they were added."""
        unit_count = self.unit_count + sum(
            len(span.text.encode("utf-16-le", errors="replace")) // 2 for span in spans
        )
        entity_count = self.entity_count + sum(span.entity_count for span in spans)
        is_single_span = not self.spans and len(spans) == 1
        if not is_single_span and (unit_count > MAX_UTF16_UNITS or entity_count > MAX_ENTITIES):
            return False
        self.spans += spans
        self.unit_count = unit_count
        self.entity_count = entity_count
        return True


def split_message(markup: str) -> list[str]:
    """Split `markup` at line boundaries, unless a single line exceeds the limits."""
    if len(markup) * 2 <= MAX_UTF16_UNITS and markup.count("/") <= MAX_ENTITIES // 2:
        return [markup]
    parts = [_MessagePart()]
    for line in _iter_lines(markup):
        for span_group in [line] if _MessagePart().try_add_spans(line) else [[span] for span in line]:
            if not parts[-1].try_add_spans(span_group):
                parts.append(_MessagePart())
                parts[-1].try_add_spans(span_group)
    return [_render_spans(part.spans) for part in parts if any(span.text.strip() for span in part.spans)]


def _iter_lines(markup: str) -> Iterator[list[_TextSpan]]:
    tags: tuple[str, ...] = ()
    line: list[_TextSpan] = []
    opened_count = 0
    for token in _HTML_TOKEN.findall(markup):
        if token.startswith("</"):
            tags = tags[:-1]
        elif token.startswith("<"):
            # A code entity splits the enclosing bold entity in two.
            opened_count += 1 + ("<b>" in tags)
            tags = (*tags, token)
        else:
            for text in _TEXT_SPAN.findall(html.unescape(token)):
                is_code = "<code>" in tags or "<pre>" in tags
                detected_count = 0 if is_code else len(_AUTODETECTED_ENTITY.findall(text))
                line.append(_TextSpan(text, tags, opened_count + detected_count))
                opened_count = 0
                if text.endswith("\n"):
                    yield line
                    line = []
    yield line


def _render_spans(spans: list[_TextSpan]) -> str:
    fragments: list[str] = []
    open_tags: tuple[str, ...] = ()
    for span in [*spans, _TextSpan("")]:
        while open_tags != span.tags[: len(open_tags)]:
            fragments.append(f"</{open_tags[-1][1:-1].split()[0]}>")
            open_tags = open_tags[:-1]
        fragments += [*span.tags[len(open_tags) :], html.escape(span.text, quote=False)]
        open_tags = span.tags
    return "".join(fragments)
