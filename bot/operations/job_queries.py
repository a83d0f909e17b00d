"""Read-only operations on jobs, and the job types and views that other operations reuse."""

import os
import shutil
from collections.abc import Callable, Collection, Mapping
from datetime import datetime, timedelta
from typing import Annotated, Any

from pydantic import BeforeValidator, PlainValidator, WithJsonSchema

from crewboard.bot.operations.framework import (
    Arg,
    NoParams,
    OperationCall,
    OperationRequest,
    Params,
    operation,
)
from crewboard.bot.operations.shared_parameters import MAX_CHOICES, Count, Paged, PagingParams, WaitDuration
from crewboard.models.core.enums import Role
from crewboard.models.core.errors import (
    ConflictError,
    ForbiddenError,
    InputChoice,
    JobUnsuccessfulError,
    quote_value,
)
from crewboard.models.core.field_types import (
    MAX_LIST_LENGTH,
    DelimitedList,
    Page,
    View,
    make_enum_annotations,
    make_id_parser,
)
from crewboard.models.jobs import queries
from crewboard.models.jobs.queries import JobView
from crewboard.models.jobs.records import (
    JobTry,
    format_job_id,
    get_job,
    get_job_config,
    get_job_counts,
    get_job_topic,
    list_tries,
)
from crewboard.models.members import auth
from crewboard.models.tables.jobs import (
    FINISHED_JOB_STATUSES,
    LANES_WITHOUT_PROCESS,
    UNFINISHED_JOB_STATUSES,
    Job,
    JobStatus,
    Lane,
)
from crewboard.scheduler.jobs import runner
from crewboard.scheduler.jobs.directory import get_path_prefix
from crewboard.scheduler.jobs.log_reader import Transcript
from crewboard.scheduler.jobs.shim.log_writer import get_segment_path

JobId = Annotated[int, BeforeValidator(make_id_parser("a job", "j")), WithJsonSchema({"type": "string"})]
JobStatusChoice = Annotated[JobStatus, *make_enum_annotations(JobStatus)]
LaneChoice = Annotated[Lane, *make_enum_annotations(Lane)]

_MAX_RUNNING_JOBS_SHOWN = 50
_MIN_FREE_BYTES = 10 << 20
_START_TIMEOUT = timedelta(seconds=2)
_MAX_OUTPUT_LENGTH = 64_000
# Many MCP clients time out a call after one minute.
MCP_WAIT_TIMEOUT = "45s"


def _parse_key_value_pairs(value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        value = list(value.items())
    items = value if isinstance(value, list) else [value]
    if len(items) > MAX_LIST_LENGTH:
        raise ValueError(f"it has {len(items):,} entries, and the limit is {MAX_LIST_LENGTH}")
    pairs = [item if isinstance(item, tuple) else str(item).split("=", 1) for item in items]
    if invalid_pair := next((pair for pair in pairs if len(pair) < 2), None):
        raise ValueError(f"{quote_value(invalid_pair[0])} is not written as KEY=VALUE")
    return {key.strip(): value for key, value in pairs}


# KEY=VALUE strings, or an object.
KeyValuePairs = Annotated[
    dict[str, Any],
    PlainValidator(_parse_key_value_pairs),
    WithJsonSchema({"anyOf": [{"type": "array", "items": {"type": "string"}}, {"type": "object"}]}),
]


class JobDetails(JobView):
    position: int | None
    # The names of the job's extra environment variables. Their values are never shown.
    env: list[str]
    # The log file of the latest try.
    log: str | None
    tries: list[JobTry]
    # A link that shows the job in a browser. Set in chat, and by `job wait`.
    watch_url: str | None


def get_audience_role(call: OperationCall) -> Role:
    """Return the lowest role among those who will see the response."""
    return Role.WORKER if call.chat_address and not call.chat_address.is_private else call.actor.role


def get_local_url(call: OperationCall) -> str | None:
    """Return the bot's local URL, or None for a Telegram chat, whose users cannot reach it."""
    return None if call.chat_address and not call.chat_address.is_web_chat else call.services.url


def create_watch_url(call: OperationCall, job: Job) -> str | None:
    if not queries.can_read_job_details(job, get_audience_role(call)):
        return None
    return auth.create_watch_url(call.tx, job.id, call.actor.name, get_local_url(call))


def build_job_details(call: OperationCall, job: Job, role: Role | None = None) -> JobDetails:
    role = role or get_audience_role(call)
    is_visible = queries.can_read_job_details(job, role)
    is_local = job.host == call.services.jobs.host or not call.services.store.database.is_shared
    has_log_file = (
        is_visible and is_local and job.tries and job.has_log and job.lane not in LANES_WITHOUT_PROCESS
    )
    log_path = None
    if has_log_file:
        log_path = get_segment_path(f"{call.services.jobs.job_directory.path}/{get_path_prefix(job)}", 0)
    return JobDetails.from_row(
        job,
        **queries.build_view_fields(call.tx, job, role),
        position=queries.get_queue_position(call.tx, job),
        watch_url=create_watch_url(call, job) if call.chat_address else None,
        env=sorted(job.env or ()) if is_visible else [],
        log=log_path,
        tries=[
            job_try if is_visible else job_try.model_copy(update={"error": None})
            for job_try in list_tries(job)
        ],
    )


async def wait_for_job_state(
    request: OperationRequest[Any, Any], is_final: Callable[[JobDetails], object], timeout: timedelta
) -> JobDetails:
    """Return the request's job once `is_final` accepts it or `timeout` expires. For use by wait steps."""
    job_id = request.params.id
    return await request.wait_until(
        [get_job_topic(job_id)],
        lambda call: build_job_details(call, get_job(call.tx, job_id)),
        is_final,
        timeout,
    )


def build_job_arg(
    question: str, statuses: Collection[JobStatus] = tuple(JobStatus), lanes: Collection[Lane] = tuple(Lane)
) -> Arg:
    """Return an `Arg` for a job id. If it is omitted in chat, jobs in `statuses` and `lanes` are offered."""

    def list_choices(call: OperationCall) -> list[InputChoice]:
        page_jobs, _ = queries.list_jobs(call.tx, statuses, lanes, MAX_CHOICES)
        job_views = [queries.build_job_view(call.tx, job, get_audience_role(call)) for job in page_jobs]
        return [
            InputChoice(f"{job.id} {(job.label or job.command or job.status)[:80]}", {"id": job.id})
            for job in job_views
        ]

    return Arg("The job's id, such as j12", positional=True, question=question, list_choices=list_choices)


class PersistenceStatus(View):
    path: str
    healthy: bool
    problem: str | None


class QueueStatus(View):
    """The counts cover members' commands. `lanes` also counts the bot's own jobs."""

    pending: int
    running: int
    retrying: int
    completed: int
    failed: int
    cancelled: int
    max_concurrency: int
    running_jobs: list[JobView]
    lanes: dict[Lane, dict[JobStatus, int]]
    persistence: PersistenceStatus


@operation("job status", "GET /api/jobs/status", role=Role.WORKER)
def get_job_queue_status(call: OperationCall, params: NoParams) -> QueueStatus:
    """See how many jobs wait, run and have finished."""
    tx = call.tx
    job_counts = get_job_counts(tx)
    lanes = {lane: {status: job_counts.get((lane, status), 0) for status in JobStatus} for lane in Lane}
    running, _ = queries.list_jobs(tx, [JobStatus.RUNNING], tuple(Lane), _MAX_RUNNING_JOBS_SHOWN)
    problem = _find_persistence_problem(call)
    return QueueStatus(
        **{str(status): count for status, count in lanes[Lane.COMMAND].items()},
        max_concurrency=get_job_config(tx).max_concurrency,
        running_jobs=[queries.build_job_view(tx, job, get_audience_role(call)) for job in running],
        lanes=lanes,
        persistence=PersistenceStatus(
            path=str(call.services.home.directory), healthy=not problem, problem=problem
        ),
    )


class ListJobsParams(PagingParams):
    status: Annotated[DelimitedList[JobStatusChoice], Arg("Only those with this status", short="-s")] = []
    all: Annotated[bool, Arg("Finished ones too")] = False
    lane: Annotated[DelimitedList[LaneChoice], Arg("Only those of this kind")] = []


@operation("job list", "GET /api/jobs", role=Role.WORKER, aliases=("jobs",))
def list_jobs(call: OperationCall, params: ListJobsParams) -> Paged[JobView]:
    """List the jobs that are running or waiting."""
    statuses = params.status or (tuple(JobStatus) if params.all else UNFINISHED_JOB_STATUSES)

    def read_page(limit: int, offset: int) -> Page[JobView]:
        page_jobs, total = queries.list_jobs(call.tx, statuses, params.lane or tuple(Lane), limit, offset)
        return Page[JobView](
            items=[queries.build_job_view(call.tx, job, get_audience_role(call)) for job in page_jobs],
            total=total,
        )

    return params.fetch_page(call, Paged[JobView], read_page)


class InspectJobParams(Params):
    id: Annotated[JobId, build_job_arg("Which job?")]


@operation(
    "job inspect", "GET /api/jobs/{id}", role=Role.WORKER, aliases=("job show",), tool_name="get_job_status"
)
def inspect_job(call: OperationCall, params: InspectJobParams) -> JobDetails:
    """See a job's command, timeline, tries and metadata."""
    return build_job_details(call, get_job(call.tx, params.id))


@inspect_job.register_wait_step(condition=lambda request, job: _is_starting(job))
async def wait_for_pid(
    request: OperationRequest[InspectJobParams, JobDetails], initial_result: JobDetails | None
) -> JobDetails:
    return await wait_for_job_state(request, lambda job: not _is_starting(job), _START_TIMEOUT)


class WaitForJobParams(Params):
    id: Annotated[JobId, build_job_arg("Wait for which job?", UNFINISHED_JOB_STATUSES)]
    timeout: Annotated[
        WaitDuration | None,
        Arg("Return after this long, finished or not", metavar="DURATION", tool_default=MCP_WAIT_TIMEOUT),
    ] = None
    check: Annotated[bool, Arg("Fail unless the job has completed")] = False
    tail: Annotated[
        Count | None, Arg("Include the last lines of its log", short="-n", metavar="N", tool_default=30)
    ] = None


class JobWaitResult(JobDetails):
    # Set if `tail` is given and the caller may read the log.
    output: str | None


@operation("job wait", "GET /api/jobs/{id}/wait", role=Role.WORKER, tool_name="watch_job")
def wait_for_job(call: OperationCall, params: WaitForJobParams) -> JobWaitResult | None:
    """Wait until a job has finished, retries included."""
    job = _read_wait_result(call, params)
    if job.status in FINISHED_JOB_STATUSES or params.timeout == timedelta(0):
        return _check_job_success(job, params)
    return None


@wait_for_job.register_wait_step()
async def wait_until_job_finished(
    request: OperationRequest[WaitForJobParams, JobWaitResult], initial_result: JobWaitResult | None
) -> JobWaitResult:
    params = request.params
    job = await request.wait_until(
        [get_job_topic(params.id)],
        lambda call: _read_wait_result(call, params),
        lambda job: job.status in FINISHED_JOB_STATUSES,
        params.timeout,
    )
    return _check_job_success(job, params)


class JobLinkParams(Params):
    id: Annotated[JobId, build_job_arg("Which job?")]


class JobLink(View):
    id: str
    link: str
    expires_at: datetime


@operation("job link", "GET /api/jobs/{id}/link", role=Role.WORKER)
def create_job_link(call: OperationCall, params: JobLinkParams) -> JobLink:
    """Get a link that shows a job and its log in a browser.

    For 24 hours, whoever has the link can read that one job.
    """
    job = get_job(call.tx, params.id)
    name = format_job_id(params.id)
    require_web_url(call)
    if not (link := create_watch_url(call, job)):
        raise ForbiddenError(
            f"The log of {name} may contain secrets, so only an orchestrator gets a link, and never in a group.",
            f"`job inspect {name}` shows its status.",
        )
    return JobLink(
        id=name, link=link, expires_at=(call.tx.now + auth.WATCH_LINK_LIFETIME).replace(microsecond=0)
    )


def require_web_url(call: OperationCall) -> str:
    if url := call.tx.settings.server.public_url or get_local_url(call):
        return url
    raise ConflictError(
        "The web page has no public URL.",
        "Set server.public_url in config.toml, or run “crewboard open” on the bot's machine.",
    )


def _find_persistence_problem(call: OperationCall) -> str | None:
    for directory in (call.services.home.directory, call.services.jobs.job_directory.path):
        if not os.access(directory, os.W_OK):
            return f"{directory} cannot be written to."
        if shutil.disk_usage(directory).free < _MIN_FREE_BYTES:
            return "The disk is full or nearly full."
    loops = call.services.supervisor.list_loop_states()
    return next((loop.error for loop in loops if loop.name == runner.LOOP_NAME), None)


def _is_starting(job: JobDetails) -> bool:
    """Return whether `job` has no process yet: `running` commits just before the process is spawned."""
    return job.status is JobStatus.RUNNING and job.lane not in LANES_WITHOUT_PROCESS and job.pid is None


def _read_wait_result(call: OperationCall, params: WaitForJobParams) -> JobWaitResult:
    job = get_job(call.tx, params.id)
    output = None
    if params.tail and job.has_log and queries.can_read_job_details(job, get_audience_role(call)):
        transcript = Transcript(call.tx, call.services.jobs.job_directory, job, None, False)
        output, _ = transcript.read_text(
            transcript.find_start_cursor(params.tail, _MAX_OUTPUT_LENGTH), 2 * _MAX_OUTPUT_LENGTH
        )
    return JobWaitResult(
        **dict(build_job_details(call, job), watch_url=create_watch_url(call, job)), output=output
    )


def _check_job_success(job: JobWaitResult, params: WaitForJobParams) -> JobWaitResult:
    if params.check and job.status is not JobStatus.COMPLETED:
        exit_code_suffix = "" if job.exit_code is None else f", with exit code {job.exit_code}"
        raise JobUnsuccessfulError(
            f"Job {job.id} has not completed: its status is {job.status}{exit_code_suffix}.",
            f"See `job logs {job.id}`.",
        )
    return job
