"""Start jobs in free slots, forward stop requests and record shim events. Timers are only a fallback."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import datetime, timedelta
from pathlib import Path

from crewboard.models.jobs import execution, orphans
from crewboard.models.jobs.execution import TryResult
from crewboard.models.jobs.records import (
    JOB_RUNNER_TOPIC,
    JobConfig,
    get_job,
    get_job_end_topic,
    get_job_output_topic,
    list_tries,
)
from crewboard.models.jobs.scheduler import SchedulerCycle, run_scheduler_cycle
from crewboard.models.store import Store
from crewboard.models.store.signals import Subscription
from crewboard.models.system.state import PAUSE_TOPIC
from crewboard.models.tables.jobs import FINISHED_JOB_STATUSES, Job, JobOutcome
from crewboard.scheduler.jobs import directory
from crewboard.scheduler.jobs.directory import JobDirectory, get_path_prefix
from crewboard.scheduler.jobs.log_reader import JobLogReader
from crewboard.scheduler.jobs.log_replicator import LogReplicator
from crewboard.scheduler.jobs.shim.protocol import StatusEvent
from crewboard.scheduler.jobs.shim_client import ShimClient, listen_for_status_events
from crewboard.scheduler.reconcile import TICK, ReconcileResult, run_reconcile_loop
from crewboard.scheduler.supervisor import LoopHealth, TaskSupervisor

LOOP_NAME = "jobs"
_MEGABYTE = 1 << 20
# Saving a PID is delayed this long, so that a fast job's PID and result share one transaction.
_PID_DELAY_SECONDS = 0.05
_DISK_FULL_RETRY_SECONDS = 1
_DISK_FULL_MESSAGE = "The disk is full, so no job can start. Free some space."


class JobRunner:
    def __init__(self, store: Store, supervisor: TaskSupervisor, directory_path: Path, url: str) -> None:
        self.job_directory = JobDirectory(directory_path)
        self.logs = JobLogReader(store, self.job_directory)
        self._store = store
        self._supervisor = supervisor
        self._shim_client = ShimClient(directory_path, url, self._schedule_inspection)
        self.host = self.job_directory.get_host_name()
        self._is_shared = store.database.is_shared
        self._replicator = LogReplicator(store, self.job_directory)
        # By path prefix: the tries running on this host, their unsaved events, and the forwarded stop requests.
        self._running_jobs: dict[str, Job] = {}
        self._unsaved_events: dict[str, StatusEvent] = {}
        self._stopping_prefixes: set[str] = set()
        # The configuration as of the last cycle.
        self._config = JobConfig()
        # When the status files were last read, on the event loop's clock. None makes the next cycle read them.
        self._inspected_at: float | None = None
        # The tries whose status files could not be written because the disk is full.
        self._awaiting_disk_space: set[str] = set()
        self._disk_full_timer: asyncio.TimerHandle | None = None

    async def wait_for_job(self, job_id: int) -> Job:
        """Return the job once it has a final status. It may have been started before a restart."""
        with self._store.notifier.subscribe(get_job_end_topic(job_id)) as subscription:
            while (job := await self._store.read(get_job, job_id)).status not in FINISHED_JOB_STATUSES:
                await subscription.wait()
        return job

    @asynccontextmanager
    async def serve_jobs(self) -> AsyncIterator[None]:
        """Record the jobs that ended while the bot was down, then run. Exiting the block stops no job."""
        with listen_for_status_events(self.job_directory.path, self._handle_status_event):
            is_same_boot = self.job_directory.is_from_this_boot()
            await self._inspect_running_jobs(is_same_boot=is_same_boot)
            await self._run_cycle(fill_slots=False)
            if not is_same_boot:
                self.job_directory.record_boot_time()
            self._supervisor.start_loop(LOOP_NAME, self._run_loop)
            directory.start_log_deletion_loop(
                self._store, self._supervisor, self.job_directory, self._host_filter
            )
            if self._is_shared:
                for job in self._running_jobs.values():
                    self._replicator.mark_pending(job)
                self._replicator.start_loop(self._supervisor)
            try:
                yield
            finally:
                await self._supervisor.stop(LOOP_NAME)
                self._shim_client.close()

    @property
    def _health(self) -> LoopHealth:
        return self._supervisor.get_health(LOOP_NAME)

    @property
    def _host_filter(self) -> str | None:
        # A SQLite store has a single host, whatever its name was when a job started.
        return self.host if self._is_shared else None

    async def _run_loop(self) -> None:
        # After a failure, a job may be marked as running without having been sent to the shim.
        self._inspected_at = None
        topics = (JOB_RUNNER_TOPIC, PAUSE_TOPIC, TICK)
        await run_reconcile_loop(self._store, self._health, topics, self._dispatch_jobs)

    async def _dispatch_jobs(self, subscription: Subscription) -> ReconcileResult:
        """Save the shim's events, then start and stop the jobs that the store selects."""
        now = asyncio.get_running_loop().time()
        unclaimed_jobs: list[Job] = []
        if self._inspected_at is None or now >= self._inspected_at + self._config.monitor_interval_ms / 1000:
            self._inspected_at = now
            unclaimed_jobs = await self._inspect_running_jobs()
        cycle = await self._run_cycle(fill_slots=True)
        self._running_jobs |= {get_path_prefix(job): job for job in cycle.started_jobs}
        if unclaimed_jobs or cycle.started_jobs:
            await self._shim_client.ensure_running()
        # Forward stop requests first, so that a job cancelled before its start never starts.
        await self._forward_stop_requests(cycle.job_ids_to_stop)
        for job in (*unclaimed_jobs, *cycle.started_jobs):
            if get_path_prefix(job) in self._running_jobs:
                self._shim_client.spawn_job(job, self._config.max_log_mb * _MEGABYTE)
        is_disk_full = bool(self._awaiting_disk_space & self._running_jobs.keys())
        return ReconcileResult(self._get_next_run_time(cycle), _DISK_FULL_MESSAGE if is_disk_full else None)

    def _get_next_run_time(self, cycle: SchedulerCycle) -> datetime:
        poll_interval_ms = min(self._config.promoter_interval_ms, self._config.monitor_interval_ms)
        next_poll_at = self._store.clock() + timedelta(milliseconds=poll_interval_ms)
        return min(next_poll_at, cycle.next_retry_at or next_poll_at)

    def _handle_status_event(self, event: StatusEvent) -> None:
        path_prefix = event["stem"]
        loop = asyncio.get_running_loop()
        if path_prefix not in self._running_jobs:
            return
        if "output" in event:
            self._store.notifier.publish_topics([get_job_output_topic(self._running_jobs[path_prefix].id)])
            if self._is_shared:
                self._replicator.mark_pending(self._running_jobs[path_prefix])
        elif "disk_full" in event:
            # Failing the job would fail the entire queue within seconds.
            self._awaiting_disk_space.add(path_prefix)
            self._health.mark_unhealthy(_DISK_FULL_MESSAGE)
            if self._disk_full_timer:
                self._disk_full_timer.cancel()
            self._disk_full_timer = loop.call_later(_DISK_FULL_RETRY_SECONDS, self._schedule_inspection)
        else:
            self._awaiting_disk_space.discard(path_prefix)
            self._unsaved_events[path_prefix] = self._unsaved_events.get(path_prefix, {}) | event
            if "ended" in event:
                self._wake_if_unsaved(path_prefix)
            else:
                loop.call_later(_PID_DELAY_SECONDS, self._wake_if_unsaved, path_prefix)

    def _wake_if_unsaved(self, path_prefix: str) -> None:
        if path_prefix in self._unsaved_events:
            self._store.notifier.publish_topics([JOB_RUNNER_TOPIC])

    def _schedule_inspection(self) -> None:
        self._inspected_at = None
        self._store.notifier.publish_topics([JOB_RUNNER_TOPIC])

    async def _inspect_running_jobs(self, *, is_same_boot: bool = True) -> list[Job]:
        """Reconcile the store's running jobs with the status files. Return the jobs that no shim has claimed."""
        if self._is_shared:
            await self._stop_abandoned_jobs()
        jobs = await self._store.read(execution.list_jobs_with_process)
        self._running_jobs = {
            get_path_prefix(job): job for job in jobs if self._host_filter in (None, job.host)
        }
        self._stopping_prefixes.clear()
        unclaimed_jobs = []
        for path_prefix, job in list(self._running_jobs.items()):
            event = await asyncio.to_thread(self.job_directory.inspect_job, job, is_same_boot=is_same_boot)
            if event is None:
                unclaimed_jobs.append(job)
            elif "ended" in event or event.get("pid", job.pid) != job.pid:
                self._unsaved_events[path_prefix] = event | self._unsaved_events.get(path_prefix, {})
        return unclaimed_jobs

    async def _stop_abandoned_jobs(self) -> None:
        """Stop the tries that the leader abandoned while this process was down, since nothing waits for them."""
        job_ids = await self._store.read(orphans.list_abandoned_job_ids, self.host)
        if not job_ids:
            return
        jobs = await self._store.read(lambda tx: [tx.get_row(Job, id=job_id) for job_id in job_ids])
        for job in filter(None, jobs):
            for job_try in list_tries(job):
                if job_try.host == self.host and job_try.outcome is JobOutcome.INTERRUPTED:
                    await asyncio.to_thread(self.job_directory.request_stop, job, job_try.number)
        await self._store.write(orphans.clear_abandoned_jobs, self.host, job_ids)

    async def _run_cycle(self, *, fill_slots: bool) -> SchedulerCycle:
        unsaved_events = {
            path_prefix: event
            for path_prefix, event in self._unsaved_events.items()
            if path_prefix in self._running_jobs
        }
        self._unsaved_events = dict(unsaved_events)
        pids = []
        try_results = []
        for path_prefix, event in unsaved_events.items():
            job = self._running_jobs[path_prefix]
            if "ended" in event:
                try_results.append((job, await self._build_try_result(job, event)))
            else:
                pids.append((job, event["pid"]))
        host = self.host if fill_slots else None
        cycle = await self._store.write(run_scheduler_cycle, pids, try_results, host, self._is_shared)
        self._config = cycle.config
        for path_prefix, event in unsaved_events.items():
            if "ended" in event:
                del self._running_jobs[path_prefix]
                self._stopping_prefixes.discard(path_prefix)
            if self._unsaved_events[path_prefix] is event:
                del self._unsaved_events[path_prefix]
        return cycle

    async def _build_try_result(self, job: Job, event: StatusEvent) -> TryResult:
        if self._is_shared:
            # Replicate first, so that the complete log is readable once the job is seen as ended.
            await self._replicator.replicate_log(job)
        return TryResult(
            JobOutcome(event["outcome"]),
            event.get("pid"),
            event.get("exit_code"),
            event.get("signal"),
            event.get("error"),
            time_since_exit=timedelta(seconds=max(time.time() - event["ended"], 0)),
            log_tail=await self.logs.read_tail(job) if job.notify_member else "",
        )

    async def _forward_stop_requests(self, job_ids: list[int]) -> None:
        for path_prefix, job in list(self._running_jobs.items()):
            if job.id in job_ids and path_prefix not in self._stopping_prefixes:
                await asyncio.to_thread(self.job_directory.request_stop, job)
                self._stopping_prefixes.add(path_prefix)
