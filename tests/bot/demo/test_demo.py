import re
import signal
import subprocess

import httpx
import pytest

from tests.support.clients import CREWBOARD, build_clean_environment, run_cli

pytestmark = pytest.mark.slow


@pytest.fixture
def environment(tmp_path):
    (tmp_path / "tmp").mkdir()
    # The user's own settings, which the demo must neither use nor modify.
    user_settings = {"CREWBOARD_HOME": str(tmp_path / "own"), "CREWBOARD_SERVER__PORT": "not a port"}
    return build_clean_environment(tmp_path, TMPDIR=str(tmp_path / "tmp"), **user_settings)


def test_demo_runs_scenario_and_removes_temporary_files(environment, tmp_path):
    result = run_cli(environment, "demo")
    assert (result.returncode, result.stderr) == (0, "")
    expected_fragments = (
        "are scripted",
        "Done. All tests pass.",
        "AssertionError: 190 != 180",
        "fails on the base",
        "coder asks about #3",
        "[ You saved 20 ]",
        "nothing needs you, 2 finished",
        "Show the saving on the receipt",
    )
    assert re.search(".*".join(map(re.escape, expected_fragments)), result.stdout, re.DOTALL), result.stdout
    assert [path.name for path in tmp_path.rglob("*")] == ["tmp"]


def test_demo_open_keeps_running_and_prints_sign_in_link(environment, tmp_path):
    with subprocess.Popen(
        [CREWBOARD, "demo", "--open"], env=environment, stdout=subprocess.PIPE, text=True
    ) as demo:
        try:
            link = next(line.strip() for line in demo.stdout if line.strip().startswith("http://127.0.0.1"))
            home = next(line.partition("=")[2].strip() for line in demo.stdout if "CREWBOARD_HOME=" in line)
            assert httpx.get(link, trust_env=False).status_code == 200
            assert "2 completed" in run_cli(environment | {"CREWBOARD_HOME": home}, "board").stdout
        finally:
            demo.send_signal(signal.SIGTERM)
        demo.stdout.read()
    assert (demo.returncode, list((tmp_path / "tmp").iterdir())) == (0, [])
