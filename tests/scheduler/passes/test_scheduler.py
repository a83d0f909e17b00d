"""Each pass runs exactly once per due time."""

import asyncio
import threading
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

from crewboard.models.core.enums import PassName
from crewboard.models.core.errors import PersistenceError
from crewboard.models.system import pass_runs
from crewboard.models.tables.system import PassRun
from crewboard.scheduler.passes import scheduler
from tests.support.wait_utils import wait_until

DAILY_PASSES = ("morning", "evening", "digest")


def count_runs(board, names=DAILY_PASSES):
    rows = board.read_store(lambda tx: tx.find_rows(PassRun))
    return Counter(
        str(row.name) for row in rows if row.schedule_key and row.finished_at and row.name in names
    )


def build_expected_counts(run_count):
    return dict.fromkeys(DAILY_PASSES, run_count)


def test_first_start_runs_no_catch_up_passes(board):
    board.advance_clock("1s")
    assert count_runs(board) == {}


def test_restart_repeats_no_pass(board):
    board.advance_clock("1d")
    board.restart().advance_clock("1m")
    assert count_runs(board) == build_expected_counts(1)


def test_missed_passes_run_once_at_startup(board):
    board.stop()
    board.clock.set_time(board.clock.time + timedelta(days=5))
    board.start()
    wait_until(lambda: count_runs(board) == build_expected_counts(1))
    board.advance_clock("1s")
    assert count_runs(board, (*DAILY_PASSES, "sweep")) == build_expected_counts(1) | {"sweep": 1}


def test_manual_pass_does_not_replace_scheduled_pass(board):
    board.owner("pass", name="evening")
    board.advance_clock("10h")
    assert count_runs(board) == {"evening": 1}


def test_clock_set_backward_repeats_no_pass(board):
    board.advance_clock("1d")
    board.advance_clock(board.clock.time - timedelta(hours=3))
    board.advance_clock("3h")
    assert count_runs(board) == build_expected_counts(1)


@pytest.mark.parametrize("transition_date", ["2027-03-14", "2027-11-07"], ids=["forward", "back"])
def test_daily_pass_runs_once_across_dst_transition_and_restarts(new_board, transition_date):
    times = {"morning": "01:30", "evening": "02:00", "digest": "02:30"}
    board = new_board(start=False, timezone="America/New_York", schedule=times)
    board.clock.set_time(datetime.fromisoformat(f"{transition_date}T05:05Z").astimezone(UTC))
    board.start()
    for step in range(8):
        board.advance_clock("30m")
        if step % 2:
            board.restart()
    assert count_runs(board) == build_expected_counts(1)
    board.advance_clock("1d")
    assert count_runs(board) == build_expected_counts(2)


def test_aborted_pass_reruns_and_notifies_once(chat_board, monkeypatch):
    owner, started = chat_board.add_person("owner"), threading.Event()

    async def block_forever(context):
        started.set()
        await asyncio.Event().wait()

    with monkeypatch.context() as patch:
        patch.setitem(scheduler.PASSES, PassName.DIGEST, block_forever)
        chat_board.clock.set_time(chat_board.clock.time + timedelta(days=1))
        chat_board.owner("pass", name="sweep")
        wait_until(started.is_set)
        chat_board.stop()
    chat_board.start().advance_clock("1m")
    owner.assert_messages("nothing needs you")


@pytest.mark.slow
def test_daily_pass_runs_once_across_sigkill(new_board):
    board = new_board(process=True)
    board.owner("story", title="Shop", body="- Cart\n- Pay")
    board.clock.set_time(board.clock.time + timedelta(days=1))
    board.owner("pass", name="self-check")
    board.kill()
    board.start().advance_clock("1m")
    assert count_runs(board) == build_expected_counts(1)
    assert len(board.owner("show", id=1)["slices"]) == 2


def test_apscheduler_triggers_pass_on_system_clock(new_board, monkeypatch):
    monkeypatch.setattr(scheduler, "_TICK_INTERVAL_SECONDS", 3600)
    board = new_board(start=False, schedule={"sweep_every": "1s"})
    board.clock = lambda: datetime.now(UTC)
    board.start()
    wait_until(lambda: count_runs(board, ["sweep"])["sweep"] >= 2, "two sweeps that nobody asked for")


def test_pass_longer_than_interval_neither_overlaps_nor_accumulates(board, monkeypatch):
    started_keys, released, sweep = [], asyncio.Event(), scheduler.PASSES[PassName.SWEEP]

    async def run_slow_sweep(context):
        started_keys.append(context.run.schedule_key)
        await released.wait()
        return await sweep(context)

    async def release_sweep():
        released.set()

    monkeypatch.setitem(scheduler.PASSES, PassName.SWEEP, run_slow_sweep)
    for check_count in range(1, 7):
        board.clock.set_time(board.clock.time + timedelta(minutes=10))
        board.owner("pass", name="self-check")
        # The self-check is due with each sweep, so by now the bot has detected that the sweep is due too.
        wait_until(
            lambda check_count=check_count: (
                started_keys and count_runs(board, ["self-check"]).total() == check_count
            )
        )
    assert len(started_keys) == 1
    board.run_coroutine(release_sweep())
    board.advance_clock("1s")
    assert count_runs(board, ["sweep"]) == {"sweep": 2}


def test_store_rejects_second_run_for_same_due_time(board):
    board.write_store(lambda tx: pass_runs.request_pass(tx, PassName.DIGEST, schedule_key="noon"))
    with pytest.raises(Exception, match=r"(?i)unique"):
        board.write_store(lambda tx: pass_runs.request_pass(tx, PassName.DIGEST, schedule_key="noon"))


def test_schedule_loop_failure_does_not_interrupt_running_pass(board, monkeypatch):
    run_ids, released, sweep = [], threading.Event(), scheduler.PASSES[PassName.SWEEP]
    list_runnable_passes, failures = pass_runs.list_runnable_passes, []

    async def run_slow_sweep(context):
        run_ids.append(context.run.id)
        await asyncio.to_thread(released.wait, 30)
        return await sweep(context)

    def fail_once_during_sweep(tx):
        if run_ids and not failures:
            failures.append(PersistenceError("The store is unavailable.", "Try again."))
            raise failures[0]
        return list_runnable_passes(tx)

    monkeypatch.setitem(scheduler.PASSES, PassName.SWEEP, run_slow_sweep)
    monkeypatch.setattr(pass_runs, "list_runnable_passes", fail_once_during_sweep)
    board.clock.set_time(board.clock.time + timedelta(minutes=10))
    wait_until(lambda: board.owner("pass", name="self-check") and failures, "the schedule loop to fail")
    released.set()
    wait_until(lambda: count_runs(board, ["sweep"]), "the sweep to finish")
    assert len(run_ids) == 1
