"""Serve an operation as a REST route."""

import codecs
from collections.abc import Awaitable, Coroutine
from typing import Any
from urllib.parse import parse_qs

from pydantic_core import from_json
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from crewboard.bot.http.responses import (
    StreamResponseWriter,
    build_error_response,
    build_success_response,
    is_text_requested,
)
from crewboard.bot.operations.framework import Interface, Operation, OperationRequest, Stream, StreamItem
from crewboard.bot.operations.framework.request import to_crewboard_error
from crewboard.bot.presentation import Renderer
from crewboard.bot.presentation.command_links import flatten_query
from crewboard.bot.services import Services
from crewboard.bot.shutdown import await_unless_interrupted
from crewboard.models.core.errors import (
    InputTooLargeError,
    InvalidInputError,
    ShuttingDownError,
)
from crewboard.models.core.field_types import MAX_REQUEST_BYTES
from crewboard.models.members import auth
from crewboard.models.system import events
from crewboard.models.tables.members import Member


class RestEndpoint:
    """A plain ASGI application, which avoids the per-request overhead of a framework's routes."""

    def __init__(self, operation: Operation[Any, Any], services: Services, renderer: Renderer) -> None:
        self._operation = operation
        self._services = services
        self._renderer = renderer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = Request(scope, receive)
        try:
            response = await self._handle_request(http, send)
        except ClientDisconnect:
            return
        except Exception as error:
            public_error = to_crewboard_error(error, f"The operation {self._operation.name}")
            response = build_error_response(http, self._renderer, public_error)
        if response:
            await response(scope, receive, send)

    async def _handle_request(self, http: Request, send: Send) -> Response | None:
        try:
            raw_params = await _read_raw_params(http, self._operation)
            idempotency_key = events.validate_idempotency_key(http.headers.get("idempotency-key"))
        except InvalidInputError:
            await require_member(self._services, http)
            raise
        confirmed = (b"crewboard-confirmed", b"yes") in http.scope["headers"]
        request = OperationRequest(
            self._services, self._operation, get_bearer_token(http), raw_params, idempotency_key, confirmed
        )
        if self._operation.stream_step:
            await request.validate_params()
            should_stream = self._operation.stream_condition
            if should_stream is None or should_stream(request.params) or is_text_requested(http):
                stream_writer = StreamResponseWriter(http, send, request, self._renderer)
                await self._send_stream(http, stream_writer, await request.open_stream())
                return None
        result = await request.start()
        if request.must_wait(result):
            recorded = self._operation.writes and result is not None
            result = await await_while_connected(
                self._services, request.wait_for_result(result), http.receive(), recorded=recorded
            )
        assert result is not None
        if not is_text_requested(http) or self._operation.interfaces is Interface.WORKER:
            return build_success_response(result)
        text = self._renderer.render_terminal(
            self._operation.template, request.build_template_data(result), request.actor.role
        )
        return PlainTextResponse(text + "\n")

    async def _send_stream(
        self, http: Request, stream_writer: StreamResponseWriter, stream: Stream[StreamItem]
    ) -> None:
        try:
            await await_while_connected(self._services, stream_writer.write_stream(stream), http.receive())
        except ClientDisconnect:
            raise
        except Exception as error:
            public_error = to_crewboard_error(error, f"The stream of {self._operation.name}")
            await stream_writer.end_response(public_error)
        else:
            await stream_writer.end_response()


def get_bearer_token(http: HTTPConnection) -> auth.BearerToken:
    scheme, _, token = http.headers.get("authorization", "").partition(" ")
    return auth.BearerToken(token.strip() if scheme.lower() == "bearer" else "")


async def require_member(services: Services, http: HTTPConnection) -> Member:
    return await services.store.read(auth.authenticate_member, get_bearer_token(http))


def parse_query_params(http: HTTPConnection, operation: Operation[Any, Any]) -> dict[str, Any]:
    if not (query := http.scope["query_string"]):
        return {}
    raw_params = flatten_query(parse_qs(query.decode(errors="replace"), keep_blank_values=True))
    for name in [name for name, value in raw_params.items() if value == ""]:
        # A flag needs no value, as in ?claimable. Any other empty parameter counts as omitted.
        parameter = operation.parameters.get(name)
        raw_params[name] = True if parameter and parameter.is_flag else None
    return raw_params


async def read_body(http: Request) -> bytes:
    body = bytearray()
    async for chunk in http.stream():
        body += chunk
        if len(body) > MAX_REQUEST_BYTES:
            raise InputTooLargeError(
                f"The request is larger than the limit of {MAX_REQUEST_BYTES // 1024**2} MiB.",
                "Send only the relevant part, such as the end of a log.",
            )
    return bytes(body)


async def await_while_connected[R](
    services: Services,
    coroutine: Coroutine[Any, Any, R],
    *disconnect_signals: Awaitable[object],
    recorded: bool = False,
) -> R:
    """Await `coroutine`, cancelling it on shutdown or when one of `disconnect_signals` completes.

    Cancelling prevents a claim for a client that has disconnected.
    """
    hint = "Your request was recorded, so do not repeat it." if recorded else "Try again after it restarts."
    interruptions: dict[Awaitable[object], Exception] = dict.fromkeys(disconnect_signals, ClientDisconnect())
    interruptions[services.stopping.wait()] = ShuttingDownError(
        "The bot is stopping, so the wait has ended.", hint
    )
    return await await_unless_interrupted(coroutine, interruptions)


async def _read_raw_params(http: Request, operation: Operation[Any, Any]) -> dict[str, Any]:
    raw_params = parse_query_params(http, operation)
    if body := (await read_body(http)).removeprefix(codecs.BOM_UTF8).strip():
        try:
            fields = from_json(body, allow_inf_nan=False)
        except ValueError as error:
            raise InvalidInputError(
                f"The body is not JSON: {error}.", "Send one JSON object, in UTF-8."
            ) from None
        if not isinstance(fields, dict):
            raise InvalidInputError(
                "The body is not a JSON object.", 'Send an object such as {"title": "Fix the login"}.'
            )
        raw_params |= fields
    if raw_params and operation.writes and http.method in ("GET", "HEAD"):
        raise InvalidInputError(
            f"A {http.method} request is read-only, so it takes no options on this route.",
            f"Use {operation.routes[0][0]}.",
        )
    return raw_params | http.path_params
