"""The options that set a task's project and checks, and the prepare steps that validate them with git."""

import asyncio
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator

from crewboard.bot.operations.framework import Arg, OperationRequest, Params
from crewboard.bot.services import Services
from crewboard.models.core.enums import Status
from crewboard.models.core.errors import ConflictError, ForbiddenError, InvalidInputError, quote_value
from crewboard.models.core.field_types import Name, UniqueList
from crewboard.models.settings import Settings
from crewboard.models.settings.schema import NO_PROJECT, AbsolutePath
from crewboard.models.system import projects
from crewboard.models.tasks import submissions
from crewboard.models.tasks.attempts import has_ever_held
from crewboard.models.tasks.records import get_slice
from crewboard.models.verification import checks
from crewboard.models.verification.schema import Glob, Ref, ShellCommand
from crewboard.scheduler.git import commits
from crewboard.scheduler.git.repository import Repository

ProjectOption = Annotated[Name | None, Arg("Its project, or none. With one project, that is the default")]
ProjectFilter = Annotated[Name | None, Arg("Only this project's, or with none those that have no project")]
CommitOption = Annotated[
    Ref | None, Arg("The commit that holds the work: a hash, a branch or HEAD", metavar="REF", commit=True)
]


def _clear_if_none(values: list[str]) -> list[str]:
    return [] if values == [NO_PROJECT] else values


_Commands = Annotated[UniqueList[ShellCommand], AfterValidator(_clear_if_none)]


class CheckParams(Params):
    project: ProjectOption = None
    proves: Annotated[
        _Commands, Arg("A check that must fail before the work and pass after it", metavar="CMD", shell=True)
    ] = []
    keeps: Annotated[_Commands, Arg("A check that must pass after the work", metavar="CMD", shell=True)] = []
    protect: Annotated[
        UniqueList[Glob],
        AfterValidator(_clear_if_none),
        Arg("Files that the work must not change", metavar="GLOB"),
    ] = []
    run: Annotated[
        ShellCommand | None,
        Arg("A command that performs the slice, run by the bot", metavar="CMD", shell=True),
    ] = None
    cwd: Annotated[
        AbsolutePath | None,
        Arg("Where its commands run, if it has no project", metavar="DIR", directory=True),
    ] = None

    def to_check_columns(self, settings: Settings) -> dict[str, Any]:
        """Return the task's column values for the options that were provided."""
        if not (provided_fields := self.model_fields_set & checks.CHECK_FIELDS):
            return {}
        columns = self.model_dump(mode="json", include=provided_fields)
        if "project" in columns:
            columns["project"] = projects.resolve_project_name(settings, self.project)
        if self.run == NO_PROJECT:
            columns["run"] = None
        return columns


def resolve_project_filter(settings: Settings, name: str | None) -> str | None:
    """Resolve `name` for a filter, in which None matches any project."""
    return name and (projects.resolve_project_name(settings, name) or NO_PROJECT)


def needs_location_check(request: OperationRequest[Any, Any]) -> bool:
    return bool(request.services.settings.projects or "cwd" in request.raw_params)


async def require_usable_location(request: OperationRequest[Any, Any]) -> Any:
    """Validate `cwd` and the project now, so that the slice does not fail later, unattended. A prepare step."""
    param_values: Mapping[str, Any] = dict(request.params)
    cwd: Path | None = param_values.get("cwd")
    if cwd and request.actor.can_orchestrate and not await asyncio.to_thread(cwd.is_dir):
        raise InvalidInputError(
            f"There is no directory {quote_value(cwd)} on the bot's machine.",
            "Create it, or correct the cwd.",
        )
    inherits_project = param_values["project"] is None and (
        param_values.get("story") or param_values.get("id")
    )
    if not inherits_project and (
        project := projects.resolve_project_name(request.services.settings, param_values["project"])
    ):
        await request.services.repositories.get_repository(project).get_branch()
    return request.params


async def receive_commit(request: OperationRequest[Any, Any]) -> Any:
    """Resolve the `commit` parameter to a pinned hash. A prepare step."""
    params, actor = request.params, request.actor
    task, has_held = await request.services.store.read(
        lambda tx: (task := get_slice(tx, params.id), has_ever_held(tx, task, actor.name))
    )
    if not (has_held or actor.can_orchestrate):
        raise ForbiddenError(f"You have not claimed task {task.id}.", f"`show {task.id}` shows its assignee.")
    submissions.validate_report_commit(task, params.commit)
    repository = get_task_repository(request.services, task.id, task.project)
    commit = await commits.resolve_reported_commit(repository, params.commit, task.id)
    # The work was merged manually into the branch itself, so the landing only has to detect that.
    if task.status is Status.UNMERGED and task.commit and await repository.has_landed(task.commit, commit):
        commit = task.commit
    return params.model_copy(update={"commit": commit})


def get_task_repository(services: Services, task_id: int, project: str | None) -> Repository:
    if project is None:
        raise ConflictError(
            f"Task {task_id} has no project.", f"Set one with `edit {task_id} --project NAME`."
        )
    return services.repositories.get_repository(project)
