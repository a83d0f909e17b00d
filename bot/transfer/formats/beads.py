"""beads: the output of `bd export`, one issue per line."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from crewboard.bot.transfer.drafts import (
    Backlog,
    TaskDraft,
    build_import_key,
    check_task_count,
    format_metadata_section,
    join_sections,
    normalize_keyword,
    split_values,
    to_list,
    to_text,
)
from crewboard.models.core.enums import Status

FORMAT_NAME = "beads"

_BLOCKING_LINK_TYPES = ("blocks", "blocked-by", "")
# These link types impose an order that `after` cannot express.
_CONDITIONAL_LINK_TYPES = ("conditional-blocks", "waits-for")
_INTERNAL_TYPES = ("message", "event")


def parse_json_lines(file: Iterable[str]) -> Iterator[tuple[str, object]]:
    """Yield each line's location and parsed value, which is None if the line is not JSON."""
    for line_number, line in enumerate(file, 1):
        if line := line.strip().lstrip("\ufeff"):
            try:
                yield f"line {line_number}", json.loads(line)
            except ValueError, RecursionError:
                yield f"line {line_number}", None


def is_issue(record: object) -> bool:
    if not isinstance(record, dict):
        return False
    is_bare_issue = "-" in to_text(record.get("id")) and "title" in record and "status" in record
    return is_bare_issue or "issue_type" in record or record.get("_type") in ("issue", "memory")


def read_backlog(records: Iterable[tuple[str, object]]) -> Backlog:
    backlog = Backlog(FORMAT_NAME)
    for count, (location, record) in enumerate(records, 1):
        check_task_count(count)
        if not isinstance(record, dict):
            backlog.add_warning(location, "it is not a JSON object, so it could not be read")
        elif _should_ignore_record(record):
            backlog.ignored_count += 1
        else:
            backlog.add_draft(_build_draft(backlog, location, record))
    return backlog


def _should_ignore_record(record: dict[str, Any]) -> bool:
    return (
        normalize_keyword(record.get("_type")) == "memory"
        or not record.keys() & {"id", "title", "description"}
        or normalize_keyword(record.get("status")) == "tombstone"
        or normalize_keyword(record.get("issue_type")) in _INTERNAL_TYPES
        or "true"
        in (normalize_keyword(record.get("ephemeral")), normalize_keyword(record.get("is_template")))
    )


def _build_draft(backlog: Backlog, location: str, issue: dict[str, Any]) -> TaskDraft:
    source_id = to_text(issue.get("id"))
    if not source_id:
        backlog.add_warning(location, "it has no id, so nothing can depend on it")
    id = source_id or location
    kind = to_text(issue.get("issue_type")).lower()
    created_at = backlog.parse_timestamp(id, issue.get("created_at"))
    # Two projects can share a prefix. Use only the minute, because not every export has fractional seconds.
    created_minute = created_at and int(created_at.timestamp() + 0.5) // 60
    key_parts = (source_id, created_minute) if source_id else (issue.get("title"), issue.get("description"))
    draft = TaskDraft(
        id,
        build_import_key(FORMAT_NAME, *key_parts),
        to_text(issue.get("title")),
        status=backlog.parse_status(id, issue.get("status")),
        priority=backlog.parse_priority(id, issue.get("priority")),
        is_story=kind == "epic",
        tags=split_values(issue.get("labels")),
        acceptance=to_text(issue.get("acceptance_criteria")),
        due=backlog.parse_due_date(id, issue.get("due_at")),
        created_at=created_at,
        closed_at=backlog.parse_timestamp(id, issue.get("closed_at") or issue.get("updated_at")),
    )
    if kind not in ("", "task", "epic"):
        draft.tags.append(kind)
    is_status_redundant = normalize_keyword(issue.get("status")) in ("open", "closed")
    metadata = [
        ("Status", None if is_status_redundant else issue.get("status")),
        ("Assignee", issue.get("assignee")),
        ("Deferred until", issue.get("defer_until")),
        ("Reference", issue.get("external_ref")),
        ("Closed because", issue.get("close_reason") if draft.status is Status.COMPLETED else None),
        *_apply_dependencies(backlog, draft, issue),
    ]
    draft.plan = join_sections(
        issue.get("description"),
        ("Design", issue.get("design")),
        ("Notes", issue.get("notes")),
        format_metadata_section(metadata),
    )
    for comment in to_list(issue.get("comments")):
        fields = comment if isinstance(comment, dict) else {"text": comment}
        commented_at = backlog.parse_timestamp(id, fields.get("created_at"))
        draft.comments.append(
            (to_text(fields.get("author")), commented_at, to_text(fields.get("text", fields)))
        )
    return draft


def _apply_dependencies(backlog: Backlog, draft: TaskDraft, issue: dict[str, Any]) -> list[tuple[str, str]]:
    """Set the parent and prerequisites of `draft`, and return the remaining links."""
    other_links = []
    for dependency in to_list(issue.get("dependencies")):
        fields = dependency if isinstance(dependency, dict) else {"depends_on_id": dependency}
        kind, target = to_text(fields.get("type")).lower(), to_text(fields.get("depends_on_id"))
        if kind in _BLOCKING_LINK_TYPES:
            draft.after.append(target)
        elif kind == "parent-child" and draft.parent_id in (None, target):
            draft.parent_id = target
        else:
            other_links.append((kind, target))
            if kind in (*_CONDITIONAL_LINK_TYPES, "parent-child"):
                backlog.add_warning(draft.id, f"its {kind} link to {target} is only noted in its text")
    draft.parent_id = draft.parent_id or to_text(issue.get("parent")) or None
    return other_links
