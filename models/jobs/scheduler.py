"""One scheduler cycle: a single commit records the tries that ended and starts the next jobs."""

from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from crewboard.models.jobs import execution
from crewboard.models.jobs.execution import TryResult
from crewboard.models.jobs.records import JobConfig, get_job_config
from crewboard.models.store import Transaction
from crewboard.models.system import leadership
from crewboard.models.tables.jobs import Job


class SchedulerCycle(NamedTuple):
    config: JobConfig
    started_jobs: list[Job]
    job_ids_to_stop: list[int]
    next_retry_at: datetime | None


def run_scheduler_cycle(
    tx: Transaction,
    pids: Iterable[tuple[Job, int]],
    try_results: Iterable[tuple[Job, TryResult]],
    host: str | None,
    is_shared: bool,
) -> SchedulerCycle:
    """Record `pids` and `try_results`, then start jobs on `host`. If `host` is None, start no jobs."""
    for job, pid in pids:
        execution.record_pid(tx, job, pid)
    for job, try_result in try_results:
        execution.record_try_result(tx, job, try_result)
    job_config = get_job_config(tx)
    # Every process supervises its own jobs to completion, but only the leader starts new ones.
    started_jobs = []
    if host is not None and (not is_shared or leadership.is_leader(tx, host)):
        started_jobs = execution.fill_slots(tx, job_config, host)
    return SchedulerCycle(
        job_config, started_jobs, execution.list_job_ids_to_stop(tx), execution.get_next_retry_time(tx)
    )
