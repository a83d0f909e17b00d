"""Split the waiting stories, and reserve urgent slices for members."""

from crewboard.models.messages import escalations, outbox
from crewboard.models.settings.schema import AgentRole
from crewboard.models.store import Transaction
from crewboard.models.tables.tasks import Task
from crewboard.models.tasks import claims, stories
from crewboard.models.tasks.records import get_task, was_accepted
from crewboard.models.tasks.views import TaskSummary
from crewboard.scheduler.passes.context import PassContext, PassResult

_MAX_LISTED_TASKS = 10


async def run_morning_pass(context: PassContext) -> PassResult:
    only_story_id = context.run.story_id
    story_ids = [only_story_id] if only_story_id else await context.store.read(stories.list_unsplit_story_ids)
    previously_escalated = await context.store.read(_find_escalated_stories, story_ids)
    await context.apply_to_each(story_ids, stories.split_story)
    await context.wait_for_agents(AgentRole.PLAN, story_ids)
    slice_ids_by_story = await context.store.read(
        lambda tx: [_list_accepted_slice_ids(tx, story_id) for story_id in story_ids]
    )
    created_ids = {task_id for slices in slice_ids_by_story for task_id in slices}

    urgent_ids = await context.store.read(claims.list_unreserved_urgent_ids)
    urgent_ids = [task_id for task_id in urgent_ids if not only_story_id or task_id in created_ids]
    reserved_count = sum(await context.apply_to_each(urgent_ids, claims.reserve_for_least_loaded_worker))

    def announce_urgent_slices(tx: Transaction) -> None:
        unreserved_ids = set(claims.list_unreserved_urgent_ids(tx))
        if unassigned_ids := [task_id for task_id in urgent_ids if task_id in unreserved_ids]:
            tasks = [get_task(tx, task_id) for task_id in unassigned_ids[:_MAX_LISTED_TASKS]]
            page = {"items": [TaskSummary.from_row(task) for task in tasks], "total": len(unassigned_ids)}
            outbox.notify_team(tx, "notices/urgent", {"urgent": page})

    newly_escalated = await context.store.read(_find_escalated_stories, story_ids) - previously_escalated
    counts = {
        "stories_split": sum(map(bool, slice_ids_by_story)),
        "slices_made": len(created_ids),
        "questions_asked": len(newly_escalated),
        "urgent_reserved": reserved_count,
        "urgent_announced": len(urgent_ids) - reserved_count,
    }
    return PassResult(counts, announce_urgent_slices)


def _list_accepted_slice_ids(tx: Transaction, story_id: int) -> list[int]:
    return [task.id for task in tx.find_rows(Task, story_id=story_id) if was_accepted(tx, task)]


def _find_escalated_stories(tx: Transaction, story_ids: list[int]) -> set[int]:
    return {
        story_id
        for story_id in story_ids
        if escalations.find_open_escalation(tx, escalations.format_task_subject(story_id))
    }
