"""Actions on members and on the bot itself, and the chat-only operations."""

from tests.state_machine.actions.registry import (
    register_action,
    register_parameterless_requests,
    register_request,
)
from tests.state_machine.actions.tasks import unblock_agents
from tests.state_machine.simulation import TRANSIENT_MEMBERS
from tests.support.telegram.users import Group

CHAT_ONLY_OPERATIONS = ("here", "subscribe", "help")

register_parameterless_requests("whoami", "member list", "status", "open")


def _choose_transient_member(simulation, *, present=True):
    return simulation.choose_candidate(
        [name for name in TRANSIENT_MEMBERS if (name in simulation.snapshot.members) == present],
        TRANSIENT_MEMBERS,
    )


def _choose_role(simulation):
    return simulation.choose_candidate(["worker", "orchestrator"], ["owner"])


@register_request("member add", 2)
def build_add_params(simulation):
    name = _choose_transient_member(simulation, present=False)
    return {"name": name, "role": _choose_role(simulation), "agent": TRANSIENT_MEMBERS[name][1]}


@register_request("member invite")
def build_invite_params(simulation):
    return {"name": "manager"}


@register_request("member token")
def build_token_params(simulation):
    return {"name": _choose_transient_member(simulation)}


@register_request("member role", 2)
def build_role_params(simulation):
    return {"name": _choose_transient_member(simulation), "role": _choose_role(simulation)}


@register_request("member remove")
def build_remove_params(simulation):
    return {"name": _choose_transient_member(simulation)}


@register_request("pass", 2)
def build_pass_params(simulation):
    unblock_agents(simulation)
    return {"name": simulation.rng.choice(["morning", "evening", "sweep", "digest", "self-check"])}


@register_request("pause")
def build_pause_params(simulation):
    return {
        "agent": simulation.choose_optional(
            simulation.choose_candidate([*simulation.board.settings.agents, *simulation.snapshot.workers]),
            0.5,
        )
    }


@register_request("resume", 4)
def build_resume_params(simulation):
    unavailable_agents = [
        state
        for state in simulation.snapshot.agents.values()
        if state.paused_by or state.stopped or state.cooldown_until
    ]
    agent = None if simulation.snapshot.paused else simulation.choose_candidate(unavailable_agents)
    return {"agent": agent and agent.name.partition("/")[0]}


def _register_chat_action(operation):
    def run_action(simulation):
        member_name = simulation.choose_member(candidates=["owner", "manager", "author"])
        if not simulation.board.telegram or member_name not in ("owner", "manager", "author"):
            return
        # The test harness waits for running passes to finish.
        unblock_agents(simulation)
        if member_name not in simulation.telegram_users:

            def join_chat():
                simulation.telegram_users[member_name] = simulation.board.add_person(member_name)

            simulation.apply_external_event("join in chat", join_chat, name=member_name)

        def send_command(client):
            chat = Group(simulation.board.telegram) if operation == "here" else None
            reply = simulation.telegram_users[member_name].send_message(f"/{operation}", chat)
            return 403 if "Only an" in reply.text else 200

        simulation.call_custom_operation(member_name, operation, send_command)

    register_action(operation)(run_action)


for _name in CHAT_ONLY_OPERATIONS:
    _register_chat_action(_name)
