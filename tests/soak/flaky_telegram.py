"""A fake Telegram server that randomly throttles, fails, drops connections and hangs."""

import threading
from collections import Counter

from tests.support.telegram.messages import ApiError
from tests.support.telegram.server import FakeTelegram

_FAILURE_RATE = 0.08
# Slightly longer than the bot's response timeout.
HANG_SECONDS = 21
_ERROR_FACTORIES = {
    "429": lambda: ApiError(429, "Too Many Requests: retry after 1", retry_after=1),
    "500": lambda: ApiError(500, "Internal Server Error"),
    "502": lambda: ApiError(502, "Bad Gateway"),
    "dropped": lambda: ApiError(None),
}


class FlakyTelegram(FakeTelegram):
    def __init__(self, random):
        super().__init__(cross_check=False)
        self.fault_counts = Counter()
        # Messages that the server accepted without the bot receiving the response.
        self.unacknowledged_count = 0
        self._random = random
        self._is_flaky = False
        self._pending_hangs = []
        self._bot_killed = threading.Event()

    def enable_faults(self):
        self._is_flaky = True

    def disable_faults(self):
        self._is_flaky = False
        self._pending_hangs.clear()
        self.notify_bot_killed()

    def schedule_hang(self, *, after_accepting):
        """Send no response to the next message until the bot times out or is killed."""
        self._pending_hangs.append(after_accepting)

    def notify_bot_killed(self):
        killed_event, self._bot_killed = self._bot_killed, threading.Event()
        killed_event.set()

    def call_method(self, token, method, params):
        with self.changed:
            fault_kind, after_accepting = self._choose_fault(method)
        if fault_kind is None:
            return super().call_method(token, method, params)
        if after_accepting:
            super().call_method(token, method, params)
        if fault_kind == "hang" and not self._bot_killed.wait(HANG_SECONDS):
            fault_kind = "timeout"
        with self.changed:
            self.fault_counts[fault_kind] += 1
            self.unacknowledged_count += after_accepting and method == "sendMessage"
        raise _ERROR_FACTORIES.get(fault_kind, _ERROR_FACTORIES["dropped"])()

    def _choose_fault(self, method):
        if method == "sendMessage" and self._pending_hangs:
            return "hang", self._pending_hangs.pop()
        if not self._is_flaky or self._random.random() > _FAILURE_RATE:
            return None, False
        fault_kind = self._random.choice(list(_ERROR_FACTORIES))
        return fault_kind, fault_kind != "429" and self._random.random() < 0.5
