"""The assumptions that bot/http/protocol.py makes about uvicorn. tests/limits also covers its size limits."""

import asyncio
import re
import signal
import socket
import time
from email.utils import parsedate_to_datetime
from urllib.parse import urlsplit

import uvicorn

from crewboard.bot.http.protocol import MAX_HEADER_BYTES, EmbeddedServer
from tests.support.wait_utils import wait_until

H2C_UPGRADE_HEADERS = (
    "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAAAAIAAAAB\r\n"
)


def build_request(board, line, headers="", body=""):
    base_headers = f"Authorization: Bearer {board.owner.token}\r\nContent-Length: {len(body)}\r\n"
    return f"{line} HTTP/1.1\r\nHost: board\r\n{base_headers}{headers}\r\n{body}".encode()


def open_connection(board):
    address = urlsplit(board.url)
    return socket.create_connection((address.hostname, address.port), timeout=30)


def read_until_eof(connection):
    return b"".join(iter(lambda: connection.recv(1 << 16), b"")).decode()


def test_h2c_upgrade_request_preserves_body_and_pipeline_order(board):
    def build_add_request(title, headers):
        return build_request(board, "POST /api/tasks", headers, f'{{"title": "{title}"}}')

    with open_connection(board) as connection:
        head, _, body = build_add_request(
            "Apart", f"{H2C_UPGRADE_HEADERS}Expect: 100-continue\r\n"
        ).partition(b"{")
        connection.sendall(head)
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        close_headers = "Connection: close, Upgrade\r\nUpgrade: h2c\r\n"
        connection.sendall(
            b"{"
            + body
            + build_add_request("Together", H2C_UPGRADE_HEADERS)
            + build_add_request("Plain", "")
            + build_add_request("Last", close_headers)
        )
        titles = re.findall(r'"title":"(\w+)"', read_until_eof(connection))
    assert titles == ["Apart", "Together", "Plain", "Last"]


def test_head_request_for_stream_closes_connection(board):
    with open_connection(board) as connection:
        connection.sendall(build_request(board, "HEAD /api/events"))
        head = connection.recv(1 << 16).decode()
    assert head.startswith("HTTP/1.1 200") and "connection: close" in head


def test_response_has_current_date_header(board):
    def get_response_timestamp():
        return parsedate_to_datetime(board.http.get(f"{board.url}/health").headers["date"]).timestamp()

    started_at = int(time.time())
    first_timestamp = get_response_timestamp()
    assert started_at <= first_timestamp <= time.time()
    wait_until(lambda: get_response_timestamp() > first_timestamp)


def test_oversized_headers_get_431_with_date_header(board):
    response = board.http.get(f"{board.url}/health", headers={"Cookie": "x" * MAX_HEADER_BYTES})
    assert response.status_code == 431
    assert parsedate_to_datetime(response.headers["date"])


def test_server_neither_ticks_nor_replaces_signal_handlers():
    server = EmbeddedServer(uvicorn.Config(lambda: None, lifespan="off", log_config=None))

    async def run_server():
        original_handler = signal.getsignal(signal.SIGTERM)
        task = asyncio.create_task(server.serve([socket.create_server(("127.0.0.1", 0))]))
        while not server.started:  # noqa: ASYNC110
            await asyncio.sleep(0)
        assert signal.getsignal(signal.SIGTERM) is original_handler
        server.request_shutdown()
        await task

    asyncio.run(run_server())
    # uvicorn's first tick would have set these.
    assert server.server_state.default_headers == []
