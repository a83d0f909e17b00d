"""A commit's file changes, and which of them affect verification.

Those include the repository files that a check runs, because whoever can edit them can make the check pass.
"""

import hashlib
import os
import posixpath
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from crewboard.models.core.field_types import View

# After one of these, the next token that is not an option, a number or an assignment names a program.
_PROGRAM_PREFIX_PATTERN = re.compile(
    r"(ba|da|z)?sh|python[\d.]*|node|tsx|bun|ruby|perl|php|source|\.|run|exec|env|time|timeout|nice|xvfb-run"
    r"|if|then|else|do|!|\{|[;&|()]+"
)
_SKIPPED_TOKEN_PATTERN = re.compile(r"-.*|\w+=.*|[\d.]+[smh]?", re.DOTALL)

_MAX_PATHS_SHOWN = 20

# Files that determine which tests run and what counts as passing.
TEST_RUNNER_CONFIG_GLOBS = """
    conftest.py pytest.ini .pytest.ini pytest.toml .pytest.toml tox.ini tox.toml setup.cfg pyproject.toml
    noxfile.py .coveragerc sitecustomize.py usercustomize.py *.pth *.dist-info *.egg-info
    /pytest.py /pytest /_pytest /unittest.py /unittest
    package.json .npmrc jest.config.* jest.setup.* vitest.* vite.config.* .mocharc* karma.conf.*
    playwright.config.* cypress.config.* ava.config.* bunfig.toml deno.json*
    Makefile makefile GNUmakefile *.mk justfile Justfile Taskfile.y*ml CMakeLists.txt
    Cargo.toml .cargo build.rs nextest.toml go.work pom.xml build.gradle* *.csproj
    .rspec Rakefile spec_helper.rb test_helper.* phpunit.xml* composer.json mix.exs
""".split()  # noqa: SIM905


class FileChange(NamedTuple):
    path: str
    # git's status letter: Added, Modified, Deleted, or Type changed.
    status: str
    content: str
    # None for a binary file.
    added: int | None
    removed: int | None

    @property
    def is_addition_only(self) -> bool:
        return self.status == "A" or (self.status == "M" and self.removed == 0)


class DiffSummary(View):
    files: int
    added: int
    removed: int
    # Only the first few paths.
    paths: list[str]


def iter_executed_paths(command: str, directory: str = "") -> Iterator[str]:
    """Yield the paths that `command` may run, relative to the repository root. Most, like `pytest`, name no file."""
    expects_program = True
    previous_token = ""
    for token in _tokenize_command(command):
        if previous_token == "cd":
            directory = posixpath.join(directory, token)
        elif _PROGRAM_PREFIX_PATTERN.fullmatch(posixpath.basename(token)):
            expects_program = True
        elif expects_program and re.fullmatch(r"-[a-z]*c", previous_token):
            yield from iter_executed_paths(token, directory)
            expects_program = False
        elif expects_program and not _SKIPPED_TOKEN_PATTERN.fullmatch(token):
            module = token.replace(".", "/")
            for path in (f"{module}.py", f"{module}/__main__.py") if previous_token == "-m" else (token,):
                # Also resolve against the root, because the `cd` may have been in a subshell.
                yield from (
                    posixpath.normpath(posixpath.join(base_directory, path))
                    for base_directory in (directory, "")
                )
            expects_program = False
        previous_token = token


def summarize_diff(changes: Sequence[FileChange]) -> DiffSummary:
    return DiffSummary(
        files=len(changes),
        added=sum(change.added or 0 for change in changes),
        removed=sum(change.removed or 0 for change in changes),
        paths=[_decode_path(change.path) for change in changes[:_MAX_PATHS_SHOWN]],
    )


def compute_diff_digest(changes: Sequence[FileChange]) -> str:
    """Return a digest of the changed files' final contents, independent of commit history."""
    return hashlib.sha256(repr([(change.path, change.content) for change in changes]).encode()).hexdigest()


def filter_matching_changes(changes: Sequence[FileChange], globs: Sequence[str]) -> list[FileChange]:
    """Return the changes that match `globs`, in .gitignore syntax.

    Each glob also matches literally, because a real file name may be `[id].tsx`.
    """
    spec = _compile_globs(tuple(globs))
    literal_prefixes = tuple(f"{glob}/" for glob in globs)
    return [
        change
        for change in changes
        if spec.match_file(change.path.replace("\n", " ")) or f"{change.path}/".startswith(literal_prefixes)
    ]


def filter_test_changes(
    changes: Sequence[FileChange], globs: Sequence[str], checks: Iterable[str]
) -> list[FileChange]:
    """Return the changes to tests: paths that match `globs`, and any script that one of `checks` runs."""
    glob_matches = set(filter_matching_changes(changes, globs))
    script_paths = {path for check in checks for path in iter_executed_paths(check)}
    return [change for change in changes if change in glob_matches or change.path in script_paths]


def format_changed_paths(changes: Sequence[FileChange]) -> str:
    return format_path_list([change.path for change in changes], 5)


def format_path_list(paths: Sequence[str], limit: int) -> str:
    overflow_suffix = f" and {len(paths) - limit} more" if len(paths) > limit else ""
    return ", ".join(map(_decode_path, paths[:limit])) + overflow_suffix


def _tokenize_command(command: str) -> list[str]:
    with suppress(ValueError):
        lexer = shlex.shlex(
            command.replace("\\\n", " ").replace("\n", "\n;"), posix=True, punctuation_chars=True
        )
        lexer.whitespace_split = True
        return list(lexer)
    return command.split()


@lru_cache(maxsize=64)
def _compile_globs(globs: tuple[str, ...]) -> GitIgnoreSpec:
    return GitIgnoreSpec.from_lines(re.sub("^#", r"\\#", glob) for glob in globs)


def _decode_path(path: str) -> str:
    """Return `path` as valid UTF-8. File names need not be UTF-8, but stored and displayed text must be."""
    return os.fsencode(path).decode(errors="replace")
