"""One client per interface. Calling it with an operation and parameters returns the elapsed seconds."""

import json
import subprocess
import time
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlencode

from telegram.constants import MessageLimit

from crewboard.bot.operations.framework import ChatPosition, Interface
from tests.benchmarks import chats

_MCP_HEADERS = {"Accept": "application/json, text/event-stream", "MCP-Protocol-Version": "2025-11-25"}
# Leaves space in the message for the command and its other options.
_MAX_CHAT_TEXT_LENGTH = MessageLimit.MAX_TEXT_LENGTH // 2 - 100


def is_unbounded_stream(operation):
    """Return whether `operation` streams without end. Such a stream is timed up to its first line."""
    return operation.stream_step and not operation.stream_condition


class RestClient:
    INTERFACES = Interface.HTTP | Interface.WORKER

    def __init__(self, bot, token):
        self._address = bot.url.removeprefix("http://")
        self._connection = HTTPConnection(self._address)
        self._headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        self._used_at = 0

    def __call__(self, operation, params):
        request = _build_request(operation, params)
        if not is_unbounded_stream(operation):
            return self.send_request(*request)[0]
        with closing(HTTPConnection(self._address)) as connection:
            started_at = time.perf_counter()
            connection.request(*request, self._headers)
            line = connection.getresponse().readline()
            seconds = time.perf_counter() - started_at
        assert "cursor" in json.loads(line), line
        return seconds

    def fetch_data(self, operation, params):
        return self.send_request(*_build_request(operation, params))[1]["data"]

    def send_request(self, method, path, body, headers=()):
        # The bot closes a connection after a few idle seconds.
        if time.monotonic() - self._used_at > 2:
            self._connection.close()
            self._connection.connect()
        started_at = time.perf_counter()
        self._connection.request(method, path, body, self._headers | dict(headers))
        response_body = self._connection.getresponse().read()
        seconds, self._used_at = time.perf_counter() - started_at, time.monotonic()
        response = json.loads(response_body)
        if error := response.get("error") or (
            response.get("result", {}).get("isError") and response["result"]
        ):
            raise OperationError(seconds, error)
        return seconds, response


class OperationError(Exception):
    def __init__(self, seconds, message):
        super().__init__(message)
        self.seconds = seconds


def _build_request(operation, params):
    for method, path in operation.routes:  # noqa: B007
        path_names = [part[1:-1] for part in path.split("/") if part.startswith("{")]
        if all(name in params for name in path_names):
            break
    path = path.format_map(params)
    remaining_params = {name: params[name] for name in params if name not in path_names}
    if method == "GET":
        return method, f"{path}?{urlencode(remaining_params, doseq=True)}", None
    return method, path, json.dumps(remaining_params).encode()


class McpClient(RestClient):
    INTERFACES = Interface.MCP

    def __call__(self, operation, params):
        call = {"name": operation.tool_name, "arguments": params}
        message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call}
        return self.send_request("POST", "/mcp", json.dumps(message).encode(), _MCP_HEADERS)[0]


class CliClient:
    INTERFACES = Interface.HTTP

    def __init__(self, program, bot, token):
        self._program, self._environment = program, bot.environment | {"CREWBOARD_TOKEN": token}
        self._working_directory = Path(bot.environment["HOME"])

    def __call__(self, operation, params):
        command = [self._program, *operation.name.split()]
        for parameter, value in _iter_parameter_values(operation, params):
            if parameter.chat is ChatPosition.FILE:
                (self._working_directory / "input").write_text(value)
                command.append("input")
            else:
                command += [value] if parameter.arg.positional else _format_option(parameter, value)
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started_at = time.perf_counter()
        with subprocess.Popen(
            command, env=self._environment, cwd=self._working_directory, **options
        ) as process:
            if is_unbounded_stream(operation) and process.stdout.readline():
                seconds = time.perf_counter() - started_at
                process.terminate()
                return seconds
            _, stderr = process.communicate()
        seconds = time.perf_counter() - started_at
        if process.returncode:
            raise OperationError(seconds, stderr.decode())
        return seconds


class ChatClient:
    """For a command that waits, the immediate acknowledgement is the reply that is timed."""

    INTERFACES = Interface.CHAT

    def __init__(self, person):
        self._person = person

    def __call__(self, operation, params):
        tokens, text, lines, file = [f"/{operation.name}"], [], [], None
        for parameter, value in _iter_parameter_values(operation, params):
            if parameter.chat is ChatPosition.FILE:
                file = ("plan.json", value.encode())
            elif parameter.chat is ChatPosition.WORD:
                tokens.append(value)
            elif parameter.chat in (ChatPosition.LINE, ChatPosition.REST):
                text.append(value[:_MAX_CHAT_TEXT_LENGTH])
            elif parameter.is_free_text:
                label = "" if parameter.chat is ChatPosition.BODY else f"{parameter.name}: "
                lines.append(label + value[:_MAX_CHAT_TEXT_LENGTH])
            else:
                tokens += _format_option(parameter, value)
        seconds, reply = chats.time_reply(
            self._person, "\n".join([" ".join(tokens + text), *lines]), file=file
        )
        if reply.startswith(("🚫", "⚠️")) or " to finish /" in reply:
            raise OperationError(seconds, reply)
        return seconds


def _iter_parameter_values(operation, params):
    """Yield each parameter with each of its values as text. Positional parameters come first."""
    for name, parameter in operation.parameters.items():
        values = params.get(name, [])
        for value in values if isinstance(values, list) else [values]:
            yield parameter, str(value)


def _format_option(parameter, value):
    return [parameter.flag] if parameter.is_flag else [parameter.flag, value]
