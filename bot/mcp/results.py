"""Compact tool results, because their tokens stay in the model's context for every later turn."""

from dataclasses import dataclass, field
from datetime import datetime
from functools import cache
from typing import Any

from pydantic_core import to_jsonable_python

from crewboard.bot.mcp.tools import format_tool_hint
from crewboard.bot.operations.job_queries import JobWaitResult
from crewboard.bot.operations.streams import JobLog
from crewboard.models.core.field_types import Page, View
from crewboard.models.jobs.queries import JobView
from crewboard.models.messages.escalations import EscalationView
from crewboard.models.plans.views import PlanSummary, StoppedSlice
from crewboard.models.queues.validation import QueueReport, QueueValidation
from crewboard.models.reports.board import Board
from crewboard.models.tasks.views import AttemptView, EventView, TaskBrief, TaskDetail, TaskSummary
from crewboard.models.verification.schema import CheckResult, Proof

_MAX_LOG_LENGTH = 20_000


@dataclass(frozen=True)
class _CompactionRule:
    """A view's exceptions to the default rule, which omits null and empty fields and keeps the rest."""

    # Fields that clients are guaranteed to receive, even when empty.
    always_include: str = ""
    omit_if_zero: str = ""
    exclude: str = ""
    # The maximum number of trailing items or characters to keep. `NAME_omitted` counts the rest.
    max_lengths: dict[str, int] = field(default_factory=dict)


# A view also inherits the rules of its base classes.
_COMPACTION_RULES: dict[type[View], _CompactionRule] = {
    Page: _CompactionRule(always_include="items"),
    Board: _CompactionRule(always_include="counts in_progress review"),
    TaskSummary: _CompactionRule(
        always_include="assignee reason commit",
        omit_if_zero="waiting_on held attempt attempts_used slices_done slices_total unpriced_runs",
        exclude="created_at",
    ),
    TaskBrief: _CompactionRule(max_lengths={"attempts": 3, "comments": 20}),
    TaskDetail: _CompactionRule(always_include="attempts events slices", max_lengths={"events": 10}),
    AttemptView: _CompactionRule(omit_if_zero="unpriced_runs"),
    EventView: _CompactionRule(exclude="id data", max_lengths={"text": 300}),
    Proof: _CompactionRule(exclude="diff_digest failure_digest"),
    CheckResult: _CompactionRule(exclude="generation exit_code"),
    EscalationView: _CompactionRule(always_include="task text"),
    JobView: _CompactionRule(always_include="command cwd exit_code pid", exclude="host"),
    JobWaitResult: _CompactionRule(max_lengths={"output": _MAX_LOG_LENGTH}),
    JobLog: _CompactionRule(
        always_include="text", omit_if_zero="timestamps truncated", max_lengths={"text": _MAX_LOG_LENGTH}
    ),
    PlanSummary: _CompactionRule(always_include="queue stopped_by verification_errors slices"),
    StoppedSlice: _CompactionRule(always_include="reason"),
    QueueReport: _CompactionRule(always_include="job_id plans front order_problems"),
    QueueValidation: _CompactionRule(always_include="queues cross_queue_warnings"),
}


@dataclass(frozen=True)
class _FieldRule:
    name: str
    always_include: bool
    omit_if_zero: bool
    max_length: int | None


def to_compact_dict(view: View) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for field_rule in _get_field_rules(type(view)):
        value = getattr(view, field_rule.name)
        if not (value or field_rule.always_include or (value == 0 and not field_rule.omit_if_zero)):
            continue
        if field_rule.max_length and len(value) > field_rule.max_length:
            result[f"{field_rule.name}_omitted"] = len(value) - field_rule.max_length
            value = value[-field_rule.max_length :]
        if field_rule.name == "next_action":
            value = format_tool_hint(value)
        result[field_rule.name] = _to_json_value(value)
    return result | (view.model_extra or {})


@cache
def _get_field_rules(view_class: type[View]) -> list[_FieldRule]:
    rules = [rule for base, rule in _COMPACTION_RULES.items() if issubclass(view_class, base)]
    return [
        _FieldRule(
            name,
            any(name in rule.always_include.split() for rule in rules),
            any(name in rule.omit_if_zero.split() for rule in rules),
            next((rule.max_lengths[name] for rule in rules if name in rule.max_lengths), None),
        )
        for name in [*view_class.model_fields, *view_class.model_computed_fields]
        if not (name in view_class.model_fields and view_class.model_fields[name].exclude)
        and not any(name in rule.exclude.split() for rule in rules)
    ]


def _to_json_value(value: Any) -> Any:
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, View):
        return to_compact_dict(value)
    if isinstance(value, list):
        return [_to_json_value(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _to_json_value(item) for key, item in value.items()}
    return to_jsonable_python(value.replace(microsecond=0) if isinstance(value, datetime) else value)
