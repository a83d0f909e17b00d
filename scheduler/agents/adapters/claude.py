"""The adapter for Claude Code."""

from crewboard.scheduler.agents.adapters.base import (
    Adapter,
    AgentFailure,
    FailureKind,
    FinishedRun,
    Invocation,
    LaunchSpec,
    ParsedOutput,
)
from crewboard.scheduler.agents.adapters.error_classifier import (
    classify_error,
    parse_epoch_seconds,
    parse_startup_failure,
)
from crewboard.scheduler.agents.adapters.json_extractor import (
    find_last_event,
    get_nested_value,
    get_number,
    get_string,
    parse_events,
)
from crewboard.scheduler.jobs.shim.protocol import INTERRUPT_FIRST_VARIABLE

# Unlike the single-result format, the stream produces output that resets the silence timeout.
_BASE_ARGUMENTS = ("--print", "--output-format=stream-json", "--verbose")
_EDIT_ARGUMENTS = ("--permission-mode=acceptEdits", "--allowedTools=Bash")
_READ_ONLY_ARGUMENTS = (
    "--permission-mode=dontAsk",
    "--tools=Read,Grep,Glob",
    "--setting-sources=user",
    "--strict-mcp-config",
)
_MIN_BUDGET_USD = 0.01
_ENV = {
    # A bot started from Claude Code inherits this variable, and Claude Code refuses to run nested.
    "CLAUDECODE": "",
    # On SIGTERM, Claude Code exits without reporting its cost.
    INTERRUPT_FIRST_VARIABLE: "1",
}


def _build_launch_spec(invocation: Invocation) -> LaunchSpec:
    budget = f"--max-budget-usd={max(invocation.budget_usd, _MIN_BUDGET_USD):.2f}"
    argv = invocation.build_argv(
        "claude",
        *_BASE_ARGUMENTS,
        budget,
        *(_EDIT_ARGUMENTS if invocation.may_edit else _READ_ONLY_ARGUMENTS),
    )
    return LaunchSpec(argv, _ENV, invocation.prompt, ignored_artifacts=("**/.claude/settings.local.json",))


def _parse_output(run: FinishedRun) -> ParsedOutput:
    if not (events := parse_events(run.output)):
        return parse_startup_failure(run)
    result = find_last_event(events, "result")
    text, cost = get_string(result, "result"), get_number(result, "total_cost_usd")
    if not result or (run.exit_code is None and get_string(result, "terminal_reason").startswith("aborted")):
        # On SIGINT, Claude Code appends a "user" event and a "result" event that states no cause.
        last_event = next(
            (event for event in reversed(events) if event.get("type") not in ("user", "result")), {}
        )
        if last_event.get("subtype") != "api_retry":
            return ParsedOutput(cost_usd=cost)
        error_message = f"Claude Code was still retrying after {get_string(last_event, 'error')}."
        return ParsedOutput(
            "", cost, classify_error(error_message, run.now, get_number(last_event, "error_status"))
        )
    if (subtype := get_string(result, "subtype")) != "success":
        errors = result["errors"] if isinstance(result.get("errors"), list) else []
        return ParsedOutput(
            text,
            cost,
            AgentFailure(
                FailureKind.FAILED, " ".join(map(str, errors)) or f"Claude Code ended with “{subtype}”."
            ),
        )
    if not result.get("is_error"):
        return ParsedOutput(text, cost)
    # An API failure has the subtype "success", with the error message as its result.
    rate_limit = get_nested_value(find_last_event(events, "rate_limit_event"), "rate_limit_info")
    reset_at = (
        parse_epoch_seconds(get_number(rate_limit, "resetsAt"))
        if get_nested_value(rate_limit, "status") == "rejected"
        else None
    )
    return ParsedOutput(
        "", cost, classify_error(text, run.now, get_number(result, "api_error_status"), reset_at)
    )


ADAPTER = Adapter(_build_launch_spec, _parse_output)
