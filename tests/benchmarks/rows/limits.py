"""Time to reject input far above a limit, under a memory cap."""

import json
import re
import tempfile
import time
from pathlib import Path

from tests.benchmarks import report
from tests.benchmarks.timing import Stopwatch
from tests.support import oversized_input
from tests.support.oversized_input import (
    MIB,
    UNBOUNDED_SIZE,
    build_request_head,
    create_sparse_file,
    encode_chunked,
    generate_repeated_chunks,
    run_with_memory_limit,
    send_raw_request,
)

ORDER = 78
PEERS = []

ROUNDS = 5


def run_benchmark(context):
    stopwatch, directory = Stopwatch(), Path(tempfile.mkdtemp(dir=context.scratch))
    with context.run_bot() as bot:
        oversized_input.set_memory_limit(bot.process.pid)
        cases = _build_cases(context, bot, directory)
        for _ in range(ROUNDS):
            for name, (run_case, expected_text, _) in cases.items():
                started_at = time.perf_counter()
                outcome = run_case()
                stopwatch.record_duration(name, time.perf_counter() - started_at)
                assert expected_text in outcome.output, (name, outcome)
        assert bot.call_api("GET", "/api/tasks")["total"] == 0
        peak_kib = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{bot.process.pid}/status").read_text())[1])
    for name, (_, _, limit) in cases.items():
        yield report.compare_to_limit(f"Refuse {name}", stopwatch.get_median_ms(name), limit=limit)
    yield report.compare_to_limit(
        "The bot's peak memory during those", peak_kib / 1024, limit=200, unit="MiB"
    )


def _build_cases(context, bot, directory):
    """Return, by case name: a callable, the expected error text, and the target in milliseconds."""
    huge_file = create_sparse_file(directory / "huge", UNBOUNDED_SIZE)
    invalid_file = create_sparse_file(directory / "wrong", 512 * MIB)

    def post_request(path, headers, chunks):
        headers |= {"Host": "localhost", "Authorization": f"Bearer {bot.token}"}
        return send_raw_request(bot.url, build_request_head("POST", path, headers) + b"\r\n", chunks)

    def post_unbounded_body(path):
        return post_request(
            path, {"Transfer-Encoding": "chunked"}, encode_chunked(generate_repeated_chunks(b" "))
        )

    def post_plan(text):
        body = json.dumps({"file": text}).encode()
        return post_request("/api/plans", {"Content-Length": len(body)}, [body])

    def run_capped_cli(*arguments):
        environment = bot.environment | {"CREWBOARD_TOKEN": bot.token}
        return run_with_memory_limit(
            [context.crewboard, *arguments], environment, generate_repeated_chunks(b"x")
        )

    return {
        "an endless body over REST": (lambda: post_unbounded_body("/api/tasks"), "2 MiB", 100),
        "an endless body over MCP": (lambda: post_unbounded_body("/mcp"), "2 MiB", 100),
        "an endless address": (
            lambda: send_raw_request(bot.url, b"GET /", generate_repeated_chunks(b"x")),
            "64 KiB",
            100,
        ),
        "a plan whose aliases stand for 10³⁰ values": (
            lambda: post_plan(oversized_input.build_nested_yaml_aliases(30)),
            "100,000",
            100,
        ),
        "a plan nested a million deep": (lambda: post_plan("[" * MIB), "10 deep", 500),
        "an endless pipe to the CLI": (lambda: run_capped_cli("add", "Title", "--plan", "-"), "1 MiB", 100),
        "a plan file of 4 GiB": (lambda: run_capped_cli("plan", "add", huge_file), "1 MiB", 100),
        # These two import the bot's libraries first, which accounts for nearly all of their time.
        "an import of 512 MiB that is no backlog": (
            lambda: run_capped_cli("import", invalid_file),
            "is not from",
            2000,
        ),
        "an endless line to `crewboard mcp`": (lambda: run_capped_cli("mcp"), "8 MiB", 2000),
    }
