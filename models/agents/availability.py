"""The stored state of each agent: its member row, and any pause, cooldown or error that makes it unavailable."""

from datetime import datetime, timedelta
from itertools import takewhile

from sqlalchemy import bindparam, func, select

from crewboard.models.agents import budget, registry, work_results
from crewboard.models.core.enums import BOT_ACTOR, Actor, Role
from crewboard.models.core.errors import NotFoundError, StartupError, format_suggestion, quote_value
from crewboard.models.members import members, membership
from crewboard.models.messages import escalations
from crewboard.models.store import Statement, Transaction
from crewboard.models.system import events
from crewboard.models.tables.agents import AgentState, RunOutcome
from crewboard.models.tables.base import build_row, get_table
from crewboard.models.tables.messages import EscalationCause

RESTART_AGENT_OPTION = "It is mended"
LEAVE_STOPPED_OPTION = "Leave it stopped"
_SUBJECT_PREFIX = "agent:"
# Used when a quota error gives no reset time.
_DEFAULT_COOLDOWN = timedelta(minutes=30)
_MAX_BACKOFF = timedelta(hours=2)
# A cooldown that ends by the next morning requires no intervention.
_LONG_COOLDOWN_THRESHOLD = timedelta(hours=12)

_cooldown_end_column = get_table(AgentState).c.cooldown_until
_NEXT_COOLDOWN_END = Statement[tuple[datetime]](
    select(func.min(_cooldown_end_column)).where(_cooldown_end_column > bindparam("now"))
)


def ensure_agent_state(tx: Transaction, name: str) -> None:
    if not tx.get_row(AgentState, name=name):
        tx.insert_row(AgentState, name=name)


def delete_agent_state(tx: Transaction, name: str) -> None:
    """Delete the state of an agent removed from the settings, and withdraw its escalation.

    If the agent is configured again, it starts with a new state.
    """
    tx.delete_rows(AgentState, name=name)
    escalations.withdraw_escalation(tx, BOT_ACTOR, _SUBJECT_PREFIX + name)


def get_agent_state(tx: Transaction, name: str) -> AgentState:
    """Return the agent's stored state, or a default state if there is none.

    A standby process may have an agent in its settings that the leader has not registered.
    """
    return tx.get_row(AgentState, name=name) or build_row(AgentState, name=name)


def resolve_agent_names(tx: Transaction, requested_name: str) -> list[str]:
    """Resolve `requested_name` to one local agent, or to all agents of a remote worker."""
    agents_by_name = {name: [name] for name in tx.settings.agents}
    agents_by_name |= {
        worker.name: list(registry.get_agent_slots(worker)) for worker in registry.list_workers(tx)
    }
    for name, agents in agents_by_name.items():
        if name.casefold() == requested_name.casefold():
            return agents
    suggestion = format_suggestion(requested_name, agents_by_name)
    raise NotFoundError(
        f"The bot runs no agent called {quote_value(requested_name)}.{suggestion}",
        "`status` shows its agents and its workers.",
    )


def is_in_cooldown(tx: Transaction, state: AgentState) -> bool:
    return state.cooldown_until is not None and state.cooldown_until > tx.now


def is_available(tx: Transaction, name: str) -> bool:
    state = get_agent_state(tx, name)
    return not (state.paused_by or state.stopped or is_in_cooldown(tx, state))


def is_unavailable_long_term(tx: Transaction, name: str) -> bool:
    """Return whether the agent will not be available soon and no open escalation reports that."""
    state = get_agent_state(tx, name)
    if state.stopped:
        return not escalations.find_open_escalation(tx, _SUBJECT_PREFIX + name)
    if state.paused_by:
        return True
    if state.cooldown_until and is_in_cooldown(tx, state):
        return state.cooldown_until - _get_deferral_start(tx, name) > _LONG_COOLDOWN_THRESHOLD
    return False


def get_next_cooldown_end(tx: Transaction) -> datetime | None:
    timestamp: datetime | None = tx.fetch_scalar(_NEXT_COOLDOWN_END, now=tx.now)
    return timestamp


def start_cooldown(tx: Transaction, name: str, error_message: str, until: datetime | None) -> None:
    # A worker's clock may be behind, and a cooldown of zero would cause a retry loop.
    until = until if until and until > tx.now else tx.now + _DEFAULT_COOLDOWN
    # Each retry counts towards the run cap, so back off when a quota error recurs.
    until = max(until, tx.now + min(tx.now - _get_deferral_start(tx, name), _MAX_BACKOFF))
    _update_agent_state(tx, name, cooldown_until=until, error=error_message)
    events.record_event(tx, BOT_ACTOR, "agent:resting", text=error_message, agent=name, until=until)


def stop_agent(tx: Transaction, name: str, error_message: str) -> None:
    """Stop the agent and raise one escalation, however many of its runs report the error."""
    if tx.get_row(AgentState, name=name, stopped=False):
        _update_agent_state(tx, name, stopped=True, error=error_message)
        events.record_event(tx, BOT_ACTOR, "agent:stopped", text=error_message, agent=name)
        text = f"The agent {name} cannot run, so I have stopped it. No attempt was used.\n{error_message}"
        escalations.raise_escalation(
            tx,
            BOT_ACTOR,
            _SUBJECT_PREFIX + name,
            EscalationCause.AGENT,
            text,
            (RESTART_AGENT_OPTION, LEAVE_STOPPED_OPTION),
        )


def pause_agent(tx: Transaction, actor: Actor, name: str) -> bool:
    """Pause the agent. Return False if it was already paused."""
    if (state := get_agent_state(tx, name)).paused_by:
        return False
    _update_agent_state(tx, state.name, paused_by=actor.name)
    events.record_event(tx, actor, "agent:paused", agent=state.name)
    return True


def resume_agent(tx: Transaction, actor: Actor, name: str) -> bool:
    """Clear the agent's pause, cooldown or stop. Return False if it was already available."""
    if is_available(tx, name):
        return False
    _update_agent_state(tx, name, paused_by=None, cooldown_until=None, stopped=False, error=None)
    events.record_event(tx, actor, "agent:resumed", agent=name)
    escalations.withdraw_escalation(tx, actor, _SUBJECT_PREFIX + name)
    return True


def handle_agent_answer(tx: Transaction, actor: Actor, subject: str, answer: str) -> None:
    name = subject.removeprefix(_SUBJECT_PREFIX)
    if answer != LEAVE_STOPPED_OPTION and tx.get_row(AgentState, name=name):
        resume_agent(tx, actor, name)


def sync_agent_members(tx: Transaction) -> None:
    settings = tx.settings
    actors = [
        registry.get_agent_actor(settings, name, role)
        for name, agent in settings.agents.items()
        for role in agent.roles
    ]
    configured_roles = {actor.name: actor.role for actor in actors}
    for existing_member in members.list_members(tx):
        if existing_member.is_run_by_bot and existing_member.name not in configured_roles:
            members.update_member(tx, existing_member, is_run_by_bot=False)
            membership.remove_member(tx, BOT_ACTOR, existing_member.name)
            delete_agent_state(tx, existing_member.name)
    for name, role in configured_roles.items():
        member = members.find_member(tx, name)
        if (member and not member.is_run_by_bot) or name.casefold() == BOT_ACTOR.name:
            raise StartupError(
                f"The agent {name} in the settings has the name of a member.", "Give the agent another name."
            )
        member = member or members.add_member(tx, BOT_ACTOR, name, role, is_agent=True)
        if member.name != name:
            raise StartupError(
                f"The agent {name} was once called {member.name}.", "Use that spelling in the settings."
            )
        members.update_member(tx, member, role=role, is_run_by_bot=True)
        if role is not Role.WORKER:
            for task in work_results.list_held_slices(tx, name):
                work_results.defer_slice(tx, task, f"{name} no longer has the role work.")
    for name in settings.agents:
        ensure_agent_state(tx, name)


def _get_deferral_start(tx: Transaction, name: str) -> datetime:
    """Return when the latest consecutive series of deferred runs began, or `tx.now` if there is none."""
    recent_runs = budget.list_runs_since(tx, tx.now - 2 * _LONG_COOLDOWN_THRESHOLD)
    ended_runs = [run for run in recent_runs if run.agent == name and run.ended_at]
    deferred_runs = takewhile(lambda run: run.outcome is RunOutcome.DEFERRED, reversed(ended_runs))
    return min((run.ended_at for run in deferred_runs if run.ended_at), default=tx.now)


def _update_agent_state(tx: Transaction, name: str, **changes: object) -> None:
    tx.update_rows_returning(AgentState, {"name": name}, **changes)
    tx.notify_topics(registry.AGENTS_TOPIC)
