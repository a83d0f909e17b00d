"""Read-only operations on the board and its tasks."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from crewboard.bot.operations.framework import (
    Arg,
    ChatPosition,
    NoParams,
    OperationCall,
    OperationRequest,
    Params,
    operation,
)
from crewboard.bot.operations.project_options import ProjectFilter, resolve_project_filter
from crewboard.bot.operations.shared_parameters import (
    KindChoice,
    Paged,
    PagingParams,
    StatusChoice,
    build_task_arg,
)
from crewboard.models.core.enums import OPEN_STATUSES, Role, Status
from crewboard.models.core.field_types import DelimitedList, Tag, TaskId, Title
from crewboard.models.reports import board, digest
from crewboard.models.store import Transaction
from crewboard.models.tasks import details, leases
from crewboard.models.tasks.queries import TaskFilter, get_task_page
from crewboard.models.tasks.records import get_story, get_task
from crewboard.models.tasks.views import TaskDetail, TaskSummary


@operation("board", "GET /api/board", role=Role.WORKER, aliases=("list --board",))
def show_board(call: OperationCall, params: NoParams) -> board.Board:
    """See the whole board at a glance."""
    return board.build_board(call.tx)


def _normalize_status_names(statuses: object) -> object:
    """Accept "in progress" and "in review", which messages display, and "done" as status names."""
    if isinstance(statuses, list):
        return [_normalize_status_names(status) for status in statuses]
    if isinstance(statuses, str):
        return (
            statuses.lower()
            .replace("in progress", "in_progress")
            .replace("in review", "review")
            .replace("done", "completed")
        )
    return statuses


class ListTasksParams(PagingParams):
    claimable: Annotated[bool, Arg("Only what you could claim now")] = False
    mine: Annotated[bool, Arg("Only what you hold, or is reserved for you")] = False
    status: Annotated[
        DelimitedList[StatusChoice],
        BeforeValidator(_normalize_status_names),
        Arg("Only this status", short="-s"),
    ] = []
    all: Annotated[bool, Arg("Closed tasks too")] = False
    kind: Annotated[KindChoice | None, Arg("Only stories, or only slices")] = None
    story: Annotated[TaskId | None, Arg("Only this story's slices", metavar="ID")] = None
    project: ProjectFilter = None
    tag: Annotated[Tag | None, Arg("Only tasks with this tag")] = None
    search: Annotated[
        Title | None, Arg("Word prefixes to find in its text or comments", chat=ChatPosition.LINE)
    ] = None


@operation("list", "GET /api/tasks", role=Role.WORKER)
def list_tasks(call: OperationCall, params: ListTasksParams) -> Paged[TaskSummary]:
    """List or search the open tasks."""
    statuses = params.status or (tuple(Status) if params.all else OPEN_STATUSES)
    task_filter = TaskFilter(
        statuses=[status for status in statuses if status is Status.PENDING or not params.claimable],
        kind=params.kind,
        claimable_by=call.actor.name if params.claimable else None,
        member=call.actor.name if params.mine else None,
        story_id=None if params.story is None else get_story(call.tx, params.story).id,
        tag=params.tag,
        project=resolve_project_filter(call.tx.settings, params.project),
        search=params.search,
    )
    return params.fetch_page(
        call, Paged[TaskSummary], lambda limit, offset: get_task_page(call.tx, task_filter, limit, offset)
    )


class ShowTaskParams(Params):
    id: Annotated[TaskId, build_task_arg("Which task?", TaskFilter())]


@operation("show", "GET /api/tasks/{id}", role=Role.WORKER)
def show_task(call: OperationCall, params: ShowTaskParams) -> TaskDetail:
    """See a task with its plan, attempts and history."""
    return details.build_task_detail(call.tx, get_task(call.tx, params.id))


@show_task.register_wait_step(
    condition=lambda request, task: request.actor.is_agent and leases.is_lease_holder(request.actor, task)
)
async def renew_agent_lease(
    request: OperationRequest[ShowTaskParams, TaskDetail], _: TaskDetail | None
) -> TaskDetail:
    def renew_lease(tx: Transaction) -> TaskDetail:
        task = leases.renew_lease_if_held(tx, request.actor, get_task(tx, request.params.id))
        return details.build_task_detail(tx, task)

    return await request.services.store.write(renew_lease)


@operation("inbox", "GET /api/inbox", role=Role.WORKER)
def show_inbox(call: OperationCall, params: PagingParams) -> Paged[board.InboxItem]:
    """See what was rejected, reserved or answered for you.

    An item is removed when you act on its slice, or after two weeks.
    """
    return params.fetch_page(
        call,
        Paged[board.InboxItem],
        lambda limit, offset: board.list_inbox_items(call.tx, call.actor.name, limit, offset),
    )


@operation("digest", "GET /api/digest", role=Role.WORKER)
def show_digest(call: OperationCall, params: NoParams) -> digest.Digest:
    """Read the current digest."""
    return digest.build_digest(call.tx)


class HistoryParams(Params):
    days: Annotated[int, Field(ge=1, le=90), Arg("How many days, today included", metavar="N")] = 14


@operation("history", "GET /api/history", role=Role.WORKER)
def show_history(call: OperationCall, params: HistoryParams) -> board.History:
    """See what was completed and spent on each of the last 14 days."""
    return board.get_history(call.tx, params.days)
