"""A clock that tests set manually. It is stored in a file, so a bot in another process can use it."""

import itertools
from datetime import UTC, datetime, timedelta

# A Monday, just after the digest, so that no daily pass is due soon.
START_TIME = datetime(2027, 1, 4, 9, 0, 30, tzinfo=UTC)


class ManualClock:
    def __init__(self, path):
        self.path = path
        self._read_counter = itertools.count()
        # Only the object that creates the file sets the time, so it need not read the file back.
        self._time = None
        if not path.exists():
            self.set_time(START_TIME)

    def __call__(self):
        # Each call returns one microsecond more than the last, so that timestamps are ordered.
        return self.time + timedelta(microseconds=next(self._read_counter))

    @property
    def time(self):
        return self._time or datetime.fromisoformat(self.path.read_text()).astimezone(UTC)

    def set_time(self, timestamp):
        temp_path = self.path.with_suffix(".new")
        temp_path.write_text(timestamp.isoformat())
        temp_path.replace(self.path)
        self._time = timestamp.astimezone(UTC)
