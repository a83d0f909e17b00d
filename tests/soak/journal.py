"""A record of the users' requests and responses, stored outside the bot. The audit checks the bot against it."""

import itertools
from collections import Counter
from dataclasses import dataclass, field


@dataclass
class ExpectedJob:
    key: str
    exit_code: int
    tries: int


@dataclass
class ExpectedSlice:
    id: int
    key: str
    project: str | None = None
    # The programs that increment an execution counter when they run: "run", "coder" and "reviewer".
    runs: tuple[str, ...] = ()
    attempts: int = 1
    # The valid commit that a worker submitted, and the invalid one, if any.
    commit: str | None = None
    invalid_commit: str | None = None


@dataclass
class ExpectedQuestion:
    task: int
    key: str
    answer: str | None = None


@dataclass
class Journal:
    """Every request has a unique key, which identifies its effects."""

    # The text of each chat message, by id; and each button click, as a message and a label.
    chat_messages: dict[int, str] = field(default_factory=dict)
    button_clicks: list = field(default_factory=list)
    # The idempotency keys of REST writes, and one entry for each retry.
    writes: list[str] = field(default_factory=list)
    retried_writes: list[str] = field(default_factory=list)

    titles: list[str] = field(default_factory=list)
    comments: list[str] = field(default_factory=list)
    passes: list[str] = field(default_factory=list)
    jobs: list[ExpectedJob] = field(default_factory=list)
    slices: list[ExpectedSlice] = field(default_factory=list)
    questions: list[ExpectedQuestion] = field(default_factory=list)

    # Errors that users observed, and waits that timed out.
    errors: list[str] = field(default_factory=list)
    timeouts: list[str] = field(default_factory=list)
    # Kill counts by phase and by scope; and the time of each kill that included the jobs.
    kills_by_phase: Counter = field(default_factory=Counter)
    kills_by_scope: Counter = field(default_factory=Counter)
    full_kill_timestamps: list[float] = field(default_factory=list)

    _numbers: itertools.count = field(default_factory=lambda: itertools.count(1))

    def generate_key(self, kind):
        return f"key-{kind}-{next(self._numbers):05}"
