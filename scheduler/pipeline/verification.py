"""Verify reported work: run its checks on the commit, then confirm that `proves` fails on the base."""

import asyncio
import re
import shlex
from collections.abc import Sequence
from itertools import batched
from pathlib import Path

from crewboard.models.core.enums import RUNNER_ACTOR
from crewboard.models.settings.schema import AgentRole
from crewboard.models.tasks import actions
from crewboard.models.verification import diffs, outcomes, schema
from crewboard.models.verification.diffs import FileChange
from crewboard.models.verification.outcomes import VerificationFindings
from crewboard.models.verification.records import describe_included_slices
from crewboard.models.verification.schema import (
    CheckKind,
    CheckTarget,
    InfrastructureError,
    VerificationError,
)
from crewboard.scheduler.git.command import run_git
from crewboard.scheduler.git.repository import find_fork_point, list_file_changes
from crewboard.scheduler.pipeline import checks
from crewboard.scheduler.pipeline.context import ActionContext

_PATH_BATCH_SIZE = 500


async def verify_task(context: ActionContext) -> None:
    await context.write_if_current(
        outcomes.record_checks_passed, await run_verification(context, context.task.commit)
    )


async def run_verification(context: ActionContext, commit: str | None) -> VerificationFindings:
    """Run all checks and return the findings. Raises VerificationError unless every check passes."""
    if not context.task.project:
        return await _verify_in_directory(context)
    assert commit, "a report on a slice with a project must have a commit"
    return await _verify_commit(context, commit)


async def record_baseline(context: ActionContext) -> None:
    await context.write_if_current(actions.finish_action, failed_at_claim=await _check_proves_fail(context))


def get_protected_globs(context: ActionContext) -> list[str]:
    """Return the task's `protect` globs plus the reviewers' script paths.

    A reviewer starts in a checkout of the work, so the worker must not be able to modify its script there.
    """
    agents = context.services.store.settings.agents.values()
    reviewer_commands = [
        shlex.join(agent.command) for agent in agents if agent.command and AgentRole.REVIEW in agent.roles
    ]
    reviewer_scripts = [
        path
        for command in reviewer_commands
        for path in diffs.iter_executed_paths(command)
        if not path.startswith("/")
    ]
    # Escaped, because as a glob the `*)` of a shell `case` would protect every file.
    return [*context.task.protect, *("/" + re.sub(r"[*?[\\]", r"\\\g<0>", path) for path in reviewer_scripts)]


def reject_protected_changes(context: ActionContext, file_changes: Sequence[FileChange]) -> None:
    if protected := diffs.filter_matching_changes(file_changes, get_protected_globs(context)):
        raise VerificationError(
            f"The commit changes files that are protected: {diffs.format_changed_paths(protected)}."
        )


async def _check_proves_fail(context: ActionContext) -> bool:
    """Return whether every `proves` command fails now. A slice with no project has no base commit to check later."""
    if not context.task.proves:
        return True
    try:
        return not await _find_checks_passing_on_base(context, context.working_directory)
    except InfrastructureError:
        return False  # The work may still proceed, but it will need a person's verdict.


async def _verify_in_directory(context: ActionContext) -> VerificationFindings:
    task = context.task
    await context.write_if_current(outcomes.reset_proof, context.attempt_ref)
    if task.proves or context.keeps:
        await checks.run_required_checks(context, context.working_directory, CheckTarget.WORK)
    has_valid_proof = bool(task.proves) and task.failed_at_claim
    concerns = []
    if task.proves and not has_valid_proof and not task.run:
        concerns.append("The check was not seen to fail when the slice was claimed, so it proves nothing.")
    return VerificationFindings(has_valid_proof or bool(task.run), concerns, worker_wrote_test=False)


async def _verify_commit(context: ActionContext, commit: str) -> VerificationFindings:
    task = context.task
    repository = context.repository
    # A resolution that a member reported for a `run` slice is unverified, like any other commit.
    was_run_by_bot = task.assignee == RUNNER_ACTOR.name
    checkout_task = asyncio.create_task(_create_worktree_if_needed(context, commit))
    try:
        await context.write_if_current(outcomes.reset_proof, context.attempt_ref)
        base, file_changes, included_task_ids = await _read_and_validate_diff(
            context, commit, may_be_empty=was_run_by_bot
        )
    finally:
        worktree = await checkout_task
    test_changes = diffs.filter_test_changes(
        file_changes, repository.settings.tests, [*task.proves, *context.keeps]
    )

    concerns = _find_diff_concerns(file_changes, test_changes)
    if worktree:
        if failed_setup := await checks.run_setup(context, worktree, CheckTarget.WORK):
            await _run_base_setup(context, await context.create_worktree(base, "base"))
            raise VerificationError.from_check(failed_setup)
        await checks.run_required_checks(context, worktree, CheckTarget.WORK)
        concerns = concerns or await _find_extended_test_concerns(context, worktree, base, test_changes)

    passing_on_base: list[str] = []
    if task.proves and not was_run_by_bot:
        worktree = await context.create_worktree(base, "base")
        await _run_base_setup(context, worktree)
        await _restore_paths(worktree, commit, test_changes)
        passing_on_base = await _find_checks_passing_on_base(context, worktree)
    concerns += [
        f"“{command}” passes without the work too, so it proves nothing." for command in passing_on_base
    ]
    concerns += describe_included_slices(included_task_ids)
    proven = was_run_by_bot or (bool(task.proves) and not passing_on_base)
    return VerificationFindings(proven, concerns, worker_wrote_test=bool(task.proves and test_changes))


async def _create_worktree_if_needed(context: ActionContext, commit: str) -> Path | None:
    # This raises a clear error for an unusable repository, where git's would be cryptic.
    await context.repository.get_branch()
    return await context.create_worktree(commit, "work") if context.task.proves or context.keeps else None


async def _read_and_validate_diff(
    context: ActionContext, commit: str, *, may_be_empty: bool
) -> tuple[str, list[FileChange], list[int]]:
    """Return the base, the file changes since the base, and the IDs of other slices that `commit` includes."""
    repository = context.repository
    branch = await repository.get_branch()
    base, new_commits = await find_fork_point(repository, commit)
    if base is None:
        raise VerificationError(f"The commit shares no history with {branch}. Start from that branch.")
    file_changes = await list_file_changes(repository, base, commit)
    included_task_ids, is_repeated = await context.write_if_current(
        outcomes.record_diff,
        context.attempt_ref,
        base,
        new_commits,
        diffs.summarize_diff(file_changes),
        diffs.compute_diff_digest(file_changes),
    )
    # From here on, landing an included slice restarts verification. One may have landed just before this point.
    if included_task_ids and (await find_fork_point(repository, commit))[0] != base:
        return await _read_and_validate_diff(context, commit, may_be_empty=may_be_empty)
    if base == commit and not may_be_empty:
        raise VerificationError(
            f"The commit is on {branch} already, so it changes nothing that can be checked. "
            f"Commit on a branch of your own, and let the bot update {branch}."
        )
    if not file_changes and not may_be_empty:
        raise VerificationError(f"The commit changes nothing: its files are the same as on {branch}.")
    reject_protected_changes(context, file_changes)
    if is_repeated:
        raise VerificationError("This is the same change that was rejected before.")
    return base, file_changes, included_task_ids


def _find_diff_concerns(file_changes: Sequence[FileChange], test_changes: Sequence[FileChange]) -> list[str]:
    concerns = []
    if altered := [change for change in test_changes if not change.is_addition_only]:
        concerns.append(
            f"The commit removes or changes lines of existing tests: {diffs.format_changed_paths(altered)}."
        )
    if configuration := diffs.filter_matching_changes(file_changes, diffs.TEST_RUNNER_CONFIG_GLOBS):
        concerns.append(
            f"The commit changes a test runner's configuration: {diffs.format_changed_paths(configuration)}."
        )
    return concerns


async def _find_extended_test_concerns(
    context: ActionContext, worktree: Path, base: str, test_changes: Sequence[FileChange]
) -> list[str]:
    """Check that the original tests also pass, since an added skip or early return can disable a test."""
    extended = [change for change in test_changes if change.status == "M"]
    if extended and context.keeps:
        # New test files are removed too, since they may depend on what was added to the existing ones.
        await _restore_paths(worktree, base, test_changes)
        for command in context.keeps:
            result = await checks.run_check(
                context, CheckKind.KEEPS, command, worktree, CheckTarget.OLD_TESTS
            )
            if not result.passed:
                paths = diffs.format_changed_paths(extended)
                return [f"“{command}” passes only with the commit's additions to existing tests: {paths}."]
    return []


async def _run_base_setup(context: ActionContext, worktree: Path) -> None:
    if failed_setup := await checks.run_setup(context, worktree, CheckTarget.BASE):
        raise InfrastructureError(schema.describe_check_result(failed_setup))


async def _restore_paths(worktree: Path, commit: str, file_changes: Sequence[FileChange]) -> None:
    """Restore the paths of `file_changes` in `worktree` to their state in `commit`, deleting those that it lacks."""
    for batch in batched((change.path for change in file_changes), _PATH_BATCH_SIZE, strict=False):
        await run_git(worktree, "restore", f"--source={commit}", "--staged", "--worktree", "--", *batch)


async def _find_checks_passing_on_base(context: ActionContext, working_directory: Path) -> list[str]:
    """Return the `proves` commands that pass in `working_directory`, which does not contain the work."""
    results = [
        await checks.run_check(context, CheckKind.PROVES, command, working_directory, CheckTarget.BASE)
        for command in context.task.proves
    ]
    return [result.command for result in results if result.passed]
