"""Members' changes to tasks: add, edit, comment, accept, cancel and reopen.

Accepting, cancelling or reopening a story applies to its slices.
"""

from collections.abc import Callable, Sequence
from typing import Any

from sqlalchemy import bindparam, func, select, text

from crewboard.models.core.enums import (
    BOT_ACTOR,
    CLOSED_STATUSES,
    Actor,
    AttemptOutcome,
    Priority,
    Status,
    TaskAction,
    TaskKind,
)
from crewboard.models.core.errors import ForbiddenError, InvalidStatusError, LimitReachedError
from crewboard.models.jobs.commands import stop_task_jobs
from crewboard.models.messages import escalations, outbox
from crewboard.models.queues import validation
from crewboard.models.queues.records import request_nudge
from crewboard.models.store import Statement, Transaction
from crewboard.models.system import events, projects
from crewboard.models.tables.messages import EscalationCause
from crewboard.models.tables.system import EVENT, Event
from crewboard.models.tables.tasks import IS_PROPOSED_SQL, TASK, Task
from crewboard.models.tasks import actions, attempts, blockers, dependencies, lifecycle, records, search_index
from crewboard.models.tasks.attempts import AttemptRef
from crewboard.models.tasks.views import TaskSummary, TaskView
from crewboard.models.verification import checks
from crewboard.models.verification.records import update_proof

MAX_PROPOSALS = 1000

# Changing one of these fields makes it different work, which gets a new attempt set.
_SCOPE_FIELDS = {"title", "plan", "acceptance", "after", *checks.CHECK_FIELDS}
# The fields that instruct an agent. The title does too if there is no plan.
_INSTRUCTION_FIELDS = {"plan", "acceptance", *checks.CHECK_FIELDS}
# The validity and the admission of the task's plan depend on these fields.
_ADMISSION_FIELDS = {"after", "project"}

MAX_COMMENTS = 1000
MAX_TOTAL_COMMENT_LENGTH = 1_000_000

_PROPOSAL_COUNT = Statement[tuple[int]](
    select(func.count()).where(text(IS_PROPOSED_SQL), TASK.c.created_by == bindparam("member"))
)

_COMMENT_TOTALS = Statement[tuple[int, int | None]](
    select(func.count(), func.sum(func.length(EVENT.c.text))).where(
        EVENT.c.task_id == bindparam("task"), EVENT.c.type == "task:commented"
    )
)


def add_slice(
    tx: Transaction,
    actor: Actor,
    title: str,
    *,
    story_id: int | None = None,
    after: Sequence[int] = (),
    priority: Priority | None = None,
    **columns: Any,
) -> Task:
    """Add a slice. It inherits its story's priority and project unless they are given."""
    story = None if story_id is None else records.get_story(tx, story_id)
    if story and story.status in CLOSED_STATUSES and not actor.can_orchestrate:
        raise InvalidStatusError(
            *lifecycle.describe_invalid_status(story, "only an orchestrator can add to it")
        )
    # An agent also reads a slice's story, so a slice is accepted only if its story is.
    is_accepted = actor.can_orchestrate and not (story and story.status is Status.PROPOSED)
    priority = priority or (story.priority if story else Priority.NORMAL)
    columns.setdefault(
        "project", story.project if story else projects.resolve_project_name(tx.settings, None)
    )
    columns["held"] = bool(story and story.held)
    task = _insert_task(
        tx, actor, TaskKind.SLICE, is_accepted, title=title, story_id=story_id, priority=priority, **columns
    )
    if after:
        task = dependencies.replace_prerequisites(tx, task, after)
    if after and story:
        validation.require_no_cycle(tx)
    if story and is_accepted:
        escalations.withdraw_escalation(tx, actor, escalations.format_task_subject(story.id))
    if story:
        lifecycle.refresh_story(tx, story.id)
    tx.notify_topics(lifecycle.WORK_AVAILABLE_TOPIC)
    return task


def add_story(tx: Transaction, actor: Actor, title: str, priority: Priority, **columns: Any) -> Task:
    return _insert_task(
        tx, actor, TaskKind.STORY, actor.can_orchestrate, title=title, priority=priority, **columns
    )


def edit_task(
    tx: Transaction,
    actor: Actor,
    task_id: int,
    *,
    after: Sequence[int] | None = None,
    from_plan_file: bool = False,
    **columns: Any,
) -> Task:
    original_task = task = records.get_task(tx, task_id) if after is None else records.get_slice(tx, task_id)
    if not actor.can_orchestrate and (task.status is not Status.PROPOSED or task.created_by != actor.name):
        raise ForbiddenError(
            "A worker can edit only their own proposals.", f"Suggest the change with `comment {task.id}`."
        )
    changed = {name: value for name, value in columns.items() if getattr(task, name) != value}
    is_plan_with_slices = task.planned and task.kind is TaskKind.STORY and task.slices_total
    if is_plan_with_slices and "project" in changed and not from_plan_file:
        # The plan's paths would be resolved in a repository that its slices do not use.
        raise InvalidStatusError(
            f"Task {task.id} is a plan, whose slices must change their project with it.",
            f"Set the project in its file, and then `plan edit {task.id} FILE`.",
        )
    fields = set(changed)
    if after is not None and set(after) != set(dependencies.list_prerequisite_ids(tx, task)):
        fields.add("after")
        task = dependencies.replace_prerequisites(tx, task, after)
        validation.require_no_cycle(tx)
    if not fields:
        return task
    if task.status in (*CLOSED_STATUSES, Status.LANDING) and fields & _SCOPE_FIELDS:
        raise InvalidStatusError(*lifecycle.describe_invalid_status(task, "its requirements can't change"))
    if fields & checks.CHECK_FIELDS:
        checks.validate_check_change(tx, actor, task, changed)
    if changed:
        task = records.update_task(tx, task, **changed)
        search_index.reindex_edited_task(tx, original_task, task)
    if fields & checks.CHECK_FIELDS:
        checks.validate_check_fields(actor, task)
        task = _invalidate_verification(tx, task)
    if fields & _INSTRUCTION_FIELDS or ("title" in fields and not task.plan):
        task = actions.restart_agent_run(tx, actor, task)
    holder = task.assignee if task.status is Status.IN_PROGRESS else None
    events.record_event(tx, actor, "task:edited", task.id, text=", ".join(sorted(fields)), addressee=holder)
    tx.notify_topics(lifecycle.WORK_AVAILABLE_TOPIC)
    if fields & _ADMISSION_FIELDS and (task.planned or task.story_id):
        request_nudge(tx)
    if task.kind is TaskKind.STORY or not fields & _SCOPE_FIELDS:
        return task
    if task.status in (Status.BLOCKED, Status.UNMERGED):
        return blockers.resume_slice(tx, actor, task, "The slice was edited.")
    attempt_changes = attempts.grant_attempt_set(tx, actor, task)
    return records.update_task(tx, task, **attempt_changes) if attempt_changes else task


def add_comment(tx: Transaction, actor: Actor, task: Task, text: str) -> None:
    comment_count, total_length = tx.fetch_rows(_COMMENT_TOTALS, task=task.id)[0]
    if comment_count >= MAX_COMMENTS or (total_length or 0) + len(text) > MAX_TOTAL_COMMENT_LENGTH:
        raise LimitReachedError(
            f"Task {task.id} has no room for that comment: the limit is {MAX_COMMENTS:,} comments, "
            f"and {MAX_TOTAL_COMMENT_LENGTH:,} characters in all.",
            "Continue in a new task, with `add TITLE`.",
        )
    record_comment(tx, actor, task, text)


def record_comment(tx: Transaction, actor: Actor, task: Task, text: str) -> None:
    """Add a comment without enforcing the comment limits."""
    previous_words = search_index.get_indexed_words(tx, task)
    holder = None if task.status in CLOSED_STATUSES else task.assignee
    events.record_event(tx, actor, "task:commented", task.id, text=text, addressee=holder)
    search_index.reindex_task(tx, task, previous_words, previous_words | search_index.extract_words(text))
    if holder and holder != actor.name:
        data = {"task": TaskSummary.from_row(task), "actor": actor.name, "text": text}
        outbox.notify_member(tx, holder, "notices/commented", data)


def save_late_submission(tx: Transaction, actor: Actor, task: Task, text: str) -> None:
    """Save a late submission as a comment. Repeating the same `text` saves it only once."""
    if not tx.get_row(Event, task_id=task.id, type="task:commented", actor=actor.name, text=text):
        add_comment(tx, actor, task, text)


def accept_task(tx: Transaction, actor: Actor, task_id: int) -> Task:
    for task in _select_targets(tx, task_id, lambda slice_task: slice_task.status is Status.PROPOSED):
        blockers.block_if_unable_to_proceed(tx, lifecycle.transition_task(tx, actor, task, lifecycle.ACCEPT))
    return records.get_task(tx, task_id)


def cancel_task(tx: Transaction, actor: Actor, task_id: int, reason: str | None = None) -> Task:
    open_slices = [row for row in tx.find_rows(Task, story_id=task_id) if row.status not in CLOSED_STATUSES]
    cancelled = [records.get_task(tx, task_id), *open_slices]
    for task in cancelled:
        cancelled_task = lifecycle.transition_task(
            tx,
            actor,
            task,
            lifecycle.CANCEL,
            note=reason,
            addressee=task.assignee,
            reason=reason,
            assignee=None,
        )
        stop_task_jobs(tx, actor, task.id)
        attempts.end_attempt_if_open(tx, actor, AttemptRef.from_task(task), AttemptOutcome.CANCELLED, reason)
        if task.assignee and task.assignee != actor.name:
            data = {"task": TaskSummary.from_row(cancelled_task), "actor": actor.name}
            outbox.notify_member(tx, task.assignee, "notices/cancelled", data)
    # Only after all cancellations, so that a story's slices do not each escalate about their predecessor.
    for dependent in _list_all_dependents(tx, cancelled):
        blockers.block_if_unable_to_proceed(tx, dependent)
    return records.get_task(tx, task_id)


def reopen_task(tx: Transaction, actor: Actor, task_id: int) -> Task:
    target_task = records.get_task(tx, task_id)
    reopened = _select_targets(
        tx, task_id, lambda slice_task: _should_reopen_with_story(tx, target_task, slice_task)
    )
    is_completed_story = target_task.kind is TaskKind.STORY and target_task.status is Status.COMPLETED
    if is_completed_story and reopened == [target_task]:
        raise InvalidStatusError(
            f"Every slice of story {task_id} has completed.",
            f"Reopen one of them, or add another with `add TITLE --story {task_id}`.",
        )
    for task in reopened:
        lifecycle.validate_transition(tx, actor, task, lifecycle.REOPEN)
        if actor.is_agent and task.attempt:
            # Use an attempt, or agents could approve and reopen indefinitely, with every cycle a success.
            task = records.update_task(tx, task, attempts_used=task.attempts_used + 1)
        attempt_changes = attempts.grant_attempt_set(tx, actor, task)
        lifecycle.transition_task(
            tx, actor, task, lifecycle.REOPEN, assignee=None, basis=None, commit=None, **attempt_changes
        )
    validation.require_no_cycle(tx)
    if target_task.kind is TaskKind.STORY:
        lifecycle.refresh_story(tx, target_task.id)
    for task in reopened:
        blockers.block_if_unable_to_proceed(tx, records.get_task(tx, task.id))
    for dependent in _list_all_dependents(tx, reopened):
        if dependent.status is not Status.BLOCKED:
            continue
        was_stopped = blockers.is_stopped_by(tx, dependent, EscalationCause.PREREQUISITE)
        if was_stopped and not blockers.list_cancelled_prerequisites(tx, dependent):
            blockers.resume_slice(tx, BOT_ACTOR, dependent, "Its cancelled prerequisite was reopened.")
    return records.get_task(tx, task_id)


def _insert_task(tx: Transaction, actor: Actor, kind: TaskKind, is_accepted: bool, **columns: Any) -> Task:
    if not actor.can_orchestrate and tx.fetch_scalar(_PROPOSAL_COUNT, member=actor.name) >= MAX_PROPOSALS:
        raise LimitReachedError(
            f"You have {MAX_PROPOSALS:,} proposals waiting, which is the limit.",
            "An orchestrator must first `accept ID` or `cancel ID` some of them.",
        )
    status = Status.PENDING if is_accepted else Status.PROPOSED
    task = tx.insert_row_returning(
        Task,
        kind=kind,
        status=status,
        created_by=actor.name,
        created_at=tx.now,
        status_since=tx.now,
        **columns,
    )
    checks.validate_check_fields(actor, task)
    search_index.reindex_task(tx, task, set(), search_index.extract_task_words(task))
    events.record_event(tx, actor, "task:added", task.id, status=status)
    if not actor.can_orchestrate:
        outbox.notify_team(
            tx,
            "notices/proposed",
            {"task": TaskView.from_row(task)},
            message_key=lifecycle.get_proposal_message_key(task),
        )
    return task


def _invalidate_verification(tx: Transaction, task: Task) -> Task:
    """Discard the results and the approval obtained under the old checks, which do not apply to the new ones."""
    changes: dict[str, Any] = {"failed_at_claim": False}
    if (task.resumes_at or task.status) is Status.REVIEW:
        update_proof(tx, AttemptRef.from_task(task), approval=None)
    if task.status is Status.REVIEW:
        escalations.withdraw_escalation(tx, BOT_ACTOR, escalations.format_task_subject(task.id))
        changes |= actions.prepare_action_changes(
            tx, task, TaskAction.PROVE if checks.needs_verification(task) else None
        )
    elif task.pending_action is TaskAction.BASELINE:
        changes |= actions.prepare_action_changes(tx, task, None)
    return records.update_task(tx, task, **changes)


def _should_reopen_with_story(tx: Transaction, story: Task, slice_task: Task) -> bool:
    """Return whether reopening `story` reopens `slice_task`.

    Reopening undoes the story's cancellation. It does not restore a slice cancelled earlier, or accept a proposal.
    """
    if slice_task.status is not Status.CANCELLED:
        return False
    if story.status is Status.CANCELLED and slice_task.closed_at != story.closed_at:
        return False
    return records.was_accepted(tx, slice_task)


def _select_targets(tx: Transaction, task_id: int, predicate: Callable[[Task], bool]) -> list[Task]:
    """Return the story's slices that satisfy `predicate` or, if there are none, the task itself."""
    task = records.get_task(tx, task_id)
    slices = tx.find_rows(Task, story_id=task.id) if task.kind is TaskKind.STORY else []
    return [slice_task for slice_task in slices if predicate(slice_task)] or [task]


def _list_all_dependents(tx: Transaction, tasks: list[Task]) -> list[Task]:
    ids = {task.id for task in tasks} | {task.story_id for task in tasks if task.story_id}
    dependents_by_id = {
        row.id: row for task_id in sorted(ids) for row in dependencies.list_dependents(tx, task_id)
    }
    return list(dependents_by_id.values())
