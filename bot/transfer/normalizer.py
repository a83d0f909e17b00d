"""Convert a backlog's drafts to the records that the bot imports.

The board allows two levels, no cycles, and prerequisites only on slices. Text that exceeds a field's limit is moved
elsewhere, never lost.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json

from crewboard.bot.transfer.drafts import Backlog, TaskDraft, compute_fingerprints, join_sections
from crewboard.models.core.enums import BOT_ACTOR, Status, TaskKind
from crewboard.models.core.errors import quote_value
from crewboard.models.core.field_types import (
    MAX_LIST_LENGTH,
    MAX_REQUEST_BYTES,
    MAX_TEXT_LENGTH,
    MAX_TITLE_LENGTH,
    Name,
    Tag,
)
from crewboard.models.transfer.schema import IMPORT_BATCH_SIZE, MAX_IMPORTED_PREREQUISITES

_MAX_NESTING_DEPTH = 50
_MAX_BATCH_BYTES = MAX_REQUEST_BYTES // 4
_MAX_HISTORY_PART_BYTES = MAX_REQUEST_BYTES // 16
_TAG_ADAPTER = TypeAdapter[str](Tag)
_NAME_ADAPTER = TypeAdapter[str](Name)

type Record = dict[str, Any]


@dataclass
class BacklogStructure:
    # In file order, except that a story precedes its slices.
    drafts: list[TaskDraft]
    story_by_slice: dict[TaskDraft, TaskDraft]
    # Has every draft, in topological order, which keeps the bot's cycle detection short.
    prerequisites: dict[TaskDraft, list[TaskDraft]]


def normalize_structure(backlog: Backlog) -> BacklogStructure:
    drafts_by_id = _index_drafts(backlog)
    parents = _resolve_parents(backlog, drafts_by_id)
    ancestors_by_draft = {draft: list(_iter_ancestors(draft, parents)) for draft in backlog.drafts}
    story_by_slice = {draft: ancestors[-1] for draft, ancestors in ancestors_by_draft.items() if ancestors}
    slices_by_story: dict[TaskDraft, list[TaskDraft]] = defaultdict(list)
    for draft, root in story_by_slice.items():
        slices_by_story[root].append(draft)
    direct_prerequisites = {
        draft: _resolve_prerequisites(backlog, draft, drafts_by_id, ancestors_by_draft)
        for draft in backlog.drafts
    }
    for draft in backlog.drafts:
        # A story without slices would lose its prerequisites or attempts.
        may_be_story = draft not in story_by_slice and not direct_prerequisites[draft] and not draft.attempts
        draft.is_story = draft in slices_by_story or (draft.is_story and may_be_story)

    dependency_graph: dict[TaskDraft, list[TaskDraft]] = {draft: [] for draft in backlog.drafts}
    for draft, ancestors in ancestors_by_draft.items():
        if not draft.is_story:
            for dependent in (draft, *ancestors):
                dependency_graph[draft] += direct_prerequisites[dependent]
    for draft, ancestors in ancestors_by_draft.items():
        if len(ancestors) > 1:
            dependency_graph[ancestors[0]].append(draft)
            draft.plan = join_sections(draft.plan, ("Part of", f"{ancestors[0].id}: {ancestors[0].title}"))
            backlog.add_warning(
                draft.id,
                f"it is nested too deep, so it is a slice of {ancestors[-1].id}, before {ancestors[0].id}",
            )
    for root, story_slices in slices_by_story.items():
        if remainder_slice := _reconcile_story_status(backlog, root, story_slices):
            dependency_graph[remainder_slice] = list(direct_prerequisites[root])
            story_by_slice[remainder_slice] = root
            story_slices.append(remainder_slice)
            backlog.drafts.append(remainder_slice)
    ordered_drafts = dict.fromkeys(
        entry for draft in backlog.drafts for entry in (story_by_slice.get(draft, draft), draft)
    )
    return BacklogStructure(
        list(ordered_drafts),
        story_by_slice,
        _remove_cycles(backlog, dependency_graph, story_by_slice, slices_by_story),
    )


def iter_task_records(backlog: Backlog, structure: BacklogStructure) -> Iterator[Record]:
    fingerprints = compute_fingerprints(backlog.drafts)
    for draft in structure.drafts:
        story = structure.story_by_slice.get(draft)
        record = _build_task_record(backlog, draft) | {"story": story and story.key}
        if draft in fingerprints:
            record["fingerprint"] = fingerprints[draft].model_dump()
        history = [("comments", comment) for comment in _iter_comment_records(draft)]
        history += [("attempts", attempt.model_dump(mode="json")) for attempt in draft.attempts]
        history_parts = list(split_into_batches(history, _MAX_HISTORY_PART_BYTES)) or [[]]
        for part_index, entries in enumerate(history_parts):
            base_record = record
            if part_index:
                base_record = {name: record[name] for name in ("key", "source", "title")} | {
                    "part": part_index
                }
            yield base_record | {
                field: [entry for kind, entry in entries if kind == field]
                for field in ("comments", "attempts")
            }


def build_dependency_records(structure: BacklogStructure) -> list[Record]:
    return [
        {"key": draft.key, "after": [prerequisite.key for prerequisite in after]}
        for draft, after in structure.prerequisites.items()
    ]


def split_into_batches[T](items: Iterable[T], max_bytes: int = _MAX_BATCH_BYTES) -> Iterator[list[T]]:
    batch: list[T] = []
    batch_bytes = 0
    for item in items:
        item_bytes = len(to_json(item))
        if batch and (len(batch) == IMPORT_BATCH_SIZE or batch_bytes + item_bytes > max_bytes):
            yield batch
            batch, batch_bytes = [], 0
        batch.append(item)
        batch_bytes += item_bytes
    if batch:
        yield batch


def _index_drafts(backlog: Backlog) -> dict[str, TaskDraft]:
    drafts_by_id: dict[str, TaskDraft] = {}
    key_counts = Counter[str]()
    for draft in backlog.drafts:
        if drafts_by_id.setdefault(draft.id, draft) is not draft:
            backlog.add_warning(
                draft.id, "this id is repeated. Each task is kept, and dependencies refer to the first"
            )
        key_counts[draft.key] += 1
        if key_counts[draft.key] > 1:
            draft.key += f"~{key_counts[draft.key]}"
    return drafts_by_id


def _resolve_parents(backlog: Backlog, drafts_by_id: dict[str, TaskDraft]) -> dict[TaskDraft, TaskDraft]:
    parents: dict[TaskDraft, TaskDraft] = {}
    for draft in backlog.drafts:
        if not (parent := draft.enclosing_draft or drafts_by_id.get(draft.parent_id or "")):
            if draft.parent_id:
                backlog.add_warning(
                    draft.id,
                    f"its parent {draft.parent_id} is not in the backlog, so it is imported without a parent",
                )
            continue
        ancestors = [parent, *_iter_ancestors(parent, parents)]
        if draft in ancestors:
            backlog.add_warning(
                draft.id, f"its parent {parent.id} is also its descendant, so it is imported without a parent"
            )
        else:
            parents[draft] = parent if len(ancestors) < _MAX_NESTING_DEPTH else ancestors[-1]
    return parents


def _iter_ancestors(draft: TaskDraft, parents: dict[TaskDraft, TaskDraft]) -> Iterator[TaskDraft]:
    while draft in parents:
        draft = parents[draft]
        yield draft


def _resolve_prerequisites(
    backlog: Backlog,
    draft: TaskDraft,
    drafts_by_id: dict[str, TaskDraft],
    ancestors_by_draft: dict[TaskDraft, list[TaskDraft]],
) -> list[TaskDraft]:
    prerequisites = []
    for id in dict.fromkeys(draft.after):
        if not (prerequisite := drafts_by_id.get(id)):
            backlog.add_warning(draft.id, f"it depends on {id or 'nothing'}, which is not in the backlog")
        elif prerequisite is draft or prerequisite in ancestors_by_draft[draft]:
            backlog.add_warning(
                draft.id, f"it depends on {id}, which is itself or its parent, so that dependency was omitted"
            )
        # A task already depends on its own subtasks.
        elif draft not in ancestors_by_draft[prerequisite]:
            prerequisites.append(prerequisite)
    return prerequisites


def _reconcile_story_status(
    backlog: Backlog, story: TaskDraft, story_slices: list[TaskDraft]
) -> TaskDraft | None:
    """Make the statuses of `story` and `story_slices` consistent, since a story's status derives from its slices.

    If `story` is open but its slices are finished, return a new slice for the remaining work.
    """
    statuses = {story_slice.status for story_slice in story_slices}
    if story.status is Status.CANCELLED and Status.PROPOSED in statuses:
        backlog.add_warning(story.id, "it is cancelled, so its open subtasks are imported as cancelled")
        for story_slice in story_slices:
            if story_slice.status is Status.PROPOSED:
                story_slice.status = Status.CANCELLED
    elif story.status is Status.COMPLETED and Status.PROPOSED in statuses:
        backlog.add_warning(
            story.id, "it is marked as finished but has open subtasks, so it is imported as proposed"
        )
        story.status = Status.PROPOSED
    elif story.status is Status.PROPOSED and statuses - {Status.CANCELLED} == {Status.COMPLETED}:
        backlog.add_warning(
            story.id, "it is open but its subtasks are finished, so a slice was added for the remainder"
        )
        return TaskDraft(
            f"{story.id} (the rest)",
            f"{story.key}+rest",
            f"Finish: {story.title}",
            story.identity_texts,
            priority=story.priority,
            project=story.project,
            plan="The story was still open when it was imported. Do what its finished slices have left.",
            acceptance=story.acceptance,
        )
    return None


def _remove_cycles(
    backlog: Backlog,
    dependency_graph: dict[TaskDraft, list[TaskDraft]],
    story_by_slice: dict[TaskDraft, TaskDraft],
    slices_by_story: dict[TaskDraft, list[TaskDraft]],
) -> dict[TaskDraft, list[TaskDraft]]:
    """Drop each back edge in one depth-first traversal. graphlib would find only one cycle per run."""
    acyclic_graph: dict[TaskDraft, list[TaskDraft]] = {}
    # The slices on the stack, and their stories, which depend on them.
    on_stack = Counter[TaskDraft]()
    stack: list[tuple[TaskDraft, Iterator[TaskDraft], list[TaskDraft]]] = []

    def push_draft(draft: TaskDraft) -> None:
        on_stack.update({draft, story_by_slice.get(draft, draft)})
        stack.append((draft, iter(dict.fromkeys(slices_by_story.get(draft) or dependency_graph[draft])), []))

    for start in dependency_graph:
        if start not in acyclic_graph:
            push_draft(start)
        while stack:
            draft, unvisited, kept_prerequisites = stack[-1]
            if (prerequisite := next(unvisited, None)) is None:
                on_stack.subtract({draft, story_by_slice.get(draft, draft)})
                acyclic_graph[draft] = [] if draft.is_story else kept_prerequisites
                stack.pop()
            elif on_stack[prerequisite]:
                backlog.add_warning(
                    draft.id, f"its dependency on {prerequisite.id} makes a cycle, so it was omitted"
                )
            elif len(kept_prerequisites) >= MAX_IMPORTED_PREREQUISITES and not draft.is_story:
                backlog.add_warning(
                    draft.id, f"only its first {MAX_IMPORTED_PREREQUISITES:,} dependencies were kept"
                )
            else:
                kept_prerequisites.append(prerequisite)
                if prerequisite not in acyclic_graph:
                    push_draft(prerequisite)
    return acyclic_graph


def _build_task_record(backlog: Backlog, draft: TaskDraft) -> Record:
    title, tags = _normalize_title(backlog, draft), _normalize_tags(backlog, draft)
    for name, full_text in (("acceptance text", draft.acceptance), ("text", draft.plan)):
        if len(full_text) > MAX_TEXT_LENGTH:
            backlog.add_warning(
                draft.id, f"its {name} is over {MAX_TEXT_LENGTH:,} characters, so the rest is in comments"
            )
            draft.comments.insert(
                0, (BOT_ACTOR.name, None, f"The rest of its {name}:\n{full_text[MAX_TEXT_LENGTH:]}")
            )
    if draft.project and not _validate_or_none(_NAME_ADAPTER, draft.project):
        backlog.add_warning(
            draft.id, f"{quote_value(draft.project)} is not a valid project name, so it was omitted"
        )
        draft.project = None
    timestamps = {"due": draft.due, "created_at": draft.created_at, "closed_at": draft.closed_at}
    return {name: timestamp.isoformat() for name, timestamp in timestamps.items() if timestamp} | {
        "key": draft.key,
        "source": f"{backlog.format} {draft.id}"[:MAX_TITLE_LENGTH],
        "kind": TaskKind.STORY if draft.is_story else TaskKind.SLICE,
        "title": title,
        "status": draft.status,
        "priority": draft.priority,
        "project": draft.project,
        "tags": tags,
        "plan": draft.plan[:MAX_TEXT_LENGTH],
        "acceptance": draft.acceptance[:MAX_TEXT_LENGTH],
        "had_commands": draft.had_commands,
    }


def _normalize_title(backlog: Backlog, draft: TaskDraft) -> str:
    title = " ".join(draft.title.split())
    if not title:
        backlog.add_warning(draft.id, "it has no title, so one was generated")
        first_line = draft.plan.partition("\n")[0]
        return (first_line if first_line[:1].isalnum() else f"Untitled {draft.id}")[:MAX_TITLE_LENGTH]
    if len(title) > MAX_TITLE_LENGTH:
        backlog.add_warning(
            draft.id, f"its title is over {MAX_TITLE_LENGTH} characters, so the full title is in its text"
        )
        draft.plan = f"{title}\n\n{draft.plan}"
        return f"{title[: MAX_TITLE_LENGTH - 1]}…"
    return title


def _normalize_tags(backlog: Backlog, draft: TaskDraft) -> list[str]:
    tags: list[str] = []
    rejected_labels = []
    for label in dict.fromkeys(draft.tags):
        tag = _validate_or_none(_TAG_ADAPTER, re.sub(r"[^\w./:+-]+", "-", label).strip("-"))
        if tag and len(tags) < MAX_LIST_LENGTH:
            tags.append(tag)
        else:
            rejected_labels.append(label)
    if rejected_labels:
        backlog.add_warning(
            draft.id, f"{quote_value(', '.join(rejected_labels))} cannot be a tag, so it is in its text"
        )
        draft.plan = join_sections(draft.plan, ("Labels", rejected_labels))
    return tags


def _validate_or_none(adapter: TypeAdapter[str], value: str) -> str | None:
    try:
        return adapter.validate_python(value)
    except ValidationError:
        return None


def _iter_comment_records(draft: TaskDraft) -> Iterator[Record]:
    for author, commented_at, comment_text in draft.comments:
        actor = author.removeprefix("@").strip()[:MAX_TITLE_LENGTH] or "unknown"
        for start in range(0, len(comment_text), MAX_TEXT_LENGTH):
            if chunk := comment_text[start : start + MAX_TEXT_LENGTH].strip():
                yield {"actor": actor, "at": commented_at and commented_at.isoformat(), "text": chunk}
