"""Messages sent by the bot, and validation of Telegram's limits."""

import time
from dataclasses import dataclass, field

from tests.support.telegram import crosscheck, markup

BOT_USER = {"id": 424242, "is_bot": True, "first_name": "Crewboard", "username": "crew_test_bot"}


class ApiError(Exception):
    """A Bot API error. If `code` is None, the connection is dropped instead."""

    def __init__(self, code, description="", **parameters):
        super().__init__(description)
        self.code, self.description, self.parameters = code, description, parameters


def build_bad_request(description):
    return ApiError(400, f"Bad Request: {description}")


@dataclass(eq=False)
class SentMessage:
    """The current state of a sent message. `versions` has every text that it has had."""

    chat: dict
    id: int
    params: dict
    text: str = ""
    spans: list = field(default_factory=list)
    reply_markup: dict | None = None
    versions: list = field(default_factory=list)
    sent_at: float = field(default_factory=time.monotonic)

    def __repr__(self):
        return f"<to {self.chat['id']}: {self.text!r} {list(self.buttons)}>"

    @property
    def headline(self):
        return self.text.partition("\n")[0]

    @property
    def thread_id(self):
        return self.params.get("message_thread_id")

    @property
    def document(self):
        return self.params.get("document")

    @property
    def buttons(self):
        rows = (self.reply_markup or {}).get("inline_keyboard", [])
        return {
            button["text"]: button.get("callback_data") or button.get("url") for row in rows for button in row
        }

    @property
    def commands(self):
        return [match[0] for match in markup.find_commands(self.text, self.spans)]

    def set_content(self, text, spans, reply_markup):
        self.text, self.spans, self.reply_markup = text, spans, reply_markup
        self.versions.append(text)

    def as_json(self):
        message = {"message_id": self.id, "date": int(time.time()), "chat": self.chat, "from": BOT_USER}
        message |= {"caption" if self.document else "text": self.text}
        message |= {"reply_markup": self.reply_markup} if self.buttons else {}
        return message | (
            {"message_thread_id": self.thread_id, "is_topic_message": True} if self.thread_id else {}
        )


def validate_text(source, parse_mode, *, is_caption=False, cross_check=True):
    if not source and not is_caption:
        raise build_bad_request("message text is empty")
    if len(source.encode()) > 32768:
        raise build_bad_request("text is too long")
    if parse_mode not in (None, "HTML"):
        raise build_bad_request("unsupported parse_mode")
    try:
        text, spans = markup.parse_html(source) if parse_mode else (source, [])
    except markup.MarkupError as error:
        raise build_bad_request(f"can't parse entities: {error}") from None
    if parse_mode and cross_check and (problems := crosscheck.find_tdlib_mismatches(source, text)):
        raise build_bad_request(problems[0])
    if not text.strip() and not is_caption:
        raise build_bad_request("text must be non-empty")
    if len(text.strip()) > (1024 if is_caption else 4096):
        raise build_bad_request("message caption is too long" if is_caption else "message is too long")
    if len(spans) > 100:
        # Telegram silently drops the excess entities, which is also a defect.
        raise build_bad_request("ENTITIES_TOO_LONG")
    return text.rstrip(), spans


def validate_keyboard(reply_markup, *, editing=False):
    if editing and reply_markup and "inline_keyboard" not in reply_markup:
        raise build_bad_request("inline keyboard expected")
    rows = (reply_markup or {}).get("inline_keyboard", [])
    buttons = [button for row in rows for button in row]
    if len(buttons) > 100 or any(len(row) > 8 for row in rows):
        raise build_bad_request("reply markup is too long")
    for button in buttons:
        if not button["text"] or not (
            "url" in button or 1 <= len(button.get("callback_data", "").encode()) <= 64
        ):
            raise build_bad_request("BUTTON_DATA_INVALID")
    return reply_markup
