"""User text never becomes markup, a command, a mention or an unintended link."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from crewboard.bot.presentation.filters import escape_for_chat, strip_control_characters
from tests.support.telegram import crosscheck, markup

TEXT_FRAGMENTS = [
    *"/@#$._-:()\"'<>&, \n1aé🙂·",
    *("cancel", "com", "py", "USD", "tg://", "https://", "a.co", ":0", "<b>", "&lt;", "1.2.3"),
    *"\x00\u200b\u200c\u2028\u202e\u0333",
]
# Characters that Telegram strips from a message before it detects entities.
STRIPPED_CHARACTERS = dict.fromkeys([*range(0x2028, 0x202F), 0x30A, 0x333, 0x33F, ord("\r")])


@pytest.mark.skipif(not crosscheck.HAS_TDLIB, reason="tdjson is not installed")
@settings(max_examples=800)
@given(st.lists(st.sampled_from(TEXT_FRAGMENTS), max_size=9).map("".join))
@example("/\u2028cancel_1")
@example("$1INCH 🙂.ws #1·a ²#py tg://-")
@example("https://a.co:0/./cancel_1")
def test_only_full_url_becomes_entity(text):
    visible_text, spans = markup.parse_html(str(escape_for_chat(text)).translate(STRIPPED_CHARACTERS))
    assert visible_text == strip_control_characters(text) and {tag for tag, _, _ in spans} <= {"code"}
    for kind, entity_text in crosscheck.find_tdlib_entities(visible_text, spans):
        assert kind == "Url" and entity_text.startswith("https://")


@pytest.mark.parametrize(
    ("text", "html"),
    [
        ("See (main.py), then /cancel_1.", "See (<code>main.py</code>), then <code>/cancel_1</code>."),
        ("Ask @someone about #ops", "Ask <code>@someone</code> about <code>#ops</code>"),
        ("a < b & and/or #12, e.g. 3.5 s", "a &lt; b &amp; and/or #12, e.g. 3.5 s"),
        ("https://example.com/a?b=1&c=2", "https://example.com/a?b=1&amp;c=2"),
    ],
)
def test_only_text_detectable_as_entity_is_wrapped_in_code(text, html):
    assert escape_for_chat(text) == html
