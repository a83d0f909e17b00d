"""The same tools over HTTP (`/mcp`) and stdio, in the legacy and current protocol revisions."""

import json
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import psutil
import pytest

from tests.support.clients import Client, run_cli
from tests.support.mcp import build_tool_call, connect_over_http, connect_over_stdio, open_mcp_connections
from tests.support.wait_utils import wait_until

pytestmark = pytest.mark.slow

ACCEPT_HEADERS = {"Accept": "application/json, text/event-stream"}


def count_waiting_workers(board):
    return board.owner("status")["waiting_workers"]


@pytest.mark.parametrize("mode", ["auto", "legacy"])
@pytest.mark.parametrize("transport", [connect_over_http, connect_over_stdio])
def test_worker_waits_cancels_claims_and_reports(board, connect, transport, mode):
    ada = connect(board.add_agent("ada"), transport, mode)
    assert "task_claim" in ada.client.instructions
    assert "task_claim" in ada.get_tools_by_name()
    assert "task_verify" not in ada.get_tools_by_name()
    assert "task_report" in ada.call_method("get_prompt", "worker_guide").messages[0].content.text
    assert "task_report" in ada.call_method("read_resource", "crewboard://guides/worker").contents[0].text

    cancelled_claim = ada.start_call("task_claim", wait="10m")
    wait_until(lambda: count_waiting_workers(board))
    cancelled_claim.cancel()
    wait_until(lambda: not count_waiting_workers(board), "the wait to end")

    claim = ada.start_call("task_claim", wait="10m")
    wait_until(lambda: count_waiting_workers(board))
    assert ada("whoami")["name"] == "ada"
    board.owner("add", title="Fix the café’s <menu>")
    assert claim.result().structured_content["title"] == "Fix the café’s <menu>"
    assert ada("task_report", id="#1", evidence="41 passed")["status"] == "review"
    assert ada.assert_error("task_verify", id=1, approve=True).code == "FORBIDDEN"


def test_wait_ends_when_connection_closes(board):
    body, address = json.dumps(build_tool_call("task_claim", wait="10m")), urlsplit(board.url)
    with socket.create_connection((address.hostname, address.port)) as connection:
        connection.sendall(
            f"POST /mcp HTTP/1.1\r\nHost: {address.netloc}\r\n"
            f"Authorization: Bearer {board.add_agent('ada').token}\r\n"
            "Accept: application/json\r\nContent-Type: application/json\r\n"
            f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        wait_until(lambda: count_waiting_workers(board))
    wait_until(lambda: not count_waiting_workers(board), "the wait to end")


def test_wait_ends_when_stdio_client_disconnects(board):
    with open_mcp_connections() as connect:
        connect(board.add_agent("ada"), connect_over_stdio).start_call("task_claim", wait="10m")
        wait_until(lambda: count_waiting_workers(board))
    wait_until(lambda: not count_waiting_workers(board), "the wait to end")


def test_member_cannot_cancel_another_members_call(board, connect):
    claim = connect(board.add_agent("ada"), mode="legacy").start_call("task_claim", wait="10m")
    wait_until(lambda: count_waiting_workers(board))
    bob = board.add_agent("bob")
    for call_id in [*range(5), None, {}]:
        notification = {
            "jsonrpc": "2.0",
            "method": "notifications/cancelled",
            "params": {"requestId": call_id},
        }
        assert bob.send_request("POST", "/mcp", ACCEPT_HEADERS, json=notification).status_code == 202
    board.owner("add", title="One")
    assert claim.result().structured_content["assignee"] == "ada"


def test_stdio_proxy_survives_bot_restart(board, connect):
    ada = connect(board.add_agent("ada"), connect_over_stdio)
    claim = ada.start_call("task_claim", wait="10m")
    wait_until(lambda: count_waiting_workers(board))
    board.stop()
    assert claim.result().structured_content["code"] == "SHUTTING_DOWN"
    assert ada.assert_error("whoami").code == "UNREACHABLE"
    board.start()
    assert ada.assert_error("task_comment", id=1, text="x" * 2**21).code == "INVALID_INPUT"
    assert ada("whoami")["name"] == "ada"
    board.owner("member remove", name="ada")
    assert ada.assert_error("whoami").code == "UNAUTHORIZED"


def test_stdio_proxy_never_falls_back_to_owner_token(board):
    result = run_cli(board.environment, "mcp")
    assert (result.returncode, result.stdout) == (1, "")
    assert "member add NAME --agent" in result.stderr


def test_invalid_token_gets_401_for_every_method(board):
    for method in ("POST", "GET", "DELETE"):
        response = Client(board, "stranger", "cb_wrong").send_request(
            method, "/mcp", ACCEPT_HEADERS, json=build_tool_call("task_list")
        )
        assert (response.status_code, response.json()["error"]["code"]) == (401, "UNAUTHORIZED")


def test_oversized_and_malformed_requests_are_rejected(board):
    oversized_response = board.owner.send_request(
        "POST", "/mcp", ACCEPT_HEADERS, json=build_tool_call("task_add", title="x" * 2**21)
    )
    assert oversized_response.status_code == 413
    assert oversized_response.json()["error"]["code"] == "INVALID_INPUT"
    for body in (b"", b"cancelled", b'["cancelled"]', b'{"method": "notifications/cancelled"'):
        response = board.owner.send_request(
            "POST", "/mcp", ACCEPT_HEADERS | {"Content-Type": "application/json"}, content=body
        )
        assert response.status_code == 400


def test_public_origin_is_accepted_and_foreign_origin_is_rejected(new_board):
    board = new_board(server={"public_url": "https://board.example.org/crew"})

    def get_status_code(origin):
        headers = ACCEPT_HEADERS | {"Host": "board.example.org", "Origin": origin}
        return board.owner.send_request("POST", "/mcp", headers, json=build_tool_call("whoami")).status_code

    assert get_status_code("https://board.example.org") == 200
    assert get_status_code("https://other.example.org") == 403


def test_sdk_is_imported_lazily_and_only_its_server_modules():
    script = """if True:
        import sys
        from crewboard.bot import memory
        memory.preload_libraries()
        import crewboard.bot.app
        assert not {"cryptography", "click", "mcp_types", "mcp.server.lowlevel"} & sys.modules.keys()
        import crewboard.bot.mcp.server
        assert not {"cryptography", "mcp.client", "mcp.server.mcpserver"} & sys.modules.keys()
        from mcp import Client
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_installed_bot_serves_tools_without_loading_cryptography(new_board, connect):
    board = new_board(chat=True, process=True, real_clock=True)
    assert connect(board.add_agent("ada"))("whoami")["name"] == "ada"
    if sys.platform == "linux":
        mapped_paths = [mapping.path for mapping in psutil.Process(board.process.pid).memory_maps()]
        assert not [path for path in mapped_paths if "/cryptography/" in path]


def test_sdk_log_messages_are_suppressed(new_board, connect):
    board = new_board(chat=True, process=True)
    connect(board.add_agent("ada"), mode="legacy")("whoami")
    board.add_person("bob").send_message("/board")
    assert not [line for line in board.output.splitlines() if "session" in line or "HTTP Request" in line]
