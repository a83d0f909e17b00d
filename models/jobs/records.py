"""The stored state of the job queue: its configuration, and each job's row, transitions and tries."""

import secrets
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any

from pydantic import ConfigDict, Field, ValidationError
from sqlalchemy import bindparam, select, update

from crewboard.models.core.datetimes import format_duration
from crewboard.models.core.enums import Actor, Role
from crewboard.models.core.errors import InvalidInputError, JobNotFoundError, format_validation_error
from crewboard.models.core.field_types import View
from crewboard.models.members.members import require_role
from crewboard.models.store import Statement, Transaction
from crewboard.models.system import events
from crewboard.models.system.state import get_system_value, set_system_value
from crewboard.models.tables.jobs import (
    FINISHED_JOB_STATUSES,
    JOB_COUNTER,
    Job,
    JobCounter,
    JobOutcome,
    JobStatus,
    Lane,
)

# Signalled when the job runner has work.
JOB_RUNNER_TOPIC = "job_runner"

_EVENT_NAMES = {JobStatus.PENDING: "enqueued", JobStatus.RUNNING: "started"}
_SELECT_COUNTERS = Statement[JobCounter](select(JOB_COUNTER))
_INCREMENT_COUNTER = Statement[None](
    update(JOB_COUNTER)
    .where(JOB_COUNTER.c.lane == bindparam("where_lane"), JOB_COUNTER.c.status == bindparam("where_status"))
    .values(job_count=JOB_COUNTER.c.job_count + bindparam("delta"))
)

MAX_RETRIES = 100
_MAX_SLOTS = 200
_DAY_MS = 86_400_000
_JOB_CONFIG_KEY = "job_config"


# One execution of a job's process, with its result.
class JobTry(View):
    number: int
    host: str | None
    pid: int | None
    started_at: datetime
    ended_at: datetime | None
    outcome: JobOutcome | None
    exit_code: int | None
    signal: int | None
    error: str | None


class JobConfig(View):
    model_config = ConfigDict(extra="forbid")

    max_concurrency: int = Field(3, ge=1, le=_MAX_SLOTS)
    promoter_interval_ms: int = Field(5000, ge=100, le=_DAY_MS)
    monitor_interval_ms: int = Field(30_000, ge=100, le=_DAY_MS)
    default_max_retries: int = Field(3, ge=0, le=MAX_RETRIES)
    log_retention_days: int = Field(7, ge=1, le=3650)
    completed_retention_days: int = Field(30, ge=1, le=3650)
    max_pending: int = Field(100_000, ge=1, le=10_000_000)
    max_log_mb: int = Field(20, ge=1, le=10_000)
    agent_slots: int = Field(16, ge=1, le=_MAX_SLOTS)
    check_slots: int = Field(3, ge=1, le=_MAX_SLOTS)
    landing_slots: int = Field(3, ge=1, le=_MAX_SLOTS)

    @property
    def slots_by_lane(self) -> dict[Lane, int]:
        return {
            Lane.COMMAND: self.max_concurrency,
            Lane.AGENT: self.agent_slots,
            Lane.CHECK: self.check_slots,
            Lane.LANDING: self.landing_slots,
        }


def format_job_id(job_id: int) -> str:
    return f"j{job_id}"


def get_job_event_type(status: JobStatus) -> str:
    """Return the type of the event that is recorded when a job enters `status`."""
    return f"job:{_EVENT_NAMES.get(status, status)}"


def get_job_directory_name(job: Job) -> str:
    return f"{format_job_id(job.id)}-{job.salt}"


def generate_salt() -> str:
    return secrets.token_hex(4)


def get_job_topic(job_id: int) -> str:
    """Return the topic signalled when the job changes. The topic "job" covers every job's status."""
    return f"job#{job_id}"


def get_job_end_topic(job_id: int) -> str:
    return f"ended#{job_id}"


def get_job_output_topic(job_id: int) -> str:
    return f"output#{job_id}"


def get_job(tx: Transaction, job_id: int) -> Job:
    if job := tx.get_row(Job, id=job_id):
        return job
    raise JobNotFoundError(f"There is no job {format_job_id(job_id)}.", "`job list --all` shows every job.")


def create_job(tx: Transaction, actor: Actor, **columns: Any) -> Job:
    job = tx.insert_row_returning(
        Job, salt=generate_salt(), created_by=actor.name, created_at=tx.now, **columns
    )
    _record_new_status(tx, actor, job)
    return job


def update_job(tx: Transaction, job: Job, **changes: Any) -> Job:
    tx.notify_topics(get_job_topic(job.id))
    return tx.update_rows_returning(Job, {"id": job.id, "status": job.status}, **changes)[0]


def transition_job(tx: Transaction, actor: Actor, job: Job, status: JobStatus, **changes: Any) -> Job:
    finished_at = changes.get("ended_at", tx.now) if status in FINISHED_JOB_STATUSES else None
    if status is JobStatus.COMPLETED or (finished_at and job.lane is not Lane.COMMAND):
        changes |= {"env": None, "stdin_text": None}
    default_changes = {"status": status, "retry_at": None, "finished_at": finished_at}
    updated_job = update_job(tx, job, **default_changes | changes)
    if finished_at:
        tx.notify_topics(get_job_end_topic(job.id))
    increment_job_counter(tx, job.lane, job.status, -1)
    _record_new_status(tx, actor, updated_job)
    return updated_job


def increment_job_counter(tx: Transaction, lane: Lane, status: JobStatus, delta: int) -> None:
    row_filter = {"where_lane": lane, "where_status": status}
    if not tx.execute_statement_returning(_INCREMENT_COUNTER, delta=delta, **row_filter):
        tx.insert_row(JobCounter, lane=lane, status=status, job_count=delta)


def get_job_counts(tx: Transaction) -> dict[tuple[Lane, JobStatus], int]:
    """Return the number of jobs by lane and status, omitting zero counts."""
    return {
        (counter.lane, counter.status): counter.job_count
        for counter in tx.fetch_rows(_SELECT_COUNTERS)
        if counter.job_count
    }


def list_tries(job: Job) -> list[JobTry]:
    earlier_tries = [JobTry.model_validate(job_try) for job_try in job.earlier_tries or ()]
    return [*earlier_tries, JobTry.from_row(job, number=job.tries)] if job.started_at else earlier_tries


def build_try_archive_changes(job: Job) -> dict[str, Any]:
    """Return the column changes that archive the latest try of `job` and clear its columns for the next."""
    cleared_columns = dict.fromkeys(name for name in JobTry.model_fields if name != "number")
    earlier_tries = [job_try.model_dump(mode="json") for job_try in list_tries(job)]
    return cleared_columns | {"earlier_tries": earlier_tries or None}


def get_elapsed_time(job: Job, now: datetime) -> timedelta | None:
    return (job.ended_at or now) - job.started_at if job.started_at else None


def describe_job_status(job: Job, now: datetime) -> str:
    if job.status is JobStatus.RUNNING and job.pid and job.started_at:
        return f"running (for {format_duration(now - job.started_at)}, PID {job.pid})"
    return job.status


def get_job_config(tx: Transaction) -> JobConfig:
    return JobConfig.model_validate(get_system_value(tx, _JOB_CONFIG_KEY) or {})


def update_job_config(
    tx: Transaction, actor: Actor, changes: Mapping[str, Any], *, reset: bool = False
) -> JobConfig:
    require_role(actor, Role.OWNER, "change a setting")
    stored_values = {} if reset else get_system_value(tx, _JOB_CONFIG_KEY) or {}
    try:
        config = JobConfig.model_validate({**stored_values, **changes})
    except ValidationError as error:
        raise InvalidInputError(
            format_validation_error(error, JobConfig, "setting"),
            "Nothing was changed. `job config` shows every setting.",
        ) from None
    set_system_value(tx, _JOB_CONFIG_KEY, config.model_dump(exclude_unset=True) or None)
    events.record_event(tx, actor, "queue:configured", **config.model_dump())
    tx.notify_topics(JOB_RUNNER_TOPIC)
    return config


def _record_new_status(tx: Transaction, actor: Actor, job: Job) -> None:
    increment_job_counter(tx, job.lane, job.status, 1)
    # Events are visible to every member and are never deleted, so they must not contain the command.
    event_data: dict[str, Any] = {
        "task": job.task_id,
        "outcome": job.outcome,
        "exit_code": job.exit_code,
        "signal": job.signal,
    }
    events.record_event(
        tx,
        actor,
        get_job_event_type(job.status),
        job_id=format_job_id(job.id),
        lane=job.lane,
        status=job.status,
        **{key: value for key, value in event_data.items() if value is not None},
    )
