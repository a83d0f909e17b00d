"""Retry an asynchronous operation with exponential backoff."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from itertools import count


@dataclass(frozen=True)
class Backoff:
    """Delays that double after each consecutive failure."""

    initial_seconds: float
    max_seconds: float
    # The largest fraction that is subtracted at random, so that many clients do not retry at the same time.
    jitter: float = 0

    def get_delay(self, failure_count: int) -> float:
        # The exponent is capped because a float overflows at 2**1024.
        delay_seconds = min(self.initial_seconds * 2.0 ** min(failure_count - 1, 64), self.max_seconds)
        return delay_seconds * (1 - random.uniform(0, self.jitter))


DEFAULT_BACKOFF = Backoff(0.5, 30)


async def call_with_retry[R, E: Exception](
    operation: Callable[[], Awaitable[R]],
    retry_on: type[E] | tuple[type[E], ...],
    *,
    on_failure: Callable[[E, int], float | None] | None = None,
    backoff: Backoff | None = None,
) -> R:
    """Call `operation` until it returns, or raises an error that is not one of `retry_on`.

    `on_failure(error, failure_count)` runs after each failure. It may raise to stop retrying, or return a delay in
    seconds that replaces the one from `backoff`.
    """
    failure_counts = count(1)
    while True:
        try:
            return await operation()
        except retry_on as error:
            failure_count = next(failure_counts)
            delay_seconds = on_failure(error, failure_count) if on_failure else None
        if delay_seconds is None:
            delay_seconds = (backoff or DEFAULT_BACKOFF).get_delay(failure_count)
        await asyncio.sleep(delay_seconds)
