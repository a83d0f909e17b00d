"""Supervise the bot's long-running loops: restart them on failure, and track their health."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from datetime import datetime
from typing import Any

from crewboard.models.core.datetimes import Clock
from crewboard.models.core.errors import PersistenceError
from crewboard.models.core.field_types import View
from crewboard.scheduler.retry import DEFAULT_BACKOFF, call_with_retry

log = logging.getLogger(__name__)

# A loop that has run this long since its restart is considered healthy again.
_RECOVERY_SECONDS = 5
_STORE_RETRY_SECONDS = 1


class LoopState(View):
    name: str
    error: str | None = None
    error_since: datetime | None = None
    last_success_at: datetime | None = None


class LoopHealth:
    """The health of one loop. Each new error is logged once, and so is the recovery."""

    def __init__(self, name: str, clock: Clock) -> None:
        self.state = LoopState(name=name)
        self._clock = clock

    def mark_healthy(self) -> None:
        if self.state.error:
            log.warning("The %s loop has recovered.", self.state.name)
        self.state = LoopState(name=self.state.name, last_success_at=self._clock())

    def mark_unhealthy(self, error_message: str) -> None:
        if error_message != self.state.error:
            log.error("%s", error_message)
        error_since = self.state.error_since or self._clock()
        self.state = self.state.model_copy(update={"error": error_message, "error_since": error_since})


class TaskSupervisor:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._health_by_name: dict[str, LoopHealth] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        # The root supervisor and all of its scopes.
        self._all_scopes = [self]

    @asynccontextmanager
    async def open_scope(self) -> AsyncIterator[TaskSupervisor]:
        """Yield a child supervisor whose loops stop when the block exits. Until then this one reports them too."""
        scope = TaskSupervisor(self._clock)
        scope._all_scopes = self._all_scopes
        self._all_scopes.append(scope)
        try:
            yield scope
        finally:
            self._all_scopes.remove(scope)
            await scope.stop()

    def get_health(self, name: str) -> LoopHealth:
        return self._health_by_name.setdefault(name, LoopHealth(name, self._clock))

    def list_loop_states(self) -> list[LoopState]:
        return [
            health.state
            for scope in list(self._all_scopes)
            for health in list(scope._health_by_name.values())
        ]

    def start_loop(self, name: str, loop_function: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
        """Run `loop_function` until it returns or the bot shuts down, restarting it whenever it raises."""
        task = self.spawn_task(_run_with_restarts(self.get_health(name), loop_function))
        task.set_name(name)
        return task

    def spawn_task(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `coroutine` once in the background. The task is cancelled at shutdown."""
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    async def stop(self, *names: str) -> None:
        """Stop the loops in `names`, in any scope. Without `names`, stop every task of this scope."""
        scopes = self._all_scopes if names else [self]
        while tasks := [
            task for scope in scopes for task in scope._tasks if not names or task.get_name() in names
        ]:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=1)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and task.exception():
            log.error("A background task failed.", exc_info=task.exception())


async def _run_with_restarts(health: LoopHealth, loop_function: Callable[[], Awaitable[None]]) -> None:
    name, consecutive_failure_count = health.state.name, 0

    def record_failure(error: Exception, total_failure_count: int) -> float:
        nonlocal consecutive_failure_count
        consecutive_failure_count = consecutive_failure_count + 1 if health.state.error else 1
        causes = error.exceptions if isinstance(error, ExceptionGroup) else [error]
        if all(isinstance(cause, PersistenceError) for cause in causes):
            # Not a bug in the loop, so log no traceback and resume as soon as the store is available.
            health.mark_unhealthy(str(causes[0]))
            delay_seconds: float = _STORE_RETRY_SECONDS
        else:
            log.error("The %s loop failed, and will restart.", name, exc_info=error)
            health.mark_unhealthy(f"The {name} loop keeps failing ({type(causes[0]).__name__}). See the log.")
            delay_seconds = DEFAULT_BACKOFF.get_delay(consecutive_failure_count)
        asyncio.get_running_loop().call_later(
            delay_seconds + _RECOVERY_SECONDS, _mark_recovered, health, health.state
        )
        return delay_seconds

    await call_with_retry(loop_function, Exception, on_failure=record_failure)


def _mark_recovered(health: LoopHealth, failed_state: LoopState) -> None:
    if health.state is failed_state:
        health.mark_healthy()
