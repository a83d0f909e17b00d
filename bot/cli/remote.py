"""Run a command on the bot, and print its response."""

import json
import os
import re
import sys
import time
lazy from collections.abc import Iterator
lazy from typing import Any

from crewboard.bot.cli.parser import Options
from crewboard.bot.client import api_client, connection
from crewboard.bot.client.api_client import CONNECTION_LOST_MESSAGE, DEFAULT_RETRY_HINT
from crewboard.bot.client.errors import (
    EXIT_FAILURE,
    EXIT_UNREACHABLE,
    ClientError,
    get_exit_status,
    make_unreachable_error,
)
from crewboard.bot.client.manifest import Command

# `--quiet` prints the first of these fields that a result has.
_QUIET_OUTPUT_FIELDS = ("token", "link", "code", "id", "task", "name")

# The UTF-8 encodings of the control characters and bidirectional marks that JSON leaves unescaped.
_UNESCAPED_CONTROL_CHARACTERS = re.compile(rb"\x7f|\xc2[\x80-\x9f]|\xe2\x80[\xaa-\xae]|\xe2\x81[\xa6-\xa9]")

_RECONNECT_TIMEOUT_SECONDS = 120
_RETRY_DELAY_SECONDS = 0.25
# Four server heartbeat intervals.
_STREAM_READ_TIMEOUT_SECONDS = 60
_SHUTTING_DOWN_CODE = "SHUTTING_DOWN"


def run_remote_command(command: Command, options: Options) -> int:
    as_text = not (options.json or options.quiet)
    headers = {"Accept": "text/plain" if as_text else "application/json"}
    retry_hint = DEFAULT_RETRY_HINT
    if not command["routes"][0].startswith("GET"):
        key = options.idempotency_key or os.urandom(12).hex()
        headers["Idempotency-Key"] = connection.encode_url_component(key)
        retry_hint = f"The command may have taken effect. Retry it safely with --idempotency-key {key}."

    def fetch_response() -> tuple[str | None, bytes]:
        return api_client.fetch_response(
            command, options.params, headers, retry_hint=retry_hint, verbose=options.verbose
        )

    error_code, body = fetch_response()
    needs_confirmation = error_code == "CONFIRMATION_REQUIRED"
    if needs_confirmation and sys.stdin.isatty() and _prompt_for_confirmation(body, as_text=as_text):
        headers["Crewboard-Confirmed"] = "yes"
        error_code, body = fetch_response()
    return _print_response(options, error_code, body, as_text=as_text)


def run_resumable_command(command: Command, options: Options) -> int:
    """Run a stream or a wait, and resume it if the connection drops."""
    # `--quiet` does not filter a stream, because all of its output was requested.
    as_text = not options.json and (command["streams"] or not options.quiet)
    headers = {"Accept": "text/plain" if as_text else "application/json", "Crewboard-Resumable": "yes"}
    reconnect_deadline = None
    while True:
        try:
            response = _send_resumable_request(command, options, headers)
            if "crewboard-cursor" in response.headers:
                reconnect_deadline = None
                return _print_stream(response, options)
            error_code = response.headers.get("crewboard-error")
            body = b"".join(_iter_response_chunks(response))
            if error_code != _SHUTTING_DOWN_CODE:
                return _print_response(options, error_code, body, as_text=as_text)
        except connection.ConnectionLostError:
            pass
        except ClientError as error:
            if error.status != EXIT_UNREACHABLE or reconnect_deadline is None:
                raise
            if time.monotonic() > reconnect_deadline:
                message = f"Reconnecting to the bot timed out after {_RECONNECT_TIMEOUT_SECONDS} seconds."
                raise make_unreachable_error(message) from None
            time.sleep(_RETRY_DELAY_SECONDS)
            continue
        if reconnect_deadline is None and not options.quiet:
            print(f"{CONNECTION_LOST_MESSAGE} Reconnecting…", file=sys.stderr)
        reconnect_deadline = time.monotonic() + _RECONNECT_TIMEOUT_SECONDS
        time.sleep(_RETRY_DELAY_SECONDS)


def _send_resumable_request(
    command: Command, options: Options, headers: dict[str, str]
) -> connection.Response:
    try:
        return api_client.send_command(
            command, options.params, headers, retry_hint=DEFAULT_RETRY_HINT, verbose=options.verbose
        )
    except OSError:
        raise connection.ConnectionLostError from None


def _iter_response_chunks(response: connection.Response) -> Iterator[bytes]:
    """Yield the body's chunks, raising ConnectionLostError on network errors.

    This separates them from errors on standard output, which reconnecting would not fix.
    """
    try:
        yield from response.iter_chunks()
    except OSError:
        raise connection.ConnectionLostError from None


def _print_stream(response: connection.Response, options: Options) -> int:
    options.params["after"] = response.headers["crewboard-cursor"]
    response.set_read_timeout(_STREAM_READ_TIMEOUT_SECONDS)
    partial_line = b""
    for chunk in _iter_response_chunks(response):
        *lines, partial_line = (partial_line + chunk).split(b"\n")
        for line in filter(None, lines):
            item = json.loads(line)
            if "cursor" not in item:
                if item["error"]["code"] == _SHUTTING_DOWN_CODE:
                    raise connection.ConnectionLostError
                raise ClientError(**item["error"], status=EXIT_FAILURE)
            sys.stdout.buffer.write(_format_json_line(line) if options.json else item["text"].encode())
            options.params["after"] = item["cursor"]
        sys.stdout.buffer.flush()
    return 0


def _print_response(options: Options, error_code: str | None, body: bytes, *, as_text: bool) -> int:
    """Print the response `body`, and return the exit status."""
    exit_status = get_exit_status(error_code) if error_code else 0
    if options.json:
        sys.stdout.buffer.write(_format_json_line(body))
    elif as_text:
        (sys.stderr if error_code else sys.stdout).buffer.write(body)
    elif error_code:
        raise ClientError(**json.loads(body)["error"], status=exit_status)
    else:
        _print_quiet_output(json.loads(body)["data"])
    return exit_status


def _format_json_line(body: bytes) -> bytes:
    return _UNESCAPED_CONTROL_CHARACTERS.sub(lambda match: b"\\u%04x" % ord(match[0].decode()), body) + b"\n"


def _prompt_for_confirmation(error_body: bytes, *, as_text: bool) -> bool:
    text = error_body.decode()
    question = text.rpartition("\nHint:")[0] if as_text else json.loads(text)["error"]["message"]
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _print_quiet_output(data: dict[str, Any]) -> None:
    ids = data.get("ids") or [run["job_id"] for run in data.get("runs", ())]
    for item in data.get("items") or [{"id": id} for id in ids] or [data]:
        if value := next((item[name] for name in _QUIET_OUTPUT_FIELDS if item.get(name)), None):
            print(value)
