import json
import os
import pty
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from crewboard.bot.cli import main
from crewboard.bot.client import manifest
from tests.support.clients import CREWBOARD, build_clean_environment, run_cli
from tests.support.tasks import add_reported_slice


@pytest.fixture
def cli(board):
    """Run the CLI as the local user on the bot's host."""

    def run_command(*arguments, stdin="", **variables):
        return run_cli(board.environment | variables, *arguments, stdin=stdin)

    return run_command


def test_exit_status_and_output_stream_match_outcome(board, cli):
    for arguments, status, expected_text in [
        (["add", "One"], 0, "Added #1 One"),
        (["show", "9"], 1, "Error: There is no task 9.\nHint: `crewboard list --all`"),
        (["shwo"], 2, "Did you mean show?"),
        (["member"], 2, "needs one of"),
        (["add", "Two", "words"], 2, "Put quotes"),
        (["add", "x", "--priorty", "high"], 2, "Did you mean --priority?"),
        (["add", "x", "--priority", "top"], 2, "urgent, high, normal, low"),
        (["report", "1"], 2, "--evidence"),
    ]:
        result = cli(*arguments)
        used_stream = result.stderr if status else result.stdout
        unused_stream = result.stdout if status else result.stderr
        assert (result.returncode, expected_text in used_stream, unused_stream) == (status, True, ""), result
    board.stop()
    assert (cli("list").returncode, "crewboard run" in cli("list").stderr) == (3, True)


def test_json_output_is_one_envelope_on_success_and_error(board, cli):
    assert json.loads(cli("add", "One", "--json").stdout)["data"]["id"] == 1
    assert json.loads(cli("--json", "list", "--board").stdout)["data"]["counts"]["pending"] == 1
    failures = [cli("show", 9, "--json"), cli("show", "--json")]
    board.stop()
    failures.append(cli("list", "--json"))
    codes = [json.loads(result.stdout)["error"]["code"] for result in failures]
    assert codes == ["TASK_NOT_FOUND", "INVALID_INPUT", "UNREACHABLE"]


def test_quiet_prints_only_primary_value(cli):
    assert [cli("add", title, "--quiet").stdout for title in ("One", "Two")] == ["1\n", "2\n"]
    assert cli("list", "-q").stdout == "1\n2\n"
    token = cli("member", "add", "coder", "--agent", "-q").stdout
    assert cli("whoami", "-q", CREWBOARD_TOKEN=token).stdout == "coder\n"


def test_text_argument_can_be_read_from_stdin(board, cli):
    cli("add", "One", "--plan", "-", stdin="\ufeff첫째\r\nsecond\r\n")
    assert board.owner("show", id=1)["plan"] == "첫째\nsecond"
    assert "only one text" in cli("add", "-", "--plan", "-").stderr.lower()


def test_text_argument_may_start_with_dash(board, cli):
    cli("add", "-v prints nothing", "--plan", "-p is wrong\n  - too", "--acceptance=-q works")
    task = board.owner("show", id=1)
    assert (task["title"], task["plan"]) == ("-v prints nothing", "-p is wrong\n  - too")
    assert task["acceptance"] == "-q works"


def test_infinite_stdin_is_rejected_at_size_limit(board):
    with Path("/dev/zero").open() as infinite_input:
        command = [CREWBOARD, "add", "One", "--plan", "-"]
        result = subprocess.run(
            command, env=board.environment, stdin=infinite_input, capture_output=True, text=True
        )
    assert (result.returncode, "limit of 1 MiB" in result.stderr) == (2, True)


def test_control_characters_are_sanitized_for_terminal_and_preserved_in_json(cli):
    title = "a\x1b[2Jb\x9bc\u202ed\x07"
    outputs = [cli("add", title).stdout, cli("list").stdout, cli("show", 1, "--json").stdout]
    outputs += [cli("show", title, "--quiet").stderr, cli("show", 1, title).stderr]
    assert all(output and output.replace("\n", "").isprintable() for output in outputs)
    assert json.loads(outputs[2])["data"]["title"] == title


def test_local_command_replaces_unencodable_characters(cli):
    result = cli("doctor", PYTHONIOENCODING="ascii")
    assert ("Traceback" in result.stderr, "? " in result.stdout) == (False, True)


def test_client_never_falls_back_to_owner_token(board, cli):
    for variables in ({"CREWBOARD_URL": board.url}, {"CREWBOARD_TOKEN": ""}, {"CREWBOARD_TOKEN": "wrong"}):
        assert json.loads(cli("whoami", "--json", **variables).stdout)["error"]["code"] == "UNAUTHORIZED"


@pytest.mark.parametrize(
    "response, status, expected_text",
    [
        (b"", 3, "--idempotency-key"),
        (b"SSH-2.0-example\r\n", 3, "not a Crewboard bot"),
        (b"HTTP/1.1 200 OK\r\nContent-Type: text/html\r\n\r\n<html>", 3, "not a Crewboard bot"),
        (b"HTTP/1.1 502 Bad Gateway\r\n\r\n", 3, "(HTTP 502).\nHint: The command may have taken effect"),
        (b"HTTP/1.1 413 Too Large\r\n\r\n", 2, "rejected the request as too large"),
    ],
)
def test_response_from_other_server_is_detected(response, status, expected_text, monkeypatch, capsys):
    def serve_response():
        with listener.accept()[0] as connection:
            connection.recv(65536)
            connection.sendall(response)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve_response, daemon=True).start()
        monkeypatch.setenv("CREWBOARD_URL", f"http://127.0.0.1:{listener.getsockname()[1]}")
        monkeypatch.setenv("CREWBOARD_TOKEN", "token")
        assert main(["add", "One", "--quiet"]) == status
    assert expected_text in capsys.readouterr().err


def test_override_prompts_for_confirmation_on_tty(board):
    command = [CREWBOARD, "verify", str(add_reported_slice(board.owner)), "--approve", "--override"]
    for user_input, status in [(b"\n", "review"), (b"y\n", "completed")]:
        master_fd, slave_fd = pty.openpty()
        os.write(master_fd, user_input)
        result = subprocess.run(
            command, env=board.environment, stdin=slave_fd, capture_output=True, text=True
        )
        os.close(master_fd)
        os.close(slave_fd)
        assert "self-approved. [y/N]" in result.stderr
        assert board.owner("show", id=1)["status"] == status


@pytest.mark.parametrize(
    ("arguments", "exit_status", "unneeded_modules"),
    [
        (["list"], 3, {"typing", "ssl", "subprocess", "difflib", "importlib.metadata"}),
        (["completion", "bash"], 0, {"sqlalchemy", "httpx", "telegram"}),
        (["mcp"], 0, {"sqlalchemy", "apscheduler", "telegram", "crewboard.bot.app"}),
        (["import", "missing"], 2, {"httpx", "telegram", "crewboard.bot.app"}),
        (["worker"], 2, {"uvicorn", "apscheduler", "telegram", "crewboard.bot.app"}),
    ],
    ids=["list", "completion", "mcp", "import", "worker"],
)
def test_command_imports_only_modules_that_it_needs(tmp_path, arguments, exit_status, unneeded_modules):
    script = (
        "import sys; before = set(sys.modules); from crewboard.bot.cli import main;"
        "status = main(); print(*set(sys.modules) - before, file=sys.stderr); sys.exit(status)"
    )
    result = subprocess.run(
        [sys.executable, "-c", script, *arguments],
        env=build_clean_environment(tmp_path, CREWBOARD_TOKEN="token"),
        cwd=tmp_path,
        input="",
        capture_output=True,
        text=True,
    )
    imported_modules = set(result.stderr.splitlines()[-1].split())
    assert (result.returncode, "crewboard.bot.cli" in imported_modules) == (exit_status, True), result.stderr
    assert not imported_modules & unneeded_modules


def test_help_for_every_command_works_without_running_bot(capsys):
    assert main(["--help"]) == 0
    overview = capsys.readouterr().out
    for command in manifest.load_commands():
        assert f"  {command['name']} " in overview
        with pytest.raises(SystemExit, match="0"):
            main(["help", *command["name"].split()])
        assert "--json" in capsys.readouterr().out


@pytest.mark.skipif(not os.access("/dev/full", os.W_OK), reason="needs a device that is always full")
def test_output_to_full_disk_prints_error_message(board):
    with Path("/dev/full").open("w") as full_device:
        for arguments in (["whoami"], ["show", "9", "--json"], ["watch", "--after", "0"], ["--help"]):
            result = subprocess.run(
                [CREWBOARD, *arguments],
                env=board.environment,
                stdout=full_device,
                stderr=subprocess.PIPE,
                timeout=90,
            )
            assert (result.returncode, result.stderr.count(b"\n")) == (1, 2), result.stderr
            assert b"No space left on device" in result.stderr
