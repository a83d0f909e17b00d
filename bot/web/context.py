"""The context of one browser request: its session, the operations that it calls, its templates and static files."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

from pydantic import BaseModel, ValidationError
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response

from crewboard.bot.http.responses import format_error_fields
from crewboard.bot.http.rest import read_body
from crewboard.bot.operations import get_catalog
from crewboard.bot.operations.framework import OperationRequest
from crewboard.bot.presentation import Renderer
from crewboard.bot.services import Services
from crewboard.models.core.errors import (
    CrewboardError,
    InvalidInputError,
    UnauthorizedError,
    format_validation_error,
)
from crewboard.models.members import auth
from crewboard.models.members.auth import Credential, SessionCredential
from crewboard.models.tables.members import Member

MEDIA_TYPES = {"page.css": "text/css", "page.js": "text/javascript", "icon.svg": "image/svg+xml"}

type Handler = Callable[[WebRequestContext], Awaitable[Response]]


@dataclass
class WebRequestContext:
    http: Request
    services: Services
    renderer: Renderer

    @property
    def cookie_name(self) -> str:
        # Cookies are not scoped by port, and one machine may run several boards.
        return f"crewboard_{self.http.scope['server'][1]}"

    @property
    def session(self) -> SessionCredential:
        key = self.http.headers.get("crewboard-key", "") if self.http.method == "POST" else None
        return SessionCredential(self.http.cookies.get(self.cookie_name, ""), key)

    async def authenticate_member(self) -> Member:
        return await self.services.store.read(auth.authenticate_member, self.session)

    def build_request(
        self, name: str, credential: Credential | None = None, /, **raw_params: Any
    ) -> OperationRequest[Any, Any]:
        operation = get_catalog()[name]
        assert not operation.writes
        return OperationRequest(self.services, operation, credential or self.session, raw_params)

    async def call_operation(
        self, name: str, credential: Credential | None = None, /, **raw_params: Any
    ) -> Any:
        return await self.build_request(name, credential, **raw_params).start()

    async def parse_body[M: BaseModel](self, model_class: type[M]) -> M:
        body = await read_body(self.http)
        try:
            return model_class.model_validate_json(body)
        except ValidationError as error:
            raise InvalidInputError(
                format_validation_error(error, model_class, "field"), "Reload the page and try again."
            ) from None

    async def render_template(self, template: str, /, **data: Any) -> str:
        # URLs are relative, so that a proxy can serve the page under a path prefix.
        root = "../" * (self.http.scope["raw_path"].count(b"/") - 1) or "./"
        base_data = {"root": root, "version": get_content_hash()}
        return await asyncio.to_thread(self.renderer.render_page, template, base_data | data)

    async def render_page(self, template: str, status_code: int = 200, /, **data: Any) -> Response:
        """Render `template` inside the layout for signed-in members."""
        current_member, status = await asyncio.gather(
            self.call_operation("whoami"), self.call_operation("status")
        )
        return HTMLResponse(
            await self.render_template(template, me=current_member, status=status, **data), status_code
        )

    async def build_error_response(self, error: CrewboardError) -> Response:
        if self.http.method == "POST":
            return JSONResponse({"ok": False, "error": format_error_fields(error)}, error.http_status)
        if isinstance(error, UnauthorizedError):
            return HTMLResponse(await self.render_template("sign_in"), error.http_status)
        return HTMLResponse(await self.render_template("error", **error.to_dict()), error.http_status)


@cache
def _read_static_file(name: str) -> bytes:
    return (files("crewboard.templates") / "web" / name).read_bytes()


@cache
def get_content_hash() -> str:
    """Return a hash of the static files. It is part of their URLs, so that browsers can cache them indefinitely."""
    return hashlib.sha256(b"".join(map(_read_static_file, MEDIA_TYPES))).hexdigest()[:12]


def build_static_response(name: str) -> Response:
    return Response(
        _read_static_file(name), headers={"cache-control": "max-age=31536000"}, media_type=MEDIA_TYPES[name]
    )
