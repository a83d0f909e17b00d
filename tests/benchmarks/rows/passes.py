"""The digest and the sweep on a large board, from the request to the end of the pass."""

import sqlite3
import time
from contextlib import closing

from tests.benchmarks import report
from tests.benchmarks.boards import EVENTS_PER_TASK, LARGE
from tests.benchmarks.timing import Stopwatch

ORDER = 70
PEERS = []

ROUNDS = 3
OVERDUE_COUNT = 100
_MAKE_OVERDUE = """
    UPDATE task SET expires_at = created_at
    WHERE id IN (SELECT id FROM task WHERE kind = 'slice' AND status = ? LIMIT ?)
"""


def run_benchmark(context):
    stopwatch = Stopwatch()
    with context.run_bot(LARGE, schedule__sweep_every="1w") as bot:

        def time_pass(name):
            started_at = time.perf_counter()
            counts = bot.call_api("POST", f"/api/passes/{name}")
            stopwatch.record_duration(name, time.perf_counter() - started_at)
            assert counts["finished"] and not counts["error"], counts
            return counts

        # Run any sweep that is due at startup now, so that it does not process the timed sweeps' slices.
        bot.call_api("POST", "/api/passes/sweep")
        for _ in range(ROUNDS):
            time_pass("digest")
            with closing(sqlite3.connect(bot.home.store_path)) as store, store:
                store.executemany(
                    _MAKE_OVERDUE, [("in_progress", OVERDUE_COUNT // 2), ("review", OVERDUE_COUNT // 2)]
                )
            sweep_counts = time_pass("sweep")
            assert sweep_counts["leases_ended"] + sweep_counts["reviews_sent_back"] == OVERDUE_COUNT, (
                sweep_counts
            )
    board_description = f"{LARGE:,} tasks and {LARGE * EVENTS_PER_TASK:,} events"
    yield report.compare_to_limit(
        f"Digest, {board_description}", stopwatch.get_median_ms("digest"), limit=500
    )
    yield report.compare_to_limit(
        f"Sweep of {OVERDUE_COUNT} overdue slices, {board_description}",
        stopwatch.get_median_ms("sweep"),
        limit=500,
    )
