"""Operations that define work: add, edit, split, accept and assign tasks, with recurrences and competitions."""

from datetime import datetime
from typing import Annotated, Any

from pydantic import BeforeValidator, WithJsonSchema

from crewboard.bot.operations.framework import (
    Arg,
    ChatPosition,
    OperationCall,
    OperationRequest,
    Params,
    operation,
)
from crewboard.bot.operations.project_options import (
    CheckParams,
    ProjectOption,
    needs_location_check,
    require_usable_location,
)
from crewboard.bot.operations.shared_parameters import (
    MAX_CHOICES,
    MAX_PAGE_SIZE,
    Paged,
    PagingParams,
    PriorityChoice,
    build_member_arg,
    build_task_arg,
    build_task_choices,
)
from crewboard.models.agents import competitions
from crewboard.models.core.datetimes import parse_timestamp
from crewboard.models.core.enums import PassName, Priority, Role, Status, TaskKind
from crewboard.models.core.errors import InputChoice, InvalidInputError, MissingInputError
from crewboard.models.core.field_types import (
    DedentedText,
    DelimitedList,
    Name,
    NonEmptyText,
    Page,
    Tag,
    TaskId,
    Text,
    Title,
    UniqueList,
    make_id_parser,
)
from crewboard.models.plans import sync
from crewboard.models.plans.schema import QueueName
from crewboard.models.queues import placement
from crewboard.models.queues.records import resolve_queue_name
from crewboard.models.system import pass_runs, projects
from crewboard.models.tables.system import PassRun
from crewboard.models.tasks import claims, details, edits, leases, recurrences, stories
from crewboard.models.tasks.queries import TaskFilter, get_task_page
from crewboard.models.tasks.records import get_task
from crewboard.models.tasks.views import RecurrenceView, TaskBrief, TaskDetail, TaskView

_CLEAR_KEYWORD = "none"

_PRIORITY_ARG = Arg("Its priority", short="-p")
_TAG_ARG = Arg("A label to filter by")
_DUE_ARG = Arg("When it is due: 2027-03-14, tomorrow, fri 17:00, 3d", metavar="WHEN", free_text=True)
_EVERY_ARG = Arg(
    "Add it now, and again at these times: mon 09:00, daily 7am, weekdays 09:00, 12h, a cron line",
    metavar="WHEN",
    free_text=True,
)
_ACCEPTANCE_ARG = Arg("How to tell that it is done", free_text=True)
_AFTER_ARG = Arg("A task that must complete first", metavar="ID")

_Clearable = BeforeValidator(
    lambda value: [] if str(value).lower() in (_CLEAR_KEYWORD, str([_CLEAR_KEYWORD])) else value
)

RecurrenceId = Annotated[
    int, BeforeValidator(make_id_parser("a recurring task", "r")), WithJsonSchema({"type": "string"})
]


class AddSliceParams(CheckParams):
    title: Annotated[
        Title,
        Arg("What to do, in a line", positional=True, chat=ChatPosition.LINE, question="What is to be done?"),
    ]
    plan: Annotated[Text, Arg("How to do it, step by step", chat=ChatPosition.BODY)] = ""
    acceptance: Annotated[Text, _ACCEPTANCE_ARG] = ""
    story: Annotated[TaskId | None, Arg("The story that it belongs to", metavar="ID")] = None
    after: Annotated[DelimitedList[TaskId], _AFTER_ARG] = []
    priority: Annotated[PriorityChoice | None, _PRIORITY_ARG] = None
    tag: Annotated[DelimitedList[Tag], _TAG_ARG] = []
    due: Annotated[Title | None, _DUE_ARG] = None
    every: Annotated[Title | None, _EVERY_ARG] = None


@operation("add", "POST /api/tasks", role=Role.WORKER)
def add_slice(call: OperationCall, params: AddSliceParams) -> TaskBrief:
    """Add a slice: one piece of work for one worker.

    What a worker adds is a proposal until an orchestrator accepts it.
    """
    task = edits.add_slice(
        call.tx,
        call.actor,
        params.title,
        story_id=params.story,
        after=params.after,
        priority=params.priority,
        plan=params.plan,
        acceptance=params.acceptance,
        tags=params.tag,
        due=_parse_due_date(call, params.due),
        **params.to_check_columns(call.tx.settings),
    )
    if params.every:
        recurrences.start_recurrence(call.tx, call.actor, task, params.every)
    is_linked = params.every or params.after or params.story
    return details.build_task_brief(call.tx, task) if is_linked else details.build_new_task_brief(task)


class AddStoryParams(Params):
    title: Annotated[
        Title,
        Arg(
            "The intent, in a line",
            positional=True,
            chat=ChatPosition.LINE,
            question="What is the story? Give a title, and list its steps on the lines below.",
        ),
    ]
    body: Annotated[
        DedentedText, Arg("The details. Each item of a list becomes a slice", chat=ChatPosition.BODY)
    ] = ""
    priority: Annotated[PriorityChoice, _PRIORITY_ARG] = Priority.NORMAL
    tag: Annotated[DelimitedList[Tag], _TAG_ARG] = []
    due: Annotated[Title | None, _DUE_ARG] = None
    project: ProjectOption = None
    queue: Annotated[
        QueueName | None, Arg("The queue that its slices wait in, instead of the pool", metavar="Q")
    ] = None
    now: Annotated[bool, Arg("Split it now, not in the morning")] = False


@operation("story", "POST /api/stories", role=Role.WORKER)
def add_story(call: OperationCall, params: AddStoryParams) -> TaskDetail:
    """Add a story, for the morning pass to split into slices."""
    stories.validate_outline_size(params.body)
    task = edits.add_story(
        call.tx,
        call.actor,
        params.title,
        params.priority,
        plan=params.body,
        tags=params.tag,
        due=_parse_due_date(call, params.due),
        project=projects.resolve_project_name(call.tx.settings, params.project),
    )
    if params.queue and (queue := resolve_queue_name(call.tx, params.queue)):
        plan = sync.convert_story_to_plan(call.tx, call.actor, task, queue)
        placement.enqueue_plan(call.tx, call.actor, plan, queue)
        task = get_task(call.tx, task.id)
    if params.now:
        stories.request_immediate_split(call.tx, call.actor, task.id)
    return details.build_task_detail(call.tx, task)


def _list_unsplit_story_choices(call: OperationCall) -> list[InputChoice]:
    pending_stories = get_task_page(
        call.tx, TaskFilter([Status.PENDING], TaskKind.STORY), MAX_PAGE_SIZE
    ).items
    return build_task_choices([story for story in pending_stories if not story.slices_total][:MAX_CHOICES])


class SplitStoryParams(Params):
    id: Annotated[
        TaskId,
        Arg(
            "The story's number",
            positional=True,
            question="Which story?",
            list_choices=_list_unsplit_story_choices,
        ),
    ]


@operation("split", "POST /api/tasks/{id}/split", role=Role.ORCHESTRATOR)
def split_story(call: OperationCall, params: SplitStoryParams) -> TaskDetail:
    """Split a waiting story into slices now."""
    return details.build_task_detail(call.tx, stories.request_immediate_split(call.tx, call.actor, params.id))


async def _wait_until_split(
    request: OperationRequest[Any, TaskDetail], task: TaskDetail | None
) -> TaskDetail:
    assert task

    def read_story(call: OperationCall) -> tuple[bool, TaskDetail]:
        is_finished = all(
            run.finished_at for run in call.tx.find_rows(PassRun, name=PassName.MORNING, story_id=task.id)
        )
        return is_finished, details.build_task_detail(call.tx, get_task(call.tx, task.id))

    _, story = await request.wait_until([pass_runs.PASS_FINISHED_TOPIC], read_story, lambda latest: latest[0])
    return story


add_story.register_wait_step(condition=lambda request, _: request.params.now)(_wait_until_split)
split_story.register_wait_step(condition=lambda request, _: True)(_wait_until_split)


class EditTaskParams(CheckParams):
    id: Annotated[TaskId, build_task_arg("Which task?", TaskFilter())]
    title: Annotated[Title | None, Arg("Its new title", free_text=True)] = None
    plan: Annotated[DedentedText | None, Arg("Its new plan, or a story's new body", free_text=True)] = None
    acceptance: Annotated[Text | None, _ACCEPTANCE_ARG] = None
    after: Annotated[DelimitedList[TaskId] | None, _Clearable, _AFTER_ARG] = None
    priority: Annotated[PriorityChoice | None, _PRIORITY_ARG] = None
    tag: Annotated[DelimitedList[Tag] | None, _Clearable, _TAG_ARG] = None
    due: Annotated[Title | None, _DUE_ARG] = None


@operation("edit", "PATCH /api/tasks/{id}", "POST /api/tasks/{id}/edit", role=Role.WORKER)
def edit_task(call: OperationCall, params: EditTaskParams) -> TaskBrief:
    """Change a task.

    Each option replaces what was there; "none" clears one. A change to what a slice asks for
    grants it fresh attempts, and restarts it if it was blocked. A worker can edit only their own proposals.
    """
    changes = params.model_dump(exclude_unset=True, exclude={"id"})
    changes |= params.to_check_columns(call.tx.settings)
    if not changes:
        task = get_task(call.tx, params.id)
        raise MissingInputError(
            "No field to change was given.",
            f"For example, `edit {task.id} --priority high`.",
            question="What should change? Write lines such as “priority: high”, “title: …” or “plan: …”.",
        )
    if "tag" in changes:
        changes["tags"] = changes.pop("tag")
    if "due" in changes:
        changes["due"] = _parse_due_date(call, params.due)
    task = edits.edit_task(call.tx, call.actor, params.id, **changes)
    if task.kind is TaskKind.STORY and params.plan:
        stories.validate_outline_size(params.plan)
    return details.build_task_brief(call.tx, leases.renew_lease_if_held(call.tx, call.actor, task))


for _task_operation in (add_slice, add_story, edit_task):
    _task_operation.register_prepare_step(require_usable_location, condition=needs_location_check)


class AcceptParams(Params):
    id: Annotated[TaskId, build_task_arg("Which proposal?", TaskFilter([Status.PROPOSED]))]


@operation("accept", "POST /api/tasks/{id}/accept", role=Role.ORCHESTRATOR)
def accept_proposal(call: OperationCall, params: AcceptParams) -> TaskView:
    """Accept a proposal, so that it can be worked on."""
    return TaskView.from_row(edits.accept_task(call.tx, call.actor, params.id))


class AssignParams(Params):
    id: Annotated[
        TaskId,
        build_task_arg("Which slice?", TaskFilter([Status.PENDING], TaskKind.SLICE), "The slice's number"),
    ]
    name: Annotated[Name, build_member_arg("For whom?")]


@operation("assign", "POST /api/tasks/{id}/assign", role=Role.ORCHESTRATOR)
def assign_slice(call: OperationCall, params: AssignParams) -> TaskView:
    """Reserve a slice for a member, who is notified and must still claim it."""
    return TaskView.from_row(claims.reserve_slice(call.tx, call.actor, params.id, params.name))


@operation("recurring list", "GET /api/recurring", role=Role.WORKER)
def list_recurrences(call: OperationCall, params: PagingParams) -> Paged[RecurrenceView]:
    """List the recurring tasks, and when each is next due."""
    rows = recurrences.list_active_recurrences(call.tx)

    def read_page(limit: int, offset: int) -> Page[RecurrenceView]:
        items = [recurrences.build_recurrence_view(call.tx, row) for row in rows[offset : offset + limit]]
        return Page[RecurrenceView](items=items, total=len(rows))

    return params.fetch_page(call, Paged[RecurrenceView], read_page)


def _list_recurrence_choices(call: OperationCall) -> list[InputChoice]:
    return [
        InputChoice(f"r{row.id} {get_task(call.tx, row.task_id).title}", {"id": f"r{row.id}"})
        for row in recurrences.list_active_recurrences(call.tx)[:MAX_CHOICES]
    ]


class StopRecurrenceParams(Params):
    id: Annotated[
        RecurrenceId,
        Arg(
            "Its number, such as r3",
            positional=True,
            question="Stop which one?",
            list_choices=_list_recurrence_choices,
        ),
    ]


@operation("recurring stop", "POST /api/recurring/{id}/stop", role=Role.ORCHESTRATOR)
def stop_recurrence(call: OperationCall, params: StopRecurrenceParams) -> RecurrenceView:
    """Stop a task from recurring. Its latest slice stays as it is."""
    recurrence = recurrences.stop_recurrence(call.tx, call.actor, params.id)
    return recurrences.build_recurrence_view(call.tx, recurrence)


class CompeteParams(Params):
    id: Annotated[
        TaskId,
        build_task_arg(
            "Which slice?",
            TaskFilter([Status.PENDING, Status.IN_PROGRESS, Status.BLOCKED], TaskKind.SLICE),
            "The slice's number",
        ),
    ]
    plan: Annotated[UniqueList[NonEmptyText], Arg("An approach. Give two or more", free_text=True)] = []


@operation("compete", "POST /api/tasks/{id}/compete", role=Role.ORCHESTRATOR)
def start_competition(call: OperationCall, params: CompeteParams) -> TaskBrief:
    """Have agents try several approaches to a slice, and keep the best.

    A candidate must pass every check, with no high or critical finding. The rest rank by fewest findings,
    lowest cost, least time and then the order given. If one of the bot's workers has the slice, it is stopped.
    """
    task = competitions.start_competition(call.tx, call.actor, params.id, params.plan)
    return details.build_task_brief(call.tx, task)


def _parse_due_date(call: OperationCall, text: str | None) -> datetime | None:
    if not text or text.lower() == _CLEAR_KEYWORD:
        return None
    try:
        return parse_timestamp(text, call.tx.now, call.tx.settings.timezone)
    except ValueError as error:
        raise InvalidInputError(
            f"Bad due: {error}.", "In a date, put the year first, so that it is unambiguous."
        ) from None
