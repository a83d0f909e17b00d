"""Events that affect a board without a request."""

from tests.state_machine.actions.registry import register_action
from tests.state_machine.environment import AGENT_BEHAVIORS, TOOL_STATES


@register_action("advance clock", 6)
def advance_clock(simulation):
    simulation.advance_clock(
        simulation.rng.choice(["40s", "3m", "3m", "11m", "61m", "130m", "13h", "25h", "4d"])
    )


@register_action("toggle barrier", 4)
def toggle_barrier(simulation):
    simulation.set_barrier(
        is_open=not simulation.environment.is_barrier_open or simulation.rng.random() < 0.4
    )


@register_action("toggle tool state", 3)
def toggle_tool_state(simulation):
    is_working = simulation.environment.tool_state == "working"
    simulation.set_tool_state(simulation.rng.choice(list(TOOL_STATES)) if is_working else "working")


@register_action("clean checkout")
def clean_checkout(simulation):
    simulation.apply_external_event("clean checkout", simulation.environment.clean_checkout)


@register_action("change agent behavior", 4)
def change_agent_behavior(simulation):
    agent = simulation.rng.choice(list(AGENT_BEHAVIORS))
    simulation.set_agent_behavior(
        agent,
        simulation.choose_optional("good") or simulation.choose_candidate(AGENT_BEHAVIORS[agent]),
        simulation.rng.choice([None, 0.25, 1]),
    )


@register_action("restart bot")
def restart_bot(simulation):
    simulation.restart_bot()
