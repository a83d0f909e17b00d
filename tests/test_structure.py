"""Invariants of the source tree as a whole."""

import subprocess
import sys

from tests.support.generate import render_generated_files


def test_client_imports_only_standard_library(board):
    script = (
        "import sys; before = set(sys.modules); from crewboard.bot.cli import main;"
        "status = main(['add', 'One', '--json']); print(*set(sys.modules) - before); sys.exit(status)"
    )
    result = subprocess.run(
        [sys.executable, "-c", script], env=board.environment, capture_output=True, text=True, check=True
    )
    modules = result.stdout.splitlines()[-1].split()
    non_stdlib_modules = {name for name in modules if name.partition(".")[0] not in sys.stdlib_module_names}
    assert {
        name
        for name in non_stdlib_modules
        if not name.startswith(("crewboard.bot.cli", "crewboard.bot.client"))
    } <= {
        "crewboard",
        "crewboard.bot",
    }


def test_generated_files_are_current():
    for path, text in render_generated_files().items():
        assert path.read_text(encoding="utf-8") == text, f"Run `make generate` to rewrite {path.name}."
