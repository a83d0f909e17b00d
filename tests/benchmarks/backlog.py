"""Synthetic tasks for benchmark boards. A given size always yields the same tasks, also for peers."""

import random
from itertools import accumulate, product
from typing import NamedTuple

from crewboard.models.core.enums import Priority, Status

# Word frequencies follow Zipf's law, as in real text, so the first word occurs in about half of all tasks.
_REAL_WORDS = """the to fix add test in for when update error api user page login cache remove config build
timeout order payment export search retry upload session invoice webhook migration docs"""
_SYLLABLES = [consonant + vowel for consonant, vowel in product("bdfgklmnprstvz", "aeiou")]
_WORDS = _REAL_WORDS.split() + random.Random(0).sample([*map("".join, product(_SYLLABLES, repeat=3))], 20_000)
_CUMULATIVE_WEIGHTS = list(accumulate(1 / (rank + 2) for rank in range(len(_WORDS))))
COMMON_WORD = "fix"
RARER_WORD = "webhook"

TAGS = ("backend", "frontend", "bug", "docs", "infra", "mobile", "security", "billing")
# The first worker is assigned most of the tasks.
WORKERS = ("coder", "tester", "porter", "fixer")
SLICES_PER_STORY = 5
_STORY_INTERVAL = 20
_RECENT_FRACTION = 0.15
_OLD_STATUS_WEIGHTS = {Status.COMPLETED: 92, Status.CANCELLED: 5, Status.PENDING: 3}
_RECENT_STATUS_WEIGHTS = {
    Status.PENDING: 60,
    Status.COMPLETED: 25,
    Status.PROPOSED: 6,
    Status.IN_PROGRESS: 4,
    Status.REVIEW: 3,
    Status.BLOCKED: 2,
}
_PRIORITY_WEIGHTS = {Priority.URGENT: 1, Priority.HIGH: 14, Priority.NORMAL: 70, Priority.LOW: 15}


class SyntheticTask(NamedTuple):
    id: int
    is_story: bool
    story_id: int | None
    status: Status
    priority: Priority
    title: str
    plan: str
    tags: list[str]
    worker: str


def generate_tasks(size):
    """Yield `size` tasks, oldest first. Nearly all old tasks are closed, and slices directly follow their story."""
    rng = random.Random(size)

    def choose_weighted(weights):
        return rng.choices(list(weights), weights.values())[0]

    def generate_text(word_count):
        return " ".join(rng.choices(_WORDS, cum_weights=_CUMULATIVE_WEIGHTS, k=word_count))

    for id in range(1, size + 1):
        story_offset = (id - 1) % _STORY_INTERVAL
        yield SyntheticTask(
            id=id,
            is_story=story_offset == 0,
            story_id=id - story_offset if 0 < story_offset <= SLICES_PER_STORY else None,
            status=choose_weighted(
                _RECENT_STATUS_WEIGHTS if id > size * (1 - _RECENT_FRACTION) else _OLD_STATUS_WEIGHTS
            ),
            priority=choose_weighted(_PRIORITY_WEIGHTS),
            title=generate_text(rng.randint(4, 9)).capitalize(),
            plan=generate_text(rng.choice((0, 0, 12, 30))),
            tags=rng.sample(TAGS, rng.randint(0, 2)),
            worker=choose_weighted(dict(zip(WORKERS, (70, 15, 10, 5), strict=True))),
        )
