"""Tab completion in each real shell, driven through a pseudo-terminal."""

import os
import pty
import select
import shutil
import subprocess

import pytest

from tests.support.clients import build_clean_environment
from tests.support.wait_utils import wait_until

SHELL_SETUP = {
    "bash": (["bash", "--norc", "-i"], "source ./script"),
    "zsh": (
        ["zsh", "-f", "-i"],
        "mv script _crewboard; fpath=($PWD $fpath); autoload compinit; compinit -u -D",
    ),
    "fish": (["fish", "--no-config", "-i"], "source script"),
}
EXPECTED_COMPLETIONS = {
    "veri": "verify",
    "job enq": "job enqueue",
    "--json queue val": "--json queue validate",
    "add list --prio": "add list --priority",
    "add Title -p ur": "add Title -p urgent",
    "list --status=in_": "list --status=in_progress",
    "completion fi": "completion fish",
    "import my-ba": "import my-backlog.jsonl",
}


@pytest.mark.parametrize("shell", SHELL_SETUP)
def test_tab_completes_commands_options_choices_and_paths(crewboard, tmp_path, shell):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    (tmp_path / "script").write_text(crewboard("completion", shell)[1])
    (tmp_path / "my-backlog.jsonl").touch()
    (tmp_path / "bin").mkdir()
    (stub_program := tmp_path / "bin/crewboard").write_text('#!/bin/sh\necho "$@" >> completed\n')
    stub_program.chmod(0o755)
    (output_path := tmp_path / "completed").touch()
    environment = build_clean_environment(
        tmp_path, TERM="dumb", PATH=f"{stub_program.parent}:{os.environ['PATH']}"
    )
    command, load_command = SHELL_SETUP[shell]
    input_lines = [f"{load_command}; crewboard ready"]
    input_lines += [f"crewboard {prefix}\t" for prefix in EXPECTED_COMPLETIONS]
    master_fd, slave_fd = pty.openpty()

    def read_completed_lines():
        while select.select([master_fd], [], [], 0)[0]:
            os.read(master_fd, 65536)
        return output_path.read_text().splitlines()

    with subprocess.Popen(
        command, env=environment, cwd=tmp_path, preexec_fn=lambda: os.login_tty(slave_fd)
    ) as process:
        try:
            for count, line in enumerate(input_lines, 1):
                os.write(master_fd, f"{line}\n".encode())
                wait_until(lambda count=count: len(read_completed_lines()) == count, f"{shell} to run {line}")
            assert read_completed_lines() == ["ready", *EXPECTED_COMPLETIONS.values()]
        finally:
            process.kill()
            os.close(master_fd)
            os.close(slave_fd)
