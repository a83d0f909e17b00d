"""Startup, startup errors and shutdown of the `crewboard run` process."""

import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from crewboard.models.core.errors import StartupError
from tests.support.clients import CREWBOARD, run_cli
from tests.support.clocked_run import run_with_manual_clock
from tests.support.forks import ForkedProcess
from tests.support.wait_utils import TIMEOUT_SECONDS, wait_until

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_triggers_graceful_shutdown(new_board, signal_number):
    board = new_board(process=True, real_clock=True, start=False)
    board.environment["PYTHONIOENCODING"] = "ascii"
    board.start().add_agent("coder")("add", title="알림 to a terminal that cannot show it")
    wait_until(lambda: "to a terminal that cannot show it" in board.output, "the notice")
    with ThreadPoolExecutor() as pool:
        pending_claim = pool.submit(board.owner.assert_error, "claim", wait="1m")
        wait_until(lambda: board.owner("status")["waiting_workers"])
        assert board.stop(signal_number) == 0
    assert pending_claim.result().code == "SHUTTING_DOWN"
    assert "Traceback" not in board.output
    assert not board.home.address_path.exists()
    assert not board.home.store_path.with_suffix(".db-wal").exists()


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.sqlite
def test_signal_during_first_startup_leaves_usable_store(new_board, signal_number):
    board = new_board(start=False)
    board.home.store_path.unlink()
    process = subprocess.Popen(
        [CREWBOARD, "run"], env=board.environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    wait_until(board.home.store_path.exists, "the migration to begin")
    process.send_signal(signal_number)
    output, _ = process.communicate(timeout=TIMEOUT_SECONDS)
    assert (process.returncode, "Traceback" in output) == (0, False)
    assert board.start().owner("add", title="One")["id"] == 1


def test_blocked_stdout_does_not_block_bot(new_board, tmp_path):
    """A full pipe simulates Ctrl-S, or `crewboard run 2>&1 | less`."""
    board = new_board(chat=True, process=True, start=False)
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDWR | os.O_NONBLOCK), "wb", buffering=0) as unread_pipe:
        for size in (4096, 1):
            while unread_pipe.write(b"x" * size):
                pass
        board.telegram.inject_fault("getMe", 502, "Bad Gateway")
        board.spawn_process = lambda: ForkedProcess(
            [str(board.clock.path)], board.environment, pipe, run_with_manual_clock
        )
        board._output_path.touch()
        assert "You are ada" in board.start().add_person("ada").send_message("/whoami").text
        assert "Telegram" in (board.home.log_directory / "crewboard.log").read_text()
        assert board.stop() == 0


def test_second_instance_is_rejected_and_first_keeps_running(board):
    second = run_cli(board.environment, "run")
    assert (second.returncode, "already running" in second.stderr) == (1, True)
    assert run_cli(board.environment, "whoami", "-q").stdout == "owner\n"


def test_port_in_use_error_names_port(new_board):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with pytest.raises(StartupError, match=f"port {port}"):
            new_board(server={"port": port})


def test_ambiguous_system_timezone_is_reported(new_board):
    board = new_board(start=False)
    board.home.config_path.write_text("[server]\nport = 0")
    result = run_cli(board.environment | {"TZ": "KST-9"}, "run")
    assert (result.returncode, 'timezone = "Europe/Paris"' in result.stderr) == (1, True)
