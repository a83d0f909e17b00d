"""On PostgreSQL: lifecycle throughput against Procrastinate on the same server, and waiting workers."""

import asyncio
import statistics
import time

import psutil
import uvloop

from tests.benchmarks import load, report
from tests.benchmarks.backlog import WORKERS
from tests.benchmarks.rows import rest
from tests.support import postgres

ORDER = 35
PEERS = rest.PEERS

WAITER_COUNT = 500
IDLE_SECONDS = 20
WAKEUP_COUNT = 40


def run_benchmark(context):
    if not postgres.find_bin_directory():
        return
    with postgres.Cluster(context.scratch.parent, durable=True) as server:
        database_url = server.create_database()
        with context.run_bot(database=database_url) as leader:
            leader.call_api("POST", "/api/members", name=WORKERS[0], role="worker", agent=True)
            yield rest.compare_throughput(context, leader, server, "on PostgreSQL")
            with context.run_bot(database=database_url) as standby:
                cpu_percent, seconds = uvloop.run(_measure_waiting_claims(leader, standby))
    yield report.compare_to_limit(
        f"{WAITER_COUNT} workers waiting: two bot processes and PostgreSQL",
        cpu_percent,
        limit=2,
        unit="% of a core",
    )
    yield report.compare_to_limit(
        "A slice added at one process to its claim at the other, p95",
        statistics.quantiles(seconds, n=20)[-1] * 1000,
        limit=50,
    )


async def _measure_waiting_claims(leader, standby):
    """Return the idle CPU percentage of both bots and the server, and each new slice's claim latency."""
    claims = set()
    for number in range(WAITER_COUNT):
        token = leader.call_api("POST", "/api/members", name=f"waiter{number}", role="worker", agent=True)[
            "token"
        ]
        client = await load.Client.connect(standby)
        claims.add(asyncio.create_task(client.post(token, "/api/tasks/claim", wait="10m")))
        await asyncio.sleep(0)
    while standby.call_api("GET", "/api/status")["waiting_workers"] < WAITER_COUNT:  # noqa: ASYNC110
        await asyncio.sleep(0.1)
    await asyncio.sleep(2)
    initial_cpu_seconds = _get_cpu_seconds()
    await asyncio.sleep(IDLE_SECONDS)
    cpu_percent = (_get_cpu_seconds() - initial_cpu_seconds) / IDLE_SECONDS * 100

    owner, seconds = await load.Client.connect(leader), []
    for _ in range(WAKEUP_COUNT):
        started_at = time.perf_counter()
        await owner.post(leader.token, "/api/tasks", title="Fix the export")
        completed_claims, claims = await asyncio.wait(claims, return_when=asyncio.FIRST_COMPLETED)
        seconds.append(time.perf_counter() - started_at)
        assert len(completed_claims) == 1
        await asyncio.sleep(0.05)
    for claim in claims:
        claim.cancel()
    return cpu_percent, seconds


def _get_cpu_seconds():
    return sum(sum(process.cpu_times()[:2]) for process in psutil.Process().children(recursive=True))
