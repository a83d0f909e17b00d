"""Server-sent events, and the stream that tells a page when to refresh."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response, StreamingResponse

from crewboard.bot.services import Services
from crewboard.bot.web.context import WebRequestContext
from crewboard.models.core.errors import CrewboardError
from crewboard.models.members import auth
from crewboard.models.messages import web_chat
from crewboard.models.system import events

_HEARTBEAT_INTERVAL_SECONDS = 20
# Limits how often an open page reloads, however busy the board is.
_MIN_REFRESH_INTERVAL_SECONDS = 0.5
# Relative times such as "5m" become stale on an idle board too.
_IDLE_REFRESH_INTERVAL_SECONDS = 60


def format_event(name: str, data: Any = None, cursor: str | None = None) -> bytes:
    last_id = f"id: {cursor}\n" if cursor else ""
    return f"event: {name}\n{last_id}data: ".encode() + to_json(data) + b"\n\n"


def build_sse_response(services: Services, source: AsyncGenerator[bytes]) -> Response:
    return StreamingResponse(
        _stream_until_shutdown(services, source),
        headers={"x-accel-buffering": "no"},
        media_type="text/event-stream",
    )


async def stream_changes(context: WebRequestContext) -> Response:
    """Stream change notifications. They carry no data, so everything a page shows comes from an operation."""
    member = await context.authenticate_member()

    async def iter_change_events() -> AsyncGenerator[bytes]:
        topics = (events.ANY_EVENT_TOPIC, web_chat.TOPIC, auth.SESSION_TOPIC)
        with (
            context.services.wait_limiter.acquire_slot(member.name),
            context.services.store.notifier.subscribe(*topics) as subscription,
        ):
            while True:
                await context.authenticate_member()
                yield format_event("changed")
                await asyncio.sleep(_MIN_REFRESH_INTERVAL_SECONDS)
                await subscription.wait(_IDLE_REFRESH_INTERVAL_SECONDS)

    return build_sse_response(context.services, iter_change_events())


async def _stream_until_shutdown(services: Services, source: AsyncGenerator[bytes]) -> AsyncGenerator[bytes]:
    chunks: asyncio.Queue[bytes | None] = asyncio.Queue(1)

    async def forward_events() -> None:
        try:
            async with aclosing(source):
                async for chunk in source:
                    await chunks.put(chunk)
        except CrewboardError as error:
            await chunks.put(format_event("refused", error.to_dict()))
        await chunks.put(None)

    async def send_heartbeats() -> None:
        while not services.stopping.is_set():
            try:
                await asyncio.wait_for(services.stopping.wait(), _HEARTBEAT_INTERVAL_SECONDS)
            except TimeoutError:
                await chunks.put(b":\n\n")
        await chunks.put(None)

    tasks = [
        services.supervisor.spawn_task(forward_events()),
        services.supervisor.spawn_task(send_heartbeats()),
    ]
    try:
        yield b"retry: 2000\n\n"
        while chunk := await chunks.get():
            yield chunk
    finally:
        for task in tasks:
            task.cancel()
