"""Agents in `init` and `doctor`. The programs on PATH are stubs that fail the test if executed."""

import json
import os
import socket
import tomllib

import pytest

from tests.support.clients import build_clean_environment
from tests.support.fake_model.server import ScriptedModel
from tests.support.terminal import Terminal

AGENT_ROLES = {"worker": "work", "planner": "plan", "reviewer": "review"}


@pytest.fixture(autouse=True)
def stub_programs(tmp_path, monkeypatch):
    (bin_directory := tmp_path / "bin").mkdir()
    for name in ("codex", "aider"):
        (bin_directory / name).write_text(f"#!/bin/sh\ntouch '{bin_directory}/ran'\n")
        (bin_directory / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{bin_directory}:{os.environ['PATH']}")
    yield bin_directory
    assert not (bin_directory / "ran").exists()


@pytest.fixture
def init_at_terminal(home, tmp_path):
    environment = build_clean_environment(tmp_path, CREWBOARD_HOME=str(home.directory))

    def run_init(*answers):
        with Terminal(environment, "init", "--timezone", "UTC") as terminal:
            terminal.answer_prompt("without Telegram): ", "")
            terminal.answer_prompt("Repository", "")
            for answer in answers:
                terminal.answer_prompt("Agent program (Enter to continue without one): ", answer)
            assert terminal.wait_for_exit() == 0
            return terminal.screen

    return run_init


@pytest.fixture
def doctor(crewboard, home, monkeypatch):
    """A function that runs `doctor` on an agent with the given settings and returns its single finding."""
    monkeypatch.setenv("CREWBOARD_SERVER__PORT", "0")
    home.create_directories()

    def run_doctor(settings):
        home.config_path.write_text(f'[agents.reviewer]\nroles = ["review"]\n{settings}')
        status, output = crewboard("doctor", "--json")
        (finding,) = (
            candidate
            for candidate in json.loads(output)["data"]["findings"]
            if candidate["check"] == "agents"
        )
        assert status == (finding["level"] == "fault")
        assert bool(finding["remedy"]) == (finding["level"] != "ok")
        assert "hunter2" not in output
        return finding

    return run_doctor


def read_agent_settings(home):
    return tomllib.loads(home.config_path.read_text()).get("agents")


def test_init_offers_installed_programs_and_configures_all_three_roles(init_at_terminal, home):
    screen = init_at_terminal("codx", "claude", "Codex")
    for expected_text in (
        "Installed here: codex, aider.",
        "Did you mean codex?",
        "npm install -g",
        "reviewer is codex",
    ):
        assert expected_text in screen
    assert read_agent_settings(home) == {
        name: {"kind": "codex", "roles": [role]} for name, role in AGENT_ROLES.items()
    }


def test_empty_input_configures_no_agent(init_at_terminal, home):
    init_at_terminal("")
    assert read_agent_settings(home) is None


def test_init_preserves_configured_agents(init_at_terminal, crewboard, home):
    assert crewboard("init", "--agent", "aider")[0] == 0
    before = read_agent_settings(home)
    assert "worker is aider" in init_at_terminal()
    assert crewboard("init", "--agent", "aider")[0] == 0
    status, output = crewboard("init", "--agent", "codex")
    assert (status, "already defines agents" in output, read_agent_settings(home)) == (2, True, before)


def test_doctor_reports_that_workers_need_project(crewboard, monkeypatch):
    monkeypatch.setenv("CREWBOARD_SERVER__PORT", "0")
    crewboard("init", "--agent", "codex")
    status, output = crewboard("doctor")
    assert (status, output.count("bin/codex"), "only slices that have a project" in output) == (0, 3, True)


@pytest.mark.parametrize(
    ("settings", "level", "code"),
    [
        ('kind = "codex"', "ok", "found"),
        ('kind = "claude"', "fault", "missing"),
        ('kind = "codex"\nenv = { PATH = "/nowhere" }', "fault", "missing"),
        ('kind = "command"\ncommand = ["/no/such/agent"]', "fault", "missing"),
        (f'kind = "command"\ncommand = ["{__file__}"]', "fault", "not_executable"),
        ('kind = "command"\ncommand = ["./my-agent"]', "note", "relative"),
        ('kind = "codex"\ncommand = ["node_modules/.bin/codex"]', "fault", "relative"),
    ],
    ids=range(7),
)
def test_doctor_resolves_program_path_like_job_runner(doctor, settings, level, code):
    finding = doctor(settings)
    assert (finding["level"], finding["code"]) == (level, code)


@pytest.mark.parametrize(
    ("path", "settings", "code"),
    [
        ("/v1", 'model = "scripted"\napi_key = "hunter2"', "reachable"),
        ("/v1", 'model = "scripted"\napi_key_env = "MY_KEY"', "reachable"),
        ("/v1", 'model = "other"\napi_key = "hunter2"', "unlisted"),
        ("/v1", 'model = "scripted"\napi_key = "hunter2-old"', "key_rejected"),
        ("/v1", 'model = "scripted"\napi_key_env = "UNSET_KEY"', "no_key"),
        ("", 'model = "scripted"', "no_list"),
    ],
)
def test_doctor_probes_endpoint_without_calling_model(doctor, monkeypatch, path, settings, code):
    monkeypatch.setenv("MY_KEY", "hunter2")
    with ScriptedModel() as model:
        model.key = "hunter2"
        assert doctor(f'kind = "openai"\nbase_url = "{model.url}{path}"\n{settings}')["code"] == code
        assert model.requests == []


def test_doctor_reports_unreachable_endpoint(doctor):
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        url = f"http://ann:hunter2@127.0.0.1:{non_listening_socket.getsockname()[1]}/v1"
        assert doctor(f'kind = "openai"\nmodel = "m"\nbase_url = "{url}"')["code"] == "unreachable"
