"""Validate queues: whether each can run, its next action, and whether `after` contradicts the order of its plans."""

from collections import defaultdict
from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter

from sqlalchemy import select

from crewboard.models.core.enums import CLOSED_STATUSES, TaskKind
from crewboard.models.core.errors import InvalidInputError
from crewboard.models.core.field_types import View
from crewboard.models.plans.validation import PlanValidator, RepositoryFileIndex
from crewboard.models.plans.views import OrderProblem, PlanReport
from crewboard.models.queues import admission, escalations, records, views
from crewboard.models.queues.admission import AdmissionDecision, CrossQueueWarning
from crewboard.models.queues.views import QueueStatus
from crewboard.models.store import Statement, Transaction, as_unindexed_filter
from crewboard.models.system.state import is_paused
from crewboard.models.tables.plans import PLAN, PlanLocation, Queue
from crewboard.models.tables.tasks import DEPENDENCY, TASK
from crewboard.models.tasks import dependencies

_prerequisite = TASK.alias("prerequisite")
_is_queued = (~PLAN.c.is_finalized, PLAN.c.location == PlanLocation.QUEUE)

_ANY_EXTERNAL_DEPENDENCY = Statement[tuple[int]](
    select(TASK.c.id)
    .join(DEPENDENCY, DEPENDENCY.c.task_id == TASK.c.id)
    .join(_prerequisite, _prerequisite.c.id == DEPENDENCY.c.after_id)
    .where(
        TASK.c.story_id.in_(select(PLAN.c.id).where(*_is_queued)),
        _prerequisite.c.story_id.is_distinct_from(TASK.c.story_id),
        _prerequisite.c.status.not_in(CLOSED_STATUSES),
    )
    .limit(1)
)
_QUEUED_PLANS = Statement[tuple[int, str, str]](
    select(PLAN.c.id, PLAN.c.name, PLAN.c.queue).where(*_is_queued).order_by(PLAN.c.queue, PLAN.c.position)
)
_required_task_ids = dependencies.build_reachability_cte(select(PLAN.c.id).where(*_is_queued), forwards=False)
# The open slices that a queued plan contains or depends on.
_OPEN_SLICES = Statement[tuple[int, int | None, int | None]](
    select(TASK.c.id, TASK.c.story_id, DEPENDENCY.c.after_id)
    .outerjoin(DEPENDENCY, DEPENDENCY.c.task_id == TASK.c.id)
    .where(TASK.c.id.in_(select(_required_task_ids)), as_unindexed_filter(TASK.c.kind == TaskKind.SLICE))
)


class QueueReport(View):
    name: str
    state: QueueStatus
    on: bool
    non_blocking: bool
    parallel_run: int
    runnable: bool
    runner_active: bool
    job_id: str | None
    last_job_id: str | None
    escalation: str | None
    plans: list[PlanReport]
    front: PlanReport | None
    order_problems: list[OrderProblem]
    next_action: str


class QueueValidation(View):
    queues: dict[str, QueueReport]
    cross_queue_warnings: list[CrossQueueWarning]


def validate_queues(
    tx: Transaction, queues: Sequence[Queue], file_index: RepositoryFileIndex
) -> QueueValidation:
    validator = PlanValidator(tx, file_index)
    reports = {queue.name: _build_queue_report(validator, queue) for queue in queues}
    warnings = admission.find_cross_queue_overlaps(
        validator, (queue.name for queue in records.list_queues(tx))
    )
    return QueueValidation(
        queues=reports,
        cross_queue_warnings=[warning for warning in warnings if reports.keys() & warning.queues],
    )


def require_no_cycle(tx: Transaction) -> None:
    """Raise if the wait graph has a cycle. Call after changing a queue's order or an open slice's prerequisites."""
    wait_graph, node_labels = _build_wait_graph(tx)
    try:
        TopologicalSorter(wait_graph).prepare()
    except CycleError as error:
        first, *remaining = (node_labels.get(node, f"#{node}") for node in reversed(error.args[1]))
        raise InvalidInputError(
            f"That would make a cycle: {first} waits for {', which waits for '.join(remaining[:12])}.",
            "With `queue move`, put the plan that is needed first; if each needs the other, move one out of "
            "the queue. Or remove the task from the after field.",
        ) from None


def find_transitive_dependents(tx: Transaction, plan_id: int) -> set[int]:
    """Return the queued plans and other tasks that cannot finish before the unqueued plan `plan_id` starts."""
    dependents = defaultdict(list)
    for node, prerequisites in _build_wait_graph(tx)[0].items():
        for other in prerequisites:
            dependents[other].append(node)
    visited: set[int] = set()
    frontier = [-plan_id, plan_id]
    while frontier:
        unvisited = set(dependents[frontier.pop()]) - visited
        visited |= unvisited
        frontier += unvisited
    return visited


def _build_queue_report(validator: PlanValidator, queue: Queue) -> QueueReport:
    tx = validator.tx
    decision = admission.decide_admission(validator, queue)
    queue_state = views.get_queue_state(tx, queue, plan_limit=0)
    plans = [validator.build_report(plan) for plan in decision.plans]
    return QueueReport.model_validate(
        dict(queue_state)
        | {
            "runnable": bool(decision.admitted) and not escalations.find_park_escalation(tx, queue),
            "runner_active": queue_state.job_id is not None,
            "plans": plans,
            "front": next((plan for plan in plans if plan.slices_total), plans[0] if plans else None),
            "order_problems": [problem for plan in plans for problem in plan.order_problems],
            "next_action": _describe_next_action(tx, queue, decision, queue_state.job_id),
        }
    )


def _describe_next_action(
    tx: Transaction, queue: Queue, decision: AdmissionDecision, job_id: str | None
) -> str:
    if park_escalation := escalations.find_park_escalation(tx, queue):
        return f"{park_escalation.raised_by} has parked it. Resolve that with `answer e{park_escalation.id}`."
    if not decision.plans:
        return f"It is empty. Add a plan with `plan add FILE --queue {queue.name}`."
    if decision.admitted and is_paused(tx):
        return "The bot is paused, and starts nothing until `resume`."
    if decision.admitted and job_id:
        return f"A run is active, so start no other. Follow it with `job logs {job_id} --follow`."
    if decision.admitted:
        options = " --non-blocking" if queue.non_blocking else ""
        if queue.parallel_run > 1:
            options += f" --parallel-run {queue.parallel_run}"
        return f"Plan {decision.admitted[0].name} can go. Start it with `queue run {queue.name}{options}`."
    if decision.blockers:
        # The cause may quote a path, and backticks are reserved for commands.
        cause = decision.blockers[0].cause.replace("`", "'")
        return f"{cause} {decision.blockers[0].remedy}"
    return f"Its stories wait for the morning pass to split them. To do that now, `split {decision.plans[0].id}`."


def _build_wait_graph(tx: Transaction) -> tuple[dict[int, list[int]], dict[int, str]]:
    """Return the wait graph and its node labels.

    A task's id represents its completion, and a plan's negated id represents its admission.
    """
    wait_graph: dict[int, list[int]] = defaultdict(list)
    node_labels: dict[int, str] = {}
    # Only a queued slice that depends on a task outside its plan can contradict the order, and that is rare.
    if not tx.fetch_first(_ANY_EXTERNAL_DEPENDENCY):
        return wait_graph, node_labels
    last_plan_by_queue: dict[str, int] = {}
    for plan_id, name, queue in tx.fetch_rows(_QUEUED_PLANS):
        node_labels[-plan_id] = f"the start of {name} in the queue {queue}"
        node_labels[plan_id] = f"the plan {name}"
        wait_graph[plan_id].append(-plan_id)
        if queue in last_plan_by_queue:
            wait_graph[-plan_id].append(last_plan_by_queue[queue])
        last_plan_by_queue[queue] = plan_id
    for task_id, story_id, after_id in tx.fetch_rows(_OPEN_SLICES):
        if after_id:
            wait_graph[task_id].append(after_id)
        if story_id:
            wait_graph[story_id].append(task_id)
            wait_graph[task_id].append(-story_id)
    return wait_graph, node_labels
