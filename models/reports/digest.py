"""The digest: the morning summary of the board."""

from datetime import datetime, timedelta

from sqlalchemy import bindparam, func, select

from crewboard.models.core.enums import BOT_ACTOR, OPEN_STATUSES, Status, TaskKind, VerdictBasis
from crewboard.models.core.field_types import Page, View
from crewboard.models.members import members
from crewboard.models.messages import escalations, outbox
from crewboard.models.messages.escalations import EscalationView
from crewboard.models.queues.views import QueueState, list_notable_queues
from crewboard.models.reports import status
from crewboard.models.reports.status import AgentView, BudgetUsage
from crewboard.models.store import Statement, Transaction
from crewboard.models.system.state import PauseState, get_pause_state, get_system_timestamp, set_system_value
from crewboard.models.tables.messages import MessagePurpose
from crewboard.models.tables.tasks import TASK, Task
from crewboard.models.tasks.queries import TaskFilter, count_slices_by_status, get_task_page
from crewboard.models.tasks.views import TaskSummary
from crewboard.models.transfer import importer

_MAX_DIGEST_ITEMS = 8
_LAST_DIGEST_KEY = "last_digest"

_is_finished_since = (
    TASK.c.kind == TaskKind.SLICE,
    TASK.c.status == Status.COMPLETED,
    TASK.c.closed_at > bindparam("since"),
    TASK.c.basis.is_distinct_from(VerdictBasis.IMPORTED),
)
_is_overdue = (TASK.c.status.in_(OPEN_STATUSES), TASK.c.due < bindparam("now"))
_select_task_count = select(func.count()).select_from(TASK)
_SELECT_FINISHED = Statement[Task](
    select(TASK).where(*_is_finished_since).order_by(TASK.c.closed_at.desc()).limit(_MAX_DIGEST_ITEMS)
)
_COUNT_FINISHED = Statement[tuple[int]](_select_task_count.where(*_is_finished_since))
_COUNT_SELF_APPROVED = Statement[tuple[int]](
    _select_task_count.where(*_is_finished_since, TASK.c.basis == VerdictBasis.OVERRIDE)
)
_SELECT_OVERDUE = Statement[Task](
    select(TASK).where(*_is_overdue).order_by(TASK.c.due).limit(_MAX_DIGEST_ITEMS)
)
_COUNT_OVERDUE = Statement[tuple[int]](_select_task_count.where(*_is_overdue))


class Digest(View):
    at: datetime
    since: datetime
    escalations: Page[EscalationView]
    review: Page[TaskSummary]
    proposed: Page[TaskSummary]
    overdue: Page[TaskSummary]
    finished: Page[TaskSummary]
    self_approved: int
    # The number of tasks imported as completed. They are not included in `finished`.
    imported: int
    counts: dict[Status, int]
    in_progress: Page[TaskSummary]
    claimable: Page[TaskSummary]
    stories: Page[TaskSummary]
    queues: list[QueueState]
    agents: list[AgentView]
    spend: BudgetUsage
    paused: PauseState | None


def build_digest(tx: Transaction) -> Digest:
    """Return what currently needs a person, and what has finished since the last digest was sent."""
    since = get_system_timestamp(tx, _LAST_DIGEST_KEY) or tx.now - timedelta(days=1)

    def list_filtered_tasks(task_filter: TaskFilter) -> Page[TaskSummary]:
        return get_task_page(tx, task_filter, _MAX_DIGEST_ITEMS)

    def fetch_task_page(rows_query: Statement[Task], count_query: Statement[tuple[int]]) -> Page[TaskSummary]:
        items = [TaskSummary.from_row(row) for row in tx.fetch_rows(rows_query, since=since, now=tx.now)]
        return Page[TaskSummary](items=items, total=tx.fetch_scalar(count_query, since=since, now=tx.now))

    return Digest(
        at=tx.now,
        since=since,
        escalations=escalations.list_open_escalations(tx, _MAX_DIGEST_ITEMS),
        review=list_filtered_tasks(TaskFilter([Status.REVIEW])),
        proposed=list_filtered_tasks(TaskFilter([Status.PROPOSED])),
        overdue=fetch_task_page(_SELECT_OVERDUE, _COUNT_OVERDUE),
        finished=fetch_task_page(_SELECT_FINISHED, _COUNT_FINISHED),
        self_approved=tx.fetch_scalar(_COUNT_SELF_APPROVED, since=since),
        imported=importer.count_completed_imports(tx, since),
        counts=count_slices_by_status(tx, OPEN_STATUSES),
        in_progress=list_filtered_tasks(TaskFilter([Status.IN_PROGRESS], TaskKind.SLICE)),
        claimable=list_filtered_tasks(TaskFilter([Status.PENDING], claimable_by=BOT_ACTOR.name)),
        stories=list_filtered_tasks(
            TaskFilter([Status.BLOCKED, Status.IN_PROGRESS, Status.PENDING], TaskKind.STORY)
        ),
        queues=list_notable_queues(tx, since),
        agents=status.list_agent_views(tx),
        spend=status.get_budget_usage(tx),
        paused=get_pause_state(tx),
    )


def send_digest(tx: Transaction, digest: Digest) -> None:
    """Send `digest` to the team chat, and to each subscriber whose private chat is not the team chat."""
    data = {"result": digest}
    outbox.notify_team(tx, "digest", data, MessagePurpose.ALERT)
    team_address = outbox.get_team_chat(tx)
    for member in members.list_members(tx):
        if member.subscribed and member.telegram_id and member.telegram_id != team_address.chat_id:
            outbox.enqueue_message(
                tx,
                outbox.ChatAddress(member.telegram_id),
                MessagePurpose.ALERT,
                "digest",
                data,
                recipient=member.name,
            )
    set_system_value(tx, _LAST_DIGEST_KEY, digest.at)
