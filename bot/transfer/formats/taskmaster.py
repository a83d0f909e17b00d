"""Taskmaster: `tasks.json`, with tasks grouped by tag or, in older files, at the top level."""

from typing import Any

from crewboard.bot.transfer.drafts import (
    Backlog,
    TaskDraft,
    build_import_key,
    format_metadata_section,
    join_sections,
    normalize_keyword,
    split_values,
    to_list,
    to_text,
)

FORMAT_NAME = "Taskmaster"

_DEFAULT_TAG = "master"
_TASKMASTER_FIELDS = {"status", "dependencies", "subtasks", "details", "testStrategy", "priority"}
# Taskmaster's rule: in a subtask, a dependency number below this refers to a sibling.
_SIBLING_ID_LIMIT = 100


def group_tasks_by_tag(document: object) -> dict[str, list[Any]]:
    """Return the task lists by tag, or an empty dict if `document` is not a Taskmaster file."""
    if not isinstance(document, dict):
        return {}
    tasks_by_tag: dict[str, list[Any]] = {}
    # A file written by both an older and a newer Taskmaster has tasks in both locations.
    for tag, body in [(_DEFAULT_TAG, document), *document.items()]:
        if isinstance(body, dict) and isinstance(body.get("tasks"), list):
            tasks_by_tag.setdefault(to_text(tag), []).extend(body["tasks"])
    # Editors and build tools also use the name tasks.json.
    tasks = [task for tasks in tasks_by_tag.values() for task in tasks]
    is_taskmaster_file = any(
        isinstance(task, dict) and "title" in task and task.keys() & {"id", *_TASKMASTER_FIELDS}
        for task in tasks
    )
    return tasks_by_tag if is_taskmaster_file or not tasks else {}


def read_backlog(document: dict[str, Any]) -> Backlog:
    backlog = Backlog(FORMAT_NAME)
    tasks_by_tag = group_tasks_by_tag(document)
    for tag, body in document.items():
        if (
            body
            and isinstance(body, dict | list)
            and to_text(tag) not in (*tasks_by_tag, "tasks", "metadata", "meta")
        ):
            backlog.add_warning(to_text(tag), "it has no list named tasks, so nothing in it was read")
    for tag, tasks in tasks_by_tag.items():
        _read_tasks(backlog, tag, tasks, None)
    return backlog


def _read_tasks(backlog: Backlog, tag: str, tasks: list[Any], parent: TaskDraft | None) -> None:
    scope = "" if tag == _DEFAULT_TAG else f"{tag}/"
    prefix = f"{parent.id}." if parent else scope
    records = [task if isinstance(task, dict) else {"title": task} for task in tasks if task is not None]
    siblings = {to_text(task.get("id")) for task in records}
    for item_number, task in enumerate(records, 1):
        source_id = to_text(task.get("id"))
        # Some files give a subtask's fully qualified id.
        id = prefix + (source_id.removeprefix(prefix.removeprefix(scope)) or f"(item {item_number})")
        if not source_id:
            backlog.add_warning(id, "it has no id, so nothing can depend on it")
        draft = _build_draft(backlog, id, task, parent)
        if tag != _DEFAULT_TAG:
            draft.tags.append(tag)
        dependencies = task.get("dependencies")
        for dependency in dependencies if isinstance(dependencies, list) else split_values(dependencies):
            target = to_text(dependency)
            is_below_sibling_limit = isinstance(dependency, int) and dependency < _SIBLING_ID_LIMIT
            is_sibling = parent and "." not in target and (is_below_sibling_limit or target in siblings)
            draft.after.append((prefix if is_sibling else scope) + target)
        backlog.add_draft(draft)
        _read_tasks(backlog, tag, to_list(task.get("subtasks")), draft)


def _build_draft(backlog: Backlog, id: str, task: dict[str, Any], parent: TaskDraft | None) -> TaskDraft:
    status = task.get("status")
    is_status_lost = normalize_keyword(status) in ("inprogress", "review", "blocked", "deferred")
    metadata = [("Status", status if is_status_lost else None), ("Assignee", task.get("assignee"))]
    inherits_priority = parent and not to_text(task.get("priority"))
    return TaskDraft(
        id,
        # Every backlog numbers tasks from 1, and tasks have no creation date, so only the text distinguishes them.
        build_import_key("taskmaster", parent and parent.key, id, task.get("title"), task.get("description")),
        to_text(task.get("title")),
        [to_text(task.get(name)) for name in ("title", "description", "details")],
        status=backlog.parse_status(id, status),
        priority=parent.priority
        if parent and inherits_priority
        else backlog.parse_priority(id, task.get("priority")),
        enclosing_draft=parent,
        tags=split_values(task.get("tags")),
        plan=join_sections(
            task.get("description"), ("Details", task.get("details")), format_metadata_section(metadata)
        ),
        acceptance="\n\n".join(
            filter(None, map(to_text, map(task.get, ("acceptanceCriteria", "testStrategy"))))
        ),
        closed_at=backlog.parse_timestamp(id, task.get("updatedAt")),
    )
