"""Everything that depends on uvicorn's internals. pyproject.toml caps its minor version for this module.

Each override provides something that uvicorn's configuration cannot. tests/bot/http/test_connections.py tests them.

- `BoundedHttpProtocol` enforces the documented limits on headers and on drained data. httptools has none.
- `_UpgradeDecliningProtocol` keeps the body of a request that offers HTTP/2, as Java's client does by default.
- `EmbeddedServer` does not wake ten times a second, which would be most of an idle bot's CPU time.
"""

import asyncio
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from email.utils import formatdate
from functools import lru_cache

from httptools import HttpParserUpgrade, HttpRequestParser
from pydantic_core import to_json
from uvicorn.config import Config
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol
from uvicorn.server import Server

from crewboard.models.core.errors import InputTooLargeError

MAX_HEADER_BYTES = 64 << 10
# Most clients read no response until they have sent everything, so a rejected request is drained up to this limit.
MAX_DRAINED_BYTES = 16 << 20

_HEADERS_TOO_LARGE_ERROR = InputTooLargeError(
    f"The request's URL and headers are larger than the limit of {MAX_HEADER_BYTES >> 10} KiB.",
    "Send long texts in the body. In a browser, clear this host's cookies.",
)


class EmbeddedServer(Server):
    """A server that runs until `request_shutdown` is called."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._shutdown_requested = asyncio.Event()

    def request_shutdown(self) -> None:
        self._shutdown_requested.set()

    async def main_loop(self) -> None:
        await self._shutdown_requested.wait()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        # The bot handles signals itself; uvicorn would re-raise them before the bot had cleaned up.
        yield


class _UpgradeDecliningProtocol(HttpToolsProtocol):
    """Parses an upgrade request again without its Upgrade header, unless it asks for a WebSocket.

    The parser stops after the headers of any request that offers an upgrade, so uvicorn would drop its body.
    """

    # The request head without the Upgrade header, and how many bytes of the last data the parser consumed.
    _declined_request: tuple[bytes, int] | None = None

    def data_received(self, data: bytes | memoryview) -> None:
        HttpToolsProtocol.data_received(self, data)
        while self._declined_request:
            head, consumed_bytes = self._declined_request
            self._declined_request = None
            data = head + data[consumed_bytes:]
            HttpToolsProtocol.data_received(self, data)

    def _should_upgrade(self) -> bool:
        """Return whether the request offers any upgrade.

        If so, uvicorn does not run it, and calls `handle_websocket_upgrade` while handling HttpParserUpgrade.
        """
        return self._get_upgrade() is not None

    def handle_websocket_upgrade(self) -> None:
        if super()._should_upgrade():
            super().handle_websocket_upgrade()
            return
        upgrade_exception = sys.exception()
        assert isinstance(upgrade_exception, HttpParserUpgrade)
        request_line = b"%s %s HTTP/%s" % (
            self.parser.get_method(),
            self.url,
            self.scope["http_version"].encode(),
        )
        headers = (b"%s: %s" % header for header in self.headers if header[0] != b"upgrade")
        self._declined_request = b"\r\n".join([request_line, *headers, b"\r\n"]), upgrade_exception.args[0]
        # The old parser accepts no data after a request that closes the connection.
        self.parser = HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)


class BoundedHttpProtocol(_UpgradeDecliningProtocol):
    # Bytes allowed before the parser must reach the end of the headers or a chunk of the body.
    _remaining_bytes = MAX_HEADER_BYTES
    _drained_bytes = 0
    _is_rejected = False

    def data_received(self, data: bytes | memoryview) -> None:
        # uvicorn sets this in the loop that `EmbeddedServer` replaces.
        self.server_state.default_headers = [(b"date", _format_date(int(time.time())))]
        while len(data) > self._remaining_bytes > 0:
            allowed_data = data[: self._remaining_bytes]
            data = data[self._remaining_bytes :]
            self._remaining_bytes = 0
            super().data_received(allowed_data)
            if self.transport.is_closing() or self.transport.get_protocol() is not self:
                return
        if self._remaining_bytes:
            self._remaining_bytes -= len(data)
            super().data_received(data)
            return
        if not self._is_rejected:
            self._reject_headers()
        self._drain_data(data)

    def on_headers_complete(self) -> None:
        self._remaining_bytes = MAX_HEADER_BYTES
        self._drained_bytes = 0
        HttpToolsProtocol.on_headers_complete(self)
        # The client treats a stream's headers as the whole response, and would queue its next request behind the
        # stream.
        if self.cycle and self.cycle.scope["method"] == "HEAD":
            self.cycle.keep_alive = False

    def on_body(self, body: bytes) -> None:
        self._remaining_bytes = MAX_HEADER_BYTES
        if self.cycle and self.cycle.response_complete:
            self._drain_data(body)
        HttpToolsProtocol.on_body(self, body)

    def _drain_data(self, data: bytes | memoryview) -> None:
        self._drained_bytes += len(data)
        if self._drained_bytes > MAX_DRAINED_BYTES:
            self.transport.close()

    def _reject_headers(self) -> None:
        self._is_rejected = True
        if self.cycle and not self.cycle.response_complete:
            # A response may be in progress, and this one must not be interleaved with it.
            self.transport.close()
            return
        body = to_json({"ok": False, "error": _HEADERS_TOO_LARGE_ERROR.to_dict()})
        headers = (
            f"date: {formatdate(usegmt=True)}\r\n"
            f"content-type: application/json\r\ncontent-length: {len(body)}\r\n"
            f"crewboard-error: {_HEADERS_TOO_LARGE_ERROR.code}\r\nconnection: close\r\n\r\n"
        )
        self.transport.write(STATUS_LINE[431] + headers.encode() + body)
        self.transport.write_eof()


@lru_cache(maxsize=1)
def _format_date(timestamp: int) -> bytes:
    return formatdate(timestamp, usegmt=True).encode()
