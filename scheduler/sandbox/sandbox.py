"""The sandbox of one board or worker: probe whether bubblewrap works, and build each job's wrapper."""

import asyncio
import os
import shutil
import subprocess
import sys
from collections.abc import Collection
from copy import replace
from functools import cache
from pathlib import Path
from typing import Literal

from crewboard.models.core.errors import StartupError
from crewboard.models.core.field_types import View
from crewboard.models.settings import Settings
from crewboard.models.settings.schema import AgentSettings, ProjectSettings, SandboxMode, SandboxSettings
from crewboard.scheduler.git import git_directory
from crewboard.scheduler.git.command import try_git
from crewboard.scheduler.git.private_repository import PrivateRepository
from crewboard.scheduler.sandbox import policy
from crewboard.scheduler.sandbox.bubblewrap import MountLayout, build_bubblewrap_argv
from crewboard.scheduler.sandbox.credentials import CredentialPaths
from crewboard.scheduler.sandbox.known_paths import KnownPaths
from crewboard.scheduler.sandbox.policy import SandboxPolicy

_PROBE_TIMEOUT_SECONDS = 30


class SandboxState(View):
    on: bool
    disabled_reason: Literal["setting", "system", "missing", "refused"] | None = None
    # bubblewrap's error message, if it failed to start.
    error_message: str | None = None


def find_bubblewrap() -> str | None:
    return shutil.which("bwrap")


def probe_sandbox(settings: SandboxSettings) -> SandboxState:
    if settings.mode is SandboxMode.OFF:
        return SandboxState(on=False, disabled_reason="setting")
    if not (program := find_bubblewrap()):
        return SandboxState(on=False, disabled_reason="missing" if sys.platform == "linux" else "system")
    error_message = _get_startup_error(program)
    return SandboxState(
        on=not error_message,
        disabled_reason="refused" if error_message else None,
        error_message=error_message,
    )


class Sandbox:
    def __init__(
        self, settings: Settings, home: Path, worktrees_directory: Path, secret_files: Collection[Path] = ()
    ) -> None:
        """`home` is the directory that holds the secrets. Raises StartupError if a required sandbox cannot start."""
        self.state = probe_sandbox(settings.sandbox)
        if settings.sandbox.mode is SandboxMode.REQUIRED and not self.state.on:
            cause = self.state.error_message or "bubblewrap is missing"
            raise StartupError(
                f"The sandbox is required, and cannot start: {cause}.", "Run `doctor` to see how to fix that."
            )
        self._bubblewrap = find_bubblewrap() if self.state.on else None
        self._projects = list(settings.projects.values())
        self._git_directories: dict[Path, list[Path]] = {}
        known_paths = KnownPaths(os.environ)
        credentials = CredentialPaths(known_paths, settings.agents.values())
        self._policy = SandboxPolicy(
            settings.sandbox,
            known_paths,
            credentials,
            home.resolve(),
            secret_files,
            worktrees_directory.resolve(),
            [project.repo for project in self._projects],
        )
        if self.state.on:
            policy.register_instance_home(known_paths, home)

    async def build_wrapper(self, working_directory: Path, agent: AgentSettings | None = None) -> list[str]:
        """Return the arguments to prepend to a command that runs in `working_directory`; none if the sandbox is off."""
        if not self._bubblewrap:
            return []
        for project in self._projects:
            if not self._git_directories.get(project.repo):
                self._git_directories[project.repo] = await _find_git_directories(project)
        git_directories = [path for paths in self._git_directories.values() for path in paths]
        layout, private_repository = await asyncio.to_thread(
            self._build_layout, working_directory, agent, git_directories
        )
        wrapper = build_bubblewrap_argv(self._bubblewrap, layout)
        if private_repository:
            await private_repository.ensure_initialized(wrapper)
        return wrapper

    def _build_layout(
        self, working_directory: Path, agent: AgentSettings | None, git_directories: list[Path]
    ) -> tuple[MountLayout, PrivateRepository | None]:
        """Return the mount layout and, for one of the bot's worktrees, the private repository that it mounts."""
        layout = self._policy.build_layout(working_directory, agent, git_directories)
        worktree = layout.working_directory
        pointer_file = worktree / ".git"
        if not (self._policy.is_managed_worktree(worktree) and pointer_file.is_file()):
            return layout, None
        private_repository = PrivateRepository(worktree, git_directory.get_worktree_git_directory(worktree))
        layout = replace(
            layout,
            job_owned=[*layout.job_owned, private_repository.private_git_directory],
            file_overrides={pointer_file: private_repository.pointer_file},
        )
        return layout, private_repository


async def _find_git_directories(project: ProjectSettings) -> list[Path]:
    """Return the repository's git directory, and its remote if that is local, since a push runs its hooks."""
    common_dir_result = await try_git(project.repo, "rev-parse", "--path-format=absolute", "--git-common-dir")
    if not common_dir_result.ok:
        return []
    remote = await try_git(project.repo, "remote", "get-url", "--push", project.remote)
    remote_url = remote.output.removeprefix("file://")
    git_directories = [Path(common_dir_result.output)]
    if remote.ok and ":" not in remote_url:
        git_directories.append(project.repo / remote_url)
    return git_directories


@cache
def _get_startup_error(program: str) -> str | None:
    """Start a sandbox with `program`, and return the error message if that fails."""
    wrapper = build_bubblewrap_argv(program, MountLayout(Path("/"), as_root=os.getuid() == 0))
    try:
        completed = subprocess.run(
            [*wrapper, "/bin/sh", "-c", ":"],
            env={},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PROBE_TIMEOUT_SECONDS,
        )
    except OSError as error:
        return error.strerror
    except subprocess.TimeoutExpired:
        return f"bwrap timed out after {_PROBE_TIMEOUT_SECONDS} s"
    if completed.returncode == 0:
        return None
    stderr = " ".join(completed.stderr.decode(errors="replace").split()).rstrip(".")
    return stderr or f"bwrap exited {completed.returncode}"
