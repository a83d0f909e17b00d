"""Every other chat test relies on the fake Bot API, so these tests check it against Telegram's rules."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.telegram import crosscheck, markup
from tests.support.telegram.api import BotApi
from tests.support.telegram.messages import ApiError
from tests.support.telegram.users import TelegramUser
from tests.support.wait_utils import wait_until

needs_tdlib = pytest.mark.skipif(not crosscheck.HAS_TDLIB, reason="tdjson is not installed")


@pytest.fixture
def api():
    return BotApi()


def poll_update_ids(api, **params):
    return [update["update_id"] for update in api.call_method(api.token, "getUpdates", params)]


def test_only_offset_confirms_update(api):
    for _ in range(3):
        api.push_update("message", {})
    assert poll_update_ids(api) == poll_update_ids(api) == [1000, 1001, 1002]
    assert poll_update_ids(api, offset=1001, limit=1) == [1001]
    assert poll_update_ids(api, offset=5000) == [1001, 1002]
    assert poll_update_ids(api, offset=-1) == [1002]
    assert poll_update_ids(api, offset=1003) == poll_update_ids(api) == []


def test_allowed_updates_persists_between_polls(api):
    poll_update_ids(api, allowed_updates=["message"])
    api.push_update("edited_message", {})
    assert poll_update_ids(api) == []


def test_older_of_two_concurrent_polls_gets_409(api):
    with ThreadPoolExecutor() as pool:
        first_poll = pool.submit(poll_update_ids, api, timeout=30)
        wait_until(lambda: api.calls)
        assert poll_update_ids(api) == []
        assert first_poll.exception().code == 409


def build_keyboard(data, width=1):
    return {"inline_keyboard": [[{"text": "Go", "callback_data": data}] * width]}


@pytest.mark.parametrize(
    ("at_limit", "over_limit", "description"),
    [
        ({"text": "🙂" * 4096}, {"text": "🙂" * 4097}, "message is too long"),
        ({"text": "<b>x</b>"}, {"text": "<b> </b>"}, "text must be non-empty"),
        ({"text": "<b>x</b>" * 100}, {"text": "<b>x</b>" * 101}, "ENTITIES_TOO_LONG"),
        ({"text": "a &lt; b"}, {"text": "a < b"}, 'Unsupported start tag "" at byte offset 2'),
        (
            {"reply_markup": build_keyboard("é" * 32)},
            {"reply_markup": build_keyboard("é" * 33)},
            "BUTTON_DATA_INVALID",
        ),
        (
            {"reply_markup": build_keyboard("x", 8)},
            {"reply_markup": build_keyboard("x", 9)},
            "markup is too long",
        ),
        ({}, {"chat_id": 1}, "chat not found"),
    ],
    ids=["length", "emptiness", "entities", "markup", "button data", "row width", "chat"],
)
def test_message_over_limit_is_rejected_and_recorded_as_violation(api, at_limit, over_limit, description):
    defaults = {"chat_id": TelegramUser(api, "someone").id, "text": "Hello", "parse_mode": "HTML"}
    api.call_method(api.token, "sendMessage", defaults | at_limit)
    assert api.violations == []
    with pytest.raises(ApiError, match=description):
        api.call_method(api.token, "sendMessage", defaults | over_limit)
    assert len(api.sent) == len(api.violations) == 1


@pytest.mark.skipif(not crosscheck.SPEC.exists(), reason="the Bot API's description is absent")
def test_request_is_validated_against_bot_api_spec():
    assert crosscheck.find_spec_violations("sendMessage", {"chat_id": 1, "txet": "Hello"}) == [
        "sendMessage lacks text",
        "sendMessage has no field txet",
    ]


TAGS = ["<b>", "</b>", "<I>", "</i>", "<code>", "</code>", "<blockquote expandable>", "</blockquote>", "</>"]
MALFORMED_FRAGMENTS = [
    "<br>",
    "<span>",
    "< ",
    "&lt;",
    "&lt",
    "&ltx",
    "&amp;",
    "&#39;",
    "&#x41;",
    "&#0;",
    "&nbsp;",
    "&",
    ">",
]


@needs_tdlib
@settings(max_examples=400)
@given(st.lists(st.sampled_from([*TAGS, *MALFORMED_FRAGMENTS, "x", "🙂", "\n"]), max_size=6).map("".join))
def test_html_parser_matches_tdlib(source):
    tdlib_result = crosscheck.parse_with_tdlib(source)
    try:
        assert markup.parse_html(source)[0] == tdlib_result.get("text")
    except markup.MarkupError as error:
        assert tdlib_result.get("message") == f"Can't parse entities: {error}"


@needs_tdlib
@settings(max_examples=200)
@given(st.lists(st.sampled_from([*"/ _é<>(-", "/show", "_12", "@some_bot"]), max_size=6).map("".join))
def test_command_detection_matches_tdlib(text):
    tdlib_result = [
        entity_text for kind, entity_text in crosscheck.find_tdlib_entities(text) if kind == "BotCommand"
    ]
    assert [match[0] for match in markup.find_commands(text)] == tdlib_result
