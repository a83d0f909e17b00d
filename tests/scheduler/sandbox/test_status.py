"""The sandbox status appears in the startup log, `status`, `doctor` and `init`."""

import os
import subprocess
from pathlib import Path

import pytest

from crewboard.models.core.errors import StartupError
from crewboard.scheduler.sandbox.bubblewrap import MountLayout, build_bubblewrap_argv
from tests.support.clients import run_cli
from tests.support.wait_utils import wait_until


def collect_outputs(board):
    commands = (["status"], ["doctor"], ["init", "--yes"])
    wait_until(lambda: "Next passes" in board.output, "the start-up lines")
    return [board.output, *(run_cli(board.environment, *command).stdout for command in commands)]


@pytest.fixture
def failing_bubblewrap(tmp_path, monkeypatch):
    (program := tmp_path / "tools/bwrap").parent.mkdir()
    program.write_text("#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2; exit 1\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")


def test_sandbox_is_on_by_default_if_bubblewrap_works(bubblewrap, board):
    assert board.owner("status")["sandbox"]["on"]
    assert "Sandbox: on." in run_cli(board.environment, "status").stdout


def test_sandbox_starts_on_python_without_posix_spawn_setsid(bubblewrap):
    *wrapper, script = build_bubblewrap_argv(bubblewrap, MountLayout(Path("/"), as_root=os.getuid() == 0))
    conda_python_stub = (
        "import posix, runpy, sys; spawn = posix.posix_spawnp; del sys.argv[0]\n"
        "posix.posix_spawnp = lambda *a, **k: sys.exit('No setsid') if 'setsid' in k else spawn(*a, **k)\n"
        "runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    result = subprocess.run(
        [*wrapper, "-c", conda_python_stub, script, "echo", "inside"], capture_output=True
    )
    assert (result.stdout, result.stderr) == (b"inside\n", b"")


def test_bot_runs_with_warning_if_bubblewrap_fails(failing_bubblewrap, new_board):
    startup_log, status, doctor, init = collect_outputs(new_board(process=True))
    expected_warning = (
        "off, because bubblewrap cannot start. Agents and checks have the bot’s own permissions"
    )
    for output in (startup_log, status, doctor, init):
        assert expected_warning in output
    assert "No permissions to create new namespace" in doctor and "No faults" in doctor


def test_bot_does_not_start_if_required_sandbox_fails(failing_bubblewrap, new_board):
    with pytest.raises(StartupError, match=r"required.*No permissions"):
        new_board(sandbox={"mode": "required"})
