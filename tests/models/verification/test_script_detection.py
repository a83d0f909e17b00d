"""Detection of the repository scripts that a check runs."""

import pytest

from crewboard.models.verification import diffs


@pytest.mark.parametrize(
    "command",
    [
        "ci/check.py",
        "CI=1 python3 -u ./ci/check.py --fast",
        "make && uv run ci/check.py",
        "cd ci && ./check.py",
        "(cd docs; make); ci/check.py",
        "timeout 60 ci/check.py",
        "env CI=1 ci/check.py",
        "bash -ec 'cd ci; python check.py'",
        "python -m ci.check",
        "make # first\nci/check.py",
        "if true; then ci/check.py; fi",
    ],
)
def test_script_is_detected_in_any_invocation_form(command):
    assert "ci/check.py" in diffs.iter_executed_paths(command)


@pytest.mark.parametrize(
    "command", ["grep -c done app.py", "python -m mypy app.py", "ruff check app.py", "'app.py"]
)
def test_file_passed_as_input_is_not_detected_as_script(command):
    assert "app.py" not in diffs.iter_executed_paths(command)
