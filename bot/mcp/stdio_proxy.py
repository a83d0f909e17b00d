"""MCP over standard input and output. Each request is forwarded to the bot's `/mcp`.

The SDK cancels a handler when its call is cancelled or the input ends. That closes the connection to the bot, which
ends any wait on the server.
"""

import io
import secrets
import ssl
import sys
from collections.abc import Awaitable, Callable
from typing import IO, Any, cast

import anyio
import httpx
from mcp import MCPError, types
from mcp.server.context import ServerRequestContext
from mcp.server.stdio import stdio_server
from pydantic import BaseModel
from pydantic_core import to_json

from crewboard.bot.client import api_client, connection
from crewboard.bot.client.errors import (
    EXIT_FAILURE,
    ClientError,
    make_unexpected_response_error,
    make_unreachable_error,
    make_usage_error,
)
from crewboard.bot.mcp import protocol

type Context = ServerRequestContext[Any, Any]

# The last protocol revision in which a request needs no headers that duplicate its body.
_HEADERS = {
    "Accept": "application/json, text/event-stream",
    "Content-Type": "application/json",
    "MCP-Protocol-Version": "2025-11-25",
}
_IDEMPOTENCY_KEY_ARGUMENT = "idempotency_key"
# Some calls block by design, so only connecting has a timeout.
_TIMEOUT = httpx.Timeout(None, connect=10)
# Close idle connections well before the bot or a proxy could close one during a request.
_CONNECTION_LIMITS = httpx.Limits(max_connections=None, keepalive_expiry=5)
# An oversized call is read up to this limit, so that it can be rejected by id and the session can continue.
MAX_LINE_BYTES = 8 << 20


class _BoundedStdin(io.IOBase):
    """Standard input that reports EOF at a line over `MAX_LINE_BYTES`. The SDK would read such a line in full."""

    limit_exceeded = False

    def readline(self, size: int | None = -1) -> Any:
        line = sys.stdin.buffer.readline(MAX_LINE_BYTES + 1)
        self.limit_exceeded = len(line) > MAX_LINE_BYTES
        return "" if self.limit_exceeded else line.decode(errors="replace")


async def serve_stdio() -> None:
    # Use the system's certificates, as the CLI does.
    transport = httpx.AsyncHTTPTransport(limits=_CONNECTION_LIMITS, verify=ssl.create_default_context())
    async with httpx.AsyncClient(transport=transport, headers=_HEADERS, timeout=_TIMEOUT) as http_client:

        def make_proxy_handler(
            result_class: type[BaseModel],
        ) -> Callable[[Context, object], Awaitable[BaseModel]]:
            async def handle_request(context: Context, params: object) -> BaseModel:
                try:
                    return result_class.model_validate(await _forward_request(http_client, context))
                except ClientError as error:
                    if result_class is not types.CallToolResult:
                        raise MCPError(types.INTERNAL_ERROR, f"{error.message} {error.hint}") from None
                    fields = {"code": error.code, "message": error.message, "hint": error.hint}
                    return protocol.build_tool_result(fields, is_error=True)

            return handle_request

        server = protocol.create_server(
            on_list_tools=make_proxy_handler(types.ListToolsResult),
            on_call_tool=make_proxy_handler(types.CallToolResult),
            on_list_prompts=make_proxy_handler(types.ListPromptsResult),
            on_get_prompt=make_proxy_handler(types.GetPromptResult),
            on_list_resources=make_proxy_handler(types.ListResourcesResult),
            on_list_resource_templates=make_proxy_handler(types.ListResourceTemplatesResult),
            on_read_resource=make_proxy_handler(types.ReadResourceResult),
        )
        stdin = _BoundedStdin()
        async with stdio_server(anyio.wrap_file(cast(IO[str], stdin))) as (read_stream, write_stream):
            await server.run(read_stream, write_stream, server.create_initialization_options())
    if stdin.limit_exceeded:
        raise make_usage_error(
            f"A line of input is longer than the limit of {MAX_LINE_BYTES >> 20} MiB.",
            "Send one JSON-RPC message per line, and restart this server.",
        )


async def _forward_request(http_client: httpx.AsyncClient, context: Context) -> Any:
    params = {name: value for name, value in (context.params or {}).items() if name != "_meta"}
    # The bot identifies a call by token and id, and other clients may share the token.
    call_id = secrets.token_hex(8)
    retry_hint = api_client.DEFAULT_RETRY_HINT
    if context.method == "tools/call":
        arguments = params.get("arguments") or {}
        key = arguments.get(_IDEMPOTENCY_KEY_ARGUMENT) or call_id
        params["arguments"] = {**arguments, _IDEMPOTENCY_KEY_ARGUMENT: key}
        key_argument = f"{_IDEMPOTENCY_KEY_ARGUMENT}={to_json(key).decode()}"
        retry_hint = f"A write may have been executed. Retry it safely with {key_argument}."
    body = to_json({"jsonrpc": "2.0", "id": call_id, "method": context.method, "params": params})
    response = await _post_message(http_client, body, retry_hint)
    try:
        response_body = response.json()
        if "crewboard-error" in response.headers:
            raise ClientError(**response_body["error"], status=EXIT_FAILURE)
        if "error" in response_body:
            raise MCPError(response_body["error"]["code"], response_body["error"]["message"])
        return response_body["result"]
    except ValueError, LookupError, TypeError:
        raise make_unexpected_response_error(response.url, response.status_code, retry_hint) from None


async def _post_message(http_client: httpx.AsyncClient, body: bytes, retry_hint: str) -> httpx.Response:
    api_client.check_request_size(body)
    # Resolve on every request, because the bot may have started or changed its port since the last one.
    url, token = connection.resolve_url_and_token()
    try:
        return await http_client.post(
            f"{connection.ServerAddress(url).url}/mcp",
            content=body,
            headers={"Authorization": f"Bearer {token}"},
        )
    except httpx.ConnectError, httpx.ConnectTimeout:
        raise make_unreachable_error(f"Cannot connect to the bot at {url}.") from None
    except httpx.TransportError:
        raise make_unreachable_error(api_client.CONNECTION_LOST_MESSAGE, retry_hint) from None
