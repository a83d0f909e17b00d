"""Project lookup in the settings."""

from collections.abc import Sequence

from crewboard.models.core.errors import InvalidInputError, format_suggestion, quote_value
from crewboard.models.settings import Settings
from crewboard.models.settings.schema import NO_PROJECT, ProjectSettings


def resolve_project_name(settings: Settings, name: str | None) -> str | None:
    """Return the project that `name` refers to. None selects the only project, and "none" selects none."""
    if name is None:
        return next(iter(settings.projects)) if len(settings.projects) == 1 else None
    if name.lower() == NO_PROJECT:
        return None
    for project_name in settings.projects:
        if project_name.lower() == name.lower():
            return project_name
    raise _build_unknown_project_error(settings, name)


def get_effective_keeps(settings: Settings, project: str | None, slice_keeps: Sequence[str]) -> list[str]:
    """Return the commands that must pass for a slice: `slice_keeps` plus the project's `check`."""
    check = settings.projects[project].check if project in settings.projects else None
    return [command for command in dict.fromkeys([*slice_keeps, check]) if command]


def get_project_settings(settings: Settings, name: str) -> ProjectSettings:
    if name not in settings.projects:
        raise _build_unknown_project_error(settings, name)
    return settings.projects[name]


def _build_unknown_project_error(settings: Settings, name: str) -> InvalidInputError:
    project_list = f"The projects are: {', '.join(settings.projects)}. " if settings.projects else ""
    return InvalidInputError(
        f"There is no project {quote_value(name)}.{format_suggestion(name, settings.projects)}",
        f"{project_list}To add one, give it a [projects.NAME] section in config.toml and restart the bot.",
    )
