"""Execute a planner run, for a waiting story or a stopped front."""

from crewboard.models.agents import plan_results
from crewboard.models.core.enums import TaskKind
from crewboard.models.core.errors import CrewboardError, PersistenceError, ShuttingDownError
from crewboard.models.tables.agents import RunOutcome
from crewboard.models.tasks import details
from crewboard.scheduler.agents.run_context import AgentRunContext
from crewboard.scheduler.git.file_index import read_file_index

_MAX_LISTED_FILES = 400


async def execute_plan_run(context: AgentRunContext) -> None:
    if not context.run.job_id:
        await _start_plan_run(context)
    output = await context.wait_for_output()
    if output.unavailable_reason:
        return await context.defer_run(output.unavailable_reason)
    error_message = output.stop_reason
    if not error_message:
        file_index = await read_file_index(
            context.services.store, context.services.repositories, [context.task.project]
        )
        try:
            return await context.finalize_run(
                RunOutcome.ANSWERED,
                lambda tx, task: plan_results.accept_plan(tx, context.run, task, output.objects, file_index),
            )
        except PersistenceError, ShuttingDownError:
            raise
        except CrewboardError as error:
            error_message = " ".join(
                filter(None, (output.error_message, error.message, error.hint.replace("`", "")))
            )
    return await context.finalize_run(
        RunOutcome.FAILED,
        lambda tx, task: plan_results.handle_invalid_plan(tx, context.run, task),
        error_message,
    )


async def _start_plan_run(context: AgentRunContext) -> None:
    task, store = context.task, context.services.store
    repository = context.action_context.repository if task.project else None
    # Shallow paths first, because they best describe a repository's layout.
    files = (
        sorted(await repository.list_files(), key=lambda path: (path.count("/"), path)) if repository else []
    )
    await context.start_agent(
        await context.create_checkout(await repository.get_tip() if repository else None),
        "plan" if task.kind is TaskKind.STORY else "correct",
        task=await store.read(details.build_task_brief, task),
        project=repository and repository.settings,
        files=sorted(files[:_MAX_LISTED_FILES]),
        file_count=len(files),
        errors=await store.read(plan_results.list_previous_errors, context.run),
    )
