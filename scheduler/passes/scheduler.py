"""One APScheduler job for each pass.

APScheduler fires a job at its due time and never runs two instances of it at once. The `pass_run` table decides
whether the job has work: its unique key makes a pass run once for each due time, across restarts and clock changes.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any
from zoneinfo import ZoneInfo

from apscheduler.events import EVENT_JOB_EXECUTED
from apscheduler.schedulers.asyncio import AsyncIOScheduler
from apscheduler.triggers.base import BaseTrigger

from crewboard.models.core.enums import PassName
from crewboard.models.core.errors import PersistenceError
from crewboard.models.core.schedules import Schedule
from crewboard.models.store import Store, Transaction
from crewboard.models.store.signals import Subscription
from crewboard.models.system import pass_runs
from crewboard.scheduler.passes import digest, evening, morning, self_check, sweep
from crewboard.scheduler.passes.context import PassContext, PassResult
from crewboard.scheduler.reconcile import TICK, start_reconcile_loop
from crewboard.scheduler.supervisor import TaskSupervisor

log = logging.getLogger(__name__)

PASSES: dict[PassName, Callable[[PassContext], Awaitable[PassResult]]] = {
    PassName.MORNING: morning.run_morning_pass,
    PassName.EVENING: evening.run_evening_pass,
    PassName.SWEEP: sweep.run_sweep_pass,
    PassName.DIGEST: digest.run_digest_pass,
    PassName.SELF_CHECK: self_check.run_self_check_pass,
}

_PASS_LOOP_NAME = "passes"
_JOB_EXECUTED_TOPIC = "pass_job_executed"
_JOB_DEFAULTS = {"coalesce": True, "max_instances": 1, "misfire_grace_time": None}
# Timers do not advance during system suspend. This interval bounds the resulting delay of a pass.
_TICK_INTERVAL_SECONDS = 60


class _ScheduleTrigger(BaseTrigger):  # type: ignore[misc]
    """Replaces APScheduler's cron trigger, which counts weekdays from Monday and fires twice when DST ends."""

    def __init__(self, schedule: Schedule, zone: ZoneInfo) -> None:
        self._schedule = schedule
        self._zone = zone

    def get_next_fire_time(self, previous_fire_time: datetime | None, now: datetime) -> datetime:
        return self._schedule.get_next_due_time(now, self._zone)


class PassScheduler:
    def __init__(self, store: Store, supervisor: TaskSupervisor) -> None:
        self._store = store
        self._supervisor = supervisor

    def start(self) -> None:
        # APScheduler warns whenever it skips a job that is still running, which is normal for a long pass.
        logging.getLogger("apscheduler.scheduler").setLevel(logging.ERROR)
        self._supervisor.get_health(_PASS_LOOP_NAME).mark_healthy()
        self._supervisor.spawn_task(self._run_scheduler())

    async def _run_scheduler(self) -> None:
        store = self._store
        scheduler = AsyncIOScheduler(timezone=store.settings.timezone, job_defaults=_JOB_DEFAULTS)

        async def publish_tick() -> None:
            store.notifier.publish_topics([TICK])

        async def fire_runnable_passes(subscription: Subscription) -> None:
            """Fire the passes that a member requested, that were interrupted, or whose due time was missed."""
            for name in await store.read(pass_runs.list_runnable_passes):
                self._add_pass_job(scheduler, name, next_run_time=datetime.now(UTC))

        scheduler.add_job(publish_tick, "interval", seconds=_TICK_INTERVAL_SECONDS)
        for name in store.settings.schedule.enabled_passes:
            self._add_pass_job(scheduler, name)
        # A pass that became runnable while its job was running was skipped, so check again after each job.
        scheduler.add_listener(
            lambda _: store.notifier.publish_topics([_JOB_EXECUTED_TOPIC]), EVENT_JOB_EXECUTED
        )
        scheduler.start()
        try:
            topics = (TICK, pass_runs.PASS_REQUESTED_TOPIC, _JOB_EXECUTED_TOPIC)
            # Only the loop restarts after a failure. Shutting the scheduler down would cancel the running passes.
            loop_task = start_reconcile_loop(
                self._supervisor, store, "schedule", topics, fire_runnable_passes
            )
            await asyncio.wait([loop_task])
        finally:
            scheduler.shutdown(wait=False)

    def _add_pass_job(self, scheduler: AsyncIOScheduler, name: PassName, **job_options: Any) -> None:
        """Add or replace the job of pass `name`. Without a schedule it has no trigger, so it runs once."""
        settings = self._store.settings
        schedule = settings.schedule.enabled_passes.get(name)
        trigger = _ScheduleTrigger(schedule, settings.timezone) if schedule else None
        scheduler.add_job(self._run_pass_job, trigger, [name], id=name, replace_existing=True, **job_options)

    async def _run_pass_job(self, name: PassName) -> None:
        # The supervisor restarts a failed pass, and cancels it at shutdown. APScheduler would log that as an error.
        with suppress(asyncio.CancelledError):
            await self._supervisor.start_loop(_PASS_LOOP_NAME, partial(self._run_pass, name))

    async def _run_pass(self, name: PassName) -> None:
        if run := await self._store.write(pass_runs.get_or_create_next_run, name):
            context = PassContext(self._store, self._supervisor, run)
            try:
                await self._store.write(_finish_pass, context, await PASSES[name](context))
            except PersistenceError:
                raise
            except Exception as error:
                log.exception("The %s pass failed.", name)
                error_message = f"it failed ({type(error).__name__}). See the log."
                await self._store.write(pass_runs.finish_pass_run, run, {}, error_message)
        self._supervisor.get_health(_PASS_LOOP_NAME).mark_healthy()


def _finish_pass(tx: Transaction, context: PassContext, result: PassResult) -> None:
    if result.announce:
        result.announce(tx)
    error = (
        f"it failed on {context.failure_count} of its items. See the log." if context.failure_count else None
    )
    pass_runs.finish_pass_run(tx, context.run, result.counts, error)
    if context.run.name is PassName.SELF_CHECK:
        # Make every loop recheck its state, in case one has missed a notification.
        tx.notify_topics(TICK)
