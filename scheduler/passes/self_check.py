"""Detect failing components, and ping the heartbeat URL if there are none."""

import logging
from datetime import timedelta

import httpx

from crewboard.models.core.datetimes import format_duration
from crewboard.models.core.enums import BOT_ACTOR, PassName
from crewboard.models.messages import escalations, outbox
from crewboard.models.queues.records import list_queues, request_nudge
from crewboard.models.queues.views import find_scheduler_problems
from crewboard.models.store import Transaction
from crewboard.models.store.database import Database
from crewboard.models.system import leadership, pass_runs
from crewboard.models.system.state import get_system_value, set_system_value
from crewboard.models.tables.messages import EscalationCause
from crewboard.scheduler import host_monitor, http_client
from crewboard.scheduler.passes.context import PassContext, PassResult
from crewboard.scheduler.supervisor import LoopState

log = logging.getLogger(__name__)

_ESCALATION_SUBJECT = "health"
_ESCALATED_CODES_KEY = "escalated_health_problems"
# An error that clears sooner than this is not escalated.
_ERROR_GRACE_PERIOD = timedelta(minutes=2)
_MAX_OUTBOX_DELAY = timedelta(minutes=15)
_MAX_PASS_DURATION = timedelta(hours=2)


async def run_self_check_pass(context: PassContext) -> PassResult:
    database = context.store.database

    def read_problems(tx: Transaction) -> dict[str, str]:
        # Only the leader runs passes.
        local_host = term.host if (term := leadership.get_current_term(tx)) else ""
        return find_problems(
            tx,
            database,
            local_host,
            host_monitor.list_all_loop_states(
                tx, database, local_host, context.supervisor.list_loop_states()
            ),
        )

    problems = await context.store.read(read_problems)
    url = context.store.settings.schedule.heartbeat_url
    pinged = bool(url and not problems and await _ping_heartbeat_url(url))

    def announce_problems(tx: Transaction) -> None:
        # A nudge makes the queue loop find any missed event. If that loop is dead, the next check finds the nudge
        # unanswered.
        if any(queue.enabled_at for queue in list_queues(tx)):
            request_nudge(tx)
        open_escalation = escalations.find_open_escalation(tx, _ESCALATION_SUBJECT)
        # A member may have acknowledged the open escalation, and a new problem must not be masked by it.
        escalated_codes = set(get_system_value(tx, _ESCALATED_CODES_KEY) or ())
        if open_escalation and not (problems and problems.keys() <= escalated_codes):
            escalations.close_escalation(tx, open_escalation)
            open_escalation = None
        if problems and not open_escalation:
            set_system_value(tx, _ESCALATED_CODES_KEY, sorted(problems))
            message = "\n".join(dict.fromkeys(problems.values()))
            escalations.raise_escalation(tx, BOT_ACTOR, _ESCALATION_SUBJECT, EscalationCause.HEALTH, message)

    return PassResult({"problems": len(problems), "heartbeats_sent": int(pinged)}, announce_problems)


def find_problems(
    tx: Transaction, database: Database, local_host: str, loop_states: list[LoopState]
) -> dict[str, str]:
    """Return a message for each problem, by its code. The code stays the same while counts and durations vary."""
    problems = {
        f"loop_failing:{loop.name}": loop.error
        for loop in loop_states
        if loop.error and loop.error_since and tx.now - loop.error_since >= _ERROR_GRACE_PERIOD
    }
    pending_count, oldest = outbox.get_backlog(tx)
    if oldest and pass_runs.get_uptime_since(tx, oldest) > _MAX_OUTBOX_DELAY:
        age = format_duration(tx.now - oldest)
        problems["outbox_delayed"] = (
            f"Messages are not being sent: {pending_count} pending, the oldest for {age}."
        )
    for name in PassName:
        last_run = pass_runs.find_latest_finished_run(tx, name)
        if last_run and last_run.error and name is not PassName.SELF_CHECK:
            problems[f"pass_failed:{name}"] = f"The last {name} pass had an error: {last_run.error}"
        unfinished_run = pass_runs.find_next_unfinished_run(tx, name)
        if (
            unfinished_run
            and pass_runs.get_uptime_since(tx, unfinished_run.requested_at) > _MAX_PASS_DURATION
        ):
            age = format_duration(tx.now - unfinished_run.requested_at)
            problems[f"pass_overdue:{name}"] = f"The {name} pass has not ended after {age}."
    return (
        problems
        | find_scheduler_problems(tx, _ERROR_GRACE_PERIOD)
        | leadership.find_process_problems(tx, database, local_host)
    )


async def _ping_heartbeat_url(url: str) -> bool:
    try:
        async with (
            httpx.AsyncClient(
                timeout=10, follow_redirects=True, verify=http_client.get_ssl_context()
            ) as client,
            # Streamed, so that the response body is never read.
            client.stream("GET", url) as response,
        ):
            response.raise_for_status()
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        # The URL is a secret, and the error message would include it.
        log.warning("The heartbeat request failed (%s).", type(error).__name__)
        return False
    return True
