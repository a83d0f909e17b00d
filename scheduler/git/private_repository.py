"""The private git directory that a worktree has inside the sandbox.

A worktree's real git directory is part of the user's repository, and write access to it controls the bot's next git
command. The sandbox therefore gets its own repository, which uses the objects as alternates and starts with a copy
of the refs. After creation it is never written from outside, and is read only by a sandboxed git.
"""

import asyncio
import os
import shlex
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from crewboard.scheduler.git import git_directory
from crewboard.scheduler.git.command import run_git, try_git

_COPIED_REF_PREFIXES = ("refs/heads/", "refs/tags/", "refs/remotes/")
# The output has the format of packed-refs.
_LIST_REFS_ARGUMENTS = ("for-each-ref", "--format=%(objectname) %(refname)", *_COPIED_REF_PREFIXES)
_FETCH_ARGUMENTS = ("fetch", "--quiet", "--no-tags", "--no-recurse-submodules", "--write-fetch-head")
# The signing keys are hidden in the sandbox.
_DISABLE_SIGNING_CONFIG = "[commit]\ngpgSign = false\n[tag]\ngpgSign = false\n"


@dataclass(frozen=True)
class PrivateRepository:
    """A sandbox's repository. It is stored in the worktree's real git directory, so both are removed together."""

    worktree: Path
    real_git_directory: Path

    @classmethod
    async def from_worktree(cls, worktree: Path) -> PrivateRepository:
        return cls(worktree, await asyncio.to_thread(git_directory.get_worktree_git_directory, worktree))

    @property
    def private_git_directory(self) -> Path:
        return self.real_git_directory / "crewboard-git"

    @property
    def pointer_file(self) -> Path:
        """The file that the sandbox sees as the worktree's `.git`."""
        return self.real_git_directory / "crewboard-pointer"

    @property
    def _wrapper_file(self) -> Path:
        return self.real_git_directory / "crewboard-wrapper"

    async def read_real_head(self) -> str:
        loose_commit = await asyncio.to_thread(git_directory.read_loose_ref, self.real_git_directory, "HEAD")
        return loose_commit or await run_git(self.worktree, "rev-parse", "HEAD")

    async def ensure_initialized(self, wrapper: Sequence[str]) -> None:
        """Create the repository, unless an earlier job in this worktree has. Call this before starting `wrapper`."""
        if await asyncio.to_thread(self._wrapper_file.exists):
            return
        head = await self.read_real_head()
        common_directory = self.real_git_directory.parents[1]
        refs = await asyncio.to_thread(git_directory.list_refs, common_directory, _COPIED_REF_PREFIXES)
        if refs is None:
            refs = await run_git(self.worktree, *_LIST_REFS_ARGUMENTS)
        await asyncio.to_thread(self._initialize_repository, head, refs, wrapper)

    async def import_commits(self) -> None:
        """Move the real HEAD to the sandbox's. If that repository is corrupt, the files can still be committed."""
        if wrapper := await asyncio.to_thread(self._read_wrapper_if_head_changed):
            source = (f"--upload-pack={wrapper} git upload-pack", str(self.private_git_directory), "HEAD")
            if (await try_git(self.worktree, *_FETCH_ARGUMENTS, *source)).ok:
                await try_git(self.worktree, "reset", "--quiet", "--mixed", "FETCH_HEAD", "--")

    def _read_wrapper_if_head_changed(self) -> str | None:
        head = self.private_git_directory / "HEAD"
        if not (self._wrapper_file.exists() and head.exists()) or head.lstat().st_mtime_ns == 0:
            return None
        return os.fsdecode(self._wrapper_file.read_bytes())

    def _initialize_repository(self, head: str, refs: str, wrapper: Sequence[str]) -> None:
        common_directory = self.real_git_directory.parents[1]
        for name in ("objects/info", "refs", "info"):
            (self.private_git_directory / name).mkdir(parents=True, exist_ok=True)
        for file in git_directory.list_index_files(self.real_git_directory):
            # Preserve the mtime, which git uses to decide which index entries it can trust.
            shutil.copy2(file, self.private_git_directory)
        for name in ("shallow", "info/exclude", "info/attributes"):
            with suppress(FileNotFoundError):
                shutil.copyfile(common_directory / name, self.private_git_directory / name)
        user_config = os.fsdecode((common_directory / "config").read_bytes())
        text_by_path = {
            self.pointer_file: f"gitdir: {self.private_git_directory}",
            self.private_git_directory / "HEAD": head,
            self.private_git_directory / "packed-refs": refs,
            self.private_git_directory / "objects/info/alternates": str(common_directory / "objects"),
            self.private_git_directory / "config": self._build_config(user_config),
        }
        git_directory.write_lines(text_by_path)
        # A zero mtime shows that HEAD has not been written since.
        os.utime(self.private_git_directory / "HEAD", ns=(0, 0))
        self._wrapper_file.write_bytes(os.fsencode(shlex.join(wrapper)))

    def _build_config(self, user_config: str) -> str:
        worktree = str(self.worktree).replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
        storage = "[extensions]\nrefStorage = files\n" if "refstorage" in user_config.lower() else ""
        core = f'[core]\nbare = false\nsparseCheckout = false\nworktree = "{worktree}"'
        return f"{user_config}\n{storage}{_DISABLE_SIGNING_CONFIG}{core}"
