"""The job runner's state changes: starting jobs, and recording the result of each try."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import bindparam, func, select

from crewboard.models.core.enums import BOT_ACTOR
from crewboard.models.jobs import queries, records
from crewboard.models.jobs.records import JobConfig
from crewboard.models.store import Statement, Transaction
from crewboard.models.system.state import is_paused
from crewboard.models.tables.jobs import JOB, LANES_WITHOUT_PROCESS, Job, JobOutcome, JobStatus, Lane

_MAX_BACKOFF_SECONDS = 300

_has_running_process = (JOB.c.status == JobStatus.RUNNING, JOB.c.lane.not_in(LANES_WITHOUT_PROCESS))
_SELECT_JOBS_WITH_PROCESS = Statement[Job](select(JOB).where(*_has_running_process))
_SELECT_JOB_IDS_TO_STOP = Statement[tuple[int]](
    select(JOB.c.id).where(*_has_running_process, JOB.c.stop_requested_by.is_not(None))
)
_SELECT_NEXT_PENDING = Statement[Job](
    select(JOB)
    .where(JOB.c.status == JobStatus.PENDING, JOB.c.lane == bindparam("lane"))
    .order_by(JOB.c.id)
    .limit(bindparam("limit"))
)
_SELECT_DUE_RETRIES = Statement[Job](
    select(JOB).where(JOB.c.retry_at <= bindparam("now")).order_by(JOB.c.retry_at).limit(bindparam("limit"))
)
_SELECT_NEXT_RETRY_TIME = Statement[tuple[datetime]](
    select(func.min(JOB.c.retry_at)).where(JOB.c.retry_at > bindparam("now"))
)


@dataclass(frozen=True)
class TryResult:
    outcome: JobOutcome
    pid: int | None = None
    exit_code: int | None = None
    signal: int | None = None
    error: str | None = None
    # Near zero unless the bot was down when the process exited.
    time_since_exit: timedelta = timedelta(0)
    # The end of the job's log, for the notification.
    log_tail: str = ""


def list_jobs_with_process(tx: Transaction) -> list[Job]:
    return tx.fetch_rows(_SELECT_JOBS_WITH_PROCESS)


def list_job_ids_to_stop(tx: Transaction) -> list[int]:
    return tx.fetch_column(_SELECT_JOB_IDS_TO_STOP)


def get_next_retry_time(tx: Transaction) -> datetime | None:
    retry_at: datetime | None = tx.fetch_scalar(_SELECT_NEXT_RETRY_TIME, now=tx.now)
    return retry_at


def fill_slots(tx: Transaction, config: JobConfig, host: str) -> list[Job]:
    """Mark jobs as running until their lanes are full. The caller starts their processes after the commit."""
    job_counts = records.get_job_counts(tx)
    selected_jobs: list[Job] = []
    for lane, slot_count in config.slots_by_lane.items():
        free_slot_count = slot_count - job_counts.get((lane, JobStatus.RUNNING), 0)
        if free_slot_count > 0 and (lane, JobStatus.RETRYING) in job_counts:
            due_retries = tx.fetch_rows(_SELECT_DUE_RETRIES, now=tx.now, limit=free_slot_count)
            selected_jobs += due_retries
            free_slot_count -= len(due_retries)
        if free_slot_count > 0 and (lane, JobStatus.PENDING) in job_counts:
            selected_jobs += tx.fetch_rows(_SELECT_NEXT_PENDING, lane=lane, limit=free_slot_count)
    if selected_jobs and is_paused(tx):
        return []
    return [_start_job(tx, job, host) for job in selected_jobs]


def record_pid(tx: Transaction, job: Job, pid: int) -> None:
    if _find_running_try(tx, job):
        erased_columns = {} if job.lane is Lane.COMMAND else {"env": None, "stdin_text": None}
        records.update_job(tx, job, pid=pid, **erased_columns)


def record_try_result(tx: Transaction, started_job: Job, try_result: TryResult) -> None:
    """Record `try_result` for the try in `started_job`, unless that try has already ended."""
    if not (job := _find_running_try(tx, started_job)):
        return
    status = _get_status_after_try(job, try_result)
    changes = {
        "pid": try_result.pid or job.pid,
        "ended_at": max(tx.now - try_result.time_since_exit, job.started_at or tx.now),
        "outcome": try_result.outcome,
        "exit_code": try_result.exit_code,
        "signal": try_result.signal,
        "error": try_result.error,
    }
    if status is JobStatus.RETRYING:
        changes["retry_at"] = tx.now + timedelta(seconds=min(2**job.retries, _MAX_BACKOFF_SECONDS))
    job = records.transition_job(tx, BOT_ACTOR, job, status, **changes)
    queries.notify_job_finished(tx, job, try_result.log_tail)


def _start_job(tx: Transaction, job: Job, host: str) -> Job:
    changes: dict[str, Any] = {}
    if job.status is JobStatus.RETRYING:
        changes = records.build_try_archive_changes(job) | {"retries": job.retries + 1}
    changes |= {"tries": job.tries + 1, "host": host, "started_at": tx.now}
    return records.transition_job(tx, BOT_ACTOR, job, JobStatus.RUNNING, **changes)


def _find_running_try(tx: Transaction, job: Job) -> Job | None:
    return tx.get_row(Job, id=job.id, tries=job.tries, status=JobStatus.RUNNING)


def _get_status_after_try(job: Job, try_result: TryResult) -> JobStatus:
    # A job that exited before the stop signal reached it keeps its actual result.
    if try_result.outcome is JobOutcome.EXITED and try_result.exit_code == 0:
        return JobStatus.COMPLETED
    if job.stop_requested_by:
        return JobStatus.FAILED if try_result.outcome is JobOutcome.EXITED else JobStatus.CANCELLED
    return JobStatus.RETRYING if job.retries < job.max_retries else JobStatus.FAILED
