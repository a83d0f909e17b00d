"""Transfer commits between clones through dedicated refs on the project's remote.

The clones belong to the bot, to its other processes and to remote workers.
"""

import logging
from datetime import timedelta
from itertools import batched

from crewboard.models.store import Store, Transaction
from crewboard.models.store.signals import Subscription
from crewboard.models.tables.agents import Worker
from crewboard.models.tables.tasks import Task
from crewboard.scheduler.git import commits
from crewboard.scheduler.git.command import PUSH_ARGUMENTS, GitError, list_push_rejections, run_git, try_git
from crewboard.scheduler.git.repository import PINNED_REF_PREFIX, Repository, RepositoryRegistry
from crewboard.scheduler.reconcile import TICK, start_reconcile_loop
from crewboard.scheduler.supervisor import TaskSupervisor

log = logging.getLogger(__name__)

_WORK_REF_PREFIX = "refs/crewboard/work"
# Both the pruning interval and how long refs outlive their task, since a stopped agent's work arrives late.
_RETENTION_PERIOD = timedelta(days=1)
_REF_BATCH_SIZE = 200


class PushRejectedError(GitError):
    """The remote was reached, and refused the ref."""


async def push_commit(repository: Repository, commit: str, task_id: int) -> None:
    """Push `commit` to a ref named after it, so that nothing is overwritten and the push is idempotent."""
    refspec = f"{commit}:{_WORK_REF_PREFIX}/{task_id}/{commit}"
    result = await try_git(repository.path, *PUSH_ARGUMENTS, repository.settings.remote, refspec)
    if not result.ok:
        summaries = list_push_rejections(result)
        # "[remote failure]" is not a rejection: the remote did not report a status.
        is_rejected = any(summary.startswith("[remote rejected]") for summary in summaries)
        error_type = PushRejectedError if is_rejected else GitError
        raise error_type(" ".join(["git push failed:", *summaries, result.error_message]))


async def fetch_commit(repository: Repository, commit: str, task_id: int) -> bool:
    """Fetch and pin a pushed commit unless it exists locally. Return False if the remote lacks it too."""
    if await repository.resolve_commit(commit):
        return True
    if await repository.has_remote():
        # With a glob refspec, a missing ref is not an error.
        await repository.fetch_refspec(
            f"{_WORK_REF_PREFIX}/{task_id}/{commit}*:{PINNED_REF_PREFIX}/{task_id}/{commit}*"
        )
    return await repository.resolve_commit(commit) is not None


async def push_commit_for_failover(store: Store, repository: Repository, commit: str, task_id: int) -> None:
    """Push a commit that the bot created, for the next leader. A failure is only logged: the commit exists locally."""
    if store.database.is_shared and repository.lands_by_push:
        try:
            await push_commit(repository, commit, task_id)
        except GitError as error:
            log.warning(
                "The commit of #%s was not pushed, so only this process has it. %s", task_id, error.message
            )


async def ensure_commit_available(store: Store, repository: Repository, commit: str, task_id: int) -> None:
    """Fetch `commit` if another bot process created or received it in its own clone."""
    if store.database.is_shared and not await fetch_commit(repository, commit, task_id):
        await commits.resolve_reported_commit(repository, commit, task_id)


def start_ref_pruning_loop(
    store: Store, supervisor: TaskSupervisor, repositories: RepositoryRegistry
) -> None:
    next_prune_at = store.clock()

    async def prune_if_due(subscription: Subscription) -> None:
        nonlocal next_prune_at
        if (now := store.clock()) < next_prune_at:
            return
        workers = await store.read(lambda tx: tx.find_rows(Worker))
        if workers or store.database.is_shared:
            for project in store.settings.projects:
                try:
                    await _prune_work_refs(store, repositories.get_repository(project))
                except GitError as error:
                    log.warning("Pruning %s failed for %s. %s", _WORK_REF_PREFIX, project, error.message)
        next_prune_at = now + _RETENTION_PERIOD

    start_reconcile_loop(supervisor, store, "refs", [TICK], prune_if_due)


async def _prune_work_refs(store: Store, repository: Repository) -> None:
    """Delete only refs that this clone has pinned, so no commit is lost and no other board's ref is touched."""
    pinned_refs = await run_git(
        repository.path, "for-each-ref", "--format=%(objectname)%09%(refname)", PINNED_REF_PREFIX
    )
    prunable_lines = set(pinned_refs.replace(PINNED_REF_PREFIX, _WORK_REF_PREFIX).splitlines())
    # A worker's remote may be this repository itself.
    for remote in [".", repository.settings.remote] if await repository.has_remote() else ["."]:
        listing = await run_git(repository.path, "ls-remote", remote, f"{_WORK_REF_PREFIX}/*")
        refs = [line.partition("\t")[2] for line in listing.splitlines() if line in prunable_lines]
        expired_refs = await store.read(_filter_expired_refs, refs)
        for batch in batched(expired_refs, _REF_BATCH_SIZE, strict=False):
            await run_git(repository.path, *PUSH_ARGUMENTS, "--delete", remote, *batch)


def _filter_expired_refs(tx: Transaction, refs: list[str]) -> list[str]:
    tasks = {ref: tx.get_row(Task, id=int(ref.split("/")[3])) for ref in refs}
    return [
        ref
        for ref, task in tasks.items()
        if task and task.closed_at and task.closed_at <= tx.now - _RETENTION_PERIOD
    ]
