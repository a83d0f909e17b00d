"""An MCP call compared with the equivalent REST request. They alternate on persistent connections."""

import json
import subprocess
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection

from tests.benchmarks import report
from tests.benchmarks.boards import LARGE
from tests.benchmarks.timing import Stopwatch

ORDER = 35
PEERS = []

ROUNDS = 60
PROTOCOL_VERSION = "2025-11-25"
# A tool, its arguments, and the method and path of the equivalent REST request.
CALLS = [
    ("task_add", {"title": "Fix the export of invoices"}, "POST", "/api/tasks"),
    ("task_show", {"id": 50002}, "GET", "/api/tasks/50002"),
    ("task_list", {"limit": 50}, "GET", "/api/tasks?limit=50"),
]


def run_benchmark(context):
    stopwatch = Stopwatch()

    def time_request(name, send_request, *arguments):
        started_at = time.perf_counter()
        response = send_request(*arguments)
        stopwatch.record_duration(name, time.perf_counter() - started_at)
        assert response.get("ok") or not response["result"]["isError"], response

    with (
        context.run_bot(LARGE) as bot,
        _connect_http(bot) as rest,
        _connect_http(bot) as http,
        _connect_stdio(context, bot) as stdio,
    ):
        for _ in range(ROUNDS):
            for tool, arguments, method, path in CALLS:
                call = _build_request("tools/call", name=tool, arguments=arguments)
                time_request((tool, "REST"), rest, method, path, arguments if method == "POST" else None)
                time_request((tool, "HTTP"), http, "POST", "/mcp", call)
                time_request((tool, "stdio"), stdio, call)
    for tool, *_ in CALLS:
        for transport in ("HTTP", "stdio"):
            mcp_ms = stopwatch.get_median_ms((tool, transport))
            rest_ms = stopwatch.get_median_ms((tool, "REST"))
            yield report.compare_overhead(f"MCP over {transport}: `{tool}`", mcp_ms, "REST", rest_ms, by=10)


def _build_request(method, **params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


@contextmanager
def _connect_http(bot):
    headers = {
        "Authorization": f"Bearer {bot.token}",
        "Accept": "application/json, text/event-stream",
        "Content-Type": "application/json",
        "MCP-Protocol-Version": PROTOCOL_VERSION,
    }
    with closing(HTTPConnection(bot.url.removeprefix("http://"))) as connection:

        def send_request(method, path, body):
            connection.request(method, path, body and json.dumps(body).encode(), headers)
            return json.load(connection.getresponse())

        yield send_request


@contextmanager
def _connect_stdio(context, bot):
    command, environment = [context.crewboard, "mcp"], bot.environment | {"CREWBOARD_TOKEN": bot.token}
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as proxy:

        def write_message(message):
            proxy.stdin.write(json.dumps(message).encode() + b"\n")
            proxy.stdin.flush()

        def send_request(message):
            write_message(message)
            return json.loads(proxy.stdout.readline())

        client = {"name": "benchmark", "version": "1"}
        send_request(
            _build_request("initialize", protocolVersion=PROTOCOL_VERSION, capabilities={}, clientInfo=client)
        )
        write_message({"jsonrpc": "2.0", "method": "notifications/initialized"})
        yield send_request
