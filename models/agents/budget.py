"""Agent costs and their caps.

The caps on run count and cost apply to any 24-hour window, to every role, and to successful runs too. A run that
reported no cost counts as unknown, never as free.
"""

from collections import defaultdict
from collections.abc import Sequence
from datetime import date, datetime, time, timedelta

from sqlalchemy import bindparam, select

from crewboard.models.agents import registry
from crewboard.models.core.enums import BOT_ACTOR, Actor
from crewboard.models.core.errors import ForbiddenError
from crewboard.models.core.field_types import View
from crewboard.models.messages import escalations
from crewboard.models.store import Statement, Transaction
from crewboard.models.system import events
from crewboard.models.system.state import get_system_timestamp, set_system_value
from crewboard.models.tables.agents import AGENT_RUN, AgentRun
from crewboard.models.tables.messages import EscalationCause

BUDGET_WINDOW = timedelta(hours=24)
WAIT_OPTION = "Wait for it"
RENEW_BUDGET_OPTION = "Allow as much again"

_ESCALATION_SUBJECT = "budget"
_RENEWED_AT_KEY = "budget_renewed"
_ESCALATED_AT_KEY = "budget_escalated"
# Dollar amounts are summed as floats.
_FLOAT_TOLERANCE = 1e-9

_RUNS_SINCE = Statement[AgentRun](
    select(AGENT_RUN).where(AGENT_RUN.c.started_at > bindparam("since")).order_by(AGENT_RUN.c.started_at)
)


class CostSummary(View):
    runs: int
    # The sum of the known costs.
    usd: float
    unknown_runs: int


class DailyCostSummary(CostSummary):
    day: date


def list_runs_since(tx: Transaction, since: datetime) -> list[AgentRun]:
    return tx.fetch_rows(_RUNS_SINCE, since=since)


def summarize_costs(runs: Sequence[AgentRun]) -> CostSummary:
    started_runs = [run for run in runs if run.job_id]
    return CostSummary(
        runs=len(started_runs),
        usd=round(sum(run.cost_usd or 0 for run in started_runs), 6),
        unknown_runs=sum(run.cost_usd is None and run.ended_at is not None for run in started_runs),
    )


def list_daily_costs(tx: Transaction, day_count: int) -> list[DailyCostSummary]:
    """Return the costs of the last `day_count` days in the user's timezone, oldest first, including today."""
    zone = tx.settings.timezone
    today = tx.now.astimezone(zone).date()
    dates = [today - timedelta(days=days_ago) for days_ago in reversed(range(day_count))]
    runs_by_day: dict[date, list[AgentRun]] = defaultdict(list)
    for run in list_runs_since(tx, datetime.combine(dates[0], time.min, zone)):
        runs_by_day[run.started_at.astimezone(zone).date()].append(run)
    return [DailyCostSummary(day=day, **dict(summarize_costs(runs_by_day[day]))) for day in dates]


def get_run_reservation(tx: Transaction) -> float:
    """Return the maximum cost of one run, which is reserved when the run starts."""
    return min(tx.settings.budget.usd_per_run, tx.settings.budget.usd_per_day)


def list_counted_runs(tx: Transaction) -> list[AgentRun]:
    since = max(tx.now - BUDGET_WINDOW, get_system_timestamp(tx, _RENEWED_AT_KEY) or tx.now - BUDGET_WINDOW)
    # A run whose working directory could not be created never started its agent.
    return [run for run in list_runs_since(tx, since) if run.job_id or not run.ended_at]


def has_remaining_budget(tx: Transaction) -> bool:
    return _describe_exhausted_cap(tx, list_counted_runs(tx)) is None


def escalate_exhausted_budget(tx: Transaction) -> None:
    """Raise the budget escalation, at most once a day and only while no run is active.

    Call when work is blocked by the budget.
    """
    runs = list_counted_runs(tx)
    escalated_at = get_system_timestamp(tx, _ESCALATED_AT_KEY)
    exhaustion_message = _describe_exhausted_cap(tx, runs)
    if not exhaustion_message or not all(run.ended_at for run in runs):
        return
    if escalated_at and escalated_at > tx.now - BUDGET_WINDOW:
        return
    set_system_value(tx, _ESCALATED_AT_KEY, tx.now)
    text = f"{exhaustion_message} Work resumes automatically as those runs become 24 hours old."
    escalations.raise_escalation(
        tx, BOT_ACTOR, _ESCALATION_SUBJECT, EscalationCause.BUDGET, text, (WAIT_OPTION, RENEW_BUDGET_OPTION)
    )


def withdraw_budget_escalation(tx: Transaction) -> None:
    escalations.withdraw_escalation(tx, BOT_ACTOR, _ESCALATION_SUBJECT)


def handle_budget_answer(tx: Transaction, actor: Actor, answer: str) -> None:
    if answer != RENEW_BUDGET_OPTION:
        return
    if actor.is_agent:
        raise ForbiddenError(
            "Only a person can let the agents spend more.", "Leave this escalation for them."
        )
    set_system_value(tx, _RENEWED_AT_KEY, tx.now)
    set_system_value(tx, _ESCALATED_AT_KEY, None)
    events.record_event(tx, actor, "agent:budget_renewed")
    tx.notify_topics(registry.AGENTS_TOPIC)


def _describe_exhausted_cap(tx: Transaction, runs: list[AgentRun]) -> str | None:
    caps = tx.settings.budget
    charged_usd = sum(run.charged_usd for run in runs)
    if len(runs) >= caps.agent_runs_per_day:
        return f"The agents have reached their cap of {caps.agent_runs_per_day} runs in 24 hours."
    if charged_usd + get_run_reservation(tx) > caps.usd_per_day + _FLOAT_TOLERANCE:
        return (
            f"The agents have used ${charged_usd:.2f} of their ${caps.usd_per_day:.2f} for 24 hours, "
            f"and another run may cost ${get_run_reservation(tx):.2f}."
        )
    return None
