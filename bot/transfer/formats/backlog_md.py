"""Backlog.md: a directory of Markdown files with YAML front matter, which is not always valid YAML."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from crewboard.bot.transfer.drafts import (
    STATUS_BY_ALIAS,
    Backlog,
    TaskDraft,
    build_import_key,
    format_metadata_section,
    join_sections,
    normalize_keyword,
    split_values,
    to_text,
)
from crewboard.bot.transfer.files import read_task_file
from crewboard.models.core.enums import Status

FORMAT_NAME = "Backlog.md"

# The base loader reads every value as a string and constructs no objects, so 1.10 stays 1.10.
_YAML_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_MAX_YAML_LENGTH = 20_000

_FRONT_MATTER_PATTERN = re.compile(r"\s*---[ \t]*\n(.*?)\n---[ \t]*(?:\n|\Z)", re.DOTALL)
_UNQUOTED_MENTION_PATTERN = re.compile(
    r"""("[^"\n]*"|'[^'\n]*')|((?:^ *-|^\w+:|[\[,]) *)(@[^,\]\n]*)""", re.MULTILINE
)
_LIST_OR_MENTION_PATTERN = re.compile(r"\s*[-\[@]")
_ISSUE_REFERENCE_PATTERN = re.compile(r"""(?! *["'>|]).* #\S.*""")
_YAML_ALIAS_PATTERN = re.compile(r"(?:^ *-|:|[\[,]) *\*[\w-]+ *(?:$|[,\]])", re.MULTILINE)
_FIELD_PATTERN = re.compile(r"^(\w+):(.*(?:\n[ \t-].*)*)", re.MULTILINE)


# Active tasks first, because an archived task's id may have been reused.
_TASK_DIRECTORIES = ("tasks", "completed", "drafts", "archive/tasks", "archive/drafts")
_ARCHIVE_DIRECTORY = "archive"
_TEMPLATE_HEADINGS = ("implementationplan", "implementationnotes", "notes", "finalsummary")
_ROOT_CONFIG_FILE = "backlog.config.yml"
_TASK_FILE_NAME_PATTERN = re.compile(r"([^\W\d]+-[\d.]*\d) - (.*)")
_SECTION_MARKER_PATTERN = re.compile(r"<!-- (?:SECTION:\w+|AC|DOD|COMMENTS?):(BEGIN|END) -->")
_COMMENT_HEADER = r"((?:(?:author|created|index):.*\n\s*)+)---[ \t]*\n"
_COMMENT_PATTERN = re.compile(rf"^{_COMMENT_HEADER}", re.MULTILINE)


def find_roots(directory: Path) -> list[Path]:
    """Return the root of the backlog that `directory` is, belongs to, or contains."""
    task_directories = [directory]
    if directory.name == _ARCHIVE_DIRECTORY:
        task_directories += [directory / "tasks", directory / "drafts"]
    for task_directory in task_directories:
        root = get_root(task_directory)
        if task_directory.name in _TASK_DIRECTORIES and _is_root(root) and _contains_tasks(task_directory):
            return [root]
    candidates = [directory / "backlog", directory / ".backlog", directory]
    if configured_directory := to_text(_read_config(directory / _ROOT_CONFIG_FILE).get("backlog_directory")):
        candidates.insert(0, directory / configured_directory)
    contained_roots = [root for root in candidates if root.resolve().is_relative_to(directory.resolve())]
    return [
        root for root in contained_roots if any(_contains_tasks(root / name) for name in _TASK_DIRECTORIES)
    ][:1]


def get_root(directory: Path) -> Path:
    """Return the backlog root above the task `directory`.

    The root's settings are part of each task's key, whichever path the user passed.
    """
    return directory.parent.parent if directory.parent.name == _ARCHIVE_DIRECTORY else directory.parent


def is_task_file(path: Path, content: str) -> bool:
    front_matter_match = _FRONT_MATTER_PATTERN.match(content)
    front_matter = front_matter_match[1] if front_matter_match else ""
    names = {name.lower() for name, _ in _FIELD_PATTERN.findall(front_matter)}
    return {"id", "title", "status"} <= names or bool(_TASK_FILE_NAME_PATTERN.fullmatch(path.stem))


def read_backlog(root: Path, files: list[Path] | None = None) -> Backlog:
    backlog = Backlog(FORMAT_NAME)
    configs = (root / "config.yml", *(directory / _ROOT_CONFIG_FILE for directory in (root, *root.parents)))
    config = next(filter(None, map(_read_config, configs)), {})
    configured_statuses = [normalize_keyword(status) for status in split_values(config.get("statuses"))]
    # The board's last column means completed, unless its name maps to another status.
    has_done = any(STATUS_BY_ALIAS.get(word) is Status.COMPLETED for word in configured_statuses)
    statuses = dict.fromkeys(configured_statuses, Status.PROPOSED)
    if configured_statuses and not has_done:
        statuses[configured_statuses[-1]] = Status.COMPLETED
    statuses |= STATUS_BY_ALIAS
    paths = files or [path for name in _TASK_DIRECTORIES for path in _list_task_files(backlog, root / name)]
    for path in paths:
        content = read_task_file(path)
        if is_task_file(path, content) or _FRONT_MATTER_PATTERN.match(content):
            backlog.add_draft(
                _build_draft(backlog, path, content, statuses, to_text(config.get("project_name")))
            )
        elif path.stem.lower() != "readme":
            backlog.add_warning(
                path.name, "it has neither front matter nor a task's file name, so it was skipped"
            )
    _infer_parents(backlog.drafts)
    return backlog


def _infer_parents(drafts: list[TaskDraft]) -> None:
    """Set each missing parent to the task that lists the subtask, or by id: TASK-7.1 belongs to TASK-7."""
    ids = {draft.id for draft in drafts}
    parent_by_subtask = {
        subtask_id: draft.id for draft in reversed(drafts) for subtask_id in draft.subtask_ids
    }
    for draft in drafts:
        id_prefix = draft.id.rpartition(".")[0]
        draft.parent_id = (
            draft.parent_id or parent_by_subtask.get(draft.id) or (id_prefix if id_prefix in ids else None)
        )


def _list_task_files(backlog: Backlog, directory: Path) -> list[Path]:
    def get_natural_sort_key(path: Path) -> list[Any]:
        return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", path.name.lower())]

    task_files = []
    for path in sorted(directory.rglob("[!.]*.[mM][dD]"), key=get_natural_sort_key):
        # A symlink could import any file on this machine.
        if path.is_symlink():
            backlog.add_warning(path.name, "it is a symbolic link, so it was skipped")
        elif path.parent != directory:
            backlog.add_warning(
                path.name, f"it is in {path.parent}, which is not a task directory, so it was skipped"
            )
        elif path.is_file():
            task_files.append(path)
    return task_files


def _is_root(directory: Path) -> bool:
    return (directory / "tasks").is_dir() or (directory / "config.yml").is_file()


def _contains_tasks(directory: Path) -> bool:
    return any(
        _TASK_FILE_NAME_PATTERN.fullmatch(path.stem)
        or (path.is_file() and is_task_file(path, read_task_file(path)))
        for path in directory.glob("*.md")
    )


def _read_config(path: Path) -> dict[str, Any]:
    return _parse_front_matter(read_task_file(path))[0] if path.is_file() else {}


def _normalize_task_id(id: str, prefix: str) -> str:
    """Return one canonical form for TASK-7, task-007 and 7."""
    id = re.sub(r"(?<!\d)0+(?=\d)", "", id.upper())
    return f"{prefix}-{id}" if id[:1].isdigit() else id


def _build_draft(
    backlog: Backlog, path: Path, content: str, statuses: Mapping[str, Status], project: str
) -> TaskDraft:
    front_matter_match = _FRONT_MATTER_PATTERN.match(content)
    file_name_match = _TASK_FILE_NAME_PATTERN.fullmatch(path.stem)
    fields, is_valid = _parse_front_matter(front_matter_match[1]) if front_matter_match else ({}, False)
    prefix = file_name_match[1].rpartition("-")[0].upper() if file_name_match else "TASK"
    id = _normalize_task_id(
        to_text(fields.get("id")) or (file_name_match[1] if file_name_match else path.stem), prefix
    )
    prefix = id.rpartition("-")[0] or prefix
    if not is_valid:
        backlog.add_warning(
            id, "its front matter is missing or not valid YAML, so some fields may be missing"
        )
    if fields.get("onstatuschange"):
        backlog.add_warning(id, "its onStatusChange is a command, so it was omitted")
    if path.parent.name == "completed":
        status = Status.COMPLETED
    else:
        status = backlog.parse_status(id, fields.get("status"), statuses)
    if path.parent.parent.name == _ARCHIVE_DIRECTORY and status is Status.PROPOSED:
        status = Status.CANCELLED
    parent = to_text(fields.get("parent_task_id"))
    created_at = backlog.parse_timestamp(id, fields.get("created_date"))
    draft = TaskDraft(
        id,
        build_import_key(
            "backlog.md", project, id, (created_at and created_at.isoformat()) or fields.get("title")
        ),
        to_text(fields.get("title")) or (file_name_match[2].replace("-", " ") if file_name_match else ""),
        status=status,
        priority=backlog.parse_priority(id, fields.get("priority")),
        parent_id=_normalize_task_id(parent, prefix) if parent else None,
        subtask_ids=[
            _normalize_task_id(subtask_id, prefix) for subtask_id in split_values(fields.get("subtasks"))
        ],
        after=[
            _normalize_task_id(dependency_id, prefix)
            for dependency_id in split_values(fields.get("dependencies"))
        ],
        tags=[*split_values(fields.get("labels")), *split_values(fields.get("type"))],
        due=backlog.parse_due_date(id, fields.get("due_date")),
        created_at=created_at,
        closed_at=backlog.parse_timestamp(id, fields.get("updated_date")),
    )
    if path.parent.name == "drafts":
        draft.tags.append("draft")
    _read_body(backlog, draft, content[front_matter_match.end() if front_matter_match else 0 :], fields)
    return draft


def _read_body(backlog: Backlog, draft: TaskDraft, body: str, fields: Mapping[str, Any]) -> None:
    description, criteria, other_sections = [to_text(fields.get("description"))], [], []
    for heading, content in _split_sections(body):
        match normalize_keyword(heading):
            case "" | "description":
                description.append(content)
            case "acceptancecriteria" | "acceptancecriteriaoptional" | "definitionofdone":
                criteria.append(content)
            case "comments":
                draft.comments += _parse_comments(backlog, draft.id, content)
            case name if not content and name.removesuffix("optional") not in _TEMPLATE_HEADINGS:
                description.append(f"## {heading}")
            case _:
                other_sections.append((heading, content))
    is_status_redundant = (
        draft.status is not Status.PROPOSED or normalize_keyword(fields.get("status")) == "todo"
    )
    metadata = [("Status", None if is_status_redundant else fields.get("status"))]
    metadata += [
        (name.capitalize().replace("_", " "), fields.get(name))
        for name in ("assignee", "milestone", "references", "documentation", "modified_files")
    ]
    description_text = "\n\n".join(filter(None, description))
    draft.identity_texts = [draft.title, to_text(draft.created_at), description_text]
    draft.plan = join_sections(description_text, *other_sections, format_metadata_section(metadata))
    draft.acceptance = "\n\n".join(filter(None, criteria))


def _split_sections(body: str) -> Iterator[tuple[str, str]]:
    """Yield each level-2 heading and its text. Headings inside section markers or code blocks count as text."""
    heading, depth, in_code = "", 0, False
    lines: list[str] = []
    for line in body.split("\n"):
        if marker := _SECTION_MARKER_PATTERN.fullmatch(line.strip()):
            depth, in_code = max(0, depth + (1 if marker[1] == "BEGIN" else -1)), False
        elif line.startswith("## ") and not (depth or in_code):
            yield heading, "\n".join(lines).strip()
            heading, lines = line[3:].strip(), []
        else:
            in_code ^= line.lstrip().startswith(("```", "~~~"))
            lines.append(line)
    yield heading, "\n".join(lines).strip()


def _parse_comments(backlog: Backlog, id: str, content: str) -> Iterator[tuple[str, Any, str]]:
    leading_text, *headers_and_bodies = _COMMENT_PATTERN.split(content + "\n")
    for header, body in [
        ("", leading_text),
        *zip(headers_and_bodies[::2], headers_and_bodies[1::2], strict=True),
    ]:
        header_fields = {name: value.strip(" \n'\"") for name, value in _FIELD_PATTERN.findall(header)}
        comment_text = body.strip().removesuffix("---").strip()
        yield (
            header_fields.get("author", ""),
            backlog.parse_timestamp(id, header_fields.get("created")),
            comment_text,
        )


def _parse_front_matter(source: str) -> tuple[dict[str, Any], bool]:
    """Return the fields of `source`, and whether it is valid YAML.

    If it is not, each field is parsed separately, or else kept as raw text.
    """
    if len(source) > _MAX_YAML_LENGTH:
        return {name.lower(): value.strip() for name, value in _FIELD_PATTERN.findall(source)}, False
    if (fields := _parse_yaml(source)) is not None:
        return fields, True
    fields = {}
    for field in _FIELD_PATTERN.finditer(source):
        fields |= _parse_yaml(field[0]) or {field[1].lower(): field[2].strip()}
    return fields, False


def _parse_yaml(source: str) -> dict[str, Any] | None:
    # Aliases can expand a small file exponentially, and nested brackets can overflow the parser's stack.
    if _YAML_ALIAS_PATTERN.search(source) or source.count("[") + source.count("{") > 200:
        return None
    try:
        fields = yaml.load(_FIELD_PATTERN.sub(_quote_ambiguous_values, source), _YAML_LOADER)
    except yaml.YAMLError, RecursionError:
        return None
    if not isinstance(fields, dict):
        return None
    return {name.lower(): None if value in ("null", "~") else value for name, value in fields.items()}


def _quote_ambiguous_values(field: re.Match[str]) -> str:
    # YAML would treat the # in "Fix bug #12" as the start of a comment.
    if field[1].lower() in ("title", "description") and _ISSUE_REFERENCE_PATTERN.fullmatch(field[2]):
        return f"{field[1]}: {json.dumps(field[2].strip(), ensure_ascii=False)}"
    # Backlog.md accepts an unquoted @name, which YAML does not. Inside a sentence it needs no quotes.
    if not _LIST_OR_MENTION_PATTERN.match(field[2]):
        return field[0]
    return _UNQUOTED_MENTION_PATTERN.sub(
        lambda match: match[1] or f'{match[2]}"{match[3].strip()}"', field[0]
    )
