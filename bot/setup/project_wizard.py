"""The `init` prompts for a project: its repository, branch and check."""

import asyncio
import itertools
import re
import unicodedata
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from crewboard.bot.setup.prompts import SetupPrompter
from crewboard.models.core.errors import CrewboardError, InvalidInputError, format_validation_error
from crewboard.models.settings.schema import NO_PROJECT, ProjectSettings
from crewboard.scheduler.git.command import try_git
from crewboard.scheduler.git.repository import Repository


class CheckSuggestion(NamedTuple):
    file: str
    check: str
    setup: str | None = None
    # A regular expression that the content of `file` must match.
    pattern: str = ""


_CHECK_SUGGESTIONS = (
    CheckSuggestion("Makefile", "make test", pattern=r"^test\s*:(?!=)"),
    CheckSuggestion("uv.lock", "uv run pytest -q", pattern='name = "pytest"'),
    CheckSuggestion("poetry.lock", "poetry run pytest -q", "poetry install", 'name = "pytest"'),
    CheckSuggestion("Cargo.toml", "cargo test"),
    CheckSuggestion("go.mod", "go test ./..."),
    CheckSuggestion("pnpm-lock.yaml", "pnpm test", "pnpm install --frozen-lockfile"),
    CheckSuggestion("yarn.lock", "yarn test", "yarn install"),
    CheckSuggestion("package-lock.json", "npm test", "npm ci"),
    CheckSuggestion("package.json", "npm test", "npm install", r'"test"\s*:'),
    *(
        CheckSuggestion(file, "python3 -m pytest -q")
        for file in ("pytest.ini", "conftest.py", "tests/conftest.py")
    ),
    CheckSuggestion("pyproject.toml", "python3 -m pytest -q", pattern="pytest"),
    CheckSuggestion("gradlew", "./gradlew test"),
    CheckSuggestion("pom.xml", "mvn -q test"),
    CheckSuggestion(".rspec", "bundle exec rspec", "bundle install"),
    CheckSuggestion("mix.exs", "mix test", "mix deps.get"),
)


_CREWBOARD_SOURCE_ROOT = Path(__file__).resolve().parents[2]
_MAX_PROJECT_NAME_LENGTH = 28


def prompt_for_project(prompter: SetupPrompter) -> None:
    projects = prompter.config.build_settings().projects
    only_repo = next(iter(projects.values())).repo if len(projects) == 1 else None
    default = (_find_current_repository() or only_repo) if prompter.interactive else None
    repo = prompter.prompt_value("repo", _resolve_repository_root, default=str(default) if default else None)
    if not repo and (prompter.options["branch"] or prompter.options["check"]):
        if not only_repo:
            raise InvalidInputError(
                "--branch and --check require a repository.",
                "Nothing was saved. Add --repo with its directory.",
            )
        repo = only_repo
    if not repo:
        return
    name = next((name for name in projects if projects[name].repo.resolve() == repo.resolve()), None)
    if name is None:
        name = _generate_project_name(repo, list(projects))
        prompter.config.set_value(f"projects.{name}.repo", str(repo))
    project = prompter.config.build_settings().projects[name]
    _prompt_for_branch(prompter, name, project)
    _prompt_for_check(prompter, name, project)


def _prompt_for_branch(prompter: SetupPrompter, name: str, project: ProjectSettings) -> None:
    def validate_branch(text: str | None) -> str:
        try:
            repository = Repository(name, _copy_project_settings(project, branch=text))
            return asyncio.run(repository.validate_branch())
        except CrewboardError as branch_error:
            raise ValueError(f"{branch_error.message} {branch_error.hint}") from None

    current_branch = error_message = None
    try:
        current_branch = validate_branch(project.branch)
    except ValueError as error:
        error_message = str(error)
    if branch := prompter.prompt_value("branch", validate_branch, default=current_branch):
        prompter.config.set_value(f"projects.{name}.branch", branch)
    elif error_message:
        raise InvalidInputError(error_message, "Nothing was saved. Run `init` again with --branch.")


def _prompt_for_check(prompter: SetupPrompter, name: str, project: ProjectSettings) -> None:
    suggestion = None if project.check else _detect_check_command(project.repo)
    setup = suggestion.setup if suggestion and not project.setup else None
    default = suggestion.check if suggestion else project.check
    check = prompter.prompt_value(
        "check", lambda text: _copy_project_settings(project, check=text).check, default=default, setup=setup
    )
    if check:
        prompter.config.set_value(f"projects.{name}.check", check)
    if setup and check == default:
        prompter.config.set_value(f"projects.{name}.setup", setup)


def _detect_check_command(repo: Path) -> CheckSuggestion | None:
    """Return a test command that suits the files in `repo` and works in a fresh checkout, or None."""
    for suggestion in _CHECK_SUGGESTIONS:
        with suppress(OSError):
            content = (repo / suggestion.file).read_text("utf-8", "replace")
            if re.search(suggestion.pattern, content, re.MULTILINE):
                return suggestion
    return None


def _copy_project_settings(project: ProjectSettings, **changes: Any) -> ProjectSettings:
    try:
        return ProjectSettings.model_validate(dict(project) | changes)
    except ValidationError as error:
        raise ValueError(format_validation_error(error, ProjectSettings, "setting")) from None


def _find_current_repository() -> Path | None:
    """Return the working directory's repository, unless it is Crewboard's own clone, where new users start."""
    with suppress(ValueError):
        if (root := _resolve_repository_root(".")) != _CREWBOARD_SOURCE_ROOT:
            return root
    return None


def _resolve_repository_root(text: str) -> Path:
    try:
        directory = Path(text.strip().strip("\"'")).expanduser().resolve()
        for option in ("--show-toplevel", "--absolute-git-dir"):  # A bare repository has only the second.
            if (result := asyncio.run(try_git(directory, "rev-parse", option))).ok:
                if not asyncio.run(try_git(directory, "for-each-ref", "--count=1")).output:
                    raise ValueError(f"{result.output} has no commits yet. Create a first commit there")
                return Path(result.output)
    except (CrewboardError, OSError, RuntimeError) as error:
        raise ValueError(str(error)) from None
    cause = result.error_message.removeprefix("fatal: ").partition("\n")[0]
    raise ValueError(f"{directory} is not in a git repository ({cause}). Enter a directory on this machine")


def _generate_project_name(repo: Path, existing_names: list[str]) -> str:
    normalized_name = unicodedata.normalize("NFKD", repo.name).lower().removesuffix(".git")
    words = re.findall(r"[a-z0-9]+", "".join(c for c in normalized_name if not unicodedata.combining(c)))
    stem = "-".join(words).lstrip("0123456789-")[:_MAX_PROJECT_NAME_LENGTH].rstrip("-") or "app"
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in (NO_PROJECT, *map(str.lower, existing_names)))
