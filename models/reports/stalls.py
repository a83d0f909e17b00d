"""Detection of stalled work, which no agent will claim. The team is notified once per task."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from itertools import chain
from typing import NamedTuple

from sqlalchemy import exists, select

from crewboard.models.agents import availability, competitions, dispatch, registry
from crewboard.models.core.enums import Role
from crewboard.models.core.field_types import Page
from crewboard.models.members import members
from crewboard.models.messages import outbox
from crewboard.models.reports import status
from crewboard.models.settings.schema import AgentRole
from crewboard.models.store import Statement, Transaction
from crewboard.models.system.state import get_system_value, is_paused, set_system_value
from crewboard.models.tables.agents import WorkerPresence
from crewboard.models.tables.messages import MessagePurpose
from crewboard.models.tables.plans import PLAN, PlanLocation
from crewboard.models.tables.tasks import TASK, Task
from crewboard.models.tasks import actions, claims
from crewboard.models.tasks.records import get_task
from crewboard.models.tasks.views import TaskSummary

_NOTIFIED_IDS_KEY = "stalls_notified"
_MAX_TASKS_SHOWN = 8

# An unclaimed plan in a queue has its own escalation.
_is_queued = exists().where(PLAN.c.id == TASK.c.story_id, PLAN.c.location == PlanLocation.QUEUE)


class _ReadySlice(NamedTuple):
    id: int
    project: str | None
    reserved_for: str | None
    attempt: int
    status_since: datetime


_ready_slices_query = (
    select(*(TASK.c[name] for name in _ReadySlice._fields))
    .where(*claims.READY, ~_is_queued)
    .order_by(TASK.c.priority, TASK.c.id)
)
_READY_SLICES = Statement[_ReadySlice](_ready_slices_query)
_READY_PROJECT_SLICES = Statement[_ReadySlice](_ready_slices_query.where(TASK.c.project.is_not(None)))


@dataclass
class StalledTasks:
    """The ids of stalled tasks that have not been reported to the team."""

    awaiting_agent_ids: list[int] = field(default_factory=list)
    manual_ids: list[int] = field(default_factory=list)
    # The local agents and remote workers that `awaiting_agent_ids` wait for.
    unavailable_names: set[str] = field(default_factory=set)
    # Also includes the tasks that were already reported and are still stalled.
    all_ids: set[int] = field(default_factory=set)


def find_stalled_tasks(tx: Transaction) -> StalledTasks | None:
    """Return the stalled tasks, or None if they have not changed.

    This reads every claimable slice, so `tx` should be a read snapshot.
    """
    if not (tx.settings.agents or registry.list_workers(tx)) or is_paused(tx):
        return None
    stalled_tasks = StalledTasks()
    notified_ids = set(get_system_value(tx, _NOTIFIED_IDS_KEY) or ())
    since = tx.now - tx.settings.stale.untaken
    for task, unavailable_names in chain(_iter_stalled_requests(tx), _iter_stalled_slices(tx)):
        if task.id in notified_ids:
            stalled_tasks.all_ids.add(task.id)
        elif task.id not in stalled_tasks.all_ids and task.status_since <= since:
            stalled_tasks.all_ids.add(task.id)
            stalled_tasks.unavailable_names.update(unavailable_names)
            if unavailable_names:
                stalled_tasks.awaiting_agent_ids.append(task.id)
            else:
                stalled_tasks.manual_ids.append(task.id)
    return None if stalled_tasks.all_ids == notified_ids else stalled_tasks


def notify_stalled_tasks(tx: Transaction, stalled_tasks: StalledTasks) -> int:
    """Notify the team, and return the number of newly reported tasks."""
    set_system_value(tx, _NOTIFIED_IDS_KEY, sorted(stalled_tasks.all_ids))
    if count := len(stalled_tasks.awaiting_agent_ids) + len(stalled_tasks.manual_ids):
        data = {
            "agents": [
                agent
                for agent in status.list_agent_views(tx)
                if agent.name in stalled_tasks.unavailable_names
            ],
            "workers": [
                worker
                for worker in status.list_worker_views(tx)
                if worker.name in stalled_tasks.unavailable_names
            ],
            "for_agents": _build_task_page(tx, stalled_tasks.awaiting_agent_ids),
            "by_hand": _build_task_page(tx, stalled_tasks.manual_ids),
        }
        outbox.notify_team(tx, "notices/stalled", data, MessagePurpose.ALERT)
    return count


def _iter_stalled_requests(tx: Transaction) -> Iterator[tuple[Task | _ReadySlice, list[str]]]:
    """Yield each task that awaits a role whose agents are all unavailable, with those agents."""
    for role in AgentRole:
        agents = registry.list_agents_with_role(tx.settings, role)
        if agents and all(availability.is_unavailable_long_term(tx, name) for name in agents):
            yield from ((task, agents) for task in actions.list_tasks_awaiting_agent(tx, role))
            yield from ((task, agents) for task, _ in competitions.list_candidates_awaiting(tx, role))


def _iter_stalled_slices(tx: Transaction) -> Iterator[tuple[_ReadySlice, list[str]]]:
    """Yield each stalled slice with its eligible workers, all unavailable. A manual slice has none."""
    remote_names = {worker.name for worker in registry.list_workers(tx)}
    if not (remote_names or registry.list_agents_with_role(tx.settings, AgentRole.WORK)):
        return
    workers_by_project, unavailable_names = _get_worker_availability(tx)
    has_external_workers = any(
        member.role is Role.WORKER and not member.is_run_by_bot and member.name not in remote_names
        for member in members.list_members(tx)
    )
    for ready_slice in tx.fetch_rows(_READY_PROJECT_SLICES if has_external_workers else _READY_SLICES):
        workers = workers_by_project.get(ready_slice.project, []) if ready_slice.project else []
        eligible_workers = workers
        if ready_slice.attempt or ready_slice.reserved_for:
            eligible_workers = [
                name for name in workers if dispatch.is_eligible_for_agent(tx, name, ready_slice.id)
            ]
        is_unattended = not ready_slice.reserved_for and (workers or not has_external_workers)
        if unavailable_names.issuperset(eligible_workers) and (eligible_workers or is_unattended):
            yield ready_slice, eligible_workers


def _get_worker_availability(tx: Transaction) -> tuple[dict[str, list[str]], set[str]]:
    """Return the local and remote worker names by project, and the names that will not be available soon."""
    workers_by_project: dict[str, list[str]] = defaultdict(list)
    unavailable_names = set()
    for name in registry.list_agents_with_role(tx.settings, AgentRole.WORK):
        for project in tx.settings.projects:
            workers_by_project[project].append(name)
        if availability.is_unavailable_long_term(tx, name):
            unavailable_names.add(name)
    for worker in registry.list_workers(tx):
        for project in worker.projects:
            workers_by_project[project].append(worker.name)
        is_connected = worker.presence is WorkerPresence.CONNECTED
        agents = registry.get_agent_slots(worker)
        if not is_connected or all(availability.is_unavailable_long_term(tx, agent) for agent in agents):
            unavailable_names.add(worker.name)
    return workers_by_project, unavailable_names


def _build_task_page(tx: Transaction, ids: list[int]) -> Page[TaskSummary]:
    items = [TaskSummary.from_row(get_task(tx, task_id)) for task_id in ids[:_MAX_TASKS_SHOWN]]
    return Page[TaskSummary](items=items, total=len(ids))
