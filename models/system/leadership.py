"""Which of the bot's processes are running, and which is the leader.

A lock elects the leader, and the stored term stops a former leader from writing.
"""

import secrets
from datetime import datetime
from typing import NamedTuple

from crewboard.models.core.enums import BOT_ACTOR
from crewboard.models.core.errors import PersistenceError
from crewboard.models.core.field_types import View
from crewboard.models.jobs import orphans
from crewboard.models.jobs.records import JOB_RUNNER_TOPIC
from crewboard.models.store import Transaction
from crewboard.models.store.database import Database, SharedDatabase
from crewboard.models.system import events, hosts, state
from crewboard.models.tables.system import Host

_LEADER_KEY = "leader"


class LeaderTerm(NamedTuple):
    host: str
    key: str


class LeadershipLostError(PersistenceError):
    def __init__(self) -> None:
        super().__init__(
            "Another process is now the leader, so nothing was changed.", "The new leader continues the work."
        )


class ProcessView(View):
    name: str
    pid: int
    version: str
    started_at: datetime
    running: bool
    gone_since: datetime | None
    is_leader: bool
    waiting_workers: int
    # The settings sections that differ from those of the process that serves the request.
    differing_sections: list[str]


def is_leader(tx: Transaction, host: str) -> bool:
    term = get_current_term(tx)
    return term is not None and term.host == host


def get_current_term(tx: Transaction) -> LeaderTerm | None:
    term = state.get_system_value(tx, _LEADER_KEY)
    return LeaderTerm(*term) if term else None


def find_leader(tx: Transaction) -> Host | None:
    """Return the host that began the latest term. Its process may no longer be running."""
    term = get_current_term(tx)
    return tx.get_row(Host, name=term.host) if term else None


def get_bot_username(tx: Transaction) -> str | None:
    host = find_leader(tx)
    return host.bot_username if host else None


def begin_term(tx: Transaction, host: str) -> LeaderTerm:
    previous_term = get_current_term(tx)
    term = LeaderTerm(host, secrets.token_hex(8))
    state.set_system_value(tx, _LEADER_KEY, list(term))
    if previous_term and previous_term.host != host:
        events.record_event(tx, BOT_ACTOR, "bot:leader_changed", leader=host, was=previous_term.host)
        orphans.fail_pending_internal_jobs(tx)
    tx.notify_topics(JOB_RUNNER_TOPIC)
    return term


def list_processes(tx: Transaction, database: Database, local_host: str | None) -> list[ProcessView]:
    host_rows = hosts.list_hosts(tx)
    if isinstance(database, SharedDatabase):
        running_names = get_running_host_names(tx, database, host_rows)
    else:
        host_rows = [host for host in host_rows if host.name == local_host]
        running_names = {host.name for host in host_rows}
    local_digests = hosts.hash_shared_settings(tx.settings)

    def build_process_view(host: Host) -> ProcessView:
        if host.name not in running_names:
            return ProcessView.from_row(host, running=False, is_leader=False, differing_sections=[])
        sections = hosts.list_differing_sections(local_digests, host.settings)
        return ProcessView.from_row(
            host, running=True, is_leader=is_leader(tx, host.name), differing_sections=sections
        )

    return [build_process_view(host) for host in host_rows]


def get_running_host_names(tx: Transaction, database: SharedDatabase, host_rows: list[Host]) -> set[str]:
    return database.filter_connected_hosts(tx, [host.name for host in host_rows])


def find_process_problems(tx: Transaction, database: Database, local_host: str) -> dict[str, str]:
    """Return the problems of a board with several processes, by problem code."""
    if not database.is_shared:
        return {}
    messages = orphans.find_orphan_problems(tx)
    process_views = list_processes(tx, database, local_host)
    if not any(process.is_leader for process in process_views):
        messages["no_leader"] = "No process is the leader. One should take over within ten seconds."
    for process in process_views:
        if process.differing_sections:
            messages[f"settings_differ:{process.name}"] = (
                f"The processes {local_host} and {process.name} differ in these settings: "
                f"{', '.join(process.differing_sections)}. Make them the same, and restart the one that you change."
            )
    return messages
