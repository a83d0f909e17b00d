import shutil
from functools import partial

import pytest

from crewboard.models.store import signals
from crewboard.scheduler import queue_runner
from tests.state_machine import machine


@pytest.fixture
def scenario_runner(new_board, tracebacks, tmp_path, monkeypatch, pytestconfig):
    """A function called as `scenario_runner(scenario, seed, coverage)`."""
    if not shutil.which("flock"):
        pytest.skip("The state machine test blocks jobs with flock, which is not installed.")
    if pytestconfig.getoption("lag_bot"):
        pytest.skip("With --lag-bot, the state machine test would mistake a sleeping bot for an idle one.")
    # These sleep before handling a signal, and a sleeping bot would be mistaken for an idle one.
    monkeypatch.setattr(signals, "_THROTTLE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(queue_runner, "_MAX_DEBOUNCE_SECONDS", 0)
    return partial(machine.run_scenario, new_board=new_board, tracebacks=tracebacks, directory=tmp_path)
