"""Escalations: questions and stopped work that wait for a person. `tasks.answers` applies the answers."""

from collections.abc import Sequence
from datetime import datetime
from typing import Annotated

from pydantic import BeforeValidator
from sqlalchemy import bindparam, func, select

from crewboard.models.core.enums import BOT_ACTOR, Actor
from crewboard.models.core.errors import EscalationNotFoundError, InvalidStatusError
from crewboard.models.core.field_types import Page, View
from crewboard.models.messages import outbox
from crewboard.models.queues import escalation_summary
from crewboard.models.queues.escalation_summary import QueueEscalationSummary
from crewboard.models.store import Statement, Transaction
from crewboard.models.system import events
from crewboard.models.tables.messages import ESCALATION, Escalation, EscalationCause, MessagePurpose
from crewboard.models.tables.tasks import Task
from crewboard.models.tasks.attempts import list_attempt_views
from crewboard.models.tasks.views import AttemptView

_MAX_ATTEMPTS_SHOWN = 3
_NOTICE_TEMPLATE = "notices/escalation"

_is_open = ESCALATION.c.closed_at.is_(None)
_OPEN = Statement[Escalation](
    select(ESCALATION)
    .where(_is_open)
    .order_by(ESCALATION.c.id)
    .limit(bindparam("limit"))
    .offset(bindparam("offset"))
)
_OPEN_COUNT = Statement[tuple[int]](select(func.count()).select_from(ESCALATION).where(_is_open))
_OPEN_BY_SUBJECT = Statement[Escalation](
    select(ESCALATION).where(_is_open, ESCALATION.c.subject == bindparam("subject"))
)
_ACKNOWLEDGED_BY = Statement[Escalation](
    select(ESCALATION).where(_is_open, ESCALATION.c.taken_by == bindparam("name"))
)
_DUE = Statement[tuple[int]](
    select(ESCALATION.c.id).where(_is_open, ESCALATION.c.raise_again_at <= bindparam("now"))
)


class EscalationView(View):
    id: Annotated[str, BeforeValidator(lambda id: f"e{id}" if isinstance(id, int) else id)]
    cause: EscalationCause
    task: int | None
    title: str | None
    text: str
    options: list[str]
    tried: list[AttemptView]
    raised_by: str
    raised_at: datetime
    times_raised: int
    taken_by: str | None
    closed_at: datetime | None
    answered_by: str | None
    answer: str | None
    # The queue that is parked on this escalation.
    queue: QueueEscalationSummary | None


def format_task_subject(task_id: int) -> str:
    return f"task:{task_id}"


def build_escalation_view(tx: Transaction, escalation: Escalation) -> EscalationView:
    task = tx.get_row(Task, id=escalation.task_id)
    attempt_views = []
    if task and escalation.cause is not EscalationCause.QUESTION:
        attempt_views = list_attempt_views(tx, task.id)
    return EscalationView.from_row(
        escalation,
        queue=escalation_summary.find_queue_summary(tx, escalation.subject, task),
        task=escalation.task_id,
        title=task and task.title,
        tried=attempt_views[-_MAX_ATTEMPTS_SHOWN:],
    )


def list_open_escalations(tx: Transaction, limit: int, offset: int = 0) -> Page[EscalationView]:
    rows = tx.fetch_rows(_OPEN, limit=limit, offset=offset)
    return Page[EscalationView](
        items=[build_escalation_view(tx, row) for row in rows], total=tx.fetch_scalar(_OPEN_COUNT)
    )


def find_open_escalation(tx: Transaction, subject: str) -> Escalation | None:
    return tx.fetch_first(_OPEN_BY_SUBJECT, subject=subject)


def get_open_escalation(tx: Transaction, escalation_id: int) -> Escalation:
    escalation = tx.get_row(Escalation, id=escalation_id)
    hint = "`escalations` shows those that are open."
    if escalation is None:
        raise EscalationNotFoundError(f"There is no escalation e{escalation_id}.", hint)
    if escalation.closed_at:
        close_reason = (
            f"{escalation.answered_by} answered it" if escalation.answered_by else "it no longer applies"
        )
        raise InvalidStatusError(f"Escalation e{escalation_id} is closed: {close_reason}.", hint)
    return escalation


def raise_escalation(
    tx: Transaction,
    actor: Actor,
    subject: str,
    cause: EscalationCause,
    text: str,
    options: Sequence[str] = (),
    task_id: int | None = None,
) -> Escalation:
    """Create and announce an escalation, or return the one that is already open for `subject`."""
    if existing := find_open_escalation(tx, subject):
        return existing
    escalation = tx.insert_row_returning(
        Escalation,
        cause=cause,
        subject=subject,
        task_id=task_id,
        raised_by=actor.name,
        raised_at=tx.now,
        raise_again_at=tx.now + tx.settings.stale.escalation,
        options=list(options),
        text=text,
    )
    events.record_event(tx, actor, "escalation:raised", escalation=escalation.id)
    _post_notice(tx, escalation)
    return escalation


def list_due_reminders(tx: Transaction) -> list[int]:
    return tx.fetch_column(_DUE, now=tx.now)


def send_reminder(tx: Transaction, escalation_id: int) -> bool:
    escalation = tx.get_row(Escalation, id=escalation_id)
    if not escalation or not escalation.raise_again_at or escalation.raise_again_at > tx.now:
        return False
    next_reminder_at = tx.now + tx.settings.stale.escalation
    changes = {"times_raised": escalation.times_raised + 1, "raise_again_at": next_reminder_at}
    _post_notice(tx, _update_escalation(tx, escalation, **changes))
    return True


def acknowledge_escalation(tx: Transaction, actor: Actor, escalation_id: int) -> Escalation:
    """Assign the escalation to `actor` and stop its reminders. It stays open, and in the digest, until answered."""
    escalation = _update_escalation(
        tx, get_open_escalation(tx, escalation_id), taken_by=actor.name, raise_again_at=None
    )
    events.record_event(tx, actor, "escalation:taken", escalation=escalation.id)
    refresh_notice(tx, escalation)
    return escalation


def refresh_notice(tx: Transaction, escalation: Escalation) -> None:
    data = {"escalation": build_escalation_view(tx, escalation)}
    outbox.update_messages(tx, _get_message_key(escalation), _NOTICE_TEMPLATE, data)


def release_acknowledgements(tx: Transaction, name: str) -> None:
    for escalation in tx.fetch_rows(_ACKNOWLEDGED_BY, name=name):
        _update_escalation(tx, escalation, taken_by=None, raise_again_at=tx.now)


def close_escalation(
    tx: Transaction, escalation: Escalation, actor: Actor = BOT_ACTOR, answer: str | None = None
) -> Escalation:
    answered_by = actor.name if answer else None
    escalation = _update_escalation(
        tx, escalation, closed_at=tx.now, raise_again_at=None, answered_by=answered_by, answer=answer
    )
    events.record_event(tx, actor, "escalation:closed", escalation=escalation.id)
    data = {"escalation": build_escalation_view(tx, escalation)}
    outbox.finalize_messages(tx, _get_message_key(escalation), _NOTICE_TEMPLATE, data)
    return escalation


def withdraw_escalation(tx: Transaction, actor: Actor, subject: str) -> None:
    """Close the open escalation for `subject`, if any, because it was resolved without an answer."""
    if escalation := find_open_escalation(tx, subject):
        close_escalation(tx, escalation, actor)


def _post_notice(tx: Transaction, escalation: Escalation) -> None:
    data = {"escalation": build_escalation_view(tx, escalation)}
    # One cancellation can stop thousands of slices, whose alerts would delay all other alerts for hours.
    purpose = MessagePurpose.ALERT
    if escalation.cause is EscalationCause.PREREQUISITE:
        team_chat = outbox.get_team_chat(tx)
        if outbox.has_alert_burst(tx, team_chat.chat_id):
            purpose = MessagePurpose.NOTIFICATION
    outbox.notify_team(tx, _NOTICE_TEMPLATE, data, purpose, _get_message_key(escalation))


def _get_message_key(escalation: Escalation) -> str:
    return f"escalation:{escalation.id}"


def _update_escalation(tx: Transaction, escalation: Escalation, **changes: object) -> Escalation:
    return tx.update_rows_returning(Escalation, {"id": escalation.id}, **changes)[0]
