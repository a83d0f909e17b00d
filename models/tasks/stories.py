"""Splitting a story into slices, from the list in its text or by a planner."""

import re
import textwrap
from dataclasses import dataclass, field

from sqlalchemy import exists, select

from crewboard.models.agents import registry
from crewboard.models.core.enums import BOT_ACTOR, Actor, PassName, Role, Status, TaskKind
from crewboard.models.core.errors import InvalidInputError, InvalidStatusError
from crewboard.models.core.field_types import MAX_TITLE_LENGTH
from crewboard.models.members.members import require_role
from crewboard.models.messages import escalations
from crewboard.models.settings.schema import AgentRole
from crewboard.models.store import Statement, Transaction
from crewboard.models.system import pass_runs
from crewboard.models.tables.messages import EscalationCause
from crewboard.models.tables.tasks import TASK, Task
from crewboard.models.tasks import actions, blockers, edits, lifecycle, records

MAX_OUTLINE_ITEMS = 200

_NUMBER = r"(?:(?i:step)\s+)?[(（]?\d{1,3}(?:[.)．）、]+(?!\d)|(?::|\s[-–—])\s(?!\d))|\d\ufe0f?\u20e3|[①-⑳]"
_BULLET = r"[-*+–—]\s|[•◦▪▫‣·・●○■◆➤→]\ufe0f?|-(?=[^\W\d])|\(?[a-z]\)\s"
_CHECKBOX = r"\[[ xX]?\]\s|[☐□⬜☑☒✅✔✓]\ufe0f?"
_ITEM_PATTERN = re.compile(
    rf"\s*+(?:(?P<number>{_NUMBER})|{_BULLET}|(?={_CHECKBOX}))\s*+(?P<box>{_CHECKBOX})?\s*+(?P<text>\S.*)"
)
_CHECKED_MARKS = frozenset("xX☑☒✅✔✓")
_HORIZONTAL_RULE_PATTERN = re.compile(r"\s*([-*_]\s*){3,}")

SINGLE_SLICE_OPTION = "Make it one slice"

# Proposals, open or declined, do not count as a story's plan.
_UNPLANNED_STATUSES = (Status.PROPOSED, Status.CANCELLED)

_slice = TASK.alias("slice")
_UNSPLIT_STORY_IDS = Statement[tuple[int]](
    select(TASK.c.id)
    .where(
        TASK.c.kind == TaskKind.STORY,
        TASK.c.status == Status.PENDING,
        ~exists().where(_slice.c.story_id == TASK.c.id, _slice.c.status.not_in(_UNPLANNED_STATUSES)),
    )
    .order_by(TASK.c.priority, TASK.c.id)
)


@dataclass
class OutlineItem:
    text: str
    numbered: bool
    done: bool
    indent: int
    details: list[str] = field(default_factory=list)

    @property
    def title(self) -> str:
        return self.text if len(self.text) <= MAX_TITLE_LENGTH else self.text[: MAX_TITLE_LENGTH - 1] + "…"

    @property
    def plan(self) -> str:
        full_text = "" if self.title == self.text else self.text
        details_text = textwrap.dedent("\n".join(self.details))
        return f"{full_text}\n{details_text}".strip()


def parse_outline(text: str) -> list[OutlineItem]:
    """Return the unchecked top-level items. Lines indented or bulleted under an item are its details."""
    lines = [line.rstrip() for line in text.expandtabs(4).splitlines()]
    matches = [
        None if _HORIZONTAL_RULE_PATTERN.fullmatch(line) else _ITEM_PATTERN.fullmatch(line) for line in lines
    ]
    last_numbered_index = max(
        (index for index, match in enumerate(matches) if match and match["number"]), default=0
    )
    items: list[OutlineItem] = []
    current: OutlineItem | None = None
    in_code_fence = False
    for index, (line, match) in enumerate(zip(lines, matches, strict=True)):
        in_code_fence ^= line.count("```") % 2 == 1
        indent = len(line) - len(line.lstrip())
        follows_blank_line = current is not None and current.details[-1:] == [""]
        is_nested = current is not None and indent > current.indent + 1
        if current and current.numbered and match and not match["number"]:
            # Phone users do not indent, so bullets are also details until the numbered list ends.
            is_nested = is_nested or not follows_blank_line or index < last_numbered_index
        if match and not (is_nested or in_code_fence):
            done = not _CHECKED_MARKS.isdisjoint(match["box"] or "")
            current = OutlineItem(" ".join(match["text"].split()), bool(match["number"]), done, indent)
            items.append(current)
        elif current and (
            in_code_fence or is_nested or indent > current.indent or not (line and follows_blank_line)
        ):
            current.details.append(line)
        else:
            current = None
    return [item for item in items if not item.done]


def validate_outline_size(text: str) -> None:
    if (item_count := len(parse_outline(text))) > MAX_OUTLINE_ITEMS:
        raise InvalidInputError(
            f"The list has {item_count:,} items, and a story's limit is {MAX_OUTLINE_ITEMS}.",
            "Split it into several stories, or indent the lines that are details of an item.",
        )


def list_unsplit_story_ids(tx: Transaction) -> list[int]:
    return [
        story_id
        for story_id in tx.fetch_column(_UNSPLIT_STORY_IDS)
        if is_awaiting_split(tx, records.get_task(tx, story_id))
    ]


def is_awaiting_split(tx: Transaction, story: Task) -> bool:
    return story.status is Status.PENDING and records.is_unplanned(tx, story)


def request_immediate_split(tx: Transaction, actor: Actor, story_id: int) -> Task:
    require_role(actor, Role.ORCHESTRATOR, "split a story immediately")
    story = _require_unsplit_story(tx, story_id)
    pass_runs.request_pass(tx, PassName.MORNING, story_id=story.id)
    return story


def split_story(tx: Transaction, story_id: int) -> list[Task] | None:
    """Return the slices created from the story's list. If there is no list, escalate to the team.

    Return None if there was nothing to do, or if a planner has been requested.
    """
    story = records.get_task(tx, story_id)
    if not is_awaiting_split(tx, story):
        return None
    subject = escalations.format_task_subject(story.id)
    has_planner = bool(registry.list_agents_with_role(tx.settings, AgentRole.PLAN))
    if not has_planner and (slices := add_slices_from_outline(tx, BOT_ACTOR, story, story.plan)):
        return slices
    if escalations.find_open_escalation(tx, subject) or actions.request_agent(tx, story, AgentRole.PLAN):
        return None
    question = "The story has no list to make slices from. Answer with one, starting each line with a dash or a number."
    escalations.raise_escalation(
        tx,
        BOT_ACTOR,
        subject,
        EscalationCause.UNPLANNED,
        question,
        (SINGLE_SLICE_OPTION, blockers.CANCEL_OPTION),
        story.id,
    )
    return []


def add_slices_from_outline(tx: Transaction, actor: Actor, story: Task, text: str) -> list[Task]:
    """Add one slice per item in `text`. A numbered item depends on the previous numbered item."""
    validate_outline_size(text)
    slices: list[Task] = []
    previous_ids: list[int] = []
    for item in parse_outline(text):
        after = previous_ids if item.numbered else []
        slices.append(_add_story_slice(tx, actor, story, item.title, item.plan, after))
        if item.numbered:
            previous_ids = [slices[-1].id]
    return slices


def add_single_slice(tx: Transaction, actor: Actor, story: Task, plan: str) -> Task:
    return _add_story_slice(tx, actor, story, story.title, plan, [])


def _require_unsplit_story(tx: Transaction, story_id: int) -> Task:
    story = records.get_story(tx, story_id)
    if story.status is Status.PROPOSED:
        raise InvalidStatusError(f"Story {story.id} is only proposed.", f"First `accept {story.id}`.")
    if story.status is Status.CANCELLED:
        raise InvalidStatusError(*lifecycle.describe_invalid_status(story, "it can't be split"))
    if not is_awaiting_split(tx, story):
        raise InvalidStatusError(
            f"Story {story.id} has slices already.", f"Add another with `add TITLE --story {story.id}`."
        )
    return story


def _add_story_slice(
    tx: Transaction, actor: Actor, story: Task, title: str, plan: str, after: list[int]
) -> Task:
    return edits.add_slice(
        tx, actor, title, story_id=story.id, after=after, plan=plan, tags=story.tags, due=story.due
    )
