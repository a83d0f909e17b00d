"""The same commands on a board 1,000 times as large, compared with Taskwarrior on the same tasks."""

import time
import uuid
from pathlib import Path

from crewboard.models.core.enums import Status
from tests.benchmarks import backlog, report
from tests.benchmarks.boards import LARGE, SMALL
from tests.benchmarks.peers import DebianPeer
from tests.benchmarks.rows import cli
from tests.benchmarks.timing import Stopwatch

ORDER = 20
TASKWARRIOR = DebianPeer("Taskwarrior 2.6", "taskwarrior", ("taskwarrior=2.6.*",))
PEERS = [TASKWARRIOR]

ROUNDS = 21
PEER_ROUNDS = 3
READ_COMMANDS = {
    "board": ["board"],
    "search, a common word": ["list", "--search", backlog.COMMON_WORD],
    "search, a rarer word": ["list", "--search", backlog.RARER_WORD],
}
_TASKWARRIOR_STATUSES = {Status.COMPLETED: "completed", Status.CANCELLED: "deleted"}


def run_benchmark(context):
    stopwatch, program = Stopwatch(), TASKWARRIOR.find_program("task")
    with context.run_bot(SMALL) as small, context.run_bot(LARGE) as large:
        for _ in range(ROUNDS):
            for size, bot in ((SMALL, small), (LARGE, large)):
                cli.time_crewboard_commands(context, bot, stopwatch, size)
                for name, arguments in READ_COMMANDS.items():
                    stopwatch.time_command((size, name), [context.crewboard, *arguments], bot.environment)
    if program:
        _time_taskwarrior(program, context.create_environment(), stopwatch)
    for name in (*cli.VERBS, *READ_COMMANDS):
        label, median_ms = f"{LARGE:,} tasks: {name}", stopwatch.get_median_ms((LARGE, name))
        yield report.compare_slowdown(
            label, median_ms, f"{SMALL} tasks", stopwatch.get_median_ms((SMALL, name)), times=1.3
        )
        yield report.compare_speedup(
            label, median_ms, TASKWARRIOR.name, stopwatch.get_median_ms(name), times=2
        )


def _time_taskwarrior(program, environment, stopwatch):
    _write_taskwarrior_data(Path(environment["HOME"]))
    for number in range(1, PEER_ROUNDS + 1):
        commands = {
            "add": ["add", cli.TITLE],
            "list": ["list", "limit:50"],
            "claim": [str(number), "start"],
            "report": [str(number), "done"],
            "board": ["summary"],
            "search, a common word": [f"/{backlog.COMMON_WORD}/", "list", "limit:50"],
            "search, a rarer word": [f"/{backlog.RARER_WORD}/", "list", "limit:50"],
        }
        for name, arguments in commands.items():
            stopwatch.time_command(name, [program, *arguments], environment)


def _write_taskwarrior_data(home):
    """Write Taskwarrior's data files directly, which is the fastest way to load this many tasks."""
    (home / ".taskrc").write_text("data.location=~\nconfirmation=off\nverbose=nothing\n")
    now = int(time.time())
    with (home / "pending.data").open("w") as pending, (home / "completed.data").open("w") as closed:
        for item in backlog.generate_tasks(LARGE):
            status = _TASKWARRIOR_STATUSES.get(item.status, "pending")
            fields = {
                "description": item.title,
                "end": status != "pending" and now,
                "entry": now,
                "project": item.tags and item.tags[0],
                "status": status,
                "tags": ",".join(item.tags),
                "uuid": uuid.uuid4(),
            }
            line = " ".join(f'{name}:"{value}"' for name, value in fields.items() if value)
            print(f"[{line}]", file=pending if status == "pending" else closed)
