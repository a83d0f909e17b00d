"""Distinguish a failure of the work from an infrastructure error, which consumes no attempt."""

import logging
import signal

from crewboard.models.core.errors import CrewboardError, PersistenceError, ShuttingDownError
from crewboard.models.tables.jobs import Job, JobOutcome, JobStatus
from crewboard.models.tasks.actions import StaleGenerationError
from crewboard.models.verification.schema import (
    CheckResult,
    InfrastructureError,
    VerificationError,
    describe_check_result,
)

log = logging.getLogger(__name__)

_COMMAND_NOT_FOUND_EXIT_CODE = 127


def to_infrastructure_error(error: Exception, action_description: str) -> InfrastructureError:
    """Convert an `error` that is not a verdict on the work to an InfrastructureError.

    Re-raises `error` if it must not be recorded: the action is stale, or the store accepts no writes.
    """
    match error:
        case StaleGenerationError() | PersistenceError() | ShuttingDownError():
            raise error
        case InfrastructureError():
            return error
        case CrewboardError():
            return InfrastructureError(f"{error.message} {error.hint}")
        case OSError():
            return InfrastructureError(f"A system call failed: {error}.")
    log.error("%s failed.", action_description, exc_info=error)
    return InfrastructureError("Crewboard had an internal error. The bot's log has the details.")


def require_passed(result: CheckResult) -> None:
    if result.passed:
        return
    # A program that is not installed is an infrastructure error. A missing script is a failure of the work.
    if result.exit_code == _COMMAND_NOT_FOUND_EXIT_CODE and "command not found" in result.tail:
        raise InfrastructureError(describe_check_result(result))
    raise VerificationError.from_check(result)


def was_terminated_externally(job: Job) -> bool:
    """Return whether `job` ended by a SIGTERM that the bot did not send.

    A program that handles the signal exits with 128 plus its number.
    """
    sigterm_outcomes = ((JobOutcome.SIGNALLED, signal.SIGTERM), (JobOutcome.EXITED, 128 + signal.SIGTERM))
    return (job.outcome, job.signal or job.exit_code) in sigterm_outcomes


def classify_job_outcome(job: Job) -> tuple[bool | None, str]:
    """Return whether `job` passed (None if unknown) and a description of its exit."""
    if job.status is JobStatus.CANCELLED:
        return None, f"was cancelled by {job.stop_requested_by}"
    # This says nothing about the work, and on the base commit it must not count as a failing check.
    if was_terminated_externally(job):
        return None, "was interrupted by SIGTERM"
    match job.outcome:
        case JobOutcome.EXITED:
            return job.exit_code == 0, f"exited {job.exit_code}"
        case JobOutcome.SIGNALLED:
            return False, f"was killed by signal {job.signal}"
        case JobOutcome.TIMED_OUT:
            return False, "timed out"
        case JobOutcome.COULD_NOT_START:
            return None, f"could not start: {job.error}"
    return None, "was interrupted"
