"""Users keep copies of the prompt templates, so those of 0.1.0 must render as they did."""

import shutil
from pathlib import Path

import pytest

from tests.support.repos import Repo
from tests.support.scripted_agents import APPROVE_COMMAND, ScriptedAgent, build_json_command, wait_for_status
from tests.support.wait_utils import wait_until


@pytest.mark.parametrize("has_copies", [True, False], ids=["copies of 0.1.0", "built-in"])
def test_prompts_omit_deferred_attempts_and_name_check_targets(new_board, tmp_path, has_copies):
    report_quota = build_json_command(trouble="quota", detail="Weekly limit")
    coder = ScriptedAgent(tmp_path / "coder", "work", report_quota, "touch done.txt")
    reviewer = ScriptedAgent(tmp_path / "reviewer", "review", APPROVE_COMMAND)
    repo = Repo.create(tmp_path / "app", {"notes.txt": "one\n"})
    agents = {"coder": coder.settings, "reviewer": reviewer.settings}
    board = new_board(projects=repo.build_settings(), agents=agents)
    if has_copies:
        shutil.copytree(
            Path(__file__).with_name("release_0.1.0") / "prompts", board.home.directory / "prompts"
        )

    board.owner("add", title="Finish it", proves="test -f done.txt")
    wait_until(lambda: any(attempt["outcome"] for attempt in board.owner("show", id=1)["attempts"]))
    board.advance_clock("2h")
    task = wait_for_status(board.owner, 1, "completed")

    assert [attempt["outcome"] for attempt in task["attempts"]] == ["deferred", "approved"]
    assert "Earlier attempts" not in coder.wait_for_prompt(2)
    assert "command, on the base, exited 1" in reviewer.wait_for_prompt(1)
