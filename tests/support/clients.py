"""A client that acts as one member, over REST and the CLI."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from crewboard.bot.operations import get_catalog

CREWBOARD = str(Path(sys.executable).with_name("crewboard"))


class OperationError(Exception):
    def __init__(self, status, code, message, hint):
        super().__init__(f"{code}: {message} {hint}")
        self.status, self.code, self.message, self.hint = status, code, message, hint


def build_clean_environment(home_directory, **variables):
    """Return an environment that inherits only PATH from this process."""
    return {
        "PATH": os.environ["PATH"],
        "HOME": str(home_directory),
        "LANG": "C.UTF-8",
        "TZ": "UTC",
    } | variables


def run_cli(environment, *arguments, stdin="", cwd=None):
    command = [CREWBOARD, *map(str, arguments)]
    return subprocess.run(
        command, env=environment, input=stdin, cwd=cwd, capture_output=True, text=True, timeout=90
    )


class Client:
    """`client("claim", id=1)` returns the operation's data over REST, or raises `OperationError`."""

    def __init__(self, board, name, token):
        self.board, self.name, self.token = board, name, token

    def __call__(self, operation, /, **params):
        body = (response := self.request_operation(operation, params)).json()
        if not body["ok"]:
            raise OperationError(response.status_code, **body["error"])
        return body["data"]

    def assert_error(self, operation, /, **params):
        with pytest.raises(OperationError) as exc_info:
            self(operation, **params)
        return exc_info.value

    def request_text(self, operation, /, **params):
        """Return the text that the CLI would print."""
        return self.request_operation(operation, params, {"Accept": "text/plain"}).text

    def request_operation(self, operation, params, headers=None):
        for method, path in get_catalog()[operation].routes:  # noqa: B007
            path_param_names = [part[1:-1] for part in path.split("/") if part.startswith("{")]
            if all(name in params for name in path_param_names):
                break
        other_params = {name: value for name, value in params.items() if name not in path_param_names}
        params_keyword = "params" if method == "GET" else "json"
        return self.send_request(
            method, path.format_map(params), headers=headers, **{params_keyword: other_params}
        )

    def send_request(self, method, path, headers=None, **options) -> httpx.Response:
        headers = {"Authorization": f"Bearer {self.token}"} | (headers or {})
        return self.board.http.request(method, self.board.url + path, headers=headers, **options)

    @contextmanager
    def open_stream(self, path):
        """Yield the lines of the stream at `path`. The stream is open when the block is entered."""
        headers = {"Authorization": f"Bearer {self.token}"}
        with self.board.http.stream("GET", self.board.url + path, headers=headers) as response:
            yield response.iter_lines()

    @property
    def environment(self):
        return self.board.environment | {"CREWBOARD_TOKEN": self.token}

    def run_cli(self, *arguments, **options):
        """Run the installed command in a subprocess."""
        return run_cli(self.environment, *arguments, **options)

    def run_cli_json(self, *arguments, **options):
        return json.loads(self.run_cli(*arguments, "--json", **options).stdout)
