"""A bot connected to the fake Telegram server, with its owner in a private chat."""

import time
from contextlib import contextmanager

from tests.benchmarks.context import wait_until
from tests.support.telegram.server import FakeTelegram
from tests.support.telegram.users import TelegramUser


def create_fake_telegram():
    # Validating each message with additional parsers would inflate the latency of long replies.
    return FakeTelegram(cross_check=False)


@contextmanager
def run_bot_with_owner(context, tasks, **settings):
    with (
        create_fake_telegram() as telegram,
        context.run_bot(
            tasks, telegram__token=telegram.token, telegram__api_url=telegram.url, **settings
        ) as bot,
    ):
        wait_until(lambda: bot.call_api("GET", "/api/status")["telegram"]["username"], bot.process)
        owner = TelegramUser(telegram, "owner")
        time_reply(owner, f"/start {bot.call_api('POST', '/api/members/owner/invite')['code']}")
        yield bot, owner


def time_reply(person, text, chat=None, **options):
    """Send `text`. Return the seconds until Telegram receives the reply, and the reply's text."""
    telegram, chat = person.telegram, chat or person
    with telegram.changed:
        sent_count, started_at = len(telegram.sent), time.perf_counter()
        person.push_message(text, chat, **options)
        reply = telegram.changed.wait_for(
            lambda: next((sent for sent in telegram.sent[sent_count:] if sent.chat["id"] == chat.id), None),
            30,
        )
        assert reply, f"No reply to {text[:100]}."
        return time.perf_counter() - started_at, reply.text
