"""CPU and memory use of an idle bot that polls Telegram, and its memory growth after load."""

import time

import psutil

from crewboard.bot.operations import get_catalog
from tests.benchmarks import chats, load, report
from tests.benchmarks.boards import LARGE
from tests.benchmarks.operations import clients
from tests.benchmarks.rows import web

ORDER = 80
PEERS = []

# Longer than one Telegram poll, and than the bot's delay before it releases freed memory.
IDLE_SECONDS = 30
WARM_UP_OPERATIONS = 10_000
OPERATIONS = 100_000
# The page caches of the store's connections grow by about 2 MB.
_MAX_GROWTH_MB = 3


def run_benchmark(context):
    with chats.run_bot_with_owner(context, LARGE, telegram__flood_limits=False) as (bot, owner):
        process = psutil.Process(bot.process.pid)

        def measure_idle_usage(operation_count):
            """Run `operation_count` operations, then return the idle RSS in MB and CPU use in percent of a core."""
            load.measure_lifecycle_rate(bot, operation_count // load.OPERATIONS_PER_LIFECYCLE)
            while bot.call_api("GET", "/api/status")["unsent_messages"]:
                time.sleep(0.5)
            initial_cpu_seconds = _get_cpu_seconds(process)
            time.sleep(IDLE_SECONDS)
            cpu_percent = (_get_cpu_seconds(process) - initial_cpu_seconds) / IDLE_SECONDS * 100
            return process.memory_info().rss / 1e6, cpu_percent

        _warm_up_interfaces(bot, owner)
        warm_rss_mb, _ = measure_idle_usage(WARM_UP_OPERATIONS)
        rss_mb, cpu_percent = measure_idle_usage(OPERATIONS)
    yield report.compare_to_limit("Idle bot, memory", rss_mb, limit=150, unit="MB")
    yield report.compare_to_limit("Idle bot, processor", cpu_percent, limit=0.5, unit="% of a core")
    yield report.compare_to_limit(
        f"Growth over {OPERATIONS:,} operations", rss_mb - warm_rss_mb, limit=_MAX_GROWTH_MB, unit="MB"
    )


def _warm_up_interfaces(bot, owner):
    """Use every interface once, because each loads its templates or library on first use."""
    mcp = clients.McpClient(bot, bot.token)
    for name in ("board", "list", "digest"):
        chats.time_reply(owner, f"/{name}")
        mcp(get_catalog()[name], {})
    with web.open_browser_session(bot) as browser:
        for path in web.PAGES.values():
            browser.get(path).raise_for_status()


def _get_cpu_seconds(process):
    times = process.cpu_times()
    return times.user + times.system
