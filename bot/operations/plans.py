"""Operations on plans: stories whose slices, order and checks are defined in a file."""

import asyncio
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import PrivateAttr

from crewboard.bot.operations.framework import (
    Arg,
    ChatPosition,
    OperationCall,
    OperationRequest,
    Params,
    operation,
)
from crewboard.bot.operations.shared_parameters import MAX_CHOICES, Paged, PagingParams
from crewboard.models.core.enums import Role
from crewboard.models.core.errors import CrewboardError, InputChoice
from crewboard.models.core.field_types import Page, Text
from crewboard.models.plans import sync, validation
from crewboard.models.plans.records import PlanRow, get_plan, list_latest_plans, list_open_plans
from crewboard.models.plans.schema import PlanReference, PlanSpec, QueueName, parse_plan
from crewboard.models.plans.validation import PlanValidator, RepositoryFileIndex
from crewboard.models.plans.views import PlanReport, PlanView
from crewboard.models.queues import placement
from crewboard.models.queues.records import list_queues, resolve_queue_name
from crewboard.models.queues.scheduler import advance_queues
from crewboard.models.system import projects
from crewboard.models.tables.plans import DEFAULT_QUEUE
from crewboard.scheduler.git.file_index import read_file_index

PlanFile = Annotated[
    str | dict[str, Any],
    Arg(
        "The plan, as YAML or JSON; - is standard input",
        positional=True,
        chat=ChatPosition.FILE,
        question="What is the plan? Reply with its YAML or JSON, or with a file.",
    ),
]


class FileIndexParams(Params):
    """Parameters to which the prepare step `load_file_index` adds the files that plans are validated against."""

    _file_index: RepositoryFileIndex = PrivateAttr(default_factory=RepositoryFileIndex)

    @property
    def file_index(self) -> RepositoryFileIndex:
        return self._file_index


async def load_file_index[S: FileIndexParams](
    request: OperationRequest[S, Any], *extra_projects: str | None
) -> S:
    request.params._file_index = await read_file_index(
        request.services.store, request.services.repositories, extra_projects
    )
    return request.params


def build_plan_arg(field: str) -> Arg:
    def list_choices(call: OperationCall) -> list[InputChoice]:
        return [InputChoice(plan.name, {field: plan.name}) for plan in list_open_plans(call.tx)[:MAX_CHOICES]]

    return Arg("The plan's name", positional=True, question="Which plan?", list_choices=list_choices)


def make_queue_lister(field: str, label: str = "{}") -> Callable[[OperationCall], list[InputChoice]]:
    return lambda call: [
        InputChoice(label.format(queue.name), {field: queue.name}) for queue in list_queues(call.tx)
    ]


class PlanNameParams(FileIndexParams):
    name: Annotated[PlanReference, build_plan_arg("name")]


class _PlanFileParams(FileIndexParams):
    cwd: Annotated[
        Text,
        Arg(
            "The default working directory, if the plan has no project",
            metavar="DIR",
            directory=True,
            defaults_to_cwd=True,
        ),
    ] = ""
    _spec: PlanSpec = PrivateAttr()

    @property
    def spec(self) -> PlanSpec:
        return self._spec


class AddPlanParams(_PlanFileParams):
    file: PlanFile
    queue: Annotated[
        QueueName | None, Arg("The queue that it joins, instead of default; none is the pool", metavar="Q")
    ] = None
    fixes: Annotated[
        PlanReference | None,
        Arg("The stopped slice or plan that it corrects, and goes in front of", metavar="ID"),
    ] = None


@operation("plan add", "POST /api/plans", role=Role.ORCHESTRATOR)
def add_plan(call: OperationCall, params: AddPlanParams) -> PlanView:
    """Add a plan. It joins a queue if it verifies, and is shelved if not.

    A plan has the fields name, title, intent, project, cwd, priority and slices. A slice has key, title,
    plan, acceptance, after, reads, edits, creates, run, cwd, proves, keeps, protect, priority and tags.
    Only name, slices and each slice's title are required.
    """
    tx = call.tx
    fix_target = placement.resolve_correction_target(tx, params.fixes) if params.fixes else None
    if params.queue or not fix_target:
        queue = resolve_queue_name(tx, params.queue or DEFAULT_QUEUE)
    else:
        queue = placement.get_correction_queue(tx, fix_target)
    plan = sync.add_plan(
        tx, call.actor, params.spec, queue, fix_target.id if fix_target else None, params.cwd
    )
    view = _admit_plan(call, plan, params)
    if fix_target:
        placement.refresh_target_escalations(tx, fix_target)
    return view


class EditPlanParams(PlanNameParams, _PlanFileParams):
    file: PlanFile


@operation("plan edit", "PUT /api/plans/{name}", "POST /api/plans/{name}/edit", role=Role.ORCHESTRATOR)
def edit_plan(call: OperationCall, params: EditPlanParams) -> PlanView:
    """Update a plan from a file. Every attempt's evidence is kept.

    Slices are matched by key. A changed slice gets fresh attempts, and restarts if it was blocked. An open slice
    that the file omits is cancelled.
    """
    plan = sync.edit_plan(call.tx, call.actor, get_plan(call.tx, params.name), params.spec, params.cwd)
    return _admit_plan(call, plan, params)


@operation(
    "plan validate", "POST /api/plans/{name}/validate", role=Role.ORCHESTRATOR, tool_name="validate_plan"
)
def validate_plan(call: OperationCall, params: PlanNameParams) -> PlanView:
    """Check a plan against its repository. A shelved plan that verifies joins its queue."""
    return _admit_plan(call, get_plan(call.tx, params.name), params, requeue=False)


@operation("plan show", "GET /api/plans/{name}", role=Role.WORKER, tool_name="get_plan")
def show_plan(call: OperationCall, params: PlanNameParams) -> PlanView:
    """See a plan's slices in their order, each with its outcome."""
    return validation.build_plan_view(call.tx, get_plan(call.tx, params.name).id, params.file_index)


class ListPlansParams(PagingParams, FileIndexParams):
    all: Annotated[bool, Arg("Include those that have landed or were cancelled")] = False


@operation("plan list", "GET /api/plans", role=Role.WORKER, aliases=("plans",))
def list_plans(call: OperationCall, params: ListPlansParams) -> Paged[PlanReport]:
    """List the open plans, and where each waits."""
    tx, validator = call.tx, PlanValidator(call.tx, params.file_index)

    def read_page(limit: int, offset: int) -> Page[PlanReport]:
        if params.all:
            plans, total = list_latest_plans(tx, limit, offset)
        else:
            plans = sorted(list_open_plans(tx), key=lambda plan: (plan.location, plan.queue or ""))
            plans, total = plans[offset : offset + limit], len(plans)
        return Page[PlanReport](items=[validator.build_report(plan) for plan in plans], total=total)

    return params.fetch_page(call, Paged[PlanReport], read_page)


async def _parse_plan_file(request: OperationRequest[Any, PlanView]) -> Any:
    """Parse the plan file and index its repository.

    If the repository is unusable, the plan is rejected instead of shelved: no edit to its slices would help.
    """
    params = request.params
    spec = params._spec = await asyncio.to_thread(parse_plan, params.file)
    if spec.project or isinstance(params, AddPlanParams):
        project = projects.resolve_project_name(request.services.settings, spec.project)
    else:
        project = (await request.services.store.read(get_plan, params.name)).project
    await load_file_index(request, project)
    if project and isinstance(error := params.file_index.get_files(project), CrewboardError):
        raise error
    return params


add_plan.register_prepare_step(_parse_plan_file)
edit_plan.register_prepare_step(_parse_plan_file)
validate_plan.register_prepare_step(load_file_index)
show_plan.register_prepare_step(load_file_index)
list_plans.register_prepare_step(load_file_index)


def _admit_plan(
    call: OperationCall, plan: PlanRow, params: FileIndexParams, *, requeue: bool = True
) -> PlanView:
    placement.place_plan(call.tx, call.actor, plan, params.file_index, requeue=requeue)
    advance_queues(call.tx, params.file_index)
    return validation.build_plan_view(call.tx, plan.id, params.file_index)
