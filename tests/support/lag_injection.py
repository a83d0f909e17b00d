"""A pytest plugin: `--lag-tests` and `--lag-bot` add random delays to expose ordering assumptions."""

import asyncio
import random
import threading
import time
from contextvars import ContextVar, copy_context

import httpx
import pytest

from crewboard.models.store import Store
from crewboard.scheduler.supervisor import TaskSupervisor
from tests.support import boards
from tests.support.clocked_run import run_with_manual_clock
from tests.support.telegram.server import FakeTelegram

_is_background_task = ContextVar("is_background_task", default=False)


def pytest_addoption(parser):
    parser.addoption("--lag-tests", action="store_true", help="delay each test's steps at random")
    parser.addoption("--lag-bot", action="store_true", help="delay the bot's background work at random")


@pytest.fixture(autouse=True)
def _injected_lag(request, monkeypatch):
    if request.config.getoption("lag_tests"):
        _inject_test_delays(monkeypatch)
    if request.config.getoption("lag_bot"):
        _inject_bot_delays(monkeypatch)
        monkeypatch.setattr(boards, "run_with_manual_clock", _run_with_delays)


def _generate_delays(count, choices):
    """Return `count` random delays. The sequence is finite, so that a long test does not time out."""
    return iter(random.Random().choices(choices, k=count))


def _inject_test_delays(patch):
    delays = _generate_delays(60, (0, 0.02, 0.1, 0.4))

    def wrap_with_delay(function):
        def call_with_delay(*arguments, **options):
            if threading.current_thread() is threading.main_thread():
                time.sleep(next(delays, 0))
            return function(*arguments, **options)

        return call_with_delay

    for owner, name in (
        (httpx.Client, "send"),
        (FakeTelegram, "push_update"),
        (boards.Board, "read_store"),
        (boards.Board, "write_store"),
        (boards.Board, "advance_clock"),
        (boards.ThreadBoard, "stop"),
        (boards.ProcessBoard, "stop"),
    ):
        patch.setattr(owner, name, wrap_with_delay(getattr(owner, name)))


def _inject_bot_delays(patch):
    """Delay only background work, since a slow response would delay the test equally."""
    delays, spawn = _generate_delays(2000, (*[0] * 12, 0.005, 0.02, 0.05, 0.2)), TaskSupervisor.spawn_task

    def spawn_marked(supervisor, coroutine):
        context = copy_context()
        context.run(_is_background_task.set, True)
        return context.run(spawn, supervisor, coroutine)

    async def sleep_if_background():
        if _is_background_task.get() and (seconds := next(delays, 0)):
            await asyncio.sleep(seconds)

    def wrap_with_delay(function):
        async def call_with_delay(*arguments, **options):
            await sleep_if_background()
            result = await function(*arguments, **options)
            await sleep_if_background()
            return result

        return call_with_delay

    patch.setattr(TaskSupervisor, "spawn_task", spawn_marked)
    for owner, name in ((Store, "read"), (Store, "write"), (asyncio, "to_thread")):
        patch.setattr(owner, name, wrap_with_delay(getattr(owner, name)))


def _run_with_delays(arguments):
    _inject_bot_delays(pytest.MonkeyPatch())
    return run_with_manual_clock(arguments)
