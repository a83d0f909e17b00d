"""Requests that change a job: enqueue, retry, stop and cancel."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from crewboard.models.core.enums import Actor, Role
from crewboard.models.core.errors import (
    InvalidStatusError,
    MaxRetriesExceededError,
    ProcessRunningError,
    QueueFullError,
)
from crewboard.models.jobs import queries, records
from crewboard.models.jobs.records import JobConfig, get_job_config
from crewboard.models.members.members import require_role
from crewboard.models.store import Transaction
from crewboard.models.tables.jobs import FINISHED_JOB_STATUSES, LANES_WITHOUT_PROCESS, Job, JobStatus, Lane


def enqueue_job(
    tx: Transaction,
    actor: Actor,
    command: str,
    *,
    cwd: str | Path,
    lane: Lane = Lane.COMMAND,
    label: str | None = None,
    timeout: timedelta | None = None,
    silence_timeout: timedelta | None = None,
    task_id: int | None = None,
    attempt: int | None = None,
    env: Mapping[str, str] | None = None,
    stdin: str | Path | None = None,
    wrapper: Sequence[str] = (),
    metadata: Mapping[str, Any] | None = None,
    max_retries: int | None = None,
    notify_member: str | None = None,
) -> Job:
    """Enqueue a job that runs `wrapper + [bash, -c, command]`.

    The job starts after `tx` commits and `lane` has a free slot. `label` describes its purpose and is visible to
    every member. `silence_timeout` stops the job after that long without output. `stdin` is a string or the path of
    a file.

    A job outside the command lane requires `timeout` and is never retried. Its `env` and `stdin` are erased from
    the store once it starts, and any processes that it leaves running are killed when it ends.
    """
    require_role(actor, Role.ORCHESTRATOR, "run a command")
    if lane is Lane.COMMAND:
        job_config = get_job_config(tx)
        _check_queue_capacity(tx, job_config)
        max_retries = job_config.default_max_retries if max_retries is None else max_retries
    elif lane in LANES_WITHOUT_PROCESS or max_retries or not timeout:
        raise ValueError(
            "An internal job needs a lane with a process, a timeout and no retries; "
            f"got {lane=}, {timeout=}, {max_retries=}."
        )
    tx.notify_topics(records.JOB_RUNNER_TOPIC)
    return records.create_job(
        tx,
        actor,
        lane=lane,
        status=JobStatus.PENDING,
        command=command,
        cwd=str(cwd),
        label=label,
        timeout_seconds=timeout.total_seconds() if timeout else None,
        silence_seconds=silence_timeout.total_seconds() if silence_timeout else None,
        task_id=task_id,
        attempt=attempt,
        env=dict(env) if env else None,
        stdin_text=stdin if isinstance(stdin, str) else None,
        stdin_file=str(stdin) if isinstance(stdin, Path) else None,
        wrapper=list(wrapper) or None,
        meta=dict(metadata) if metadata else None,
        max_retries=max_retries or 0,
        notify_member=notify_member,
    )


def retry_job(
    tx: Transaction, actor: Actor, job: Job, *, reset_count: bool, notify_member: str | None = None
) -> Job:
    require_role(actor, Role.ORCHESTRATOR, "run a command")
    job_name = records.format_job_id(job.id)
    if job.lane is not Lane.COMMAND:
        suggested_command = f"`retry {job.task_id}`" if job.task_id else "`queue run`"
        raise InvalidStatusError(
            f"Job {job_name} is an internal job of the bot, and cannot be retried.",
            f"To start a new one, use {suggested_command}.",
        )
    if job.status not in (JobStatus.FAILED, JobStatus.CANCELLED):
        status_text = records.describe_job_status(job, tx.now)
        raise InvalidStatusError(
            f"Job {job_name} is {status_text}, and only a failed or cancelled job can be retried.",
            f"`job inspect {job_name}` shows more, and `job enqueue` adds a new job.",
        )
    consumes_retry = job.status is JobStatus.FAILED and not reset_count
    if consumes_retry and job.retries >= job.max_retries:
        raise MaxRetriesExceededError(
            f"Job {job_name} has no retries left: it has used {job.retries} of {job.max_retries}.",
            f"To reset the count, use `job retry {job_name} --reset-count`.",
        )
    _check_queue_capacity(tx, get_job_config(tx))
    tx.notify_topics(records.JOB_RUNNER_TOPIC)
    retries = 0 if reset_count else job.retries
    if consumes_retry:
        retries += 1
    changes = records.build_try_archive_changes(job) | {
        "stop_requested_by": None,
        "has_log": True,
        "notify_member": notify_member or job.notify_member,
    }
    return records.transition_job(tx, actor, job, JobStatus.PENDING, retries=retries, **changes)


def stop_job(tx: Transaction, actor: Actor, job_id: int) -> Job:
    """Cancel a job unless it has finished. A job with a process stays `running` until that exits.

    The request is stored first, so it survives a crash before the signal is sent.
    """
    job = records.get_job(tx, job_id)
    if job.status in FINISHED_JOB_STATUSES or job.stop_requested_by:
        return job
    if job.status is JobStatus.RUNNING and job.lane is not Lane.RUN:
        tx.notify_topics(records.JOB_RUNNER_TOPIC)
        return records.update_job(tx, job, stop_requested_by=actor.name)
    changes = {"ended_at": tx.now} if job.lane is Lane.RUN else {}
    job = records.transition_job(tx, actor, job, JobStatus.CANCELLED, stop_requested_by=actor.name, **changes)
    queries.notify_job_finished(tx, job)
    return job


def cancel_job(tx: Transaction, actor: Actor, job: Job, *, force: bool) -> Job:
    """Stop `job` at a member's request. A running job, other than a queue's run, requires `force`."""
    job_name = records.format_job_id(job.id)
    if job.status in FINISHED_JOB_STATUSES:
        raise InvalidStatusError(
            f"Job {job_name} has already finished ({job.status}), so it can't be cancelled.",
            f"`job inspect {job_name}` shows how it ended.",
        )
    if job.status is JobStatus.RUNNING and job.lane is not Lane.RUN and not force:
        raise ProcessRunningError(
            f"Job {job_name} is {records.describe_job_status(job, tx.now)}, so it can't be cancelled without force.",
            f"To terminate it, use `job cancel {job_name} --force`.",
        )
    return stop_job(tx, actor, job.id)


def stop_task_jobs(tx: Transaction, actor: Actor, task_id: int) -> list[Job]:
    return [stop_job(tx, actor, job.id) for job in list_unfinished_jobs(tx, task_id)]


def list_unfinished_jobs(tx: Transaction, task_id: int) -> list[Job]:
    return [job for job in tx.find_rows(Job, task_id=task_id) if job.status not in FINISHED_JOB_STATUSES]


def _check_queue_capacity(tx: Transaction, job_config: JobConfig) -> None:
    if records.get_job_counts(tx).get((Lane.COMMAND, JobStatus.PENDING), 0) >= job_config.max_pending:
        raise QueueFullError(
            f"The queue is full: the limit is {job_config.max_pending:,} pending jobs.",
            "Wait for some to start, or raise max_concurrency or max_pending with `job config --set KEY=VALUE`.",
        )
