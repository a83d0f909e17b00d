"""The adapter for arbitrary commands. The last output line may be a JSON status; the output is the answer."""

from contextlib import suppress
from datetime import UTC, datetime

from crewboard.scheduler.agents.adapters.base import (
    Adapter,
    AgentFailure,
    FailureKind,
    FinishedRun,
    Invocation,
    LaunchSpec,
    ParsedOutput,
)
from crewboard.scheduler.agents.adapters.error_classifier import parse_epoch_seconds
from crewboard.scheduler.agents.adapters.json_extractor import Json, get_number, get_string, iter_json_lines

_FAILURE_KINDS = {"quota": FailureKind.QUOTA, "login": FailureKind.ACCESS, "failed": FailureKind.FAILED}


def _build_launch_spec(invocation: Invocation) -> LaunchSpec:
    agent = invocation.agent
    env = {"CREWBOARD_BUDGET_USD": f"{invocation.budget_usd:.2f}"}
    if agent.model:
        env["CREWBOARD_MODEL"] = agent.model
    assert agent.command, "an agent of kind command must have a command"
    return LaunchSpec([*agent.command, *agent.args], env, invocation.prompt)


def _parse_output(run: FinishedRun) -> ParsedOutput:
    status_object = next(iter_json_lines(run.output.rstrip().rpartition("\n")[2].strip()), {})
    failure = None
    if kind := _FAILURE_KINDS.get(reported_kind := get_string(status_object, "trouble")):
        failure = AgentFailure(
            kind,
            get_string(status_object, "detail") or f"The command reported “{reported_kind}”.",
            _parse_reset_time(status_object),
        )
    return ParsedOutput(run.output, get_number(status_object, "cost_usd"), failure)


def _parse_reset_time(status_object: Json) -> datetime | None:
    with suppress(ValueError, OverflowError):
        return datetime.fromisoformat(get_string(status_object, "reset_at")).astimezone(UTC)
    return parse_epoch_seconds(get_number(status_object, "reset_at"))


ADAPTER = Adapter(_build_launch_spec, _parse_output)
