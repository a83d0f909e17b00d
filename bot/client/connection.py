"""Locate the bot and send it HTTP requests, one per connection.

`http.client` imports `email` and `ssl`, which would add 50% to a command's run time.
"""

import os
import re
import socket
lazy import ssl
lazy from collections.abc import Iterator

from crewboard.bot.client.errors import EXIT_FAILURE, ClientError, make_unreachable_error, make_usage_error

ADDRESS_FILE = "address"
OWNER_TOKEN_FILE = "owner.token"

_CONNECT_TIMEOUT_SECONDS = 10
_URL_PATTERN = re.compile(
    r"(?:(https?)://)?(\[[0-9a-f:]+\]|[\w.-]+)(?::(\d{1,5}))?(/[!-~]*)?", re.ASCII | re.IGNORECASE
)
_LOOPBACK_PATTERN = re.compile(r"localhost|127(\.\d+){3}|::1")
_URL_UNSAFE_BYTES = re.compile(rb"[^\w~-]")


class ConnectionLostError(Exception):
    """The connection closed before the response was complete."""


class ServerAddress:
    """The bot's URL, validated as safe to send a token to."""

    def __init__(self, url: str) -> None:
        match = _URL_PATTERN.fullmatch(url)
        if not match or (match[3] and int(match[3]) > 65535):
            # The value is not quoted, because it may be a token that was put in the wrong variable.
            raise make_usage_error(
                "CREWBOARD_URL is not a valid URL.", "Use a URL like http://127.0.0.1:8765."
            )
        scheme, host, port, path = match.groups(default="")
        self.use_tls = scheme.lower() == "https"
        self.host = host.strip("[]")
        is_http_allowed = os.environ.get("CREWBOARD_ALLOW_HTTP") == "1"
        if not (self.use_tls or is_http_allowed or _LOOPBACK_PATTERN.fullmatch(self.host)):
            raise make_usage_error(
                f"Plain HTTP to {self.host} would send your token unencrypted.",
                "Use https://, or set CREWBOARD_ALLOW_HTTP=1 on a network that you trust.",
            )
        self.port = int(port or (443 if self.use_tls else 80))
        self.authority = f"{host}:{port}" if port else host
        self.path_prefix = path.rstrip("/")
        self.url = f"{'https' if self.use_tls else 'http'}://{self.authority}{self.path_prefix}"


class Response:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._stream = connection.makefile("rb")
        status_line = self._read_line().split()
        if len(status_line) < 2 or not status_line[1].isdigit():
            raise make_unreachable_error(
                "The server is not a Crewboard bot: its response is not HTTP.", "Check CREWBOARD_URL."
            )
        self.status = int(status_line[1])
        self.headers: dict[str, str] = {}
        while line := self._read_line():
            name, _, value = line.partition(":")
            self.headers[name.lower()] = value.strip()

    def set_read_timeout(self, seconds: float) -> None:
        self._connection.settimeout(seconds)

    def iter_chunks(self) -> Iterator[bytes]:
        """Yield the body's chunks as they arrive."""
        with self._stream:
            if self.headers.get("transfer-encoding") == "chunked":
                while size := int(self._read_line().partition(";")[0], 16):
                    yield self._read_exactly(size + 2)[:-2]
            elif "content-length" in self.headers:
                yield self._read_exactly(int(self.headers["content-length"]))
            else:
                yield self._stream.read()

    def _read_line(self) -> str:
        line = self._stream.readline(65536)
        if not line.endswith(b"\n"):
            raise ConnectionLostError
        return line.decode("latin-1").strip()

    def _read_exactly(self, size: int) -> bytes:
        data = self._stream.read(size)
        if len(data) < size:
            raise ConnectionLostError
        return data


def encode_url_component(value: str) -> str:
    return _URL_UNSAFE_BYTES.sub(lambda match: b"%%%02X" % match[0][0], value.encode()).decode()


def send_request(url: str, method: str, target: str, headers: dict[str, str], body: bytes) -> Response:
    """Send one request. The response has no timeout, because some commands block by design."""
    address = ServerAddress(url)
    headers = {"Host": address.authority, "Connection": "close", "Content-Length": str(len(body)), **headers}
    lines = [f"{method} {address.path_prefix}{target} HTTP/1.1", *map(": ".join, headers.items()), "", ""]
    with _open_socket(address.host, address.port, address.use_tls, url) as connection:
        connection.sendall("\r\n".join(lines).encode() + body)
        return Response(connection)


def get_home_directory() -> str:
    return os.path.abspath(os.path.expanduser(os.environ.get("CREWBOARD_HOME") or "~/.crewboard"))


def resolve_url_and_token() -> tuple[str, str]:
    """Return the bot's URL and a token.

    The owner's token is used only when neither CREWBOARD_URL nor CREWBOARD_TOKEN is set.
    """
    if "CREWBOARD_URL" not in os.environ and "CREWBOARD_TOKEN" not in os.environ:
        return _read_home_file(ADDRESS_FILE), _read_home_file(OWNER_TOKEN_FILE)
    if not (token := get_environment_token()):
        raise ClientError(
            "UNAUTHORIZED",
            "CREWBOARD_TOKEN is empty or malformed.",
            "Set it to your token, or unset it and CREWBOARD_URL to act as the local bot's owner.",
            EXIT_FAILURE,
        )
    return os.environ.get("CREWBOARD_URL", "").strip() or _read_home_file(ADDRESS_FILE), token


def get_environment_token() -> str | None:
    token = os.environ.get("CREWBOARD_TOKEN", "").strip()
    return token if token and token.isascii() and token.isprintable() else None


def _open_socket(host: str, port: int, use_tls: bool, url: str) -> socket.socket:
    try:
        # A hostname in bytes needs no IDNA codec, which is slow to load.
        connection = socket.create_connection((host.encode(), port), _CONNECT_TIMEOUT_SECONDS)  # type: ignore[arg-type]
        if use_tls:
            connection = ssl.create_default_context().wrap_socket(connection, server_hostname=host)
    except OSError as error:
        # Detect a certificate error by its attribute, because naming its class would import `ssl`.
        if cause := getattr(error, "verify_message", None):
            raise make_unreachable_error(
                f"The certificate of {url} is not trusted: {cause.rstrip('.')}.",
                "Check CREWBOARD_URL. For a self-signed certificate, set SSL_CERT_FILE to its path.",
            ) from None
        raise make_unreachable_error(
            f"Cannot connect to the bot at {url}: {error.strerror or error}."
        ) from None
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.settimeout(None)
    return connection


def _read_home_file(name: str) -> str:
    try:
        with open(os.path.join(get_home_directory(), name), encoding="utf-8") as file:
            return file.read().strip()
    except FileNotFoundError:
        raise make_unreachable_error(f"No bot is running in {get_home_directory()}.") from None
    except (OSError, ValueError) as error:
        raise make_unreachable_error(f"The bot's {name} file cannot be read: {error}.") from None
