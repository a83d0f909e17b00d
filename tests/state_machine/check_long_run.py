"""`make test-model`: runs boards with random settings, one after another, until the deadline."""

import os
import random
import secrets
import time

import pytest

from tests.state_machine import sequences
from tests.state_machine.environment import AGENT_BEHAVIORS
from tests.state_machine.machine import Scenario
from tests.state_machine.simulation import CoverageStats


def generate_scenario(rng):
    agents = tuple(name for name in AGENT_BEHAVIORS if rng.random() < 0.8) if rng.random() < 0.4 else ()
    if not agents:
        applicable_sequences = sequences.WITHOUT_AGENTS
    elif len(agents) == len(AGENT_BEHAVIORS):
        applicable_sequences = sequences.WITH_AGENTS
    else:
        applicable_sequences = []
    return Scenario(
        steps=rng.choice([100, 200, 400]),
        attempts=rng.randint(1, 3),
        runs_per_day=rng.choice([4, 8, 20]),
        agents=agents,
        chat=rng.random() < 0.15,
        judge_at_once=rng.random() < 0.8,
        skip_weekends=rng.random() < 0.2,
        sequences=rng.sample(applicable_sequences, min(len(applicable_sequences), rng.randint(0, 2))),
    )


@pytest.mark.timeout(0)
def test_random_scenarios_until_deadline(scenario_runner, capsys):
    def print_progress(message):
        # Discard the boards' own output, which contains every notification.
        capsys.readouterr()
        with capsys.disabled():
            print(message)

    seed, coverage = int(os.environ.get("SEED") or secrets.randbelow(10**9)), CoverageStats()
    deadline = time.monotonic() + 60 * float(os.environ.get("MINUTES") or 10)
    try:
        while not coverage.step_count or time.monotonic() < deadline:
            print_progress(f"SEED={seed}")
            scenario_runner(generate_scenario(random.Random(seed)), seed, coverage)
            seed += 1
    finally:
        print_progress(coverage)
