"""Land an approved commit on its branch. Ancestry determines the remaining steps, so landing is restartable."""

from crewboard.models.store import Transaction
from crewboard.models.tables.tasks import Task
from crewboard.models.verification import diffs, outcomes, schema
from crewboard.models.verification.schema import CheckTarget, LandingError, VerificationError
from crewboard.scheduler.git import branch_update
from crewboard.scheduler.git.command import GitError, run_git, try_git
from crewboard.scheduler.git.repository import list_file_changes
from crewboard.scheduler.pipeline import checks, verification
from crewboard.scheduler.pipeline.context import ActionContext

_MAX_MERGE_ATTEMPTS = 3
_MAX_LISTED_CONFLICTS = 20


async def land_commit(context: ActionContext) -> None:
    repository = context.repository
    commit = context.task.commit
    assert commit, f"task {context.task.id} has no commit to land"
    async with repository.landing_lock:
        branch = await repository.get_branch()
        verified_base = (await context.read_proof()).base
        for merge_index in range(_MAX_MERGE_ATTEMPTS):
            tip = await repository.get_tip()
            base = tip if tip == verified_base else await repository.find_merge_base(tip, commit)
            if base == commit:
                return await context.write_if_current(_record_landing, branch, tip)
            result_commit = commit
            if tip != verified_base:
                await _reject_if_branch_rewritten(context, tip, base, verified_base)
                result_commit = await _merge_and_verify(context, tip, commit, f"merge{merge_index}")
            if await branch_update.advance_branch(repository, tip, result_commit):
                return await context.write_if_current(_record_landing, branch, result_commit)
    raise LandingError(
        f"The branch {branch} moved during each of {_MAX_MERGE_ATTEMPTS} merges.", needs_work=False
    )


def _record_landing(tx: Transaction, task: Task, branch: str, commit: str) -> None:
    outcomes.record_landed(tx, task, branch, commit)
    # Claiming here saves the extra transaction that ActionDispatcher would need.
    outcomes.claim_command_slices(tx)


async def _reject_if_branch_rewritten(
    context: ActionContext, tip: str, base: str | None, verified_base: str | None
) -> None:
    """Raise LandingError if the branch was rewound: landing would restore commits that the user has dropped."""
    assert verified_base, f"task {context.task.id} has no verified base"
    if (
        base != verified_base
        and await context.repository.find_merge_base(tip, verified_base) != verified_base
    ):
        branch = await context.repository.get_branch()
        raise LandingError(f"The branch {branch} was rewritten after this work was checked.", needs_work=True)


async def _merge_and_verify(context: ActionContext, tip: str, commit: str, purpose: str) -> str:
    """Merge `commit` onto `tip`, run the checks on the result, and return the merge commit."""
    task = context.task
    repository = context.repository
    branch = await repository.get_branch()
    worktree = await context.create_worktree(tip, purpose)
    message = f"--message=Merge #{task.id}: {task.title}\n\nCrewboard-Task: {task.id}"
    options = ("--quiet", "--ff", "--commit", "--no-squash", "--no-edit", message)
    merge = await try_git(worktree, "merge", *options, commit, env=await repository.get_identity_env())
    if not merge.ok:
        conflicts = (await run_git(worktree, "diff", "-z", "--name-only", "--diff-filter=U")).split("\0")[:-1]
        if not conflicts:
            raise GitError(f"git merge failed: {merge.error_message}")
        conflict_list = diffs.format_path_list(conflicts, _MAX_LISTED_CONFLICTS)
        raise LandingError(f"The commit conflicts with {branch} in {conflict_list}.", needs_work=True)
    result_commit = await run_git(worktree, "rev-parse", "HEAD")
    try:
        # A merge follows renames, so it can apply a change to a file that the commit never touched.
        if verification.get_protected_globs(context):
            verification.reject_protected_changes(
                context, await list_file_changes(repository, tip, result_commit)
            )
        if task.proves or context.keeps:
            if failed_setup := await checks.run_setup(context, worktree, CheckTarget.MERGE):
                raise VerificationError(schema.describe_check_result(failed_setup))
            await checks.run_required_checks(context, worktree, CheckTarget.MERGE)
    except VerificationError as failure:
        raise LandingError(
            f"Verification fails after the merge with {branch}. {failure.note}", needs_work=True
        ) from None
    return result_commit
