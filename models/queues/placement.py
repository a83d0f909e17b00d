"""A plan's location: the pool, a position in a queue, or the shelf.

A corrective plan is queued in front of the task that it fixes, and restarts that task after landing.
"""

from contextlib import suppress

from sqlalchemy import bindparam, func, select, update

from crewboard.models.core.enums import BOT_ACTOR, CLOSED_STATUSES, STOPPED_STATUSES, Actor, Role, TaskKind
from crewboard.models.core.errors import InvalidInputError, InvalidStatusError, MaxRetriesExceededError
from crewboard.models.members import members
from crewboard.models.members.members import require_role
from crewboard.models.messages import escalations
from crewboard.models.plans import gate
from crewboard.models.plans.records import PlanRow, find_story_plan, get_plan, list_queued_plans
from crewboard.models.plans.validation import PlanValidator, RepositoryFileIndex
from crewboard.models.queues import records, validation
from crewboard.models.store import Statement, Transaction
from crewboard.models.system import events
from crewboard.models.tables.plans import DEFAULT_QUEUE, PLAN, PlanLocation
from crewboard.models.tables.tasks import Task
from crewboard.models.tasks import blockers, lifecycle
from crewboard.models.tasks.records import get_task

_in_queue = (~PLAN.c.is_finalized, PLAN.c.queue == bindparam("queue_name"))
_LAST_POSITION = Statement[tuple[int | None]](select(func.max(PLAN.c.position)).where(*_in_queue))
_SHIFT_POSITIONS = Statement[None](
    update(PLAN)
    .where(*_in_queue, PLAN.c.position >= bindparam("first_position"))
    .values(position=PLAN.c.position + 1)
)


def place_plan(
    tx: Transaction, actor: Actor, plan: PlanRow, file_index: RepositoryFileIndex, *, requeue: bool = True
) -> None:
    """Put a valid plan in its queue or the pool. Shelve an invalid one, unless it is already queued.

    With `requeue`, a plan that had landed and has new work returns to the queue that it ran in.
    """
    require_role(actor, Role.ORCHESTRATOR, "plan or queue work")
    records.request_nudge(tx)
    if plan.status in CLOSED_STATUSES:
        return
    validation_result = PlanValidator(tx, file_index).validate_plan(plan)
    if plan.location is PlanLocation.QUEUE:
        # The plan keeps its position. It needs readmission if its paths may now be invalid or in conflict.
        if (
            validation_result.errors
            or validation_result.order_problems
            or records.get_plan_queue(tx, plan).non_blocking
        ):
            gate.update_plan(tx, plan.id, activated_at=None)
    elif validation_result.errors:
        gate.update_plan(tx, plan.id, location=PlanLocation.SHELF, is_finalized=False)
    elif plan.queue is None or (plan.location is PlanLocation.POOL and not requeue):
        gate.update_plan(tx, plan.id, location=PlanLocation.POOL, is_finalized=False)
    else:
        enqueue_plan(tx, actor, plan, plan.queue, _find_insert_position(tx, plan, plan.queue))


def find_corrected_plan(tx: Transaction, fixes: int | None) -> PlanRow | None:
    task = tx.get_row(Task, id=fixes)
    return find_story_plan(tx, task.story_id or task.id) if task else None


def move_plan(
    tx: Transaction,
    actor: Actor,
    plan: PlanRow,
    queue: str | None,
    position: int | None,
    file_index: RepositoryFileIndex,
) -> None:
    """Move `plan` to `position` in `queue`. A `position` of None means the back, and a `queue` of None the pool."""
    require_role(actor, Role.ORCHESTRATOR, "manage a queue")
    _require_open_plan(plan)
    if plan.location is not PlanLocation.QUEUE or queue is None:
        relocated_plan = plan._replace(queue=queue, location=PlanLocation.SHELF)
        if errors := PlanValidator(tx, file_index).validate_plan(relocated_plan).errors:
            raise InvalidInputError(
                f"Plan {plan.name} does not verify. {errors[0]}",
                f"Repair it with `plan edit {plan.name} FILE`.",
            )
    if queue is None:
        _move_out_of_queue(tx, actor, plan, PlanLocation.POOL, None)
    else:
        enqueue_plan(tx, actor, plan, queue, position)


def get_adjacent_position(
    plan: PlanRow, other: PlanRow, queue: str | None, *, behind: bool
) -> tuple[str | None, int]:
    """Return the queue and the position next to `other`, which must be in `queue` if that is given."""
    if other.id == plan.id:
        raise InvalidInputError(f"Plan {plan.name} cannot be moved next to itself.", "Name another plan.")
    if other.location is not PlanLocation.QUEUE or queue not in (None, other.queue):
        queue_description = f"the queue {queue}" if queue else "any queue"
        raise InvalidInputError(
            f"Plan {other.name} is not in {queue_description}.", "`queue list` shows where each plan is."
        )
    return other.queue, other.position + behind


def enqueue_plan(
    tx: Transaction, actor: Actor, plan: PlanRow, queue: str, position: int | None = None
) -> None:
    if position is None:
        position = (tx.fetch_scalar(_LAST_POSITION, queue_name=queue) or 0) + 1
    else:
        tx.execute_statement_returning(_SHIFT_POSITIONS, queue_name=queue, first_position=position)
    location_columns = {"location": PlanLocation.QUEUE, "queue": queue, "position": position}
    gate.update_plan(tx, plan.id, **location_columns, activated_at=None, is_finalized=False)
    validation.require_no_cycle(tx)
    events.record_event(tx, actor, "plan:queued", plan=plan.name, queue=queue)
    records.request_nudge(tx)


def dequeue_plan(tx: Transaction, actor: Actor, plan: PlanRow) -> None:
    """Move `plan` to the shelf. Its slices and their history remain, and active work runs to completion."""
    require_role(actor, Role.ORCHESTRATOR, "manage a queue")
    _require_open_plan(plan)
    if plan.location is not PlanLocation.QUEUE:
        raise InvalidStatusError(f"Plan {plan.name} is in no queue.", f"`cancel {plan.id}` cancels it.")
    _move_out_of_queue(tx, actor, plan, PlanLocation.SHELF, DEFAULT_QUEUE)


def resolve_correction_target(tx: Transaction, reference: str) -> Task:
    """Resolve `reference`: a task id, or a plan name for that plan's story."""
    is_number = reference.isdecimal() and len(reference) < 10
    task = get_task(tx, int(reference) if is_number else get_plan(tx, reference).id)
    if task.status in CLOSED_STATUSES:
        raise InvalidStatusError(*lifecycle.describe_invalid_status(task, "there is nothing to fix"))
    return task


def get_correction_queue(tx: Transaction, task: Task) -> str | None:
    """Return the queue for a correction of `task`: the task's queue, or None if the task is in the pool."""
    plan = find_corrected_plan(tx, task.id)
    return plan.queue if plan and plan.location is not PlanLocation.POOL else None


def refresh_target_escalations(tx: Transaction, target_task: Task) -> None:
    """Refresh the escalations of `target_task` so that they mention the correction."""
    for task in _list_target_slices(tx, target_task):
        if escalation := escalations.find_open_escalation(tx, escalations.format_task_subject(task.id)):
            escalations.refresh_notice(tx, escalation)


def restart_corrected_slices(tx: Transaction, correction: PlanRow) -> list[Task]:
    """Resume the stopped slices that `correction` fixes.

    The new attempts count as a grant by its author, so agents cannot correct each other indefinitely.
    """
    assert correction.fixes is not None, f"plan {correction.name} is not a correction"
    target_task = get_task(tx, correction.fixes)
    author = members.find_member(tx, correction.created_by)
    grantor = Actor(BOT_ACTOR.name, BOT_ACTOR.role, is_agent=author.is_agent if author else True)
    note = f"The correction {correction.name} has landed."
    restarted = []
    for task in _list_target_slices(tx, target_task):
        if task.status in STOPPED_STATUSES:
            with suppress(MaxRetriesExceededError):
                restarted.append(blockers.resume_slice(tx, grantor, task, note))
    return restarted


def _find_insert_position(tx: Transaction, plan: PlanRow, queue: str) -> int | None:
    """Return the position before the plan that `plan` corrects and before its dependents, or None for the back."""
    successor_ids = validation.find_transitive_dependents(tx, plan.id)
    if target_plan := find_corrected_plan(tx, plan.fixes):
        successor_ids.add(target_plan.id)
    queued = list_queued_plans(tx, queue) if successor_ids else []
    return next((other.position for other in queued if other.id in successor_ids), None)


def _move_out_of_queue(
    tx: Transaction, actor: Actor, plan: PlanRow, location: PlanLocation, queue: str | None
) -> None:
    gate.update_plan(tx, plan.id, location=location, queue=queue, activated_at=None, is_finalized=False)
    events.record_event(tx, actor, "plan:removed", plan=plan.name, location=location)
    records.request_nudge(tx)


def _require_open_plan(plan: PlanRow) -> None:
    if plan.status in CLOSED_STATUSES:
        raise InvalidStatusError(
            f"Plan {plan.name} is {plan.status}, so it has left its queue.",
            f"To give it more slices, `plan edit {plan.name} FILE`.",
        )


def _list_target_slices(tx: Transaction, target_task: Task) -> list[Task]:
    if target_task.kind is TaskKind.STORY:
        return tx.find_rows(Task, story_id=target_task.id)
    return [target_task]
