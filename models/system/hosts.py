"""The registry of the bot's processes, with digests of the settings that must match across them."""

import hashlib
import os
from collections.abc import Collection, Mapping
from datetime import timedelta
from importlib.metadata import version
from typing import Any

from crewboard.models.jobs import execution
from crewboard.models.settings import Settings
from crewboard.models.store import Transaction
from crewboard.models.tables.jobs import DiscardedLog
from crewboard.models.tables.members import Token
from crewboard.models.tables.system import Host

VERSION = version("crewboard")

_HOST_RETENTION = timedelta(days=7)


def hash_shared_settings(settings: Settings) -> dict[str, str]:
    """Return a digest of each section, excluding machine-specific paths, programs, keys and URLs.

    Each process applies its own copy of the settings, so the board is consistent only if these digests match.
    """
    token = settings.telegram.token
    schedule = settings.schedule
    sections = {
        "timezone": str(settings.timezone),
        # The part before the colon is the bot's public id.
        "telegram": (token and token.get_secret_value().partition(":")[0], settings.telegram.quiet_hours),
        "schedule": (schedule.enabled_passes, schedule.judge_at_once),
        "stale": dict(settings.stale),
        "budget": dict(settings.budget),
        "projects": [
            (name, project.branch, project.setup, project.check, project.tests, project.land)
            for name, project in sorted(settings.projects.items())
        ],
        "agents": [
            (name, agent.kind, sorted(agent.roles), agent.slots)
            for name, agent in sorted(settings.agents.items())
        ],
    }
    return {name: hashlib.sha256(repr(value).encode()).hexdigest()[:12] for name, value in sections.items()}


def list_differing_sections(local_digests: Mapping[str, str], remote_digests: Mapping[str, str]) -> list[str]:
    return [
        section for section, digest in local_digests.items() if remote_digests.get(section, digest) != digest
    ]


def list_hosts(tx: Transaction) -> list[Host]:
    return tx.find_rows(Host)


def register_host(tx: Transaction, name: str) -> None:
    previous_host = tx.get_row(Host, name=name)
    tx.delete_rows(Host, name=name)
    tx.insert_row(
        Host,
        name=name,
        pid=os.getpid(),
        version=VERSION,
        started_at=tx.now,
        settings=hash_shared_settings(tx.settings),
        abandoned_job_ids=previous_host.abandoned_job_ids if previous_host else [],
    )


def update_host(tx: Transaction, name: str, /, **changes: Any) -> None:
    tx.update_rows(Host, {"name": name}, **changes)


def filter_hosts_with_changed_presence(hosts: list[Host], connected_names: Collection[str]) -> list[Host]:
    """Return the `hosts` that have disconnected or reconnected since their presence was last recorded."""
    return [host for host in hosts if (host.name in connected_names) != (host.gone_since is None)]


def update_host_presence(tx: Transaction, connected_names: Collection[str]) -> None:
    for host in filter_hosts_with_changed_presence(list_hosts(tx), connected_names):
        update_host(tx, host.name, gone_since=None if host.name in connected_names else tx.now)


def delete_expired_hosts(tx: Transaction) -> None:
    hosts_with_jobs = {job.host for job in execution.list_jobs_with_process(tx)}
    for host in list_hosts(tx):
        is_expired = host.gone_since and tx.now - host.gone_since > _HOST_RETENTION
        if is_expired and host.name not in hosts_with_jobs:
            tx.delete_rows(Host, name=host.name)
            tx.delete_rows(Token, host=host.name)
            tx.delete_rows(DiscardedLog, host=host.name)
