"""Latency from a command to its reply at the fake Telegram server, compared with an echo bot."""

import re
import time
from pathlib import Path

from tests.benchmarks import backlog, chats, report
from tests.benchmarks.boards import LARGE
from tests.benchmarks.context import run_process
from tests.benchmarks.timing import Stopwatch
from tests.support.telegram.users import TelegramUser

ORDER = 60
PEERS = []

ROUNDS = 60
COMMANDS = {
    "add": "/add Fix the export of invoices",
    "show": "/show 50002",
    "list": "/list",
    "search, a common word": f"/list {backlog.COMMON_WORD}",
    "board": "/board",
}
# Lets one bot finish handling a message before the other is timed.
_PAUSE_SECONDS = 0.01
_ECHO_BOT = Path(__file__).parents[1] / "peer_programs/echo_bot.py"


def run_benchmark(context):
    stopwatch = Stopwatch()

    def record_reply_time(name, person, text, expected):
        time.sleep(_PAUSE_SECONDS)
        seconds, reply = chats.time_reply(person, text)
        assert re.search(expected, reply), reply
        stopwatch.record_duration(name, seconds)

    with (
        chats.run_bot_with_owner(context, LARGE, telegram__flood_limits=False) as (_, owner),
        chats.create_fake_telegram() as echo_telegram,
        run_process(
            [context.python, _ECHO_BOT, echo_telegram.url, echo_telegram.token], context.create_environment()
        ),
    ):
        echo_user = TelegramUser(echo_telegram, "visitor")
        chats.time_reply(echo_user, "Are you up?")
        for _ in range(ROUNDS):
            for name, command in COMMANDS.items():
                # A successful reply contains a task ID, and an error reply to these commands does not.
                record_reply_time(name, owner, command, expected=r"(#|/show_)\d")
                record_reply_time("echo", echo_user, command, expected=command)
    for name in COMMANDS:
        label = f"Chat at {LARGE:,} tasks, p95: {name}"
        yield report.compare_overhead(
            label, stopwatch.get_p95_ms(name), "an echo bot", stopwatch.get_p95_ms("echo"), by=20
        )
