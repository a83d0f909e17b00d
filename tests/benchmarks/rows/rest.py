"""Complete lifecycles over REST, compared with Procrastinate's in-process jobs."""

import statistics
from contextlib import nullcontext
from pathlib import Path

from tests.benchmarks import boards, load, report
from tests.benchmarks.peers import PyPIPeer
from tests.benchmarks.timing import Stopwatch
from tests.support import postgres

ORDER = 30
PROCRASTINATE = PyPIPeer("Procrastinate 3.10", "procrastinate", ("procrastinate==3.10.*", "psycopg[binary]"))
PEERS = [PROCRASTINATE]

ROUNDS = 3
LIFECYCLE_COUNT = 1500
_PEER_PROGRAM = Path(__file__).parents[1] / "peer_programs/procrastinate_jobs.py"


def run_benchmark(context):
    is_compared = PROCRASTINATE.find_program("python") and postgres.find_bin_directory()
    with (
        context.run_bot(boards.SMALL) as bot,
        postgres.Cluster(context.scratch.parent, durable=True) if is_compared else nullcontext() as server,
    ):
        yield compare_throughput(context, bot, server, "on SQLite")


def compare_throughput(context, bot, server, label_suffix):
    python, rates, peer_rates = PROCRASTINATE.find_program("python"), [], []
    for _ in range(ROUNDS):
        rates.append(load.measure_lifecycle_rate(bot, LIFECYCLE_COUNT))
        if python and server:
            command = [
                python,
                _PEER_PROGRAM,
                server.build_url(),
                str(LIFECYCLE_COUNT),
                str(load.CLIENT_COUNT),
            ]
            peer_rates.append(float(Stopwatch().time_command("jobs", command, context.create_environment())))
    return report.compare_speedup(
        f"Add, claim, report and verify over REST, {load.CLIENT_COUNT} clients, {label_suffix}",
        statistics.median(rates),
        PROCRASTINATE.name,
        statistics.median(peer_rates) if peer_rates else None,
        times=2,
        unit="/s",
    )
