import asyncio

import pytest

from crewboard.scheduler.retry import Backoff, call_with_retry

NO_DELAY = Backoff(0, 0)


def build_operation(*outcomes):
    """Return an operation that raises or returns each of `outcomes` in turn."""
    remaining = iter(outcomes)

    async def operation():
        if isinstance(outcome := next(remaining), Exception):
            raise outcome
        return outcome

    return operation


def test_delay_doubles_up_to_maximum():
    assert [Backoff(0.5, 3).get_delay(count) for count in (1, 2, 3, 4, 100_000)] == [0.5, 1, 2, 3, 3]


def test_jitter_only_shortens_delay():
    delays = {Backoff(4, 4, jitter=0.5).get_delay(1) for _ in range(50)}
    assert len(delays) > 1
    assert all(2 <= delay <= 4 for delay in delays)


def test_listed_errors_are_retried_and_counted():
    failure_counts = []
    operation = build_operation(OSError(), OSError(), "result")
    call = call_with_retry(
        operation, OSError, on_failure=lambda error, count: failure_counts.append(count), backoff=NO_DELAY
    )
    assert (asyncio.run(call), failure_counts) == ("result", [1, 2])


def test_unlisted_error_is_raised():
    with pytest.raises(KeyError):
        asyncio.run(
            call_with_retry(build_operation(OSError(), KeyError(), "result"), OSError, backoff=NO_DELAY)
        )


def test_failure_callback_can_stop_retries():
    def stop_after_second_failure(error, failure_count):
        if failure_count == 2:
            raise error

    operation = build_operation(OSError("first"), OSError("second"), "result")
    with pytest.raises(OSError, match="second"):
        asyncio.run(
            call_with_retry(operation, OSError, on_failure=stop_after_second_failure, backoff=NO_DELAY)
        )
