"""Topic notifications. They carry no data: subscribers read the store, so a slow one blocks nobody."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

# A throttled wait returns without delay this many times in a row, and then once per interval.
_THROTTLE_BURST_SIZE = 20
_THROTTLE_INTERVAL_SECONDS = 0.05


class Subscription:
    def __init__(self) -> None:
        self._signalled = asyncio.Event()
        self._throttled_until = 0.0

    def notify_subscriber(self) -> None:
        self._signalled.set()

    async def wait(self, timeout: float | None = None) -> bool:
        """Return True once a topic has been signalled since the last wait, or False after `timeout` seconds."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._signalled.wait()
        is_signalled = self._signalled.is_set()
        self._signalled.clear()
        return is_signalled

    async def wait_throttled(self) -> None:
        """Wait with a rate limit, so that an idle subscriber does not read after every write of a burst."""
        now = asyncio.get_running_loop().time()
        self._throttled_until = max(self._throttled_until, now) + _THROTTLE_INTERVAL_SECONDS
        delay_seconds = self._throttled_until - now - _THROTTLE_BURST_SIZE * _THROTTLE_INTERVAL_SECONDS
        if delay_seconds > 0:
            await asyncio.sleep(delay_seconds)
        await self.wait()


class TopicNotifier:
    def __init__(self) -> None:
        self._subscriptions: dict[str, set[Subscription]] = {}

    @contextmanager
    def subscribe(self, *topics: str) -> Iterator[Subscription]:
        """Subscribe to `topics`. Do so before the first read, so that no change is missed before a wait."""
        subscription = Subscription()
        for topic in topics:
            self._subscriptions.setdefault(topic, set()).add(subscription)
        try:
            yield subscription
        finally:
            for topic in set(topics):
                self._subscriptions[topic].discard(subscription)
                if not self._subscriptions[topic]:
                    del self._subscriptions[topic]

    def publish_topics(self, topics: Iterable[str]) -> None:
        for topic in topics:
            for subscription in self._subscriptions.get(topic, ()):
                subscription.notify_subscriber()

    def notify_all_subscribers(self) -> None:
        """Notify every subscriber, for when notifications may have been missed."""
        self.publish_topics(self._subscriptions)
