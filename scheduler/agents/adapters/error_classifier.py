"""Classify and redact an agent program's own errors. Model and tool output must never be classified."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime

from crewboard.models.core.datetimes import parse_duration
from crewboard.models.settings.schema import AgentSettings
from crewboard.scheduler.agents.adapters.base import AgentFailure, FailureKind, FinishedRun, ParsedOutput

_MAX_REDACTED_LENGTH = 300
# Shorter values are flags, such as "1" or "true", and redacting them would garble the text.
_MIN_SECRET_LENGTH = 8
_CONTROL_SEQUENCE_PATTERN = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0e-\x1f\x7f\ud800-\udfff]")
_CREDENTIAL_PATTERN = re.compile(
    r"\b(?:sk-|AIza|ya29\.|eyJ|gsk_|xai-)[\w*.-]{8,}"
    r"|(?<=Bearer )[\w.~+/=-]{12,}|(?<=key=)[^\s&]+|(?<=://)[^\s/@]+(?=@)"
)

_MAX_ERROR_LENGTH = 4000
_HTTP_STATUS_PATTERN = re.compile(r'(?:status:? |API Error: |"code": ?)([45]\d\d)\b')
# These errors arrive with status 400 or 429, which would misclassify them.
_BILLING_OR_KEY_ERROR_PATTERN = re.compile(
    r"insufficient[_ ](?:quota|credit|balance|funds)|credit balance|Quota exceeded\. Check your plan"
    r"|API.key.(?:not.valid|invalid|expired)|organization has been disabled",
    re.IGNORECASE,
)
_PROXY_AND_OVERLOAD_STATUSES = range(520, 530)
_KIND_BY_HTTP_STATUS = {
    **dict.fromkeys((401, 402, 403, 404), FailureKind.ACCESS),
    **dict.fromkeys((408, 429, 500, 502, 503, 504, *_PROXY_AND_OVERLOAD_STATUSES), FailureKind.QUOTA),
}
_PATTERN_BY_KIND = {
    FailureKind.QUOTA: re.compile(
        r"(?:rate|usage|session|weekly|daily|hour).?limit|hit your .{0,30}limit|out of .{0,10}usage"
        r"|quota|resource.{0,10}exhausted|too many requests"
        r"|overloaded|high demand|capacity|service.?unavailable|bad.?gateway|internal.?server"
        r"|connection.?(?:error|refused|failed)|(?:unable to|cannot) connect|error sending request|fetch failed"
        r"|stream disconnected|socket hang up|request timed out|litellm\.Timeout|ECONN[A-Z]+|ETIMEDOUT|ENOTFOUND",
        re.IGNORECASE,
    ),
    FailureKind.ACCESS: re.compile(
        r"unauthori[sz]ed|authenticat|api.?key|\blog(?:ged)? ?in\b|sign in|credential|refresh token|billing"
        r"|token.{0,10}(?:expired|revoked)|missing environment variable|model.{0,60}not.?found|NotFoundError"
        r"|permission.?denied.?error|provider NOT provided",
        re.IGNORECASE,
    ),
}
_RETRY_DELAY_PATTERN = re.compile(
    r"(?:try again in|retry in|retry after|resets? (?:in|after)) ((?:[\d.]+ ?[dhms][a-z]* ?){1,4})", re.I
)
_RESET_EPOCH_PATTERN = re.compile(r"limit reached\|(\d{10})\b")
_USAGE_ERROR_PATTERN = re.compile(r"^(?:(?:\w+: )?error:|Unknown argument).*", re.IGNORECASE | re.MULTILINE)
# A higher exit code comes from the shell or represents a signal.
_MAX_PROGRAM_EXIT_CODE = 125


def classify_error(
    error_message: str, now: datetime, status: float | None = None, reset_at: datetime | None = None
) -> AgentFailure:
    """Classify `error_message`. `status` is the model server's HTTP status, if the program reports it."""
    text = error_message[:_MAX_ERROR_LENGTH].strip()
    if not status and (status_match := _HTTP_STATUS_PATTERN.search(text)):
        status = int(status_match[1])
    if _BILLING_OR_KEY_ERROR_PATTERN.search(text):
        kind = FailureKind.ACCESS
    elif status:
        kind = _KIND_BY_HTTP_STATUS.get(int(status), FailureKind.FAILED)
    else:
        kind = next(
            (kind for kind, pattern in _PATTERN_BY_KIND.items() if pattern.search(text)), FailureKind.FAILED
        )
    return AgentFailure(
        kind, text or "The program failed without an error message.", reset_at or _parse_reset_time(text, now)
    )


def parse_startup_failure(run: FinishedRun) -> ParsedOutput:
    """Describe a run that ended before its first event: the program rejected its arguments or settings."""
    if run.exit_code is None or run.exit_code > _MAX_PROGRAM_EXIT_CODE:
        return ParsedOutput()
    if error_match := _USAGE_ERROR_PATTERN.search(run.output):
        detail = error_match[0]
    elif "--help" in run.output:
        detail = "It printed its help, so one of its arguments is unknown to it."
    else:
        detail = " ".join(run.output[-_MAX_ERROR_LENGTH:].strip().splitlines()[-2:])
    return ParsedOutput(
        failure=AgentFailure(FailureKind.ACCESS, f"The program exited {run.exit_code} at startup. {detail}")
    )


def parse_epoch_seconds(seconds: float | None) -> datetime | None:
    with suppress(ValueError, OverflowError, OSError):
        return datetime.fromtimestamp(seconds, UTC) if seconds else None
    return None


def parse_retry_after(header: str, now: datetime) -> datetime | None:
    with suppress(ValueError, OverflowError):
        return now + timedelta(seconds=float(header))
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(header).astimezone(UTC)
    return None


def redact_secrets(text: str, agent: AgentSettings) -> str:
    """Return `text` as one truncated line, without the secrets of `agent` or anything resembling a key."""
    for secret in filter(None, (agent.api_key, *agent.env.values())):
        if len(value := secret.get_secret_value()) >= _MIN_SECRET_LENGTH:
            text = text.replace(value, "[hidden]")
    text = _CONTROL_SEQUENCE_PATTERN.sub("", text[: 20 * _MAX_REDACTED_LENGTH])
    line = " ".join(_CREDENTIAL_PATTERN.sub("[hidden]", text).split())
    return line if len(line) <= _MAX_REDACTED_LENGTH else f"{line[: _MAX_REDACTED_LENGTH - 1]}…"


def _parse_reset_time(text: str, now: datetime) -> datetime | None:
    if epoch_match := _RESET_EPOCH_PATTERN.search(text):
        return parse_epoch_seconds(int(epoch_match[1]))
    with suppress(ValueError):
        if (delay_match := _RETRY_DELAY_PATTERN.search(text)) and "ms" not in delay_match[1]:
            return now + parse_duration(delay_match[1])
    return None
