"""Operations that stream: a job's log, and events as they occur."""

import re
from collections.abc import AsyncGenerator, Sequence
from datetime import datetime
from fnmatch import fnmatchcase
from typing import Annotated, Any

from pydantic import AfterValidator, Field, PlainValidator, WithJsonSchema

from crewboard.bot.operations.framework import (
    Arg,
    Interface,
    OperationCall,
    OperationRequest,
    Params,
    Stream,
    StreamItem,
    operation,
)
from crewboard.bot.operations.job_queries import JobId, build_job_arg, get_audience_role
from crewboard.bot.operations.shared_parameters import Count
from crewboard.models.core.enums import BOT_ACTOR, Role
from crewboard.models.core.errors import ForbiddenError, InvalidInputError, format_suggestion, quote_value
from crewboard.models.core.field_types import MAX_ID, DelimitedList, TaskId, View
from crewboard.models.jobs.queries import can_read_job_details
from crewboard.models.jobs.records import (
    format_job_id,
    get_job,
    get_job_config,
    get_job_counts,
    get_job_event_type,
    get_job_output_topic,
    get_job_topic,
)
from crewboard.models.store import Transaction
from crewboard.models.system import events
from crewboard.models.tables.jobs import FINISHED_JOB_STATUSES, JobStatus, Lane
from crewboard.models.tables.system import Event
from crewboard.models.tasks.records import get_task
from crewboard.scheduler.jobs.log_reader import LogCursor, Transcript

# JSON serialization uses up to twelve times the text's size in memory, per concurrent reader.
MAX_LOG_RESPONSE_LENGTH = 2 << 20
_CHAT_LOG_LINE_COUNT = 30
_MAX_CHAT_LOG_LENGTH = 3000
_LOG_CHUNK_LENGTH = 1 << 18
_LOG_DELETED_MESSAGE = "--- the log has been deleted after log_retention_days ---\n"

LogCursorParam = Annotated[
    LogCursor, PlainValidator(LogCursor.from_string), WithJsonSchema({"type": "string"})
]

# Not stored: each stream derives this event, so a burst of changes produces only one.
_QUEUE_STATUS_EVENT_TYPE = "queue:status_changed"
_JOB_EVENT_TYPES = [get_job_event_type(status) for status in JobStatus]
_INVALID_TASK_EVENT_TYPES = ("task:enqueued", "task:started", "task:failed")
_QUEUE_EVENT_PATTERNS = ("job:*", "queue:*")
_EVENT_PATTERN = re.compile(r"\*|[a-z_]{1,30}:[a-z_]{0,30}\*?")
_EVENT_BATCH_SIZE = 500
_MAX_RECENT_EVENTS = 15


class JobLogsParams(Params):
    id: Annotated[JobId, build_job_arg("Which job's log?")]
    follow: Annotated[bool, Arg("Stream output until the job finishes", short="-f", in_tools=False)] = False
    tail: Annotated[
        Annotated[int, Field(ge=0, le=MAX_ID)] | None,
        Arg("Only the last lines", short="-n", metavar="N", tool_default=100),
    ] = None
    timestamps: Annotated[bool, Arg("Start each line with the time that it was written")] = False
    only_try: Annotated[Count | None, Arg("Only this try, counting from 1", metavar="N")] = None
    after: Annotated[
        LogCursorParam | None, Arg("Resume from the cursor of an earlier response", metavar="CURSOR")
    ] = None


class LogText(StreamItem):
    id: str
    status: JobStatus
    exit_code: int | None
    text: str

    def to_terminal_text(self) -> str:
        return self.text


class JobLog(View):
    id: str
    status: JobStatus
    exit_code: int | None
    text: str
    cursor: str
    only_try: int | None
    timestamps: bool
    # True if the log starts before `text`.
    truncated: bool


@operation(
    "job logs", "GET /api/jobs/{id}/logs", role=Role.WORKER, aliases=("job log",), tool_name="get_job_logs"
)
def get_job_logs(call: OperationCall, params: JobLogsParams) -> JobLog:
    """Read what a job has printed."""
    transcript = _open_transcript(call, params)
    tail = _CHAT_LOG_LINE_COUNT if call.chat_address and params.tail is None else params.tail
    max_length = _MAX_CHAT_LOG_LENGTH if call.chat_address else MAX_LOG_RESPONSE_LENGTH
    start = params.after or transcript.find_start_cursor(tail, max_length)
    text, cursor = transcript.read_text(start, MAX_LOG_RESPONSE_LENGTH)
    is_truncated = bool(call.chat_address) and len(text) > max_length
    return JobLog(
        **dict(_build_log_text(transcript, text[-max_length:] if is_truncated else text, cursor)),
        only_try=params.only_try,
        timestamps=params.timestamps,
        truncated=is_truncated or start != LogCursor(params.only_try or 1),
    )


@get_job_logs.register_stream_step(condition=lambda params: params.follow)
async def stream_log(request: OperationRequest[JobLogsParams, JobLog]) -> Stream[LogText]:
    params = request.params
    start, end = await request.run_read(_get_log_range, params)

    def read_next_chunk(call: OperationCall, cursor: LogCursor) -> tuple[LogText, LogCursor, bool]:
        transcript = _open_transcript(call, params)
        text, cursor = transcript.read_text(cursor, _LOG_CHUNK_LENGTH)
        job = transcript.job
        is_finished = job.status in FINISHED_JOB_STATUSES or job.tries > (params.only_try or job.tries)
        return _build_log_text(transcript, text, cursor), cursor, is_finished

    async def iter_chunks() -> AsyncGenerator[list[LogText]]:
        cursor = start
        topics = [get_job_topic(params.id), get_job_output_topic(params.id)]
        with request.services.store.notifier.subscribe(*topics) as subscription:
            while True:
                chunk, cursor, is_finished = await request.run_read(read_next_chunk, cursor)
                if chunk.text or is_finished:
                    yield [chunk]
                is_caught_up = len(chunk.text) < _LOG_CHUNK_LENGTH
                # Without `end`, a reader that is slower than the job would never finish.
                if (is_caught_up and is_finished) if params.follow else (is_caught_up or cursor >= end):
                    return
                if is_caught_up:
                    await subscription.wait()

    return Stream(str(start), iter_chunks())


def _parse_event_pattern(text: str) -> str:
    pattern = text.lower() if ":" in text or text == "*" else f"job:{text.lower()}"
    is_unknown_job_event = pattern.startswith("job:") and not any(
        fnmatchcase(event_type, pattern) for event_type in _JOB_EVENT_TYPES
    )
    if not _EVENT_PATTERN.fullmatch(pattern) or pattern in _INVALID_TASK_EVENT_TYPES or is_unknown_job_event:
        hint = format_suggestion(pattern, _JOB_EVENT_TYPES) or " Write it like job:failed or task:*"
        raise ValueError(f"{quote_value(text)} is not an event type.{hint}")
    return pattern


class WatchParams(Params):
    job: Annotated[DelimitedList[JobId], Arg("Only this job's", short="-t", metavar="ID")] = []
    task: Annotated[DelimitedList[TaskId], Arg("Only this task's, and its jobs'", metavar="ID")] = []
    events: Annotated[
        DelimitedList[Annotated[str, AfterValidator(_parse_event_pattern)]],
        Arg("Only these types, such as job:failed,task:*", short="-e", metavar="LIST"),
    ] = []
    after: Annotated[
        Annotated[int, Field(ge=0, lt=2**63)] | None, Arg("Resume after the event with this id", metavar="ID")
    ] = None


class EventItem(StreamItem):
    id: int
    at: datetime
    type: str
    actor: str
    job_id: str | None
    task_id: int | None
    text: str | None
    data: dict[str, Any]


class RecentEvents(View):
    items: list[EventItem]


@operation("job watch", "GET /api/jobs/watch", role=Role.WORKER)
def watch_jobs(call: OperationCall, params: WatchParams) -> RecentEvents:
    """Follow jobs' and queues' events as they happen.

    In chat it shows the latest few.
    """
    return _list_recent_events(call.tx, params, _QUEUE_EVENT_PATTERNS)


@watch_jobs.register_stream_step()
async def stream_job_events(request: OperationRequest[WatchParams, RecentEvents]) -> Stream[EventItem]:
    return await _open_event_stream(request, _QUEUE_EVENT_PATTERNS)


@operation("watch", "GET /api/events", role=Role.WORKER, interfaces=Interface.HTTP)
def watch_events(call: OperationCall, params: WatchParams) -> RecentEvents:
    """Follow every event as it happens: tasks', jobs' and the rest."""
    return _list_recent_events(call.tx, params, ["*"])


@watch_events.register_stream_step()
async def stream_events(request: OperationRequest[WatchParams, RecentEvents]) -> Stream[EventItem]:
    return await _open_event_stream(request, ["*"])


def _get_log_range(call: OperationCall, params: JobLogsParams) -> tuple[LogCursor, LogCursor]:
    transcript = _open_transcript(call, params)
    start = params.after or transcript.find_start_cursor(params.tail)
    return start, transcript.find_start_cursor(tail_line_count=0)


def _open_transcript(call: OperationCall, params: JobLogsParams) -> Transcript:
    job = get_job(call.tx, params.id)
    name = format_job_id(params.id)
    if not can_read_job_details(job, call.actor.role):
        raise ForbiddenError(
            f"Only an orchestrator can read the log of {name}, because it may contain secrets.",
            f"`job inspect {name}` shows its status.",
        )
    if not can_read_job_details(job, get_audience_role(call)):
        raise ForbiddenError(
            "That log may contain secrets, and everyone here could read it. Ask me in private.",
            f"There, send `job logs {name}`.",
        )
    if params.only_try and params.only_try > max(job.tries, 1):
        raise InvalidInputError(
            f"Job {name} has no try {params.only_try}.", f"`job inspect {name}` lists its tries."
        )
    return Transcript(call.tx, call.services.jobs.job_directory, job, params.only_try, params.timestamps)


def _build_log_text(transcript: Transcript, text: str, cursor: LogCursor) -> LogText:
    job = transcript.job
    return LogText.from_row(
        job, id=format_job_id(job.id), text=text if job.has_log else _LOG_DELETED_MESSAGE, cursor=str(cursor)
    )


def _list_recent_events(
    tx: Transaction, params: WatchParams, default_patterns: Sequence[str]
) -> RecentEvents:
    after = events.get_latest_event_id(tx) - _EVENT_BATCH_SIZE
    items = map(_build_event_item, events.list_events_after(tx, after, _EVENT_BATCH_SIZE))
    matching_items = [item for item in items if _matches_filters(item, params, default_patterns)]
    return RecentEvents(items=matching_items[-_MAX_RECENT_EVENTS:])


async def _open_event_stream(
    request: OperationRequest[WatchParams, RecentEvents], default_patterns: Sequence[str]
) -> Stream[EventItem]:
    params = request.params

    def read_start_position(call: OperationCall) -> tuple[int, dict[str, int] | None]:
        latest_id = events.get_latest_event_id(call.tx)
        if params.after is not None:
            if params.after < latest_id:
                return params.after, None
            return latest_id, _get_job_queue_status(call.tx)
        for job_id in params.job:
            get_job(call.tx, job_id)
        for task_id in params.task:
            get_task(call.tx, task_id)
        return latest_id, _get_job_queue_status(call.tx)

    def read_next_batch(call: OperationCall, after: int) -> tuple[list[EventItem], dict[str, int]]:
        batch = events.list_events_after(call.tx, after, _EVENT_BATCH_SIZE)
        return [_build_event_item(event) for event in batch], _get_job_queue_status(call.tx)

    async def iter_batches(after: int, sent_status: dict[str, int] | None) -> AsyncGenerator[list[EventItem]]:
        with request.services.store.notifier.subscribe(events.ANY_EVENT_TOPIC) as subscription:
            while True:
                items, status = await request.run_read(read_next_batch, after)
                is_behind = len(items) == _EVENT_BATCH_SIZE
                if items:
                    after = items[-1].id
                if not is_behind and status != sent_status:
                    sent_status = status
                    items.append(_build_queue_status_item(after, request.services.store.clock(), status))
                matching_items = [item for item in items if _matches_filters(item, params, default_patterns)]
                if matching_items:
                    yield matching_items
                if not is_behind:
                    await subscription.wait()

    start, status = await request.run_read(read_start_position)
    return Stream(str(start), iter_batches(start, status))


def _matches_filters(item: EventItem, params: WatchParams, default_patterns: Sequence[str]) -> bool:
    matches_id = item.job_id in [format_job_id(id) for id in params.job] or item.task_id in params.task
    if (params.job or params.task) and not matches_id:
        return False
    return any(fnmatchcase(item.type, pattern) for pattern in params.events or default_patterns)


def _build_event_item(event: Event) -> EventItem:
    data = event.data or {}
    task_id = data.get("task") if event.type in _JOB_EVENT_TYPES else event.task_id
    return EventItem.from_row(
        event, cursor=str(event.id), job_id=data.get("job_id"), task_id=task_id, data=data
    )


def _get_job_queue_status(tx: Transaction) -> dict[str, int]:
    job_counts = get_job_counts(tx)
    counts = {str(status): job_counts.get((Lane.COMMAND, status), 0) for status in JobStatus}
    return counts | {"max_concurrency": get_job_config(tx).max_concurrency}


def _build_queue_status_item(after: int, now: datetime, status: dict[str, int]) -> EventItem:
    """Build a queue status event, which shares the id `after` with the preceding event."""
    unset = dict.fromkeys(("job_id", "task_id", "text"))
    return EventItem(
        id=after,
        cursor=str(after),
        at=now,
        type=_QUEUE_STATUS_EVENT_TYPE,
        actor=BOT_ACTOR.name,
        data=status,
        **unset,
    )
