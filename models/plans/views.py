"""Response models for plans."""

from enum import StrEnum

from crewboard.models.core.enums import CLOSED_STATUSES, Status
from crewboard.models.core.field_types import View
from crewboard.models.plans import records
from crewboard.models.plans.records import PlanRow
from crewboard.models.store import Transaction
from crewboard.models.tables.plans import PlanLocation
from crewboard.models.tasks.views import AttemptView, TaskView


class StoppedSlice(View):
    task: int
    key: str
    status: Status
    reason: str | None


class OrderProblemType(StrEnum):
    LATER_PLAN = "later_plan_creates_cited_path"
    OTHER_QUEUE = "other_queue_creates_cited_path"


class OrderProblem(View):
    type: OrderProblemType
    plan: str
    path: str
    slice: str
    # The plan that creates the path, and its queue.
    created_by: str
    queue: str
    message: str


class PlanSummary(View):
    """The fields of a plan that come from the store alone, without reading a repository."""

    id: int
    name: str
    title: str
    status: Status
    project: str | None
    location: PlanLocation
    # None unless the plan is currently queued.
    queue: str | None
    is_active: bool
    fixes: int | None
    slices_done: int
    slices_total: int
    stopped_by: StoppedSlice | None


class PlanReport(PlanSummary):
    verified: bool
    verification_errors: list[str]
    order_problems: list[OrderProblem]


class PlanSliceView(TaskView):
    key: str
    after: list[str]
    # The number of slices on the longest dependency path to this slice, including itself.
    stage: int
    reads: list[str]
    edits: list[str]
    creates: list[str]
    last_attempt: AttemptView | None


class PlanView(PlanReport):
    intent: str
    # The 1-based position in its queue.
    position: int | None
    queue_is_on: bool
    slices: list[PlanSliceView]


def build_plan_summary(tx: Transaction, plan: PlanRow) -> PlanSummary:
    stopped_slice = next(iter(records.list_stopped_slices(tx, plan)), None)
    is_queued = plan.location is PlanLocation.QUEUE and plan.status not in CLOSED_STATUSES
    return PlanSummary.from_row(
        plan,
        queue=plan.queue if is_queued else None,
        is_active=is_queued and plan.activated_at is not None,
        stopped_by=stopped_slice and StoppedSlice.from_row(stopped_slice, task=stopped_slice.id),
    )
