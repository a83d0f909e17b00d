"""Extracts and runs every example in the docs. `test_quickstart.py` covers the quickstart."""

import json
import re
import shlex
import shutil
import subprocess
import tomllib
from datetime import UTC, datetime
from pathlib import Path

import pytest

from crewboard.bot.cli import parser
from crewboard.bot.client import manifest
from crewboard.bot.operations import claims
from crewboard.models.core.enums import BOT_ACTOR
from crewboard.models.settings import load_settings
from tests.docs.doc_examples import (
    EXAMPLES,
    PAGES,
    ROOT,
    get_example,
    parametrize_examples,
    run_shell,
    tested_examples,
)
from tests.support.clients import CREWBOARD, build_clean_environment
from tests.support.repos import Repo
from tests.support.scripted_agents import ScriptedAgent, get_agent_state, wait_for_status
from tests.support.wait_utils import wait_until

pytestmark = pytest.mark.slow

# `.ci/run` and the wheel check run the first two. The others need root, another machine or another program.
for page, prefix in [
    ("README.md", "make "),
    ("README.md", ". .venv"),
    ("operating.md", "pip install"),
    ("operating.md", "map $http_upgrade"),
    ("operating.md", "scrape_configs"),
    ("agents.md", "[Service]"),
    ("benchmarks.md", '"""What the row'),
]:
    get_example(page, prefix)


def test_every_example_is_tested():
    """A `text` block is a diagram, or input for another program."""
    exempt_languages = ("text", "toml")
    untested = [example for example in set(EXAMPLES) - tested_examples if example.page != "quickstart.md"]
    assert [example for example in untested if example.language not in exempt_languages] == []


@pytest.fixture
def project_board_factory(new_board):
    """Return a function that starts a board whose project is at ~/src/app, as in the docs."""

    def start_board(files, **settings):
        board = new_board(start=False, **settings)
        board.repo = Repo.create(board.directory / "src/app", files)
        board.update_settings(projects=board.repo.build_settings())
        return board.start()

    return start_board


SETTINGS_EXAMPLES = [example for example in EXAMPLES if example.language == "toml"]


@pytest.mark.parametrize("doc_example", SETTINGS_EXAMPLES, ids=lambda example: example.page)
def test_settings_example_loads(doc_example, tmp_path):
    (tmp_path / "config.toml").write_text(doc_example.text)
    assert load_settings(tmp_path / "config.toml").model_fields_set >= set(tomllib.loads(doc_example.text))


def test_documented_commands_and_options_exist():
    text = "\n".join(page.read_text(encoding="utf-8") for page in PAGES if page.name != "reference.md")
    lines = set(re.findall(r"`crewboard ([a-z][^`.]*)`", text))
    assert len(lines) > 20
    for line in lines:
        command, arguments = manifest.find_command(shlex.split(line))
        assert command, line
        known_options = json.dumps(command) + "--json --quiet --verbose --help"
        flags = [argument for argument in arguments if argument.startswith("--")]
        assert [flag for flag in flags if flag[2:].replace("-", "_") not in known_options] == []


def test_agent_instructions_are_valid_worker_commands():
    for line in re.findall(r"`crewboard ([^`]+)`", get_example("interfaces.md", "Run `crewboard claim")):
        command, arguments = manifest.find_command(shlex.split(line.replace(" - ", " TEXT ")))
        assert command["role"] == "worker"
        parser.parse_arguments(command, arguments)


@parametrize_examples("interfaces.md", message="/add")
def test_chat_examples_behave_as_documented(chat_board, message):
    owner, worker = chat_board.add_person("owner"), chat_board.add_person("worker")
    owner.send_message(message)
    task = chat_board.owner("show", id=1)
    assert (task["title"], task["priority"], task["tags"]) == ("Fix the cart's total", "urgent", ["shop"])
    assert (task["plan"], task["acceptance"]) == ("Round once, after the discount.", "3 × 0.10 gives 0.30")
    assert "T17:00" in task["due"]

    table = (ROOT / "docs/interfaces.md").read_text(encoding="utf-8")
    examples = re.findall(r"^\| `(/\w+) 12(.*?)`", table, re.MULTILINE)
    claim, report, approve, reject = (f"{command} 1{arguments}" for command, arguments in examples)
    for sender, text in (
        (worker, claim),
        (worker, report),
        (owner, reject),
        (worker, report),
        (owner, approve),
    ):
        sender.send_message(text)
    attempts = chat_board.owner("show", id=1)["attempts"]
    assert [(attempt["evidence"], attempt["outcome"], attempt["note"]) for attempt in attempts] == [
        ("41 passed, p95 80 ms", "rejected", "no test for an empty cart"),
        ("41 passed, p95 80 ms", "approved", "reran the suite"),
    ]


@parametrize_examples("interfaces.md", tokens="crewboard member add", request_="curl", responses='{"ok"')
def test_token_request_and_response_examples(board, tokens, request_, responses):
    assert len(set(re.findall(r"cb_[\w-]+", run_shell(board.environment, tokens)))) == 2
    assert [member["name"] for member in board.owner("member list")["items"]] == ["owner"]

    success, failure = map(json.loads, responses.splitlines())
    curl_command = request_.replace("http://127.0.0.1:8765", board.url)
    added = json.loads(run_shell(board.owner.environment, curl_command))
    assert added["data"].items() >= (success["data"] | {"id": 1, "priority": "high"}).items()
    actual_error = board.owner.run_cli_json("show", 12)["error"]
    assert (actual_error.keys(), actual_error["code"]) == (failure["error"].keys(), failure["error"]["code"])


@parametrize_examples("tasks.md", lines='crewboard add "Update')
def test_recurring_task_example_adds_and_stops_recurrence(board, lines):
    assert "mon 09:00" in run_shell(board.environment, lines).lower()
    assert board.owner("show", id=1)["due"]
    assert board.owner("recurring list")["items"] == []


@parametrize_examples("tasks.md", lines='crewboard add "Halve')
def test_report_example_submits_verifies_and_lands_commit(project_board_factory, lines):
    board = project_board_factory({"RULES.md": "Be kind.\n"})
    worktree = board.repo.add_worktree()
    commit = worktree.commit_files({"sale.txt": "half\n", "tests/sale.sh": "grep half sale.txt\n"})
    run_shell(board.environment, f"cd {worktree.path}\n{lines}")
    assert board.owner("show", id=1)["status"] == "completed"
    assert board.repo.has_landed(commit)


PLAN = get_example("plans.md", "name: api")


@parametrize_examples("plans.md", lines="crewboard plan add", message="/plan add", request_="curl")
def test_plan_examples_add_plan_from_file_chat_and_rest(project_board_factory, lines, message, request_):
    board = project_board_factory({"src/client.py": ""}, chat=True)
    (board.directory / "api.yaml").write_text(PLAN)
    assert "Regenerate the client" in run_shell(board.environment, lines)
    assert board.owner("plan show", name="api")["verified"]

    board.owner("queue create", queue="docs")
    board.add_person("owner").send_message(message.replace("name: guide", "name: typed"))
    run_shell(board.owner.environment, request_, CREWBOARD_URL=board.url)
    assert [board.owner("plan show", name=name)["queue"] for name in ("typed", "guide")] == ["docs", "docs"]


@parametrize_examples("plans.md", lines="crewboard queue create")
def test_queue_example_fills_and_runs_two_queues(project_board_factory, lines):
    board = project_board_factory({"src/client.py": ""})
    (board.directory / "api.yaml").write_text(PLAN)
    for name in ("client", "guide"):
        (board.directory / f"{name}.yaml").write_text(f"name: {name}\nslices: [Write the {name}]")
    run_shell(board.environment, lines)
    claimable = board.owner("list", claimable=True)["items"]
    assert [task["title"] for task in claimable] == ["Add the orders table", "Write the guide"]


@parametrize_examples("jobs.md", lines="$ crewboard job enqueue", message="/job", event='{"cursor"')
def test_job_examples_follow_job_from_cli_and_chat(project_board_factory, monkeypatch, lines, message, event):
    board = project_board_factory({"Makefile": "test:\n\t@echo 3 passed\n"}, chat=True)
    monkeypatch.setenv("HOME", str(board.directory))
    (board.directory / "deploy").symlink_to(shutil.which("uname"))
    assert "3 passed" in run_shell(board.environment, lines)

    owner = board.add_person("owner")
    owner.send_message(message)
    owner.wait_for_message("3 passed")

    with board.owner.open_stream("/api/events?events=job:failed") as events:
        board.owner("job enqueue", command="exit 2", max_retries=0)
        actual_event, documented_event = json.loads(next(filter(None, events))), json.loads(event)
    assert actual_event.keys() == documented_event.keys()
    assert actual_event["data"] == documented_event["data"] | {"job_id": actual_event["job_id"]}


@parametrize_examples("operating.md", lines="crewboard import")
def test_transfer_example_imports_accepts_and_exports_backlog(project_board_factory, lines):
    issue = {"id": "app-1", "title": "Fix the login", "status": "open", "issue_type": "task"}
    board = project_board_factory({".beads/issues.jsonl": json.dumps(issue)})
    run_shell(board.environment, lines)
    (task,) = json.loads((board.directory / "board.json").read_text())["tasks"]
    assert (task["title"], task["status"]) == ("Fix the login", "pending")


@parametrize_examples("agents.md", line="crewboard compete", verdict='{"verdict"')
def test_compete_example_starts_competition_and_verdict_example_is_parsed(
    project_board_factory, tmp_path, line, verdict
):
    coder = ScriptedAgent(tmp_path / "coder", "work", "echo $RANDOM$RANDOM > new.txt")
    reviewer = ScriptedAgent(tmp_path / "judge", "review", f"echo {shlex.quote(verdict)}")
    board = project_board_factory({"a": ""}, agents={"coder": coder.settings, "judge": reviewer.settings})
    board.owner("pause")
    board.owner("add", title="Speed up the totals")
    run_shell(board.environment, line.replace(" 12 ", " 1 "))
    board.owner("resume")
    attempts = wait_for_status(board.owner, 1, "blocked")["attempts"]
    assert [attempt["approach"] for attempt in attempts] == ["Cache the totals", "Add an index"]
    assert all("high" in attempt["note"] for attempt in attempts), attempts


@parametrize_examples("agents.md", printed='{"trouble"')
def test_trouble_example_puts_agent_in_cooldown(project_board_factory, tmp_path, printed):
    coder = ScriptedAgent(tmp_path / "coder", "work", f"echo {shlex.quote(printed)}")
    board = project_board_factory({"a": ""}, agents={"coder": coder.settings})
    board.advance_clock(datetime(2027, 3, 10, tzinfo=UTC) - board.clock())
    board.owner("add", title="Anything")
    cooldown_until = wait_until(lambda: get_agent_state(board, "coder")["cooldown_until"])
    assert cooldown_until == json.loads(printed)["reset_at"]


@parametrize_examples("interfaces.md", config='{"mcpServers"', error_json='{"code"')
def test_mcp_config_example_starts_server_and_returns_documented_error(board, config, error_json):
    config = config.replace('"TOKEN"', json.dumps(board.add_agent("coder").token))
    server = json.loads(config)["mcpServers"]["crewboard"]
    initialize_params = {
        "protocolVersion": "2025-06-18",
        "capabilities": {},
        "clientInfo": {"name": "x", "version": "1"},
    }
    calls = {
        "initialize": initialize_params,
        "tools/call": {"name": "task_claim", "arguments": {"wiat": "1m"}},
    }
    command = [Path(CREWBOARD).with_name(server["command"]), *server["args"]]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=board.environment | server["env"], text=True, **pipes) as process:
        for request_id, (method, params) in enumerate(calls.items()):
            call = {"jsonrpc": "2.0", "id": request_id, "method": method, "params": params}
            print(json.dumps(call), file=process.stdin, flush=True)
            response = json.loads(process.stdout.readline())
    assert response["result"]["structuredContent"] == json.loads(error_json)


@parametrize_examples("operating.md", lines="crewboard init")
def test_init_example_accepts_answers_as_options(telegram, tmp_path, lines):
    Repo.create(tmp_path / "src/app", {"Makefile": "test:\n"})
    (tmp_path / "token.txt").write_text(f"{telegram.token}\n")
    # Detected on PATH but never executed.
    (tmp_path / "claude").symlink_to(shutil.which("false"))
    environment = build_clean_environment(tmp_path, CREWBOARD_TELEGRAM__API_URL=telegram.url)
    run_shell(environment | {"PATH": f"{tmp_path}:{environment['PATH']}"}, lines)
    saved = load_settings(tmp_path / ".crewboard/config.toml")
    assert (str(saved.timezone), saved.projects["app"].check) == ("Europe/Paris", "make test")
    assert saved.telegram.token.get_secret_value() == telegram.token
    assert {agent.kind for agent in saved.agents.values()} == {"claude"}


@parametrize_examples("operating.md", lines="crewboard completion")
def test_completion_example_installs_scripts(tmp_path, lines):
    directories = [".local/share/bash-completion/completions", "zsh", ".config/fish/completions"]
    run_shell(build_clean_environment(tmp_path), f"mkdir -p {' '.join(directories)}; fpath=('' zsh)\n{lines}")
    assert all("crewboard" in next((tmp_path / directory).iterdir()).read_text() for directory in directories)


@parametrize_examples("agents.md", server_script="crewboard member add", worker_script="export CREWBOARD_URL")
def test_remote_worker_example_creates_token_and_registers_worker(
    project_board_factory, tmp_path, server_script, worker_script
):
    board = project_board_factory({"a": ""})
    token = re.search(r"cb_[\w-]+", run_shell(board.environment, server_script))[0]
    lines = worker_script.replace("https://board.example.com", board.url).replace("cb_...", token)
    (home := tmp_path / "box/.crewboard").mkdir(parents=True)
    repo = Repo.create(tmp_path / "first", {"a": ""}).create_clone()
    (home / "config.toml").write_text(
        f'[projects.app]\nrepo = "{repo.path}"\n[agents.coder]\nkind = "command"\ncommand = ["true"]\n'
    )
    has_joined = 'crewboard status --json | grep -q \'"name":"box"\''
    run_shell(
        build_clean_environment(home.parent),
        f"{lines} &\ntrap 'kill $!' EXIT\nuntil {has_joined}; do kill -0 $!; done",
    )
    assert "box" in json.dumps(board.owner("status")["workers"])


@parametrize_examples("contributing.md", source="class Comment")
def test_operation_example_runs(board, source):
    namespace = vars(claims) | {"operation": lambda *routes, **options: lambda handler: handler}
    exec(source, namespace)
    params = namespace["CommentParams"](id=board.owner("add", title="One")["id"], text="A note")

    def call_handler(tx):
        call = claims.OperationCall(tx, BOT_ACTOR, board.services, None, False)
        return namespace["add_comment"](call, params)

    board.write_store(call_handler)
    assert board.owner("show", id=1)["comments"][0]["text"] == "A note"
