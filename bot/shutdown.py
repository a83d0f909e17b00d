"""Shut down on SIGINT or SIGTERM, and interrupt the waits that are in progress."""

import asyncio
import logging
import os
import signal
import threading
from collections.abc import Awaitable, Callable, Mapping

log = logging.getLogger(__name__)

_SHUTDOWN_TIMEOUT_SECONDS = 30


def set_stop_signal_handler(handler: Callable[[], object]) -> None:
    """Call `handler` on SIGINT and SIGTERM, replacing any previous handler."""
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signal_number, handler)


def start_shutdown_watchdog() -> None:
    """Exit the process if shutdown takes longer than `_SHUTDOWN_TIMEOUT_SECONDS`.

    A thread blocked on an unresponsive database or disk cannot be cancelled. Exiting while it is blocked is as safe
    as SIGKILL.
    """
    timer = threading.Timer(_SHUTDOWN_TIMEOUT_SECONDS, _exit_immediately)
    timer.daemon = True
    timer.start()


async def await_unless_interrupted[R](
    awaitable: Awaitable[R], interruptions: Mapping[Awaitable[object], Exception]
) -> R:
    """Return the result of `awaitable`.

    If a key of `interruptions` completes first, cancel `awaitable` and raise that key's exception.
    """
    main_task = asyncio.ensure_future(awaitable)
    errors = {asyncio.ensure_future(trigger): error for trigger, error in interruptions.items()}
    tasks: list[asyncio.Future[object] | asyncio.Future[R]] = [main_task, *errors]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        if main_task.done():
            return main_task.result()
        raise next(error for trigger, error in errors.items() if trigger.done())
    finally:
        for task in tasks:
            task.cancel()


def _exit_immediately() -> None:
    log.error(
        "Shutdown timed out after %s seconds; exiting now. No accepted request is lost.",
        _SHUTDOWN_TIMEOUT_SECONDS,
    )
    os._exit(1)
