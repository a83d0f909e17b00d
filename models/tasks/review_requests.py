"""Review requests to the team: one message per slice, and the evening summary of those that await a verdict."""

from collections.abc import Sequence
from datetime import datetime

from crewboard.models.core.enums import PIPELINE_ACTIONS
from crewboard.models.messages import outbox
from crewboard.models.store import Transaction
from crewboard.models.system.state import get_system_value, set_system_value
from crewboard.models.tables.messages import DeliveryMode, MessagePurpose, OutboxMessage
from crewboard.models.tables.tasks import Task
from crewboard.models.tasks import attempts, records
from crewboard.models.tasks.attempts import AttemptRef
from crewboard.models.tasks.views import TaskReference
from crewboard.models.verification.schema import Proof

_SUMMARY_KEY = "review_summary"
_SUMMARY_TEMPLATE = "notices/evening"


class ReviewView(TaskReference):
    """A slice in review, with its worker's submission."""

    assignee: str | None
    attempt: int
    expires_at: datetime | None
    project: str | None
    commit: str | None
    proves: list[str]
    run: str | None
    acceptance: str
    evidence: str
    proof: Proof | None


def build_review_view(tx: Transaction, task: Task) -> ReviewView:
    attempt = attempts.find_attempt(tx, AttemptRef.from_task(task))
    return ReviewView.from_row(
        task, evidence=(attempt and attempt.evidence) or "", proof=attempt and attempt.proof
    )


def request_review(tx: Transaction, task: Task) -> None:
    """Request a verdict, unless the bot's checks are still pending. Call when a slice has entered review."""
    if tx.settings.schedule.judge_at_once and task.pending_action not in PIPELINE_ACTIONS:
        _send_review_notification(tx, task, is_reminder=False)


def send_review_reminder(tx: Transaction, task: Task) -> None:
    _send_review_notification(tx, records.update_task(tx, task, remind_at=None), is_reminder=True)


def get_review_message_key(task: Task) -> str:
    return f"review:{task.id}:{task.attempt}"


def send_review_summary(tx: Transaction, ids: Sequence[int], omitted_count: int) -> None:
    """Send the summary of `ids`. `omitted_count` is the number of slices in review that do not fit."""
    if previous_summary := get_system_value(tx, _SUMMARY_KEY):
        outbox.finalize_messages(
            tx, previous_summary["message_key"], "notices/evening_over", {"has_successor": True}
        )
    message_key = f"evening:{tx.now.isoformat()}"
    set_system_value(tx, _SUMMARY_KEY, {"message_key": message_key, "ids": ids, "others": omitted_count})
    outbox.notify_team(
        tx, _SUMMARY_TEMPLATE, _build_summary_data(tx, ids, omitted_count), MessagePurpose.ALERT, message_key
    )


def remove_from_summary(tx: Transaction, task_id: int) -> None:
    """Remove a slice from the summary. Call when it has left review, through any interface."""
    summary = get_system_value(tx, _SUMMARY_KEY)
    if not summary or task_id not in summary["ids"]:
        return
    message_key = summary["message_key"]
    ids = [listed_id for listed_id in summary["ids"] if listed_id != task_id]
    set_system_value(tx, _SUMMARY_KEY, summary | {"ids": ids} if ids else None)
    is_unsent = any(
        not row.sent_at and row.delivery is not DeliveryMode.FINALIZE
        for row in tx.find_rows(OutboxMessage, message_key=message_key)
    )
    # Finalizing a message never sends a new one, so it suits only a summary that has been sent.
    rewrite = outbox.update_messages if is_unsent else outbox.finalize_messages
    if ids:
        rewrite(tx, message_key, _SUMMARY_TEMPLATE, _build_summary_data(tx, ids, summary["others"]))
    elif summary["others"]:
        rewrite(tx, message_key, "notices/evening_over", summary)
    else:
        outbox.finalize_messages(tx, message_key, "notices/evening_over", summary)


def _send_review_notification(tx: Transaction, task: Task, *, is_reminder: bool) -> None:
    data = {"task": build_review_view(tx, task), "is_reminder": is_reminder}
    outbox.notify_team(tx, "notices/review", data, message_key=get_review_message_key(task))


def _build_summary_data(tx: Transaction, ids: Sequence[int], omitted_count: int) -> dict[str, object]:
    items = []
    for task in (records.get_task(tx, listed_id) for listed_id in ids):
        attempt = attempts.find_attempt(tx, AttemptRef.from_task(task))
        fields = {name: getattr(task, name) for name in ("id", "title", "assignee", "attempt")}
        items.append(fields | {"evidence": (attempt and attempt.evidence) or ""})
    return {"reviews": {"items": items, "total": len(ids) + omitted_count}}
