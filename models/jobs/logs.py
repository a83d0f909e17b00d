"""Job logs that are stored in the database.

A job without a local process (a queue's run, or a remote worker's) has its whole log here, and its owner ends it.
On a shared database, the tail of every other job's log is copied here too, so that any process can serve it.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import bindparam, delete, func, select

from crewboard.models.core.enums import BOT_ACTOR, Actor
from crewboard.models.jobs import records
from crewboard.models.store import Statement, Transaction
from crewboard.models.tables.jobs import (
    JOB_LINE,
    SHARED_OUTPUT,
    Job,
    JobLine,
    JobOutcome,
    JobStatus,
    Lane,
    SharedOutput,
)

# A long log retains this many lines at its start, and as many at its end.
RETAINED_LINE_COUNT = 5000
MAX_LINE_LENGTH = 2000

_line_matches_job = JOB_LINE.c.job_id == bindparam("job")
_SELECT_LAST_LINE_NUMBER = Statement[tuple[int]](select(func.max(JOB_LINE.c.number)).where(_line_matches_job))
_SELECT_LINES_AFTER = Statement[JobLine](
    select(JOB_LINE)
    .where(_line_matches_job, JOB_LINE.c.number > bindparam("after"))
    .order_by(JOB_LINE.c.number)
)

MAX_SHARED_OUTPUT_BYTES = 1 << 20

_chunk_columns = SHARED_OUTPUT.c
_chunk_matches_try = (
    _chunk_columns.job_id == bindparam("job"),
    _chunk_columns.number == bindparam("try_number"),
)
_SELECT_END_OFFSET = Statement[tuple[int]](
    select(_chunk_columns.end).where(*_chunk_matches_try).order_by(_chunk_columns.start.desc()).limit(1)
)
_SELECT_CHUNK_HEADERS = Statement[SharedOutput](
    select(_chunk_columns.start, _chunk_columns.end, _chunk_columns.received_at)
    .where(*_chunk_matches_try)
    .order_by(_chunk_columns.start)
)
_DELETE_OLD_CHUNKS = Statement[None](
    delete(SHARED_OUTPUT).where(*_chunk_matches_try, _chunk_columns.end <= bindparam("before"))
)


class OutputChunk(NamedTuple):
    start_offset: int
    received_at: float | None
    data: bytes


def begin_run(
    tx: Transaction,
    actor: Actor,
    label: str,
    metadata: Mapping[str, Any] | None = None,
    lane: Lane = Lane.RUN,
    **columns: Any,
) -> Job:
    """Create a job in the running status.

    The owner must watch for `stop_job`, which cancels a queue's run immediately.
    """
    return records.create_job(
        tx,
        actor,
        lane=lane,
        status=JobStatus.RUNNING,
        command=label,
        label=label,
        tries=1,
        started_at=tx.now,
        meta=dict(metadata) if metadata else None,
        **columns,
    )


def append_line(tx: Transaction, job_id: int, text: str) -> None:
    """Append `text` to the log of a run. The log of a queue's run is visible to every member."""
    for line_number, line in enumerate(text.splitlines() or [""], count_lines(tx, job_id) + 1):
        tx.insert_row(JobLine, job_id=job_id, number=line_number, at=tx.now, text=line[:MAX_LINE_LENGTH])
        if line_number > 2 * RETAINED_LINE_COUNT:
            tx.delete_rows(JobLine, job_id=job_id, number=line_number - RETAINED_LINE_COUNT)
    tx.notify_topics(records.get_job_output_topic(job_id))


def finish_run(tx: Transaction, job_id: int, *, succeeded: bool, error: str | None = None) -> Job:
    """End a run unless it has already ended or been cancelled. `error` is a short reason for a failure."""
    job = records.get_job(tx, job_id)
    if job.status is not JobStatus.RUNNING:
        return job
    status = JobStatus.COMPLETED if succeeded else JobStatus.FAILED
    changes = {"outcome": JobOutcome.EXITED, "exit_code": 0 if succeeded else 1, "error": error}
    return records.transition_job(tx, BOT_ACTOR, job, status, ended_at=tx.now, **changes)


def count_lines(tx: Transaction, job_id: int) -> int:
    return tx.fetch_scalar(_SELECT_LAST_LINE_NUMBER, job=job_id) or 0


def list_lines_after(tx: Transaction, job_id: int, line_number: int) -> list[JobLine]:
    return tx.fetch_rows(_SELECT_LINES_AFTER, job=job_id, after=line_number)


def get_shared_output_end(tx: Transaction, job: Job) -> int:
    return tx.fetch_scalar(_SELECT_END_OFFSET, job=job.id, try_number=job.tries) or 0


def append_shared_output(tx: Transaction, job: Job, chunks: Sequence[OutputChunk]) -> None:
    """Append `chunks` to the latest try of `job`. Bytes already stored are skipped, so this is idempotent."""
    if not tx.get_row(Job, id=job.id, has_log=True):
        return
    end_offset = get_shared_output_end(tx, job)
    for start_offset, received_at, data in chunks:
        if new_data := data[max(end_offset - start_offset, 0) :]:
            end_offset = start_offset + len(data)
            columns = {
                "start": end_offset - len(new_data),
                "end": end_offset,
                "received_at": received_at,
                "data": new_data,
            }
            tx.insert_row(SharedOutput, job_id=job.id, number=job.tries, **columns)
    if end_offset > MAX_SHARED_OUTPUT_BYTES:
        tx.execute_statement(
            _DELETE_OLD_CHUNKS, job=job.id, try_number=job.tries, before=end_offset - MAX_SHARED_OUTPUT_BYTES
        )
    tx.notify_topics(records.get_job_output_topic(job.id))


def list_chunk_headers(tx: Transaction, job_id: int, try_number: int) -> list[SharedOutput]:
    """Return the offsets and arrival times of the chunks of a try, without their data."""
    return tx.fetch_rows(_SELECT_CHUNK_HEADERS, job=job_id, try_number=try_number)


def read_chunk_data(tx: Transaction, job_id: int, try_number: int, start_offset: int) -> bytes:
    chunk = tx.get_row(SharedOutput, job_id=job_id, number=try_number, start=start_offset)
    return chunk.data if chunk else b""
