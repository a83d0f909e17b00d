"""The current state of the agents, the budget and the remote workers, for the status and the digest."""

from datetime import datetime

from crewboard.models.agents import availability, budget, registry, runs
from crewboard.models.agents.budget import CostSummary
from crewboard.models.core.enums import PassName
from crewboard.models.core.field_types import View
from crewboard.models.jobs.records import format_job_id
from crewboard.models.messages import outbox
from crewboard.models.queues.scheduler import needs_advance
from crewboard.models.settings.schema import AgentKind, AgentRole
from crewboard.models.store import Transaction
from crewboard.models.system import pass_runs
from crewboard.models.tables.agents import AgentRun, Worker, WorkerPresence


class AgentRunView(View):
    role: AgentRole
    task: int
    job: str | None
    started_at: datetime


class AgentView(View):
    name: str
    kind: AgentKind
    roles: list[AgentRole]
    # One of: paused, stopped, resting, running, idle.
    state: str
    cooldown_until: datetime | None
    error: str | None
    running: list[AgentRunView]


class BudgetUsage(CostSummary):
    """Costs over the last 24 hours, with the caps."""

    runs_cap: int
    usd_cap: float
    is_capped: bool


class WorkerView(View):
    name: str
    host: str
    # One of: running, waiting, unreachable, lost, disconnected.
    state: str
    seen_at: datetime
    projects: list[str]
    agents: list[AgentView]


def list_agent_views(tx: Transaction) -> list[AgentView]:
    active_runs = runs.list_active_runs(tx)
    return [
        build_agent_view(tx, name, agent_settings.kind, agent_settings.roles, active_runs)
        for name, agent_settings in tx.settings.agents.items()
    ]


def build_agent_view(
    tx: Transaction, name: str, kind: AgentKind, roles: list[AgentRole], active_runs: list[AgentRun]
) -> AgentView:
    agent_state = availability.get_agent_state(tx, name)
    running = [
        AgentRunView.from_row(run, task=run.task_id, job=run.job_id and format_job_id(run.job_id))
        for run in active_runs
        if run.agent == name
    ]
    is_in_cooldown = availability.is_in_cooldown(tx, agent_state)
    state_conditions = {
        "paused": agent_state.paused_by,
        "stopped": agent_state.stopped,
        "resting": is_in_cooldown,
        "running": running,
    }
    return AgentView(
        name=name,
        kind=kind,
        roles=roles,
        state=next((state_name for state_name, condition in state_conditions.items() if condition), "idle"),
        cooldown_until=agent_state.cooldown_until if is_in_cooldown else None,
        error=agent_state.error if is_in_cooldown or agent_state.stopped else None,
        running=running,
    )


def get_budget_usage(tx: Transaction) -> BudgetUsage:
    caps = tx.settings.budget
    return BudgetUsage(
        **dict(budget.summarize_costs(budget.list_runs_since(tx, tx.now - budget.BUDGET_WINDOW))),
        runs_cap=caps.agent_runs_per_day,
        usd_cap=caps.usd_per_day,
        is_capped=not (budget.has_remaining_budget(tx) or runs.list_active_runs(tx)),
    )


def list_worker_views(tx: Transaction) -> list[WorkerView]:
    active_runs = runs.list_active_remote_runs(tx)
    worker_views = []
    for worker in registry.list_workers(tx):
        agents = [
            build_agent_view(tx, name, agent["kind"], [AgentRole.WORK], active_runs)
            for name, agent in zip(registry.get_agent_slots(worker), worker.agents, strict=True)
        ]
        worker_views.append(
            WorkerView.from_row(worker, state=_get_worker_state(tx, worker, agents), agents=agents)
        )
    return worker_views


def is_bot_idle(tx: Transaction) -> bool:
    """Return whether no pass is unfinished, no queue has a step due, and the outbox is empty.

    Callers that advance the bot's clock wait for this.
    """
    has_unfinished_passes = any(pass_runs.find_next_unfinished_run(tx, name) for name in PassName)
    return not (has_unfinished_passes or needs_advance(tx) or outbox.get_backlog(tx)[0])


def _get_worker_state(tx: Transaction, worker: Worker, agents: list[AgentView]) -> str:
    if worker.presence is not WorkerPresence.CONNECTED:
        return worker.presence
    if not registry.is_polling(tx, worker):
        return "unreachable"
    return "running" if any(agent.running for agent in agents) else "waiting"
