"""The web interface's routes, and the cross-site protection that wraps each of them."""

from urllib.parse import urlsplit

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from crewboard.bot.operations.framework.request import to_crewboard_error
from crewboard.bot.presentation import Renderer
from crewboard.bot.services import Services
from crewboard.bot.web import chat, pages, sse
from crewboard.bot.web.context import MEDIA_TYPES, Handler, WebRequestContext, build_static_response
from crewboard.models.core.errors import (
    ForbiddenError,
    quote_value,
)
from crewboard.models.settings.schema import ServerSettings

_SECURITY_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    ),
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "x-robots-tag": "noindex",
    "cache-control": "no-store",
}
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")


def build_web_routes(services: Services, renderer: Renderer) -> list[Route]:
    web_chat = chat.WebChat(services, renderer)
    handlers: dict[str, Handler] = {
        "GET /": pages.show_board,
        "GET /tasks": pages.show_tasks,
        "GET /tasks/{id}": pages.show_task,
        "GET /plans/{name}": pages.show_plan,
        "GET /queues": pages.show_queues,
        "GET /escalations": pages.show_escalations,
        "GET /docs": pages.show_api_reference,
        "GET /jobs": pages.show_jobs,
        "GET /jobs/{id}": pages.show_job,
        "GET /jobs/{id}/log": pages.stream_job_log,
        "GET /watch/{token}": pages.show_watched_job,
        "GET /watch/{token}/log": pages.stream_watched_log,
        "GET /live": sse.stream_changes,
        "GET /chat": web_chat.show_transcript,
        "POST /chat/say": web_chat.handle_message,
        "POST /chat/tap": web_chat.handle_button,
        "GET /signin": pages.show_sign_in_page,
        "POST /signin": pages.handle_sign_in,
        "POST /signout": pages.handle_sign_out,
    } | {f"GET /static/{name}": _serve_static_file for name in MEDIA_TYPES}
    return [
        _build_protected_route(method, path, handler, services, renderer)
        for route, handler in handlers.items()
        for method, path in [route.split()]
    ]


def _build_protected_route(
    method: str, path: str, handler: Handler, services: Services, renderer: Renderer
) -> Route:
    async def handle_request(http: Request) -> Response:
        context = WebRequestContext(http, services, renderer)
        try:
            _check_host_and_origin(http, services.settings.server)
            response = await handler(context)
        except ClientDisconnect:
            response = Response(status_code=400)
        except Exception as error:
            response = await context.build_error_response(to_crewboard_error(error, f"The page {path}"))
        for name, value in _SECURITY_HEADERS.items():
            response.headers.setdefault(name, value)
        return response

    return Route(path, handle_request, methods=[method])


def _check_host_and_origin(http: Request, settings: ServerSettings) -> None:
    """Reject a cross-site request. The page uses cookies, which a browser sends whichever site made the request."""
    public_url = urlsplit(settings.public_url or "")
    host = http.headers.get("host", "").lower()
    # Any other hostname could be DNS rebinding. The port is ignored, because a tunnel may change it.
    allowed_hosts = (*_LOOPBACK_HOSTS, settings.host.lower(), http.scope["server"][0], public_url.hostname)
    hostname = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    if hostname not in allowed_hosts:
        raise ForbiddenError(
            f"This board is not served under the hostname {quote_value(host)}.",
            "If that address is yours, set server.public_url to it in config.toml.",
        )
    origin = http.headers.get("origin")
    allowed_origins = (
        f"http://{host}",
        f"https://{host}",
        f"{public_url.scheme}://{public_url.netloc}".lower(),
    )
    is_read = http.method in ("GET", "HEAD")
    is_navigation = is_read and http.headers.get("sec-fetch-mode") == "navigate"
    is_cross_origin = http.headers.get("sec-fetch-site") in ("cross-site", "same-site")
    if (is_cross_origin and not is_navigation) or ((origin or not is_read) and origin not in allowed_origins):
        raise ForbiddenError(
            "Cross-site requests are not allowed.", "Open the board's own page and try again."
        )


async def _serve_static_file(context: WebRequestContext) -> Response:
    return build_static_response(context.http.scope["path"].removeprefix("/static/"))
