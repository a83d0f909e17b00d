"""Execute a reviewer run: a new process in a new checkout, given the diff and the checks' actual output."""

from crewboard.models.agents import review_results
from crewboard.models.tables.agents import RunOutcome
from crewboard.models.tasks import details
from crewboard.models.tasks.views import AttemptView, TaskBrief
from crewboard.scheduler.agents.run_context import AgentRunContext
from crewboard.scheduler.git import remote_refs
from crewboard.scheduler.git.command import run_git

MAX_DIFF_LENGTH = 200_000
# The commit's own .gitattributes must not control what the diff shows.
_RAW_DIFF_OPTIONS = ("--text", "--no-renames", "--no-ext-diff", "--no-textconv", "--no-color")


async def execute_review_run(context: AgentRunContext) -> None:
    brief = await context.services.store.read(details.build_task_brief, context.task)
    attempt = next(attempt for attempt in brief.attempts if attempt.number == context.attempt_ref.number)
    diff = await _read_diff(context, attempt)
    if not context.run.job_id:
        await _start_review_run(context, brief, attempt, diff)
    output = await context.wait_for_output()
    if output.unavailable_reason:
        return await context.defer_run(output.unavailable_reason)
    has_full_diff = len(diff) <= MAX_DIFF_LENGTH or context.agent.can_run_git
    has_verdict = any("verdict" in value for value in output.objects)
    failure = output.stop_reason or (None if has_verdict else output.error_message)
    return await context.finalize_run(
        RunOutcome.FAILED if failure else RunOutcome.ANSWERED,
        lambda tx, task: review_results.apply_review_result(
            tx, context.run, task, output.objects, failure, saw_full_diff=has_full_diff
        ),
    )


async def _read_diff(context: AgentRunContext, attempt: AttemptView) -> str:
    base = attempt.proof and attempt.proof.base
    if not (base and attempt.commit):
        return ""
    await remote_refs.ensure_commit_available(
        context.services.store, context.action_context.repository, attempt.commit, context.task.id
    )
    arguments = ("diff-tree", "-r", "--patch", *_RAW_DIFF_OPTIONS, base, attempt.commit)
    # A character takes up to four bytes, so a diff truncated here still exceeds MAX_DIFF_LENGTH.
    return await run_git(
        context.action_context.repository.path, *arguments, truncate_at_bytes=4 * (MAX_DIFF_LENGTH + 1)
    )


async def _start_review_run(
    context: AgentRunContext, brief: TaskBrief, attempt: AttemptView, diff: str
) -> None:
    checkout_directory = await context.create_checkout(attempt.commit)
    truncated_diff, is_truncated = diff[:MAX_DIFF_LENGTH].replace("\0", ""), len(diff) > MAX_DIFF_LENGTH
    await context.start_agent(
        checkout_directory, "review", task=brief, attempt=attempt, diff=truncated_diff, is_cut=is_truncated
    )
