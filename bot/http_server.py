"""The HTTP server: its listener, its routes, and its startup and shutdown."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, WebSocketRoute
from starlette.types import ASGIApp
from uvicorn.config import Config

from crewboard.bot.http.protocol import BoundedHttpProtocol, EmbeddedServer
from crewboard.bot.http.responses import build_error_response
from crewboard.bot.http.rest import RestEndpoint, get_bearer_token, require_member
from crewboard.bot.http.websockets import WebSocketEndpoint, get_websocket_path
from crewboard.bot.mcp.endpoint import McpEndpoint
from crewboard.bot.operations import get_catalog
from crewboard.bot.operations.framework import Interface
from crewboard.bot.presentation import Renderer
from crewboard.bot.services import Services
from crewboard.bot.web.routes import build_web_routes
from crewboard.models.core.errors import (
    CrewboardError,
    MethodNotAllowedError,
    NotFoundError,
    PersistenceError,
    StartupError,
    quote_value,
)
from crewboard.models.settings.schema import ServerSettings
from crewboard.scheduler import leader_election
lazy from crewboard.bot.http import metrics, openapi

# Clients have no reason to send WebSocket messages.
MAX_WEBSOCKET_MESSAGE_BYTES = 64 << 10
_LISTEN_BACKLOG = 2048
_GRACEFUL_SHUTDOWN_SECONDS = 5
_LOOPBACK_BY_WILDCARD_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def create_listener(settings: ServerSettings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server((settings.host, settings.port), family=family, backlog=_LISTEN_BACKLOG)
    except (OSError, TypeError) as error:
        raise StartupError(
            f"Cannot listen on {settings.host}, port {settings.port}: {error}.",
            "Stop the process that uses that port, or set another with CREWBOARD_SERVER__PORT or in config.toml.",
        ) from None


def get_local_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = _LOOPBACK_BY_WILDCARD_ADDRESS.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@asynccontextmanager
async def serve_http(services: Services, renderer: Renderer, listener: socket.socket) -> AsyncIterator[None]:
    config = Config(
        _build_asgi_app(services, renderer),
        http=BoundedHttpProtocol,
        ws_max_size=MAX_WEBSOCKET_MESSAGE_BYTES,
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=_LISTEN_BACKLOG,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=_GRACEFUL_SHUTDOWN_SECONDS,
    )
    server = EmbeddedServer(config)
    task = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        services.stopping.set()
        server.request_shutdown()
        await task


def _build_asgi_app(services: Services, renderer: Renderer) -> ASGIApp:
    async def get_health(request: Request) -> Response:
        # This makes no database query, so it always responds immediately.
        unhealthy_loops = {loop.name for loop in services.supervisor.list_loop_states() if loop.error}
        if leader_election.LOOP_NAME in unhealthy_loops:
            database_error = PersistenceError(
                "The database cannot be reached.", "The bot's log has the details."
            )
            return await handle_error(request, database_error)
        return JSONResponse({"ok": True, "data": {"status": "degraded" if unhealthy_loops else "ok"}})

    async def get_metrics(request: Request) -> Response:
        return await services.store.read(metrics.build_metrics_response, services, get_bearer_token(request))

    async def get_openapi(request: Request) -> Response:
        await require_member(services, request)
        return JSONResponse(await asyncio.to_thread(openapi.build_openapi_schema))

    async def handle_error(request: Request, public_error: CrewboardError) -> Response:
        return build_error_response(request, renderer, public_error)

    async def handle_unknown_route(request: Request, error: HTTPException) -> Response:
        is_wrong_method = error.status_code == MethodNotAllowedError.http_status
        error_class = MethodNotAllowedError if is_wrong_method else NotFoundError
        route = quote_value(f"{request.method} {request.scope['path']}")
        try:
            await require_member(services, request)
        except CrewboardError as public_error:
            return await handle_error(request, public_error)
        return await handle_error(
            request, error_class(f"There is no route {route}.", "GET /openapi.json lists the routes.")
        )

    operation_routes = [
        Route(path, RestEndpoint(operation, services, renderer), methods=[method])
        for operation in get_catalog(Interface.HTTP | Interface.WORKER).values()
        for method, path in operation.routes
    ]
    # A literal path must precede a parameterized path that would also match it. The router tries each route in
    # turn, so the tasks' routes, which agents call most, come first.
    operation_routes.sort(
        key=lambda route: (route.path.endswith("}"), not route.path.startswith("/api/tasks"))
    )
    routes = [
        *operation_routes,
        Route("/health", get_health),
        Route("/metrics", get_metrics),
        Route("/openapi.json", get_openapi),
        Route("/mcp", McpEndpoint(services)),
    ]
    websocket_routes = [
        WebSocketRoute(get_websocket_path(operation), WebSocketEndpoint(operation, services, renderer))
        for operation in get_catalog(Interface.HTTP).values()
        if operation.stream_step
    ]
    exception_handlers: dict[Any, Any] = {CrewboardError: handle_error, HTTPException: handle_unknown_route}
    api = Starlette(
        routes=[*routes, *websocket_routes, *build_web_routes(services, renderer)],
        exception_handlers=exception_handlers,
    )
    api.router.redirect_slashes = False
    return api
