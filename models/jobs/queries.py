"""Jobs as members see them: listings, views and notifications.

The cost of a listing is independent of the number of finished jobs.
"""

from collections.abc import Collection
from datetime import datetime
from typing import Any

from sqlalchemy import bindparam, func, select

from crewboard.models.core.enums import Role
from crewboard.models.core.field_types import View
from crewboard.models.jobs import records
from crewboard.models.members import auth
from crewboard.models.messages import outbox
from crewboard.models.store import Statement, Transaction
from crewboard.models.tables.jobs import FINISHED_JOB_STATUSES, JOB, Job, JobOutcome, JobStatus, Lane
from crewboard.models.tables.members import Member

_matches_status_and_lane = (JOB.c.status == bindparam("status"), JOB.c.lane == bindparam("lane"))
_select_job_ids = select(JOB.c.id).where(*_matches_status_and_lane).limit(bindparam("limit"))
_SELECT_OLDEST_IDS = Statement[tuple[int]](_select_job_ids.order_by(JOB.c.id))
_SELECT_NEWEST_IDS = Statement[tuple[int]](_select_job_ids.order_by(JOB.c.id.desc()))
_COUNT_JOBS_AHEAD = Statement[tuple[int]](
    select(func.count()).where(*_matches_status_and_lane, JOB.c.id < bindparam("id"))
)

_STATUS_SECTIONS = ((JobStatus.RUNNING,), (JobStatus.RETRYING,), (JobStatus.PENDING,), FINISHED_JOB_STATUSES)

# The commands and output of these lanes may contain secrets. Checks and queue runs reveal only what their tasks already
# show.
_PRIVATE_LANES = (Lane.COMMAND, Lane.AGENT, Lane.REMOTE)


class JobView(View):
    id: str
    status: JobStatus
    lane: Lane
    label: str | None
    # Null if the reader is not permitted to see them.
    command: str | None
    cwd: str | None
    metadata: dict[str, Any] | None
    task_id: int | None
    attempt: int | None
    created_by: str
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    elapsed_seconds: float | None
    retries: int
    max_retries: int
    retry_at: datetime | None
    timeout_seconds: float | None
    stop_requested_by: str | None
    host: str | None
    pid: int | None
    outcome: JobOutcome | None
    exit_code: int | None
    signal: int | None
    error: str | None


def list_jobs(
    tx: Transaction, statuses: Collection[JobStatus], lanes: Collection[Lane], limit: int, offset: int = 0
) -> tuple[list[Job], int]:
    """Return a page of jobs and the total number of matches.

    Unfinished jobs come first, in execution order, then finished jobs, newest first.
    """
    job_counts = {
        (lane, status): job_count
        for (lane, status), job_count in records.get_job_counts(tx).items()
        if lane in lanes and status in statuses
    }
    ids: list[int] = []
    for section in _STATUS_SECTIONS:
        if (remaining_count := offset + limit - len(ids)) <= 0:
            break
        is_finished = section is FINISHED_JOB_STATUSES
        statement = _SELECT_NEWEST_IDS if is_finished else _SELECT_OLDEST_IDS
        section_ids = []
        for lane, status in job_counts:
            if status in section:
                section_ids += tx.fetch_column(statement, status=status, lane=lane, limit=remaining_count)
        ids += sorted(section_ids, reverse=is_finished)
    return [records.get_job(tx, id) for id in ids[offset : offset + limit]], sum(job_counts.values())


def get_queue_position(tx: Transaction, job: Job) -> int | None:
    """Return the 1-based position of `job` among the pending jobs of its lane, or None if not pending."""
    if job.status is not JobStatus.PENDING:
        return None
    group = {"status": job.status, "lane": job.lane}
    if tx.fetch_scalar(_SELECT_NEWEST_IDS, limit=1, **group) == job.id:
        return records.get_job_counts(tx)[job.lane, job.status]
    return int(tx.fetch_scalar(_COUNT_JOBS_AHEAD, id=job.id, **group)) + 1


def can_read_job_details(job: Job, role: Role) -> bool:
    """Return whether `role` may read the command, working directory, metadata and log of `job`."""
    return job.lane not in _PRIVATE_LANES or role.has_permissions_of(Role.ORCHESTRATOR)


def build_view_fields(tx: Transaction, job: Job, role: Role) -> dict[str, Any]:
    """Return the `JobView` fields that are computed or redacted instead of read from the row."""
    elapsed = records.get_elapsed_time(job, tx.now)
    view_fields = {
        "id": records.format_job_id(job.id),
        "metadata": job.meta or {},
        "elapsed_seconds": None if elapsed is None else round(elapsed.total_seconds(), 3),
    }
    if can_read_job_details(job, role):
        return view_fields
    return view_fields | dict.fromkeys(("command", "cwd", "metadata", "error"))


def build_job_view(tx: Transaction, job: Job, role: Role) -> JobView:
    return JobView.from_row(job, **build_view_fields(tx, job, role))


def notify_job_finished(tx: Transaction, job: Job, log_tail: str = "") -> None:
    """Send the result of `job` to the member who requested it in chat, unless that member cancelled it."""
    if not (job.notify_member and job.status in FINISHED_JOB_STATUSES):
        return
    member = tx.get_row(Member, name=job.notify_member)
    is_cancelled_by_requester = (
        job.status is JobStatus.CANCELLED and job.stop_requested_by == job.notify_member
    )
    if member and can_read_job_details(job, member.role) and not is_cancelled_by_requester:
        watch_url = auth.create_watch_url(tx, job.id, member.name)
        data = {"job": build_job_view(tx, job, member.role), "tail": log_tail, "watch_url": watch_url}
        outbox.notify_member(tx, member.name, "notices/job_ended", data)
