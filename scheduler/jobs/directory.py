"""The directory of job logs and shim status files, with one subdirectory per job.

Old jobs are deleted in two steps: the sweep discards them in the store, then each host deletes its own subdirectories.
"""

import asyncio
import fcntl
import json
import os
import secrets
import shutil
import signal
import socket
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from crewboard.models.jobs import retention
from crewboard.models.jobs.records import get_job_directory_name
from crewboard.models.store import Store
from crewboard.models.store.signals import Subscription
from crewboard.models.tables.jobs import Job, JobOutcome
from crewboard.scheduler.jobs.shim.protocol import STATUS_FILE_SUFFIX, STOP_FILE_SUFFIX, StatusEvent
from crewboard.scheduler.reconcile import start_reconcile_loop
from crewboard.scheduler.supervisor import TaskSupervisor

# How far two readings of one timestamp may differ, since the system derives them from an adjustable clock.
_CLOCK_TOLERANCE_SECONDS = 3
_DELETION_TIMEOUT_SECONDS = 10


def get_path_prefix(job: Job, try_number: int | None = None) -> str:
    """Return the path prefix of the files of try `try_number`, by default the latest."""
    return f"{get_job_directory_name(job)}/{try_number or job.tries}"


@dataclass(frozen=True)
class JobDirectory:
    path: Path

    def get_host_name(self) -> str:
        """Return this home directory's unique host name, which persists even if the system's hostname changes."""
        host_file = self.path / "host"
        if not (host_file.exists() and host_file.stat().st_size):
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            host_file.write_text(f"{socket.gethostname()}-{secrets.token_hex(2)}", encoding="utf-8")
        return host_file.read_text(encoding="utf-8")

    def is_from_this_boot(self) -> bool:
        """Return whether the recorded boot time is the current one.

        Status files are not synced to disk, so after a reboot a missing one proves nothing.
        """
        try:
            recorded_boot_time = float((self.path / "boot").read_text())
        except FileNotFoundError, ValueError:
            return False
        return abs(recorded_boot_time - psutil.boot_time()) < _CLOCK_TOLERANCE_SECONDS

    def record_boot_time(self) -> None:
        (self.path / "boot").write_text(str(psutil.boot_time()))

    def clear_boot_time(self) -> None:
        (self.path / "boot").unlink(missing_ok=True)

    def read_status(self, job: Job, try_number: int | None = None) -> tuple[StatusEvent, bool]:
        """Return the merged status of try `try_number` (default: the latest), and whether a shim supervises it."""
        status: StatusEvent = {}
        is_supervised = False
        status_path = self.path / (get_path_prefix(job, try_number) + STATUS_FILE_SUFFIX)
        with suppress(FileNotFoundError), status_path.open("rb") as file:
            # Locking an empty status file could lock out the shim that is about to claim it.
            if not os.fstat(file.fileno()).st_size:
                return status, is_supervised
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                is_supervised = True
            for line in file:
                with suppress(ValueError):
                    status |= json.loads(line)
        return status, is_supervised

    def inspect_job(self, job: Job, *, is_same_boot: bool = True) -> StatusEvent | None:
        """Return the status of the latest try, whose events may have been missed, or None if no shim has claimed it.

        A try that has lost its shim is killed, and reported as interrupted.
        """
        status, is_supervised = self.read_status(job)
        if is_supervised or "ended" in status:
            return status
        if is_same_boot and not status:
            if job.pid is None:
                return None
            # The job's directory was deleted while it ran. Its shim will still report on the pipe.
            if psutil.pid_exists(job.pid):
                return {}
        _kill_process_group(status)
        return status | {"ended": time.time(), "outcome": JobOutcome.INTERRUPTED}

    def request_stop(self, job: Job, try_number: int | None = None) -> None:
        (self.path / get_job_directory_name(job)).mkdir(mode=0o700, exist_ok=True)
        (self.path / (get_path_prefix(job, try_number) + STOP_FILE_SUFFIX)).touch()
        status, is_supervised = self.read_status(job, try_number)
        if is_supervised and "keeper" in status:
            with suppress(ProcessLookupError):
                os.kill(status["keeper"], signal.SIGUSR1)

    def delete_subdirectories(self, subdirectories: Iterable[str]) -> None:
        for subdirectory_name in subdirectories:
            shutil.rmtree(self.path / subdirectory_name, ignore_errors=True)


async def apply_job_retention(store: Store) -> dict[str, int]:
    counts = {"jobs_deleted": 0, "job_logs_deleted": 0}
    for name, expire in zip(counts, (retention.expire_jobs, retention.expire_logs), strict=True):
        while batch_count := await store.write(expire):
            counts[name] += batch_count
    if any(counts.values()):
        await wait_for_directory_deletion(store)
    return counts


def start_log_deletion_loop(
    store: Store, supervisor: TaskSupervisor, job_directory: JobDirectory, host: str | None
) -> None:
    async def delete_discarded_directories(subscription: Subscription) -> None:
        while subdirectories := await store.read(retention.list_discarded_directories, host):
            await asyncio.to_thread(job_directory.delete_subdirectories, subdirectories)
            await store.write(retention.mark_directories_deleted, subdirectories)

    start_reconcile_loop(
        supervisor, store, "job logs", [retention.LOGS_DISCARDED_TOPIC], delete_discarded_directories
    )


async def wait_for_directory_deletion(store: Store) -> None:
    """Wait up to _DELETION_TIMEOUT_SECONDS for the runner to delete discarded directories. It continues either way."""
    with store.notifier.subscribe(retention.LOGS_DELETED_TOPIC) as subscription, suppress(TimeoutError):
        async with asyncio.timeout(_DELETION_TIMEOUT_SECONDS):
            while await store.read(retention.list_discarded_directories):
                await subscription.wait()


def _kill_process_group(status: StatusEvent) -> None:
    """Kill the try's process group, unless its PID has been reused."""
    if "pid" in status:
        with suppress(psutil.Error, ProcessLookupError, PermissionError):
            created_at = psutil.Process(status["pid"]).create_time()
            if abs(created_at - status["started"]) < _CLOCK_TOLERANCE_SECONDS:
                os.killpg(status["pid"], signal.SIGKILL)
