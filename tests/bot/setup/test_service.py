import json
import plistlib
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.clients import build_clean_environment
from tests.support.terminal import Terminal


@pytest.fixture
def service(crewboard, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    return lambda kind: json.loads(crewboard("init", "--service", kind, "--json")[1])["data"]["service"]


def test_systemd_unit_kills_only_bot_and_modified_file_is_backed_up(service, home, tmp_path):
    unit = Path(service("systemd")["file"])
    assert unit.parent == tmp_path / ".config/systemd/user"
    assert {"KillMode=process", f'Environment="CREWBOARD_HOME={home.directory}"'} <= set(
        unit.read_text().splitlines()
    )
    assert service("systemd")["backup"] is None
    unit.write_text("Mine")
    assert Path(service("systemd")["backup"]).read_text() == "Mine"


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_unit_passes_systemd_analyze(service, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", '/odd "100%" \\directory', prepend=":")
    command = ["systemd-analyze", "verify", "--user", service("systemd")["file"]]
    environment = build_clean_environment(tmp_path, XDG_RUNTIME_DIR=str(tmp_path))
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and "crewboard" not in result.stderr, result.stderr


def test_plist_leaves_jobs_running_and_has_valid_command(service, home, tmp_path):
    path = Path(service("launchd")["file"])
    job = plistlib.loads(path.read_bytes())
    assert path == tmp_path / "Library/LaunchAgents" / f"{job['Label']}.plist"
    assert job["AbandonProcessGroup"] and job["EnvironmentVariables"]["CREWBOARD_HOME"] == str(home.directory)
    help_output = subprocess.check_output(
        [*job["ProgramArguments"], "--help"], env=job["EnvironmentVariables"], cwd="/"
    )
    assert b"usage: crewboard run" in help_output


def test_invalid_service_kind_saves_nothing(crewboard, home):
    assert crewboard("init", "--service", "cron", "--timezone", "UTC")[0] == 2
    assert not home.config_path.exists()


def test_service_file_is_offered_when_service_manager_is_present(tmp_path):
    (tmp_path / "systemd").mkdir()
    environment = build_clean_environment(tmp_path, XDG_RUNTIME_DIR=str(tmp_path))
    with Terminal(environment, "init") as terminal:
        answered_length = 0
        while "Write a service file" not in (screen := terminal.screen):
            assert terminal.process.poll() is None, screen
            if len(screen) > answered_length and screen.endswith(": "):
                answered_length = len(screen)
                terminal.answer_prompt("", "skip")
        terminal.answer_prompt("", "yes")
        assert terminal.wait_for_exit() == 0
        assert "start the service" in terminal.screen
    service_files = [
        *tmp_path.glob(".config/systemd/user/crewboard.service"),
        *tmp_path.glob("Library/*/*.plist"),
    ]
    assert len(service_files) == 1
