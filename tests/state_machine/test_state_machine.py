"""The seeded state machine run. docs/contributing.md describes what it checks."""

import copy
from pathlib import Path

import pytest

from crewboard.bot.operations import get_catalog
from crewboard.bot.operations.framework import Interface
from tests.state_machine import sequences
from tests.state_machine.actions.members import CHAT_ONLY_OPERATIONS
from tests.state_machine.environment import AGENT_BEHAVIORS
from tests.state_machine.machine import BoardStateMachine, Scenario
from tests.state_machine.oracle.transitions import TRANSITION_TABLE
from tests.state_machine.simulation import PERMANENT_MEMBERS, CoverageStats

OPERATIONS = list(get_catalog(Interface.ALL | Interface.WORKER))
# An agent has no Telegram account.
REQUIRED_CALLS = [
    (name, member_name)
    for name in OPERATIONS
    for member_name, (_, is_agent) in PERMANENT_MEMBERS.items()
    if not (is_agent and name in CHAT_ONLY_OPERATIONS)
]
CHAT_CALLS = [call for call in REQUIRED_CALLS if call[0] in CHAT_ONLY_OPERATIONS]
NON_CHAT_CALLS = [call for call in REQUIRED_CALLS if call[0] not in CHAT_ONLY_OPERATIONS]
SCENARIOS = [
    Scenario(100, sequences=sequences.WITHOUT_AGENTS[0::2], required_calls=NON_CHAT_CALLS[0::2]),
    Scenario(100, sequences=sequences.WITHOUT_AGENTS[1::2], required_calls=NON_CHAT_CALLS[1::2], attempts=3),
    Scenario(
        40,
        sequences=sequences.WITH_AGENTS,
        required_calls=CHAT_CALLS,
        agents=tuple(AGENT_BEHAVIORS),
        runs_per_day=8,
        chat=True,
    ),
]
ESCALATION_CAUSES = {
    "question",
    "attempts",
    "prerequisite",
    "unverified",
    "unplanned",
    "errored",
    "unmerged",
    "budget",
    "unrunnable",
    "untaken",
    "parked",
}


def test_every_operation_has_rule():
    rules = {rule.function.__name__.rpartition("_")[0] for rule in BoardStateMachine.setup_state().rules}
    assert [name for name in OPERATIONS if name.replace(" ", "_") not in rules] == []


def test_oracle_does_not_import_product():
    sources = list(Path(__file__).with_name("oracle").glob("*.py"))
    assert sources and not [path.name for path in sources if "crewboard." in path.read_text()]


def find_uncovered_cases(coverage):
    return {
        *(TRANSITION_TABLE.keys() - coverage.transitions.keys()),
        *(OPERATIONS - coverage.successes.keys()),
        *(REQUIRED_CALLS - coverage.attempts.keys()),
        *(ESCALATION_CAUSES - coverage.escalation_causes.keys()),
    }


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_invariants_hold_and_all_work_can_finish(scenario_runner):
    coverage = CoverageStats()
    for seed, scenario in enumerate(SCENARIOS):
        scenario_runner(scenario, seed, coverage)
    # Random actions sometimes make a sequence diverge. Rerun it on a board with fewer random steps.
    for seed, scenario in enumerate(SCENARIOS * 2, len(SCENARIOS)):
        if find_uncovered_cases(coverage):
            scenario_runner(copy.replace(scenario, steps=1), seed, coverage)
    print(coverage)
    assert not find_uncovered_cases(coverage)


@pytest.mark.postgres
@pytest.mark.timeout(300)
def test_invariants_hold_on_postgres(scenario_runner):
    coverage = CoverageStats()
    scenario_runner(
        Scenario(40, sequences=[sequences.park_queue, sequences.ask_questions_and_cancel_prerequisite]),
        0,
        coverage,
    )
    assert coverage.transitions["approved", "review", "completed"]
