"""The errors that Crewboard reports to users, and helpers that format their messages.

A `message` names the cause and may quote user input. A `hint` gives the next step and never quotes user input: text
in backticks is a command, which each interface renders in its own syntax.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, ClassVar, get_args

from pydantic import BaseModel, ValidationError

_MAX_REPORTED_ERRORS = 5


class CrewboardError(Exception):
    code: ClassVar[str]
    http_status: ClassVar[int] = 409

    def __init__(self, message: str, hint: str, *, keep_changes: bool = False) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint
        # An error normally rolls back its transaction. With `keep_changes`, the writes made so far are committed.
        self.keep_changes = keep_changes

    def to_dict(self) -> dict[str, str]:
        return {"code": self.code, "message": self.message, "hint": self.hint}


class InvalidInputError(CrewboardError):
    code = "INVALID_INPUT"
    http_status = 400


@dataclass(frozen=True)
class InputChoice:
    """A suggested completion of a command: its `label`, and the `params` that it adds."""

    label: str
    params: Mapping[str, object]


class MissingInputError(InvalidInputError):
    """A command lacks a parameter that chat can prompt for, with `choices` or else as the text of `field`."""

    def __init__(
        self, message: str, hint: str, *, question: str, field: str = "", choices: Sequence[InputChoice] = ()
    ) -> None:
        super().__init__(message, hint)
        self.question = question
        self.field = field
        self.choices = choices


class ConfirmationRequiredError(CrewboardError):
    """The `message` is a question that a person must confirm with a button or at a terminal."""

    code = "CONFIRMATION_REQUIRED"


class InputTooLargeError(InvalidInputError):
    http_status = 413


class UnauthorizedError(CrewboardError):
    code = "UNAUTHORIZED"
    http_status = 401


class ForbiddenError(CrewboardError):
    code = "FORBIDDEN"
    http_status = 403


class SelfVerifyError(ForbiddenError):
    code = "SELF_VERIFY"


class NotFoundError(CrewboardError):
    code = "NOT_FOUND"
    http_status = 404


class TaskNotFoundError(NotFoundError):
    code = "TASK_NOT_FOUND"


class MemberNotFoundError(NotFoundError):
    code = "MEMBER_NOT_FOUND"


class EscalationNotFoundError(NotFoundError):
    code = "ESCALATION_NOT_FOUND"


class JobNotFoundError(NotFoundError):
    code = "JOB_NOT_FOUND"


class PlanNotFoundError(NotFoundError):
    code = "PLAN_NOT_FOUND"


class QueueNotFoundError(NotFoundError):
    code = "QUEUE_NOT_FOUND"


class MethodNotAllowedError(NotFoundError):
    http_status = 405


class InvalidStatusError(CrewboardError):
    code = "INVALID_STATUS"


class NotClaimableError(CrewboardError):
    code = "NOT_CLAIMABLE"


class ConflictError(CrewboardError):
    code = "CONFLICT"


class VersionMismatchError(CrewboardError):
    code = "VERSION_MISMATCH"


class MaxRetriesExceededError(CrewboardError):
    code = "MAX_RETRIES_EXCEEDED"


class ProcessRunningError(CrewboardError):
    code = "PROCESS_RUNNING"


class JobUnsuccessfulError(CrewboardError):
    code = "JOB_UNSUCCESSFUL"


class LimitReachedError(CrewboardError):
    code = "LIMIT_REACHED"


class TooManyRequestsError(CrewboardError):
    code = "TOO_MANY_REQUESTS"
    http_status = 429


class QueueFullError(CrewboardError):
    code = "QUEUE_FULL"
    http_status = 429


class PersistenceError(CrewboardError):
    code = "PERSISTENCE_ERROR"
    http_status = 503


class OutcomeUnknownError(PersistenceError):
    code = "OUTCOME_UNKNOWN"

    def __init__(
        self,
        message: str = "The database failed during the commit, so the change may or may not have been saved.",
    ) -> None:
        super().__init__(
            message,
            "Check the result before you retry. A retry with the same idempotency key is safe.",
        )


class ShuttingDownError(CrewboardError):
    code = "SHUTTING_DOWN"
    http_status = 503

    def __init__(
        self, message: str = "The bot is stopping.", hint: str = "Try again after it restarts."
    ) -> None:
        super().__init__(message, hint)


class InternalError(CrewboardError):
    code = "INTERNAL_ERROR"
    http_status = 500

    def __init__(self) -> None:
        super().__init__(
            "Crewboard had an internal error.", "The bot's log has the details. Please report them."
        )


class StartupError(CrewboardError):
    """The settings, the home directory or the store are unusable."""

    code = "CANNOT_START"


def format_suggestion(value: str, candidates: Iterable[str], prefix: str = "") -> str:
    """Return " Did you mean X?", where X is `prefix` and the candidate closest to `value`, or "" if none is close."""
    matches = get_close_matches(value.lower()[:80], list(candidates), n=1)
    return f" Did you mean {prefix}{matches[0]}?" if matches else ""


def quote_value(value: object) -> str:
    """Return `value` in quotation marks, truncated to 60 characters, for use in an error message."""
    text = str(value).encode(errors="replace").decode()
    return f"“{text[:59]}…”" if len(text) > 60 else f"“{text}”"


def format_validation_error(error: ValidationError, model: type[BaseModel], field_noun: str) -> str:
    """Format `error` as one sentence per invalid field.

    `field_noun` is the user's term for a field of `model`, such as "option" or "setting".
    """
    details = error.errors(include_url=False)[:_MAX_REPORTED_ERRORS]
    return " ".join(_format_error_detail(dict(detail), model, field_noun) for detail in details)


def _format_error_detail(detail: dict[str, Any], model: type[BaseModel], field_noun: str) -> str:
    location = detail["loc"]
    name = ".".join(part for part in location if isinstance(part, str))
    if detail["type"] == "extra_forbidden":
        prefix = "".join(f"{part}." for part in location[:-1] if isinstance(part, str))
        if prefix and field_noun == "setting" and location[-1] in model.model_fields:
            suggestion = f" Put {location[-1]} above the file's first [section]."
        else:
            suggestion = format_suggestion(str(location[-1]), _list_field_names(model, location[:-1]), prefix)
        return f"There is no {field_noun} {quote_value(name)}.{suggestion}"
    if detail["type"] == "missing":
        return f"The {field_noun} {name} is missing."
    if detail["type"] == "value_error":
        cause = str(detail["ctx"]["error"])
    elif detail["type"] in ("model_type", "dict_type"):
        cause = "it must be a mapping of keys to values"
    else:
        cause = detail["msg"].replace("Input", "it", 1).partition(", unable")[0]
    if not cause.endswith((".", "?")):
        cause += "."
    return f"Bad {name}: {cause}" if name else cause[0].upper() + cause[1:]


def _list_field_names(model: type[BaseModel], location: Iterable[str | int]) -> list[str]:
    for part in location:
        if isinstance(part, str) and part in model.model_fields:
            model = _find_nested_model(model.model_fields[part].annotation) or model
    return list(model.model_fields)


def _find_nested_model(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_find_nested_model, get_args(annotation))), None)
