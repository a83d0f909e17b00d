"""The command queue compared with pueue and task-spooler, and with 100,000 finished jobs stored."""

import json
import os
import subprocess
import time
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path

from crewboard.models.jobs import records
from crewboard.models.settings import Settings
from crewboard.models.store import Transaction, transaction
from crewboard.models.store.sqlite import SQLite
from crewboard.models.tables.base import get_column_defaults
from crewboard.models.tables.jobs import Job, JobOutcome, JobStatus, Lane
from tests.benchmarks import report
from tests.benchmarks.boards import LARGE, SMALL
from tests.benchmarks.context import run_process, wait_until
from tests.benchmarks.peers import CondaForgePeer, DebianPeer
from tests.benchmarks.timing import Stopwatch

ORDER = 35
PUEUE = CondaForgePeer("pueue 4.0", "pueue", ("pueue=4.0",))
SPOOLER = DebianPeer("task-spooler 1.0", "task-spooler", ("task-spooler",))
PEERS = [PUEUE, SPOOLER]

JOB_COUNT = 300
SLOT_COUNT = 3
DRAIN_ROUNDS = 5
START_ROUNDS = 21
READ_COMMANDS = ("job status", "job list", "job list --all")


class Queue:
    def run_command(self, *arguments):
        options = {"env": self.environment, "cwd": self.environment["HOME"], "capture_output": True}
        return subprocess.run([self.program, *arguments], check=True, **options).stdout


class CrewboardQueue(Queue):
    name = "Crewboard"

    def __init__(self, bot):
        self.bot, self.environment = bot, bot.environment

    def enqueue_job(self, *command):
        self.last_job_id = self.bot.call_api("POST", "/api/jobs", command=" ".join(command), cwd="/")["id"]

    def wait_until_drained(self):
        self.bot.call_api("GET", f"/api/jobs/{self.last_job_id}/wait")
        while (status := self.bot.call_api("GET", "/api/jobs/status"))["running"]:
            pass
        assert not (status["failed"] or status["pending"] or status["retrying"])


class PueueQueue(Queue):
    name = PUEUE.name

    def __init__(self, environment):
        self.program, self.environment = PUEUE.find_program("pueue"), environment

    def enqueue_job(self, *command):
        self.run_command("add", "--", *command)

    def wait_until_drained(self):
        # `pueue wait` polls only every two seconds.
        while any(
            "Done" not in task["status"]
            for task in json.loads(self.run_command("status", "--json"))["tasks"].values()
        ):
            time.sleep(0.25)


class SpoolerQueue(Queue):
    name = SPOOLER.name

    def __init__(self, environment):
        self.program, self.environment = SPOOLER.find_program("tsp"), environment

    def enqueue_job(self, *command):
        # The client process lives until the job has run, so its output must not be captured.
        subprocess.run([self.program, *command], env=self.environment, stdout=subprocess.DEVNULL, check=True)

    def wait_until_drained(self):
        self.run_command("-w")


def run_benchmark(context):
    stopwatch = Stopwatch()
    with context.run_bot() as bot, _run_pueue(context) as pueue, _run_spooler(context) as spooler:
        crewboard_queue = CrewboardQueue(bot)
        for _ in range(START_ROUNDS):
            for queue in filter(None, (crewboard_queue, pueue)):
                stopwatch.record_duration(("start", queue.name), _time_job_start(queue))
        for _ in range(DRAIN_ROUNDS):
            for queue in filter(None, (crewboard_queue, spooler)):
                stopwatch.record_duration(("drain", queue.name), _time_drain(queue))
        if pueue:
            stopwatch.record_duration(("drain", pueue.name), _time_drain(pueue))
    label = f"{JOB_COUNT} `true` jobs, {SLOT_COUNT} at a time"
    drain_ms = stopwatch.get_median_ms(("drain", CrewboardQueue.name))
    yield report.compare_speedup(
        label, drain_ms, PUEUE.name, stopwatch.get_median_ms(("drain", PUEUE.name)), times=30
    )
    yield report.compare_slowdown(
        label, drain_ms, SPOOLER.name, stopwatch.get_median_ms(("drain", SPOOLER.name)), times=2.5
    )
    start_ms, pueue_start_ms = (
        stopwatch.get_median_ms(("start", name)) for name in (CrewboardQueue.name, PUEUE.name)
    )
    yield report.compare_speedup(
        "Enqueue to process start, idle", start_ms, PUEUE.name, pueue_start_ms, times=10
    )
    yield from _measure_reads(context)


def _time_drain(queue):
    """Time draining the queue. The slots are blocked while it fills, to exclude client startup."""
    pipes = [_create_named_pipe(queue, f"barrier{number}") for number in range(SLOT_COUNT)]
    for pipe in pipes:
        queue.enqueue_job("cat", str(pipe))
    open_pipes = [pipe.open("w") for pipe in pipes]
    for _ in range(JOB_COUNT):
        queue.enqueue_job("true")
    started_at = time.perf_counter()
    for pipe in open_pipes:
        pipe.close()
    queue.wait_until_drained()
    return time.perf_counter() - started_at


def _time_job_start(queue):
    """Time one job's start. Opening a named pipe returns when the job opens the other end."""
    pipe = _create_named_pipe(queue, "started")
    started_at = time.perf_counter()
    queue.enqueue_job(f": > {pipe}")
    pipe.read_bytes()
    seconds = time.perf_counter() - started_at
    queue.wait_until_drained()
    return seconds


def _create_named_pipe(queue, name):
    path = Path(queue.environment["HOME"]) / name
    path.unlink(missing_ok=True)
    os.mkfifo(path)
    return path


@contextmanager
def _run_pueue(context):
    if not PUEUE.find_program("pueued"):
        yield None
        return
    queue = PueueQueue(context.create_environment())
    with run_process([PUEUE.find_program("pueued")], queue.environment) as daemon:
        wait_until(lambda: any(Path(queue.environment["HOME"]).rglob("*.socket")), daemon)
        queue.run_command("parallel", str(SLOT_COUNT))
        yield queue


@contextmanager
def _run_spooler(context):
    if not SPOOLER.find_program("tsp"):
        yield None
        return
    environment = context.create_environment(TS_SLOTS=str(SLOT_COUNT))
    queue = SpoolerQueue(
        environment | {"TS_SOCKET": f"{environment['HOME']}/socket", "TMPDIR": environment["HOME"]}
    )
    try:
        yield queue
    finally:
        queue.run_command("-K")


def _measure_reads(context):
    stopwatch = Stopwatch()
    with context.run_bot() as small, context.run_bot() as large:
        for size, bot in ((SMALL, small), (LARGE, large)):
            _add_finished_jobs(bot.home.store_path, size)
        for _ in range(START_ROUNDS):
            for size, bot in ((SMALL, small), (LARGE, large)):
                for command in READ_COMMANDS:
                    stopwatch.time_command(
                        (size, command), [context.crewboard, *command.split()], bot.environment
                    )
    for command in READ_COMMANDS:
        large, small = (stopwatch.get_median_ms((size, command)) for size in (LARGE, SMALL))
        yield report.compare_slowdown(
            f"{LARGE:,} finished jobs: {command}", large, f"{SMALL} jobs", small, times=1.3
        )


def _add_finished_jobs(store, count):
    database, now = SQLite(store), datetime.now(UTC)
    job = get_column_defaults(Job) | {
        **dict.fromkeys(("created_at", "started_at", "ended_at", "finished_at"), now),
        "salt": "0",
        "lane": Lane.COMMAND,
        "status": JobStatus.COMPLETED,
        "created_by": "owner",
        "tries": 1,
        "outcome": JobOutcome.EXITED,
        "exit_code": 0,
        "cwd": "/srv/app",
        "command": "make build test",
    }
    with closing(database.create_connection(writing=True)) as connection:
        database.begin_transaction(connection, writing=True)
        tx = Transaction(connection.cursor(), database.engine.dialect, now, Settings())
        tx.execute_many(transaction.build_insert(Job, tuple(job), False), [job] * count)
        records.increment_job_counter(tx, Lane.COMMAND, JobStatus.COMPLETED, count)
        connection.commit()
