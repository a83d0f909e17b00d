"""A parser for Telegram's HTML parse mode, with Telegram's error messages."""

import re

TAGS = {
    *("b", "strong", "i", "em", "u", "ins", "s", "strike", "del", "code", "pre", "blockquote", "a", "span"),
    *("tg-spoiler", "tg-emoji", "tg-time"),
}
_NAMED_REFERENCES = {"lt": "<", "gt": ">", "amp": "&", "quot": '"'}
_REFERENCE = re.compile(r"&(?:#(0*[1-9][0-9]{0,6})|#x([0-9a-fA-F]{1,6})|(lt|gt|amp|quot)(?![a-zA-Z]));?")
_COMMAND = re.compile(r"(?<![\w/<>])/[A-Za-z0-9_]{1,64}+(@[A-Za-z0-9_]{3,32}+)?+(?![\w/<>])")


class MarkupError(Exception):
    pass


def get_utf16_length(text):
    return len(text.encode("utf-16-le")) // 2


def convert_entity_to_span(text, entity):
    """Convert `entity`, whose offsets are UTF-16 code units, to a span in characters."""
    units = text.encode("utf-16-le")
    offsets = (entity["offset"], entity["offset"] + entity["length"])
    return entity["type"], *(len(units[: 2 * end].decode("utf-16-le")) for end in offsets)


def parse_html(source):
    """Return the plain text of `source`, and each tag's name with the span of text that it covers."""
    text, spans, open_tags, position = "", [], [], 0
    while (start := source.find("<", position)) != -1:
        text += _decode_references(source[position:start])
        location = f"at byte offset {len(source[:start].encode())}"
        is_end_tag = source.startswith("</", start)
        name = re.match(r"[^\s>]*", source[start + 1 + is_end_tag :])[0].lower()
        end = source.find(">", start)
        if is_end_tag:
            if not open_tags:
                raise MarkupError(f"Unexpected end tag {location}")
            if end == -1:
                raise MarkupError(f"Unclosed end tag {location}")
            expected, span_start = open_tags.pop()
            if name not in ("", expected):
                raise MarkupError(
                    f'Unmatched end tag {location}, expected "</{expected}>", found "</{name}>"'
                )
            spans += [(expected, span_start, len(text))] if span_start < len(text) else []
        elif start + 1 + len(name) == len(source) or (name in TAGS and end == -1):
            raise MarkupError(f"Unclosed start tag {location}")
        elif name not in TAGS:
            raise MarkupError(f'Unsupported start tag "{name}" {location}')
        elif name == "span" and "tg-spoiler" not in source[start:end]:
            raise MarkupError(f'Tag "span" must have class "tg-spoiler" {location}')
        else:
            open_tags.append((name, len(text)))
        position = end + 1
    if open_tags:
        raise MarkupError(f'Can\'t find end tag corresponding to start tag "{open_tags[-1][0]}"')
    return text + _decode_references(source[position:]), spans


def find_commands(text, spans=()):
    """Return the clickable commands in `text`. Telegram detects them everywhere except in code and links."""
    exempt = [(start, end) for name, start, end in spans if name in ("code", "pre", "a")]
    matches = _COMMAND.finditer(text)
    return [match for match in matches if not any(start <= match.start() < end for start, end in exempt)]


def _decode_references(text):
    return _REFERENCE.sub(
        lambda m: _NAMED_REFERENCES[m[3]] if m[3] else chr(int(m[1]) if m[1] else int(m[2], 16)), text
    )
