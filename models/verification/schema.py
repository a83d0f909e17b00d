"""The types of verification: commands, paths and refs, the results stored on an attempt, and the errors."""

import hashlib
import posixpath
import re
from enum import StrEnum
from typing import Annotated

from pathspec import GitIgnoreSpec
from pydantic import AfterValidator

from crewboard.models.core.enums import VerdictBasis
from crewboard.models.core.errors import quote_value
from crewboard.models.core.field_types import NonEmptyText, View
from crewboard.models.verification.diffs import DiffSummary

MAX_PATH_LENGTH = 1000
# git's rules for ref names, which also exclude ranges and anything that parses as an option.
_INVALID_REF_PATTERN = re.compile(r"^[-+/]|[\x00-\x20\x7f~^:?*\[\\]|\.\.|@\{|//|[./]$|(^|/)\.|\.lock(/|$)")
_URL_CREDENTIALS_PATTERN = re.compile(r"(?<=://)[^\s/]+@")

ShellCommand = NonEmptyText

_PosixPathText = Annotated[NonEmptyText, AfterValidator(lambda text: text.replace("\\", "/"))]

# Text that varies between runs of the same failure: durations, times, addresses and temporary directories.
_VOLATILE_TEXT_PATTERN = re.compile(
    r"\d+(\.\d+)? ?(ms|s|sec|seconds)\b|\d+:\d\d:\d\d\S*|0x[0-9a-f]+|\d+-[ar]\d+-[a-z0-9]+|/tmp\S+|pytest-\d+"
)


class LandingError(Exception):
    """The commit cannot land now. If `needs_work` is set, retrying the same commit cannot succeed."""

    def __init__(self, reason: str, *, needs_work: bool) -> None:
        super().__init__(reason)
        self.reason = reason
        self.needs_work = needs_work


class VerificationError(Exception):
    """The work failed verification. `fingerprint` is identical for identical failures."""

    def __init__(self, note: str, fingerprint: str | None = None) -> None:
        super().__init__(note)
        self.note = note
        self.digest = hashlib.sha256(_VOLATILE_TEXT_PATTERN.sub("", fingerprint or note).encode()).hexdigest()

    @classmethod
    def from_check(cls, check: CheckResult) -> VerificationError:
        return cls(describe_check_result(check), f"{check.command}\n{check.ending}\n{check.tail}")


class InfrastructureError(Exception):
    """The tools or the machine failed, so the work was not judged."""

    def __init__(self, reason: str, *, is_retryable: bool = True) -> None:
        super().__init__(reason)
        self.reason = reason
        self.is_retryable = is_retryable


def describe_check_result(check: CheckResult) -> str:
    kind_label = {CheckKind.SETUP: "The setup", CheckKind.RUN: "The command"}.get(check.kind, "The check")
    target_suffix = "" if check.on is CheckTarget.WORK else f" on {check.on.phrase}"
    summary = f"{kind_label} “{check.command}” {check.ending}{target_suffix} (job {check.job})."
    return f"{summary}\n{check.tail}".strip()


def _validate_repository_path(text: str) -> str:
    path = posixpath.normpath(text)
    if len(text) > MAX_PATH_LENGTH or "\n" in text:
        raise ValueError(
            f"{quote_value(text)} is not a path: a path is one line of at most {MAX_PATH_LENGTH:,} characters"
        )
    if path.startswith(("/", "~")) or path.split("/")[0] == ".." or re.match(r"[A-Za-z]:/", path):
        raise ValueError(
            f"{quote_value(text)} is outside the repository. Write it from the repository's root"
        )
    if ".git" in path.lower().split("/"):
        raise ValueError(f"{quote_value(text)} is inside .git, which no commit can change")
    return path


RepoPath = Annotated[_PosixPathText, AfterValidator(_validate_repository_path)]


def _validate_glob(text: str) -> str:
    if text.startswith("!"):
        raise ValueError(f"{quote_value(text)} starts with “!”, and a glob here cannot be negated")
    if re.search(r"\{[^{}]*,[^{}]*\}", text):
        raise ValueError(f"{quote_value(text)} has a choice in braces. Give each choice as a glob of its own")
    path = _validate_repository_path(text)
    try:
        GitIgnoreSpec.from_lines([path])
    except ValueError, re.error:
        raise ValueError(f"{quote_value(text)} is not a glob. Check its square brackets") from None
    return "**" if path == "." else path


Glob = Annotated[_PosixPathText, AfterValidator(_validate_glob)]


def _validate_ref(text: str) -> str:
    if text.startswith("-"):
        raise ValueError(f"{quote_value(text)} looks like an option, not a commit or a branch")
    if "://" in text:
        raise ValueError("it is a URL. Give a name, such as a branch's or a remote's, or a commit's hash")
    if len(text) > 255 or _INVALID_REF_PATTERN.search(text):
        raise ValueError(f"{quote_value(text)} is neither a commit's hash nor a branch's name")
    return text


Ref = Annotated[NonEmptyText, AfterValidator(_validate_ref)]


class CheckKind(StrEnum):
    SETUP = "setup"
    PROVES = "proves"
    KEEPS = "keeps"
    RUN = "run"


class CheckTarget(StrEnum):
    """The tree on which a command ran."""

    WORK = "work"
    BASE = "base"
    # The work, with the base's version of the tests.
    OLD_TESTS = "old_tests"
    MERGE = "merge"

    @property
    def phrase(self) -> str:
        """The target as it reads after "on"."""
        return "the work with the tests as they were" if self is CheckTarget.OLD_TESTS else f"the {self}"


class CheckResult(View):
    kind: CheckKind
    command: str
    on: CheckTarget
    job: str
    # The generation of the action that started the check.
    generation: int
    # None while the check runs, or if it was aborted.
    passed: bool | None = None
    exit_code: int | None = None
    ending: str = ""
    # The end of the check's log, stored here because logs expire.
    tail: str = ""

    @property
    def job_id(self) -> int:
        return int(self.job.removeprefix("j"))


class HeldApproval(View):
    """An approval that was given before the checks passed."""

    by: str
    basis: VerdictBasis
    note: str | None


class Verdict(StrEnum):
    APPROVE = "approve"
    REJECT = "reject"
    ESCALATE = "escalate"


class Severity(StrEnum):
    LOW = "low"
    MEDIUM = "medium"
    HIGH = "high"
    CRITICAL = "critical"


class Finding(View):
    severity: Severity
    text: str


class AgentReview(View):
    by: str
    job: str
    verdict: Verdict
    note: str
    findings: list[Finding]
    # False if the reviewer's reply was unusable.
    is_valid: bool

    @property
    def severe_finding(self) -> Finding | None:
        severe_levels = (Severity.HIGH, Severity.CRITICAL)
        return next((finding for finding in self.findings if finding.severity in severe_levels), None)

    @property
    def summary_text(self) -> str:
        finding_lines = [f"{finding.severity}: {finding.text}" for finding in self.findings[:20]]
        return "\n".join([self.note, *finding_lines]).strip()


class Proof(View):
    base: str | None = None
    diff: DiffSummary | None = None
    # Other slices whose commits lie between the base and this commit.
    included_task_ids: list[int] = []
    checks: list[CheckResult] = []
    # Whether every check passed. None until that is known.
    passed: bool | None = None
    # Every `proves` failed before the work and passes after it, or the bot saw the `run` exit 0.
    proven: bool = False
    worker_wrote_test: bool = False
    # Reasons why passing checks is insufficient, shown to the reviewer.
    concerns: list[str] = []
    review: AgentReview | None = None
    approval: HeldApproval | None = None
    landed_as: str | None = None
    not_landed: str | None = None
    # Equal for two attempts that made the same change, or that failed in the same way.
    diff_digest: str | None = None
    failure_digest: str | None = None


def redact_url_credentials(text: str) -> str:
    """Redact the credentials in URLs, including the username, which is often a token."""
    return _URL_CREDENTIALS_PATTERN.sub("[secret]@", text)
