"""Queues: ordered lists of plans, and the runs that execute them."""

from typing import Annotated

from pydantic import Field

from crewboard.bot.operations.framework import Arg, ChatPosition, NoParams, OperationCall, Params, operation
from crewboard.bot.operations.job_queries import create_watch_url
from crewboard.bot.operations.plans import FileIndexParams, build_plan_arg, load_file_index, make_queue_lister
from crewboard.models.core.enums import Role
from crewboard.models.core.errors import InputChoice, InvalidInputError, MissingInputError
from crewboard.models.core.field_types import DelimitedList, NonEmptyText, Page
from crewboard.models.jobs.records import format_job_id, get_job
from crewboard.models.messages import escalations
from crewboard.models.messages.escalations import EscalationView
from crewboard.models.plans.records import PlanRow, get_plan, list_queued_plans
from crewboard.models.plans.schema import PlanReference, QueueName
from crewboard.models.plans.validation import build_plan_view
from crewboard.models.plans.views import PlanView
from crewboard.models.queues import commands as queue_commands
from crewboard.models.queues import placement
from crewboard.models.queues import records as queue_records
from crewboard.models.queues import validation as queue_validation
from crewboard.models.queues.scheduler import QueueRunCard, advance_queues, build_run_card, start_run_card
from crewboard.models.queues.validation import QueueValidation
from crewboard.models.queues.views import QueueState, get_queue_state
from crewboard.models.store import Transaction
from crewboard.models.tables.plans import DEFAULT_QUEUE, Queue

RequiredQueueName = Annotated[
    QueueName,
    Arg(
        "The queue's name", positional=True, question="Which queue?", list_choices=make_queue_lister("queue")
    ),
]
OptionalQueueName = Annotated[QueueName | None, Arg("The queue; without it, all of them", positional=True)]


@operation("queue list", "GET /api/queues", role=Role.WORKER, aliases=("queues",))
def list_queues(call: OperationCall, params: NoParams) -> Page[QueueState]:
    """See each queue, with its plans in order."""
    return _build_state_page(call.tx, queue_records.list_queues(call.tx))


class CreateQueueParams(Params):
    queue: Annotated[QueueName, Arg("Its name", positional=True, question="What is the queue's name?")]


@operation("queue create", "POST /api/queues", role=Role.ORCHESTRATOR)
def create_queue(call: OperationCall, params: CreateQueueParams) -> QueueState:
    """Add a queue, for work that is independent of the others'."""
    return get_queue_state(call.tx, queue_records.create_queue(call.tx, call.actor, params.queue))


class DeleteQueueParams(Params):
    queue: RequiredQueueName


@operation("queue delete", "DELETE /api/queues/{queue}", role=Role.ORCHESTRATOR)
def delete_queue(call: OperationCall, params: DeleteQueueParams) -> QueueState:
    """Delete an empty queue."""
    queue = queue_records.get_queue(call.tx, params.queue)
    return get_queue_state(call.tx, queue_commands.pause_and_delete_queue(call.tx, call.actor, queue))


class RemovePlanParams(FileIndexParams):
    plan: Annotated[PlanReference, build_plan_arg("plan")]


class MovePlanParams(RemovePlanParams):
    to: Annotated[
        QueueName | None, Arg("The queue to put it at the back of; none is the pool", metavar="Q")
    ] = None
    front: Annotated[bool, Arg("Put it first")] = False
    before: Annotated[PlanReference | None, Arg("Put it just before this plan", metavar="PLAN")] = None
    after: Annotated[PlanReference | None, Arg("Put it just after this plan", metavar="PLAN")] = None


@operation("queue move", "POST /api/plans/{plan}/move", role=Role.ORCHESTRATOR)
def move_plan(call: OperationCall, params: MovePlanParams) -> PlanView:
    """Move a plan within its queue, or to another."""
    plan = get_plan(call.tx, params.plan)
    placement.move_plan(
        call.tx, call.actor, plan, *_resolve_destination(call, plan, params), params.file_index
    )
    advance_queues(call.tx, params.file_index)
    return build_plan_view(call.tx, plan.id, params.file_index)


@operation("queue remove", "POST /api/plans/{plan}/remove", role=Role.ORCHESTRATOR, destructive=True)
def remove_plan(call: OperationCall, params: RemovePlanParams) -> PlanView:
    """Take a plan out of its queue and shelve it. Its slices and their history are kept."""
    plan = get_plan(call.tx, params.plan)
    placement.dequeue_plan(call.tx, call.actor, plan)
    advance_queues(call.tx, params.file_index)
    return build_plan_view(call.tx, plan.id, params.file_index)


class ValidateQueuesParams(FileIndexParams):
    queue: OptionalQueueName = None


@operation("queue validate", "GET /api/queues/{queue}/validate", "GET /api/queues/validate", role=Role.WORKER)
def validate_queues(call: OperationCall, params: ValidateQueuesParams) -> QueueValidation:
    """See whether queues can run, what blocks them, and what to do next. It changes nothing."""
    return queue_validation.validate_queues(call.tx, _select_queues(call.tx, params.queue), params.file_index)


class RunQueuesParams(FileIndexParams):
    queue: Annotated[DelimitedList[QueueName], Arg("The queues; without any, default", positional=True)] = []
    all: Annotated[bool, Arg("Run every queue that no note has parked")] = False
    non_blocking: Annotated[
        bool, Arg("Continue past a stopped plan with the plans that do not depend on it")
    ] = False
    parallel_run: Annotated[
        int,
        Field(ge=1, le=queue_commands.MAX_PARALLEL_PLANS),
        Arg("Run this many independent plans at once; needs --non-blocking", metavar="N"),
    ] = 1


@operation("queue run", "POST /api/queues/run", role=Role.ORCHESTRATOR)
def run_queues(call: OperationCall, params: RunQueuesParams) -> QueueRunCard:
    """Run queues, and keep them running until they are paused.

    Each run is a job to watch. Errored slices are tried again; blocked and unmerged ones are not.
    """
    if params.all and params.queue:
        raise InvalidInputError(
            "Give either the queues' names or the option all.", "`queue list` shows the queues."
        )
    if params.all:
        names = [queue.name for queue in queue_records.list_queues(call.tx)]
    else:
        names = params.queue or [DEFAULT_QUEUE]
    job_ids = queue_commands.run_queues(
        call.tx,
        call.actor,
        queue_commands.list_unparked_queues(call.tx) if params.all else names,
        params.file_index,
        non_blocking=params.non_blocking,
        parallel_run=params.parallel_run,
    )
    result = start_run_card(call.tx, names, as_reply=call.chat_address is not None)
    for queue in result.runs:
        if queue.name in job_ids:
            queue.job_id = format_job_id(job_ids[queue.name])
            queue.watch_url = create_watch_url(call, get_job(call.tx, job_ids[queue.name]))
    return result


class NudgeQueuesParams(FileIndexParams):
    queue: Annotated[QueueName | None, Arg("The queue; by default, all with plans", positional=True)] = None


@operation("nudge", "POST /api/queues/{queue}/nudge", "POST /api/queues/nudge", role=Role.ORCHESTRATOR)
def nudge_queues(call: OperationCall, params: NudgeQueuesParams) -> QueueRunCard:
    """Validate queues, and run those that are ready, with their previous options."""
    tx = call.tx
    if params.queue:
        names = [params.queue]
    else:
        names = [name for name in queue_commands.list_unparked_queues(tx) if list_queued_plans(tx, name)]
    if not names:
        return build_run_card(tx, queue_records.list_queues(tx))
    queue_commands.nudge_queues(tx, call.actor, names, params.file_index)
    return start_run_card(tx, names, as_reply=call.chat_address is not None)


class PauseQueuesParams(Params):
    queue: OptionalQueueName = None


@operation("queue pause", "POST /api/queues/{queue}/pause", "POST /api/queues/pause", role=Role.ORCHESTRATOR)
def pause_queues(call: OperationCall, params: PauseQueuesParams) -> Page[QueueState]:
    """Pause a queue. Active slices run to completion, and no more start."""
    queues = _select_queues(call.tx, params.queue)
    return _build_state_page(
        call.tx, [queue_commands.pause_queue(call.tx, call.actor, queue) for queue in queues]
    )


class EscalateQueueParams(Params):
    queue: RequiredQueueName
    text: Annotated[
        NonEmptyText,
        Arg(
            "What you tried, and the decision needed",
            positional=True,
            chat=ChatPosition.REST,
            question="What is your note?",
        ),
    ]


@operation("escalate", "POST /api/queues/{queue}/escalate", role=Role.ORCHESTRATOR)
def escalate_queue(call: OperationCall, params: EscalateQueueParams) -> EscalationView:
    """Park a queue with a note for a person. The answer restarts it."""
    queue = queue_records.get_queue(call.tx, params.queue)
    escalation = queue_commands.park_queue(call.tx, call.actor, queue, params.text)
    return escalations.build_escalation_view(call.tx, escalation)


move_plan.register_prepare_step(load_file_index)
remove_plan.register_prepare_step(load_file_index)
validate_queues.register_prepare_step(load_file_index)
run_queues.register_prepare_step(load_file_index)
nudge_queues.register_prepare_step(load_file_index)


def _select_queues(tx: Transaction, name: str | None) -> list[Queue]:
    return [queue_records.get_queue(tx, name)] if name else queue_records.list_queues(tx)


def _build_state_page(tx: Transaction, queues: list[Queue]) -> Page[QueueState]:
    return Page[QueueState](items=[get_queue_state(tx, queue) for queue in queues], total=len(queues))


def _resolve_destination(
    call: OperationCall, plan: PlanRow, params: MovePlanParams
) -> tuple[str | None, int | None]:
    tx = call.tx
    usage = "`help queue move` shows the usage."
    if params.front + bool(params.before) + bool(params.after) > 1:
        raise InvalidInputError("Give only one of the options front, before and after.", usage)
    if anchor_plan := params.before or params.after:
        return placement.get_adjacent_position(
            plan, get_plan(tx, anchor_plan), params.to, behind=bool(params.after)
        )
    if not (params.to or params.front):
        choices = [
            InputChoice("To the front", {"front": True}),
            *make_queue_lister("to", "To the back of {}")(call),
        ]
        raise MissingInputError(
            "The destination is missing.", usage, question=f"Where to, for {plan.name}?", choices=choices
        )
    queue = queue_records.resolve_queue_name(tx, params.to or plan.queue or DEFAULT_QUEUE)
    return queue, 0 if params.front else None
