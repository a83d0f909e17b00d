"""Claiming slices, and reserving a slice for one member, who must still claim it."""

from dataclasses import dataclass
from datetime import timedelta
from functools import cache

from sqlalchemy import ColumnElement, bindparam, exists, false, func, or_, select

from crewboard.models.core.enums import BOT_ACTOR, Actor, AttemptOutcome, Priority, Role, Status, TaskKind
from crewboard.models.core.errors import InvalidInputError, InvalidStatusError, NotClaimableError
from crewboard.models.members import members
from crewboard.models.messages import outbox
from crewboard.models.plans import gate
from crewboard.models.settings.schema import NO_PROJECT
from crewboard.models.store import Statement, Transaction, as_unindexed_filter
from crewboard.models.system import events
from crewboard.models.tables.agents import WORKER
from crewboard.models.tables.members import MEMBER
from crewboard.models.tables.tasks import ATTEMPT, SEARCH_WORD, TASK, Task
from crewboard.models.tasks import attempts, deadlines, dependencies, lifecycle, records, search_index
from crewboard.models.tasks.attempts import AttemptRef
from crewboard.models.tasks.views import TaskView

_RECENT_ACTIVITY_WINDOW = timedelta(hours=24)

# A slice with no blockers. It is ready for a member unless it has a `run` command, which the bot executes.
STARTABLE = (
    TASK.c.kind == TaskKind.SLICE,
    TASK.c.status == Status.PENDING,
    TASK.c.held == false(),
    TASK.c.waiting_on == 0,
)
READY = (*STARTABLE, TASK.c.run.is_(None))
IN_PROJECT = func.coalesce(TASK.c.project, NO_PROJECT) == bindparam("project")
NOT_RESERVED_FOR_ANOTHER = or_(TASK.c.reserved_for.is_(None), TASK.c.reserved_for == bindparam("claimant"))

_ANY_READY = Statement[tuple[int]](select(TASK.c.id).where(*READY).limit(1))
_tagged_ids_query = select(SEARCH_WORD.c.task_id).where(
    SEARCH_WORD.c.closed == false(), SEARCH_WORD.c.word == bindparam("tag")
)
_TAGGED_ID_SAMPLE = records.build_id_list_statement(_tagged_ids_query.limit(records.MAX_POINT_LOOKUPS + 1))

_member_load = (
    select(func.count())
    .where(
        or_(
            (TASK.c.assignee == MEMBER.c.name) & (TASK.c.status == Status.IN_PROGRESS),
            TASK.c.reserved_for == MEMBER.c.name,
        )
    )
    .scalar_subquery()
)
_WORKERS_BY_LOAD = Statement[tuple[str]](
    select(MEMBER.c.name)
    .where(
        MEMBER.c.role == Role.WORKER,
        MEMBER.c.removed_at.is_(None),
        # The bot's agents and remote workers claim as soon as they can, so a reservation would only add delay.
        ~MEMBER.c.is_run_by_bot,
        MEMBER.c.name.not_in(select(WORKER.c.name)),
        MEMBER.c.seen_at >= bindparam("since"),
    )
    .order_by(_member_load, MEMBER.c.seen_at.desc(), MEMBER.c.name)
)
_UNRESERVED_URGENT_IDS = Statement[tuple[int]](
    select(TASK.c.id)
    .where(*READY, TASK.c.priority == Priority.URGENT, TASK.c.reserved_for.is_(None))
    .order_by(TASK.c.id)
)


@dataclass(frozen=True)
class ClaimFilter:
    """The slices that a member asks to claim: one specific slice, or the best match."""

    member: str
    task_id: int | None = None
    tag: str | None = None
    project: str | None = None

    @property
    def description(self) -> str:
        tag_phrase = f" with the tag {self.tag}" if self.tag else ""
        project_phrase = f" in the project {self.project}" if self.project else ""
        return tag_phrase + project_phrase


def has_ready_slice(tx: Transaction) -> bool:
    return tx.fetch_first(_ANY_READY) is not None


def find_best_claimable(tx: Transaction, claim_filter: ClaimFilter) -> Task | None:
    values = {"claimant": claim_filter.member, "task": claim_filter.task_id, "project": claim_filter.project}
    has_rare_tag = False
    if claim_filter.tag is not None:
        values["tag"] = search_index.format_tag_word(claim_filter.tag)
        tagged_ids = records.fetch_ids(tx, _TAGGED_ID_SAMPLE, **values)
        has_rare_tag = len(tagged_ids) <= records.MAX_POINT_LOOKUPS
        values["ids"] = records.encode_ids(tagged_ids)
    statement = _build_claim_statement(
        by_id=claim_filter.task_id is not None,
        by_tag=claim_filter.tag is not None,
        has_rare_tag=has_rare_tag,
        by_project=bool(claim_filter.project),
    )
    return tx.fetch_first(statement, **values)


def claim_best_slice(tx: Transaction, actor: Actor, claim_filter: ClaimFilter) -> Task | None:
    """Claim the best slice that matches `claim_filter`. Return None if none is claimable now."""
    task = find_best_claimable(tx, claim_filter)
    return claim_slice(tx, actor, task) if task else None


def claim_slice(tx: Transaction, actor: Actor, task: Task) -> Task:
    """Claim `task`, which this transaction must have found to be `READY` for `actor`."""
    task = lifecycle.transition_task(
        tx,
        actor,
        task,
        lifecycle.CLAIM,
        assignee=actor.name,
        attempt=task.attempt + 1,
        **deadlines.compute_lease_deadlines(tx, is_agent=actor.is_agent),
    )
    attempts.start_attempt(tx, AttemptRef.from_task(task), actor.name)
    return task


def build_claim_error(tx: Transaction, claim_filter: ClaimFilter) -> NotClaimableError:
    """Return the error that explains why `claim_best_slice` found no match for `claim_filter`."""
    if claim_filter.task_id is None:
        return NotClaimableError(
            f"No slice{claim_filter.description} is claimable for you now.",
            "`claim --wait 10m` waits until one is claimable.",
        )
    task = records.get_slice(tx, claim_filter.task_id)
    hint = "`claim` picks the best claimable slice."
    if task.status is not Status.PENDING:
        return NotClaimableError(*lifecycle.describe_invalid_status(task, "it can't be claimed"))
    if task.held:
        return gate.build_not_claimable_error(tx, task)
    if prerequisites := dependencies.list_unfinished_prerequisites(tx, task):
        formatted_ids = ", ".join(str(prerequisite.id) for prerequisite in prerequisites)
        return NotClaimableError(
            f"Task {task.id} comes after {formatted_ids}, which must complete first.", hint
        )
    if task.reserved_for not in (None, claim_filter.member):
        return NotClaimableError(f"Task {task.id} is reserved for {task.reserved_for}.", hint)
    if task.run:
        return NotClaimableError(f"Task {task.id} has a run command, which the bot runs itself.", hint)
    return NotClaimableError(
        f"Task {task.id} is not a slice{claim_filter.description}.", "Pass only its number, with no filter."
    )


def reserve_slice(tx: Transaction, actor: Actor, task_id: int, name: str) -> Task:
    members.require_role(actor, Role.ORCHESTRATOR, "assign a task")
    task = records.get_slice(tx, task_id)
    member = members.get_member(tx, name)
    if task.status is not Status.PENDING:
        raise InvalidStatusError(*lifecycle.describe_invalid_status(task, "it can't be reserved"))
    if task.run:
        raise InvalidStatusError(
            f"Task {task.id} has a run command, which the bot runs itself.", f"See `show {task.id}`."
        )
    if member.is_run_by_bot and not (task.project and member.role is Role.WORKER):
        reason = "takes only slices that have a project" if member.role is Role.WORKER else "has no role work"
        raise InvalidInputError(
            f"The agent {member.name} {reason}, so it would never claim task {task.id}.",
            f"Assign it to someone else, or give it a project with `edit {task.id} --project NAME`.",
        )
    if task.reserved_for not in (None, member.name):
        expire_reservation(tx, task)
    task = records.update_task(
        tx, task, reserved_for=member.name, **deadlines.compute_reservation_deadlines(tx)
    )
    events.record_event(tx, actor, "task:reserved", task.id, addressee=member.name, member=member.name)
    if member.name != actor.name:
        outbox.notify_member(
            tx, member.name, "notices/reserved", {"task": TaskView.from_row(task), "actor": actor.name}
        )
    tx.notify_topics(lifecycle.WORK_AVAILABLE_TOPIC)
    return task


def expire_reservation(tx: Transaction, task: Task) -> None:
    records.update_task(tx, task, reserved_for=None, expires_at=None)
    events.record_event(
        tx, BOT_ACTOR, "task:lapsed", task.id, addressee=task.reserved_for, member=task.reserved_for
    )
    tx.notify_topics(lifecycle.WORK_AVAILABLE_TOPIC)


def list_unreserved_urgent_ids(tx: Transaction) -> list[int]:
    return tx.fetch_column(_UNRESERVED_URGENT_IDS)


def reserve_for_least_loaded_worker(tx: Transaction, task_id: int) -> bool:
    """Reserve a slice for the least loaded, recently active worker that has not already attempted it."""
    for name in tx.fetch_column(_WORKERS_BY_LOAD, since=tx.now - _RECENT_ACTIVITY_WINDOW):
        task = find_best_claimable(tx, ClaimFilter(name, task_id))
        if task and not task.reserved_for and not attempts.has_ever_held(tx, task, name):
            reserve_slice(tx, BOT_ACTOR, task_id, name)
            return True
    return False


@cache
def _build_claim_statement(
    *, by_id: bool, by_tag: bool, has_rare_tag: bool, by_project: bool
) -> Statement[Task]:
    conditions: list[ColumnElement[bool]] = [*READY, NOT_RESERVED_FOR_ANOTHER]
    if by_tag:
        conditions.append(_tagged_ids_query.where(SEARCH_WORD.c.task_id == TASK.c.id).exists())
    if by_project:
        conditions.append(IN_PROJECT)
    if by_id:
        conditions = [TASK.c.id == bindparam("task"), as_unindexed_filter(*conditions)]
    else:
        was_unclaimed = exists().where(
            ATTEMPT.c.task_id == TASK.c.id,
            ATTEMPT.c.worker == bindparam("claimant"),
            ATTEMPT.c.outcome == AttemptOutcome.UNCLAIMED,
        )
        conditions.append(or_(TASK.c.reserved_for.is_not(None), ~was_unclaimed))
        if has_rare_tag:
            conditions = [records.IN_ID_LIST, as_unindexed_filter(*conditions)]
    return Statement(select(TASK).where(*conditions).order_by(TASK.c.priority, TASK.c.id).limit(1))
