"""Pass scheduling. One row per pass and due time ensures that each occurrence runs exactly once."""

from datetime import datetime, timedelta

from sqlalchemy import bindparam, select

from crewboard.models.core.enums import BOT_ACTOR, PassName
from crewboard.models.store import Statement, Transaction
from crewboard.models.system import events, state
from crewboard.models.tables.system import PASS_RUN, PassRun

PASS_REQUESTED_TOPIC = "pass_requested"
PASS_FINISHED_TOPIC = "pass_finished"

_FIRST_START_KEY = "first_start"
_LAST_START_KEY = "last_start"

_matches_name = PASS_RUN.c.name == bindparam("name")
_SELECT_RUN_IN_KEY_RANGE = Statement[tuple[int]](
    select(PASS_RUN.c.id)
    .where(
        _matches_name,
        PASS_RUN.c.schedule_key >= bindparam("first"),
        PASS_RUN.c.schedule_key <= bindparam("last"),
    )
    .limit(1)
)
_SELECT_NEXT_UNFINISHED = Statement[PassRun](
    select(PASS_RUN).where(_matches_name, PASS_RUN.c.finished_at.is_(None)).order_by(PASS_RUN.c.id).limit(1)
)
_SELECT_LATEST_FINISHED = Statement[PassRun](
    select(PASS_RUN)
    .where(_matches_name, PASS_RUN.c.finished_at.is_not(None))
    .order_by(PASS_RUN.c.id.desc())
    .limit(1)
)


def record_startup(tx: Transaction) -> None:
    state.set_system_value(tx, _LAST_START_KEY, tx.now)
    if state.get_system_value(tx, _FIRST_START_KEY) is None:
        state.set_system_value(tx, _FIRST_START_KEY, tx.now)


def get_uptime_since(tx: Transaction, since: datetime) -> timedelta:
    """Return the time elapsed since `since` or since the bot's last startup, whichever is later."""
    return tx.now - max(since, state.get_system_timestamp(tx, _LAST_START_KEY) or since)


def get_due_passes(tx: Transaction) -> dict[PassName, str]:
    """Return the schedule key of the latest occurrence of each pass that has not run it.

    That one run also covers any earlier missed occurrences.
    """
    zone = tx.settings.timezone
    first_start = _get_first_start_time(tx)
    schedule_keys = {}
    for name, schedule in tx.settings.schedule.enabled_passes.items():
        occurrence = schedule.get_latest_occurrence(tx.now, zone)
        horizon = schedule.get_latest_occurrence(tx.now + schedule.max_clock_rollback, zone)
        if occurrence.due_at >= first_start and not tx.fetch_first(
            _SELECT_RUN_IN_KEY_RANGE, name=name, first=occurrence.key, last=horizon.key
        ):
            schedule_keys[name] = occurrence.key
    return schedule_keys


def get_pass_delays(tx: Transaction) -> dict[PassName, timedelta]:
    """Return how long each pass has been due or running, or zero if it is neither."""
    schedules = tx.settings.schedule.enabled_passes
    due_since = dict.fromkeys(PassName, tx.now)
    for name in get_due_passes(tx):
        finished_run = find_latest_finished_run(tx, name)
        # The delay counts from the first missed occurrence, although one run covers all of them.
        last_requested_at = finished_run.requested_at if finished_run else _get_first_start_time(tx)
        due_since[name] = schedules[name].get_next_due_time(last_requested_at, tx.settings.timezone)
    for name in PassName:
        if run := find_next_unfinished_run(tx, name):
            due_since[name] = min(due_since[name], run.requested_at)
    return {name: max(tx.now - due_at, timedelta(0)) for name, due_at in due_since.items()}


def list_runnable_passes(tx: Transaction) -> list[PassName]:
    """Return the passes that are due or have an unfinished run."""
    due_passes = get_due_passes(tx)
    return [name for name in PassName if name in due_passes or find_next_unfinished_run(tx, name)]


def get_or_create_next_run(tx: Transaction, name: PassName) -> PassRun | None:
    """Return the oldest unfinished run of the pass, or else a new run if the pass is due."""
    if run := find_next_unfinished_run(tx, name):
        return run
    schedule_key = get_due_passes(tx).get(name)
    return request_pass(tx, name, schedule_key=schedule_key) if schedule_key else None


def request_pass(
    tx: Transaction, name: PassName, *, schedule_key: str | None = None, story_id: int | None = None
) -> PassRun:
    tx.notify_topics(PASS_REQUESTED_TOPIC)
    return tx.insert_row_returning(
        PassRun, name=name, schedule_key=schedule_key, story_id=story_id, requested_at=tx.now
    )


def find_next_unfinished_run(tx: Transaction, name: PassName) -> PassRun | None:
    return tx.fetch_first(_SELECT_NEXT_UNFINISHED, name=name)


def find_latest_finished_run(tx: Transaction, name: PassName) -> PassRun | None:
    return tx.fetch_first(_SELECT_LATEST_FINISHED, name=name)


def finish_pass_run(tx: Transaction, run: PassRun, counts: dict[str, int], error: str | None = None) -> None:
    tx.update_rows(PassRun, {"id": run.id}, finished_at=tx.now, counts=counts, error=error)
    if error or any(counts.values()):
        events.record_event(tx, BOT_ACTOR, "pass:finished", text=error, name=run.name, counts=counts)
    tx.notify_topics(PASS_FINISHED_TOPIC)


def _get_first_start_time(tx: Transaction) -> datetime:
    return state.get_system_timestamp(tx, _FIRST_START_KEY) or tx.now
