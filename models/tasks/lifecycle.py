"""The transition table: the only way to change a task's status."""

from dataclasses import dataclass
from enum import Enum
from typing import Any

from sqlalchemy import bindparam, func, select

from crewboard.models.agents import registry
from crewboard.models.core.enums import (
    AGENT_ACTIONS,
    BOT_ACTOR,
    CLOSED_STATUSES,
    OPEN_STATUSES,
    PIPELINE_ACTIONS,
    STOPPED_STATUSES,
    Actor,
    AttemptOutcome,
    Role,
    Status,
    TaskAction,
    TaskKind,
)
from crewboard.models.core.errors import (
    ForbiddenError,
    InvalidStatusError,
    NotClaimableError,
    SelfVerifyError,
)
from crewboard.models.jobs.commands import stop_task_jobs
from crewboard.models.members.members import require_role
from crewboard.models.messages import escalations, outbox
from crewboard.models.queues.records import request_nudge
from crewboard.models.store import Statement, Transaction
from crewboard.models.system import events
from crewboard.models.tables.tasks import TASK, Task
from crewboard.models.tasks import actions, attempts, dependencies, records, review_requests, search_index
from crewboard.models.tasks.review_requests import get_review_message_key
from crewboard.models.tasks.views import TaskReference

# Signalled whenever a slice may have become claimable.
WORK_AVAILABLE_TOPIC = "work_available"

PROPOSED, PENDING, IN_PROGRESS, REVIEW, LANDING, BLOCKED, ERRORED, UNMERGED, COMPLETED, CANCELLED = Status


class AllowedActor(Enum):
    ANYONE = "anyone"
    HOLDER = "holder"
    HOLDER_OR_ORCHESTRATOR = "holder or orchestrator"
    ORCHESTRATOR = "orchestrator"
    INDEPENDENT = "orchestrator who never held it"
    HUMAN_OWNER = "owner who is a person"
    BOT = "bot"


@dataclass(frozen=True)
class Transition:
    verb: str
    # Names the event, and completes "it can't be ...".
    participle: str
    sources: tuple[Status, ...]
    # The first is the default.
    targets: tuple[Status, ...]
    allowed_actor: AllowedActor


_CANCELLABLE = tuple(status for status in OPEN_STATUSES if status is not LANDING)

ACCEPT = Transition("accept", "accepted", (PROPOSED,), (PENDING,), AllowedActor.ORCHESTRATOR)
CLAIM = Transition("claim", "claimed", (PENDING,), (IN_PROGRESS,), AllowedActor.ANYONE)
UNCLAIM = Transition("unclaim", "unclaimed", (IN_PROGRESS,), (PENDING,), AllowedActor.HOLDER_OR_ORCHESTRATOR)
EXPIRE = Transition("expire", "expired", (IN_PROGRESS,), (PENDING,), AllowedActor.BOT)
REPORT = Transition("report", "reported", (IN_PROGRESS,), (REVIEW,), AllowedActor.HOLDER)
APPROVE = Transition("approve", "approved", (REVIEW,), (COMPLETED, LANDING), AllowedActor.INDEPENDENT)
OVERRIDE = Transition("override", "approved", (REVIEW,), (COMPLETED, LANDING), AllowedActor.HUMAN_OWNER)
REJECT = Transition("reject", "rejected", (REVIEW,), (IN_PROGRESS, PENDING), AllowedActor.ORCHESTRATOR)
SEND_BACK = Transition("send back", "sent_back", (REVIEW,), (IN_PROGRESS, PENDING), AllowedActor.BOT)
LAND = Transition("land", "landed", (LANDING,), (COMPLETED,), AllowedActor.BOT)
FAIL_LANDING = Transition("land", "unmerged", (LANDING,), (UNMERGED,), AllowedActor.BOT)
ASK = Transition("ask about", "blocked", (IN_PROGRESS, REVIEW), (BLOCKED,), AllowedActor.HOLDER)
BLOCK = Transition("block", "blocked", (PENDING, IN_PROGRESS, REVIEW), (BLOCKED,), AllowedActor.BOT)
ERROR = Transition("stop", "errored", (IN_PROGRESS, REVIEW, LANDING), (ERRORED,), AllowedActor.BOT)
RETRY = Transition(
    "retry", "retried", STOPPED_STATUSES, (PENDING, IN_PROGRESS, REVIEW, LANDING), AllowedActor.ORCHESTRATOR
)
CANCEL = Transition("cancel", "cancelled", _CANCELLABLE, (CANCELLED,), AllowedActor.ORCHESTRATOR)
REOPEN = Transition("reopen", "reopened", CLOSED_STATUSES, (PENDING,), AllowedActor.ORCHESTRATOR)
# A story's status is derived from the statuses of its slices.
DERIVE = Transition("derive", "derived", tuple(Status), tuple(Status), AllowedActor.BOT)

_NEXT_STEP_HINTS = {
    PROPOSED: "An orchestrator can `accept {id}`.",
    PENDING: "To work on it, `claim {id}`.",
    IN_PROGRESS: "Its holder can `report {id}` or `unclaim {id}`.",
    REVIEW: "An orchestrator can `verify {id}`.",
    LANDING: "The bot is landing it. `show {id}` shows the progress.",
    **dict.fromkeys(STOPPED_STATUSES, "`show {id}` says why, and an orchestrator can `retry {id}`."),
    **dict.fromkeys(CLOSED_STATUSES, "An orchestrator can `reopen {id}`."),
}

_CLEARED_COLUMNS = dict.fromkeys(
    ("reserved_for", "expires_at", "remind_at", "reason", "resumes_at", "pending_action")
)

_SLICE_COUNTS = Statement[tuple[Status, int]](
    select(TASK.c.status, func.count()).where(TASK.c.story_id == bindparam("story")).group_by(TASK.c.status)
)


def get_proposal_message_key(task: Task) -> str:
    return f"proposal:{task.id}"


def describe_invalid_status(task: Task, consequence: str) -> tuple[str, str]:
    """Return the message and the hint for an operation that the task's status does not allow."""
    holder = f" with {task.assignee}" if task.status is IN_PROGRESS and task.assignee else ""
    has_next_step = task.kind is TaskKind.SLICE or task.status in CLOSED_STATUSES
    hint = _NEXT_STEP_HINTS[task.status] if has_next_step else "See `show {id}`."
    return f"Task {task.id} is {task.status.phrase}{holder}, so {consequence}.", hint.format(id=task.id)


def validate_transition(tx: Transaction, actor: Actor, task: Task, transition: Transition) -> None:
    """Raise unless the table allows `actor` to make `transition` now."""
    if transition.allowed_actor in (AllowedActor.ORCHESTRATOR, AllowedActor.INDEPENDENT):
        require_role(actor, Role.ORCHESTRATOR, f"{transition.verb} a task")
    if task.status not in transition.sources:
        error_type = NotClaimableError if transition is CLAIM else InvalidStatusError
        raise error_type(*describe_invalid_status(task, f"it can't be {transition.participle}"))
    match transition.allowed_actor:
        case AllowedActor.HOLDER | AllowedActor.HOLDER_OR_ORCHESTRATOR if task.assignee != actor.name:
            if transition.allowed_actor is AllowedActor.HOLDER or not actor.can_orchestrate:
                raise ForbiddenError(
                    f"Task {task.id} is held by {task.assignee}, so you can't {transition.verb} it.",
                    "`list --mine` shows yours, and `claim` finds you another.",
                )
        case AllowedActor.INDEPENDENT if attempts.has_ever_held(tx, task, actor.name):
            hint = f"Ask another orchestrator to `verify {task.id}`."
            if _is_human_owner(actor):
                hint += f" If you work alone, use `verify {task.id} --approve --override`."
            raise SelfVerifyError(f"You worked on task {task.id}, so you can't approve it.", hint)
        case AllowedActor.HUMAN_OWNER if not _is_human_owner(actor):
            raise SelfVerifyError(
                "Only an owner who is a person can approve their own work.",
                f"Ask another orchestrator to `verify {task.id}`.",
            )
        case AllowedActor.BOT if actor is not BOT_ACTOR:
            raise ForbiddenError(f"Only the bot can {transition.verb} a task.", f"See `show {task.id}`.")


def transition_task(
    tx: Transaction,
    actor: Actor,
    task: Task,
    transition: Transition,
    *,
    to: Status | None = None,
    note: str | None = None,
    addressee: str | None = None,
    **changes: Any,
) -> Task:
    """Apply `transition`, with its event and side effects. The event goes to the inbox of `addressee`."""
    validate_transition(tx, actor, task, transition)
    if transition in (APPROVE, OVERRIDE) and task.pending_action in PIPELINE_ACTIONS:
        raise InvalidStatusError(
            f"The checks of task {task.id} have not passed yet.", f"See `show {task.id}`."
        )
    target = to or transition.targets[0]
    if target not in transition.targets:
        raise ValueError(f"to must be one of {transition.targets} for {transition.verb!r}; got {target!r}")
    entry_changes = {
        "status": target,
        "status_since": tx.now,
        "closed_at": tx.now if target in CLOSED_STATUSES else None,
    }
    if task.pending_action:
        entry_changes["generation"] = task.generation + 1
    if task.kind is TaskKind.SLICE:
        entry_changes |= actions.get_status_entry_changes(tx, task, target)
    rows = tx.update_rows_returning(
        Task, {"id": task.id, "status": task.status}, **_CLEARED_COLUMNS | changes | entry_changes
    )
    if not rows:
        raise InvalidStatusError(
            *describe_invalid_status(records.get_task(tx, task.id), f"it can't be {transition.participle}")
        )
    search_index.reindex_after_transition(tx, task, rows[0])
    event = target if transition is DERIVE else transition.participle
    events.record_event(tx, actor, f"task:{event}", task.id, text=note, addressee=addressee, status=target)
    _apply_side_effects(tx, actor, task, rows[0], note)
    return rows[0]


def refresh_story(tx: Transaction, story_id: int, *, cancelling: bool = False) -> Task:
    story = records.get_task(tx, story_id)
    if story.planned:
        request_nudge(tx)
    counts = dict(tx.fetch_rows(_SLICE_COUNTS, story=story_id))
    total = sum(counts.values()) - counts.get(CANCELLED, 0)
    progress: dict[str, Any] = {"slices_total": total, "slices_done": counts.get(COMPLETED, 0)}
    # Declining a proposed slice does not cancel its story.
    status = (
        story.status if not total and records.is_unplanned(tx, story) else _derive_story_status(set(counts))
    )
    if status is PROPOSED and story.status is not PROPOSED:
        status = PENDING  # A proposed slice does not revoke its story's acceptance.
    if story.status is PROPOSED and set(counts) - {CANCELLED} == {PROPOSED, COMPLETED}:
        status = PROPOSED  # Slices that were imported as completed do not imply acceptance of the rest.
    # A cancelled story must not become completed because its other slices were.
    if status is story.status or (cancelling and story.status is CANCELLED):
        return records.update_task(tx, story, **progress)
    return transition_task(tx, BOT_ACTOR, story, DERIVE, to=status, basis=None, **progress)


def _derive_story_status(statuses: set[Status]) -> Status:
    uncancelled = statuses - {CANCELLED}
    if not uncancelled:
        return CANCELLED
    if uncancelled in ({COMPLETED}, {PROPOSED}):
        return uncancelled.pop()
    if uncancelled.intersection(STOPPED_STATUSES):
        return BLOCKED
    return PENDING if uncancelled <= {PROPOSED, PENDING} else IN_PROGRESS


def _apply_side_effects(
    tx: Transaction, actor: Actor, previous_task: Task, task: Task, note: str | None
) -> None:
    records.adjust_closed_count(tx, previous_task, -1)
    records.adjust_closed_count(tx, task, 1)
    if task.planned:
        request_nudge(tx)
    if task.status in (PENDING, COMPLETED):
        tx.notify_topics(WORK_AVAILABLE_TOPIC)
    if COMPLETED in (previous_task.status, task.status):
        dependencies.recount_dependents(tx, task)
    may_have_review_escalation = previous_task.status is REVIEW and previous_task.generation
    if previous_task.status in STOPPED_STATUSES or task.kind is TaskKind.STORY or may_have_review_escalation:
        escalations.withdraw_escalation(tx, actor, escalations.format_task_subject(task.id))
    # An agent that asks or unclaims from inside its job is allowed to exit and report its cost.
    is_revoked = (
        previous_task.status is IN_PROGRESS and previous_task.project and actor.name != previous_task.assignee
    )
    if previous_task.pending_action or is_revoked:
        stop_task_jobs(tx, actor, task.id)
    if previous_task.pending_action in AGENT_ACTIONS:
        tx.notify_topics(registry.AGENTS_TOPIC)
    if previous_task.pending_action is TaskAction.COMPETE:
        attempts.end_open_attempts(tx, actor, task, AttemptOutcome.CANCELLED)
    if previous_task.status is PROPOSED:
        data = {"task": TaskReference.from_row(task), "actor": actor.name, "note": note}
        outbox.finalize_messages(tx, get_proposal_message_key(previous_task), "notices/proposal_over", data)
    if previous_task.status is REVIEW:
        data = {"task": TaskReference.from_row(task), "actor": actor.name, "note": note}
        outbox.finalize_messages(tx, get_review_message_key(previous_task), "notices/review_over", data)
        review_requests.remove_from_summary(tx, task.id)
    if task.story_id:
        refresh_story(tx, task.story_id, cancelling=task.status is CANCELLED)


def _is_human_owner(actor: Actor) -> bool:
    return actor.role is Role.OWNER and not actor.is_agent
