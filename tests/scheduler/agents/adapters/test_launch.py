"""The commands that adapters build. `make test-agents` verifies that the real programs accept them."""

import os
import subprocess
from datetime import UTC, datetime

import pytest

from crewboard.models.settings.schema import AgentRole, AgentSettings
from crewboard.scheduler.agents.adapters import FailureKind, build_launch_spec, parse_output

PROMPT = "/run $(touch pwned) 'quoted'"
# Replaces every agent program, and prints its working directory, environment, arguments and stdin.
STUB_COMMAND = ["sh", "-c", 'pwd; echo "$GREETING"; printf "%s\\n" "$@"; cat; exit 3', "stand-in"]


def run_agent(agent, role, tmp_path):
    (checkout_directory := tmp_path / "a checkout").mkdir()
    launch_spec = build_launch_spec(agent, role, PROMPT, working_directory=checkout_directory, budget_usd=1.5)
    env = {"PATH": os.environ["PATH"]} | launch_spec.env
    result = subprocess.run(
        launch_spec.argv,
        cwd=checkout_directory,
        env=env,
        input=launch_spec.stdin,
        capture_output=True,
        text=True,
    )
    assert list(tmp_path.rglob("*")) == [checkout_directory]
    return result


@pytest.mark.parametrize("role", AgentRole)
@pytest.mark.parametrize("kind", ["claude", "codex", "gemini", "opencode", "aider", "command"])
def test_program_receives_user_settings_and_prompt_on_stdin(kind, role, tmp_path):
    agent = AgentSettings(kind=kind, command=STUB_COMMAND, args=["--mine", "a b"], env={"GREETING": "hello"})
    result = run_agent(agent, role, tmp_path)
    working_directory, greeting, remaining_output = result.stdout.split("\n", 2)
    assert (result.returncode, greeting) == (3, "hello")
    assert "--mine\na b\n" in remaining_output
    assert remaining_output.endswith(PROMPT)
    runs_outside_checkout = role is not AgentRole.WORK and kind not in ("claude", "command")
    assert (working_directory != str(tmp_path / "a checkout")) == runs_outside_checkout


def test_claude_receives_budget_and_model_options(tmp_path):
    agent = AgentSettings(kind="claude", command=STUB_COMMAND, model="opus")
    assert {"--max-budget-usd=1.50", "--model=opus"} <= set(
        run_agent(agent, AgentRole.WORK, tmp_path).stdout.split()
    )


def test_missing_program_is_reported_when_run_outside_checkout(tmp_path):
    agent = AgentSettings(kind="codex", command=[str(tmp_path / "gone")])
    result = run_agent(agent, AgentRole.REVIEW, tmp_path)
    error = parse_output(agent, result.stderr, result.returncode, datetime.now(UTC)).failure
    assert error.kind is FailureKind.ACCESS
    assert "gone" in error.detail


def test_claudecode_variable_is_cleared_for_claude(tmp_path):
    launch_spec = build_launch_spec(
        AgentSettings(kind="claude"), AgentRole.WORK, PROMPT, working_directory=tmp_path, budget_usd=1
    )
    assert launch_spec.env["CLAUDECODE"] == ""
