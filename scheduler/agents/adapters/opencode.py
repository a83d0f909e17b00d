"""The adapter for opencode."""

import json
import re

from crewboard.scheduler.agents.adapters.base import (
    Adapter,
    AgentFailure,
    FinishedRun,
    Invocation,
    LaunchSpec,
    ParsedOutput,
)
from crewboard.scheduler.agents.adapters.error_classifier import (
    classify_error,
    parse_retry_after,
    parse_startup_failure,
)
from crewboard.scheduler.agents.adapters.json_extractor import (
    Json,
    find_last_event,
    get_nested_value,
    get_number,
    get_string,
    iter_json_lines,
    parse_events,
)

# opencode waits for a rate limit to reset without emitting an event; only its log reports the error.
_BASE_ARGUMENTS = ("run", "--format=json", "--title=Crewboard", "--print-logs", "--log-level=ERROR")
_READ_ONLY_PERMISSIONS = {"*": "deny", "read": "allow", "grep": "allow", "glob": "allow", "list": "allow"}
_LOGGED_ERROR_PATTERN = re.compile(
    r'^timestamp=\S+ level=ERROR run=\S+ message=(?:failed|"stream error") '
    r'[^\n]*?\berror(?:\.error)?="((?:[^"\\\n]|\\.)*+)"',
    re.MULTILINE,
)
_LOG_GAP_PATTERN = re.compile(r"^--- [\d,]+ bytes left out ---$", re.MULTILINE)


def _build_launch_spec(invocation: Invocation) -> LaunchSpec:
    if invocation.may_edit:
        # opencode uses PWD instead of its actual working directory.
        return LaunchSpec(
            invocation.build_argv("opencode", *_BASE_ARGUMENTS, "--auto"),
            {"PWD": str(invocation.working_directory)},
            invocation.prompt,
        )
    # Even with OPENCODE_DISABLE_PROJECT_CONFIG, opencode runs the plugins in its working directory.
    permissions = _READ_ONLY_PERMISSIONS | {
        "external_directory": {"*": "deny", f"{invocation.working_directory}/*": "allow"}
    }
    argv = invocation.wrap_in_empty_directory(invocation.build_argv("opencode", *_BASE_ARGUMENTS))
    return LaunchSpec(argv, {"OPENCODE_PERMISSION": json.dumps(permissions)}, invocation.isolated_prompt)


def _parse_output(run: FinishedRun) -> ParsedOutput:
    events = parse_events(run.output)
    logged_errors = _LOGGED_ERROR_PATTERN.findall(run.output[run.output.rfind('\n{"type"') + 1 :])
    failure = None
    if error := get_nested_value(find_last_event(events[-1:], "error"), "error"):
        failure = _classify_error_event(run, error)
    elif logged_errors and run.exit_code != 0:
        failure = classify_error(logged_errors[-1], run.now)
    elif not events:
        return parse_startup_failure(run)
    # opencode reports a cost of zero for an unknown model.
    steps = (event for event in iter_json_lines(run.output) if event.get("type") == "step_finish")
    cost = sum(get_number(step, "part", "cost") or 0 for step in steps)
    answer = get_string(find_last_event(events, "text"), "part", "text")
    return ParsedOutput(answer, cost if cost and not _LOG_GAP_PATTERN.search(run.output) else None, failure)


def _classify_error_event(run: FinishedRun, error: Json) -> AgentFailure:
    name, message = get_string(error, "name"), get_string(error, "data", "message")
    if name == "UnknownError" and (logged_errors := _LOGGED_ERROR_PATTERN.findall(run.output)):
        message = logged_errors[-1]
    reset_at = parse_retry_after(get_string(error, "data", "responseHeaders", "retry-after"), run.now)
    return classify_error(f"{name}: {message}", run.now, get_number(error, "data", "statusCode"), reset_at)


ADAPTER = Adapter(_build_launch_spec, _parse_output)
