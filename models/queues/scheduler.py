"""Queue runs, and the chat card that tracks them.

`advance_queues` reads all its state from the store, so it is safe to call at any time, twice or late. Queues that are
started together share one card, across runs, until they are paused.
"""

import hashlib
from collections.abc import Sequence

from sqlalchemy import bindparam, select, update

from crewboard.models.core.enums import BOT_ACTOR, CLOSED_STATUSES, OWNER_NAME, Actor, Status
from crewboard.models.core.field_types import LiveView
from crewboard.models.jobs.commands import stop_job
from crewboard.models.jobs.logs import append_line, begin_run, finish_run
from crewboard.models.jobs.records import format_job_id
from crewboard.models.members import auth
from crewboard.models.messages import outbox
from crewboard.models.messages.escalations import withdraw_escalation
from crewboard.models.plans import gate
from crewboard.models.plans.records import PlanRow, list_queued_plans, list_unfinalized_plans
from crewboard.models.plans.validation import PlanValidator, RepositoryFileIndex
from crewboard.models.queues import admission, escalations, placement, records, views
from crewboard.models.queues.admission import AdmissionDecision
from crewboard.models.queues.views import QueueState
from crewboard.models.store import Statement, Transaction
from crewboard.models.system import events
from crewboard.models.system.state import is_paused
from crewboard.models.tables.jobs import Job
from crewboard.models.tables.messages import MessagePurpose
from crewboard.models.tables.plans import PLAN, PlanLocation, PlanSlice, Queue
from crewboard.models.tables.system import EVENT, Event
from crewboard.models.tables.tasks import TASK

_CARD_TEMPLATE = "queue/run"
_MAX_PLANS_SHOWN = 8

_MAX_NOTE_LENGTH = 300

_SLICE_EVENTS = Statement[Event](
    select(EVENT)
    .where(
        EVENT.c.task_id.in_(select(TASK.c.id).where(TASK.c.story_id == bindparam("plan"))),
        EVENT.c.id > bindparam("after"),
    )
    .order_by(EVENT.c.id)
)
_SET_LOGGED_EVENT = Statement[None](
    update(PLAN).where(PLAN.c.id == bindparam("plan")).values(last_logged_event_id=bindparam("event"))
)
_RESET_ACTIVATION_TIME = Statement[None](
    update(PLAN)
    .where(~PLAN.c.is_finalized, PLAN.c.queue == bindparam("queue_name"), PLAN.c.activated_at.is_not(None))
    .values(activated_at=bindparam("now"))
)


class QueueRunView(QueueState):
    queue: str
    watch_url: str | None


class QueueRunCard(LiveView):
    runs: list[QueueRunView]
    paused: bool


def build_run_card(tx: Transaction, queues: Sequence[Queue]) -> QueueRunCard:
    run_views = [
        QueueRunView(
            **dict(views.get_queue_state(tx, queue, plan_limit=_MAX_PLANS_SHOWN)),
            queue=queue.name,
            # The card outlives its requester's membership, and every member may read a run's log.
            watch_url=auth.create_watch_url(tx, queue.job_id, OWNER_NAME) if queue.job_id else None,
        )
        for queue in queues
    ]
    return QueueRunCard(runs=run_views, paused=is_paused(tx))


def start_run_card(tx: Transaction, queue_names: Sequence[str], *, as_reply: bool) -> QueueRunCard:
    """Start a message that tracks `queue_names`: the caller's reply if `as_reply`, otherwise a team notification."""
    queues = [queue for queue in records.list_queues(tx) if queue.name in queue_names]
    card = build_run_card(tx, queues)
    # Running a queue repeatedly from a script adds no messages.
    if as_reply or (
        not all(queue.message_key for queue in queues) and outbox.get_team_chat(tx) != outbox.CONSOLE
    ):
        card.message_key = f"queues:{tx.now.isoformat()}:{queues[0].name}"
        for queue in queues:
            records.update_queue(
                tx, queue, message_key=card.message_key, message_digest=_compute_card_digest(card)
            )
        records.request_nudge(tx)
        for message_key in {queue.message_key for queue in queues if queue.message_key}:
            if not tx.find_rows(Queue, message_key=message_key):
                outbox.finalize_messages(tx, message_key, "notices/run_moved", {})
        if not as_reply:
            outbox.notify_team(tx, _CARD_TEMPLATE, {"result": card}, MessagePurpose.ALERT, card.message_key)
    return card


def refresh_run_cards(tx: Transaction) -> None:
    queues_by_message_key: dict[str, list[Queue]] = {}
    for queue in records.list_queues(tx):
        if queue.message_key:
            queues_by_message_key.setdefault(queue.message_key, []).append(queue)
    for message_key, queues in queues_by_message_key.items():
        card = build_run_card(tx, queues)
        digest = _compute_card_digest(card)
        is_finished = not any(queue.enabled_at for queue in queues)
        if digest != queues[0].message_digest or is_finished:
            outbox.update_messages(tx, message_key, _CARD_TEMPLATE, {"result": card})
            tx.update_rows_returning(
                Queue,
                {"message_key": message_key},
                message_digest=digest,
                message_key=None if is_finished else message_key,
            )


def needs_advance(tx: Transaction) -> bool:
    return records.get_nudge_time(tx) is not None or any(
        views.has_stale_job(tx, queue) for queue in records.list_queues(tx)
    )


def advance_queues(tx: Transaction, file_index: RepositoryFileIndex) -> None:
    """Remove closed plans from their queues, and advance every enabled queue as far as possible."""
    for plan in list_unfinalized_plans(tx):
        if plan.activated_at:
            _log_slice_events(tx, plan)
        if plan.status in CLOSED_STATUSES:
            _finalize_closed_plan(tx, plan)
    validator = PlanValidator(tx, file_index)
    for queue in records.list_queues(tx):
        if views.has_stale_job(tx, queue):
            # The job was cancelled. Starting another immediately would undo the cancellation.
            disable_queue(tx, BOT_ACTOR, queue, "The run was cancelled, so the queue is paused.")
        elif queue.enabled_at and not escalations.find_park_escalation(tx, queue):
            _advance_queue(validator, queue)
    refresh_run_cards(tx)
    records.clear_nudge(tx)


def start_queue_run(tx: Transaction, actor: Actor, queue: Queue) -> Queue:
    job = begin_run(tx, actor, f"queue run {queue.name}", {"queue": queue.name})
    events.record_event(tx, actor, "queue:started", queue=queue.name, job_id=format_job_id(job.id))
    queue = records.update_queue(tx, queue, job_id=job.id)
    mode_description = (
        f"non-blocking, {queue.parallel_run} at a time" if queue.non_blocking else "in strict order"
    )
    append_queue_log(tx, queue, f"Running the queue {queue.name}, {mode_description}.")
    if is_paused(tx):
        append_queue_log(tx, queue, "The bot is paused, so nothing starts until it resumes.")
    return queue


def cancel_queue_run(tx: Transaction, actor: Actor, queue: Queue, reason: str) -> Queue:
    """Cancel the queue's run and prevent new claims on its slices. Active slices run to completion."""
    for plan in list_queued_plans(tx, queue.name):
        if plan.activated_at:
            gate.update_plan(tx, plan.id, activated_at=None)
    records.request_nudge(tx)
    if queue.job_id is None:
        return queue
    if tx.get_row(Job, id=queue.job_id):
        append_queue_log(tx, queue, reason)
        stop_job(tx, actor, queue.job_id)
    return _record_run_end(tx, queue, queue.job_id)


def disable_queue(tx: Transaction, actor: Actor, queue: Queue, reason: str) -> Queue:
    if not escalations.find_park_escalation(tx, queue):
        withdraw_escalation(tx, actor, records.format_queue_subject(queue.name))
    if queue.enabled_at:
        events.record_event(tx, actor, "queue:paused", queue=queue.name)
    return records.update_queue(tx, cancel_queue_run(tx, actor, queue, reason), enabled_at=None)


def reset_unclaimed_timeout(tx: Transaction, queues: Sequence[Queue]) -> None:
    """Restart the timeout for unclaimed plans, after an answer or when the bot resumes."""
    for queue in queues:
        tx.execute_statement_returning(_RESET_ACTIVATION_TIME, queue_name=queue.name, now=tx.now)
    records.request_nudge(tx)


def append_queue_log(tx: Transaction, queue: Queue, line: str) -> None:
    if queue.job_id and tx.get_row(Job, id=queue.job_id):
        append_line(tx, queue.job_id, line)


def _compute_card_digest(card: QueueRunCard) -> str:
    # The watch URL differs each time that it is generated.
    card_json = card.model_dump_json(exclude={"runs": {"__all__": {"watch_url"}}})
    return hashlib.sha256(card_json.encode()).hexdigest()


def _advance_queue(validator: PlanValidator, queue: Queue) -> None:
    tx = validator.tx
    decision = admission.decide_admission(validator, queue)
    for plan in decision.plans:
        if plan.activated_at and plan not in decision.admitted:
            gate.update_plan(tx, plan.id, activated_at=None)
            blocker_cause = next(
                (blocker.cause for blocker in decision.blockers if blocker.plan == plan), None
            )
            if decision.admitted:
                append_queue_log(tx, queue, blocker_cause or f"Plan {plan.name} waits for its turn again.")
    newly_admitted = [plan for plan in decision.admitted if not plan.activated_at]
    if newly_admitted and not is_paused(tx):
        queue = queue if queue.job_id else start_queue_run(tx, BOT_ACTOR, queue)
        for plan in newly_admitted:
            gate.update_plan(
                tx, plan.id, activated_at=tx.now, last_logged_event_id=events.get_latest_event_id(tx)
            )
            append_queue_log(tx, queue, f"Plan {plan.name} has its turn.")
    if queue.job_id and not decision.admitted:
        queue = _finish_queue_run(tx, queue, queue.job_id, decision)
    escalations.reconcile_queue_escalation(validator, queue, decision)


def _finish_queue_run(tx: Transaction, queue: Queue, job_id: int, decision: AdmissionDecision) -> Queue:
    for blocker in decision.blockers:
        append_queue_log(tx, queue, f"{blocker.cause} {blocker.remedy}")
    if not decision.blockers:
        append_queue_log(tx, queue, "No plan is left to run." if decision.plans else "The queue is empty.")
    error = decision.blockers[0].cause if decision.blockers else None
    finish_run(tx, job_id, succeeded=not error, error=error)
    return _record_run_end(tx, queue, job_id)


def _record_run_end(tx: Transaction, queue: Queue, job_id: int) -> Queue:
    events.record_event(tx, BOT_ACTOR, "queue:ended", queue=queue.name, job_id=format_job_id(job_id))
    return records.update_queue(tx, queue, job_id=None, last_job_id=job_id)


def _finalize_closed_plan(tx: Transaction, plan: PlanRow) -> None:
    """Remove a closed plan from its queue.

    A slice reopened later is claimable if the plan had landed, and otherwise waits to be queued again.
    """
    has_landed = plan.status is Status.COMPLETED
    location = PlanLocation.POOL if has_landed or plan.location is PlanLocation.POOL else PlanLocation.SHELF
    gate.update_plan(tx, plan.id, location=location, activated_at=None, is_finalized=True)
    events.record_event(
        tx, BOT_ACTOR, "plan:landed" if has_landed else "plan:cancelled", plan=plan.name, queue=plan.queue
    )
    restarted = placement.restart_corrected_slices(tx, plan) if has_landed and plan.fixes else []
    if plan.location is PlanLocation.QUEUE and plan.queue:
        queue = records.get_queue(tx, plan.queue)
        append_queue_log(tx, queue, f"Plan {plan.name} {'has landed' if has_landed else 'was cancelled'}.")
        for task in restarted:
            append_queue_log(tx, queue, f"It corrects #{task.id}, which is retried.")


def _log_slice_events(tx: Transaction, plan: PlanRow) -> None:
    if not (new_events := tx.fetch_rows(_SLICE_EVENTS, plan=plan.id, after=plan.last_logged_event_id)):
        return
    queue = records.get_plan_queue(tx, plan)
    for event in new_events:
        event_name = event.type.partition(":")[2].replace("_", " ")
        plan_slice = tx.get_row(PlanSlice, task_id=event.task_id)
        key = plan_slice.key if plan_slice else f"#{event.task_id}"
        note = f": {' '.join(event.text.split())[:_MAX_NOTE_LENGTH]}" if event.text else ""
        line = f"{plan.name}/{key} (#{event.task_id}) {event_name}, by {event.actor}{note}"
        append_queue_log(tx, queue, line)
    tx.execute_statement_returning(_SET_LOGGED_EVENT, plan=plan.id, event=new_events[-1].id)
