"""Plan validation: each path that a slice references must exist when that slice starts.

A directory stands for every path under it. A plan's report and its detailed view both include the result.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache, cached_property, lru_cache, partial
from graphlib import TopologicalSorter
from typing import NamedTuple

from sqlalchemy import bindparam, select

from crewboard.models.core.enums import CLOSED_STATUSES, Status, TaskKind
from crewboard.models.core.errors import ConflictError, CrewboardError, quote_value
from crewboard.models.plans import records, views
from crewboard.models.plans.records import PlanRow, PlanSliceRow
from crewboard.models.plans.views import OrderProblem, OrderProblemType, PlanReport, PlanSliceView, PlanView
from crewboard.models.queues.records import get_queue
from crewboard.models.store import Statement, Transaction
from crewboard.models.tables.plans import PLAN_SLICE, PlanLocation
from crewboard.models.tables.tasks import TASK, Task
from crewboard.models.tasks.attempts import AttemptRef, find_attempt
from crewboard.models.tasks.records import get_task
from crewboard.models.tasks.views import AttemptView

ROOT_PATH = "."

_SELECT_PATHS_CREATED_SINCE = Statement[tuple[str | None, list[str]]](
    select(TASK.c.project, PLAN_SLICE.c.creates)
    .join_from(TASK, PLAN_SLICE)
    .where(
        TASK.c.kind == TaskKind.SLICE,
        TASK.c.status == Status.COMPLETED,
        TASK.c.closed_at >= bindparam("since"),
    )
)


class ProjectNotIndexedError(ConflictError):
    def __init__(self) -> None:
        super().__init__("The plans changed while their repositories were being read.", "Try again.")


@dataclass(frozen=True)
class RepositoryFileIndex:
    """The files on each project's branch, or the error that prevented listing them."""

    # Files that landed after this time may be missing from the index.
    read_at: datetime | None = None
    projects: Mapping[str, frozenset[str] | CrewboardError] = field(default_factory=dict)

    def get_files(self, project: str) -> frozenset[str] | CrewboardError:
        if project not in self.projects:
            raise ProjectNotIndexedError
        return self.projects[project]


class PathIndex[T]:
    """Maps paths to owners, and finds the owners of a path, its ancestors or its descendants."""

    def __init__(self) -> None:
        self._owners_by_path: dict[str, list[T]] = defaultdict(list)
        self._owners_by_ancestor: dict[str, list[T]] = defaultdict(list)

    def add_path(self, path: str, owner: T) -> None:
        self._owners_by_path[path].append(owner)
        for directory in iter_parent_directories(path):
            self._owners_by_ancestor[directory].append(owner)

    def iter_overlapping_owners(self, path: str) -> Iterator[T]:
        yield from self._owners_by_path.get(path, ())
        yield from self._owners_by_ancestor.get(path, ())
        for directory in iter_parent_directories(path):
            yield from self._owners_by_path.get(directory, ())


@dataclass
class ValidationResult:
    errors: list[str] = field(default_factory=list)
    order_problems: list[OrderProblem] = field(default_factory=list)


class _PathCreator(NamedTuple):
    plan: PlanRow
    plan_slice: PlanSliceRow


class PlanValidator:
    """Validates plans. Reads are lazy and cached, so an instance must not be used after a write."""

    def __init__(self, tx: Transaction, file_index: RepositoryFileIndex) -> None:
        self.tx = tx
        self._file_index = file_index
        self.list_slices = cache(partial(records.list_plan_slices, tx))
        self.get_dependencies = cache(partial(records.get_slice_dependencies, tx))
        self.validate_plan = cache(self._validate_plan)
        self.get_creator_index = cache(lambda plan: self._index_created_paths(PathIndex(), plan))

    def build_report(self, plan: PlanRow) -> PlanReport:
        result = self.validate_plan(plan)
        return PlanReport(
            **dict(views.build_plan_summary(self.tx, plan)),
            verified=not result.errors,
            verification_errors=result.errors,
            order_problems=result.order_problems,
        )

    def list_open_slices(self, plan: PlanRow) -> list[PlanSliceRow]:
        return [
            plan_slice for plan_slice in self.list_slices(plan.id) if plan_slice.status not in CLOSED_STATUSES
        ]

    def _validate_plan(self, plan: PlanRow) -> ValidationResult:
        result = ValidationResult()
        if plan.status in CLOSED_STATUSES:
            return result
        files = self._file_index.get_files(plan.project) if plan.project else None
        if isinstance(files, CrewboardError):
            return ValidationResult([f"{files.message} {files.hint}"])
        for plan_slice in self.list_open_slices(plan):
            for field_name, path in _iter_referenced_paths(plan_slice):
                if not (files is not None and is_existing_path(path, files)):
                    self._check_missing_path(result, plan, plan_slice, field_name, path)
        return result

    def _check_missing_path(
        self, result: ValidationResult, plan: PlanRow, plan_slice: PlanSliceRow, field_name: str, path: str
    ) -> None:
        """Add to `result` any problem with referencing `path`, which is not on the branch."""
        # Most plans create their own paths, in which case no other plan has to be read.
        own_creators = list(self.get_creator_index(plan).iter_overlapping_owners(path))
        prerequisite_ids = self._get_dependency_closure(plan, plan_slice)
        if any(creator.plan_slice.id in prerequisite_ids for creator in own_creators):
            return
        if any(self._recently_landed_paths[plan.project].iter_overlapping_owners(path)):
            return
        other_creators = [
            creator
            for creator in self._creators_by_project[plan.project].iter_overlapping_owners(path)
            if creator.plan.id != plan.id
        ]
        if any(
            _is_ahead_in_queue(other.plan, plan) or {other.plan_slice.id, other.plan.id} & prerequisite_ids
            for other in other_creators
        ):
            return
        queued_plans = [other.plan for other in other_creators if other.plan.location is PlanLocation.QUEUE]
        message_prefix = f"Slice {plan_slice.key}, {field_name}: {quote_value(path)}"
        if own_creators:
            key = own_creators[0].plan_slice.key
            result.errors.append(
                f"{message_prefix} is created by the slice {key}, which is not in its after."
            )
        elif queued_plans and plan.queue:
            creator = min(queued_plans, key=lambda other: other.queue != plan.queue)
            if all(problem.path != path for problem in result.order_problems):
                result.order_problems.append(_build_order_problem(plan, plan_slice, path, creator))
        elif other_creators:
            other = other_creators[0]
            result.errors.append(
                f"{message_prefix} is created by #{other.plan_slice.id} of the plan {other.plan.name}, "
                "which does not come first."
            )
        elif plan.project:
            result.errors.append(
                f"{message_prefix} does not exist in {plan.project}, and no slice creates it."
            )

    def _get_dependency_closure(self, plan: PlanRow, plan_slice: PlanSliceRow) -> set[int]:
        """Return the ids of `plan_slice` and its transitive prerequisites."""
        dependencies = self.get_dependencies(plan.id)
        visited_ids = {plan_slice.id}
        frontier = [plan_slice.id]
        while frontier:
            unvisited_ids = [
                task_id for task_id in dependencies.get(frontier.pop(), ()) if task_id not in visited_ids
            ]
            visited_ids.update(unvisited_ids)
            frontier += unvisited_ids
        return visited_ids

    def _index_created_paths(self, index: PathIndex[_PathCreator], plan: PlanRow) -> PathIndex[_PathCreator]:
        for plan_slice in self.list_open_slices(plan):
            for path in plan_slice.creates or ():
                index.add_path(path, _PathCreator(plan, plan_slice))
        return index

    @cached_property
    def _creators_by_project(self) -> dict[str | None, PathIndex[_PathCreator]]:
        by_project: dict[str | None, PathIndex[_PathCreator]] = defaultdict(PathIndex)
        for plan in records.list_open_plans(self.tx):
            self._index_created_paths(by_project[plan.project], plan)
        return by_project

    @cached_property
    def _recently_landed_paths(self) -> dict[str | None, PathIndex[bool]]:
        by_project: dict[str | None, PathIndex[bool]] = defaultdict(PathIndex)
        since = self._file_index.read_at or self.tx.now
        for project, created_paths in self.tx.fetch_rows(_SELECT_PATHS_CREATED_SINCE, since=since):
            for path in created_paths:
                by_project[project].add_path(path, True)
        return by_project


def iter_parent_directories(path: str) -> Iterator[str]:
    while path != ROOT_PATH:
        path = path.rpartition("/")[0] or ROOT_PATH
        yield path


def is_existing_path(path: str, files: frozenset[str]) -> bool:
    return path in files or path in _list_directories(files)


def build_plan_view(tx: Transaction, plan_id: int, file_index: RepositoryFileIndex) -> PlanView:
    validator = PlanValidator(tx, file_index)
    plan = records.get_plan_by_id(tx, plan_id)
    report = validator.build_report(plan)
    dependencies = validator.get_dependencies(plan.id)
    slices_by_id = {plan_slice.id: plan_slice for plan_slice in validator.list_slices(plan.id)}
    stages: dict[int, int] = {}
    for task_id in TopologicalSorter(dependencies).static_order():
        own_prerequisite_ids = slices_by_id.keys() & dependencies.get(task_id, ())
        stages[task_id] = 1 + max((stages[other_id] for other_id in own_prerequisite_ids), default=0)

    def format_prerequisite(task_id: int) -> str:
        return slices_by_id[task_id].key if task_id in slices_by_id else f"#{task_id}"

    def build_slice_view(task: Task) -> PlanSliceView:
        plan_slice = slices_by_id[task.id]
        attempt = find_attempt(tx, AttemptRef.from_task(task))
        return PlanSliceView.from_row(
            task,
            key=plan_slice.key,
            after=[format_prerequisite(task_id) for task_id in dependencies.get(task.id, ())],
            stage=stages.get(task.id, 1),
            reads=plan_slice.reads or [],
            edits=plan_slice.edits or [],
            creates=plan_slice.creates or [],
            last_attempt=attempt and AttemptView.from_row(attempt),
        )

    return PlanView(
        **dict(report),
        intent=get_task(tx, plan.id).plan,
        position=records.list_queued_plans(tx, report.queue).index(plan) + 1 if report.queue else None,
        queue_is_on=bool(report.queue and get_queue(tx, report.queue).enabled_at),
        slices=[build_slice_view(task) for task in tx.find_rows(Task, story_id=plan.id)],
    )


@lru_cache(maxsize=8)
def _list_directories(files: frozenset[str]) -> frozenset[str]:
    direct_parents = {path.rpartition("/")[0] or ROOT_PATH for path in files}
    return frozenset(direct_parents.union(*map(iter_parent_directories, direct_parents), [ROOT_PATH]))


def _iter_referenced_paths(plan_slice: PlanSliceRow) -> Iterator[tuple[str, str]]:
    # A slice that is landing may already have moved or deleted the paths that it references.
    if plan_slice.status is not Status.LANDING:
        yield from (("reads", path) for path in plan_slice.reads or ())
        yield from (("edits", path) for path in plan_slice.edits or ())


def _is_ahead_in_queue(other: PlanRow, plan: PlanRow) -> bool:
    """Return whether `other` is ahead of `plan`. A plan that is not yet queued counts as last."""
    in_same_queue = other.location is PlanLocation.QUEUE and other.queue == plan.queue
    return in_same_queue and (plan.location is not PlanLocation.QUEUE or other.position < plan.position)


def _build_order_problem(
    plan: PlanRow, plan_slice: PlanSliceRow, path: str, creator: PlanRow
) -> OrderProblem:
    is_later = creator.queue == plan.queue
    location = "comes later in the queue" if is_later else f"is in the queue {creator.queue}"
    return OrderProblem(
        type=OrderProblemType.LATER_PLAN if is_later else OrderProblemType.OTHER_QUEUE,
        plan=plan.name,
        path=path,
        slice=plan_slice.key,
        created_by=creator.name,
        queue=creator.queue,
        message=f"Plan {plan.name} needs {quote_value(path)}, which {creator.name} creates, and that {location}.",
    )
