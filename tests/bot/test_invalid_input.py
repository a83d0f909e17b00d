"""Fuzz the board's own operations: any input gets either a result or a structured error."""

import io
import json
import random
import re
import sys
from urllib.parse import quote

from crewboard.bot.cli import main
from crewboard.bot.operations import get_catalog
from crewboard.bot.operations.framework import Interface
from tests.support.tasks import add_claimed_slice, add_reported_slice

# Other operations run commands, read files or stream, so they must not receive arbitrary text.
FUZZED_SECTIONS = ("Look", "Work", "Add and assign", "Decide", "Members", "Run the board")
EXCLUDED = {"open", "job link", "history", "compete", "recurring list", "recurring stop", "pause", "resume"}
OPERATIONS = [
    operation
    for operation in get_catalog(Interface.HTTP).values()
    if operation.help_section in FUZZED_SECTIONS and operation.name not in EXCLUDED
]
UNSAFE_PARAMETERS = {"wait", "run", "proves", "keeps", "cwd"}

FUZZ_STRINGS = [
    *(
        "",
        " ",
        "0",
        "-1",
        "1.5",
        "#2",
        "e1",
        "²",
        "٣",
        "9" * 30,
        "none",
        "null",
        "true",
        "..",
        "a/b",
        "%",
        "%00",
    ),
    *(
        "{id}",
        "{{ 7 * 7 }}",
        "<b>&amp;",
        "' OR 1=1 --",
        "`x`",
        "\x1b]0;x\x07\x1b[2J",
        "\x9b2J\x7f\u202e",
        "\r\n",
    ),
    *("😀" * 301, "x" * 5000, "ǅ\u0301ß", "- a\n- b", "9999-12-31", "99999d", "1e400", "24:00", "--json x"),
]
FUZZ_VALUES = [
    *FUZZ_STRINGS,
    "\x00",
    None,
    True,
    False,
    0,
    -1,
    2**63,
    1e308,
    0.5,
    [],
    {},
    [[]],
    [None],
    {"a": 1},
    ["1", {}],
]
CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e]")


def populate_board(board):
    coder = board.add_agent("coder")
    add_claimed_slice(board.owner)
    add_reported_slice(coder)
    coder("ask", id=add_claimed_slice(coder), question="Which?", option=["This"])
    board.owner("story", title="Story", body="- One")
    board.owner("add", title="Free")


def generate_requests(values, rounds):
    """Yield requests that fuzz each option of each operation, with plausible values for the required options."""
    rng = random.Random(2)
    for operation in OPERATIONS:
        for name in sorted(operation.parameters.keys() - UNSAFE_PARAMETERS) * rounds:
            params = {
                other.name: str(rng.randint(1, 5)) if other.name == "id" else (*other.choices, "coder")[0]
                for other in operation.parameters.values()
                if other.required
            }
            yield operation, params | {name: rng.choice(values)}


def test_no_request_gets_500_or_error_without_hint(board):
    populate_board(board)
    statuses = set()
    for number, (operation, params) in enumerate(generate_requests(FUZZ_VALUES, rounds=12)):
        method, path = operation.routes[-1 if "id" not in params else 0]
        path = re.sub(
            r"{(\w+)}", lambda m, p=params: quote(str(p.pop(m[1])), safe="").replace(".", "%2E"), path
        )
        as_text = number % 2
        headers = {"Accept": "text/plain"} if as_text else {"Idempotency-Key": str(number)}
        response = board.owner.send_request(method, path, headers, content=json.dumps(params))
        statuses.add(response.status_code)
        assert response.status_code < 500, (path, params)
        if as_text:
            assert not CONTROL_CHARACTERS.search(response.text), (path, params)
        elif response.status_code != 200:
            assert all(response.json()["error"][field] for field in ("code", "message", "hint"))
    assert statuses >= {200, 400, 404, 409}


def test_no_cli_input_causes_traceback_or_prints_control_character(board, monkeypatch, capfd):
    populate_board(board)
    monkeypatch.setenv("CREWBOARD_HOME", str(board.home.directory))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\xff\x00\x1b[2J")))
    statuses = set()
    for number, (operation, params) in enumerate(
        generate_requests([*FUZZ_STRINGS, "-", "--", "\udcff"], rounds=6)
    ):
        arguments = [*operation.name.split(), *[[], ["--json"], ["--quiet"]][number % 3]]
        for name, value in params.items():
            parameter = operation.parameters[name]
            arguments += [value] if parameter.arg.positional else [parameter.flag, value]
        statuses.add(main(arguments))
        assert not CONTROL_CHARACTERS.search("".join(capfd.readouterr())), arguments
    assert statuses == {0, 1, 2}
