"""The sandbox policy: which paths a job on this host may write, and which are hidden from it.

Each bot and worker of this user registers its home directory, so that the others hide its secrets too.
"""

import hashlib
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path

from crewboard.models.settings.schema import AgentSettings, SandboxSettings
from crewboard.scheduler.sandbox.bubblewrap import MountLayout
from crewboard.scheduler.sandbox.credentials import CredentialPaths
from crewboard.scheduler.sandbox.known_paths import KnownPaths
from crewboard.scheduler.sandbox.path_utils import (
    ensure_directories,
    get_ancestors,
    list_entries,
    list_symlinks,
    resolve_existing_paths,
    resolve_paths,
)

# These files show that a directory is still a home directory and has not been reused.
_HOME_MARKER_FILES = ("run.lock", "owner.token", "worker/run.lock")


def register_instance_home(known_paths: KnownPaths, home: Path) -> None:
    registry_directory = _get_registry_directory(known_paths)
    home = home.resolve()
    with suppress(OSError):
        registry_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        for link in registry_directory.iterdir():
            if not os.access(link, os.F_OK):
                link.unlink(missing_ok=True)
        (registry_directory / hashlib.sha256(bytes(home)).hexdigest()[:12]).symlink_to(home)


def list_instance_homes(known_paths: KnownPaths) -> list[Path]:
    links = _get_registry_directory(known_paths).glob("*")
    return [
        link.resolve()
        for link in links
        if any(os.access(link / marker, os.F_OK) for marker in _HOME_MARKER_FILES)
    ]


@dataclass(frozen=True)
class SandboxPolicy:
    settings: SandboxSettings
    bot_paths: KnownPaths
    credentials: CredentialPaths
    # The board's home directory, which holds its secrets, and the secret files stored elsewhere.
    home: Path
    secret_files: Collection[Path]
    worktrees_directory: Path
    repos: Collection[Path]

    def build_layout(
        self, working_directory: Path, agent: AgentSettings | None, git_directories: Collection[Path]
    ) -> MountLayout:
        """Return the mount layout for a job. The file system is inspected again for each job."""
        working_directory = working_directory.resolve()
        bot_paths = self.bot_paths
        job_paths = bot_paths.apply_agent_env(agent)
        configured_writable = resolve_paths(self.settings.writable)
        state_paths = resolve_paths(job_paths.ensure_state_paths(agent.kind) if agent else ())
        cache_directories = ensure_directories(job_paths.iter_cache_directories())
        writable = {
            working_directory,
            *configured_writable,
            *state_paths,
            *resolve_paths([*job_paths.temporary_directories, *cache_directories]),
        }
        self._create_missing_trusted_paths(writable)

        linked = [
            path
            for path in _iter_linked_checkouts(git_directories)
            if self.worktrees_directory not in get_ancestors(path)
        ]
        checkouts = [*self.repos, *linked]
        protected = resolve_existing_paths(
            [*self._trusted_paths, *git_directories, *(checkout / ".git" for checkout in checkouts)]
        )
        required_paths = [working_directory, bot_paths.home, *writable, *checkouts, *self._trusted_paths]
        secret_paths = resolve_existing_paths(self._list_secret_paths(required_paths))
        hidden_credentials, visible = self.credentials.find_hidden_paths(
            agent, allowed=configured_writable | state_paths
        )
        visible = {path for path in visible if secret_paths.isdisjoint(get_ancestors(path))}
        visible_writable = {path for path in visible & writable if protected.isdisjoint(get_ancestors(path))}
        hidden = (
            secret_paths
            | hidden_credentials
            | (resolve_existing_paths(bot_paths.escape_sockets) - configured_writable)
        )
        hidden_directories = sorted(path for path in hidden if path.is_dir())
        is_worktree = self.is_managed_worktree(working_directory)
        return MountLayout(
            working_directory,
            read_only=resolve_existing_paths([*checkouts, *self._list_exposed_dotfiles(writable)]),
            writable=writable,
            protected=protected | (visible - visible_writable),
            hidden_directories=hidden_directories,
            hidden_files=hidden.difference(hidden_directories),
            job_owned=[*visible_writable, *([working_directory] if is_worktree else [])],
            # Planners and reviewers start in a temporary directory next to their checkout.
            scratch=[working_directory.parent] if is_worktree else [],
            env=job_paths.cache_variables,
            as_root=os.getuid() == 0,
        )

    def is_managed_worktree(self, working_directory: Path) -> bool:
        return self.worktrees_directory == working_directory.parent.parent

    @cached_property
    def _trusted_paths(self) -> list[Path]:
        bot_paths = self.bot_paths
        return [
            *bot_paths.trusted_directories,
            *bot_paths.trusted_files,
            *bot_paths.installed_code,
            self.worktrees_directory,
        ]

    def _create_missing_trusted_paths(self, writable: set[Path]) -> None:
        """Create missing trusted paths. A missing path cannot be mounted read-only, so the job could create it."""

        def find_creatable_paths(paths: Iterable[Path]) -> list[Path]:
            missing = resolve_paths(path for path in paths if not os.access(path, os.F_OK))
            return [path for path in missing if not writable.isdisjoint(get_ancestors(path))]

        ensure_directories(
            find_creatable_paths([*self.bot_paths.trusted_directories, self.worktrees_directory])
        )
        for file in find_creatable_paths(self.bot_paths.trusted_files):
            with suppress(OSError):
                file.touch(exist_ok=False)

    def _list_exposed_dotfiles(self, writable: set[Path]) -> list[Path]:
        home = self.bot_paths.home.resolve()
        if writable.isdisjoint([home, *get_ancestors(home)]):
            return []
        return [Path(entry) for entry in list_entries(home) if entry.name.startswith(".")]

    def _list_secret_paths(self, required_paths: Collection[Path]) -> list[Path]:
        # The location of another board's home directory must not break this board's jobs.
        other_homes = [
            home
            for home in list_instance_homes(self.bot_paths)
            if home != self.home and not any(home in (path, *get_ancestors(path)) for path in required_paths)
        ]
        homes = {self.home, *other_homes}
        # The settings file may be a symlink to a file in the user's dotfiles.
        default_home = self.bot_paths.home / ".crewboard"
        return [*homes, *list_symlinks(homes), default_home, *self.secret_files, *self.settings.hidden]


def _get_registry_directory(known_paths: KnownPaths) -> Path:
    """Return the directory of symlinks to home directories, which no job can write."""
    return known_paths.boards_directory / "homes"


def _iter_linked_checkouts(git_directories: Collection[Path]) -> Iterator[Path]:
    metadata_directories = (git_directory / "worktrees" for git_directory in git_directories)
    for entry in chain.from_iterable(map(list_entries, metadata_directories)):
        with suppress(OSError):
            if pointer := os.fsdecode(Path(entry, "gitdir").read_bytes()).rstrip("\n"):
                yield Path(entry, pointer).parent.resolve()
