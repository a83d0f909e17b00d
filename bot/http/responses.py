"""Serialize results, errors and streams as JSON, or as terminal text for a client that accepts only text/plain."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing, suppress
from typing import Any

from pydantic_core import to_json
from starlette.requests import HTTPConnection, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import Send

from crewboard.bot.operations.framework import OperationRequest, Stream, StreamItem
from crewboard.bot.presentation import Renderer
from crewboard.bot.presentation.command_links import format_terminal_hint
from crewboard.bot.presentation.filters import sanitize_output
from crewboard.models.core.errors import (
    CrewboardError,
    UnauthorizedError,
)
from crewboard.models.core.field_types import View

_HEARTBEAT_INTERVAL_SECONDS = 15
_FINAL_WRITE_TIMEOUT_SECONDS = 1


def is_text_requested(request: HTTPConnection) -> bool:
    return (b"accept", b"text/plain") in request.scope["headers"]


def build_success_response(result: View) -> Response:
    data = result.model_dump_json().encode()
    return Response(b'{"ok":true,"data":%b}' % data, media_type="application/json")


def format_error_fields(error: CrewboardError) -> dict[str, str]:
    return error.to_dict() | {"hint": format_terminal_hint(error.hint)}


def build_error_response(request: HTTPConnection, renderer: Renderer, error: CrewboardError) -> Response:
    headers = {"Crewboard-Error": error.code}
    if isinstance(error, UnauthorizedError):
        headers["WWW-Authenticate"] = "Bearer"
    if is_text_requested(request):
        text = renderer.render_terminal("error", error.to_dict())
        return PlainTextResponse(text + "\n", error.http_status, headers)
    return JSONResponse({"ok": False, "error": format_error_fields(error)}, error.http_status, headers)


class StreamResponseWriter:
    """Writes a stream to an HTTP response: one JSON object per line, or terminal text.

    With `Crewboard-Resumable: yes`, which the CLI sends, text is also wrapped in objects with cursors, and periodic
    empty lines serve as heartbeats.
    """

    def __init__(
        self, http: Request, send: Send, request: OperationRequest[Any, Any], renderer: Renderer
    ) -> None:
        self._send = send
        self._request = request
        self._renderer = renderer
        self._as_text = is_text_requested(http)
        self._is_resumable = http.headers.get("crewboard-resumable") == "yes"
        self._is_plain = self._as_text and not self._is_resumable

    async def write_stream(self, stream: Stream[StreamItem]) -> None:
        headers = {
            "content-type": "text/plain; charset=utf-8" if self._is_plain else "application/x-ndjson",
            "x-content-type-options": "nosniff",
            "x-accel-buffering": "no",
            "crewboard-cursor": stream.cursor,
        }
        raw_headers = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": raw_headers})
        heartbeat_task = asyncio.create_task(self._send_heartbeats())
        try:
            async with aclosing(stream.batches) as batches:
                async for batch in batches:
                    await self._write_body(await asyncio.to_thread(self._encode_batch, batch))
        finally:
            heartbeat_task.cancel()

    async def end_response(self, error: CrewboardError | None = None) -> None:
        """End the response. The status has already been sent, so `error` is written as the last line."""
        last_line = b""
        if error and self._is_plain:
            last_line = f"\n{self._renderer.render_terminal('error', error.to_dict())}\n".encode()
        elif error:
            last_line = to_json({"ok": False, "error": format_error_fields(error)}) + b"\n"
        with suppress(TimeoutError):
            async with asyncio.timeout(_FINAL_WRITE_TIMEOUT_SECONDS if error else None):
                await self._write_body(last_line, more_body=False)

    async def _send_heartbeats(self) -> None:
        while self._is_resumable:
            await asyncio.sleep(_HEARTBEAT_INTERVAL_SECONDS)
            await self._write_body(b"\n")

    async def _write_body(self, body: bytes, *, more_body: bool = True) -> None:
        await self._send({"type": "http.response.body", "body": body, "more_body": more_body})

    def _encode_batch(self, batch: Sequence[StreamItem]) -> bytes:
        if not self._as_text:
            return b"".join(to_json(item) + b"\n" for item in batch)
        text = "".join(map(self._render_item, batch))
        if self._is_plain:
            return text.encode()
        return to_json({"cursor": batch[-1].cursor, "text": text}) + b"\n"

    def _render_item(self, item: StreamItem) -> str:
        if (verbatim := item.to_terminal_text()) is not None:
            return sanitize_output(verbatim)
        return self._renderer.render_terminal(self._request.operation.template, {"item": item}) + "\n"
