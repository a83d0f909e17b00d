"""The state machine. Each action is a rule, and one extra rule runs the steps that a run must cover."""

import random
import re
import shutil
from dataclasses import dataclass, field

import hypothesis
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from tests.state_machine.actions import ACTIONS
from tests.state_machine.drain import drain_board
from tests.state_machine.environment import ExternalEnvironment
from tests.state_machine.sequences import remove_blockers
from tests.state_machine.simulation import Simulation

_MAX_STEPS_SHOWN = 400
_REQUIRED_STEPS_WEIGHT = 6
# Drawn values never depend on the board, whose processes exit in no fixed order. An action makes its choices from its
# seed.
_SEEDS = st.integers(0, 2**32)


@dataclass
class Scenario:
    """A board's settings, and the steps that must be run on it."""

    steps: int
    attempts: int = 2
    runs_per_day: int = 4
    agents: tuple = ()
    chat: bool = False
    judge_at_once: bool = True
    skip_weekends: bool = False
    sequences: list = field(default_factory=list)
    # Pairs of an action name and the member that performs it.
    required_calls: list = field(default_factory=list)

    def build_settings(self, environment):
        budget = {"attempts_per_slice": self.attempts, "agent_runs_per_day": self.runs_per_day}
        return {
            "chat": self.chat,
            "projects": environment.repo.build_settings(),
            "agents": environment.build_agent_settings(self.agents),
            "budget": budget | {"usd_per_run": 1, "usd_per_day": self.runs_per_day - 1},
            "schedule": {"judge_at_once": self.judge_at_once},
            "stale": {"skip_weekends": self.skip_weekends},
            "sandbox": {"mode": "off"},
        }


class BoardStateMachine(RuleBasedStateMachine):
    def __init__(self, scenario, create_simulation, failures):
        super().__init__()
        self._scenario, self._create_simulation, self._failures = scenario, create_simulation, failures
        self._simulation, self._is_consistent = None, False
        self._sequences, self._required_calls = list(scenario.sequences), list(scenario.required_calls)

    @initialize(seed=_SEEDS)
    def initialize_board(self, seed):
        # Hypothesis starts with the all-zeros example, which would repeat a single action.
        hypothesis.assume(seed)
        self._simulation, self._is_consistent = self._create_simulation(), True
        for pending_steps in (self._sequences, self._required_calls):
            random.Random(seed).shuffle(pending_steps)
        # Hypothesis also disables some rules in each example, so create tasks and plans for the others to act on.
        for name in ["add"] * 5 + ["plan add"] * 3 + ["queue run", "claim", "claim", "claim", "report"]:
            self.run_action(ACTIONS[name].run, seed)

    def run_action(self, action, seed):
        self._simulation.rng.seed(f"{seed} {len(self._simulation.history)}")
        self._is_consistent = False
        try:
            action(self._simulation)
        except Exception as error:
            error.add_note("\n".join(map(str, self._simulation.history[-_MAX_STEPS_SHOWN:])))
            self._failures.append(error)
            raise
        self._is_consistent = True

    def run_required_steps(self, simulation):
        simulation.is_valid_only = True
        if self._sequences:
            remove_blockers(simulation)
            self._sequences.pop()(simulation)
        for name, simulation.forced_member in [self._required_calls.pop() for _ in self._required_calls[:12]]:
            ACTIONS[name].run(simulation)
        simulation.is_valid_only, simulation.forced_member = False, None

    def teardown(self):
        try:
            while self._is_consistent and (self._sequences or self._required_calls):
                self.run_action(self.run_required_steps, 0)
            if self._is_consistent:
                self.run_action(drain_board, 0)
        finally:
            if self._simulation:
                self._simulation.environment.close()
                self._simulation.board.stop()


def _add_rule(name, weight, get_action):
    """Register `weight` copies of a rule, since Hypothesis chooses rules uniformly."""
    for copy_index in range(weight):

        def run_rule(self, seed):
            self.run_action(get_action(self), seed)

        run_rule.__name__ = re.sub(r"\W", "_", f"{name} {copy_index}")
        setattr(BoardStateMachine, run_rule.__name__, rule(seed=_SEEDS)(run_rule))


for _name, _action in ACTIONS.items():
    _add_rule(_name, _action.weight, lambda machine, run_action=_action.run: run_action)
_add_rule("required steps", _REQUIRED_STEPS_WEIGHT, lambda machine: machine.run_required_steps)


def run_scenario(scenario, seed, coverage, *, new_board, tracebacks, directory):
    """Run one Hypothesis example on a new board."""

    def create_simulation():
        shutil.rmtree(directory / "environment", ignore_errors=True)
        environment = ExternalEnvironment(directory / "environment")
        board = new_board(start=False, **scenario.build_settings(environment))
        return Simulation(board, environment, coverage, tracebacks)

    # A real board is too slow for shrinking. A failure includes the history of steps and their events instead.
    settings = hypothesis.settings(
        max_examples=1,
        stateful_step_count=scenario.steps,
        phases=[hypothesis.Phase.generate],
        derandomize=False,
        verbosity=hypothesis.Verbosity.quiet,
    )
    failures = []
    machine = hypothesis.seed(seed)(lambda: BoardStateMachine(scenario, create_simulation, failures))
    try:
        run_state_machine_as_test(machine, settings=settings)
    except Exception as error:
        # Hypothesis replays a failure, and reports only flakiness if the replay diverges, so raise the first failure.
        raise (failures[0] if failures else error) from None
