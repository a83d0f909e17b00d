"""A task's pending action: a step of the verification pipeline, or a request for a planner or a reviewer.

The action is stored on the task's row, so it survives a restart. Every change of action increments the task's
`generation`, and a result from an earlier generation is discarded.
"""

from typing import Any

from sqlalchemy import bindparam, select

from crewboard.models.agents import registry
from crewboard.models.core.enums import PIPELINE_ACTIONS, Actor, Status, TaskAction
from crewboard.models.jobs.commands import stop_task_jobs
from crewboard.models.settings.schema import AgentRole
from crewboard.models.store import Statement, Transaction
from crewboard.models.system.events import get_task_topic
from crewboard.models.tables.agents import AgentRun
from crewboard.models.tables.plans import Plan, PlanLocation
from crewboard.models.tables.tasks import TASK, Attempt, Task
from crewboard.models.tasks import records
from crewboard.models.tasks.attempts import AttemptRef, update_attempt
from crewboard.models.verification import checks

# Signalled when a pending action is set or cleared.
ACTIONS_TOPIC = "actions"
# Also signalled when a pending action is set on a slice of a story.
STORY_ACTION_TOPIC = "story_action"

_TASKS_WITH_PIPELINE_ACTION = Statement[Task](
    select(TASK)
    .where(TASK.c.pending_action.is_not(None), TASK.c.pending_action.in_(PIPELINE_ACTIONS))
    .order_by(TASK.c.status_since, TASK.c.id)
)

_TASKS_AWAITING_ROLE = Statement[Task](
    select(TASK)
    .where(TASK.c.pending_action.is_not(None), TASK.c.pending_action == bindparam("action"))
    .order_by(TASK.c.priority, TASK.c.id)
)


class StaleGenerationError(Exception):
    """The slice's generation has changed since the action started, so its result must be discarded."""


def get_status_entry_changes(tx: Transaction, task: Task, status: Status) -> dict[str, Any]:
    """Return the column changes that accompany a slice's transition to `status`."""
    if not checks.needs_verification(task):
        return {}
    action = {Status.REVIEW: TaskAction.PROVE, Status.LANDING: TaskAction.LAND}.get(status)
    if status is Status.IN_PROGRESS and task.run:
        action = TaskAction.RUN
    elif status is Status.IN_PROGRESS and task.status is Status.PENDING and task.proves and not task.project:
        # An earlier claim's baseline must not be used for this claim if the report arrives first.
        return prepare_action_changes(tx, task, TaskAction.BASELINE) | {"failed_at_claim": False}
    return prepare_action_changes(tx, task, action)


def prepare_action_changes(tx: Transaction, task: Task, action: TaskAction | None) -> dict[str, Any]:
    tx.notify_topics(ACTIONS_TOPIC)
    if action and task.story_id:
        tx.notify_topics(STORY_ACTION_TOPIC)
    return {"pending_action": action, "generation": task.generation + 1}


def list_tasks_with_pipeline_action(tx: Transaction) -> list[Task]:
    return tx.fetch_rows(_TASKS_WITH_PIPELINE_ACTION)


def require_current_generation(tx: Transaction, task_id: int, generation: int) -> Task:
    """Return the task's current row. Raise StaleGenerationError unless it is still at `generation`."""
    task = records.get_task(tx, task_id)
    if task.generation != generation:
        raise StaleGenerationError
    return task


def finish_action(tx: Transaction, task: Task, /, **changes: Any) -> Task:
    """Clear a pending action that ends without changing the slice's status."""
    tx.notify_topics(get_task_topic(task.id))
    return records.update_task(tx, task, **prepare_action_changes(tx, task, None), **changes)


def request_agent(tx: Transaction, task: Task, role: AgentRole) -> bool:
    """Request an agent in `role` for `task`. Return False if no agent has that role."""
    if not registry.list_agents_with_role(tx.settings, role):
        return False
    if task.pending_action is not (action := TaskAction(role)):
        records.update_task(tx, task, pending_action=action, generation=task.generation + 1)
        tx.notify_topics(registry.AGENTS_TOPIC)
    return True


def request_correction(tx: Transaction, stopped_task: Task) -> bool:
    """Request one correction for a stopped front. A correction, or a slice that has had one, gets no other."""
    plan = tx.get_row(Plan, id=stopped_task.story_id)
    if not (plan and stopped_task.project and plan.location is PlanLocation.QUEUE and plan.fixes is None):
        return False
    return not tx.find_rows(Plan, fixes=stopped_task.id) and request_agent(tx, stopped_task, AgentRole.PLAN)


def list_tasks_awaiting_agent(tx: Transaction, role: AgentRole) -> list[Task]:
    return tx.fetch_rows(_TASKS_AWAITING_ROLE, action=role)


def finish_agent_request(tx: Transaction, task: Task) -> Task:
    tx.notify_topics(registry.AGENTS_TOPIC, get_task_topic(task.id))
    return records.update_task(tx, task, pending_action=None, generation=task.generation + 1)


def restart_agent_run(tx: Transaction, actor: Actor, task: Task) -> Task:
    """Stop any agent that is running on the edited `task`, so that it runs again with the new text."""
    if task.pending_action is TaskAction.COMPETE:
        for candidate in tx.find_rows(Attempt, task_id=task.id):
            if not candidate.ended_at:
                update_attempt(tx, AttemptRef.from_row(candidate), proof=None)
    elif all(run.ended_at for run in tx.find_rows(AgentRun, task_id=task.id, generation=task.generation)):
        return task
    stop_task_jobs(tx, actor, task.id)
    tx.notify_topics(registry.AGENTS_TOPIC, ACTIONS_TOPIC)
    return records.update_task(tx, task, generation=task.generation + 1)
