"""A project's git repository: its target branch, its remote and its history."""

import asyncio
import os
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

from crewboard.models.core.errors import quote_value
from crewboard.models.settings import Settings
from crewboard.models.settings.schema import ProjectSettings
from crewboard.models.system import projects
from crewboard.models.verification.diffs import FileChange
from crewboard.models.verification.schema import VerificationError
from crewboard.scheduler.git import git_directory
from crewboard.scheduler.git.command import GitError, run_git, try_git

# The bot fetches into its own refs, so the user's remote-tracking branches never change unexpectedly.
FETCHED_REF_PREFIX = "refs/crewboard/remote"
PINNED_REF_PREFIX = "refs/crewboard/tasks"
# An empty file in the git directory whose mtime is the bot's last fetch. If it is absent, no fetch was interrupted.
LAST_FETCH_MARKER_NAME = "crewboard-last-fetch"
_FETCH_ARGUMENTS = (
    "fetch",
    "--quiet",
    "--no-tags",
    "--no-write-fetch-head",
    "--no-recurse-submodules",
    "--refmap=",
)
# The queues of all projects wait for file listings, so one unresponsive remote must not block them for long.
_LIST_FILES_TIMEOUT_SECONDS = 30
_BOT_IDENTITY = {
    f"GIT_{role}_{part}": value
    for role in ("AUTHOR", "COMMITTER")
    for part, value in (("NAME", "Crewboard"), ("EMAIL", "crewboard@localhost"))
}

MAX_CHANGED_FILES = 20_000
# Each file takes over 100 bytes, so a listing smaller than this is within MAX_CHANGED_FILES.
_DIFF_LISTING_THRESHOLD_BYTES = 50 * MAX_CHANGED_FILES
_DIFF_ARGUMENTS = ("diff-tree", "-r", "-z", "--no-renames", "--no-abbrev", "--ignore-submodules=none")
_DETAILED_DIFF_ARGUMENTS = (*_DIFF_ARGUMENTS, "--raw", "--numstat")


class SoftTimeout:
    """Stops waiting without cancelling, since slow work that is cancelled would never finish."""

    def __init__(self) -> None:
        self._overdue_tasks: set[asyncio.Task[Any]] = set()

    async def run_with_timeout[R](
        self, timeout_seconds: float, operation: Callable[[], Coroutine[Any, Any, R]]
    ) -> R | None:
        """Return the result of `operation`, or None if it takes longer than `timeout_seconds`.

        A timed-out operation keeps running. Until it ends, every call returns None immediately.
        """
        if self._overdue_tasks:
            return None
        task = asyncio.create_task(operation())
        try:
            await asyncio.wait([task], timeout=timeout_seconds)
        except asyncio.CancelledError:
            task.cancel()
            raise
        if task.done():
            return task.result()
        self._overdue_tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return None

    def _on_task_done(self, task: asyncio.Task[Any]) -> None:
        self._overdue_tasks.discard(task)
        # Discard the exception. If the error persists, the next caller gets it.
        if not task.cancelled():
            task.exception()


class Repository:
    def __init__(self, name: str, settings: ProjectSettings) -> None:
        self.name = name
        self.settings = settings
        self.path = settings.repo
        # A git command that reads the worktree list, such as fetch, fails if a worktree is removed concurrently.
        self.worktree_list_lock = asyncio.Lock()
        self.landing_lock = asyncio.Lock()
        self.is_fetching = False
        self._listing_timeout = SoftTimeout()
        self._branch: str | None = None
        self._common_directory: Path | None = None
        self._checkout_description: str | None = None
        self._identity_env: dict[str, str] | None = None
        self._cached_files: tuple[str, frozenset[str]] | None = None

    @property
    def lands_by_push(self) -> bool:
        return self.settings.land == "push"

    async def get_branch(self) -> str:
        """Return the branch that work lands on. Raises GitError, naming the project, if the repository is unusable."""
        if self._branch is None:
            await self.require_usable(needs_remote=self.lands_by_push)
            branch = self.settings.branch or await self._detect_default_branch()
            await self._get_branch_tip(branch)
            self._branch = branch
        return self._branch

    async def validate_branch(self) -> str:
        """Return the same as `get_branch`, but without fetching and therefore without side effects."""
        if not self.lands_by_push:
            return await self.get_branch()
        await self.require_usable(needs_remote=self.lands_by_push)
        branch = self.settings.branch or await self._detect_default_branch()
        if not await run_git(self.path, "ls-remote", self.settings.remote, f"refs/heads/{branch}"):
            raise self.build_unusable_error(
                f"has no branch {quote_value(branch)} at its remote",
                "Push it, or correct the project's branch.",
            )
        return branch

    async def get_common_directory(self) -> Path:
        """Return the git directory that all worktrees of the repository share."""
        if self._common_directory is None:
            self._common_directory = Path(
                await run_git(self.path, "rev-parse", "--path-format=absolute", "--git-common-dir")
            )
        return self._common_directory

    async def read_head_if_on_branch(self, ref: str) -> str | None:
        """Return HEAD's commit if the git files alone show that the project's directory has `ref` checked out."""
        if self._checkout_description is None:
            self._checkout_description = await run_git(
                self.path, "rev-parse", "--is-inside-work-tree", "--absolute-git-dir"
            )
        inside_work_tree, _, checkout_git_directory = self._checkout_description.partition("\n")
        if inside_work_tree != "true":
            return None
        return await asyncio.to_thread(
            git_directory.read_head_if_on_branch,
            Path(checkout_git_directory),
            await self.get_common_directory(),
            ref,
        )

    async def get_tip(self) -> str:
        return await self._get_branch_tip(await self.get_branch())

    async def list_files(self) -> frozenset[str]:
        """Return the paths of all files at the branch's tip."""
        if not self.lands_by_push:
            return await self._list_files_at_tip()
        files = await self._listing_timeout.run_with_timeout(
            _LIST_FILES_TIMEOUT_SECONDS, self._list_files_at_tip
        )
        if files is None:
            raise GitError(f"The remote of {self.name} has not responded yet.", "Check it, then try again.")
        return files

    async def _list_files_at_tip(self) -> frozenset[str]:
        tip = await self.get_tip()
        if self._cached_files is None or self._cached_files[0] != tip:
            listing = await run_git(self.path, "ls-tree", "-r", "-z", "--name-only", tip)
            self._cached_files = tip, frozenset(listing.split("\0")[:-1])
        return self._cached_files[1]

    async def resolve_commit(self, ref: str) -> str | None:
        result = await try_git(
            self.path, "rev-parse", "--verify", "-q", "--end-of-options", f"{ref}^{{commit}}"
        )
        if not result.ok:
            return None
        is_by_hash = result.output.startswith(ref.lower())
        if is_by_hash and not await self._has_all_objects(result.output):
            return None
        return result.output

    async def _has_all_objects(self, commit: str) -> bool:
        """Return whether all objects of `commit` exist.

        An interrupted fetch can leave a commit without its files. Only reachability from a ref guarantees them.
        """
        if not await asyncio.to_thread((await self.get_common_directory() / LAST_FETCH_MARKER_NAME).exists):
            return True
        options = ("--quiet", "--objects", "--missing=allow-promisor")
        exclusions = ("--not", "--branches", f"--glob={FETCHED_REF_PREFIX}")
        result = await try_git(self.path, "rev-list", *options, commit, *exclusions, "--")
        return result.ok

    async def find_merge_base(self, first_commit: str, second_commit: str) -> str | None:
        result = await try_git(self.path, "merge-base", first_commit, second_commit)
        if not result.ok and result.error_message:
            raise GitError(f"git merge-base failed: {result.error_message}")
        return result.output if result.ok else None

    async def has_landed(self, *commits: str) -> bool:
        tip = await self.get_tip()
        return not await run_git(self.path, "rev-list", "--max-count=1", *commits, f"^{tip}", "--")

    async def is_shallow(self) -> bool:
        return await run_git(self.path, "rev-parse", "--is-shallow-repository") == "true"

    async def pin_commit(self, commit: str, task_id: int) -> None:
        """Create a durable ref to `commit`, so that it is never garbage-collected."""
        common_directory, name = await self.get_common_directory(), f"{task_id}/{commit}"
        if await asyncio.to_thread(
            git_directory.create_loose_ref, common_directory / PINNED_REF_PREFIX, name, commit
        ):
            return
        ref = f"{PINNED_REF_PREFIX}/{name}"
        # If the file were renamed before it is synced, a power failure could leave an empty ref, which breaks git gc.
        await run_git(self.path, "-c", "core.fsync=reference", "update-ref", ref, commit)
        await asyncio.to_thread(git_directory.sync_ref, common_directory, ref)

    async def get_identity_env(self) -> dict[str, str]:
        """Return the environment for committing: the user's identity if git has one, otherwise the bot's."""
        if self._identity_env is None:
            user_identity = await try_git(
                self.path, "-c", "user.useConfigOnly=true", "var", "GIT_COMMITTER_IDENT"
            )
            self._identity_env = {} if user_identity.ok else _BOT_IDENTITY
        return self._identity_env

    async def has_remote(self) -> bool:
        return self.settings.remote in (await run_git(self.path, "remote")).split()

    async def fetch_refspec(self, refspec: str, *options: str) -> None:
        async with self.worktree_list_lock:
            await asyncio.to_thread((await self.get_common_directory() / LAST_FETCH_MARKER_NAME).touch)
            self.is_fetching = True
            try:
                await run_git(self.path, *_FETCH_ARGUMENTS, *options, self.settings.remote, refspec)
            finally:
                self.is_fetching = False

    async def fetch_tip(self, branch: str) -> str:
        """Fetch `branch` and return its tip at the remote, regardless of the project's `land` setting."""
        await self.fetch_branches(branch)
        return await self._read_branch(FETCHED_REF_PREFIX, branch)

    async def fetch_branches(self, pattern: str) -> None:
        await self.fetch_refspec(f"+refs/heads/{pattern}:{FETCHED_REF_PREFIX}/{pattern}", "--prune")

    async def _get_branch_tip(self, branch: str) -> str:
        if self.lands_by_push:
            return await self.fetch_tip(branch)
        return await self._read_branch("refs/heads", branch)

    async def _read_branch(self, prefix: str, branch: str) -> str:
        ref = f"{prefix}/{branch}"
        common_directory = await self.get_common_directory()
        loose_commit = await asyncio.to_thread(git_directory.read_loose_ref, common_directory, ref)
        if tip := loose_commit or await self.resolve_commit(ref):
            return tip
        if not await run_git(self.path, "for-each-ref", "--count=1"):
            raise self.build_unusable_error("has no commits yet", "Make a first commit there.")
        raise self.build_unusable_error(
            f"has no branch {quote_value(branch)}", "Create it, or correct the project's branch."
        )

    async def require_usable(self, *, needs_remote: bool) -> None:
        result = await try_git(self.path, "rev-parse", "--show-prefix")
        if not result.ok:
            raise self.build_unusable_error(
                f"is not a git repository ({result.error_message})", "Correct the project's repo."
            )
        if result.output:
            raise self.build_unusable_error(
                "is a subdirectory of a repository", "Set the project's repo to the top-level directory."
            )
        if needs_remote and not await self.has_remote():
            raise self.build_unusable_error(
                f"has no remote {quote_value(self.settings.remote)}", "Correct the project's remote."
            )

    async def _detect_default_branch(self) -> str:
        """Return the default branch. The checked-out branch is ignored: the user may be working on any."""
        remote = f"refs/remotes/{self.settings.remote}/"
        if (result := await try_git(self.path, "symbolic-ref", "-q", f"{remote}HEAD")).ok:
            return result.output.removeprefix(remote)
        listing = await run_git(self.path, "for-each-ref", "--format=%(refname:lstrip=2)", "refs/heads")
        branches = listing.split()
        conventional_names = [name for name in ("main", "master", "trunk") if name in branches]
        if len(branches) > 1 and not conventional_names:
            raise self.build_unusable_error(
                "has several branches, and none is the default", "Set the project's branch."
            )
        return [*conventional_names, *branches, "main"][0]

    def build_unusable_error(self, problem: str, hint: str) -> GitError:
        return GitError(f"The project {self.name} cannot be used: {self.path} {problem}.", hint)


class RepositoryRegistry:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._repository_by_project: dict[str, Repository] = {}

    def get_repository(self, project: str) -> Repository:
        if project not in self._repository_by_project:
            self._repository_by_project[project] = Repository(
                project, projects.get_project_settings(self._settings, project)
            )
        return self._repository_by_project[project]

    async def wait_for_slow_fetch(self, delay_seconds: float) -> None:
        """Return once at least `delay_seconds` have elapsed and a fetch is in progress."""
        while True:
            await asyncio.sleep(delay_seconds)
            if any(repository.is_fetching for repository in self._repository_by_project.values()):
                return


async def find_fork_point(repository: Repository, commit: str) -> tuple[str | None, list[str]]:
    """Return the merge base of `commit` and the branch, and the commits that it would add to the branch."""
    tip = await repository.get_tip()
    lines = (await run_git(repository.path, "rev-list", "--boundary", commit, f"^{tip}", "--")).split()
    new_commits = [line for line in lines if not line.startswith("-")]
    fork_points = [line[1:] for line in lines if line.startswith("-")] if new_commits else [commit]
    if len(fork_points) == 1:
        return fork_points[0], new_commits
    base = await repository.find_merge_base(tip, commit)
    if base is None and await repository.is_shallow():
        raise repository.build_unusable_error(
            "is a shallow clone that lacks the history which the commit starts from",
            "Run git fetch --unshallow there.",
        )
    return base, new_commits


async def list_file_changes(repository: Repository, base: str, commit: str) -> list[FileChange]:
    """List the changes from `base` to `commit`. Rename detection is off, so a moved file counts as changed."""
    listing = await run_git(
        repository.path,
        *_DETAILED_DIFF_ARGUMENTS,
        base,
        commit,
        truncate_at_bytes=_DIFF_LISTING_THRESHOLD_BYTES,
    )
    if len(os.fsencode(listing)) >= _DIFF_LISTING_THRESHOLD_BYTES:
        await _enforce_changed_file_limit(repository, base, commit)
        listing = await run_git(repository.path, *_DETAILED_DIFF_ARGUMENTS, base, commit)
    fields = listing.split("\0")[:-1]
    file_count = len(fields) // 3
    changes = []
    for index in range(file_count):
        _, mode, _, blob_hash, status = fields[2 * index].split()
        added, removed, path = fields[2 * file_count + index].split("\t", 2)
        line_counts = (None, None) if added == "-" else (int(added), int(removed))
        changes.append(FileChange(path, status, f"{mode} {blob_hash}", *line_counts))
    return changes


async def _enforce_changed_file_limit(repository: Repository, base: str, commit: str) -> None:
    """Raise VerificationError above MAX_CHANGED_FILES. Only names are listed, so git opens no file."""
    file_count = (await run_git(repository.path, *_DIFF_ARGUMENTS, "--name-only", base, commit)).count("\0")
    if file_count > MAX_CHANGED_FILES:
        raise VerificationError(
            f"The commit changes {file_count:,} files, and the limit is {MAX_CHANGED_FILES:,}. "
            "Add generated files to .gitignore, or split the work into several slices."
        )
