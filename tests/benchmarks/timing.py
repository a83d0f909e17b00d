"""Timing whole processes."""

import statistics
import subprocess
import time
from collections import defaultdict


class Stopwatch:
    """Collects durations by name. Alternate the compared programs, so that load affects them equally."""

    def __init__(self):
        self._seconds = defaultdict(list)

    def time_command(self, name, command, environment):
        """Time `command`, assert that it succeeds, and return its stdout."""
        started_at = time.perf_counter()
        result = subprocess.run(
            command, env=environment, cwd=environment["HOME"], stdin=subprocess.DEVNULL, capture_output=True
        )
        self.record_duration(name, time.perf_counter() - started_at)
        assert result.returncode == 0, result
        return result.stdout.decode()

    def record_duration(self, name, seconds):
        self._seconds[name].append(seconds)

    def get_median_ms(self, name):
        """Return the median, or None if `name` has no samples, as for a skipped peer."""
        return statistics.median(self._seconds[name]) * 1000 if self._seconds[name] else None

    def get_min_ms(self, name):
        return min(self._seconds[name]) * 1000 if self._seconds[name] else None

    def get_p95_ms(self, name):
        return statistics.quantiles(self._seconds[name], n=20)[-1] * 1000 if self._seconds[name] else None
