"""Tasks as read from a file, before normalization, and lenient parsers that turn unusable values into warnings."""

import hashlib
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from typing import Any

from crewboard.bot.transfer.files import NOTHING_IMPORTED_HINT
from crewboard.models.core.enums import Priority, Status
from crewboard.models.core.errors import InvalidInputError, quote_value
from crewboard.models.core.field_types import sanitize_text
from crewboard.models.transfer.schema import (
    MAX_FINGERPRINT_HASHES,
    VALID_YEARS,
    ImportedAttempt,
    TaskFingerprint,
)

MAX_TASKS = 500_000

_STATUS_ALIASES = {
    Status.COMPLETED: "done completed complete closed finished resolved",
    Status.CANCELLED: "cancelled canceled wontdo wontfix",
    Status.PROPOSED: "open todo pending inprogress doing review inreview blocked deferred onhold pinned hooked "
    "draft backlog proposed landing errored unmerged",
}
_PRIORITY_ALIASES = {
    Priority.URGENT: "urgent critical 0 p0",
    Priority.HIGH: "high 1 p1",
    Priority.NORMAL: "normal medium 2 p2",
    Priority.LOW: "low 3 p3 4 p4",
}
STATUS_BY_ALIAS = {alias: status for status, aliases in _STATUS_ALIASES.items() for alias in aliases.split()}
_PRIORITY_BY_ALIAS = {
    alias: priority for priority, aliases in _PRIORITY_ALIASES.items() for alias in aliases.split()
}


@dataclass(eq=False)
class TaskDraft:
    # The id that other tasks and warnings refer to.
    id: str
    # Stable across reads, and distinct from the key of another backlog's task with the same id.
    key: str
    title: str
    # For formats whose key can change: if any one of these texts is unchanged, it is still the same task.
    identity_texts: list[str] = field(default_factory=list)
    status: Status = Status.PROPOSED
    priority: Priority = Priority.NORMAL
    is_story: bool = False
    # The parent's id; or, where the file nests tasks, the parent itself.
    parent_id: str | None = None
    enclosing_draft: TaskDraft | None = None
    # The ids of its subtasks, where the parent lists them.
    subtask_ids: list[str] = field(default_factory=list)
    after: list[str] = field(default_factory=list)
    project: str | None = None
    tags: list[str] = field(default_factory=list)
    plan: str = ""
    acceptance: str = ""
    due: date | None = None
    created_at: datetime | None = None
    closed_at: datetime | None = None
    had_commands: bool = False
    # Author, timestamp and text.
    comments: list[tuple[str, datetime | None, str]] = field(default_factory=list)
    attempts: list[ImportedAttempt] = field(default_factory=list)


@dataclass
class Backlog:
    format: str
    drafts: list[TaskDraft] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # The number of records that are not tasks, such as deleted tasks and templates.
    ignored_count: int = 0

    def add_draft(self, draft: TaskDraft) -> None:
        self.drafts.append(draft)
        check_task_count(len(self.drafts))

    def add_warning(self, id: str, message: str) -> None:
        self.warnings.append(f"{id}: {message}.")

    def parse_status(
        self, id: str, value: object, status_by_alias: Mapping[str, Status] = STATUS_BY_ALIAS
    ) -> Status:
        if normalize_keyword(value) not in status_by_alias:
            problem = f"its status {quote_value(value)} is unknown" if to_text(value) else "it has no status"
            self.add_warning(id, f"{problem}, so it is imported as proposed")
        return status_by_alias.get(normalize_keyword(value), Status.PROPOSED)

    def parse_priority(self, id: str, value: object) -> Priority:
        alias = to_text(value).lower()
        if alias and alias not in _PRIORITY_BY_ALIAS:
            self.add_warning(id, f"its priority {quote_value(value)} is unknown, so it is normal")
        return _PRIORITY_BY_ALIAS.get(alias, Priority.NORMAL)

    def parse_timestamp(self, id: str, value: object) -> datetime | None:
        """Parse `value` as a timestamp. One without a time zone is in UTC, as these trackers write it."""
        # Go serializes an unset time as the year 1.
        if not (raw_timestamp := to_text(value)) or raw_timestamp.startswith("0001-"):
            return None
        with suppress(ValueError):
            if (timestamp := datetime.fromisoformat(raw_timestamp.upper())).year in VALID_YEARS:
                return timestamp.replace(tzinfo=timestamp.tzinfo or UTC)
        self.add_warning(id, f"{quote_value(raw_timestamp)} is not a date like 2027-03-14, so it was omitted")
        return None

    def parse_due_date(self, id: str, value: object) -> date | None:
        timestamp = self.parse_timestamp(id, value)
        return timestamp.date() if timestamp and ":" not in to_text(value) else timestamp


def check_task_count(task_count: int) -> None:
    if task_count > MAX_TASKS:
        raise InvalidInputError(
            f"The backlog exceeds the limit of {MAX_TASKS:,} tasks.", f"{NOTHING_IMPORTED_HINT} Split it."
        )


def to_text(value: object) -> str:
    if isinstance(value, list):
        return "\n".join(f"- {to_text(item)}" for item in value)
    if isinstance(value, dict):
        value = json.dumps(value, ensure_ascii=False) if value else None
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if value is None else sanitize_text(str(value)).strip()


def normalize_keyword(value: object) -> str:
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", to_text(value)).casefold())


def to_list(value: object) -> list[Any]:
    if isinstance(value, list):
        return value
    return [] if value in (None, "") else [value]


def split_values(value: object) -> list[str]:
    """Return the non-empty items of `value`, which is a list or a comma-separated string."""
    items = value if isinstance(value, list) else to_text(value).split(",")
    return [text for text in map(to_text, items) if text]


def join_sections(first: object, *other_sections: tuple[str, object]) -> str:
    """Join `first` and the non-empty `other_sections`, each of the latter under its heading."""
    headed_sections = (
        f"## {heading}\n\n{body}" for heading, value in other_sections if (body := to_text(value))
    )
    return "\n\n".join(filter(None, [to_text(first), *headed_sections]))


def format_metadata_section(metadata: Iterable[tuple[str, object]]) -> tuple[str, str]:
    """Return the heading and body of a section for `metadata` that has no Crewboard field."""
    lines = [
        f"- {name}: {value_text}"
        for name, value in metadata
        if (value_text := ", ".join(map(to_text, to_list(value))))
    ]
    return "Before the import", "\n".join(lines)


def build_import_key(format: str, *key_parts: object) -> str:
    return f"{format}:{_hash_values(*key_parts)[:32]}"


def compute_fingerprints(drafts: Sequence[TaskDraft]) -> dict[TaskDraft, TaskFingerprint]:
    """Return the fingerprints by which the bot recognizes a task whose key has changed.

    These trackers number tasks from 1, and many backlogs start with the same title. So a backlog is identified by its
    first few tasks, of which one must be unchanged.
    """
    drafts = [draft for draft in drafts if draft.identity_texts]
    first_drafts = [draft for draft in drafts if not draft.enclosing_draft][:MAX_FINGERPRINT_HASHES]
    backlog_hashes = [_compute_short_hash(draft.id, *draft.identity_texts) for draft in first_drafts]
    id_counts = Counter(draft.id for draft in drafts)
    occurrences = Counter[str]()
    fingerprints = {}
    for draft in drafts:
        occurrences[draft.id] += 1
        text_hashes = [_compute_short_hash(occurrences[draft.id], *draft.identity_texts)]
        # Tasks that share an id must never match each other.
        if id_counts[draft.id] == 1:
            text_hashes += [
                _compute_short_hash("part", index, identity_text)
                for index, identity_text in enumerate(draft.identity_texts)
                if identity_text
            ]
        fingerprints[draft] = TaskFingerprint(backlog=backlog_hashes, words=text_hashes)
    return fingerprints


def _hash_values(*values: object) -> str:
    joined = "\0".join(" ".join(to_text(value).split()) for value in values)
    return hashlib.sha256(unicodedata.normalize("NFKC", joined).encode()).hexdigest()


def _compute_short_hash(*values: object) -> str:
    return _hash_values(*values)[:12]
