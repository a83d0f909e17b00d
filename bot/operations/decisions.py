"""An orchestrator's decisions: verify, retry, cancel or reopen a task, and answer an escalation."""

from typing import Annotated, Self

from pydantic import model_validator

from crewboard.bot.operations.claims import AttemptNumber
from crewboard.bot.operations.framework import Arg, ChatPosition, OperationCall, Params, operation
from crewboard.bot.operations.project_options import CommitOption, receive_commit
from crewboard.bot.operations.shared_parameters import (
    MAX_CHOICES,
    Count,
    Paged,
    PagingParams,
    StatusChoice,
    build_task_arg,
)
from crewboard.models.core.enums import CLOSED_STATUSES, STOPPED_STATUSES, Role, Status, TaskKind
from crewboard.models.core.errors import InputChoice, InvalidInputError, InvalidStatusError, MissingInputError
from crewboard.models.core.field_types import DedentedText, EscalationId, TaskId, Text
from crewboard.models.messages import escalations
from crewboard.models.messages.escalations import EscalationView
from crewboard.models.tables.tasks import Task
from crewboard.models.tasks import answers, blockers, details, edits, lifecycle, review_requests, verdicts
from crewboard.models.tasks.queries import TaskFilter
from crewboard.models.tasks.records import get_slice, get_task
from crewboard.models.tasks.views import TaskBrief, TaskView
from crewboard.models.verification import outcomes

_MAX_EVIDENCE_LENGTH = 1500


class VerifyParams(Params):
    id: Annotated[TaskId, build_task_arg("Which slice?", TaskFilter([Status.REVIEW]), "The slice's number")]
    approve: Annotated[bool | None, Arg("The work is done")] = None
    reject: Annotated[bool, Arg("Send it back to its assignee")] = False
    note: Annotated[
        Text, Arg("What you checked, or the gap. A rejection needs one", chat=ChatPosition.REST)
    ] = ""
    override: Annotated[bool, Arg("Approve your own work: for a sole owner", in_tools=False)] = False
    attempt: AttemptNumber = None

    @model_validator(mode="after")
    def validate_single_verdict(self) -> Self:
        if self.is_approval and self.is_rejection:
            raise ValueError("approve and reject cannot both be set")
        return self

    @property
    def is_approval(self) -> bool:
        return bool(self.approve or self.override)

    @property
    def is_rejection(self) -> bool:
        return self.reject or self.approve is False


@operation("verify", "POST /api/tasks/{id}/verify", role=Role.ORCHESTRATOR)
def verify_slice(call: OperationCall, params: VerifyParams) -> TaskBrief:
    """Approve or reject reported work.

    Check that the evidence is real. Nobody approves a slice that they have held.
    """
    tx, actor = call.tx, call.actor
    note = params.note or None
    task = verdicts.get_slice_in_review(tx, params.id, params.attempt)
    if params.override:
        task = verdicts.approve_with_override(tx, actor, task, note, confirmed=call.confirmed)
    elif params.is_approval:
        task = verdicts.approve_slice(tx, actor, task, note)
    elif params.is_rejection and note:
        task = verdicts.reject_slice(tx, actor, task, note)
    else:
        raise _build_incomplete_verdict_error(call, task, params)
    return details.build_task_brief(tx, task)


class RetrySliceParams(Params):
    id: Annotated[
        TaskId,
        build_task_arg("Which slice?", TaskFilter(STOPPED_STATUSES, TaskKind.SLICE), "The slice's number"),
    ]
    commit: CommitOption = None


@operation("retry", "POST /api/tasks/{id}/retry", role=Role.ORCHESTRATOR)
def retry_slice(call: OperationCall, params: RetrySliceParams) -> TaskView:
    """Restart a stopped slice where it stopped, with fresh attempts.

    With a commit, such as a conflict that you have resolved, it goes straight to its checks and review.
    """
    if params.commit:
        task = get_slice(call.tx, params.id)
        return TaskView.from_row(outcomes.submit_resolution(call.tx, call.actor, task, params.commit))
    return TaskView.from_row(blockers.retry_slice(call.tx, call.actor, params.id))


retry_slice.register_prepare_step(receive_commit, condition=lambda request: request.params.commit)


class CancelTaskParams(Params):
    id: Annotated[TaskId, build_task_arg("Cancel which task?", TaskFilter())]
    reason: Annotated[Text, Arg("Why", chat=ChatPosition.REST)] = ""
    if_status: Annotated[StatusChoice | None, Arg("Fail unless it still has this status")] = None


@operation("cancel", "POST /api/tasks/{id}/cancel", role=Role.ORCHESTRATOR, destructive=True)
def cancel_task(call: OperationCall, params: CancelTaskParams) -> TaskView:
    """Cancel a slice, or a story with its open slices."""
    if params.if_status and (task := get_task(call.tx, params.id)).status is not params.if_status:
        message, _ = lifecycle.describe_invalid_status(task, "it was not cancelled")
        raise InvalidStatusError(
            message, f"See `show {task.id}`. To cancel it anyway, use `cancel {task.id}`."
        )
    return TaskView.from_row(edits.cancel_task(call.tx, call.actor, params.id, params.reason or None))


class ReopenTaskParams(Params):
    id: Annotated[TaskId, build_task_arg("Reopen which task?", TaskFilter(CLOSED_STATUSES))]


@operation("reopen", "POST /api/tasks/{id}/reopen", role=Role.ORCHESTRATOR)
def reopen_task(call: OperationCall, params: ReopenTaskParams) -> TaskView:
    """Put a completed or cancelled task back on the board."""
    return TaskView.from_row(edits.reopen_task(call.tx, call.actor, params.id))


def _list_escalation_choices(call: OperationCall) -> list[InputChoice]:
    items = escalations.list_open_escalations(call.tx, MAX_CHOICES).items
    return [InputChoice(f"{item.id} {item.title or item.text}", {"id": item.id}) for item in items]


OpenEscalationId = Annotated[
    EscalationId,
    Arg(
        "The escalation, such as e12",
        positional=True,
        metavar="EID",
        question="Which one?",
        list_choices=_list_escalation_choices,
    ),
]


@operation("escalations", "GET /api/escalations", role=Role.WORKER)
def list_escalations(call: OperationCall, params: PagingParams) -> Paged[EscalationView]:
    """See what waits for a decision."""
    return params.fetch_page(
        call,
        Paged[EscalationView],
        lambda limit, offset: escalations.list_open_escalations(call.tx, limit, offset),
    )


class AnswerParams(Params):
    id: OpenEscalationId
    text: Annotated[DedentedText, Arg("Your decision", positional=True, chat=ChatPosition.REST)] = ""
    option: Annotated[Count | None, Arg("Choose this option instead, counting from 1", metavar="N")] = None


@operation("answer", "POST /api/escalations/{id}/answer", role=Role.ORCHESTRATOR)
def answer_escalation(call: OperationCall, params: AnswerParams) -> EscalationView:
    """Answer an escalation. The slice resumes, and its worker receives your answer."""
    escalation = escalations.get_open_escalation(call.tx, params.id)
    options = dict(enumerate(escalation.options, 1))
    if params.option and (params.text or params.option not in options):
        raise InvalidInputError(
            f"Give either an answer or one of the {len(options)} options of e{escalation.id}.",
            "`escalations` shows the options.",
        )
    text = options[params.option] if params.option else params.text
    if not text:
        raise MissingInputError(
            "The answer is missing.",
            f"Write `answer e{escalation.id} TEXT`.",
            question=f"What is your answer to e{escalation.id}?\n{escalation.text}",
            field="text",
            choices=[InputChoice(label, {"option": number}) for number, label in options.items()],
        )
    escalation = answers.answer_escalation(call.tx, call.actor, escalation, text)
    return escalations.build_escalation_view(call.tx, escalation)


class AckParams(Params):
    id: OpenEscalationId


@operation("ack", "POST /api/escalations/{id}/ack", role=Role.ORCHESTRATOR)
def acknowledge_escalation(call: OperationCall, params: AckParams) -> EscalationView:
    """Acknowledge an escalation, so that it is not raised again."""
    escalation = escalations.acknowledge_escalation(call.tx, call.actor, params.id)
    return escalations.build_escalation_view(call.tx, escalation)


def _build_incomplete_verdict_error(
    call: OperationCall, task: Task, params: VerifyParams
) -> MissingInputError:
    if params.is_rejection:
        return MissingInputError(
            "A rejection needs a note that names the gap.",
            f"Write `verify {task.id} --reject --note TEXT`.",
            question=f"What is the gap in #{task.id}? {task.assignee} will get your note.",
            field="note",
        )
    evidence = review_requests.build_review_view(call.tx, task).evidence[:_MAX_EVIDENCE_LENGTH]
    return MissingInputError(
        "The verdict is missing: approve or reject.",
        f"Write `verify {task.id} --approve` or `verify {task.id} --reject --note TEXT`.",
        question=f"Is #{task.id} done?\n{task.title}\n\n{task.assignee} reports: {evidence}",
        choices=[
            InputChoice(word.title(), {word: True, "attempt": task.attempt}) for word in ("approve", "reject")
        ],
    )
