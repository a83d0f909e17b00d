"""The adapter for Codex."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from crewboard.models.core.datetimes import parse_time_of_day
from crewboard.scheduler.agents.adapters.base import (
    Adapter,
    FinishedRun,
    Invocation,
    LaunchSpec,
    ParsedOutput,
)
from crewboard.scheduler.agents.adapters.error_classifier import classify_error, parse_startup_failure
from crewboard.scheduler.agents.adapters.json_extractor import (
    find_last_event,
    get_nested_value,
    get_number,
    get_string,
    parse_events,
)

_BASE_ARGUMENTS = ("exec", "--json", "--skip-git-repo-check")
_RESET_TIME_PATTERN = re.compile(
    r"try again at (?:(\w{3} \d+)\w\w, (\d{4}) )?(\d+:\d\d [AP]M)", re.IGNORECASE
)


def _build_launch_spec(invocation: Invocation) -> LaunchSpec:
    if invocation.may_edit:
        return LaunchSpec(
            invocation.build_argv("codex", *_BASE_ARGUMENTS, "--sandbox=workspace-write"),
            stdin=invocation.prompt,
        )
    # A worktree inherits the trust level that the user granted to its repository.
    argv = invocation.wrap_in_empty_directory(
        invocation.build_argv("codex", *_BASE_ARGUMENTS, "--sandbox=read-only")
    )
    return LaunchSpec(argv, stdin=invocation.isolated_prompt)


def _parse_output(run: FinishedRun) -> ParsedOutput:
    if not (events := parse_events(run.output)):
        return parse_startup_failure(run)
    messages = [event for event in events if get_nested_value(event, "item", "type") == "agent_message"]
    answer = get_string(find_last_event(messages, "item.completed"), "item", "text")
    usage = get_nested_value(find_last_event(events, "turn.completed"), "usage")
    cost = run.calculate_cost(get_number(usage, "input_tokens"), get_number(usage, "output_tokens"))
    # An error event that is followed by another event was only a reconnection.
    final_event = find_last_event(events, "turn.completed", "turn.failed") or find_last_event(
        events[-1:], "error"
    )
    error_message = get_string(final_event, "error", "message") or get_string(final_event, "message")
    failure = (
        classify_error(error_message, run.now, reset_at=_parse_reset_time(error_message, run.now))
        if error_message
        else None
    )
    return ParsedOutput(answer, cost, failure)


def _parse_reset_time(error_message: str, now: datetime) -> datetime | None:
    """Return the quota reset time in `error_message`, if any.

    Codex prints it in the local timezone, without seconds, and without the date if that is today.
    """
    with suppress(ValueError):
        if reset_match := _RESET_TIME_PATTERN.search(error_message):
            day, year, time_text = reset_match.groups()
            date = datetime.strptime(f"{day} {year}", "%b %d %Y") if day else now.astimezone()  # noqa: DTZ007
            return datetime.combine(date, parse_time_of_day(time_text)).astimezone(UTC) + timedelta(minutes=1)
    return None


ADAPTER = Adapter(_build_launch_spec, _parse_output)
