"""Synchronizes a story's slices with a plan. `queues.placement` then decides the plan's location."""

import posixpath
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from crewboard.models.core.enums import CLOSED_STATUSES, Actor, Priority, Role
from crewboard.models.core.errors import (
    ConflictError,
    CrewboardError,
    InvalidInputError,
    format_suggestion,
    quote_value,
)
from crewboard.models.core.field_types import make_id_parser
from crewboard.models.members.members import require_role
from crewboard.models.plans import gate, records
from crewboard.models.plans.records import PlanRow
from crewboard.models.plans.schema import PlanSpec, SliceSpec, make_slug
from crewboard.models.queues import validation
from crewboard.models.store import Transaction
from crewboard.models.system import events, projects
from crewboard.models.tables.plans import Plan, PlanLocation, PlanSlice
from crewboard.models.tables.tasks import Task
from crewboard.models.tasks import dependencies, edits
from crewboard.models.tasks.records import get_task, update_task

_parse_task_id = make_id_parser("a task", "")


def add_plan(
    tx: Transaction,
    actor: Actor,
    spec: PlanSpec,
    queue: str | None,
    fixed_task_id: int | None = None,
    default_cwd: str = "",
) -> PlanRow:
    """Create a story with the slices of `spec`. The plan is shelved until it is validated."""
    if records.find_plan(tx, spec.name):
        raise ConflictError(
            f"There is already a plan {spec.name}.",
            f"Give this one another name, or change that one with `plan edit {spec.name} FILE`.",
        )
    project = projects.resolve_project_name(tx.settings, spec.project)
    priority = spec.priority or Priority.NORMAL
    story = edits.add_story(tx, actor, spec.title or spec.name, priority, plan=spec.intent, project=project)
    plan = convert_story_to_plan(tx, actor, story, queue, name=spec.name, fixed_task_id=fixed_task_id)
    return sync_slices(tx, actor, plan, spec, default_cwd)


def convert_story_to_plan(
    tx: Transaction,
    actor: Actor,
    story: Task,
    queue: str | None,
    *,
    name: str = "",
    fixed_task_id: int | None = None,
) -> PlanRow:
    """Convert `story` to a shelved plan. If `name` is empty, derive an unused name from the title."""
    require_role(actor, Role.ORCHESTRATOR, "plan or queue work")
    name = base_name = name or make_slug(story.title) or "story"
    suffix = 1
    while records.find_plan(tx, name):
        suffix += 1
        name = f"{base_name}-{suffix}"
    tx.insert_row(
        Plan,
        id=story.id,
        name=name,
        folded_name=name.casefold(),
        location=PlanLocation.SHELF,
        fixes=fixed_task_id,
    )
    update_task(tx, story, planned=True)
    gate.update_plan(tx, story.id, queue=queue)
    events.record_event(tx, actor, "plan:added", plan=name)
    return records.get_plan_by_id(tx, story.id)


def edit_plan(tx: Transaction, actor: Actor, plan: PlanRow, spec: PlanSpec, default_cwd: str = "") -> PlanRow:
    if spec.name.casefold() != plan.name.casefold():
        raise InvalidInputError(
            f"That file describes the plan {spec.name}, not {plan.name}.",
            "Correct its name, or make it a plan of its own with `plan add FILE`.",
        )
    story_changes = {"title": spec.title, "plan": spec.intent, "priority": spec.priority}
    story_changes = {name: value for name, value in story_changes.items() if value}
    if spec.project:
        story_changes["project"] = projects.resolve_project_name(tx.settings, spec.project)
    if plan.status in CLOSED_STATUSES:
        # A closed story cannot be edited. Any new slice reopens it, so the slices are synchronized first.
        sync_slices(tx, actor, plan, spec, default_cwd)
    edits.edit_task(tx, actor, plan.id, after=None, from_plan_file=True, **story_changes)
    events.record_event(tx, actor, "plan:edited", plan=plan.name)
    return sync_slices(tx, actor, records.get_plan_by_id(tx, plan.id), spec, default_cwd)


def sync_slices(
    tx: Transaction, actor: Actor, plan: PlanRow, spec: PlanSpec, default_cwd: str = ""
) -> PlanRow:
    """Make the slices of `plan` match `spec`, by key.

    An open slice that `spec` omits is cancelled; a closed one is unchanged. Without a project, commands run in
    `default_cwd` unless `spec` or the stored slice names another directory.
    """
    require_role(actor, Role.ORCHESTRATOR, "plan or queue work")
    spec_keys = {slice_spec.key for slice_spec in spec.slices}
    # A slice that was added to the story by hand has no paths, and no plan file describes it.
    stored_slices = [row for row in records.list_plan_slices(tx, plan.id) if row.reads is not None]
    closed_ids = {row.id for row in stored_slices if row.status in CLOSED_STATUSES}
    removed_slices = [row for row in stored_slices if row.key not in spec_keys and row.id not in closed_ids]
    existing_ids_by_key = {row.key: row.id for row in stored_slices if row not in removed_slices}
    ids_by_key = dict(existing_ids_by_key)
    for slice_spec in spec.slices:
        if slice_spec.key not in existing_ids_by_key:
            with _add_slice_error_context(slice_spec):
                columns = _build_slice_columns(plan, spec, slice_spec, default_cwd)
                ids_by_key[slice_spec.key] = edits.add_slice(tx, actor, story_id=plan.id, **columns).id
        task_id = ids_by_key[slice_spec.key]
        path_columns = slice_spec.model_dump(include={"key", "reads", "edits", "creates"})
        tx.delete_rows(PlanSlice, task_id=task_id)
        tx.insert_row(PlanSlice, task_id=task_id, **path_columns)
    # In topological order, reversing a dependency between two slices never creates a temporary cycle.
    for slice_spec in spec.sort_slices():
        task_id = ids_by_key[slice_spec.key]
        with _add_slice_error_context(slice_spec, is_closed=task_id in closed_ids):
            resolved_ids = (_resolve_prerequisite_id(name, ids_by_key) for name in slice_spec.after)
            prerequisite_ids = list(dict.fromkeys(resolved_ids))
            if slice_spec.key in existing_ids_by_key:
                stored_cwd = None if slice_spec.cwd or spec.cwd else get_task(tx, task_id).cwd
                columns = _build_slice_columns(plan, spec, slice_spec, stored_cwd or default_cwd)
                edits.edit_task(tx, actor, task_id, after=prerequisite_ids, **columns)
            elif prerequisite_ids:
                dependencies.replace_prerequisites(tx, get_task(tx, task_id), prerequisite_ids)
    # Cancelling a slice blocks its dependents, so later slices are cancelled first.
    for removed_slice in reversed(removed_slices):
        edits.cancel_task(tx, actor, removed_slice.id, "The slice was removed from the plan.")
        tx.delete_rows(PlanSlice, task_id=removed_slice.id)
    validation.require_no_cycle(tx)
    return records.get_plan_by_id(tx, plan.id)


def _build_slice_columns(
    plan: PlanRow, spec: PlanSpec, slice_spec: SliceSpec, default_cwd: str
) -> dict[str, Any]:
    columns = slice_spec.model_dump(
        include={"title", "plan", "acceptance", "run", "proves", "keeps", "protect", "tags"}
    )
    if priority := slice_spec.priority or spec.priority:
        columns["priority"] = priority
    return columns | {
        "project": plan.project,
        "cwd": _resolve_working_directory(plan, spec, slice_spec, default_cwd),
    }


def _resolve_working_directory(
    plan: PlanRow, spec: PlanSpec, slice_spec: SliceSpec, default_cwd: str
) -> str | None:
    if plan.project:
        # Slice validation rejects a `cwd` combined with a project, and gives the reason.
        return slice_spec.cwd or spec.cwd
    has_commands = slice_spec.run or slice_spec.proves or slice_spec.keeps
    if not (slice_spec.cwd or (has_commands and (spec.cwd or default_cwd))):
        return None
    directory = posixpath.join(
        *map(posixpath.expanduser, filter(None, (default_cwd, spec.cwd, slice_spec.cwd)))
    )
    if not posixpath.isabs(directory):
        raise InvalidInputError(
            f"Bad cwd: {quote_value(directory)} is not an absolute path.", "Start it with / or ~."
        )
    return posixpath.normpath(directory)


def _resolve_prerequisite_id(name: str, ids_by_key: Mapping[str, int]) -> int:
    if name in ids_by_key:
        return ids_by_key[name]
    if name.startswith("#"):
        with suppress(ValueError):
            return _parse_task_id(name)
    raise InvalidInputError(
        f"Bad after: no slice has the key {quote_value(name)}.{format_suggestion(name, ids_by_key)}",
        'Give the key of a slice in this plan, or another task as "#12".',
    )


@contextmanager
def _add_slice_error_context(slice_spec: SliceSpec, *, is_closed: bool = False) -> Iterator[None]:
    try:
        yield
    except CrewboardError as error:
        error.message = f"Slice {slice_spec.key}: {error.message}"
        if is_closed:
            error.hint = "Omit it from the file to keep it unchanged. New work needs a new key."
        raise
