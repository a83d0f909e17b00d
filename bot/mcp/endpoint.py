"""The `/mcp` endpoint. The SDK is large and slow to import, so it loads on the first authenticated request."""

import asyncio
from contextlib import suppress

from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from crewboard.bot import memory
from crewboard.bot.http.rest import get_bearer_token, read_body, require_member
from crewboard.bot.mcp.tool_calls import Caller, ToolCallExecutor
from crewboard.bot.services import Services
from crewboard.models.core.errors import InternalError

CALLER_SCOPE_KEY = "crewboard.caller"
_CANCELLED_NOTIFICATION = "notifications/cancelled"


class McpEndpoint:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._executor = ToolCallExecutor(services)
        self._sdk_app_future: asyncio.Future[ASGIApp] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = Request(scope, receive)
        member = await require_member(self._services, http)
        try:
            body = await read_body(http)
        except ClientDisconnect:
            return
        caller = Caller(get_bearer_token(http), member.role, receive)
        self._handle_cancellation(caller, body)
        buffered_messages: list[Message] = [{"type": "http.request", "body": body}]

        async def replay_body() -> Message:
            return buffered_messages.pop() if buffered_messages else await receive()

        sdk_app = await self._get_sdk_app()
        await sdk_app({**scope, CALLER_SCOPE_KEY: caller}, replay_body, send)

    def _handle_cancellation(self, caller: Caller, body: bytes) -> None:
        """Cancel the call that `body` names, if `body` is a cancellation notification.

        Before the 2026 protocol revision, a client cancels with a separate request and stays connected.
        """
        if b"cancelled" in body:
            # The SDK responds to malformed messages.
            with suppress(ValueError, LookupError, TypeError):
                if (message := from_json(body))["method"] == _CANCELLED_NOTIFICATION:
                    self._executor.cancel_call(caller.credential, message["params"]["requestId"])

    async def _get_sdk_app(self) -> ASGIApp:
        if self._sdk_app_future is None:
            self._sdk_app_future = asyncio.get_running_loop().create_future()
            self._services.supervisor.spawn_task(self._run_sdk_app(self._sdk_app_future))
        return await asyncio.shield(self._sdk_app_future)

    async def _run_sdk_app(self, app_future: asyncio.Future[ASGIApp]) -> None:
        """Run the SDK's session manager until the bot stops. If it fails, the next request restarts it."""
        try:
            # Imported on a thread, so that the event loop keeps serving requests.
            server = await asyncio.to_thread(memory.import_with_deferred_models, "crewboard.bot.mcp.server")
            manager = await asyncio.to_thread(server.build_session_manager, self._services, self._executor)
            async with manager.run():
                app_future.set_result(manager.handle_request)
                await asyncio.Event().wait()
        finally:
            self._sdk_app_future = None
            if not app_future.done():
                app_future.set_exception(InternalError())
