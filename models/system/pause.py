"""Pausing and resuming the bot or named agents. Each function returns whether anything changed."""

from crewboard.models.agents import availability
from crewboard.models.core.enums import Actor, Role
from crewboard.models.members.members import require_role
from crewboard.models.queues.records import list_queues, request_nudge
from crewboard.models.queues.scheduler import reset_unclaimed_timeout
from crewboard.models.store import Transaction
from crewboard.models.system import state


def pause_bot_or_agent(tx: Transaction, actor: Actor, agent: str | None) -> bool:
    require_role(actor, Role.ORCHESTRATOR, "pause the bot")
    if agent:
        changes = [
            availability.pause_agent(tx, actor, name) for name in availability.resolve_agent_names(tx, agent)
        ]
        return any(changes)
    if changed := state.set_paused(tx, actor, paused=True):
        request_nudge(tx)
    return changed


def resume_bot_or_agent(tx: Transaction, actor: Actor, agent: str | None) -> bool:
    require_role(actor, Role.ORCHESTRATOR, "resume the bot")
    if agent:
        changes = [
            availability.resume_agent(tx, actor, name) for name in availability.resolve_agent_names(tx, agent)
        ]
        return any(changes)
    if changed := state.set_paused(tx, actor, paused=False):
        reset_unclaimed_timeout(tx, list_queues(tx))
    return changed
