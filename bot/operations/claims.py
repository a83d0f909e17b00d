"""Operations that a worker uses on a slice."""

from contextlib import suppress
from typing import Annotated

from pydantic import Field

from crewboard.bot.operations.framework import (
    Arg,
    ChatPosition,
    OperationCall,
    OperationRequest,
    Params,
    operation,
)
from crewboard.bot.operations.project_options import (
    CommitOption,
    ProjectFilter,
    receive_commit,
    resolve_project_filter,
)
from crewboard.bot.operations.shared_parameters import (
    MAX_CHOICES,
    Count,
    WaitDuration,
    build_task_arg,
    build_task_choices,
)
from crewboard.models.agents import dispatch
from crewboard.models.core.datetimes import format_duration
from crewboard.models.core.enums import CLOSED_STATUSES, Role, Status, TaskAction, TaskKind
from crewboard.models.core.errors import CrewboardError, MissingInputError, NotClaimableError
from crewboard.models.core.field_types import NonEmptyText, Tag, TaskId, Title, UniqueList
from crewboard.models.settings import Settings
from crewboard.models.system.events import get_task_topic
from crewboard.models.system.state import PAUSE_TOPIC, is_paused
from crewboard.models.tasks import blockers, claims, details, edits, leases, submissions
from crewboard.models.tasks.claims import ClaimFilter
from crewboard.models.tasks.queries import TaskFilter, get_task_page
from crewboard.models.tasks.records import get_slice, get_task
from crewboard.models.tasks.views import TaskBrief, TaskView

MAX_QUESTION_OPTIONS = 10
AttemptNumber = Annotated[Count | None, Arg("Fail unless this is the current attempt", metavar="N")]


def _build_held_filter(call: OperationCall) -> TaskFilter:
    return TaskFilter([Status.IN_PROGRESS], TaskKind.SLICE, member=call.actor.name)


def _build_releasable_filter(call: OperationCall) -> TaskFilter:
    if call.actor.can_orchestrate:
        return TaskFilter([Status.IN_PROGRESS], TaskKind.SLICE)
    return _build_held_filter(call)


HeldSliceId = Annotated[
    TaskId, build_task_arg("Which of your slices?", _build_held_filter, "The slice's number")
]


class ClaimParams(Params):
    id: Annotated[TaskId | None, Arg("The slice; without it, the best claimable one", positional=True)] = None
    wait: Annotated[WaitDuration | None, Arg("Wait this long for one", metavar="DURATION")] = None
    tag: Annotated[Tag | None, Arg("Only a slice with this tag")] = None
    project: ProjectFilter = None

    def to_claim_filter(self, settings: Settings, member: str) -> ClaimFilter:
        return ClaimFilter(member, self.id, self.tag, resolve_project_filter(settings, self.project))


@operation("claim", "POST /api/tasks/{id}/claim", "POST /api/tasks/claim", role=Role.WORKER)
def claim_slice(call: OperationCall, params: ClaimParams) -> TaskBrief | None:
    """Claim a slice to work on.

    The result has all that you need to start: the plan, the checks, the base, earlier verdicts and answers.
    """
    if call.chat_address and not params.model_fields_set:
        _prompt_for_slice(call)
    claim_filter = params.to_claim_filter(call.tx.settings, call.actor.name)
    if task := claims.claim_best_slice(call.tx, call.actor, claim_filter):
        return details.build_task_brief(call.tx, task)
    is_closed = params.id is not None and get_slice(call.tx, params.id).status in CLOSED_STATUSES
    if params.wait and not is_closed:
        return None
    raise claims.build_claim_error(call.tx, claim_filter)


@claim_slice.register_wait_step(condition=lambda request, task: task.project or task.pending_action)
async def wait_for_claim_ready(
    request: OperationRequest[ClaimParams, TaskBrief], claimed: TaskBrief | None
) -> TaskBrief:
    task = claimed or await _wait_for_slice(request)
    if task.pending_action:
        # The baseline must show that the `proves` checks fail before the worker can make them pass.
        task = await _wait_for_baseline(request, task.id)
    # The claim stands even if git fails here. A broken repository produces an error at report time.
    with suppress(CrewboardError):
        if task.project:
            repository = request.services.repositories.get_repository(task.project)
            repository_fields = {
                "base": await repository.get_tip(),
                "branch": await repository.get_branch(),
                "repo": str(repository.path),
                "check": repository.settings.check,
            }
            return task.model_copy(update=repository_fields)
    return task


class ReportParams(Params):
    id: HeldSliceId
    evidence: Annotated[
        NonEmptyText,
        Arg(
            "What you ran and saw",
            chat=ChatPosition.REST,
            question="What is the evidence? Give test output or numbers.",
        ),
    ]
    commit: CommitOption = None
    attempt: AttemptNumber = None
    wait: Annotated[WaitDuration | None, Arg("Wait this long for the verdict", metavar="DURATION")] = None


@operation("report", "POST /api/tasks/{id}/report", role=Role.WORKER, aliases=("done",))
def report_slice(call: OperationCall, params: ReportParams) -> TaskBrief:
    """Submit your work, with evidence, for someone else to verify."""
    task = submissions.submit_report(
        call.tx, call.actor, params.id, params.evidence, params.attempt, params.commit
    )
    return details.build_task_brief(call.tx, task)


report_slice.register_prepare_step(receive_commit, condition=lambda request: request.params.commit)


@report_slice.register_wait_step(condition=lambda request, _: request.params.wait)
async def wait_for_verdict(
    request: OperationRequest[ReportParams, TaskBrief], reported: TaskBrief | None
) -> TaskBrief:
    assert reported and request.params.wait

    def is_decided(task: TaskBrief) -> bool:
        will_be_retried = task.status is Status.ERRORED and task.expires_at
        undecided = task.status in (Status.REVIEW, Status.LANDING) or will_be_retried
        return task.attempt != reported.attempt or not undecided

    def read_task(call: OperationCall) -> TaskBrief:
        return details.build_task_brief(call.tx, get_task(call.tx, reported.id))

    return await request.wait_until([get_task_topic(reported.id)], read_task, is_decided, request.params.wait)


class UnclaimParams(Params):
    id: Annotated[TaskId, build_task_arg("Which slice?", _build_releasable_filter, "The slice's number")]
    reason: Annotated[
        NonEmptyText, Arg("What blocks the work", chat=ChatPosition.REST, question="What blocks the work?")
    ]


class UnclaimResult(TaskView):
    # True if the slice was taken from one of the bot's workers.
    agents_excluded: bool


@operation("unclaim", "POST /api/tasks/{id}/unclaim", role=Role.WORKER)
def unclaim_slice(call: OperationCall, params: UnclaimParams) -> UnclaimResult:
    """Release a slice, stating what blocks it."""
    task = leases.unclaim_slice(call.tx, call.actor, params.id, params.reason)
    return UnclaimResult.from_row(task, agents_excluded=dispatch.is_excluded_for_all_agents(call.tx, task))


class HeartbeatParams(Params):
    id: HeldSliceId


@operation("heartbeat", "POST /api/tasks/{id}/heartbeat", role=Role.WORKER, idempotent=True)
def renew_lease(call: OperationCall, params: HeartbeatParams) -> TaskView:
    """Renew your lease on a slice."""
    return TaskView.from_row(leases.renew_lease(call.tx, call.actor, params.id))


class AskParams(Params):
    id: HeldSliceId
    question: Annotated[
        NonEmptyText,
        Arg(
            "What you need decided",
            positional=True,
            chat=ChatPosition.REST,
            question="What is your question?",
        ),
    ]
    option: Annotated[
        UniqueList[Title],
        Field(max_length=MAX_QUESTION_OPTIONS),
        Arg("A likely answer, shown as a button", free_text=True),
    ] = []


@operation("ask", "POST /api/tasks/{id}/ask", role=Role.WORKER)
def ask_question(call: OperationCall, params: AskParams) -> TaskView:
    """Ask the team a question. The slice stays yours, and waits for the answer."""
    task = blockers.ask_question(call.tx, call.actor, params.id, params.question, params.option)
    return TaskView.from_row(task)


class CommentParams(Params):
    id: Annotated[TaskId, build_task_arg("Which task?", TaskFilter())]
    text: Annotated[
        NonEmptyText,
        Arg("The comment", positional=True, chat=ChatPosition.REST, question="What is your comment?"),
    ]


@operation("comment", "POST /api/tasks/{id}/comment", role=Role.WORKER)
def add_comment(call: OperationCall, params: CommentParams) -> TaskView:
    """Add a comment to a task."""
    task = leases.renew_lease_if_held(call.tx, call.actor, get_task(call.tx, params.id))
    edits.add_comment(call.tx, call.actor, task, params.text)
    return TaskView.from_row(task)


def _prompt_for_slice(call: OperationCall) -> None:
    """Prompt for a slice. In chat, a command without arguments may be an accidental menu selection."""
    claimable = get_task_page(
        call.tx, TaskFilter([Status.PENDING], claimable_by=call.actor.name), MAX_CHOICES
    )
    if claimable.items:
        raise MissingInputError(
            "The slice id is missing.",
            "`list --claimable` shows them.",
            question="Which slice?",
            choices=build_task_choices(claimable.items),
        )


async def _wait_for_baseline(request: OperationRequest[ClaimParams, TaskBrief], task_id: int) -> TaskBrief:
    def read_task(call: OperationCall) -> tuple[bool, TaskBrief]:
        task = get_task(call.tx, task_id)
        is_ready = task.pending_action is not TaskAction.BASELINE or is_paused(call.tx)
        return is_ready, details.build_task_brief(call.tx, task)

    topics = [get_task_topic(task_id), PAUSE_TOPIC]
    _, brief = await request.wait_until(topics, read_task, lambda latest: latest[0])
    return brief


async def _wait_for_slice(request: OperationRequest[ClaimParams, TaskBrief]) -> TaskBrief:
    claim_filter = request.params.to_claim_filter(request.services.settings, request.actor.name)
    timeout = request.params.wait
    assert timeout
    if task := await request.services.claim_waiters.wait_for_claim(
        claim_filter, timeout.total_seconds(), request.run_transaction
    ):
        return task
    error = await request.services.store.read(claims.build_claim_error, claim_filter)
    raise NotClaimableError(f"{error.message} Waited {format_duration(timeout)}.", error.hint)
