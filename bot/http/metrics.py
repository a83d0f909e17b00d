"""Prometheus metrics. Every process reports the same values, except for its own loops."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response
lazy from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
lazy from prometheus_client.core import GaugeMetricFamily, Metric

from crewboard.bot.services import Services
from crewboard.models.core.enums import PassName, Status
from crewboard.models.jobs.records import get_job_counts
from crewboard.models.members import auth
from crewboard.models.messages import escalations, outbox
from crewboard.models.reports import status
from crewboard.models.store import Transaction
from crewboard.models.system import pass_runs
from crewboard.models.system.hosts import VERSION
from crewboard.models.system.state import is_paused
from crewboard.models.tables.jobs import JobStatus, Lane
from crewboard.models.tasks.queries import count_slices_by_status
from crewboard.scheduler import host_monitor


@dataclass(frozen=True)
class _MetricsSnapshot:
    metrics: list[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.metrics


def build_metrics_response(tx: Transaction, services: Services, token: auth.BearerToken) -> Response:
    auth.authenticate_member(tx, token)
    snapshot = _MetricsSnapshot(
        [
            *_collect_board_metrics(tx),
            *_collect_pass_metrics(tx),
            *_collect_spend_metrics(tx),
            *_collect_process_metrics(tx, services),
        ]
    )
    return Response(generate_latest(snapshot), media_type=CONTENT_TYPE_PLAIN_0_0_4)


def _collect_board_metrics(tx: Transaction) -> Iterator[Metric]:
    slice_counts_by_status = count_slices_by_status(tx, list(Status))
    job_counts = get_job_counts(tx)
    unsent_count, oldest_queued_at = outbox.get_backlog(tx)
    slice_samples = {(slice_status,): slice_counts_by_status.get(slice_status, 0) for slice_status in Status}
    job_samples = {
        (lane, job_status): job_counts.get((lane, job_status), 0) for lane in Lane for job_status in JobStatus
    }
    yield _build_labeled_gauge("slices", "Slices, by status.", ["status"], slice_samples)
    yield _build_labeled_gauge("jobs", "Jobs, by lane and status.", ["lane", "status"], job_samples)
    yield _build_gauge(
        "escalations", "Open escalations.", escalations.list_open_escalations(tx, limit=0).total
    )
    yield _build_gauge("paused", "1 while the bot is paused.", is_paused(tx))
    yield _build_gauge("outbox_messages", "Unsent messages.", unsent_count)
    oldest_age_seconds = max((tx.now - oldest_queued_at).total_seconds(), 0) if oldest_queued_at else 0
    yield _build_gauge("outbox_age_seconds", "Age of the oldest unsent message.", oldest_age_seconds)


def _collect_pass_metrics(tx: Transaction) -> Iterator[Metric]:
    delay_samples = {(name,): delay.total_seconds() for name, delay in pass_runs.get_pass_delays(tx).items()}
    latest_runs = {name: run for name in PassName if (run := pass_runs.find_latest_finished_run(tx, name))}
    end_timestamps = {
        (name,): run.finished_at.timestamp() for name, run in latest_runs.items() if run.finished_at
    }
    failure_samples = {(name,): bool(run.error) for name, run in latest_runs.items()}
    yield _build_labeled_gauge(
        "pass_lateness_seconds", "Time that the pass has been due without finishing.", ["pass"], delay_samples
    )
    yield _build_labeled_gauge(
        "pass_last_end_timestamp_seconds", "When the pass last finished.", ["pass"], end_timestamps
    )
    yield _build_labeled_gauge("pass_failed", "1 if the pass's last run failed.", ["pass"], failure_samples)


def _collect_spend_metrics(tx: Transaction) -> Iterator[Metric]:
    spend = status.get_budget_usage(tx)
    yield _build_gauge("spend_usd", "Known cost of agent runs in the last 24 hours.", spend.usd)
    yield _build_gauge("spend_cap_usd", "The 24-hour cap on cost.", spend.usd_cap)
    yield _build_gauge("agent_runs", "Agent runs in the last 24 hours.", spend.runs)
    yield _build_gauge("agent_runs_cap", "The 24-hour cap on agent runs.", spend.runs_cap)
    yield _build_gauge("agent_runs_unpriced", "Agent runs whose cost is unknown.", spend.unknown_runs)


def _collect_process_metrics(tx: Transaction, services: Services) -> Iterator[Metric]:
    host_name = services.jobs.host
    processes = host_monitor.list_processes(
        tx, services.store.database, host_name, len(services.claim_waiters)
    )
    up_samples = {(process.name,): process.running for process in processes}
    leader_samples = {(process.name,): process.is_leader for process in processes}
    loop_health = {(loop.name,): not loop.error for loop in services.supervisor.list_loop_states()}
    yield _build_labeled_gauge(
        "info", "The process that responded.", ["process", "version"], {(host_name, VERSION): 1}
    )
    yield _build_labeled_gauge(
        "process_up", "1 for each bot process that is running.", ["process"], up_samples
    )
    yield _build_labeled_gauge("process_leads", "1 for the leader process.", ["process"], leader_samples)
    yield _build_labeled_gauge(
        "loop_well", "0 for each unhealthy loop of this process.", ["loop"], loop_health
    )
    yield _build_gauge(
        "waiting_workers", "Waiting claims.", sum(process.waiting_workers for process in processes)
    )


def _build_gauge(name: str, help_text: str, value: float) -> Metric:
    return _build_labeled_gauge(name, help_text, [], {(): value})


def _build_labeled_gauge(name: str, help_text: str, labels: list[str], values: Mapping[Any, float]) -> Metric:
    family = GaugeMetricFamily(f"crewboard_{name}", help_text, labels=labels)
    for key, value in values.items():
        family.add_metric([str(part) for part in key], float(value))
    return family
