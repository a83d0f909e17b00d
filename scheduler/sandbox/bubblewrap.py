"""Translate a mount layout to bubblewrap arguments. This module does not access the file system."""

import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path

from crewboard.scheduler.sandbox import init
from crewboard.scheduler.sandbox.path_utils import get_ancestors

_ROOT = Path("/")
_DEVICES = Path("/dev")
# With its capabilities, root could undo the mounts.
_ISOLATION_ARGUMENTS = ("--unshare-user", "--unshare-pid", "--unshare-ipc", "--as-pid-1", "--cap-drop", "ALL")
# Without this capability, root cannot start a nested sandbox, as Codex does for each command.
_ROOT_USER_ARGUMENTS = ("--cap-add", "CAP_SETFCAP")
# The interpreter starts faster outside its virtual environment.
_PYTHON = str(Path(sys.executable).resolve())
_PSEUDO_FILE_SYSTEM_ARGUMENTS = ("--dev", "/dev", "--proc", "/proc")
_BASE_MOUNT_ARGUMENTS = ("--ro-bind", "/", "/", *_PSEUDO_FILE_SYSTEM_ARGUMENTS)


class Access(Enum):
    READ = auto()
    WRITE = auto()
    NONE = auto()
    SCRATCH = auto()


@dataclass(frozen=True)
class MountLayout:
    """The mounts of a sandbox. Unlisted paths are read-only, the longest path wins, and paths contain no symlinks."""

    working_directory: Path
    # Read-only, except for a `writable` path that is equal or nested.
    read_only: Collection[Path] = ()
    writable: Collection[Path] = ()
    # Recursively read-only or hidden, regardless of `writable`.
    protected: Collection[Path] = ()
    hidden_directories: Collection[Path] = ()
    hidden_files: Collection[Path] = ()
    # Writable even inside a protected or hidden path, such as the job's worktree and its git directory.
    job_owned: Collection[Path] = ()
    # Mounted empty, apart from `job_owned` paths. Writes are discarded when the job ends.
    scratch: Collection[Path] = ()
    # Maps a mount point to the file that is mounted over it read-only.
    file_overrides: Mapping[Path, Path] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    as_root: bool = False


def build_bubblewrap_argv(bubblewrap: str, layout: MountLayout) -> list[str]:
    argv = [
        bubblewrap,
        *_ISOLATION_ARGUMENTS,
        *(_ROOT_USER_ARGUMENTS if layout.as_root else ()),
        *_BASE_MOUNT_ARGUMENTS,
        *_iter_mount_arguments(layout),
    ]
    for mount_point, file in layout.file_overrides.items():
        argv += ["--ro-bind", str(file), str(mount_point)]
    for name, value in layout.env.items():
        argv += ["--setenv", name, value]
    return [*argv, "--chdir", str(layout.working_directory), "--", _PYTHON, "-I", "-S", init.__file__]


def _iter_mount_arguments(layout: MountLayout) -> Iterator[str]:
    mounts = _drop_redundant_rules(_build_access_rules(layout))
    for path, access in sorted((_find_ancestor_mounts(mounts) | mounts).items()):
        if access is Access.READ:
            yield from ("--ro-bind-try", str(path), str(path))
        elif access is Access.WRITE:
            is_device = _DEVICES in (path, *get_ancestors(path))
            yield from ("--dev-bind-try" if is_device else "--bind-try", str(path), str(path))
            if path == _ROOT:
                yield from _PSEUDO_FILE_SYSTEM_ARGUMENTS
        elif path in layout.hidden_files:
            # The file reads as empty. With --ro-bind it could not be opened, which many tools treat as an error.
            yield from ("--dev-bind", "/dev/null", str(path))
        else:
            yield from ("--tmpfs", str(path))
    for path in layout.hidden_directories:
        if mounts.get(path) is Access.NONE:
            yield from ("--remount-ro", str(path))


def _build_access_rules(layout: MountLayout) -> dict[Path, Access]:
    hidden = {*layout.hidden_directories, *layout.hidden_files}
    restricted = {*hidden, *layout.protected}
    read_only = [path for path in layout.read_only if hidden.isdisjoint(get_ancestors(path))]
    writable = [path for path in layout.writable if restricted.isdisjoint(get_ancestors(path))]
    return (
        dict.fromkeys(read_only, Access.READ)
        | dict.fromkeys(writable, Access.WRITE)
        | dict.fromkeys(layout.protected, Access.READ)
        | dict.fromkeys(layout.scratch, Access.SCRATCH)
        | dict.fromkeys(layout.job_owned, Access.WRITE)
        | dict.fromkeys(hidden, Access.NONE)
    )


def _drop_redundant_rules(rules: Mapping[Path, Access]) -> dict[Path, Access]:
    """Return only the rules that differ from their enclosing rule, since each mount takes time."""
    return {
        path: access for path, access in rules.items() if access is not _find_enclosing_rule(path, rules)[1]
    }


def _find_ancestor_mounts(mounts: Mapping[Path, Access]) -> dict[Path, Access]:
    """Return the writable ancestors of `mounts`, which must be mount points too.

    A mount point cannot be renamed, but an ordinary ancestor could be renamed and replaced with a copy.
    """
    ancestor_mounts: dict[Path, Access] = {}
    for path in mounts:
        enclosing_path, access = _find_enclosing_rule(path, mounts)
        if access is Access.WRITE:
            ancestors = get_ancestors(path)
            ancestor_mounts |= dict.fromkeys(ancestors[: ancestors.index(enclosing_path)], Access.WRITE)
    return ancestor_mounts


def _find_enclosing_rule(path: Path, rules: Mapping[Path, Access]) -> tuple[Path, Access]:
    for parent in get_ancestors(path):
        if parent in rules:
            return parent, rules[parent]
    return _ROOT, Access.READ
