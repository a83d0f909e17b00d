"""Run jobs on a host without a store. The shim runs them as usual, and its status files are the only state."""

import asyncio
import copy
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from crewboard.models.jobs.records import JobConfig
from crewboard.models.store.signals import TopicNotifier
from crewboard.models.tables.base import build_row
from crewboard.models.tables.jobs import Job, JobOutcome, Lane
from crewboard.scheduler.jobs.directory import JobDirectory, get_path_prefix
from crewboard.scheduler.jobs.log_reader import MAX_LOG_TEXT_BYTES
from crewboard.scheduler.jobs.log_segments import SegmentedLog
from crewboard.scheduler.jobs.shim.protocol import StatusEvent
from crewboard.scheduler.jobs.shim_client import ShimClient, listen_for_status_events

_MAX_LOG_BYTES = JobConfig().max_log_mb << 20
_SHIM_DISCONNECTED_TOPIC = "shim disconnected"
# No notification arrives from a shim that outlived its worker, or for an event dropped by a full pipe.
_POLL_INTERVAL_SECONDS = 5


def build_job_stub(job_id: int, salt: str, try_number: int, working_directory: Path) -> Job:
    """Return a Job with enough fields to locate a try's files. To be run, it also needs a command."""
    return build_row(
        Job, id=job_id, salt=salt, lane=Lane.REMOTE, tries=try_number, cwd=str(working_directory)
    )


def get_output_topic(job: Job) -> str:
    return f"output#{job.id}"


class StandaloneJobRunner:
    def __init__(self, directory_path: Path) -> None:
        self.job_directory = JobDirectory(directory_path)
        self.notifier = TopicNotifier()
        self._shim_client = ShimClient(
            directory_path, "", lambda: self.notifier.publish_topics([_SHIM_DISCONNECTED_TOPIC])
        )
        self._shim_start_lock = asyncio.Lock()
        self._active_jobs: dict[str, Job] = {}

    @contextmanager
    def serve_jobs(self) -> Iterator[None]:
        self.job_directory.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with listen_for_status_events(self.job_directory.path, self._handle_status_event):
            try:
                yield
            finally:
                self._shim_client.close()

    def has_started(self, job: Job) -> bool:
        return bool(self.job_directory.read_status(job)[0])

    async def run_job(self, job: Job) -> Job:
        """Start the try, unless it was started before a restart. Return `job` with its result."""
        path_prefix = get_path_prefix(job)
        self._active_jobs[path_prefix] = job
        try:
            with self.notifier.subscribe(path_prefix, _SHIM_DISCONNECTED_TOPIC) as subscription:
                while True:
                    event = await asyncio.to_thread(self.job_directory.inspect_job, job)
                    if event is None:
                        await self._spawn_job(job)
                    elif "ended" in event:
                        return _apply_final_event(job, event)
                    await subscription.wait(_POLL_INTERVAL_SECONDS)
        finally:
            del self._active_jobs[path_prefix]

    def open_log(self, job: Job) -> SegmentedLog:
        return SegmentedLog.from_path_prefix(self.job_directory.path / get_path_prefix(job))

    async def read_log_text(
        self, job: Job, line_count: int | None = None, max_bytes: int = MAX_LOG_TEXT_BYTES
    ) -> str:
        def read_text() -> str:
            log = self.open_log(job)
            chunks = log.read_chunks(log.find_tail_offset(line_count, max_bytes))
            return "".join(
                f"\n--- {chunk.gap_description} left out ---\n" if chunk.gap_description else chunk.text
                for chunk in chunks
            )

        return await asyncio.to_thread(read_text)

    async def _spawn_job(self, job: Job) -> None:
        async with self._shim_start_lock:
            await self._shim_client.ensure_running()
        self._shim_client.spawn_job(job, _MAX_LOG_BYTES)

    def _handle_status_event(self, event: StatusEvent) -> None:
        if (job := self._active_jobs.get(event["stem"])) and "disk_full" not in event:
            self.notifier.publish_topics([get_output_topic(job) if "output" in event else event["stem"]])


def _apply_final_event(job: Job, event: StatusEvent) -> Job:
    return copy.replace(
        job,
        outcome=JobOutcome(event["outcome"]),
        exit_code=event.get("exit_code"),
        signal=event.get("signal"),
        error=event.get("error"),
        started_at=datetime.fromtimestamp(event["started"], UTC) if "started" in event else None,
        ended_at=datetime.fromtimestamp(event["ended"], UTC),
    )
