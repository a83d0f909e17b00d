"""The registry of actions, and the decorators that add to it."""

from collections.abc import Callable
from typing import NamedTuple

from tests.state_machine.oracle.roles import get_required_role


class Action(NamedTuple):
    run: Callable
    # Frequency relative to the rarest action.
    weight: int


ACTIONS = {}


def register_action(name, weight=1):
    """Return a decorator that registers `run_action(simulation)` as an action."""

    def register_function(run_action):
        ACTIONS[name] = Action(run_action, weight)
        return run_action

    return register_function


def register_request(operation, weight=1):
    """Return a decorator that registers `build_params(simulation)` for `operation`.

    The action sends those parameters as any member that has the required role.
    """

    def register_function(build_params):
        def run_action(simulation):
            params = build_params(simulation)
            simulation.call_operation(
                simulation.choose_member(get_required_role(operation)), operation, **params
            )

        register_action(operation, weight)(run_action)
        return build_params

    return register_function


def register_parameterless_requests(*operations):
    for operation in operations:
        register_request(operation)(lambda simulation: {})


def get_id_or_missing(row):
    """Return `row.id`, or a nonexistent id if `row` is None."""
    return row.id if row else 9999
