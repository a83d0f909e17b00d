"""The structured data that agents return. No other agent output affects a decision."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from crewboard.models.core.errors import format_validation_error
from crewboard.models.core.field_types import (
    MAX_TITLE_LENGTH,
    NonEmptyText,
    Text,
    Title,
    make_enum_annotations,
    sanitize_json,
)
from crewboard.models.verification.schema import Severity, Verdict

MAX_OPTIONS = 10
_MAX_NOTE_LENGTH = 8000

Json = Mapping[str, Any]


class InvalidReplyError(Exception):
    pass


def _coerce_to_text(value: object) -> str:
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        return "\n".join(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _build_truncating_validator(max_length: int) -> BeforeValidator:
    """Return a validator that coerces to text and truncates, so a paid reply is not lost for its length or type."""
    return BeforeValidator(
        lambda raw_value: "" if raw_value is None else _coerce_to_text(raw_value)[:max_length]
    )


def _normalize_options(raw_value: object) -> list[str]:
    """Coerce `raw_value` to a list of options, so that malformed options do not invalidate a question."""
    items = raw_value if isinstance(raw_value, list) else [raw_value or ""]
    options = (_coerce_to_text(item).strip() for item in items)
    return [option[:MAX_TITLE_LENGTH] for option in options if option][:MAX_OPTIONS]


class QuestionReply(BaseModel):
    question: Annotated[NonEmptyText, _build_truncating_validator(_MAX_NOTE_LENGTH)]
    options: Annotated[list[Title], BeforeValidator(_normalize_options)] = []


class HandBackReply(BaseModel):
    hand_back: Annotated[NonEmptyText, _build_truncating_validator(_MAX_NOTE_LENGTH)]


class EvidenceReply(BaseModel):
    evidence: Annotated[NonEmptyText, _build_truncating_validator(_MAX_NOTE_LENGTH)]


class _ReplyFinding(BaseModel):
    severity: Annotated[Severity, *make_enum_annotations(Severity)]
    text: Annotated[Text, _build_truncating_validator(1000)] = ""


class ReviewReply(BaseModel):
    verdict: Annotated[Verdict, *make_enum_annotations(Verdict)]
    note: Annotated[Text, _build_truncating_validator(_MAX_NOTE_LENGTH)] = ""
    findings: Annotated[
        list[_ReplyFinding], BeforeValidator(lambda items: items or []), Field(max_length=200)
    ] = []


def compute_object_digest(value: Json) -> str:
    return hashlib.sha256(json.dumps(sanitize_json(value), sort_keys=True).encode()).hexdigest()[:16]


def exclude_quoted_objects(objects: Sequence[Json], prompt_json_digests: Sequence[str]) -> list[Json]:
    """Return `objects` without those quoted in the prompt: a verdict injected in a diff is not the reviewer's."""
    excluded_digests = set(prompt_json_digests)
    return [sanitize_json(value) for value in objects if compute_object_digest(value) not in excluded_digests]


def parse_last_reply[ReplyT: BaseModel](objects: Sequence[Json], reply_type: type[ReplyT]) -> ReplyT | None:
    """Return the last object that has the first field of `reply_type`, or None if it is missing or invalid."""
    key = next(iter(reply_type.model_fields))
    try:
        return next((reply_type.model_validate(value) for value in reversed(objects) if value.get(key)), None)
    except ValidationError:
        return None


def extract_worker_reply(objects: Sequence[Json]) -> list[Json]:
    """Return only the last reply. Earlier objects may be printed file contents or superseded replies."""
    reply_types: tuple[type[BaseModel], ...] = (QuestionReply, HandBackReply, EvidenceReply)
    parsed_replies = (
        parse_last_reply([value], reply_type) for value in reversed(objects) for reply_type in reply_types
    )
    reply = next(filter(None, parsed_replies), None)
    return [reply.model_dump()] if reply else []


def parse_review_reply(objects: Sequence[Json]) -> ReviewReply:
    try:
        reviews = [ReviewReply.model_validate(value) for value in objects if "verdict" in value]
    except ValidationError as error:
        raise InvalidReplyError(format_validation_error(error, ReviewReply, "field")) from None
    if not reviews:
        raise InvalidReplyError("The reply has no verdict of its own.")
    if len({review.verdict for review in reviews}) > 1:
        raise InvalidReplyError("The reply has several verdicts, which differ.")
    return reviews[-1]
