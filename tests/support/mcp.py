"""An MCP client that acts as one member, built on the SDK's client."""

import json
from contextlib import ExitStack, asynccontextmanager, contextmanager

import httpx2
import pytest
from anyio.from_thread import start_blocking_portal
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

from tests.support.clients import CREWBOARD, OperationError


def build_tool_call(tool, **arguments):
    """Return the JSON-RPC message of a tool call, for tests that cannot use the SDK's client."""
    return {
        "jsonrpc": "2.0",
        "id": 1,
        "method": "tools/call",
        "params": {"name": tool, "arguments": arguments},
    }


@asynccontextmanager
async def connect_over_http(member, mode):
    headers = {"Authorization": f"Bearer {member.token}"}
    async with (
        httpx2.AsyncClient(headers=headers, timeout=90, verify=False, trust_env=False) as http,
        Client(streamable_http_client(f"{member.board.url}/mcp", http_client=http), mode=mode) as client,
    ):
        yield client


def connect_over_stdio(member, mode):
    return Client(StdioServerParameters(command=CREWBOARD, args=["mcp"], env=member.environment), mode=mode)


class McpClient:
    """`client("task_claim", id=1)` returns the result, or raises `OperationError`."""

    def __init__(self, portal, client):
        self._portal, self.client = portal, client

    def __call__(self, tool, /, **arguments):
        result = self.start_call(tool, **arguments).result()
        assert json.loads(result.content[0].text) == result.structured_content
        if result.is_error:
            raise OperationError(None, **result.structured_content)
        return result.structured_content

    def start_call(self, tool, /, **arguments):
        """Start a tool call and return its future. Cancelling the future cancels the call."""
        return self._portal.start_task_soon(self.client.call_tool, tool, arguments)

    def assert_error(self, tool, /, **arguments):
        with pytest.raises(OperationError) as exc_info:
            self(tool, **arguments)
        return exc_info.value

    def call_method(self, method, *arguments):
        return self._portal.call(getattr(self.client, method), *arguments)

    def get_tools_by_name(self):
        return {tool.name: tool for tool in self.call_method("list_tools").tools}


@contextmanager
def open_mcp_connections():
    """Yield `connect_member(member)`. The mode "legacy" uses the protocol revisions that have a handshake."""
    with start_blocking_portal() as portal, ExitStack() as exit_stack:

        def connect_member(member, transport=connect_over_http, mode="auto"):
            return McpClient(
                portal, exit_stack.enter_context(portal.wrap_async_context_manager(transport(member, mode)))
            )

        yield connect_member
