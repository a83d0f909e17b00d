import subprocess
import sys

import pytest

from crewboard.bot.logging_config import redact_secrets
from tests.support.clients import CREWBOARD


def test_verbose_run_logs_no_secret(telegram, new_board):
    board = new_board(chat=True, process=True, real_clock=True, start=False)
    board._command = [CREWBOARD, "run", "--verbose"]
    coder = board.start().add_agent("coder")
    code = board.owner("member invite", name="guest")["code"]
    board.create_non_member().send_message(f"/start {code}")
    coder.send_request("GET", f"/nowhere?token={coder.token}")
    board.stop()
    all_output = board.output + (board.home.log_directory / "crewboard.log").read_text()
    assert not [
        secret for secret in (telegram.token, coder.token, board.owner.token, code) if secret in all_output
    ]


def test_secret_in_traceback_is_redacted(board, telegram, tmp_path):
    secrets = [telegram.token, board.owner.token, board.owner("member invite", name="guest")["code"]]
    script = (
        "import logging, pathlib, sys; from crewboard.bot.logging_config import configure_logging;"
        "configure_logging(pathlib.Path(sys.argv[1]), logging.INFO);"
        "logging.error('Failed', exc_info=OSError(f'/bot{sys.argv[2]}/getMe', *sys.argv[3:4], sys.argv[4:]))"
    )
    result = subprocess.run(
        [sys.executable, "-c", script, tmp_path, *secrets], capture_output=True, text=True
    )
    for text in (result.stderr, (tmp_path / "crewboard.log").read_text()):
        assert text.count("[secret]") == 3
        assert not [secret for secret in secrets if secret in text]


def test_log_rotation_keeps_newest_lines_in_four_files(tmp_path):
    script = (
        "import logging, pathlib, sys; from crewboard.bot import logging_config;"
        "logging_config._MAX_LOG_FILE_BYTES = 1000;"
        "logging_config.configure_logging(pathlib.Path(sys.argv[1]), logging.INFO);"
        "[logging.info('Line %s', number) for number in range(500)]"
    )
    result = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    files = sorted(tmp_path.glob("crewboard.log*"), reverse=True)
    assert [file.suffix for file in files] == [".3", ".2", ".1", ".log"]
    assert max(file.stat().st_size for file in files) <= 1000
    assert result.stderr.endswith("".join(file.read_text() for file in files))
    assert len(result.stderr.splitlines()) == 500


@pytest.mark.parametrize(
    "text", ["postgresql://crew:hun@ter2@db/board", "postgresql://db/board?password=hunter2"]
)
def test_password_in_url_is_redacted(text):
    assert "ter2" not in redact_secrets(text)
    assert "db/board" in redact_secrets(text)
