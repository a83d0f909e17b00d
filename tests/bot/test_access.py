"""Authorization of every operation on every interface, for a non-member, a removed member and each role.

Each request has an invalid option, so nothing is executed, and only an authorized caller gets the validation error.
The CLI would reject that option client-side, so it is tested only with operations that must be forbidden.
"""

import re
import uuid

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from crewboard.bot import cli
from crewboard.bot.http.websockets import get_websocket_path
from crewboard.bot.mcp import tools
from crewboard.bot.operations import get_catalog
from crewboard.bot.operations.framework import Interface
from crewboard.bot.operations.framework.registry import OPERATION_REGISTRY
from crewboard.models.tables.system import Event
from tests.support.clients import Client
from tests.support.mcp import open_mcp_connections
from tests.support.wait_utils import wait_until
from tests.support.web_client import WebClient

# Duplicated here so that opening an operation to a lower role takes a second, deliberate edit.
WORKER_OPERATIONS = re.compile(
    "board|list|show|inbox|digest|history|status|escalations|whoami|help|open|subscribe|watch"
    "|claim|report|unclaim|heartbeat|ask|comment|add|story|edit"
    "|recurring list|plan (show|list)|queue (list|validate)|member list|transfer read"
    "|job (status|list|inspect|wait|logs|watch|link|config)|worker .*"
)
OWNER_OPERATIONS = re.compile("member (add|invite|token|role|remove)|here")
NON_MEMBERS = ("non_member", "removed")
CALLERS = (*NON_MEMBERS, "worker", "orchestrator", "owner")
ERROR_TEXT_BY_CODE = {"INVALID_INPUT": "reset", "UNAUTHORIZED": "is private", "FORBIDDEN": "Only an"}


def is_authorized(caller, name):
    if WORKER_OPERATIONS.fullmatch(name):
        return caller not in NON_MEMBERS
    return caller == "owner" or (caller == "orchestrator" and not OWNER_OPERATIONS.fullmatch(name))


def get_expected_error_code(caller, name):
    if is_authorized(caller, name):
        return "INVALID_INPUT"
    return "UNAUTHORIZED" if caller in NON_MEMBERS else "FORBIDDEN"


def create_client(board, caller):
    if caller == "non_member":
        return Client(board, caller, "cb_" + "x" * 43)
    member = board.add_member("caller", "owner" if caller == "removed" else caller)
    if caller == "removed":
        board.owner("member remove", name="caller")
    return member


def list_events(board):
    return board.read_store(lambda tx: tx.find_rows(Event))


@pytest.mark.parametrize("caller", CALLERS)
def test_authorization_over_rest(board, caller):
    client, before = create_client(board, caller), list_events(board)
    assert get_catalog(Interface.HTTP)
    for name, operation in OPERATION_REGISTRY.items():
        for method, path in operation.routes:
            response = client.send_request(method, re.sub(r"\{\w+\}", "1", path), params={"reset": "perhaps"})
            assert response.json()["error"]["code"] == get_expected_error_code(caller, name), (method, path)
    assert list_events(board) == before


@pytest.mark.parametrize("caller", CALLERS)
def test_authorization_in_chat(chat_board, caller):
    board = chat_board
    message = board.add_person("owner").send_message("/board")
    role = "owner" if caller == "removed" else caller
    person = board.create_non_member() if caller == "non_member" else board.add_person("caller", role)
    if caller == "removed":
        board.owner("member remove", name="caller")
    before = list_events(board)
    # A callback query can carry any data, regardless of its message's buttons.
    callback_ids = {
        name: person.push_callback_query(message, f"+{name}?reset=perhaps")
        for name in get_catalog(Interface.CHAT)
    }
    wait_until(
        lambda: set(callback_ids.values()) <= board.telegram.callback_answers.keys(),
        "every callback query to be answered",
    )
    for name, callback_id in callback_ids.items():
        expected_text = ERROR_TEXT_BY_CODE[get_expected_error_code(caller, name)]
        assert expected_text in board.telegram.callback_answers[callback_id], name
    assert list_events(board) == before


@pytest.mark.parametrize("caller", CALLERS)
def test_authorization_in_web_chat(board, caller):
    member = board.add_member("caller", "owner" if caller in NON_MEMBERS else caller)
    web_client = WebClient(board) if caller == "non_member" else WebClient.create_signed_in(member)
    if caller == "removed":
        board.owner("member remove", name="caller")
    before = list_events(board)
    for name in get_catalog(Interface.CHAT):
        response = web_client.post("/chat/tap", {"data": f"+{name}?reset=perhaps", "key": uuid.uuid4().hex})
        if caller in NON_MEMBERS:
            assert response.status_code == 401, name
        else:
            expected_text = ERROR_TEXT_BY_CODE[get_expected_error_code(caller, name)]
            assert expected_text in response.json()["data"]["alert"], name
    assert list_events(board) == before


@pytest.mark.parametrize("caller", CALLERS)
def test_authorization_over_websocket(board, caller):
    headers = {"Authorization": f"Bearer {create_client(board, caller).token}"}
    streams = [operation for operation in get_catalog(Interface.HTTP).values() if operation.stream_step]
    assert streams
    for operation in streams:
        url = board.url.replace("http", "ws") + re.sub(r"\{\w+\}", "1", get_websocket_path(operation))
        with pytest.raises(InvalidStatus) as exception_info:
            connect(f"{url}?reset=perhaps", additional_headers=headers, proxy=None)
        expected_code = get_expected_error_code(caller, operation.name)
        assert exception_info.value.response.headers["crewboard-error"] == expected_code


@pytest.mark.parametrize("caller", CALLERS[:-1])
def test_authorization_in_cli(board, caller, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CREWBOARD_TOKEN", create_client(board, caller).token)
    monkeypatch.setenv("CREWBOARD_URL", board.url)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "1").write_text("name: one")
    before = list_events(board)
    forbidden = {
        name: operation
        for name, operation in get_catalog(Interface.HTTP).items()
        if not is_authorized(caller, name)
    }
    assert forbidden
    for name, operation in forbidden.items():
        required = [parameter for parameter in operation.parameters.values() if parameter.required]
        arguments = ["1" if parameter.arg.positional else f"--{parameter.name}=1" for parameter in required]
        capsys.readouterr()
        assert cli.main([*name.split(), *arguments, "--json"]) == 1, name
        assert f'"{get_expected_error_code(caller, name)}"' in capsys.readouterr().out, name
    assert list_events(board) == before


@pytest.mark.parametrize("caller", ["worker", "orchestrator", "owner"])
def test_authorization_over_mcp(board, caller):
    client, before = create_client(board, caller), list_events(board)
    with open_mcp_connections() as open_session:
        session = open_session(client)
        listed_tools = session.get_tools_by_name()
        for tool, operation in tools.get_tool_operations().items():
            assert (tool in listed_tools) == is_authorized(caller, operation.name), tool
            expected_code = get_expected_error_code(caller, operation.name)
            assert session.assert_error(tool, reset="perhaps").code == expected_code, tool
    assert list_events(board) == before


@pytest.mark.parametrize("caller", NON_MEMBERS)
def test_non_member_cannot_list_tools(board, caller):
    list_request = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
    assert create_client(board, caller).send_request("POST", "/mcp", json=list_request).status_code == 401
