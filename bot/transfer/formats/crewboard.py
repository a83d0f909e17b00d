"""Crewboard's export format."""

from typing import Any

from pydantic import ValidationError

from crewboard.bot.transfer.drafts import (
    Backlog,
    TaskDraft,
    build_import_key,
    split_values,
    to_list,
    to_text,
)
from crewboard.bot.transfer.files import NOTHING_IMPORTED_HINT
from crewboard.models.core.enums import BOT_ACTOR, Status, TaskKind
from crewboard.models.core.errors import InvalidInputError, quote_value
from crewboard.models.migrations import upgrade_json_from_0001
from crewboard.models.settings.schema import NO_PROJECT
from crewboard.models.transfer.schema import EXPORT_FORMAT, EXPORT_VERSION, ImportedAttempt

FORMAT_NAME = "Crewboard"

_COMMAND_FIELDS = ("run", "proves", "keeps", "protect", "cwd")
_MAX_KEY_LENGTH = 200
# The export version that release 0.1.0 wrote.
_VERSION_OF_FORMAT_0001 = "1"


def extract_export(document: object) -> dict[str, Any] | None:
    """Return the export in `document`, or None. The envelope of `export --json` is unwrapped."""
    if isinstance(document, dict) and isinstance(document.get("data"), dict):
        document = document["data"]
    return document if isinstance(document, dict) and document.get("format") == EXPORT_FORMAT else None


def read_backlog(export: dict[str, Any]) -> Backlog:
    version = to_text(export.get("version"))
    if version not in (_VERSION_OF_FORMAT_0001, str(EXPORT_VERSION)):
        raise InvalidInputError(
            f"The export's version is {quote_value(export.get('version'))}, "
            f"and this Crewboard reads versions 1 to {EXPORT_VERSION}.",
            f"{NOTHING_IMPORTED_HINT} Upgrade Crewboard.",
        )
    backlog = Backlog(FORMAT_NAME)
    for item_number, task in enumerate(to_list(export.get("tasks")), 1):
        if not isinstance(task, dict):
            backlog.add_warning(f"item {item_number}", "it is not a JSON object, so it could not be read")
            continue
        if version == _VERSION_OF_FORMAT_0001:
            task["attempts"] = upgrade_json_from_0001(task.get("attempts"))
        source_id = to_text(task.get("id")) or f"(item {item_number})"
        backlog.add_draft(_build_draft(backlog, f"#{source_id}", task))
    return backlog


def _build_draft(backlog: Backlog, id: str, task: dict[str, Any]) -> TaskDraft:
    story_id = to_text(task.get("story_id"))
    draft = TaskDraft(
        id,
        to_text(task.get("key"))[:_MAX_KEY_LENGTH] or build_import_key("export", id, task.get("title")),
        to_text(task.get("title")),
        status=backlog.parse_status(id, task.get("status")),
        priority=backlog.parse_priority(id, task.get("priority")),
        is_story=to_text(task.get("kind")).lower() == TaskKind.STORY,
        parent_id=f"#{story_id}" if story_id else None,
        after=[f"#{dependency_id}" for dependency_id in split_values(task.get("after"))],
        project=to_text(task.get("project")) or NO_PROJECT,
        tags=split_values(task.get("tags")),
        plan=to_text(task.get("plan")),
        acceptance=to_text(task.get("acceptance")),
        due=backlog.parse_due_date(id, task.get("due")),
        created_at=backlog.parse_timestamp(id, task.get("created_at")),
        closed_at=backlog.parse_timestamp(id, task.get("closed_at")),
        had_commands=task.get("had_commands") is True,
    )
    for comment in [*to_list(task.get("comments")), *to_list(task.get("answers"))]:
        fields = comment if isinstance(comment, dict) else {"text": comment}
        comment_text = to_text(fields.get("text"))
        if question := to_text(fields.get("question")):
            comment_text = f"Q: {question}\nA: {comment_text}"
        draft.comments.append(
            (to_text(fields.get("actor")), backlog.parse_timestamp(id, fields.get("at")), comment_text)
        )
    # An open question is recorded only in `reason`.
    if reason := to_text(task.get("reason")):
        draft.comments.append(
            (BOT_ACTOR.name, None, f"It was {to_text(task.get('status'))} when exported: {reason}")
        )
    for attempt in to_list(task.get("attempts")):
        try:
            draft.attempts.append(ImportedAttempt.model_validate(attempt))
        except ValidationError:
            backlog.add_warning(id, "one of its attempts could not be read, so it is kept as a comment")
            draft.comments.append((BOT_ACTOR.name, None, f"An attempt: {to_text(attempt)}"))
    if commands := [
        f"{name}: {to_text(value)}" for name in _COMMAND_FIELDS for value in to_list(task.get(name))
    ]:
        draft.had_commands = True
        draft.comments.append((BOT_ACTOR.name, None, "\n".join(["Not imported, and never run:", *commands])))
        if draft.status is Status.PROPOSED:
            backlog.add_warning(id, "its checks and commands are kept only as a comment")
    return draft
