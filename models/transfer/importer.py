"""Adds imported tasks to the board, and accepts the imported proposals in bulk.

An imported task starts as a proposal or as closed, and contains no executable command. No notification is sent.
"""

import re
from collections.abc import Sequence
from datetime import UTC, date, datetime

from sqlalchemy import bindparam, func, select

from crewboard.models.core.datetimes import END_OF_DAY
from crewboard.models.core.enums import (
    CLOSED_STATUSES,
    Actor,
    AttemptOutcome,
    Role,
    Status,
    TaskKind,
    VerdictBasis,
)
from crewboard.models.core.errors import InvalidInputError, quote_value
from crewboard.models.core.field_types import View
from crewboard.models.members.members import require_role
from crewboard.models.queues import validation
from crewboard.models.settings.schema import NO_PROJECT
from crewboard.models.store import Statement, Transaction
from crewboard.models.system import events, projects
from crewboard.models.tables.system import Event
from crewboard.models.tables.tasks import IMPORT_RECORD, TASK, Attempt, ImportRecord, Task
from crewboard.models.tasks import blockers, dependencies, edits, lifecycle, search_index
from crewboard.models.tasks.records import adjust_closed_count, get_task, update_task
from crewboard.models.transfer import schema
from crewboard.models.transfer.schema import ImportedAttempt, ImportedTask, TaskLink

_COMMIT_HASH_PATTERN = re.compile(r"[0-9a-f]{40,64}")
_UNFINISHED_ATTEMPT_NOTE = "The attempt had not ended when the task was exported."
# Small enough that no other write waits long for one batch.
_ACCEPT_BATCH_SIZE = 100

_import_record_with_task = IMPORT_RECORD.join(TASK, TASK.c.id == IMPORT_RECORD.c.task_id)
_SELECT_NEXT_PROPOSALS = Statement[ImportRecord](
    select(IMPORT_RECORD)
    .where(
        IMPORT_RECORD.c.task_id > bindparam("after"),
        select(TASK.c.status).where(TASK.c.id == IMPORT_RECORD.c.task_id).scalar_subquery()
        == Status.PROPOSED,
    )
    .order_by(IMPORT_RECORD.c.task_id)
    .limit(_ACCEPT_BATCH_SIZE)
)
_COUNT_IMPORTED_COMPLETED = Statement[tuple[int]](
    select(func.count())
    .select_from(_import_record_with_task)
    .where(IMPORT_RECORD.c.at > bindparam("since"), TASK.c.basis == VerdictBasis.IMPORTED)
)


class ImportResult(View):
    created: int = 0
    # Subsets of `created`.
    proposed: int = 0
    completed: int = 0
    skipped: int = 0
    warnings: list[str] = []


class BulkAcceptResult(View):
    """The result of a bulk accept. The lists hold the tasks left as proposals for manual review."""

    accepted: int = 0
    had_commands: list[int] = []
    after_cancelled: list[int] = []
    # Tasks whose import was interrupted, so they may lack their prerequisites.
    incomplete: list[int] = []
    # The id of the last task examined, or None if there are no more.
    cursor: int | None = 0


def import_tasks(
    tx: Transaction,
    actor: Actor,
    imported_tasks: Sequence[ImportedTask],
    project: str | None,
    *,
    dry_run: bool,
) -> ImportResult:
    """Add those of `imported_tasks` that are not on the board yet. `project` overrides their own projects."""
    require_role(actor, Role.ORCHESTRATOR, "import tasks")
    default_project = projects.resolve_project_name(tx.settings, project)
    result = ImportResult()
    unindexed_tasks: dict[str, tuple[Task, set[str]]] = {}
    for imported_task in imported_tasks:
        existing_task = schema.find_task_by_key(tx, imported_task.key)
        if imported_task.part:
            if existing_task and not dry_run:
                if imported_task.key in unindexed_tasks:
                    search_index.index_new_tasks(tx, [unindexed_tasks.pop(imported_task.key)])
                _import_history_part(tx, actor, existing_task, imported_task)
        elif existing_task:
            result.skipped += 1
            if imported_task.fingerprint and not dry_run:
                _update_identity(tx, existing_task.id, imported_task)
        elif import_record := schema.find_record_by_fingerprint(tx, imported_task):
            result.skipped += 1
            result.warnings += _list_rewording_warnings(imported_task, import_record)
            if not dry_run:
                _update_identity(tx, import_record.task_id, imported_task)
        else:
            result.created += 1
            result.proposed += imported_task.status is Status.PROPOSED
            result.completed += imported_task.status is Status.COMPLETED
            task_project = default_project
            if imported_task.project and not project:
                task_project = _resolve_imported_project(tx, imported_task, result.warnings)
            if not dry_run:
                story = _resolve_story(tx, imported_task, result.warnings)
                task = _insert_task(tx, actor, imported_task, story, task_project)
                words = search_index.extract_task_words(
                    task, (comment.text for comment in imported_task.comments)
                )
                unindexed_tasks[imported_task.key] = (task, words)
    search_index.index_new_tasks(tx, unindexed_tasks.values())
    return result


def link_imported_tasks(tx: Transaction, actor: Actor, links: Sequence[TaskLink]) -> ImportResult:
    """Add the prerequisites in `links`, and refresh story statuses. Fully imported tasks are skipped."""
    require_role(actor, Role.ORCHESTRATOR, "import tasks")
    result = ImportResult()
    # For each story, whether it has gained an open slice.
    has_open_work_by_story: dict[int, bool] = {}
    for task_link in links:
        incomplete_record = {"key": task_link.key, "is_complete": False}
        rows = tx.update_rows_returning(ImportRecord, incomplete_record, is_complete=True)
        if not rows:
            continue
        task = get_task(tx, rows[0].task_id)
        if task_link.after and task.kind is TaskKind.SLICE:
            prerequisites = [_get_task_by_key(tx, key) for key in task_link.after]
            result.warnings += [
                f"#{task.id}: #{prerequisite.id} already depends on it, so that dependency was omitted."
                for prerequisite in dependencies.add_acyclic_prerequisites(tx, task, prerequisites)
            ]
        if task.story_id:
            has_open_work_by_story[task.story_id] = (
                has_open_work_by_story.get(task.story_id, False) or task.status not in CLOSED_STATUSES
            )
    for story_id, has_open_work in has_open_work_by_story.items():
        lifecycle.refresh_story(tx, story_id, cancelling=not has_open_work)
    validation.require_no_cycle(tx)
    return result


def accept_proposal_batch(
    tx: Transaction, actor: Actor, tag: str | None, previous_result: BulkAcceptResult
) -> BulkAcceptResult:
    result = previous_result.model_copy(deep=True)
    rows = tx.fetch_rows(_SELECT_NEXT_PROPOSALS, after=previous_result.cursor)
    for row in rows:
        task = get_task(tx, row.task_id)
        # The status of a story with slices is derived from them.
        if task.status is not Status.PROPOSED or task.slices_total or not _has_tag(tx, task, tag):
            continue
        if not row.is_complete:
            result.incomplete.append(task.id)
        elif row.had_commands:
            result.had_commands.append(task.id)
        elif blockers.list_cancelled_prerequisites(tx, task):
            result.after_cancelled.append(task.id)
        elif task.kind is TaskKind.SLICE or not tx.get_row(Task, story_id=task.id, status=Status.PROPOSED):
            edits.accept_task(tx, actor, task.id)
            result.accepted += 1
    result.cursor = rows[-1].task_id if len(rows) == _ACCEPT_BATCH_SIZE else None
    return result


def count_completed_imports(tx: Transaction, since: datetime) -> int:
    """Return the number of tasks imported as completed after `since`."""
    return int(tx.fetch_scalar(_COUNT_IMPORTED_COMPLETED, since=since))


def _update_identity(tx: Transaction, task_id: int, imported_task: ImportedTask) -> None:
    tx.update_rows_returning(
        ImportRecord, {"task_id": task_id}, **schema.build_identity_columns(imported_task)
    )


def _list_rewording_warnings(imported_task: ImportedTask, import_record: ImportRecord) -> list[str]:
    assert imported_task.fingerprint and import_record.fingerprint
    if imported_task.fingerprint.words[0] == import_record.fingerprint["words"][0]:
        return []
    return [
        f"{imported_task.source}: it has been reworded. "
        f"It was imported earlier as #{import_record.task_id}, which was not changed."
    ]


def _get_task_by_key(tx: Transaction, key: str) -> Task:
    if task := schema.find_task_by_key(tx, key):
        return task
    raise InvalidInputError(f"No task was imported with the key {quote_value(key)}.", "Send that task first.")


def _resolve_imported_project(
    tx: Transaction, imported_task: ImportedTask, warnings: list[str]
) -> str | None:
    if imported_task.project in tx.settings.projects:
        return imported_task.project
    if imported_task.project != NO_PROJECT:
        warnings.append(f"The project {imported_task.project} is not configured, so its tasks have none.")
    return None


def _resolve_story(tx: Transaction, imported_task: ImportedTask, warnings: list[str]) -> Task | None:
    """Return the story for `imported_task`.

    A task imported earlier as a slice may since have gained subtasks, which then become its siblings.
    """
    parent = _get_task_by_key(tx, imported_task.story) if imported_task.story else None
    if parent and parent.kind is TaskKind.SLICE:
        warnings.append(
            f"{imported_task.source}: its parent was imported earlier as the slice #{parent.id}, "
            "so it is imported as a sibling."
        )
        return get_task(tx, parent.story_id) if parent.story_id else None
    return parent


def _insert_task(
    tx: Transaction, actor: Actor, imported_task: ImportedTask, story: Task | None, project: str | None
) -> Task:
    if imported_task.kind is TaskKind.STORY and (story or imported_task.attempts):
        raise InvalidInputError(
            f"{imported_task.source} is a story, so it can have neither a story nor attempts.",
            "Make it a slice.",
        )
    created_at = min(imported_task.created_at or imported_task.closed_at or tx.now, tx.now)
    closed_at = None
    if imported_task.status in CLOSED_STATUSES:
        closed_at = min(imported_task.closed_at or created_at, tx.now)
    task = tx.insert_row_returning(
        Task,
        kind=imported_task.kind,
        status=imported_task.status,
        basis=VerdictBasis.IMPORTED if imported_task.status is Status.COMPLETED else None,
        priority=imported_task.priority,
        title=imported_task.title,
        plan=imported_task.plan,
        acceptance=imported_task.acceptance,
        tags=imported_task.tags,
        due=imported_task.due and _to_due_timestamp(tx, imported_task.due),
        project=project,
        story_id=story and story.id,
        held=bool(story and story.held),
        created_by=actor.name,
        created_at=created_at,
        status_since=closed_at or tx.now,
        closed_at=closed_at,
    )
    adjust_closed_count(tx, task, 1)
    tx.insert_row(
        ImportRecord,
        task_id=task.id,
        at=tx.now,
        had_commands=imported_task.had_commands,
        **schema.build_identity_columns(imported_task),
    )
    _insert_history(tx, actor, task, imported_task)
    events.record_event(tx, actor, "task:imported", task.id, text=imported_task.source, status=task.status)
    return task


def _to_due_timestamp(tx: Transaction, due: date) -> datetime:
    if isinstance(due, datetime):
        return due
    return datetime.combine(due, END_OF_DAY, tx.settings.timezone).astimezone(UTC)


def _import_history_part(tx: Transaction, actor: Actor, task: Task, imported_task: ImportedTask) -> None:
    expected_record = {"key": imported_task.key, "part_count": imported_task.part, "is_complete": False}
    if tx.update_rows_returning(ImportRecord, expected_record, part_count=imported_task.part + 1):
        previous_words = search_index.get_indexed_words(tx, task)
        _insert_history(tx, actor, task, imported_task)
        search_index.reindex_task(tx, task, previous_words, search_index.get_indexed_words(tx, task))


def _insert_history(tx: Transaction, actor: Actor, task: Task, imported_task: ImportedTask) -> None:
    for comment in imported_task.comments:
        tx.insert_row(
            Event,
            at=comment.at or task.created_at,
            type="task:commented",
            actor=comment.actor,
            task_id=task.id,
            text=comment.text,
            data={"imported_by": actor.name},
        )
    # An attempt in progress on this board must remain the latest.
    if imported_task.attempts and task.status in (Status.PROPOSED, *CLOSED_STATUSES):
        for number, attempt in enumerate(imported_task.attempts, task.attempt + 1):
            tx.insert_row(
                Attempt, **_build_attempt_columns(tx, attempt) | {"task_id": task.id, "number": number}
            )
        update_task(tx, task, attempt=task.attempt + len(imported_task.attempts))


def _build_attempt_columns(tx: Transaction, attempt: ImportedAttempt) -> dict[str, object]:
    columns = attempt.model_dump(include=set(Attempt.model_fields))
    if proof := columns["proof"]:
        # An approval from another board must never take effect, and its job ids refer to different jobs here.
        proof |= {"approval": None, "checks": [check | {"job": ""} for check in proof["checks"]]}
        proof["review"] = proof["review"] and proof["review"] | {"job": ""}
    if not attempt.ended_at:
        columns |= {"ended_at": tx.now, "outcome": AttemptOutcome.EXPIRED, "note": _UNFINISHED_ATTEMPT_NOTE}
    # The bot would resubmit a stale attempt, and would check out any unapproved commit to continue from it.
    if attempt.outcome is AttemptOutcome.STALE:
        columns["outcome"] = AttemptOutcome.EXPIRED
    if attempt.commit and not (
        columns["outcome"] is AttemptOutcome.APPROVED and _COMMIT_HASH_PATTERN.fullmatch(attempt.commit)
    ):
        evidence = f"{attempt.evidence or ''}\n\nIts commit was {attempt.commit}."
        columns |= {"commit": None, "evidence": evidence.strip()}
    return columns


def _has_tag(tx: Transaction, task: Task, tag: str | None) -> bool:
    if tag is None or tag in task.tags:
        return True
    return task.story_id is not None and tag in get_task(tx, task.story_id).tags
