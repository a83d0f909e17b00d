"""Any long message splits into parts that Telegram accepts and that together equal the message."""

from itertools import groupby

from hypothesis import given, settings
from hypothesis import strategies as st

from crewboard.bot.presentation.filters import escape_for_chat, format_code_block, format_inline_code
from crewboard.bot.telegram.message_splitter import split_message
from tests.support.telegram import markup
from tests.support.telegram.messages import validate_text

WORDS = [
    "word ",
    "a.py ",
    "\n",
    "line\n",
    "  indented\n",
    "<&>",
    "&lt; ",
    "and/or",
    "and/or ",
    "/cancel_1 ",
    "한글",
]
WORDS += ["https://a.co/x ", "🙂", "🙂 ", "e\u0301", '"', " ", "#12 ", "@team "]
texts = st.lists(
    st.tuples(st.sampled_from(WORDS), st.sampled_from([1, 7, 44, 120, 900, 2100])), min_size=1, max_size=3
).map(lambda runs: "".join(word * repeat_count for word, repeat_count in runs)[:6000])
TAG_TEMPLATES = [
    "{}",
    "<b>{}</b>",
    "<i>{}</i>",
    "<blockquote expandable>{}</blockquote>",
    "<blockquote><b>{}</b></blockquote>",
]
bot_line_templates = st.sampled_from(
    ["<b>Task</b> /show_{} · <i>review</i>", "/claim_{} ", '<a href="https://a.co/{}">log</a> ']
)
blocks = st.one_of(
    texts.map(format_code_block),
    texts.map(format_inline_code),
    st.builds(
        lambda template, text: template.format(escape_for_chat(text)), st.sampled_from(TAG_TEMPLATES), texts
    ),
    st.builds(
        lambda line, repeat_count, separator: separator.join(map(line.format, range(repeat_count))),
        bot_line_templates,
        st.sampled_from([3, 46, 150]),
        st.sampled_from(" \n"),
    ),
)
messages = st.lists(blocks, min_size=1, max_size=3).map(
    lambda blocks: "\n".join(["Headline", *map(str, blocks)])
)


def list_styled_runs(sources):
    """Return the (styles, text) runs of `sources`, without whitespace: Telegram trims each message."""
    styled_characters = []
    for text, spans in map(markup.parse_html, sources):
        styles = [()] * len(text)
        for tag, start, end in spans:
            styles[start:end] = [(*style, tag) for style in styles[start:end]]
        styled_characters += [
            (style, character)
            for style, character in zip(styles, text, strict=True)
            if not character.isspace()
        ]
    return [
        (style, "".join(character for _, character in run))
        for style, run in groupby(styled_characters, lambda pair: pair[0])
    ]


def extract_commands(sources):
    return [match[0] for source in sources for match in markup.find_commands(*markup.parse_html(source))]


@settings(max_examples=80)
@given(messages)
def test_parts_are_within_limits_and_preserve_content(message):
    parts = split_message(message)
    for part in parts:
        text, spans = validate_text(part, "HTML")
        assert markup.get_utf16_length(text) <= 4096
        code_url_count = sum(
            text.count("https://", start, end) for tag, start, end in spans if tag in ("code", "pre")
        )
        assert len(spans) + len(extract_commands([part])) + text.count("https://") - code_url_count <= 100
    assert list_styled_runs(parts) == list_styled_runs([message])
    # A split neither turns user text into a command nor breaks one of the bot's commands.
    assert extract_commands(parts) == extract_commands([message])


@given(
    st.lists(
        st.tuples(st.sampled_from(["ab ", "🙂", "<", "a.py "]), st.integers(1, 60)), min_size=1, max_size=9
    )
)
def test_lines_within_limit_are_not_split_and_keep_whitespace(runs):
    lines = [f"{number}  {word * repeat_count}." for number, (word, repeat_count) in enumerate(runs * 12)]
    parts = split_message(str(escape_for_chat("\n".join(lines))))
    assert [line for part in parts for line in markup.parse_html(part)[0].splitlines()] == lines


def test_splits_fall_between_lines_and_count_commands_as_entities():
    lines = [f"<b>Task</b> /show_{number}" for number in range(120)]
    parts = split_message("\n".join(lines))
    assert [line for part in parts for line in part.splitlines()] == lines
    assert len(parts) == 3


def test_message_within_limit_is_not_split():
    assert len(split_message(f"<blockquote>{escape_for_chat('a.py, ' * 80 + '& ' * 1500)}</blockquote>")) == 1


def test_length_is_counted_in_utf_16_units():
    parts = split_message("🙂" * 3000)
    assert "".join(parts) == "🙂" * 3000
    assert max(map(markup.get_utf16_length, parts)) <= 4096
