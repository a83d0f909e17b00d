"""Whole-process time of CLI commands, compared with Hermes's board and with Python's startup."""

import json

from tests.benchmarks import backlog, boards, report
from tests.benchmarks.peers import PyPIPeer
from tests.benchmarks.timing import Stopwatch

ORDER = 10
HERMES = PyPIPeer("hermes kanban 0.19", "hermes", ("hermes-agent==0.19.*",), python="3.14")
PEERS = [HERMES]

ROUNDS = 15
VERBS = ("add", "list", "claim", "report")
TITLE = "Fix the export of invoices"
EVIDENCE = "41 passed in 3.2 s"


def run_benchmark(context):
    stopwatch, hermes = Stopwatch(), HERMES.find_program("hermes")
    hermes_environment = context.create_environment(HERMES_DISABLE_LAZY_INSTALLS="1")
    if hermes:
        stopwatch.time_command("set-up", [hermes, "kanban", "init"], hermes_environment)
    with context.run_bot(boards.SMALL) as bot:
        for _ in range(ROUNDS):
            time_crewboard_commands(context, bot, stopwatch, "ours")
            stopwatch.time_command("python", [context.python, "-c", "pass"], bot.environment)
            if hermes:
                _time_hermes_commands(hermes, hermes_environment, stopwatch)
    for verb in VERBS:
        median_ms = stopwatch.get_median_ms(("ours", verb))
        yield report.compare_speedup(
            f"CLI `{verb}`", median_ms, HERMES.name, stopwatch.get_median_ms(verb), times=6
        )
    slowest_ms = max(stopwatch.get_median_ms(("ours", verb)) for verb in VERBS)
    yield report.compare_slowdown(
        "The slowest of those", slowest_ms, "`python -c pass`", stopwatch.get_median_ms("python"), times=5
    )


def time_crewboard_commands(context, bot, stopwatch, label):
    """Time each verb and record it under the key (`label`, verb)."""
    worker_environment = bot.environment | {"CREWBOARD_TOKEN": bot.issue_token(backlog.WORKERS[0])}

    def time_verb(environment, verb, *arguments):
        return stopwatch.time_command((label, verb), [context.crewboard, verb, *arguments], environment)

    time_verb(bot.environment, "add", TITLE)
    time_verb(bot.environment, "list")
    task_id = json.loads(time_verb(worker_environment, "claim", "--json"))["data"]["id"]
    time_verb(worker_environment, "report", str(task_id), "--evidence", EVIDENCE)


def _time_hermes_commands(hermes, environment, stopwatch):
    def time_verb(verb, *arguments):
        return stopwatch.time_command(verb, [hermes, "kanban", *arguments], environment)

    task_id = json.loads(time_verb("add", "create", TITLE, "--json"))["id"]
    time_verb("list", "list")
    time_verb("claim", "claim", task_id)
    time_verb("report", "complete", task_id, "--result", EVIDENCE)
