"""Permissions and validation for a slice's checks."""

from collections.abc import Mapping
from typing import Any

from crewboard.models.core.enums import Actor, Role, Status, TaskKind
from crewboard.models.core.errors import ForbiddenError, InvalidInputError, InvalidStatusError
from crewboard.models.members.members import require_role
from crewboard.models.store import Transaction
from crewboard.models.tables.tasks import Task
from crewboard.models.tasks.attempts import has_ever_held

# The fields that determine how a slice is verified, or what a shell runs.
CHECK_FIELDS = frozenset({"proves", "keeps", "protect", "run", "cwd", "project"})


def needs_verification(task: Task) -> bool:
    """Return whether the bot verifies the work itself before any approval takes effect."""
    return bool(task.project or task.proves or task.keeps or task.run)


def validate_check_fields(actor: Actor, task: Task) -> None:
    """Validate the check fields of `task`. Call after its columns have been set."""
    if task.proves or task.keeps or task.protect or task.run or task.cwd:
        require_role(actor, Role.ORCHESTRATOR, "give a slice checks or a command")
        if task.kind is TaskKind.STORY:
            raise InvalidInputError(
                "A story has no checks of its own.", f"Give them to its slices: `show {task.id}`."
            )
    if task.project and task.cwd:
        raise InvalidInputError(
            f"Commands of the project {task.project} run in a clean worktree, so the slice cannot have a cwd.",
            "Omit the cwd, or set the project to none.",
        )
    if not task.project and task.protect:
        raise InvalidInputError(
            "With no project there is no commit for protect to check.", "Name the project."
        )
    if not task.project and needs_verification(task) and not task.cwd:
        raise InvalidInputError(
            "The slice's commands have nowhere to run.", "Give it a project, or a directory as its cwd."
        )


def validate_check_change(tx: Transaction, actor: Actor, task: Task, changes: Mapping[str, Any]) -> None:
    """Validate `changes`. Call before any of `CHECK_FIELDS` changes."""
    require_role(actor, Role.ORCHESTRATOR, "change how a slice is checked")
    if has_ever_held(tx, task, actor.name):
        raise ForbiddenError(
            f"You have worked on task {task.id}, so you can't change how it is checked.",
            f"Ask another orchestrator, with `comment {task.id}`.",
        )
    stage = task.resumes_at or task.status
    has_started = stage not in (Status.PROPOSED, Status.PENDING)
    if stage is Status.LANDING or (has_started and changes.keys() & {"project", "run", "cwd"}):
        field_names = " and ".join(sorted(changes.keys() & CHECK_FIELDS))
        raise InvalidStatusError(
            f"Work on task {task.id} has started, so its {field_names} can't change.",
            f"First `cancel {task.id}` and `reopen {task.id}`.",
        )
