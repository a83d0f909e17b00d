"""Read the segment files of one try's log in constant memory."""

import codecs
import os
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from crewboard.scheduler.jobs.shim.log_writer import TIMESTAMP_ENTRY, TIMESTAMPS_SUFFIX, get_segment_path

BLOCK_BYTES = 1 << 16


@dataclass(frozen=True)
class LogChunk:
    """Text that arrived at one time. `end` is the output offset at which to continue reading."""

    text: str
    arrived_at: float | None
    end: int
    # The amount of output dropped here, such as "12 bytes". If set, `text` is empty.
    gap_description: str = ""


class LogSegment(Protocol):
    @property
    def start(self) -> int: ...

    @property
    def end(self) -> int: ...

    def read(self, offset: int, size: int) -> bytes: ...

    def get_arrival_time(self, offset: int) -> tuple[float | None, int]: ...


@dataclass(frozen=True)
class _FileSegment:
    path: Path
    start: int
    end: int

    def read(self, offset: int, size: int) -> bytes:
        """Return up to `size` bytes at `offset`, or no bytes if the shim has deleted the segment."""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            return os.pread(file.fileno(), size, offset - self.start)
        return b""

    def get_arrival_time(self, offset: int) -> tuple[float | None, int]:
        """Return the arrival time of the byte at `offset`, and the end offset of the bytes that arrived with it."""
        with suppress(FileNotFoundError), Path(f"{self.path}{TIMESTAMPS_SUFFIX}").open("rb") as file:

            def read_timestamp_entry(index: int) -> tuple[int, float]:
                entry = os.pread(file.fileno(), TIMESTAMP_ENTRY.size, index * TIMESTAMP_ENTRY.size)
                return TIMESTAMP_ENTRY.unpack(entry)

            entry_count = os.fstat(file.fileno()).st_size // TIMESTAMP_ENTRY.size
            next_index = bisect_right(
                range(entry_count), offset, key=lambda index: read_timestamp_entry(index)[0]
            )
            arrived_at = read_timestamp_entry(next_index - 1)[1] if next_index else None
            end_offset = read_timestamp_entry(next_index)[0] if next_index < entry_count else self.end
            return arrived_at, end_offset
        return None, self.end


class SegmentedLog:
    """A snapshot of a log's segments."""

    def __init__(self, segments: Sequence[LogSegment]) -> None:
        self.segments = segments

    @classmethod
    def from_path_prefix(cls, path_prefix: Path) -> SegmentedLog:
        segments = []
        offset_suffixes = (
            path.name.partition("+")[2] for path in path_prefix.parent.glob(f"{path_prefix.name}.log+*")
        )
        for start in [0, *sorted(int(offset) for offset in offset_suffixes if offset.isdigit())]:
            path = Path(get_segment_path(str(path_prefix), start))
            with suppress(FileNotFoundError):
                segments.append(_FileSegment(path, start, start + path.stat().st_size))
        return cls(segments)

    @property
    def end(self) -> int:
        return self.segments[-1].end if self.segments else 0

    def find_tail_offset(self, line_count: int | None, max_bytes: int | None = None) -> int:
        """Return the offset of the last `line_count` lines, or of the whole log, within `max_bytes` of the end."""
        min_offset = 0 if max_bytes is None else self._find_byte_tail_offset(max_bytes)
        if not line_count:
            return min_offset if line_count is None else self.end
        for segment in reversed(self.segments):
            # The log's final newline does not start a line.
            stop = min(segment.end, self.end - 1)
            while stop > (segment_min_offset := max(segment.start, min_offset)):
                start = max(stop - BLOCK_BYTES, segment_min_offset)
                block = segment.read(start, stop - start)
                if (newline_count := block.count(b"\n")) >= line_count:
                    return start + len(block.rsplit(b"\n", line_count)[0]) + 1
                line_count -= newline_count
                stop = start
        return min_offset

    def _find_byte_tail_offset(self, byte_count: int) -> int:
        for segment in reversed(self.segments):
            if segment.end - byte_count > segment.start:
                return segment.end - byte_count
            byte_count -= segment.end - segment.start
        return 0

    def read_chunks(
        self, offset: int, *, with_timestamps: bool = False, is_complete: bool = True
    ) -> Iterator[LogChunk]:
        """Yield chunks from `offset` to the end. A partial character at the end of a growing log is deferred."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        arrived_at = None
        for segment in self.segments:
            if offset < segment.start:
                decoder.reset()
                yield LogChunk(
                    "", arrived_at, segment.start, gap_description=f"{segment.start - offset:,} bytes"
                )
                offset = segment.start
            while offset < segment.end:
                arrived_at, end = segment.get_arrival_time(offset) if with_timestamps else (None, segment.end)
                if not (data := segment.read(offset, min(end, segment.end, offset + BLOCK_BYTES) - offset)):
                    break
                offset += len(data)
                text = decoder.decode(data, final=is_complete and offset == self.end)
                if text:
                    yield LogChunk(text, arrived_at, offset - len(decoder.getstate()[0]))
