"""Replicate the tail of this host's logs to a shared database, and read other hosts' logs from it."""

import asyncio
from dataclasses import dataclass

from crewboard.models.jobs import logs
from crewboard.models.jobs.logs import MAX_SHARED_OUTPUT_BYTES, OutputChunk
from crewboard.models.store import Store, Transaction
from crewboard.models.store.signals import Subscription
from crewboard.models.tables.jobs import Job
from crewboard.scheduler.jobs.directory import JobDirectory, get_path_prefix
from crewboard.scheduler.jobs.log_segments import BLOCK_BYTES, SegmentedLog
from crewboard.scheduler.reconcile import start_reconcile_loop
from crewboard.scheduler.supervisor import TaskSupervisor

_LOOP_NAME = "log sharing"
_NEW_OUTPUT_TOPIC = "unreplicated output"
# Output that arrives within this interval is written in one transaction.
_BATCH_INTERVAL_SECONDS = 0.5


class LogReplicator:
    def __init__(self, store: Store, job_directory: JobDirectory) -> None:
        self._store = store
        self._job_directory = job_directory
        # The tries that may have unreplicated output, by path prefix.
        self._pending_jobs: dict[str, Job] = {}

    def mark_pending(self, job: Job) -> None:
        self._pending_jobs[get_path_prefix(job)] = job
        self._store.notifier.publish_topics([_NEW_OUTPUT_TOPIC])

    def start_loop(self, supervisor: TaskSupervisor) -> None:
        start_reconcile_loop(
            supervisor, self._store, _LOOP_NAME, [_NEW_OUTPUT_TOPIC], self._replicate_pending_logs
        )

    async def replicate_log(self, job: Job) -> None:
        if chunks := await self._store.read(self._read_unreplicated_chunks, job):
            await self._store.write(logs.append_shared_output, job, chunks)

    async def _replicate_pending_logs(self, subscription: Subscription) -> None:
        for path_prefix in list(self._pending_jobs):
            job = self._pending_jobs.pop(path_prefix)
            try:
                await self.replicate_log(job)
            except Exception:
                self.mark_pending(job)
                raise
        await asyncio.sleep(_BATCH_INTERVAL_SECONDS)

    def _read_unreplicated_chunks(self, tx: Transaction, job: Job) -> list[OutputChunk]:
        log = SegmentedLog.from_path_prefix(self._job_directory.path / get_path_prefix(job))
        if not log.end:
            return []
        chunks = []
        start_offset = max(logs.get_shared_output_end(tx, job), log.end - MAX_SHARED_OUTPUT_BYTES)
        for segment in log.segments:
            for start in range(max(start_offset, segment.start), segment.end, BLOCK_BYTES):
                data = segment.read(start, min(BLOCK_BYTES, segment.end - start))
                chunks.append(OutputChunk(start, segment.get_arrival_time(start)[0], data))
        return chunks


@dataclass(frozen=True)
class _ReplicatedSegment:
    tx: Transaction
    job_id: int
    try_number: int
    start: int
    end: int
    arrived_at: float | None

    def read(self, offset: int, size: int) -> bytes:
        data = logs.read_chunk_data(self.tx, self.job_id, self.try_number, self.start)
        return data[offset - self.start :][:size]

    def get_arrival_time(self, offset: int) -> tuple[float | None, int]:
        return self.arrived_at, self.end


def open_replicated_log(tx: Transaction, job: Job, try_number: int) -> SegmentedLog:
    """Return a try's replicated log. Its offsets match the files', so a cursor is valid in every process."""
    chunks = logs.list_chunk_headers(tx, job.id, try_number)
    return SegmentedLog(
        [
            _ReplicatedSegment(tx, job.id, try_number, chunk.start, chunk.end, chunk.received_at)
            for chunk in chunks
        ]
    )
