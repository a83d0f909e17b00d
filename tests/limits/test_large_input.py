"""Input at, just above and far above each limit, through each interface that accepts it."""

import base64
import itertools
import json
import subprocess
from contextlib import contextmanager

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from crewboard.bot.http.protocol import MAX_DRAINED_BYTES, MAX_HEADER_BYTES
from crewboard.bot.http_server import MAX_WEBSOCKET_MESSAGE_BYTES
from crewboard.bot.mcp.stdio_proxy import MAX_LINE_BYTES
from crewboard.bot.transfer import drafts, format_detection
from crewboard.bot.transfer.files import MAX_BACKLOG_FILE_MIB
from crewboard.models.core.errors import InvalidInputError
from crewboard.models.core.field_types import (
    MAX_FILE_BYTES,
    MAX_LIST_LENGTH,
    MAX_REQUEST_BYTES,
    MAX_TEXT_LENGTH,
    MAX_TITLE_LENGTH,
)
from crewboard.models.plans.loader import MAX_DEPTH
from crewboard.models.plans.schema import MAX_SLICES
from crewboard.models.system import events
from tests.support import oversized_input
from tests.support.clients import CREWBOARD
from tests.support.mcp import build_tool_call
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
from tests.support.web_client import WebClient

pytestmark = pytest.mark.slow

# The most data that the kernel may buffer between two sockets.
SOCKET_BUFFER_BYTES = 8 * MIB
_numbers = itertools.count()


@contextmanager
def assert_nothing_stored(bot):
    before = bot.read_store(events.get_latest_event_id)
    yield
    assert bot.read_store(events.list_events_after, before, 10) == []


def run_cli(bot, *arguments, chunks=()):
    return run_with_memory_limit([CREWBOARD, *arguments], bot.owner.environment, chunks)


def build_plan_file(size):
    plan = f"name: p{next(_numbers)}\nproject: none\nslices: [One]\n"
    return (plan + '# "Étude"\n' * (size // 11 - 9)).encode().ljust(size, b"#")


@pytest.fixture(params=["REST", "MCP", "web page"])
def add_task_request(request, bot):
    """A function that builds a request head, and a request body that adds a task."""
    headers = {"Host": bot.url.removeprefix("http://"), "Content-Type": "application/json"}
    if request.param == "web page":
        path, web_client = "/chat/say", WebClient.create_signed_in(bot.owner)
        cookie = f"crewboard_{bot.url.rpartition(':')[2]}={web_client.cookie}"
        headers |= {"Origin": bot.url, "Cookie": cookie, "Crewboard-Key": web_client.key}
        body = {"key": f"key-{next(_numbers):08}", "text": "/add Padded"}
    else:
        headers |= {
            "Authorization": f"Bearer {bot.owner.token}",
            "Accept": "application/json, text/event-stream",
        }
        is_rest = request.param == "REST"
        path, body = (
            ("/api/tasks", {"title": "Padded"})
            if is_rest
            else ("/mcp", build_tool_call("task_add", title="Padded"))
        )
    return (
        lambda name, value: build_request_head("POST", path, headers | {name: value}) + b"\r\n",
        json.dumps(body).encode(),
    )


def test_request_body_is_accepted_up_to_limit_and_not_read_beyond_it(bot, add_task_request):
    build_head, body = add_task_request
    chunked_head = build_head("Transfer-Encoding", "chunked")
    oversized_body = body.ljust(MAX_REQUEST_BYTES + 1)
    with assert_nothing_stored(bot):
        for result in (
            send_raw_request(bot.url, build_head("Content-Length", len(oversized_body)), [oversized_body]),
            send_raw_request(bot.url, chunked_head, encode_chunked([oversized_body])),
            send_raw_request(
                bot.url, build_head("Content-Length", UNBOUNDED_SIZE), generate_repeated_chunks(b" ")
            ),
            send_raw_request(bot.url, chunked_head, encode_chunked(generate_repeated_chunks(b"["))),
        ):
            assert result.status == 413
            assert "limit of 2 MiB. Send only the relevant part" in result.output
            assert result.bytes_sent < MAX_REQUEST_BYTES + SOCKET_BUFFER_BYTES
    before, max_size_body = bot.owner("list", search="Padded")["total"], oversized_body[:-1]
    assert (
        send_raw_request(bot.url, build_head("Content-Length", len(max_size_body)), [max_size_body]).status
        == 200
    )
    assert bot.owner("list", search="Padded")["total"] == before + 1
    assert send_raw_request(bot.url, chunked_head, encode_chunked([max_size_body])).status == 200


def test_unauthenticated_unbounded_upload_is_disconnected(bot):
    origin = {"Host": bot.url.removeprefix("http://"), "Origin": bot.url, "Content-Type": "application/json"}
    with assert_nothing_stored(bot):
        for path, status in (("/api/tasks", 401), ("/mcp", 401), ("/signin", 413)):
            request_head = (
                build_request_head("POST", path, origin | {"Content-Length": UNBOUNDED_SIZE}) + b"\r\n"
            )
            result = send_raw_request(
                bot.url, request_head, generate_repeated_chunks(b" "), stop_on_response=False
            )
            assert result.status == status
            assert result.bytes_sent < MAX_DRAINED_BYTES + 2 * SOCKET_BUFFER_BYTES
        assert {WebClient(bot).submit_sign_in_link(f"#web_{n}").status_code for n in range(20)} == {401}
    WebClient.create_signed_in(bot.owner)


def test_request_target_and_headers_have_size_limit(bot):
    request_head = build_request_head("GET", "/health", {"Host": "localhost"})
    padded = (request_head + b"Cookie: ").ljust(MAX_HEADER_BYTES - 4, b"x")
    assert send_raw_request(bot.url, padded + b"\r\n\r\n").status == 200
    for result in (
        send_raw_request(bot.url, padded + b"x\r\n\r\n"),
        send_raw_request(bot.url, padded, generate_repeated_chunks(b"x")),
        send_raw_request(bot.url, request_head, generate_repeated_chunks(b"A: b\r\n")),
        send_raw_request(bot.url, b"GET /?", generate_repeated_chunks(b"x")),
    ):
        assert result.status == 431
        assert "limit of 64 KiB. Send long" in result.output
        assert result.bytes_sent < SOCKET_BUFFER_BYTES


def test_oversized_message_closes_websocket(bot):
    url, headers = f"ws{bot.url[4:]}/ws/events", {"Authorization": f"Bearer {bot.owner.token}"}
    # Messages are compressed, so the last one is only a few kilobytes on the wire.
    for size in (MAX_WEBSOCKET_MESSAGE_BYTES + 1, 16 * MIB):
        with connect(url, additional_headers=headers, proxy=None) as socket:
            socket.send("x" * MAX_WEBSOCKET_MESSAGE_BYTES)
            assert socket.ping().wait(60)
            with pytest.raises(
                ConnectionClosed, match=f"1009 .*limit of {MAX_WEBSOCKET_MESSAGE_BYTES} bytes"
            ):
                socket.send("x" * size)
                list(socket)


def test_text_limit_is_same_on_every_interface(bot):
    task, web_client = bot.owner("add", title="Talk")["id"], WebClient.create_signed_in(bot.owner)
    accept = {"Accept": "application/json, text/event-stream"}
    interfaces = [
        lambda text: bot.owner.request_text("comment", id=task, text=text),
        lambda text: (
            bot.owner.send_request(
                "POST", "/mcp", accept, json=build_tool_call("task_comment", id=task, text=text)
            ).text
        ),
        lambda text: run_cli(bot, "comment", task, "-", chunks=[text.encode()]).output,
        lambda text: web_client.send_message(f"/comment {task} {text}").text,
    ]
    for add_comment in interfaces:
        with assert_nothing_stored(bot):
            for text in ("🙂" * (MAX_TEXT_LENGTH + 1), "a: b " * 39_000):
                assert "the limit is 64,000" in add_comment(text)
        add_comment("🙂" * MAX_TEXT_LENGTH)
    assert [len(comment["text"]) for comment in bot.owner("show", id=task)["comments"]] == [
        MAX_TEXT_LENGTH
    ] * len(interfaces)
    with assert_nothing_stored(bot):
        response = web_client.post("/chat/say", {"key": "pasted-log", "text": "/add x " + "a " * 900_000})
        assert response.status_code == 413
        assert "the limit is 200,000" in response.text
        assert "the limit is 300" in bot.phone.send_message("/add " + "x" * (MAX_TITLE_LENGTH + 1)).text
    assert "x" * 50 in bot.phone.send_message("/add " + "x" * MAX_TITLE_LENGTH).text


@pytest.mark.parametrize(
    ("operation", "limit", "params"),
    [
        ("add", MAX_TITLE_LENGTH, lambda size: {"title": "x" * size}),
        ("add", MAX_LIST_LENGTH, lambda size: {"title": "x", "tag": [f"t{n}" for n in range(size)]}),
        ("add", 50, lambda size: {"title": "x", "tag": "x" * size}),
        ("member add", 32, lambda size: {"name": "x" * size}),
        ("queue create", 64, lambda size: {"queue": "x" * size}),
        ("list", 1000, lambda size: {"limit": size}),
        ("story", 200, lambda size: {"title": "x", "body": "- x\n" * size}),
        ("job enqueue", 100_000, lambda size: {"command": "#" * size, "cwd": "/"}),
    ],
)
def test_value_is_accepted_up_to_its_limit(bot, operation, limit, params):
    with assert_nothing_stored(bot):
        error = bot.owner.assert_error(operation, **params(limit + 1))
        assert error.code == "INVALID_INPUT"
        assert str(limit) in error.message.replace(",", "")
        assert bot.owner.assert_error(operation, **params(100_001)).code == "INVALID_INPUT"
    result = bot.owner(operation, **params(limit))
    if operation == "job enqueue":
        assert bot.owner("job wait", id=result["id"])["status"] == "completed"


def test_plan_file_limit_is_same_on_every_interface(bot, tmp_path):
    web_client, path = WebClient.create_signed_in(bot.owner), tmp_path / "plan.yaml"
    accept = {"Accept": "application/json, text/event-stream"}
    interfaces = [
        lambda plan: bot.owner.request_text("plan add", file=plan.decode()),
        lambda plan: (
            bot.owner.send_request(
                "POST", "/mcp", accept, json=build_tool_call("plan_add", file=plan.decode())
            ).text
        ),
        lambda plan: path.write_bytes(plan) and run_cli(bot, "plan", "add", path).output,
        lambda plan: run_cli(bot, "plan", "add", "-", chunks=[plan]).output,
        lambda plan: bot.phone.send_message("/plan add", file=("plan.yaml", plan)).text,
        lambda plan: web_client.send_message("/plan add", file=plan).text,
    ]
    for add_plan in interfaces:
        with assert_nothing_stored(bot):
            assert "larger than the limit of 1 MiB" in add_plan(build_plan_file(MAX_FILE_BYTES + 1))
        plan = build_plan_file(MAX_FILE_BYTES)
        add_plan(plan)
        assert bot.owner("plan show", name=plan.split()[1].decode())["verified"]
    with assert_nothing_stored(bot):
        # The fake server would reject a download of this size, so the bot cannot have requested one.
        assert (
            "limit of 1 MiB" in bot.phone.send_message("/plan add", file=("plan.yaml", bytes(21 * MIB))).text
        )
        attachment = {"name": "plan.yaml", "content": base64.b64encode(bytes(4 * MIB)).decode()}
        assert web_client.post("/chat/say", {"key": "12345678", "file": attachment}).status_code == 413


def test_small_plan_file_cannot_expand_to_huge_plan(bot):
    def build_plan_with_slices(count):
        return f"name: wide\nproject: none\nslices: [{'x,' * count}]"

    with assert_nothing_stored(bot):
        for plan, expected_message in [
            (oversized_input.build_nested_yaml_aliases(30), "limit of 100,000 values or 4 MiB"),
            (f"a: &a {'x' * 100_000}\nb: [{'*a,' * 10_000}]", "limit of 100,000 values or 4 MiB"),
            ("a: " + "[" * (MAX_DEPTH + 1) + "]" * (MAX_DEPTH + 1), "nested more than 10 deep"),
            ("[" * MAX_FILE_BYTES, "nested more than 10 deep"),
            ("- " * (MAX_FILE_BYTES // 2), "nested more than 10 deep"),
            (build_plan_with_slices(MAX_SLICES + 1), "201 slices, and the limit is 200"),
            (json.dumps({"name": "a", "slices": [{}] * 200_000}), "the limit is 200"),
        ]:
            assert expected_message in bot.owner.assert_error("plan add", file=plan).message
    assert (
        len(bot.owner("plan add", file=build_plan_with_slices(MAX_SLICES), queue="none")["slices"])
        == MAX_SLICES
    )


def test_cli_stops_reading_unbounded_input_just_past_limit(bot, tmp_path):
    huge = create_sparse_file(tmp_path / "huge", UNBOUNDED_SIZE)
    with assert_nothing_stored(bot):
        for arguments in (
            ["add", "Title", "--plan", "-"],
            ["job", "enqueue", "--stdin"],
            ["plan", "add", "/dev/stdin"],
            ["plan", "add", huge],
        ):
            result = run_cli(bot, *arguments, chunks=generate_repeated_chunks(b"y\n"))
            assert result.status == 2
            assert "larger than the limit of 1 MiB.\nHint:" in result.output
            assert result.bytes_sent < 2 * MAX_FILE_BYTES


def test_stdio_mcp_rejects_large_call_and_exits_on_unbounded_line(bot):
    initialize_params = {
        "protocolVersion": "2025-11-25",
        "capabilities": {},
        "clientInfo": {"name": "a", "version": "1"},
    }
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([CREWBOARD, "mcp"], env=bot.coder.environment, **pipes) as server:
        oversized_input.set_memory_limit(server.pid, oversized_input.CLIENT_MEMORY_LIMIT)

        def send_message(message, size=0):
            server.stdin.write(json.dumps(message).encode().ljust(size - 1) + b"\n")
            server.stdin.flush()
            return json.loads(server.stdout.readline())["result"]

        send_message({"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": initialize_params})
        with assert_nothing_stored(bot):
            error_result = send_message(build_tool_call("task_add", title="x" * MAX_REQUEST_BYTES))
        assert "limit of 2 MiB" in error_result["structuredContent"]["message"]
        assert (
            send_message(build_tool_call("task_add", title="Fits"), MAX_LINE_BYTES)["structuredContent"][
                "title"
            ]
            == "Fits"
        )
        bytes_sent = oversized_input.write_stdin(server, generate_repeated_chunks(b"x"))
        assert server.wait(60) == 2
        assert bytes_sent < MAX_LINE_BYTES + MIB
        assert b"longer than the limit of 8 MiB.\nHint:" in server.stderr.read()


def test_import_streams_lines_and_rejects_invalid_file_early(bot, tmp_path):
    max_size, path = MAX_BACKLOG_FILE_MIB * MIB, tmp_path / "issues.jsonl"
    with assert_nothing_stored(bot):
        for size, expected_message in (
            (max_size + 1, "larger than the limit of 512 MiB"),
            (max_size, "is not from beads"),
        ):
            result = run_cli(bot, "import", create_sparse_file(path, size))
            assert result.status == 2
            assert expected_message in result.output
            assert "Nothing was imported" in result.output
        with create_sparse_file(path, max_size).open("r+b") as file:
            file.write(b'{"tasks": [')
        assert "does not fit in the memory" in run_cli(bot, "import", path).output
    # Read at once, at four bytes per character because of the emoji, this would exceed the memory limit.
    issue = {"title": "🙂", "issue_type": "task", "status": "open"}
    lines = (
        json.dumps(issue | {"id": f"a-{n}"}, ensure_ascii=False).ljust(MIB // 2) + "\n" for n in range(100)
    )
    with path.open("w", encoding="utf-8") as file:
        file.writelines(lines)
    assert json.loads(run_cli(bot, "import", path, "--json").output)["data"]["created"] == 100
    path.unlink()


def test_config_file_has_size_limit(bot, tmp_path):
    config = create_sparse_file(tmp_path / "config.toml", UNBOUNDED_SIZE)
    result = run_with_memory_limit([CREWBOARD, "run"], bot.environment | {"CREWBOARD_HOME": str(tmp_path)})
    assert result.status == 1
    assert f"{config} is larger than the limit of 1 MiB" in result.output


def test_import_has_task_count_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(drafts, "MAX_TASKS", 2)
    issue, path = {"id": "a-1", "title": "One", "status": "open"}, tmp_path / "backlog"
    for build_content in (
        lambda n: f"{json.dumps(issue)}\n" * n,
        lambda n: json.dumps({"tasks": [issue] * n}),
    ):
        path.write_text(build_content(2))
        assert len(format_detection.read_backlog(path).drafts) == 2
        path.write_text(build_content(3))
        with pytest.raises(InvalidInputError, match="limit of 2 tasks"):
            format_detection.read_backlog(path)
