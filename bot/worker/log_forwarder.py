"""Forward a run's output to the bot. The full log stays on this machine, so excess output may be skipped."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from crewboard.bot.client.errors import ClientError
from crewboard.bot.worker.api_client import WorkerApiClient
from crewboard.models.agents.worker_protocol import LOG_LINE_BATCH_SIZE, LogPosition
from crewboard.models.tables.jobs import Job
from crewboard.scheduler.jobs.log_segments import BLOCK_BYTES
from crewboard.scheduler.jobs.standalone_runner import StandaloneJobRunner, get_output_topic

log = logging.getLogger(__name__)

# A position is the process's index in the run times this stride, plus an offset in its output.
_POSITION_STRIDE = 1 << 48
_MAX_BACKLOG_BYTES = 16 * BLOCK_BYTES
_RETAINED_BACKLOG_BYTES = 4 * BLOCK_BYTES
# Each request causes a write to the bot's store.
_SEND_INTERVAL_SECONDS = 0.2


class LogForwarder:
    def __init__(
        self, client: WorkerApiClient, jobs: StandaloneJobRunner, run_id: int, processes: Sequence[Job]
    ) -> None:
        self._client, self._jobs, self._run_id, self._processes = client, jobs, run_id, processes
        self._position = 0
        # An incomplete line is buffered, because a secret may continue in the next chunk.
        self._partial_line = ""
        self._is_finished = False

    @asynccontextmanager
    async def forward_output(self) -> AsyncIterator[None]:
        """Forward output while the context is active, and flush the remainder on exit."""
        task = asyncio.create_task(self._run_forward_loop())
        try:
            yield
            self._is_finished = True
            self._jobs.notifier.publish_topics([get_output_topic(self._processes[0])])
            await task
        finally:
            task.cancel()

    async def _run_forward_loop(self) -> None:
        try:
            with self._jobs.notifier.subscribe(get_output_topic(self._processes[0])) as subscription:
                while True:
                    is_last = self._is_finished
                    if await self._send_next_chunk(is_last):
                        await asyncio.sleep(0 if self._is_finished else _SEND_INTERVAL_SECONDS)
                    elif is_last:
                        return
                    else:
                        await subscription.wait()
        except ClientError as error:
            log.warning(
                "The bot rejected the log of job j%s, so forwarding stops. %s", self._processes[0].id, error
            )
        except Exception:
            # A log forwarding error must not fail the run.
            log.exception("The log of job j%s is no longer sent to the bot.", self._processes[0].id)

    async def _send_next_chunk(self, is_last: bool) -> bool:
        text, end_position = await asyncio.to_thread(self._read_next_chunk, is_last)
        has_more = end_position != self._position
        if not (has_more or (is_last and self._partial_line)):
            return False
        complete_lines, _, partial_line = (self._partial_line + text).rpartition("\n")
        if not has_more or len(partial_line) > BLOCK_BYTES:
            complete_lines, partial_line = f"{complete_lines}\n{partial_line}".removeprefix("\n"), ""
        lines = _truncate_lines(f"{complete_lines}\n".splitlines() if complete_lines or "\n" in text else [])
        # The position always advances, which lets the bot detect a duplicate request.
        if not has_more:
            end_position += 1
        response = await self._client.call_with_retry(
            "log", LogPosition, run=self._run_id, after=self._position, upto=end_position, lines=lines
        )
        # After a restart, the bot's log position is authoritative.
        self._position = response.position
        self._partial_line = partial_line if response.position == end_position else ""
        return True

    def _read_next_chunk(self, is_last: bool) -> tuple[str, int]:
        """Return the next chunk of output, and the position after it."""
        first_index, offset = divmod(self._position, _POSITION_STRIDE)
        for index, process in list(enumerate(self._processes))[first_index:]:
            output = self._jobs.open_log(process)
            if output.end - offset > _MAX_BACKLOG_BYTES:
                skip_to = output.end - _RETAINED_BACKLOG_BYTES
                marker = _format_omission_marker(f"{skip_to - offset:,} bytes")
                return marker, index * _POSITION_STRIDE + skip_to
            if chunk := next(output.read_chunks(offset, is_complete=is_last), None):
                text = _format_omission_marker(chunk.gap_description) if chunk.gap_description else chunk.text
                return text, index * _POSITION_STRIDE + chunk.end
            offset = 0
        return "", self._position


def _format_omission_marker(amount: str) -> str:
    return f"\n--- {amount} left out ---\n"


def _truncate_lines(lines: list[str]) -> list[str]:
    half, excess_count = LOG_LINE_BATCH_SIZE // 2, len(lines) - LOG_LINE_BATCH_SIZE
    if excess_count <= 0:
        return lines
    return [*lines[:half], _format_omission_marker(f"{excess_count:,} lines").strip(), *lines[-half:]]
