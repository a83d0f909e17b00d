"""Whole-process time to import a large backlog into an empty board, with a concurrent writer."""

import itertools
import json
import random
import subprocess
import tempfile
import time
from pathlib import Path

import yaml

from tests.benchmarks import report

ORDER = 75
PEERS = []

TASK_COUNT = 10_000
# One task in ten is a parent of the next five.
PARENT_INTERVAL, CHILD_COUNT = 10, 5


def run_benchmark(context):
    slowest_seconds = 0
    for name, write in (
        ("beads", _write_beads),
        ("Backlog.md", _write_backlog_md),
        ("Taskmaster", _write_taskmaster),
    ):
        directory = Path(tempfile.mkdtemp(dir=context.scratch))
        write(directory, _generate_tasks())
        with context.run_bot() as bot, (directory / "result").open("w+") as result:
            command, started_at = [context.crewboard, "import", directory, "--json"], time.perf_counter()
            with subprocess.Popen(command, env=bot.environment, stdout=result) as import_process:
                while import_process.poll() is None:
                    requested_at = time.perf_counter()
                    bot.call_api("POST", "/api/tasks", title="Meanwhile")
                    slowest_seconds = max(slowest_seconds, time.perf_counter() - requested_at)
                    time.sleep(0.05)
            seconds = time.perf_counter() - started_at
            result.seek(0)
            assert json.load(result)["data"]["created"] == TASK_COUNT
        yield report.compare_to_limit(f"Import {TASK_COUNT:,} tasks from {name}", seconds, limit=10, unit="s")
    yield report.compare_to_limit(
        "The slowest `add` during those imports", slowest_seconds * 1000, limit=1000
    )


def _generate_tasks():
    rng = random.Random(6)
    vocabulary = ["".join(rng.choices("abcdefghiklmnoprstu", k=rng.randint(3, 9))) for _ in range(20_000)]
    weights = list(itertools.accumulate(1 / rank for rank in range(1, len(vocabulary) + 1)))

    def generate_text(word_count):
        return " ".join(rng.choices(vocabulary, cum_weights=weights, k=word_count))

    for number in range(TASK_COUNT):
        parent_offset = number % PARENT_INTERVAL
        yield {
            "id": number + 1,
            "title": generate_text(6),
            "text": generate_text(40),
            "comment": generate_text(12),
            "done": number // PARENT_INTERVAL % 2 == 0,
            "parent": number + 1 - parent_offset if 0 < parent_offset <= CHILD_COUNT else None,
            "after": [number] if parent_offset not in (0, 1, CHILD_COUNT + 1) else [],
        }


def _write_beads(directory, tasks):
    with (directory / "issues.jsonl").open("w") as file:
        for task in tasks:
            links = [(id, "blocks") for id in task["after"]] + [(task["parent"], "parent-child")]
            issue = {
                "id": f"app-{task['id']}",
                "title": task["title"],
                "description": task["text"],
                "status": "closed" if task["done"] else "open",
                "priority": 2,
                "issue_type": "task",
                "created_at": "2026-01-02T03:04:05Z",
                "dependencies": [{"depends_on_id": f"app-{id}", "type": kind} for id, kind in links if id],
                "comments": [{"author": "coder", "text": task["comment"]}],
            }
            print(json.dumps(issue), file=file)


def _write_backlog_md(directory, tasks):
    (directory / "tasks").mkdir()
    for task in tasks:
        fields = {
            "id": f"TASK-{task['id']}",
            "title": task["title"],
            "status": "Done" if task["done"] else "To Do",
            "created_date": "2026-01-02 03:04",
            "dependencies": [f"TASK-{id}" for id in task["after"]],
            "parent_task_id": task["parent"] and f"TASK-{task['parent']}",
        }
        body = (
            f"## Description\n\n{task['text']}\n\n## Comments\n\nauthor: coder\n---\n{task['comment']}\n---\n"
        )
        (directory / f"tasks/task-{task['id']} - Work.md").write_text(
            f"---\n{yaml.safe_dump(fields)}---\n{body}"
        )


def _write_taskmaster(directory, tasks):
    top_level_tasks = {}
    for task in tasks:
        record = {
            "id": task["id"] - (task["parent"] or 0),
            "title": task["title"],
            "description": task["text"],
            "details": task["comment"],
            "status": "done" if task["done"] else "pending",
            "dependencies": [id - (task["parent"] or 0) for id in task["after"]],
            "subtasks": [],
        }
        if task["parent"]:
            top_level_tasks[task["parent"]]["subtasks"].append(record)
        else:
            top_level_tasks[task["id"]] = record
    (directory / "tasks.json").write_text(json.dumps({"master": {"tasks": list(top_level_tasks.values())}}))
