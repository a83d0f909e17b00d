"""Tests for `make wheel-check`. They need a package index, so the file name excludes them from `make test`."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.clients import build_clean_environment
from tests.support.telegram.users import TelegramUser
from tests.support.wait_utils import TIMEOUT_SECONDS, wait_until

ROOT = Path(__file__).parents[2]
PACKAGE_DIRECTORIES = ("bot", "scheduler", "models", "templates")


def run_pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    ignore_patterns = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info")
    return shutil.copytree(ROOT, tmp_path_factory.mktemp("build") / "source", ignore=ignore_patterns)


@pytest.fixture(scope="module")
def wheel(source):
    stale = source / "build/lib/crewboard/models/migrations/versions/9999_deleted.py"
    stale.parent.mkdir(parents=True, exist_ok=True)
    stale.touch()
    run_pip("wheel", "--no-deps", "--wheel-dir", source.parent, source)
    return next(source.parent.glob("*.whl"))


@pytest.fixture(scope="module")
def crewboard(wheel):
    venv = wheel.with_name("venv")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    run_pip("--python", venv / "bin/python", "install", "--constraint", ROOT / "constraints.txt", wheel)
    return venv / "bin/crewboard"


def test_wheel_contains_exactly_the_package_files(source, wheel):
    files = [
        path
        for directory in PACKAGE_DIRECTORIES
        for path in (source / directory).rglob("*")
        if path.is_file()
    ]
    expected = {f"crewboard/{path.relative_to(source)}" for path in files if path.suffix != ".pyc"}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


def test_installed_wheel_runs_slice_lifecycle(crewboard, telegram, tmp_path):
    project, output = tmp_path / "project", tmp_path / "output"
    for directory in PACKAGE_DIRECTORIES:
        (project / directory).mkdir(parents=True)
        (project / directory / "__init__.py").write_text(
            "raise SystemExit('The wrong package was imported.')"
        )
    environment = build_clean_environment(
        tmp_path,
        PYTHONPATH=str(project),
        CREWBOARD_SERVER__PORT="0",
        CREWBOARD_TELEGRAM__API_URL=telegram.url,
    )

    def run_cli(*arguments, **variables):
        command = [crewboard, *arguments]
        result = subprocess.run(
            command, cwd=project, env=environment | variables, input="", capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout.strip()

    assert "@crew_test_bot" in run_cli("init", "--token", telegram.token, "--timezone", "Asia/Seoul")
    with output.open("w") as output_file:
        bot = subprocess.Popen(
            [crewboard, "run"], cwd=project, env=environment, stdout=output_file, stderr=output_file
        )
    try:
        wait_until(lambda: "start=" in output.read_text() or bot.poll() is not None, "the owner's link")
        assert bot.poll() is None, output.read_text()
        owner = TelegramUser(telegram, "owner")
        owner.push_message(
            f"/start {json.loads(run_cli('member', 'invite', 'owner', '--json'))['data']['code']}"
        )
        owner.wait_for_message("Your role is owner")
        coder = {"CREWBOARD_TOKEN": run_cli("member", "add", "coder", "--agent", "--quiet")}
        run_cli("add", "Ship the wheel")
        assert "Ship the wheel" in run_cli("claim", **coder)
        run_cli("report", "1", "--evidence", "It runs", **coder)
        owner.click_button(owner.wait_for_message("It runs"), "Approve")
        assert json.loads(run_cli("show", "1", "--json"))["data"]["status"] == "completed"
        run_cli("pass", "digest")
        owner.wait_for_message("1 finished")
        assert "No faults" in run_cli("doctor")
    finally:
        bot.terminate()
        status = bot.wait(TIMEOUT_SECONDS)
    assert (status, "Traceback" in output.read_text()) == (0, False)
