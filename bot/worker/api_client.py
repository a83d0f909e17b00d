"""A worker's client for the bot's API. Every request is idempotent, so one without a response is retried."""

import logging
import ssl
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any

import httpx
from pydantic import ValidationError
from pydantic_core import from_json, to_json

from crewboard.bot.client.errors import EXIT_FAILURE, ClientError
from crewboard.models.core.errors import (
    OutcomeUnknownError,
    PersistenceError,
    ShuttingDownError,
    VersionMismatchError,
)
from crewboard.models.core.field_types import View
from crewboard.scheduler.retry import Backoff, call_with_retry

log = logging.getLogger(__name__)


WORKER_BACKOFF = Backoff(0.2, 10, jitter=0.5)
_CONNECT_TIMEOUT_SECONDS = 5
_RESPONSE_TIMEOUT_SECONDS = 30
_TRANSIENT_ERROR_CODES = (PersistenceError.code, OutcomeUnknownError.code, ShuttingDownError.code)


class NoResponseError(Exception):
    pass


class WorkerApiClient:
    def __init__(self, urls: Sequence[str], token: str) -> None:
        self._urls = deque(urls)
        self._is_down = False
        # Like the CLI, use the system's certificates and no proxy.
        self._http = httpx.AsyncClient(
            headers={"Authorization": f"Bearer {token}", "Content-Type": "application/json"},
            verify=ssl.create_default_context(),
            trust_env=False,
        )

    @property
    def url(self) -> str:
        """The URL that responded last, or the next one to try."""
        return self._urls[0]

    async def close(self) -> None:
        await self._http.aclose()

    async def call_with_retry[V: View](
        self,
        name: str,
        response_type: type[V],
        /,
        *,
        timeout_seconds: float = _RESPONSE_TIMEOUT_SECONDS,
        **params: Any,
    ) -> V:
        """Call the endpoint `name`, retrying until it responds. Raise `ClientError` if the bot rejects it."""
        call = partial(self.call_once, name, response_type, timeout_seconds=timeout_seconds, **params)
        return await call_with_retry(call, NoResponseError, backoff=WORKER_BACKOFF)

    async def call_once[V: View](
        self, name: str, response_type: type[V], /, *, timeout_seconds: float, **params: Any
    ) -> V:
        url = self.url
        try:
            data = await self._post_json(f"{url}/api/worker/{name}", params, timeout_seconds)
        except NoResponseError as error:
            level = logging.DEBUG if self._is_down else logging.WARNING
            log.log(level, "The bot does not respond at %s: %s. Retrying.", url, error)
            self._is_down = True
            if self.url == url:
                self._urls.rotate(-1)
            raise
        if self._is_down:
            log.warning("The bot responds at %s.", url)
        self._is_down = False
        try:
            return response_type.model_validate(data)
        except ValidationError:
            hint = "Install the bot's own build here."
            raise ClientError(
                VersionMismatchError.code, "The bot's response cannot be parsed.", hint, EXIT_FAILURE
            ) from None

    async def _post_json(self, url: str, params: dict[str, Any], timeout_seconds: float) -> object:
        timeout = httpx.Timeout(timeout_seconds, connect=_CONNECT_TIMEOUT_SECONDS)
        try:
            response = await self._http.post(url, content=to_json(params), timeout=timeout)
        except (httpx.HTTPError, ssl.SSLError) as error:
            raise NoResponseError(str(error).rstrip(".") or type(error).__name__) from None
        try:
            body = from_json(response.content)
            if body["ok"]:
                return body["data"]
            code, message, hint = (str(body["error"][field]) for field in ("code", "message", "hint"))
        except ValueError, TypeError, KeyError:
            # A proxy returns such a response while the bot behind it is down.
            raise NoResponseError(
                f"the response is not from Crewboard (HTTP {response.status_code})"
            ) from None
        if code in _TRANSIENT_ERROR_CODES:
            raise NoResponseError(message.rstrip("."))
        raise ClientError(code, message, hint, EXIT_FAILURE)
