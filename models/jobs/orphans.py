"""Orphaned jobs: running jobs whose bot process is gone. Only that process can determine their result.

The bot's internal jobs are abandoned after `stale.process`, so that the work continues elsewhere. A member's
command may still be running, so it is left unchanged until its process returns or a member cancels it.
"""

from collections import defaultdict
from datetime import timedelta

from crewboard.models.core.datetimes import format_duration
from crewboard.models.core.enums import BOT_ACTOR
from crewboard.models.jobs import execution, records
from crewboard.models.jobs.execution import TryResult
from crewboard.models.jobs.records import format_job_id
from crewboard.models.store import Transaction
from crewboard.models.system import pass_runs
from crewboard.models.system.hosts import list_hosts, update_host
from crewboard.models.tables.jobs import Job, JobOutcome, JobStatus, Lane
from crewboard.models.tables.system import Host


def list_jobs_to_abandon(tx: Transaction) -> list[Job]:
    return [
        job
        for job, downtime in _list_orphaned_jobs(tx)
        if job.stop_requested_by or (job.lane is not Lane.COMMAND and downtime >= tx.settings.stale.process)
    ]


def abandon_orphaned_jobs(tx: Transaction) -> None:
    for job in list_jobs_to_abandon(tx):
        try_result = TryResult(JobOutcome.INTERRUPTED, error=f"The process {job.host} was lost.")
        execution.record_try_result(tx, job, try_result)
        if host := tx.get_row(Host, name=job.host):
            update_host(tx, host.name, abandoned_job_ids=[*host.abandoned_job_ids, job.id])


def fail_pending_internal_jobs(tx: Transaction) -> None:
    """Fail the bot's pending internal jobs after a change of leader.

    They refer to the previous leader's directories, and their sandbox would hide its home directory instead of the
    new leader's.
    """
    changes = {"outcome": JobOutcome.COULD_NOT_START, "error": "another process became the leader"}
    for lane in (Lane.AGENT, Lane.CHECK, Lane.LANDING):
        for job in tx.find_rows(Job, status=JobStatus.PENDING, lane=lane):
            records.transition_job(tx, BOT_ACTOR, job, JobStatus.FAILED, **changes)


def list_abandoned_job_ids(tx: Transaction, host: str) -> list[int]:
    host_row = tx.get_row(Host, name=host)
    return host_row.abandoned_job_ids if host_row else []


def clear_abandoned_jobs(tx: Transaction, host: str, job_ids: list[int]) -> None:
    remaining_ids = [job_id for job_id in list_abandoned_job_ids(tx, host) if job_id not in job_ids]
    update_host(tx, host, abandoned_job_ids=remaining_ids)


def find_orphan_problems(tx: Transaction) -> dict[str, str]:
    job_names_by_host: dict[str | None, list[str]] = defaultdict(list)
    for job, downtime in _list_orphaned_jobs(tx):
        if job.lane is Lane.COMMAND and downtime >= tx.settings.stale.process:
            job_names_by_host[job.host].append(format_job_id(job.id))
    timeout_text = format_duration(tx.settings.stale.process)
    return {
        f"orphaned_jobs:{host}": (
            f"The process {host} has been disconnected for over {timeout_text}, and only it has the result of "
            f"{', '.join(job_names)}. Restart it, or cancel each job with force."
        )
        for host, job_names in job_names_by_host.items()
    }


def _list_orphaned_jobs(tx: Transaction) -> list[tuple[Job, timedelta]]:
    """Return each orphaned job with the downtime of its process, counted only while there was a leader."""
    hosts = {host.name: host for host in list_hosts(tx)}
    orphaned_jobs = []
    for job in execution.list_jobs_with_process(tx):
        # A moved or restored board may refer to a host that never used this database.
        gone_since = hosts[job.host].gone_since if job.host in hosts else job.started_at
        if gone_since:
            orphaned_jobs.append((job, pass_runs.get_uptime_since(tx, gone_since)))
    return orphaned_jobs
