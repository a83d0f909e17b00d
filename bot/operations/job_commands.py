"""Operations that change jobs: enqueue, cancel, retry, configure and clean."""

import os
import re
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field, PlainValidator, WithJsonSchema, model_validator
from pydantic_core import from_json, to_json

from crewboard.bot.operations import job_queries
from crewboard.bot.operations.framework import (
    Arg,
    ChatPosition,
    OperationCall,
    OperationRequest,
    Params,
    operation,
)
from crewboard.bot.operations.job_queries import (
    JobDetails,
    JobId,
    JobStatusChoice,
    KeyValuePairs,
    LaneChoice,
    build_job_arg,
    build_job_details,
)
from crewboard.bot.operations.shared_parameters import parse_duration_or_seconds
from crewboard.models.core.datetimes import parse_duration
from crewboard.models.core.enums import Role
from crewboard.models.core.errors import ConfirmationRequiredError, InvalidInputError, quote_value
from crewboard.models.core.field_types import MAX_ID, DelimitedList, Title, View
from crewboard.models.jobs import commands, retention
from crewboard.models.jobs.records import (
    MAX_RETRIES,
    JobConfig,
    format_job_id,
    get_job,
    get_job_config,
    update_job_config,
)
from crewboard.models.store import Transaction
from crewboard.models.tables.jobs import FINISHED_JOB_STATUSES, UNFINISHED_JOB_STATUSES, JobStatus, Lane
from crewboard.scheduler.jobs.directory import wait_for_directory_deletion

# Linux limits a single argument or environment variable to 128 KiB.
_MAX_ARGUMENT_BYTES = 100_000
_VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")

_STOP_TIMEOUT = timedelta(seconds=30)

_MAX_LISTED_IDS = 1000


def _validate_process_argument(text: str) -> str:
    if "\0" in text:
        raise ValueError("it contains a NUL character. Save it as UTF-8 text")
    if (size := len(text.encode())) > _MAX_ARGUMENT_BYTES:
        raise ValueError(f"it has {size:,} bytes, and the limit is {_MAX_ARGUMENT_BYTES:,}")
    return text


def _validate_command(text: str) -> str:
    if not (command := text.replace("\r\n", "\n").removeprefix("\ufeff").strip()):
        raise ValueError("it is empty")
    return _validate_process_argument(command)


def _validate_environment(pairs: dict[str, Any]) -> dict[str, str]:
    for name, value in pairs.items():
        if not _VARIABLE_NAME.fullmatch(name):
            raise ValueError(f"{quote_value(name)} is not a valid variable name")
        if type(value) not in (str, int, float):
            raise ValueError(f"the value of {name} is not a string")
    _validate_process_argument("".join(f"{name}={value}" for name, value in pairs.items()))
    return {name: str(value) for name, value in pairs.items()}


def _parse_metadata(value: object) -> dict[str, Any]:
    hint = 'Write a JSON object, like {"ticket": 12}'
    try:
        parsed = from_json(value, allow_inf_nan=False) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"it is not JSON ({error}). {hint}") from None
    if not isinstance(parsed, dict):
        raise ValueError(f"it is not an object. {hint}")
    _validate_process_argument(to_json(parsed).decode())
    return parsed


def _parse_timeout(value: object) -> timedelta:
    if not (timeout := parse_duration_or_seconds(value)):
        raise ValueError("it must be greater than zero. Omit it for no limit")
    return timeout


Metadata = Annotated[dict[str, Any], PlainValidator(_parse_metadata), WithJsonSchema({"type": "object"})]
Timeout = Annotated[
    timedelta, PlainValidator(_parse_timeout), WithJsonSchema({"type": "string", "examples": ["10m"]})
]


class EnqueueJobParams(Params):
    command: Annotated[
        str,
        AfterValidator(_validate_command),
        Arg(
            "The command, which bash runs",
            chat=ChatPosition.REST,
            shell=True,
            short="-c",
            metavar="CMD",
            stdin=True,
            question="What command should I run?",
        ),
    ]
    cwd: Annotated[
        Annotated[str, AfterValidator(_validate_process_argument)] | None,
        Arg(
            "The working directory: the CLI's own, or else the bot's ~",
            metavar="DIR",
            directory=True,
            defaults_to_cwd=True,
        ),
    ] = None
    metadata: Annotated[Metadata | None, Arg("A JSON object to keep with it", metavar="JSON")] = None
    max_retries: Annotated[
        Annotated[int, Field(ge=0, le=MAX_RETRIES)] | None,
        Arg("How many times to retry it if it fails: 3, unless configured", metavar="N"),
    ] = None
    timeout: Annotated[Timeout | None, Arg("Stop a try after this long", metavar="DURATION")] = None
    env: Annotated[
        KeyValuePairs,
        AfterValidator(_validate_environment),
        Arg("A variable to set", metavar="KEY=VALUE", secret=True),
    ] = {}


@operation("job enqueue", "POST /api/jobs", role=Role.ORCHESTRATOR, destructive=True)
def enqueue_job(call: OperationCall, params: EnqueueJobParams) -> JobDetails:
    """Queue a shell command.

    It runs on the bot's machine, and keeps running if the bot stops.
    """
    job = commands.enqueue_job(
        call.tx,
        call.actor,
        params.command,
        cwd=_resolve_working_directory(params.cwd or "~"),
        timeout=params.timeout,
        env=params.env,
        metadata=params.metadata,
        max_retries=params.max_retries,
        notify_member=call.actor.name if call.chat_address else None,
    )
    # Safe even in a group: the result only repeats the command that was just posted there.
    return build_job_details(call, job, call.actor.role)


class CancelJobParams(Params):
    id: Annotated[JobId, build_job_arg("Cancel which job?", UNFINISHED_JOB_STATUSES)]
    force: Annotated[bool, Arg("Terminate it if it is running: SIGTERM, then SIGKILL", short="-f")] = False


@operation("job cancel", "DELETE /api/jobs/{id}", role=Role.ORCHESTRATOR)
def cancel_job(call: OperationCall, params: CancelJobParams) -> JobDetails:
    """Cancel a job."""
    job = get_job(call.tx, params.id)
    return build_job_details(call, commands.cancel_job(call.tx, call.actor, job, force=params.force))


@cancel_job.register_wait_step(condition=lambda request, job: job.status is JobStatus.RUNNING)
async def wait_for_job_exit(
    request: OperationRequest[CancelJobParams, JobDetails], initial_result: JobDetails | None
) -> JobDetails:
    return await job_queries.wait_for_job_state(
        request, lambda job: job.status is not JobStatus.RUNNING, _STOP_TIMEOUT
    )


class RetryJobParams(Params):
    id: Annotated[
        JobId,
        build_job_arg("Retry which job?", (JobStatus.FAILED, JobStatus.CANCELLED), [Lane.COMMAND]),
    ]
    reset_count: Annotated[bool, Arg("Reset its retry count to 0")] = False


@operation("job retry", "POST /api/jobs/{id}/retry", role=Role.ORCHESTRATOR)
def retry_job(call: OperationCall, params: RetryJobParams) -> JobDetails:
    """Run a failed or cancelled job again."""
    job = commands.retry_job(
        call.tx,
        call.actor,
        get_job(call.tx, params.id),
        reset_count=params.reset_count,
        notify_member=call.actor.name if call.chat_address else None,
    )
    return build_job_details(call, job)


class ConfigureJobsParams(Params):
    set: Annotated[KeyValuePairs, Arg("Change a setting", metavar="KEY=VALUE")] = {}
    reset: Annotated[bool, Arg("Reset every setting to its default")] = False

    @model_validator(mode="before")
    @classmethod
    def _wrap_top_level_settings(cls, raw_params: dict[str, Any]) -> dict[str, Any]:
        """Accept settings as top-level keys, so that a GET response can be edited and sent back with PUT."""
        top_level_settings = {key: value for key, value in raw_params.items() if key not in cls.model_fields}
        if "set" in raw_params or not top_level_settings:
            return raw_params
        return {"set": top_level_settings, "reset": raw_params.get("reset", False)}


@operation("job config", "PUT /api/jobs/config", "GET /api/jobs/config", role=Role.WORKER)
def configure_jobs(call: OperationCall, params: ConfigureJobsParams) -> JobConfig:
    """See or change the settings for jobs.

    Only owners can make a change, which takes effect immediately.
    """
    if not (params.set or params.reset):
        return get_job_config(call.tx)
    changes = {key.lower().replace("-", "_"): str(value) for key, value in params.set.items()}
    return update_job_config(call.tx, call.actor, changes, reset=params.reset)


class CleanJobsParams(Params):
    status: Annotated[
        DelimitedList[JobStatusChoice], Arg("The statuses to delete; completed by default", short="-s")
    ] = []
    before: Annotated[
        Title | None,
        Arg("Only those that finished before this: 1h, 2d, 1w or a date", short="-b", metavar="WHEN"),
    ] = None
    keep: Annotated[
        int, Field(ge=0, le=MAX_ID), Arg("Keep this many of the most recent", short="-k", metavar="N")
    ] = 0
    lane: Annotated[DelimitedList[LaneChoice], Arg("The lanes to delete from; command by default")] = []
    dry_run: Annotated[bool, Arg("Only list what would be deleted")] = False
    force: Annotated[bool, Arg("Do not ask first", short="-f")] = False


class CleanJobsResult(View):
    count: int
    dry_run: bool
    # The most recent 1,000.
    ids: list[str]


@operation("job clean", "DELETE /api/jobs/clean", role=Role.ORCHESTRATOR)
def clean_jobs(call: OperationCall, params: CleanJobsParams) -> CleanJobsResult:
    """Delete finished jobs and their logs."""
    tx = call.tx
    statuses = params.status or [JobStatus.COMPLETED]
    if unfinished := [status for status in statuses if status not in FINISHED_JOB_STATUSES]:
        raise InvalidInputError(
            f"A job that is {unfinished[0]} can't be cleaned. Choose from {', '.join(FINISHED_JOB_STATUSES)}.",
            "Stop it first with `job cancel ID`.",
        )
    before = _parse_past_timestamp(tx, params.before) if params.before else None
    selected_jobs = retention.select_jobs_to_clean(
        tx, statuses, params.lane or [Lane.COMMAND], before, params.keep
    )
    if selected_jobs and not params.dry_run:
        if not (params.force or call.confirmed):
            jobs_and_logs = "job and its log" if len(selected_jobs) == 1 else "jobs and their logs"
            raise ConfirmationRequiredError(
                f"Delete {len(selected_jobs):,} {' or '.join(statuses)} {jobs_and_logs}?",
                "Add --force to confirm, or --dry-run to list them.",
            )
        retention.clean_jobs(tx, call.actor, selected_jobs)
    return CleanJobsResult(
        count=len(selected_jobs),
        dry_run=params.dry_run,
        ids=[format_job_id(job.id) for job in selected_jobs[:_MAX_LISTED_IDS]],
    )


@clean_jobs.register_wait_step(
    condition=lambda request, result: result.count and not result.dry_run and not request.chat_address
)
async def wait_for_log_deletion(
    request: OperationRequest[CleanJobsParams, CleanJobsResult], result: CleanJobsResult | None
) -> CleanJobsResult:
    assert result
    await wait_for_directory_deletion(request.services.store)
    return result


def _resolve_working_directory(name: str) -> Path:
    directory = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib's raises for an unknown user)
    if not directory.is_absolute():
        raise InvalidInputError(
            f"Bad cwd: {quote_value(name)} is not an absolute path.", "Start it with / or ~."
        )
    if not (os.path.isdir(directory) and os.access(directory, os.X_OK)):  # noqa: PTH112 (likewise for a long name)
        raise InvalidInputError(
            f"Bad cwd: the bot's machine has no accessible directory {str(directory)[:500]}.",
            "Create it, or choose another with --cwd.",
        )
    return directory


def _parse_past_timestamp(tx: Transaction, text: str) -> datetime:
    """Parse `text` as a duration before now, or as a date with an optional time in the user's time zone.

    A date alone means the start of that day.
    """
    with suppress(ValueError):
        return tx.now - parse_duration(text.lower().removesuffix(" ago"))
    with suppress(ValueError):
        timestamp = datetime.fromisoformat(text.upper())
        return timestamp.replace(tzinfo=timestamp.tzinfo or tx.settings.timezone)
    raise InvalidInputError(
        f"Bad before: {quote_value(text)} is not a time.", "Write it like 1h, 2d, 1w or 2027-03-01."
    )
