"""Read a job's log as text: consecutive tries, with gap markers and optional timestamps."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple, Protocol

from crewboard.models.jobs import logs
from crewboard.models.jobs.records import get_job
from crewboard.models.store import Store, Transaction
from crewboard.models.tables.jobs import LANES_WITHOUT_PROCESS, Job
from crewboard.scheduler.jobs.directory import JobDirectory, get_path_prefix
from crewboard.scheduler.jobs.log_replicator import open_replicated_log
from crewboard.scheduler.jobs.log_segments import LogChunk, SegmentedLog

# The maximum that is read into memory at once. It is within Telegram's file size limit.
MAX_LOG_TEXT_BYTES = 32 << 20
_CURSOR_PATTERN = re.compile(r"([0-9]{1,9})\.([0-9]{1,18})(m?)")
_LINE_START_PATTERN = re.compile(r"(?<=\n)(?=.)", re.DOTALL)


class LogCursor(NamedTuple):
    """A position in a job's log."""

    try_number: int
    offset: int = 0
    is_mid_line: bool = False

    @classmethod
    def from_string(cls, text: object) -> LogCursor:
        if not (match := _CURSOR_PATTERN.fullmatch(str(text))):
            raise ValueError("it is not a cursor that this command returned")
        return cls(int(match[1]), int(match[2]), bool(match[3]))

    def __str__(self) -> str:
        suffix = "m" if self.is_mid_line else ""
        return f"{self.try_number}.{self.offset}{suffix}"


class _LogSource(Protocol):
    @property
    def end(self) -> int: ...

    def find_tail_offset(self, line_count: int | None, max_bytes: int | None = None) -> int: ...

    def read_chunks(self, offset: int, *, with_timestamps: bool, is_complete: bool) -> Iterator[LogChunk]: ...


class _RunLineSource:
    """The output of a run without a process. Offsets are line numbers."""

    def __init__(self, tx: Transaction, job: Job) -> None:
        self._tx = tx
        self._job = job
        self.end = logs.count_lines(tx, job.id)

    def find_tail_offset(self, line_count: int | None, max_bytes: int | None = None) -> int:
        return 0 if line_count is None else max(self.end - line_count, 0)

    def read_chunks(self, offset: int, *, with_timestamps: bool, is_complete: bool) -> Iterator[LogChunk]:
        for line in logs.list_lines_after(self._tx, self._job.id, offset):
            if missing_line_count := line.number - offset - 1:
                yield LogChunk("", None, line.number - 1, gap_description=f"{missing_line_count:,} lines")
            yield LogChunk(f"{line.text}\n", line.at.timestamp(), line.number)
            offset = line.number


@dataclass(frozen=True)
class Transcript:
    """A formatted job log. It reads files, so use it on a store thread, and load `job` before reading."""

    tx: Transaction
    job_directory: JobDirectory
    job: Job
    # The only try to show. If None, all are shown, each after the first under a heading.
    only_try: int | None = None
    timestamps: bool = False

    def find_start_cursor(
        self, tail_line_count: int | None = None, max_bytes: int | None = None
    ) -> LogCursor:
        """Return the cursor `tail_line_count` lines before the end of the last try, within `max_bytes` of the end."""
        first_try_number = self.only_try or 1
        try_number = self._last_try_number
        while True:
            source = self._open_source(try_number)
            offset = source.find_tail_offset(tail_line_count, max_bytes)
            if offset or tail_line_count is not None or try_number == first_try_number:
                return LogCursor(try_number, offset)
            if max_bytes is not None and (max_bytes := max_bytes - source.end) <= 0:
                return LogCursor(try_number)
            try_number -= 1

    def read_text(self, cursor: LogCursor, max_length: int | None = None) -> tuple[str, LogCursor]:
        """Return the text from `cursor` on, limited to about `max_length` characters, and the next cursor."""
        texts = []
        length = 0
        for text, next_cursor in self._iter_formatted_chunks(cursor):
            texts.append(text)
            cursor = next_cursor
            if max_length and (length := length + len(text)) >= max_length:
                break
        return "".join(texts), cursor

    @property
    def _last_try_number(self) -> int:
        return self.only_try or max(self.job.tries, 1)

    def _open_source(self, try_number: int) -> _LogSource:
        if self.job.lane in LANES_WITHOUT_PROCESS:
            return _RunLineSource(self.tx, self.job)
        local_log = SegmentedLog.from_path_prefix(
            self.job_directory.path / get_path_prefix(self.job, try_number)
        )
        return local_log if local_log.segments else open_replicated_log(self.tx, self.job, try_number)

    def _iter_formatted_chunks(self, cursor: LogCursor) -> Iterator[tuple[str, LogCursor]]:
        while True:
            is_complete = cursor.try_number < self.job.tries or self.job.ended_at is not None
            source = self._open_source(cursor.try_number)
            for chunk in source.read_chunks(
                cursor.offset, with_timestamps=self.timestamps, is_complete=is_complete
            ):
                text = self._format_chunk(chunk, cursor)
                cursor = LogCursor(cursor.try_number, chunk.end, not text.endswith("\n"))
                yield text, cursor
            if cursor.try_number >= self._last_try_number:
                return
            heading = _format_marker(cursor, f"try {cursor.try_number + 1}")
            cursor = LogCursor(cursor.try_number + 1)
            yield heading, cursor

    def _format_chunk(self, chunk: LogChunk, cursor: LogCursor) -> str:
        if chunk.gap_description:
            return _format_marker(cursor, f"{chunk.gap_description} left out")
        if not self.timestamps or chunk.arrived_at is None:
            return chunk.text
        timestamp = datetime.fromtimestamp(chunk.arrived_at, self.tx.settings.timezone)
        prefix = timestamp.isoformat(timespec="milliseconds") + " "
        text = _LINE_START_PATTERN.sub(prefix, chunk.text)
        return text if cursor.is_mid_line else prefix + text


class JobLogReader:
    def __init__(self, store: Store, job_directory: JobDirectory) -> None:
        self._store = store
        self._job_directory = job_directory

    async def read_tail(self, job: Job, line_count: int = 20, max_bytes: int = 2000) -> str:
        """Return the end of the latest try's output, short enough for a message."""
        text = await self._store.read(self._read_text, job.id, job.tries, line_count, max_bytes)
        return text[-max_bytes:].rstrip()

    async def read_latest_try(self, job: Job) -> str:
        """Return all retained output of the latest try."""
        return await self._store.read(self._read_text, job.id, job.tries, None, MAX_LOG_TEXT_BYTES)

    async def read_full_log(self, job_id: int, only_try: int | None, *, timestamps: bool) -> str:
        """Return the log as `job logs` shows it."""
        return await self._store.read(self._read_text, job_id, only_try, None, MAX_LOG_TEXT_BYTES, timestamps)

    def _read_text(
        self,
        tx: Transaction,
        job_id: int,
        only_try: int | None,
        line_count: int | None,
        max_bytes: int,
        timestamps: bool = False,
    ) -> str:
        transcript = Transcript(tx, self._job_directory, get_job(tx, job_id), only_try, timestamps)
        start_cursor = transcript.find_start_cursor(line_count, max_bytes)
        # Timestamps can multiply the size of a log with short lines.
        text, cursor = transcript.read_text(start_cursor, MAX_LOG_TEXT_BYTES if timestamps else None)
        if timestamps and len(text) >= MAX_LOG_TEXT_BYTES:
            return f"{text}\n--- the rest: crewboard job logs j{job_id} --after {cursor} ---\n"
        return text


def _format_marker(cursor: LogCursor, label: str) -> str:
    marker = f"--- {label} ---\n"
    return f"\n{marker}" if cursor.is_mid_line else marker
