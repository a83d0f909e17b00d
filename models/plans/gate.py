"""The `held` flag, which blocks claims on a plan's slices. Each task stores it, so claims need no join."""

from sqlalchemy import bindparam, or_, update

from crewboard.models.core.errors import NotClaimableError
from crewboard.models.store import Statement, Transaction
from crewboard.models.tables.plans import Plan, PlanLocation, Queue
from crewboard.models.tables.tasks import TASK, Task
from crewboard.models.tasks import lifecycle

_UPDATE_HELD = Statement[None](
    update(TASK)
    .where(or_(TASK.c.id == bindparam("plan"), TASK.c.story_id == bindparam("plan")))
    .values(held=bindparam("is_held"))
)


def update_plan(tx: Transaction, plan_id: int, **changes: object) -> Plan:
    """Update a plan's row and synchronize its tasks' `held` flag. All plan updates must use this."""
    plan = tx.update_rows_returning(Plan, {"id": plan_id}, **changes)[0]
    is_held = plan.location is not PlanLocation.POOL and plan.activated_at is None
    tx.execute_statement_returning(_UPDATE_HELD, plan=plan.id, is_held=is_held)
    if not is_held:
        tx.notify_topics(lifecycle.WORK_AVAILABLE_TOPIC)
    return plan


def build_not_claimable_error(tx: Transaction, task: Task) -> NotClaimableError:
    """Return the error that explains why the held slice `task` cannot be claimed."""
    plan = tx.find_rows(Plan, id=task.story_id)[0]
    message_prefix = f"Task {task.id} belongs to the plan {plan.name}"
    if plan.location is PlanLocation.SHELF:
        return NotClaimableError(
            f"{message_prefix}, which is shelved.",
            f"An orchestrator can `plan validate {plan.name}` to take it off the shelf.",
        )
    enabled_at = tx.find_rows(Queue, name=plan.queue)[0].enabled_at
    return NotClaimableError(
        f"{message_prefix}, which waits in the queue {plan.queue}.",
        f"`queue validate {plan.queue}` says what is ahead of it."
        if enabled_at
        else f"An orchestrator can start that with `queue run {plan.queue}`.",
    )
