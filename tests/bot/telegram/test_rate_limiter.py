import asyncio
from types import SimpleNamespace

import pytest

from crewboard.bot.telegram.outbox_dispatcher import RateLimiter


def simulate_sends(chats, *, is_reply=True):
    """Return each message's send time and the rate limiter, using a fake timer that skips the delays."""
    timer = SimpleNamespace(now=0.0)
    limiter = RateLimiter(enabled=True, timer=lambda: timer.now)

    async def send_message(chat):
        timer.now += limiter.get_delay(chat, is_reply=is_reply)
        await limiter.acquire_slot(chat)
        return timer.now

    async def send_messages():
        return [await send_message(chat) for chat in chats]

    return asyncio.run(send_messages()), limiter


@pytest.mark.parametrize(
    ("chats", "max_messages", "window_seconds"),
    [([5] * 50, 3, 3), ([-5] * 70, 20, 60), (range(1, 200), 30, 1)],
    ids=["a private chat", "a group", "all chats"],
)
def test_rate_limit_is_reached_and_never_exceeded(chats, max_messages, window_seconds):
    times, _ = simulate_sends(chats)
    assert (
        max(sum(start <= time < start + window_seconds for time in times) for start in times) == max_messages
    )


def test_notices_leave_group_capacity_for_replies():
    _, limiter = simulate_sends([-5] * 15, is_reply=False)
    assert limiter.get_delay(-5, is_reply=True) <= 3 < limiter.get_delay(-5, is_reply=False)
    assert limiter.get_delay(-6, is_reply=False) == 0


def test_running_bot_obeys_rate_limit(new_board):
    board = new_board(chat=True, start=False)
    board.update_settings(telegram={"flood_limits": True})
    owner = board.start().add_person("owner")
    for _ in range(3):
        owner.push_message("/whoami")
    board.wait_until_idle()
    first, *_, fourth = owner.messages
    assert len(owner.messages) == 4 and fourth.sent_at - first.sent_at > 2
