"""The adapter for Gemini CLI."""

import shlex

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
    get_number,
    get_string,
    parse_events,
)

_BASE_ARGUMENTS = ("--output-format=stream-json",)
# Gemini CLI runs unattended only in a trusted workspace, and then applies that workspace's configuration.
_ENV = {"GEMINI_CLI_TRUST_WORKSPACE": "true"}
# Gemini CLI follows a GEMINI.md in any readable directory, so planners and reviewers get a copy without these.
_EXCLUDED_NAMES = (".git", ".gemini", ".agents", ".env", "[Gg][Ee][Mm][Ii][Nn][Ii].[Mm][Dd]")


def _build_launch_spec(invocation: Invocation) -> LaunchSpec:
    if invocation.may_edit:
        return LaunchSpec(
            invocation.build_argv("gemini", *_BASE_ARGUMENTS, "--approval-mode=yolo"), _ENV, invocation.prompt
        )
    # In an unattended run, the default approval mode has no tool that edits files or runs commands.
    argv = invocation.build_argv("gemini", *_BASE_ARGUMENTS, "--approval-mode=default")
    exclusions = [f"--exclude={name}" for name in _EXCLUDED_NAMES]
    tar_command = shlex.join(["tar", "-cf", "-", *exclusions, "-C", str(invocation.working_directory), "."])
    argv = invocation.wrap_in_empty_directory(argv, f"{tar_command} | tar -xf -")
    return LaunchSpec(argv, _ENV, invocation.prompt)


def _parse_output(run: FinishedRun) -> ParsedOutput:
    if not (events := parse_events(run.output)):
        return parse_startup_failure(run)
    answer_chunks: list[str] = []
    for event in events:
        if event["type"] == "tool_use":
            answer_chunks.clear()
        elif event["type"] == "message" and event.get("role") == "assistant":
            answer_chunks.append(get_string(event, "content"))
    result = find_last_event(events[-1:], "result")
    input_tokens, total_tokens = (
        get_number(result, "stats", key) for key in ("input_tokens", "total_tokens")
    )
    # The reported output token count excludes thinking tokens, which are also billed.
    cost = (
        run.calculate_cost(input_tokens, max(total_tokens - input_tokens, 0))
        if total_tokens and input_tokens
        else None
    )
    failure = None
    if result.get("status") == "error":
        error_message = get_string(result, "error", "message") or get_string(
            find_last_event(events, "error"), "message"
        )
        failure = classify_error(error_message, run.now, _infer_http_status(run.exit_code))
    return ParsedOutput("".join(answer_chunks), cost, failure)


def _infer_http_status(exit_code: int | None) -> int | None:
    """Return the HTTP status that Gemini CLI exited with. `exit_code` holds only its low byte."""
    return next((status for status in (401, 403, 404, 429, 500, 503) if status % 256 == exit_code), None)


ADAPTER = Adapter(_build_launch_spec, _parse_output)
