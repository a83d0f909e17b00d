"""Serve a stream as a WebSocket, one JSON object per message. `/api/events` maps to `/ws/events`."""

import asyncio
from contextlib import aclosing, suppress
from typing import Any

from starlette import status
from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocket, WebSocketDisconnect

from crewboard.bot.http.responses import build_error_response, format_error_fields
from crewboard.bot.http.rest import get_bearer_token, parse_query_params
from crewboard.bot.operations.framework import Operation, OperationRequest, Stream, StreamItem
from crewboard.bot.operations.framework.request import to_crewboard_error
from crewboard.bot.presentation import Renderer
from crewboard.bot.services import Services
from crewboard.models.core.errors import CrewboardError


def get_websocket_path(operation: Operation[Any, Any]) -> str:
    return operation.routes[0][1].replace("/api/", "/ws/", 1)


class WebSocketEndpoint:
    def __init__(self, operation: Operation[Any, Any], services: Services, renderer: Renderer) -> None:
        self._operation = operation
        self._services = services
        self._renderer = renderer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        websocket = WebSocket(scope, receive, send)
        raw_params = parse_query_params(websocket, self._operation) | websocket.path_params
        request = OperationRequest(self._services, self._operation, get_bearer_token(websocket), raw_params)
        try:
            await request.validate_params()
            stream = await request.open_stream()
        except CrewboardError as public_error:
            response = build_error_response(websocket, self._renderer, public_error)
            await websocket.send_denial_response(response)
            return
        with suppress(WebSocketDisconnect):
            await websocket.accept(headers=[(b"crewboard-cursor", stream.cursor.encode())])
            # The server closes every WebSocket on shutdown, which ends `_wait_for_disconnect`.
            tasks = [
                asyncio.create_task(self._send_stream_and_close(websocket, stream)),
                asyncio.create_task(_wait_for_disconnect(websocket)),
            ]
            try:
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()

    async def _send_stream_and_close(self, websocket: WebSocket, stream: Stream[StreamItem]) -> None:
        with suppress(WebSocketDisconnect):
            if public_error := await self._send_items(websocket, stream):
                await websocket.send_json({"ok": False, "error": format_error_fields(public_error)})
                await websocket.close(status.WS_1008_POLICY_VIOLATION)
            else:
                await websocket.close(status.WS_1000_NORMAL_CLOSURE)

    async def _send_items(self, websocket: WebSocket, stream: Stream[StreamItem]) -> CrewboardError | None:
        try:
            async with aclosing(stream.batches) as batches:
                async for batch in batches:
                    for item in batch:
                        await websocket.send_text(item.model_dump_json())
        except WebSocketDisconnect:
            raise
        except Exception as error:
            return to_crewboard_error(error, f"The stream of {self._operation.name}")
        return None


async def _wait_for_disconnect(websocket: WebSocket) -> None:
    """Discard incoming messages until the client disconnects."""
    while (await websocket.receive())["type"] != "websocket.disconnect":
        pass
