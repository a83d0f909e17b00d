"""One action per operation and per external event. Each becomes a rule of the state machine."""

from tests.state_machine.actions import external_events, jobs, members, plans, tasks, workers  # noqa: F401
from tests.state_machine.actions.registry import ACTIONS

__all__ = ["ACTIONS"]
