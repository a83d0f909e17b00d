"""Send a command from the manifest to the bot as a REST request."""

import json
import sys
import time
lazy from typing import Any

from crewboard.bot.client import connection, manifest
from crewboard.bot.client.errors import (
    ClientError,
    get_exit_status,
    make_unexpected_response_error,
    make_unreachable_error,
    make_usage_error,
)
from crewboard.bot.client.manifest import Command

# Matches the server's limit.
MAX_REQUEST_BYTES = 2 << 20
_MAX_TARGET_LENGTH = 32 << 10

CONNECTION_LOST_MESSAGE = "The connection to the bot was lost."
DEFAULT_RETRY_HINT = "Try again."


class ApiClient:
    """Calls the command `command_name`. A call returns the result's data, or raises ClientError."""

    def __init__(self, command_name: str, *, retry_hint: str, verbose: bool) -> None:
        command, _ = manifest.find_command(command_name.split())
        assert command, f"{command_name!r} is not in commands.json"
        self._command = command
        self._retry_hint = retry_hint
        self._verbose = verbose

    def __call__(self, **params: Any) -> Any:
        headers = {"Accept": "application/json"}
        _, body = fetch_response(
            self._command, params, headers, retry_hint=self._retry_hint, verbose=self._verbose
        )
        envelope = json.loads(body)
        if not envelope["ok"]:
            error = envelope["error"]
            raise ClientError(**error, status=get_exit_status(error["code"]))
        return envelope["data"]


def fetch_response(
    command: Command, params: dict[str, Any], headers: dict[str, str], *, retry_hint: str, verbose: bool
) -> tuple[str | None, bytes]:
    """Send `command`, and return the response's error code, or None on success, and its whole body."""
    try:
        response = send_command(command, params, headers, retry_hint=retry_hint, verbose=verbose)
        return response.headers.get("crewboard-error"), b"".join(response.iter_chunks())
    except OSError, connection.ConnectionLostError:
        raise make_unreachable_error(CONNECTION_LOST_MESSAGE, retry_hint) from None


def send_command(
    command: Command, params: dict[str, Any], headers: dict[str, str], *, retry_hint: str, verbose: bool
) -> connection.Response:
    """Send `command`, and return the response with its body unread."""
    url, token = connection.resolve_url_and_token()
    method, target, body = _build_request(command["routes"], params)
    check_request_size(body, target)
    headers = headers | {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
    started_at = time.monotonic()
    response = connection.send_request(url, method, target, headers, body)
    if verbose:
        elapsed_ms = (time.monotonic() - started_at) * 1000
        print(f"{method} {url}{target} -> {response.status} in {elapsed_ms:.0f} ms", file=sys.stderr)
    content_type = response.headers.get("content-type", "")
    is_success = response.status == 200 and content_type.startswith(headers["Accept"])
    if not (is_success or {"crewboard-error", "crewboard-cursor"} & response.headers.keys()):
        raise make_unexpected_response_error(url, response.status, retry_hint)
    return response


def check_request_size(body: bytes, target: str = "") -> None:
    """Reject an oversized request locally.

    The server would close the connection during the upload, and its error response could be lost.
    """
    is_target_too_long = len(target) > _MAX_TARGET_LENGTH
    if is_target_too_long or len(body) > MAX_REQUEST_BYTES:
        limit = f"{_MAX_TARGET_LENGTH >> 10} KiB" if is_target_too_long else f"{MAX_REQUEST_BYTES >> 20} MiB"
        raise make_usage_error(
            f"The request is larger than the limit of {limit}.",
            "Send only the relevant part, such as the end of a log.",
        )


def _build_request(routes: list[str], params: dict[str, Any]) -> tuple[str, str, bytes]:
    """Return the method, target and body for the first of `routes` whose path parameters are in `params`."""
    for route in routes:
        method, path = route.split()
        path_parameter_names = [part[1:-1] for part in path.split("/") if part.startswith("{")]
        if all(name in params for name in path_parameter_names):
            break
    # A slash or an empty value would match another route, which would hide the real validation error.
    path_segments = {
        name: connection.encode_url_component(params[name].replace("/", "∕") or " ")
        for name in path_parameter_names
    }
    path = path.format_map(path_segments)
    other_params = {name: value for name, value in params.items() if name not in path_parameter_names}
    if method != "GET":
        return method, path, json.dumps(other_params, ensure_ascii=False).encode()
    query = [
        f"{name}={connection.encode_url_component(str(item))}"
        for name, value in other_params.items()
        for item in (value if isinstance(value, list) else [value])
    ]
    return method, f"{path}?{'&'.join(query)}".rstrip("?"), b""
