"""Write a size-limited log that retains its head and its tail.

`1.log` holds the first half of the limit. The rest goes to segments named after their output offset, such as
`1.log+10485760`, of which the oldest are deleted. Each segment has a `.times` file of arrival times.
"""

import os
import struct
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

# An output offset, and the arrival time of the bytes from that offset on.
TIMESTAMP_ENTRY = struct.Struct("<Qd")
TIMESTAMPS_SUFFIX = ".times"
_TIMESTAMP_INTERVAL_SECONDS = 0.01
_TAIL_SEGMENT_COUNT = 4


def get_segment_path(path_prefix: str, offset: int) -> str:
    return f"{path_prefix}.log+{offset}" if offset else f"{path_prefix}.log"


def open_private_file(path: str) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)


class LogWriter:
    def __init__(self, path_prefix: str, max_bytes: int) -> None:
        self._path_prefix = path_prefix
        self._max_bytes = max_bytes
        self._offset = 0
        self._remaining_bytes = 0
        self._last_timestamp = 0.0
        self._descriptors: list[int] = []
        self._tail_paths: deque[str] = deque()

    def write(self, data: bytes) -> None:
        """Append `data`. Data that a full disk rejects becomes a gap in the log, so the job never blocks."""
        end_offset = self._offset + len(data)
        try:
            while data:
                if self._remaining_bytes <= 0:
                    self._start_segment()
                self._write_timestamp()
                written = os.write(self._descriptors[0], data[: max(self._remaining_bytes, 1)])
                data = data[written:]
                self._offset += written
                self._remaining_bytes -= written
        except OSError:
            self._offset = end_offset
            self._remaining_bytes = 0

    def close(self) -> None:
        while self._descriptors:
            with suppress(OSError):
                os.close(self._descriptors.pop())

    def _start_segment(self) -> None:
        self.close()
        path = get_segment_path(self._path_prefix, self._offset)
        if self._offset:
            self._tail_paths.append(path)
        if len(self._tail_paths) > _TAIL_SEGMENT_COUNT:
            oldest = self._tail_paths.popleft()
            for name in (oldest, oldest + TIMESTAMPS_SUFFIX):
                Path(name).unlink(missing_ok=True)
        for name in (path, path + TIMESTAMPS_SUFFIX):
            self._descriptors.append(open_private_file(name))
        self._remaining_bytes = self._max_bytes // 2 // (_TAIL_SEGMENT_COUNT if self._offset else 1)
        self._last_timestamp = 0

    def _write_timestamp(self) -> None:
        if abs((now := time.time()) - self._last_timestamp) >= _TIMESTAMP_INTERVAL_SECONDS:
            self._remaining_bytes -= os.write(self._descriptors[1], TIMESTAMP_ENTRY.pack(self._offset, now))
            self._last_timestamp = now
