"""Lookup of the configured agents by role, and of the registered remote workers by reachability."""

from datetime import datetime, timedelta

from sqlalchemy import bindparam, func, select

from crewboard.models.core.enums import Actor, Role
from crewboard.models.settings import Settings
from crewboard.models.settings.schema import AgentRole
from crewboard.models.store import Statement, Transaction
from crewboard.models.tables.agents import WORKER, Worker, WorkerPresence
from crewboard.models.tables.members import MEMBER

# Signalled when an agent may have pending work.
AGENTS_TOPIC = "agents"

# Signalled when a worker registers, leaves or starts polling.
WORKERS_TOPIC = "workers"
# A worker polls this many times per lease, and each request stays open until the next.
_POLLS_PER_LEASE = 4

_is_online = WORKER.c.presence == WorkerPresence.CONNECTED
_registered_workers = select(WORKER).join(MEMBER).where(MEMBER.c.removed_at.is_(None)).order_by(WORKER.c.name)
_ALL_WORKERS = Statement[Worker](_registered_workers)
_ONLINE_WORKERS = Statement[Worker](_registered_workers.where(_is_online))
_POLLING_WORKER_NAMES = Statement[tuple[str]](
    _registered_workers.with_only_columns(WORKER.c.name).where(WORKER.c.polling_until > bindparam("now"))
)
_TIMED_OUT_WORKERS = Statement[Worker](
    select(WORKER).where(_is_online, WORKER.c.seen_at <= bindparam("since"))
)
_OLDEST_SEEN_AT = Statement[tuple[datetime]](select(func.min(WORKER.c.seen_at)).where(_is_online))


def list_agents_with_role(settings: Settings, role: AgentRole) -> list[str]:
    """Return the names of the agents with `role` in settings order, which is the order of preference."""
    return [name for name, agent in settings.agents.items() if role in agent.roles]


def get_agent_actor(settings: Settings, name: str, role: AgentRole) -> Actor:
    """Return the actor for the agent in `role`.

    An agent that also has the work role plans and reviews under another name, because no member may judge their own
    work.
    """
    if role is AgentRole.WORK:
        return Actor(name, Role.WORKER, is_agent=True)
    has_work_role = name in list_agents_with_role(settings, AgentRole.WORK)
    return Actor(f"{name}:{role}" if has_work_role else name, Role.ORCHESTRATOR, is_agent=True)


def get_worker_topic(name: str) -> str:
    """Return the topic that is signalled when the worker has an update to poll."""
    return f"worker#{name}"


def format_remote_agent_name(worker: str, agent: str) -> str:
    """Return `worker/agent`, which is unambiguous because configured names cannot contain a slash."""
    return f"{worker}/{agent}"


def get_agent_slots(worker: Worker) -> dict[str, int]:
    """Return the slot count by agent name, in the order of the worker's settings."""
    return {format_remote_agent_name(worker.name, agent["name"]): agent["slots"] for agent in worker.agents}


def get_poll_timeout(settings: Settings) -> timedelta:
    return settings.stale.worker / _POLLS_PER_LEASE


def list_workers(tx: Transaction) -> list[Worker]:
    return tx.fetch_rows(_ALL_WORKERS)


def list_online_workers(tx: Transaction, project: str | None) -> list[str]:
    return [worker.name for worker in tx.fetch_rows(_ONLINE_WORKERS) if project in worker.projects]


def list_polling_workers(tx: Transaction) -> list[str]:
    return tx.fetch_column(_POLLING_WORKER_NAMES, now=tx.now)


def is_polling(tx: Transaction, worker: Worker) -> bool:
    return worker.polling_until is not None and worker.polling_until > tx.now


def list_timed_out_workers(tx: Transaction) -> list[Worker]:
    return tx.fetch_rows(_TIMED_OUT_WORKERS, since=tx.now - tx.settings.stale.worker)


def get_next_worker_expiry(tx: Transaction) -> datetime | None:
    """Return when the first worker will be marked lost unless it polls, or None if none is online."""
    seen_at: datetime | None = tx.fetch_scalar(_OLDEST_SEEN_AT)
    return seen_at and seen_at + tx.settings.stale.worker


def update_worker(tx: Transaction, worker: Worker, **changes: object) -> Worker:
    return tx.update_rows_returning(Worker, {"name": worker.name}, **changes)[0]
