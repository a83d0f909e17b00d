"""Whole-process CLI time to validate many plans against a large repository."""

import json
import subprocess
import tempfile

from tests.benchmarks import report
from tests.benchmarks.timing import Stopwatch

ORDER = 65
PEERS = []

PLAN_COUNT, SLICE_COUNT, FILE_COUNT, QUEUE_COUNT, ROUNDS = 200, 20, 50_000, 4, 5


def run_benchmark(context):
    repo, stopwatch = tempfile.mkdtemp(dir=context.scratch), Stopwatch()
    environment = context.create_environment()
    subprocess.run(["git", "init", "--quiet", "--bare", "-b", "main", repo], env=environment, check=True)
    _commit_files(repo, environment, map(_build_path, range(FILE_COUNT)))
    with context.run_bot(projects__app__repo=repo) as bot:
        for queue in range(QUEUE_COUNT):
            bot.call_api("POST", "/api/queues", queue=f"lane{queue}")
        for number in range(PLAN_COUNT):
            assert bot.call_api(
                "POST", "/api/plans", file=_build_plan(number), queue=f"lane{number % QUEUE_COUNT}"
            )["verified"]
        for round in range(ROUNDS):
            # The branch advances in each round, so no cached file listing is reused.
            _commit_files(repo, environment, [f"round{round}"], "from refs/heads/main^0\n")
            stdout = stopwatch.time_command(
                "validate", [context.crewboard, "queue", "validate", "--json"], bot.environment
            )
            plans = [
                plan for queue in json.loads(stdout)["data"]["queues"].values() for plan in queue["plans"]
            ]
            assert len(plans) == PLAN_COUNT and all(
                plan["verified"] and not plan["order_problems"] for plan in plans
            )
    label = f"Validate {PLAN_COUNT} plans of {SLICE_COUNT} slices against {FILE_COUNT:,} files"
    yield report.compare_to_limit(label, stopwatch.get_median_ms("validate"), limit=1000)


def _build_path(number):
    return f"src/area{number % 50}/part{number % 1000}/module{number}.py"


def _build_plan(number):
    """Build a plan whose slices cite the repository, the previous slice and the queue's previous plan."""

    def build_slice(step):
        previous_slice_paths = [f"new/plan{number}/step{step - 1}.py"] if step else []
        previous_plan_paths = (
            [f"new/plan{number - QUEUE_COUNT}/step{step}.py"] if number >= QUEUE_COUNT else []
        )
        return {
            "key": f"step{step}",
            "title": f"Step {step} of plan {number}",
            "after": [f"step{step - 1}"] if step else [],
            "reads": [
                _build_path((number * 131 + step * 17) % FILE_COUNT),
                *previous_slice_paths,
                *previous_plan_paths,
            ],
            "edits": [_build_path(number * SLICE_COUNT + step)],
            "creates": [f"new/plan{number}/step{step}.py"],
        }

    return {"name": f"plan{number}", "slices": [build_slice(step) for step in range(SLICE_COUNT)]}


def _commit_files(repo, environment, paths, parent=""):
    stream = (
        "blob\nmark :1\ndata 0\ncommit refs/heads/main\ncommitter Bench <bench@example.com> 1 +0000\ndata 0\n"
    )
    stream += parent + "".join(f"M 100644 :1 {path}\n" for path in paths)
    subprocess.run(
        ["git", "-C", repo, "fast-import", "--quiet"], input=stream.encode(), env=environment, check=True
    )
