"""A plan of trivial slices, from the start of its queue to the last landing."""

import json
import subprocess
import time
from pathlib import Path

from tests.benchmarks import report
from tests.benchmarks.peers import PyPIPeer
from tests.benchmarks.timing import Stopwatch

ORDER = 55
# GitPython 3.3 needs Git 2.42, and Debian 12 has 2.39.
SNODO = PyPIPeer("Snodo 0.26, mock coder", "snodo", ("snodo==0.26.*", "gitpython<3.3"))
PEERS = [SNODO]

ROUNDS = 3
EXTRA_SLICE_COUNT = 20
CHECK = "true"
GIT_CONFIG = "[user]\nname = Bench\nemail = bench@example.invalid\n"


def run_benchmark(context):
    stopwatch, snodo = Stopwatch(), SNODO.find_program("snodo")
    repo = _create_repository(context.create_environment())
    with context.run_bot(projects__app__repo=repo, projects__app__check=CHECK) as bot:
        _run_plan(context, bot, stopwatch, "warm-up", 1)
        for number in range(ROUNDS):
            single_slice_seconds = _run_plan(context, bot, stopwatch, f"one{number}", 1)
            chain_seconds = _run_plan(context, bot, stopwatch, f"many{number}", 1 + EXTRA_SLICE_COUNT)
            baseline_seconds = _time_baseline_commands(context.create_environment())
            stopwatch.record_duration("one", single_slice_seconds)
            stopwatch.record_duration("further", (chain_seconds - single_slice_seconds) / EXTRA_SLICE_COUNT)
            stopwatch.record_duration("bare", baseline_seconds / EXTRA_SLICE_COUNT)
            if snodo:
                _time_snodo(snodo, context, stopwatch)
    file_count, expected_count = len(list(repo.glob("*.txt"))), 2 + ROUNDS * (2 + EXTRA_SLICE_COUNT)
    assert file_count == expected_count, f"{expected_count - file_count} slices did not land."
    median_ms = stopwatch.get_median_ms
    yield report.compare_speedup(
        "A plan of one slice", median_ms("one"), SNODO.name, median_ms("snodo"), times=10
    )
    yield report.compare_without_target(
        "Each further slice", median_ms("further"), "the bare git and check commands", median_ms("bare")
    )


def _create_repository(environment):
    home = Path(environment["HOME"])
    (home / ".gitconfig").write_text(GIT_CONFIG)
    _run_shell(
        "git init -q -b main app; cd app; echo one > notes.txt; git add .; git commit -qm First", environment
    )
    return home / "app"


def _run_shell(script, environment):
    subprocess.run(["bash", "-ec", script], env=environment, cwd=environment["HOME"], check=True)


def _run_plan(context, bot, stopwatch, name, count):
    """Run a plan of `count` slices and return the seconds. Each depends on the previous, so none overlap."""
    slices = [
        {
            "key": f"s{n}",
            "title": f"Slice {n}",
            "run": f"echo {n} > {name}-{n}.txt",
            "after": [f"s{n - 1}"][:n],
        }
        for n in range(count)
    ]
    bot.call_api("POST", "/api/queues/pause")
    bot.call_api("POST", "/api/plans", file={"name": name, "slices": slices})
    started_at = time.perf_counter()
    stdout = stopwatch.time_command("start", [context.crewboard, "queue", "run", "--json"], bot.environment)
    job = json.loads(stdout)["data"]["runs"][0]["job_id"]
    stopwatch.time_command("wait", [context.crewboard, "job", "wait", job], bot.environment)
    return time.perf_counter() - started_at


def _time_baseline_commands(environment):
    """Time the minimal commands that work in a worktree, check a clean checkout, land and clean up."""
    _create_repository(environment)
    script = f"""
        cd app
        for n in $(seq {EXTRA_SLICE_COUNT}); do
            git worktree add -q --detach .work main
            (cd .work; bash -c "echo $n > $n.txt"; git add --all; git commit -qm "Slice $n")
            commit=$(git -C .work rev-parse HEAD)
            git worktree add -q --detach .check $commit
            (cd .check; bash -c {CHECK})
            git merge -q --ff-only $commit
            git worktree remove --force .work
            git worktree remove --force .check
        done
    """
    started_at = time.perf_counter()
    _run_shell(script, environment)
    return time.perf_counter() - started_at


def _time_snodo(snodo, context, stopwatch):
    """Time Snodo in a new repository, because its mock coder always writes the same files."""
    # Without these variables, Snodo's LiteLLM would spend time on downloads that cannot succeed here.
    environment = context.create_environment(
        LITELLM_LOCAL_MODEL_COST_MAP="True", LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS="True"
    )
    repo = _create_repository(environment)
    command_prefix = ["env", f"--chdir={repo}", snodo]
    init_options = ["--template", "solo", "--mode", "producer", "--delivery", "local_merge", "--yes"]
    for command in (
        ["init", *init_options, "--test-command", CHECK],
        ["plan", "create", "Add a greeting", "--name", "one", "--mock"],
        ["plan", "add-task", "one", "1.1_greet", "--spec-file", "notes.txt"],
        ["plan", "validate", "one"],
    ):
        stopwatch.time_command("set-up", [*command_prefix, *command], environment)
    stopwatch.time_command("snodo", [*command_prefix, "queue", "run", "--mock"], environment)
    assert (repo / "src/hello.py").exists(), "Snodo did not land its slice."
