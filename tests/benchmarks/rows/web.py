"""Web page latency on a large board, as requested by a signed-in browser."""

import time
from contextlib import contextmanager

import httpx

from tests.benchmarks import report
from tests.benchmarks.boards import LARGE
from tests.benchmarks.timing import Stopwatch

ORDER = 25
PEERS = []

ROUNDS = 41
PAGES = {"the board page": "/", "the list of tasks": "/tasks", "a task's page": f"/tasks/{LARGE // 2}"}


def run_benchmark(context):
    stopwatch = Stopwatch()
    with context.run_bot(LARGE) as bot, open_browser_session(bot) as browser:
        for _ in range(ROUNDS):
            for name, path in PAGES.items():
                started_at = time.perf_counter()
                browser.get(path).raise_for_status()
                stopwatch.record_duration(name, time.perf_counter() - started_at)
    for name in PAGES:
        yield report.compare_to_limit(f"{LARGE:,} tasks: {name}, p95", stopwatch.get_p95_ms(name), limit=100)


@contextmanager
def open_browser_session(bot):
    with httpx.Client(base_url=bot.url, trust_env=False) as browser:
        code = bot.call_api("POST", "/api/sign-in-links")["link"].partition("#")[2]
        browser.post("/signin", json={"code": code}, headers={"Origin": bot.url}).raise_for_status()
        yield browser
