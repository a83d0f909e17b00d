"""Deletion of finished jobs and their logs, on request or after their retention period."""

from collections import Counter
from collections.abc import Collection, Sequence
from datetime import datetime, timedelta

from sqlalchemy import bindparam, delete, exists, select

from crewboard.models.core.enums import Actor, Role
from crewboard.models.jobs import records
from crewboard.models.jobs.records import get_job_config
from crewboard.models.members.members import require_role
from crewboard.models.store import Statement, Transaction
from crewboard.models.system import events
from crewboard.models.tables.jobs import (
    DISCARDED_LOG,
    JOB,
    LANES_WITHOUT_PROCESS,
    DiscardedLog,
    Job,
    JobLine,
    JobStatus,
    Lane,
    SharedOutput,
)
from crewboard.models.tables.tasks import TASK

# Signalled when job directories await deletion, and after some are deleted.
LOGS_DISCARDED_TOPIC = "job_logs_discarded"
LOGS_DELETED_TOPIC = "job_logs_deleted"
_BATCH_SIZE = 500

_select_deletable_jobs = select(
    *JOB.c["id", "salt", "lane", "status", "host", "tries", "has_log", "finished_at"],
).where(
    # The jobs of an open task may still be needed for investigation.
    ~exists().where(TASK.c.id == JOB.c.task_id, TASK.c.closed_at.is_(None)),
    JOB.c.finished_at.is_not(None),
)
_SELECT_BY_STATUS_AND_LANE = Statement[Job](
    _select_deletable_jobs.where(JOB.c.status == bindparam("status"), JOB.c.lane == bindparam("lane"))
)
_SELECT_EXPIRED = Statement[Job](
    _select_deletable_jobs.where(
        JOB.c.has_log == bindparam("has_log"), JOB.c.finished_at < bindparam("cutoff")
    ).limit(_BATCH_SIZE)
)
_DELETE_JOB = Statement[None](delete(JOB).where(JOB.c.id == bindparam("job")))
_SELECT_DISCARDED = Statement[tuple[str]](select(DISCARDED_LOG.c.directory_name).limit(_BATCH_SIZE))
_SELECT_DISCARDED_ON_HOST = Statement[tuple[str]](
    select(DISCARDED_LOG.c.directory_name).where(DISCARDED_LOG.c.host == bindparam("host")).limit(_BATCH_SIZE)
)


def select_jobs_to_clean(
    tx: Transaction,
    statuses: Collection[JobStatus],
    lanes: Collection[Lane],
    before: datetime | None,
    keep_count: int,
) -> list[Job]:
    """Return the jobs to delete, most recently finished first. The latest `keep_count` matches are kept."""
    candidates = [
        job
        for lane in lanes
        for status in statuses
        for job in tx.fetch_rows(_SELECT_BY_STATUS_AND_LANE, status=status, lane=lane)
    ]
    candidates.sort(key=lambda job: (job.finished_at, job.id), reverse=True)
    return [
        job for job in candidates[keep_count:] if not before or (job.finished_at and job.finished_at < before)
    ]


def clean_jobs(tx: Transaction, actor: Actor, jobs: Sequence[Job]) -> None:
    require_role(actor, Role.ORCHESTRATOR, "delete jobs")
    delete_jobs(tx, jobs)
    events.record_event(tx, actor, "queue:cleaned", count=len(jobs))


def delete_jobs(tx: Transaction, jobs: Sequence[Job]) -> None:
    for job in jobs:
        _discard_job_directory(tx, job)
    tx.execute_many(_DELETE_JOB, ({"job": job.id} for job in jobs))
    for (lane, status), job_count in Counter((job.lane, job.status) for job in jobs).items():
        records.increment_job_counter(tx, lane, status, -job_count)
        tx.notify_topics("job")


def expire_jobs(tx: Transaction) -> int:
    """Delete one batch of the jobs older than `completed_retention_days`, and return their number."""
    cutoff = tx.now - timedelta(days=get_job_config(tx).completed_retention_days)
    expired_jobs = [
        job
        for has_log in (True, False)
        for job in tx.fetch_rows(_SELECT_EXPIRED, has_log=has_log, cutoff=cutoff)
    ]
    delete_jobs(tx, expired_jobs)
    return len(expired_jobs)


def expire_logs(tx: Transaction) -> int:
    cutoff = tx.now - timedelta(days=get_job_config(tx).log_retention_days)
    expired_jobs = tx.fetch_rows(_SELECT_EXPIRED, has_log=True, cutoff=cutoff)
    for job in expired_jobs:
        _discard_job_directory(tx, job)
        tx.delete_rows(JobLine, job_id=job.id)
        tx.delete_rows(SharedOutput, job_id=job.id)
        # A new salt gives a new directory, so a retry never writes to the one that is being deleted.
        records.update_job(tx, job, has_log=False, salt=records.generate_salt())
    return len(expired_jobs)


def list_discarded_directories(tx: Transaction, host: str | None = None) -> list[str]:
    """Return one batch of the names of the job directories that await deletion."""
    if host:
        return tx.fetch_column(_SELECT_DISCARDED_ON_HOST, host=host)
    return tx.fetch_column(_SELECT_DISCARDED)


def mark_directories_deleted(tx: Transaction, directory_names: Sequence[str]) -> None:
    for directory_name in directory_names:
        tx.delete_rows(DiscardedLog, directory_name=directory_name)
    tx.notify_topics(LOGS_DELETED_TOPIC)


def _discard_job_directory(tx: Transaction, job: Job) -> None:
    if job.has_log and job.tries and job.lane not in LANES_WITHOUT_PROCESS:
        tx.insert_row(DiscardedLog, directory_name=records.get_job_directory_name(job), host=job.host)
        tx.notify_topics(LOGS_DISCARDED_TOPIC)
