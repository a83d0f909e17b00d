"""The context, result types and runner of `doctor` checks."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

from telegram import User

from crewboard.bot.home import Home
from crewboard.bot.presentation.terminal import render_terminal_text
from crewboard.models.core.datetimes import get_system_time
from crewboard.models.core.errors import CrewboardError
from crewboard.models.core.field_types import View
from crewboard.models.settings import Settings
from crewboard.models.store import Transaction
from crewboard.models.store.database import Database

# Renders the outcomes that any check can have.
_COMMON_TEMPLATE = "_common"


class Level(StrEnum):
    OK = "ok"
    NOTE = "note"
    FAULT = "fault"
    SKIPPED = "skipped"

    def __call__(self, code: str, **details: Any) -> CheckObservation:
        return CheckObservation(self, code, details)


# Calling a level creates an observation of that level: `fault("missing", path=path)`.
ok, note, fault, skipped = Level


class CheckObservation(NamedTuple):
    """One result of a check. Its template renders each `code` as a message line and an optional remedy line."""

    level: Level
    code: str
    details: Mapping[str, Any]


class Finding(View):
    check: str
    level: Level
    code: str
    message: str
    remedy: str | None


class _MissingPrerequisiteError(Exception):
    pass


def require_prerequisite[T](value: T | None) -> T:
    """Return `value`, which an earlier check provides. If it is None, skip the rest of the current check."""
    if value is None:
        raise _MissingPrerequisiteError
    return value


@dataclass
class DoctorContext:
    # None if the home directory is unusable.
    home: Home | None
    # Each is set by the check that validates it.
    settings: Settings | None = None
    database: Database | None = None
    bot_user: User | None = None

    def read_store[T](self, transaction_function: Callable[[Transaction], T]) -> T:
        database = require_prerequisite(self.database)
        with database.open_transaction(require_prerequisite(self.settings), get_system_time()) as tx:
            return transaction_function(tx)


type Check = Callable[[DoctorContext], Iterator[CheckObservation]]


def run_checks(home: Home, checks: Mapping[str, Check]) -> list[Finding]:
    context = DoctorContext(home)
    findings: list[Finding] = []
    for name, check in checks.items():
        try:
            for observation in check(context):
                findings.append(_render_finding(name, name, observation))
        except _MissingPrerequisiteError:
            # Without an earlier fault, the check does not apply: for example, no token is configured yet.
            if any(finding.level is Level.FAULT for finding in findings):
                findings.append(_render_finding(name, _COMMON_TEMPLATE, skipped("skipped")))
        except CrewboardError as error:
            observation = fault("error", message=error.message, hint=error.hint)
            findings.append(_render_finding(name, _COMMON_TEMPLATE, observation))
        except Exception as error:
            observation = fault("failed", error=f"{type(error).__name__}: {error}")
            findings.append(_render_finding(name, _COMMON_TEMPLATE, observation))
    return findings


def _render_finding(check: str, template: str, observation: CheckObservation) -> Finding:
    details = {
        name: value.replace("\n", " ") if isinstance(value, str) else value
        for name, value in observation.details.items()
    }
    text = render_terminal_text(f"doctor/{template}", code=observation.code, **details)
    message, _, remedy = text.partition("\n")
    return Finding(
        check=check, level=observation.level, code=observation.code, message=message, remedy=remedy or None
    )
