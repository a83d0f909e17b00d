"""The task views shown to members."""

from datetime import datetime
from typing import Any

from crewboard.models.core.enums import AttemptOutcome, Priority, Status, TaskAction, TaskKind, VerdictBasis
from crewboard.models.core.field_types import View
from crewboard.models.verification.schema import Proof


class TaskReference(View):
    """The fields that a notification needs to identify a task. Kept small, since it is stored once per recipient."""

    id: int
    title: str
    status: Status
    basis: VerdictBasis | None


class TaskSummary(View):
    id: int
    kind: TaskKind
    title: str
    status: Status
    priority: Priority
    assignee: str | None
    reason: str | None
    commit: str | None
    story_id: int | None
    project: str | None
    tags: list[str]
    due: datetime | None
    reserved_for: str | None
    expires_at: datetime | None
    waiting_on: int
    held: bool
    pending_action: TaskAction | None
    cost_usd: float | None
    unpriced_runs: int
    attempt: int
    attempts_used: int
    basis: VerdictBasis | None
    slices_done: int
    slices_total: int
    created_by: str
    created_at: datetime
    status_since: datetime


class TaskView(TaskSummary):
    plan: str
    acceptance: str
    proves: list[str]
    keeps: list[str]
    protect: list[str]
    run: str | None
    cwd: str | None


class AttemptView(View):
    number: int
    worker: str
    started_at: datetime
    reported_at: datetime | None
    ended_at: datetime | None
    evidence: str | None
    commit: str | None
    outcome: AttemptOutcome | None
    ended_by: str | None
    basis: VerdictBasis | None
    note: str | None
    proof: Proof | None
    cost_usd: float | None
    unpriced_runs: int
    seconds: float | None
    approach: str | None


class EventView(View):
    id: int
    at: datetime
    type: str
    actor: str
    text: str | None
    data: dict[str, Any] | None


class CommentView(View):
    at: datetime
    actor: str
    text: str


class AnswerView(CommentView):
    question: str


class RecurrenceView(View):
    id: str
    every: str
    # None once the recurrence is stopped.
    next_at: datetime | None
    # The latest slice.
    task: TaskSummary
    created_count: int
    skipped: int
    created_by: str


class TaskBrief(TaskView):
    """A task with everything that a worker needs to start."""

    after: list[int]
    story: TaskView | None
    attempts: list[AttemptView]
    answers: list[AnswerView]
    comments: list[CommentView]
    # Set for the latest slice of a recurring task.
    recurrence: RecurrenceView | None = None
    # Set by a claim on a slice with a project: start from `base`, which is the tip of `branch`.
    base: str | None = None
    branch: str | None = None
    repo: str | None = None
    # The project's check, which runs in addition to the slice's `keeps`.
    check: str | None = None


class TaskDetail(TaskBrief):
    events: list[EventView]
    slices: list[TaskSummary]
    escalation: str | None
