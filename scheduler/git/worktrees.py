"""Create and remove worktrees, in a root directory with one subdirectory per project."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from crewboard.models.core.errors import CrewboardError
from crewboard.models.verification.schema import InfrastructureError
from crewboard.scheduler.git import commits, git_directory
from crewboard.scheduler.git.command import run_git, try_git
from crewboard.scheduler.git.repository import Repository, RepositoryRegistry

# With a sparse checkout, the checks would skip the excluded files.
_CHECKOUT_ARGUMENTS = ("-c", "core.sparseCheckout=false", "checkout", "--quiet", "--force", "--detach")


class WorktreeDirectory:
    def __init__(self, root_directory: Path, repositories: RepositoryRegistry) -> None:
        self.root_directory = root_directory
        self._repositories = repositories

    async def create_worktree(self, repository: Repository, path: Path, commit: str) -> Path:
        """Check out `commit` at `path`, replacing any content."""
        await self._create_empty_worktree(repository, path)
        await run_git(path, *_CHECKOUT_ARGUMENTS, commit, "--")
        return path

    async def prepare_worktree(
        self,
        repository: Repository,
        path: Path,
        tip: str,
        earlier_commit: str | None,
        run_setup: Callable[[], Awaitable[str | None]] | None,
    ) -> bool:
        """Create a worktree at `tip`, ready for work. Return whether it contains the changes of `earlier_commit`.

        `run_setup` returns an error message if the setup fails.
        """
        await self.create_worktree(repository, path, tip)
        has_earlier_work = bool(
            earlier_commit and await _apply_earlier_work(repository, path, earlier_commit)
        )
        if run_setup:
            # If the earlier work breaks the setup, fixing that is part of the task.
            if (failure := await run_setup()) and not has_earlier_work:
                raise InfrastructureError(failure)
            await commits.record_setup_artifacts(path)
        await asyncio.to_thread(
            git_directory.mark_worktree_prepared, await repository.get_common_directory(), path
        )
        return has_earlier_work

    async def is_prepared(self, repository: Repository, path: Path) -> bool:
        """Return whether `prepare_worktree` completed at `path`."""
        return await asyncio.to_thread(
            git_directory.is_worktree_prepared, await repository.get_common_directory(), path
        )

    async def remove_worktree(self, path: Path) -> None:
        with suppress(CrewboardError, OSError):
            repository = self._repositories.get_repository(path.parent.name)
            async with repository.worktree_list_lock:
                await asyncio.to_thread(
                    git_directory.unregister_worktree, await repository.get_common_directory(), path
                )
        await asyncio.to_thread(git_directory.delete_directory, path)

    async def _create_empty_worktree(self, repository: Repository, path: Path) -> None:
        common_directory = await repository.get_common_directory()
        if not await asyncio.to_thread(self._register_if_new, common_directory, path):
            await self.remove_worktree(path)
            await asyncio.to_thread(git_directory.register_worktree, common_directory, path)

    def _register_if_new(self, common_directory: Path, path: Path) -> bool:
        if path.exists() or git_directory.is_worktree_registered(common_directory, path):
            return False
        self.root_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        git_directory.register_worktree(common_directory, path)
        return True


async def _apply_earlier_work(repository: Repository, path: Path, earlier_commit: str) -> bool:
    """Squash-merge `earlier_commit` onto the tip, which may contain a correction that it lacked.

    Returns False on a conflict, since such work could never land. Squashing keeps rejected commits out of the
    branch's history.
    """
    merge = await try_git(
        path, "merge", "--quiet", "--squash", "--ff", earlier_commit, env=await repository.get_identity_env()
    )
    if not merge.ok:
        await run_git(path, "reset", "--quiet", "--hard")
    return merge.ok
