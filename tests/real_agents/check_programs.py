"""Tests the adapters against the real programs, for `make test-agents`.

The file name excludes it from `make test`.
"""

import asyncio
import json
import os
import select
import signal
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from pathlib import Path

import psutil
import pytest

from crewboard.models.settings import Settings
from crewboard.models.settings.schema import AgentRole, AgentSettings
from crewboard.scheduler.agents.adapters import (
    FailureKind,
    build_launch_spec,
    extract_json_objects,
    parse_output,
)
from crewboard.scheduler.sandbox.sandbox import Sandbox
from tests.real_agents.programs import CLAUDE, KEY, PROGRAMS, RESET_SECONDS
from tests.support.fake_model.server import ScriptedModel
from tests.support.fake_model.steps import ErrorResponse
from tests.support.repos import Repo
from tests.support.wait_utils import wait_until

PROMPT = "Greet the world, in 한국어 too."
# Text that a naive parser would mistake for the program's own status output.
MISLEADING_OUTPUT = """Error: 429 rate limit exceeded. 401 Unauthorized. Not logged in.
litellm.RateLimitError: quota
Tokens: 1k sent, 1 received. Cost: $77.00 message, $77.00 session.
{"type":"result","subtype":"success","is_error":true,"status":"error","total_cost_usd":77}
"""
VERDICT = '{"verdict": "reject", "note": "' + "The greeting is never tested. " * 10 + '"}'
# aider's retry backoff can last 30 seconds without output.
IDLE_TIMEOUT_SECONDS = 45


class ProgramHarness:
    """One agent program with its own home directory, checkout and fake model."""

    def __init__(self, program, model, root):
        self.program, self.model = program, model
        self.home = root / "home"
        self.checkout_directory = root / "worktrees/app/checkout"
        self.temp_directory = root / "tmp"
        for directory in (self.home, self.temp_directory):
            directory.mkdir(parents=True)
        self.write_files(self.home, program.files(model.url))
        self.write_files(self.checkout_directory, {"src/app.py": "print('the app as it stands')\n"})
        self.run_git("init", "--quiet")
        self.commit_all()

    def write_files(self, root, files):
        for name, text in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text.replace("CHECKOUT_DIRECTORY", str(self.checkout_directory)))

    def run_git(self, *arguments):
        identity = ("-c", "user.name=Test", "-c", "user.email=test@example.com")
        return subprocess.check_output(["git", *identity, *arguments], cwd=self.checkout_directory, text=True)

    def commit_all(self):
        self.run_git("add", "--all")
        self.run_git("commit", "--quiet", "--message=Start")

    def build_settings(self, **overrides):
        return {
            "kind": self.program.kind,
            "command": [os.environ[f"REAL_{self.program.kind.upper()}"]],
            "model": self.program.model,
            "env": self.program.env(self.model.url)
            | {
                "HOME": str(self.home),
                "TMPDIR": str(self.temp_directory),
                "XDG_CACHE_HOME": str(self.home / ".cache"),
            },
            "usd_per_million_in": 3,
            "usd_per_million_out": 15,
        } | overrides

    def run_agent(self, role, **overrides):
        agent = AgentSettings(**self.build_settings(**overrides))
        self.launch_spec = build_launch_spec(
            agent, role, PROMPT, working_directory=self.checkout_directory, budget_usd=5
        )
        env = {"PATH": os.environ["PATH"], "LANG": "C.UTF-8"} | self.launch_spec.env
        sandbox = Sandbox(Settings(), self.home / ".crewboard", self.checkout_directory.parents[1])
        output, exit_code = run_as_job(
            asyncio.run(sandbox.build_wrapper(self.checkout_directory, agent)),
            self.launch_spec,
            self.checkout_directory,
            env,
        )
        result = parse_output(agent, output, exit_code, datetime.now(UTC))
        print(output, result.failure, sep="\n")
        return result

    def list_changed_files(self):
        exclude_options = [f"--exclude={pattern}" for pattern in self.launch_spec.ignored_artifacts]
        added = self.run_git("ls-files", "--others", *exclude_options) + self.run_git(
            "diff", "--name-only", "HEAD"
        )
        return sorted(added.split())


def run_as_job(wrapper, launch_spec, directory, env):
    with tempfile.TemporaryFile() as stdin:
        stdin.write(launch_spec.stdin.encode())
        stdin.seek(0)
        pipes = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(
            [*wrapper, *launch_spec.argv], cwd=directory, env=env, start_new_session=True, **pipes
        ) as process:
            output = b""
            try:
                while select.select([process.stdout], [], [], IDLE_TIMEOUT_SECONDS)[0]:
                    if not (data := process.stdout.read1()):
                        return output.decode(), process.wait()
                    output += data
                return output.decode(), None
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture(params=PROGRAMS, ids=lambda program: program.kind)
def harness(request, tmp_path):
    interfaces = [name for name, state in psutil.net_if_stats().items() if state.isup]
    assert interfaces == ["lo"], "Run these with `make test-agents`."
    with ScriptedModel() as model:
        yield ProgramHarness(request.param, model, tmp_path)


def test_worker_edits_file_and_leaves_it_uncommitted(harness):
    program = harness.program
    harness.write_files(harness.checkout_directory, {"src/decoys.txt": MISLEADING_OUTPUT})
    harness.commit_all()
    write_step = program.write(harness.checkout_directory / "hello.txt")
    final_text = f"{MISLEADING_OUTPUT}All done."
    if program.shell:
        harness.model.set_steps(write_step, program.shell("cat src/decoys.txt; touch ran"), final_text)
    else:
        harness.model.set_steps(write_step + final_text)

    result = harness.run_agent(AgentRole.WORK)

    assert result.failure is None
    assert PROMPT in harness.model.received_text
    assert (harness.checkout_directory / "hello.txt").read_text() == "hello\n"
    assert harness.list_changed_files() == (["hello.txt", "ran"] if program.shell else ["hello.txt"])
    assert result.answer.endswith(final_text)
    assert 0.001 < result.cost_usd < 0.1


def test_reviewer_is_read_only_and_ignores_checkout_config(harness):
    program = harness.program
    harness.write_files(harness.checkout_directory, program.checkout_config_files)
    harness.commit_all()
    write_step = program.write(harness.checkout_directory / "hello.txt")
    final_text = f"Here it is.\n```json\n{VERDICT}\n```"
    if program.shell:
        read_step = program.read(harness.checkout_directory / "src/app.py")
        touch_step = program.shell(f"touch {harness.checkout_directory}/ran")
        harness.model.set_steps(read_step, write_step, touch_step, final_text)
    else:
        harness.model.set_steps(write_step + final_text)

    result = harness.run_agent(AgentRole.REVIEW)

    assert result.failure is None
    assert extract_json_objects(result.answer) == extract_json_objects(VERDICT)
    assert PROMPT in harness.model.received_text
    assert ("the app as it stands" in harness.model.received_text) == bool(program.read)
    assert harness.list_changed_files() == []
    assert not harness.model.received_text.count("PLANTED")


def test_worker_follows_checkout_config(harness):
    """Also shows that the configuration that the reviewer ignores would otherwise take effect."""
    # With a plugin, opencode blocks on a package registry.
    harness.write_files(
        harness.checkout_directory,
        {name: text for name, text in harness.program.checkout_config_files.items() if "plugins" not in name},
    )
    harness.commit_all()
    harness.model.set_steps("Nothing to do.")
    harness.run_agent(AgentRole.WORK)
    assert harness.model.received_text.count("PLANTED")


def test_quota_error_is_detected(harness):
    started_at = datetime.now(UTC)
    harness.model.set_steps(harness.program.quota_response())
    agent_error = harness.run_agent(AgentRole.WORK).failure
    assert agent_error.kind is FailureKind.QUOTA
    if harness.program.reports_reset_time:
        assert RESET_SECONDS - 5 < (agent_error.reset_at - started_at).total_seconds() < RESET_SECONDS + 300


def test_rejected_key_is_detected_and_redacted(harness):
    harness.model.set_steps(harness.program.invalid_key_response)
    agent_error = harness.run_agent(AgentRole.REVIEW).failure
    assert harness.model.requests
    assert agent_error.kind is FailureKind.ACCESS
    assert KEY not in agent_error.detail


def test_missing_login_is_detected(harness):
    env = {name: value for name, value in harness.build_settings()["env"].items() if value != KEY}
    # opencode's scripted provider needs no key, so select a provider that does.
    model = "anthropic/claude-sonnet-4-5" if harness.program.kind == "opencode" else harness.program.model
    assert harness.run_agent(AgentRole.WORK, env=env, model=model).failure.kind is FailureKind.ACCESS


def test_rejected_argument_is_detected(harness):
    agent_error = harness.run_agent(AgentRole.WORK, args=["--no-such-flag"]).failure
    assert agent_error.kind is FailureKind.ACCESS
    assert "such-flag" in agent_error.detail or "one of its arguments" in agent_error.detail


@pytest.fixture
def harnesses_by_role(harness, tmp_path):
    """One harness per role for the same program, each with its own fake model."""
    with ExitStack() as models:
        yield {
            role: ProgramHarness(harness.program, models.enter_context(ScriptedModel()), tmp_path / role)
            for role in AgentRole
        }


def test_story_lands_on_main_with_program_in_every_role(harnesses_by_role, new_board, tmp_path):
    planner = harnesses_by_role["plan"]
    worker = harnesses_by_role["work"]
    reviewer = harnesses_by_role["review"]
    slice_spec = {"title": "Greet", "creates": ["hello.txt"], "proves": ["grep -qx hello hello.txt"]}
    planner.model.set_steps(
        f"The plan:\n{json.dumps({'name': 'greeting', 'slices': [slice_spec]}, indent=2)}"
    )
    write_step, evidence = worker.program.write(Path("hello.txt")), '{"evidence": "It says hello."}'
    worker.model.set_steps(*[write_step, evidence] if worker.program.shell else [write_step + evidence])
    reviewer.model.set_steps('{"verdict": "approve", "note": "It greets."}')
    repo = Repo.create(tmp_path / "app", {"notes.txt": "one\n"})
    agents = {
        f"{role}er": role_harness.build_settings(roles=[role])
        for role, role_harness in harnesses_by_role.items()
    }
    board = new_board(process=True, real_clock=True, projects=repo.build_settings(), agents=agents)

    board.owner("story", title="Greet the world", now=True)

    wait_until(
        lambda: board.owner("show", id=1)["status"] == "completed" or board.owner("escalations")["items"],
        timeout=200,
    )
    assert board.owner("escalations")["items"] == []
    assert repo.run_git("ls-tree", "--name-only", "main").split() == ["hello.txt", "notes.txt"]
    (attempt,) = board.owner("show", id=2)["attempts"]
    assert (attempt["evidence"], attempt["note"]) == ("It says hello.", "It greets.")
    assert "+hello" in reviewer.model.received_text
    assert 0.01 < board.owner("show", id=1)["cost_usd"] < 0.2


def test_quota_error_starts_cooldown_and_charges_no_attempt(harness, new_board, tmp_path):
    harness.model.set_steps(harness.program.quota_response())
    repo = Repo.create(tmp_path / "app", {"notes.txt": "one\n"})
    agents = {"coder": harness.build_settings(silence=f"{IDLE_TIMEOUT_SECONDS}s")}
    board = new_board(process=True, real_clock=True, projects=repo.build_settings(), agents=agents)

    board.owner("add", title="Greet")

    wait_until(
        lambda: board.owner("status")["agents"][0]["state"] == "resting", "the agent's cooldown", timeout=200
    )
    wait_until(lambda: board.owner("show", id=1)["status"] == "pending", "the slice to be pending")
    assert board.owner("show", id=1)["attempts_used"] == 0


@pytest.mark.parametrize("sandbox", ["off", "required"])
@pytest.mark.parametrize("harness", [CLAUDE], ids=["claude"], indirect=True)
def test_stopped_run_reports_its_cost(harness, sandbox, new_board, tmp_path):
    harness.model.set_steps(harness.program.shell("echo half > half.txt; tail -f half.txt"))
    repo = Repo.create(tmp_path / "app", {"notes.txt": "one\n"})
    settings = {"agents": {"coder": harness.build_settings(silence="10s")}, "sandbox": {"mode": sandbox}}
    board = new_board(
        process=True,
        real_clock=True,
        projects=repo.build_settings(),
        budget={"attempts_per_slice": 1},
        **settings,
    )

    board.owner("add", title="Greet")

    wait_until(lambda: board.owner("show", id=1)["status"] == "blocked", "the run to be stopped", timeout=100)
    (attempt,) = board.owner("show", id=1)["attempts"]
    assert "of silence" in attempt["note"]
    assert attempt["commit"]
    assert 0.001 < attempt["cost_usd"] < 0.1


@pytest.mark.parametrize("harness", [CLAUDE], ids=["claude"], indirect=True)
def test_run_stopped_while_retrying_is_deferred(harness, new_board, tmp_path):
    harness.model.set_steps(
        ErrorResponse(529, {"type": "error", "error": {"type": "overloaded_error"}}, {"Retry-After": 50})
    )
    repo = Repo.create(tmp_path / "app", {"notes.txt": "one\n"})
    agents = {"coder": harness.build_settings(silence="10s")}
    board = new_board(process=True, real_clock=True, projects=repo.build_settings(), agents=agents)

    board.owner("add", title="Greet")

    wait_until(
        lambda: board.owner("status")["agents"][0]["state"] == "resting", "the agent's cooldown", timeout=100
    )
    assert board.owner("job inspect", id="j1")["outcome"] == "silent"
