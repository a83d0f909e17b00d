"""The bot's overhead between one agent's exit and the next agent's start."""

import json
import subprocess
import time
from itertools import pairwise
from pathlib import Path

from tests.benchmarks import report
from tests.benchmarks.timing import Stopwatch

ORDER = 57
PEERS = []

SLICE_COUNT = 12
FILE_COUNT = 1000
REPOSITORY_SCRIPT = f"""
    git init -q -b main app; cd app; for n in $(seq {FILE_COUNT}); do echo $n > file$n; done
    git add .; git -c user.name=Bench -c user.email=bench@example.invalid commit -qm First
"""
# Each script prints its start and end timestamps.
WORKER_SCRIPT = "echo at $EPOCHREALTIME; touch part$CREWBOARD_TASK; echo at $EPOCHREALTIME"
REVIEWER_SCRIPT = """echo at $EPOCHREALTIME; echo '{"verdict": "approve"}'; echo at $EPOCHREALTIME"""


def run_benchmark(context):
    environment = context.create_environment()
    subprocess.run(["bash", "-ec", REPOSITORY_SCRIPT], env=environment, cwd=environment["HOME"], check=True)
    agents = {
        name: {"kind": "command", "roles": [role], "command": ["bash", "-c", script]}
        for name, role, script in (("coder", "work", WORKER_SCRIPT), ("judge", "review", REVIEWER_SCRIPT))
    }
    with context.run_bot(
        projects__app__repo=Path(environment["HOME"]) / "app", agents=json.dumps(agents)
    ) as bot:
        bot.call_api("POST", "/api/pause")
        # Each slice depends on the previous one, so commit, checks, review and landing run between two workers.
        for number in range(1, SLICE_COUNT + 1):
            bot.call_api(
                "POST",
                "/api/tasks",
                title="Part",
                proves=f"test -f part{number}",
                after=[number - 1] if number > 1 else [],
            )
        bot.call_api("POST", "/api/resume")
        while bot.call_api("GET", "/api/board")["counts"]["completed"] < SLICE_COUNT:
            time.sleep(0.5)
        runs = _read_run_intervals(context, bot)
    stopwatch = Stopwatch()
    for index, ((_, ended_at), (started_at, _)) in enumerate(pairwise(runs)):
        stopwatch.record_duration(index % 2, started_at - ended_at)
    yield report.compare_to_limit(
        "A worker's exit to its reviewer's start, with the checks", stopwatch.get_median_ms(0), limit=500
    )
    yield report.compare_to_limit(
        "A reviewer's exit to the next worker's start, with the landing",
        stopwatch.get_median_ms(1),
        limit=500,
    )


def _read_run_intervals(context, bot):
    def run_job_command(*arguments):
        return Stopwatch().time_command("", [context.crewboard, "job", *arguments], bot.environment)

    jobs = json.loads(run_job_command("list", "--all", "--limit", "1000", "--json"))["data"]["items"]
    logs = [run_job_command("logs", job["id"]).splitlines() for job in jobs if job["lane"] == "agent"]
    runs = sorted(tuple(float(line[3:]) for line in log if line.startswith("at ")) for log in logs)
    assert len(runs) == 2 * SLICE_COUNT, runs
    return runs
