"""The running services that operations and interfaces can use."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from crewboard.bot.home import Home
from crewboard.models.core.errors import TooManyRequestsError
from crewboard.models.members.rate_limits import WriteRateLimiter
from crewboard.models.settings import Settings
from crewboard.models.store import Store
from crewboard.scheduler.claim_waiters import ClaimWaiterQueue
from crewboard.scheduler.git.repository import RepositoryRegistry
from crewboard.scheduler.jobs.runner import JobRunner
from crewboard.scheduler.sandbox.sandbox import Sandbox
from crewboard.scheduler.supervisor import TaskSupervisor

MAX_OPEN_WAITS = 250


class WaitLimiter:
    """Limits each member's open waits and streams. Each holds a connection and wakes on events."""

    def __init__(self) -> None:
        self._open_counts = Counter[str]()

    def require_capacity(self, holder: str, *, recorded: bool = False) -> None:
        if self._open_counts[holder] >= MAX_OPEN_WAITS:
            hint = "Close some, then try again. One `watch` follows every event."
            if recorded:
                hint = "Your request was recorded, so do not repeat it."
            raise TooManyRequestsError(
                f"You have {MAX_OPEN_WAITS} waits and streams open, which is the limit.", hint
            )

    @contextmanager
    def acquire_slot(self, holder: str, *, recorded: bool = False) -> Iterator[None]:
        self.require_capacity(holder, recorded=recorded)
        self._open_counts[holder] += 1
        try:
            yield
        finally:
            self._open_counts[holder] -= 1


@dataclass
class Services:
    home: Home
    settings: Settings
    store: Store
    supervisor: TaskSupervisor
    claim_waiters: ClaimWaiterQueue
    jobs: JobRunner
    repositories: RepositoryRegistry
    sandbox: Sandbox
    # The bot's URL for clients on this machine.
    url: str
    stopping: asyncio.Event = field(default_factory=asyncio.Event)
    wait_limiter: WaitLimiter = field(default_factory=WaitLimiter)
    write_rate_limiter: WriteRateLimiter = field(default_factory=WriteRateLimiter)
