"""Judge every slice in review, and list those that need a person in one message."""

from crewboard.models.core.enums import Status
from crewboard.models.settings.schema import AgentRole
from crewboard.models.store import Transaction
from crewboard.models.tasks import review_requests
from crewboard.models.tasks.queries import TaskFilter, count_slices_by_status, find_tasks
from crewboard.models.verification import outcomes
from crewboard.scheduler.passes.context import PassContext, PassResult

_MAX_LISTED_TASKS = 10


async def run_evening_pass(context: PassContext) -> PassResult:
    task_ids = await context.store.read(outcomes.list_ids_in_review)
    judged_count = sum(await context.apply_to_each(task_ids, outcomes.try_automatic_review))
    await context.wait_for_agents(AgentRole.REVIEW)
    slice_counts = await context.store.read(count_slices_by_status, [Status.REVIEW])
    counts = {"judged": judged_count, "reviews_waiting": slice_counts[Status.REVIEW]}
    return PassResult(counts, _announce_pending_reviews)


def _announce_pending_reviews(tx: Transaction) -> None:
    tasks, total = find_tasks(tx, TaskFilter([Status.REVIEW]), _MAX_LISTED_TASKS)
    if tasks:
        review_requests.send_review_summary(tx, [task.id for task in tasks], total - len(tasks))
