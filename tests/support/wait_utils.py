"""Polls for a condition, so that no test depends on the machine's speed."""

import time

TIMEOUT_SECONDS = 40
# The barriers created by the current test.
ACTIVE_BARRIERS = []


def wait_until(condition, description=None, timeout=TIMEOUT_SECONDS):
    """Poll `condition` and return its first truthy value. Fail after `timeout` seconds."""
    deadline, poll_interval = time.monotonic() + timeout, 0.01
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"Timed out after {timeout} s waiting for {description or condition}.")
        time.sleep(poll_interval)
        poll_interval = min(poll_interval * 1.6, 0.1)
    return value
