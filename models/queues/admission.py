"""Read-only admission control: which plans of a queue may run now, and which stop or conflict blocks the others."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from crewboard.models.core.enums import Status
from crewboard.models.core.errors import quote_value
from crewboard.models.core.field_types import View
from crewboard.models.plans.records import PlanRow, list_queued_plans, list_stopped_slices
from crewboard.models.plans.validation import PathIndex, PlanValidator, iter_parent_directories
from crewboard.models.tables.plans import Queue


class CrossQueueWarning(View):
    queues: list[str]
    path: str
    project: str | None
    # False if every plan only reads the path.
    written: bool


class ConflictIndex:
    """The plans that a non-blocking run has skipped or is running."""

    def __init__(self, validator: PlanValidator) -> None:
        self._validator = validator
        self._unindexed_plans: list[PlanRow] = []
        self._plans_by_task_id: dict[int, PlanRow] = {}
        # Keyed by project and by whether the path is written.
        self._path_indexes: dict[tuple[str | None, bool], PathIndex[PlanRow]] = defaultdict(PathIndex)

    def add_plan(self, plan: PlanRow) -> None:
        self._unindexed_plans.append(plan)

    def find_conflict(self, plan: PlanRow) -> str | None:
        """Return why `plan` conflicts with an indexed plan, or None. Two reads of a path do not conflict."""
        while self._unindexed_plans:
            self._index_plan(self._unindexed_plans.pop())
        if not self._plans_by_task_id:
            return None
        for prerequisites in self._validator.get_dependencies(plan.id).values():
            for task_id in prerequisites:
                if other := self._plans_by_task_id.get(task_id):
                    return f"It comes after #{task_id}, of the plan {other.name}."
        for path, is_written in _iter_cited_paths(self._validator, plan):
            for is_written_by_other in (True, False) if is_written else (True,):
                path_index = self._path_indexes[plan.project, is_written_by_other]
                for other in path_index.iter_overlapping_owners(path):
                    return f"It shares {quote_value(path)} with the plan {other.name}."
        return None

    def _index_plan(self, plan: PlanRow) -> None:
        self._plans_by_task_id[plan.id] = plan
        for plan_slice in self._validator.list_open_slices(plan):
            self._plans_by_task_id[plan_slice.id] = plan
        for path, is_written in _iter_cited_paths(self._validator, plan):
            self._path_indexes[plan.project, is_written].add_path(path, plan)


@dataclass(frozen=True)
class AdmissionBlocker:
    plan: PlanRow
    # Both are user-facing text. Only `remedy` contains commands, like an error's hint.
    cause: str
    remedy: str
    # A stopped slice raises its own escalation, and a conflict only delays the plan. If set, the two texts are stored
    # in the escalation and compared later, so rewording them replaces every open escalation.
    needs_escalation: bool = False


@dataclass
class AdmissionDecision:
    # All of the queue's plans, front first.
    plans: list[PlanRow]
    admitted: list[PlanRow] = field(default_factory=list)
    blockers: list[AdmissionBlocker] = field(default_factory=list)


def is_dependent_on(validator: PlanValidator, plan: PlanRow, other: PlanRow) -> bool:
    """Return whether the open slices of `plan` come after `other`'s work, or cite a path that `other` creates."""
    own_slices = validator.list_open_slices(plan)
    other_slices = validator.list_open_slices(other)
    dependencies = validator.get_dependencies(plan.id)
    prerequisite_ids = {
        task_id for plan_slice in own_slices for task_id in dependencies.get(plan_slice.id, ())
    }
    if prerequisite_ids & {other.id, *(plan_slice.id for plan_slice in other_slices)}:
        return True
    created_paths = validator.get_creator_index(other)
    cited_paths = (
        path for plan_slice in own_slices for path in (*(plan_slice.reads or ()), *(plan_slice.edits or ()))
    )
    return plan.project == other.project and any(
        any(created_paths.iter_overlapping_owners(path)) for path in cited_paths
    )


def find_cross_queue_overlaps(validator: PlanValidator, queues: Iterable[str]) -> list[CrossQueueWarning]:
    plans_by_queue = {
        queue: queued_plans for queue in queues if (queued_plans := list_queued_plans(validator.tx, queue))
    }
    if len(plans_by_queue) < 2:
        return []
    references_by_path: dict[tuple[str | None, str], set[tuple[str, bool]]] = defaultdict(set)
    for queue, queue_plans in plans_by_queue.items():
        for plan in queue_plans:
            for path, is_written in _iter_cited_paths(validator, plan):
                references_by_path[plan.project, path].add((queue, is_written))
    warnings = []
    for (project, path), references in references_by_path.items():
        references = references.union(
            *(references_by_path.get((project, directory), ()) for directory in iter_parent_directories(path))
        )
        if len(queue_names := sorted({queue for queue, _ in references})) > 1:
            is_written = any(writes for _, writes in references)
            warnings.append(
                CrossQueueWarning(queues=queue_names, path=path, project=project, written=is_written)
            )
    return sorted(warnings, key=lambda warning: (not warning.written, warning.path))


def decide_admission(validator: PlanValidator, queue: Queue) -> AdmissionDecision:
    decision = AdmissionDecision(list_queued_plans(validator.tx, queue.name))
    active_plans = [
        plan
        for index, plan in enumerate(decision.plans)
        if _should_stay_admitted(validator, plan, decision.plans[:index])
    ]
    decision.admitted = active_plans[: queue.parallel_run]
    conflict_index = ConflictIndex(validator)
    for plan in decision.admitted:
        conflict_index.add_plan(plan)
    for plan in decision.plans:
        if len(decision.admitted) >= queue.parallel_run:
            break
        # A story that has not been split has no slices, so it blocks nothing.
        if plan in decision.admitted or not plan.slices_total:
            continue
        if blocker := _find_plan_blocker(validator, plan) or _find_conflict_blocker(conflict_index, plan):
            decision.blockers.append(blocker)
            if not queue.non_blocking:
                break
        else:
            decision.admitted.append(plan)
        conflict_index.add_plan(plan)
    return decision


def _iter_cited_paths(validator: PlanValidator, plan: PlanRow) -> Iterator[tuple[str, bool]]:
    """Yield each path that the plan's open slices cite, and whether they write it."""
    for plan_slice in validator.list_open_slices(plan):
        yield from ((path, False) for path in plan_slice.reads or ())
        yield from ((path, True) for path in (*(plan_slice.edits or ()), *(plan_slice.creates or ())))


def _should_stay_admitted(validator: PlanValidator, plan: PlanRow, preceding_plans: list[PlanRow]) -> bool:
    """Return whether an active plan stays admitted: it does unless it depends on a plan in `preceding_plans`."""
    if not plan.activated_at or plan.status is Status.PENDING or list_stopped_slices(validator.tx, plan):
        return False
    return not any(is_dependent_on(validator, plan, other) for other in preceding_plans)


def _find_plan_blocker(validator: PlanValidator, plan: PlanRow) -> AdmissionBlocker | None:
    if stopped_slices := list_stopped_slices(validator.tx, plan):
        stopped_slice = stopped_slices[0]
        correction_command = f"`plan add FILE --fixes {stopped_slice.id}`"
        remedies = {
            Status.BLOCKED: f"answer its escalation, repair it with `plan edit {plan.name} FILE`, "
            f"or put a correction in front with {correction_command}",
            Status.ERRORED: f"repair what failed, and then `retry {stopped_slice.id}`",
            Status.UNMERGED: f"resolve the conflict and `retry {stopped_slice.id} --commit REF`, "
            f"or put a correction in front with {correction_command}",
        }
        slice_label = f"{stopped_slice.key} (#{stopped_slice.id})"
        cause = f"Plan {plan.name} has stopped: its slice {slice_label} is {stopped_slice.status}."
        return AdmissionBlocker(
            plan, cause, f"Read why with `show {stopped_slice.id}`. Then {remedies[stopped_slice.status]}."
        )
    validation_result = validator.validate_plan(plan)
    if validation_result.errors:
        remedy = (
            f"Repair it with `plan edit {plan.name} FILE`, or take it out with `queue remove {plan.name}`."
        )
        return AdmissionBlocker(
            plan,
            f"Plan {plan.name} no longer verifies. {validation_result.errors[0]}",
            remedy,
            needs_escalation=True,
        )
    if validation_result.order_problems:
        problem = validation_result.order_problems[0]
        remedy = f"Put them in order with `queue move {plan.name} --after {problem.created_by}`."
        return AdmissionBlocker(plan, problem.message, remedy, needs_escalation=True)
    return None


def _find_conflict_blocker(conflict_index: ConflictIndex, plan: PlanRow) -> AdmissionBlocker | None:
    if conflict := conflict_index.find_conflict(plan):
        return AdmissionBlocker(
            plan, f"Plan {plan.name} waits. {conflict}", "It starts once that plan has landed."
        )
    return None
