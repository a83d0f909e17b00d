"""The state of the processes that share a PostgreSQL board.

The leader monitors which of them are running. Each publishes its own state, so that `status` gives the same result
in every process.
"""

import asyncio
from collections.abc import Callable

from crewboard.models.jobs import orphans
from crewboard.models.store import Store, Transaction
from crewboard.models.store.database import Database, SharedDatabase
from crewboard.models.system import leadership
from crewboard.models.system.hosts import (
    delete_expired_hosts,
    filter_hosts_with_changed_presence,
    list_hosts,
    update_host,
    update_host_presence,
)
from crewboard.models.system.leadership import LeaderTerm, ProcessView
from crewboard.scheduler.supervisor import LoopState, TaskSupervisor

MONITOR_LOOP_NAME = "processes"
_MONITOR_INTERVAL_SECONDS = 1
REPORT_LOOP_NAME = "reports"
_REPORT_INTERVAL_SECONDS = 1
# The publishing interval when only the loops' last success times have changed.
_REFRESH_SECONDS = 60


async def monitor_hosts(store: Store, database: SharedDatabase, term: LeaderTerm) -> None:
    def needs_reconciliation(tx: Transaction) -> bool:
        hosts = list_hosts(tx)
        # If the term has ended, the write is rejected, which ends this process's leadership.
        has_term_ended = leadership.get_current_term(tx) != term
        return has_term_ended or bool(
            filter_hosts_with_changed_presence(hosts, leadership.get_running_host_names(tx, database, hosts))
            or orphans.list_jobs_to_abandon(tx)
        )

    def reconcile_hosts(tx: Transaction) -> None:
        update_host_presence(tx, leadership.get_running_host_names(tx, database, list_hosts(tx)))
        orphans.abandon_orphaned_jobs(tx)

    await store.write(delete_expired_hosts)
    while True:
        # Sleep first: after an outage, the other processes need time to reconnect.
        await asyncio.sleep(_MONITOR_INTERVAL_SECONDS)
        if await store.read(needs_reconciliation):
            await store.write(reconcile_hosts)


async def publish_host_state(
    store: Store, supervisor: TaskSupervisor, host: str, count_waiting_workers: Callable[[], int]
) -> None:
    published_snapshot, clock = None, asyncio.get_running_loop().time
    while True:
        states, waiting_count = supervisor.list_loop_states(), count_waiting_workers()
        health_summary = [(state.name, state.error, bool(state.last_success_at)) for state in states]
        if (snapshot := (health_summary, waiting_count, clock() // _REFRESH_SECONDS)) != published_snapshot:
            serialized_states = [state.model_dump(mode="json") for state in states]
            await store.write(update_host, host, loops=serialized_states, waiting_workers=waiting_count)
            published_snapshot = snapshot
        await asyncio.sleep(_REPORT_INTERVAL_SECONDS)


def list_all_loop_states(
    tx: Transaction, database: Database, host: str, local_states: list[LoopState]
) -> list[LoopState]:
    """Return `local_states`, plus the loops that run only in another process or are unhealthy there."""
    if not database.is_shared:
        return local_states
    states, local_names = list(local_states), {state.name for state in local_states}
    processes = leadership.list_processes(tx, database, host)
    running_names = {process.name for process in processes if process.running}
    for other_host in list_hosts(tx):
        if other_host.name == host or other_host.name not in running_names:
            continue
        for state in map(LoopState.model_validate, other_host.loops):
            if state.error:
                states.append(state.model_copy(update={"error": f"At {other_host.name}: {state.error}"}))
            elif state.name not in local_names:
                states.append(state)
    return states


def list_processes(
    tx: Transaction, database: Database, host: str, local_waiting_count: int
) -> list[ProcessView]:
    def count_waiting_workers(process: ProcessView) -> int:
        if process.name == host:
            return local_waiting_count
        return process.waiting_workers if process.running else 0

    processes = leadership.list_processes(tx, database, host)
    return [
        process.model_copy(update={"waiting_workers": count_waiting_workers(process)})
        for process in processes
    ]
