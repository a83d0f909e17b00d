"""Every key here is fake and is stored in a home directory that the test creates."""

import asyncio
import os
import socket
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from crewboard.models.settings import Settings
from crewboard.models.settings.schema import AgentSettings
from crewboard.scheduler.sandbox import path_utils
from crewboard.scheduler.sandbox.sandbox import Sandbox
from tests.support.repos import ProcessBarrier, wait_for_idle_task

KEY_FILES = [
    ".ssh/id_ed25519",
    ".ssh/known_hosts",
    ".gnupg/private-keys-v1.d/a.key",
    ".aws/credentials",
    ".config/gcloud/credentials.db",
    ".config/gh/hosts.yml",
    ".config/git/credentials",
    ".git-credentials",
    ".netrc",
    ".npmrc",
    ".docker/config.json",
    ".kube/config",
    ".cache/huggingface/token",
    ".local/share/keyrings/login.keyring",
    ".mozilla/firefox/p/logins.json",
    "clusters/staging",
    "dotfiles/deploy key",
]
LOGIN_FILES = [".claude/.credentials.json", ".claude.json", ".codex/auth.json", ".aider.conf.yml"]
SECOND_LOGIN = "second/.credentials.json"


@pytest.fixture(autouse=True)
def _credential_files(user_home, monkeypatch):
    for name in (*KEY_FILES, *LOGIN_FILES, SECOND_LOGIN, "notes.txt"):
        (user_home / name).parent.mkdir(parents=True, exist_ok=True)
        (user_home / name).write_text("_authToken=fake-secret")
    (user_home / ".ssh/deploy").symlink_to(user_home / "dotfiles/deploy key")
    monkeypatch.setenv("KUBECONFIG", f"/dev/null:{user_home}/clusters/staging")
    # If this path were treated as a credential store, the job's whole home would be hidden.
    monkeypatch.setenv("GNUPGHOME", str(user_home))
    for name in ("CLAUDE_CONFIG_DIR", "CODEX_HOME", "CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_USE_VERTEX"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def run_in_sandbox(bubblewrap, user_home, tmp_path):
    """`run_in_sandbox(command)` runs `command` in the home directory and returns its set of output lines."""
    agents = {"second": {"kind": "claude", "env": {"CLAUDE_CONFIG_DIR": str(user_home / "second")}}}

    def run_command(command, agent=None, **settings):
        sandbox = Sandbox(Settings(sandbox=settings, agents=agents), tmp_path / "home", tmp_path / "trees")
        (working_directory := tmp_path / "work").mkdir(exist_ok=True)
        wrapper = asyncio.run(sandbox.build_wrapper(working_directory, agent and AgentSettings(**agent)))
        result = subprocess.run([*wrapper, "bash", "-c", f"cd ~; {command}"], capture_output=True, text=True)
        assert not result.stderr
        return set(result.stdout.splitlines())

    return run_command


@pytest.fixture
def list_readable(run_in_sandbox):
    return lambda *agent, **settings: (
        run_in_sandbox("grep -Rls fake-secret . | cut -c3-", *agent, **settings) - {"notes.txt"}
    )


def test_check_reads_no_key_or_login_by_default(board, user_home, tmp_path, run_slice):
    task = run_slice(board, f"grep -Rls fake-secret ~ > {tmp_path}/found; cat ~/.netrc")
    assert task["status"] == "completed"
    assert set((tmp_path / "found").read_text().split()) == {
        f"{user_home}/notes.txt",
        f"{user_home}/{SECOND_LOGIN}",
    }


def test_agent_reads_only_its_own_login(list_readable, user_home):
    assert list_readable({"kind": "claude"}) == {".claude/.credentials.json", ".claude.json"}
    assert list_readable({"kind": "codex"}) == {".codex/auth.json"}
    assert list_readable({"kind": "command", "command": ["script"]}) == set(LOGIN_FILES)
    custom_config_agent = {"kind": "claude", "env": {"CLAUDE_CONFIG_DIR": str(user_home / "second")}}
    assert list_readable(custom_config_agent) == {SECOND_LOGIN, ".claude.json"}


def test_agent_reads_its_cloud_login_and_paths_in_its_env(list_readable, user_home):
    assert list_readable({"kind": "aider", "model": "bedrock/a"}) == {".aider.conf.yml", ".aws/credentials"}
    vertex_agent = {"kind": "gemini", "env": {"GOOGLE_GENAI_USE_VERTEXAI": "true"}}
    assert list_readable(vertex_agent) == {".config/gcloud/credentials.db"}
    assert list_readable({"kind": "gemini", "env": {"KEY": f"{user_home}/.kube/config"}}) == {".kube/config"}


def test_writable_exposes_credential_store_or_file_but_parent_directory_does_not(
    list_readable, run_in_sandbox, user_home
):
    assert list_readable(writable=[str(user_home), "~/.config"]) == set()
    sandbox_settings = {"writable": ["~/.aws", "~/.npmrc", "~/.ssh/known_hosts", "~/.kube/config"]}
    assert list_readable(**sandbox_settings) == {
        ".aws/credentials",
        ".npmrc",
        ".ssh/known_hosts",
        ".kube/config",
    }
    write_probe = "for f in .aws/credentials .kube/config .ssh/known_hosts; do test -w $f && echo $f; done"
    assert run_in_sandbox(write_probe, **sandbox_settings) == {".aws/credentials", ".kube/config"}
    assert list_readable(writable=["~/.aws", "~/.kube/config"], hidden=["~/.aws", "~/.kube"]) == set()


def test_npmrc_without_token_is_readable(run_in_sandbox, user_home):
    (user_home / ".npmrc").write_text("prefix=~/npm\n_authToken=${NPM_TOKEN}")
    assert "prefix=~/npm" in run_in_sandbox("cat .npmrc")


def test_key_agent_sockets_are_hidden(run_in_sandbox, monkeypatch):
    with tempfile.TemporaryDirectory() as short_directory, ExitStack() as servers:
        names = ["named", "ssh-Xy12/agent.1", "run/gnupg/S.gpg-agent", "run/keyring/ssh", "other"]
        for name in names:
            Path(short_directory, name).parent.mkdir(parents=True, exist_ok=True)
            servers.enter_context(socket.socket(socket.AF_UNIX)).bind(f"{short_directory}/{name}")
        for variable, name in {"SSH_AUTH_SOCK": "named", "TMPDIR": "", "XDG_RUNTIME_DIR": "run"}.items():
            monkeypatch.setenv(variable, f"{short_directory}/{name}")
        socket_probe = (
            f"cd {short_directory}; for name in {' '.join(names)}; do test -S $name && echo $name; done"
        )
        assert run_in_sandbox(socket_probe) == {"other"}
        assert run_in_sandbox(socket_probe, writable=[f"{short_directory}/named"]) == {"named", "other"}


def test_agent_can_commit_when_user_enables_signing(run_agent, repo):
    repo.run_git("config", "commit.gpgSign", "true")
    run_agent("touch done.txt; git add .; git -c user.name=A -c user.email=a@example.com commit -qm Mine")
    assert repo.run_git("log", "-1", "--format=%s", "main") == "Mine"


def test_key_created_during_slow_checkout_is_hidden(board, repo, user_home, tmp_path):
    (user_home / ".netrc").unlink()
    repo.commit_files({".gitattributes": "notes.txt filter=slow\n"})
    barrier = ProcessBarrier(tmp_path)
    repo.run_git("config", "filter.slow.smudge", f"{barrier.command}; cat")
    board.owner("add", title="Look", run="! grep fake-secret ~/.netrc")
    barrier.wait_for_arrivals()
    (user_home / ".netrc").write_text("fake-secret")
    barrier.release()
    assert [attempt["outcome"] for attempt in wait_for_idle_task(board.owner, 1)["attempts"]] == ["approved"]


def test_key_replaced_during_resolution_keeps_its_path(user_home, monkeypatch):
    key = user_home / ".claude.json"
    read_link = os.readlink

    def replace_first(link):
        (replacement := user_home / "draft").touch()
        replacement.rename(key)
        return read_link(link)

    monkeypatch.setattr(os, "readlink", replace_first)
    assert path_utils.resolve_existing_paths([key]) == {key}
