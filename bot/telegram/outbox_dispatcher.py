"""Drain the outbox within Telegram's rate limits.

Each chat has its own asyncio task, so a slow one blocks no other.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from crewboard.bot.presentation import Renderer
from crewboard.bot.presentation.filters import strip_markup
from crewboard.bot.services import Services
from crewboard.models.core.errors import PersistenceError
from crewboard.models.messages import outbox
from crewboard.models.messages.outbox import MessageBatch
from crewboard.models.store.signals import Subscription
from crewboard.models.tables.messages import MessagePurpose
from crewboard.scheduler.reconcile import ReconcileResult, run_reconcile_loop
from crewboard.scheduler.retry import call_with_retry

log = logging.getLogger(__name__)

LOOP_NAME = "outbox"
_IN_FLIGHT_TIMEOUT_SECONDS = 2


# Each limit is (message count, window in seconds).
_GLOBAL_LIMIT = (30, 1.0)
_CHAT_LIMIT = (3, 3.0)
_GROUP_LIMIT = (20, 60.0)
# Notices leave this many messages of a group's limit for replies.
_RESERVED_REPLY_COUNT = 5


class RateLimiter:
    """Client-side rate limiting, so that Telegram rarely responds with 429."""

    def __init__(self, *, enabled: bool, timer: Callable[[], float] = time.monotonic) -> None:
        self._timer = timer
        self._enabled = enabled
        self._send_times: deque[float] = deque(maxlen=_GLOBAL_LIMIT[0])
        self._send_times_by_chat: dict[int, deque[float]] = {}

    def get_delay(self, chat_id: int, *, is_reply: bool) -> float:
        """Return the number of seconds until a message may be sent to `chat_id`."""
        if not self._enabled:
            return 0
        send_times = self._send_times_by_chat.get(chat_id, deque())
        limits = [(self._send_times, *_GLOBAL_LIMIT), (send_times, *_CHAT_LIMIT)]
        if chat_id < 0:
            max_count, window_seconds = _GROUP_LIMIT
            reserved_count = 0 if is_reply else _RESERVED_REPLY_COUNT
            limits.append((send_times, max_count - reserved_count, window_seconds))
        now = self._timer()
        delays = [
            times[-max_count] + window_seconds - now
            for times, max_count, window_seconds in limits
            if len(times) >= max_count
        ]
        return max([0, *delays])

    async def acquire_slot(self, chat_id: int) -> None:
        while delay := self.get_delay(chat_id, is_reply=True):  # noqa: ASYNC110
            await asyncio.sleep(delay)
        now = self._timer()
        if chat_id not in self._send_times_by_chat:
            self._send_times_by_chat = {
                chat: send_times
                for chat, send_times in self._send_times_by_chat.items()
                if now - send_times[-1] < _GROUP_LIMIT[1]
            }
        self._send_times_by_chat.setdefault(chat_id, deque(maxlen=_GROUP_LIMIT[0])).append(now)
        self._send_times.append(now)


class RetryLaterError(Exception):
    """The batch stays in the outbox. If `delay_seconds` is None, the chat's task uses backoff."""

    def __init__(self, error_message: str | None, delay_seconds: float | None = None) -> None:
        self.error_message = error_message
        self.delay_seconds = delay_seconds


class OutboxDispatcher:
    def __init__(
        self,
        services: Services,
        rate_limiter: RateLimiter,
        deliver: Callable[[MessageBatch], Awaitable[None]],
    ) -> None:
        """`deliver` must mark the batch as sent, abandoned or redirected, or else raise `RetryLaterError`."""
        self._store = services.store
        self._health = services.supervisor.get_health(LOOP_NAME)
        self._rate_limiter = rate_limiter
        self._deliver = deliver
        # For each chat with a running task: set when it may have more messages.
        self._wake_events: dict[int, asyncio.Event] = {}
        self._in_flight: dict[int, asyncio.Event] = {}
        self._delivery_error: str | None = None
        self._stopping = False

    async def run(self) -> None:
        self._wake_events.clear()
        self._delivery_error = None
        async with asyncio.TaskGroup() as task_group:

            async def wake_chat_tasks(subscription: Subscription) -> ReconcileResult:
                chat_ids = await self._store.read(outbox.list_pending_chat_ids)
                is_backlog = bool(chat_ids) and self._wake_events.keys() >= set(chat_ids)
                for chat_id in chat_ids:
                    if chat_id not in self._wake_events:
                        self._wake_events[chat_id] = asyncio.Event()
                        task_group.create_task(self._drain_chat(chat_id))
                    self._wake_events[chat_id].set()
                # Only a successful send clears a delivery error.
                return ReconcileResult(error=self._delivery_error, is_throttled=is_backlog)

            await run_reconcile_loop(self._store, self._health, [outbox.TOPIC], wake_chat_tasks)

    async def wait_for_in_flight(self, chat_id: int) -> None:
        """Wait, with a short timeout, until the in-flight message to `chat_id` is recorded as sent."""
        if sent_event := self._in_flight.get(chat_id):
            with suppress(TimeoutError):
                await asyncio.wait_for(sent_event.wait(), _IN_FLIGHT_TIMEOUT_SECONDS)

    async def shutdown(self) -> None:
        """Stop starting sends and wait for in-flight ones, so that a restart sends no duplicates."""
        self._stopping = True
        await asyncio.gather(*map(self.wait_for_in_flight, list(self._in_flight)))

    async def _drain_chat(self, chat_id: int) -> None:
        # Every error is retried. One that propagated would cancel every other chat's task in the middle of a send.
        send_next_batch = partial(self._send_next_batch, chat_id)
        record_failure = partial(self._record_failure, chat_id)
        while await call_with_retry(send_next_batch, Exception, on_failure=record_failure):
            pass
        del self._wake_events[chat_id]

    async def _send_next_batch(self, chat_id: int) -> bool:
        """Return False once the chat has nothing left to send, or the bot is stopping."""
        if self._stopping:
            return False
        wake_event = self._wake_events[chat_id]
        wake_event.clear()
        batch = await self._store.read(outbox.get_next_batch, chat_id)
        if batch and await self._send_when_allowed(batch):
            self._delivery_error = None
            self._health.mark_healthy()
        return batch is not None or wake_event.is_set()

    def _record_failure(self, chat_id: int, error: Exception, failure_count: int) -> float | None:
        match error:
            case RetryLaterError():
                if error.error_message:
                    self._set_delivery_error(error.error_message)
                return error.delay_seconds
            case PersistenceError():
                self._set_delivery_error(error.message)
            case _:
                log.error("A message to chat %s failed, and will be retried.", chat_id, exc_info=error)
                self._set_delivery_error(
                    f"Messages to a chat keep failing ({type(error).__name__}). See the log."
                )
        return None

    def _set_delivery_error(self, message: str) -> None:
        self._delivery_error = message
        self._health.mark_unhealthy(message)

    async def _send_when_allowed(self, batch: MessageBatch) -> bool:
        chat_id = batch.first_row.chat_id
        is_reply = batch.first_row.purpose is MessagePurpose.REPLY
        if delay := self._rate_limiter.get_delay(chat_id, is_reply=is_reply):
            # Select again after the delay: a reply may have been enqueued, or the notices may now form a burst.
            await asyncio.sleep(min(delay, 1))
            return False
        if self._stopping:
            return False
        sent_event = self._in_flight[chat_id] = asyncio.Event()
        try:
            await self._deliver(batch)
        finally:
            del self._in_flight[chat_id]
            sent_event.set()
        return True


def render_batch[R](
    renderer: Renderer, batch: MessageBatch, render: Callable[[str, Mapping[str, Any]], R]
) -> R:
    """Render `batch` with `render`. If a template fails, render a fallback so that the reader is still notified."""
    try:
        if batch.count == 1:
            return render(batch.first_row.template, batch.first_row.data)
        # Every notice starts with its outcome, so its first line summarizes it.
        texts = [strip_markup(renderer.render_chat(row.template, row.data).html) for row in batch.rows]
        headlines = [text.partition("\n")[0] for text in texts]
        return render("notices/burst", {"headlines": headlines, "total": batch.count})
    except Exception:
        log.exception("Failed to render the template %s.", batch.first_row.template)
        return render("notices/render_failed", {"template": batch.first_row.template})
