"""The bot's CPU use with many idle remote workers, and the latency of assigning a new slice to one."""

import asyncio
import json
import subprocess
import time
from pathlib import Path

import psutil
import uvloop

from tests.benchmarks import load, report
from tests.benchmarks.rows.agents import REPOSITORY_SCRIPT
from tests.benchmarks.timing import Stopwatch

ORDER = 58
PEERS = []

WORKER_COUNT = 500
# Each worker renews its lease once in this interval.
IDLE_SECONDS = 45
SLICE_COUNT = 40


def run_benchmark(context):
    environment = context.create_environment()
    subprocess.run(["bash", "-ec", REPOSITORY_SCRIPT], env=environment, cwd=environment["HOME"], check=True)
    projects = json.dumps({"app": {"repo": str(Path(environment["HOME"]) / "app")}})
    with context.run_bot(projects=projects, budget__usd_per_day=10_000) as bot:
        cpu_percent, stopwatch = uvloop.run(_measure_idle_workers(bot))
    yield report.compare_to_limit(
        f"{WORKER_COUNT} remote workers waiting", cpu_percent, limit=2, unit="% of a core"
    )
    yield report.compare_to_limit(
        "A new slice to its assignment to a remote worker, p95", stopwatch.get_p95_ms("new"), limit=50
    )


async def _measure_idle_workers(bot):
    version, pending_polls = bot.call_api("GET", "/api/status")["version"], set()
    for number in range(WORKER_COUNT):
        token = bot.call_api("POST", "/api/members", name=f"box{number}", role="worker", agent=True)["token"]
        pending_polls.add(asyncio.create_task(_poll_for_assignments(bot, token, version)))
        await asyncio.sleep(0.01)
    await asyncio.sleep(2)
    process = psutil.Process(bot.process.pid)
    initial_cpu_seconds = sum(process.cpu_times()[:2])
    await asyncio.sleep(IDLE_SECONDS)
    cpu_percent = (sum(process.cpu_times()[:2]) - initial_cpu_seconds) / IDLE_SECONDS * 100

    owner, stopwatch = await load.Client.connect(bot), Stopwatch()
    for _ in range(SLICE_COUNT):
        started_at = time.perf_counter()
        await owner.post(bot.token, "/api/tasks", title="Fix the export")
        completed_polls, pending_polls = await asyncio.wait(
            pending_polls, return_when=asyncio.FIRST_COMPLETED
        )
        stopwatch.record_duration("new", time.perf_counter() - started_at)
        assert [len(worker.result()) for worker in completed_polls] == [1]
        await asyncio.sleep(0.05)
    for worker in pending_polls:
        worker.cancel()
    return cpu_percent, stopwatch


async def _poll_for_assignments(bot, token, version):
    """Send the same requests as `crewboard worker` until a run is assigned."""
    client, agents = await load.Client.connect(bot), [{"name": "coder", "kind": "command", "slots": 1}]
    registration = {
        "instance": "one",
        "home_id": "here",
        "host": "remote",
        "projects": ["app"],
        "agents": agents,
    }
    await client.post(token, "/api/worker/join", registration=registration, running=[])
    request = {"version": version, "instance": "one", "running": [], "stopping": [], "wait": True}
    while not (runs := (await client.post(token, "/api/worker/listen", **request))["assignments"]):
        pass
    return runs
