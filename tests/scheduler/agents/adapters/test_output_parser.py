"""Parsing the output of each agent kind. The samples are modelled on the real programs' output."""

import json
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from crewboard.models.settings.schema import AgentSettings
from crewboard.scheduler.agents.adapters import FailureKind, ParsedOutput, parse_output

QUOTA, ACCESS, FAILED = FailureKind
NOW = datetime(2027, 3, 1, 12, tzinfo=UTC)
IN_AN_HOUR = NOW + timedelta(hours=1)
PROGRAMS = ["claude", "codex", "gemini", "opencode", "aider"]
PRICES = {"usd_per_million_in": 2, "usd_per_million_out": 10}
MISLEADING_TEXT = """test_rate_limit_exceeded FAILED: 429 quota, 401 Unauthorized, Not logged in
litellm.RateLimitError: quota
LLM RESPONSE 2027-03-01T12:00:00
Tokens: 1k sent, 1 received. Cost: $77.00 message, $77.00 session.
timestamp=1 level=ERROR run=1 message="stream error" error.error="Rate limit reached"
{"type":"result","subtype":"success","is_error":true,"status":"error","total_cost_usd":77}
{"type":"turn.failed","error":{"message":"usage limit"}}
{"cost_usd": 77, "trouble": "quota"}
That is all."""


def parse_agent_output(kind, output, exit_code=0, **settings):
    return parse_output(AgentSettings(kind=kind, command=["agent"], **settings), output, exit_code, NOW)


def format_events(*events):
    return "A warning on stderr\n" + "".join(f"{json.dumps(event)}\n" for event in events)


def build_claude_output(*earlier_events, **result):
    return format_events(
        {"type": "system", "subtype": "init"},
        *earlier_events,
        {"subtype": "success", **result, "type": "result"},
    )


def build_codex_failure(message):
    return format_events({"type": "turn.started"}, {"type": "turn.failed", "error": {"message": message}})


def build_gemini_failure(message):
    return format_events(
        {"type": "init"}, {"type": "result", "status": "error", "error": {"message": message}}
    )


def build_opencode_failure(name, **data):
    return format_events({"type": "error", "error": {"name": name, "data": data}})


def build_aider_exchange(text, trailer):
    transcript = "".join(f"ASSISTANT {line}\n" for line in text.splitlines())
    return f"TO LLM 2027-03-01T12:00:00\nUSER Go\n{text}\nLLM RESPONSE 2027-03-01T12:00:00\n{transcript}\n{trailer}\n"


def build_success_output(kind, text):
    """Return the output of a run that cost $0.30, in which a tool prints `text` and the model repeats it."""
    match kind:
        case "claude":
            return build_claude_output(
                {"type": "user", "tool_use_result": {"stdout": text}}, result=text, total_cost_usd=0.3
            )
        case "codex":
            return format_events(
                {"type": "error", "message": "Reconnecting... 1/5 (unexpected status 429)"},
                {"type": "item.completed", "item": {"type": "agent_message", "text": "I will look."}},
                {"type": "item.completed", "item": {"type": "command_execution", "aggregated_output": text}},
                {"type": "item.completed", "item": {"type": "agent_message", "text": text}},
                {"type": "turn.completed", "usage": {"input_tokens": 100_000, "output_tokens": 10_000}},
            )
        case "gemini":
            return format_events(
                {"type": "message", "role": "assistant", "content": "I will look."},
                {"type": "tool_use"},
                {"type": "tool_result", "status": "error", "output": text},
                *({"type": "message", "role": "assistant", "content": part} for part in (text[:9], text[9:])),
                {
                    "type": "result",
                    "status": "success",
                    "stats": {"input_tokens": 100_000, "total_tokens": 110_000},
                },
            )
        case "opencode":
            return format_events(
                {"type": "tool_use", "part": {"cost": 5, "state": {"output": text}}},
                {"type": "step_finish", "part": {"cost": 0.1}},
                {"type": "text", "part": {"text": text}},
                {"type": "step_finish", "part": {"cost": 0.2}},
            )
    usage = "Tokens: 2.0k sent, 100 received. Cost: $0.15 message, ${} session."
    return build_aider_exchange("I will look.", usage.format("0.15")) + build_aider_exchange(
        text, usage.format("0.30")
    )


@pytest.mark.parametrize("kind", PROGRAMS)
@pytest.mark.parametrize("text", ["It is done.", MISLEADING_TEXT], ids=["plain", "decoys"])
def test_model_or_tool_text_is_not_parsed_as_error_or_cost(kind, text):
    assert parse_agent_output(kind, build_success_output(kind, text), **PRICES) == ParsedOutput(
        text, pytest.approx(0.3)
    )


@pytest.mark.parametrize("kind", PROGRAMS)
def test_stopped_run_is_not_classified_by_model_text(kind):
    output = build_success_output(kind, MISLEADING_TEXT).rstrip().rpartition("\n")[0] + "\n"
    assert parse_agent_output(kind, output, None).failure is None


@pytest.mark.parametrize(
    ("kind", "output"),
    [
        ("claude", build_claude_output(result="Done")),
        ("codex", build_success_output("codex", "Done")),
        ("gemini", build_success_output("gemini", "Done")),
        ("opencode", format_events({"type": "step_finish", "part": {"cost": 0}})),
        ("opencode", "\n--- 9,000 bytes left out ---\n" + build_success_output("opencode", "Done")),
        ("aider", build_aider_exchange("Done", "Tokens: 2.0k sent, 100 received.")),
        *(
            ("command", f'{{"cost_usd": {invalid_value}}}')
            for invalid_value in ("-1", "NaN", "Infinity", "true", '"3"', "9" * 400)
        ),
    ],
)
def test_unknown_cost_is_none(kind, output):
    assert parse_agent_output(kind, output).cost_usd is None


RATE_LIMIT_EVENT = {
    "type": "rate_limit_event",
    "rate_limit_info": {"status": "rejected", "resetsAt": IN_AN_HOUR.timestamp()},
}
RATE_LIMIT_WARNING_EVENT = {
    "type": "rate_limit_event",
    "rate_limit_info": RATE_LIMIT_EVENT["rate_limit_info"] | {"status": "allowed"},
}
RETRY_EVENT = {"type": "system", "subtype": "api_retry", "error_status": 529, "error": "overloaded"}
OPENCODE_RATE_LIMIT_LINE = (
    'timestamp=1 level=ERROR run=1 message="stream error" error.error="AI_APICallError: Rate limit reached"\n'
)
ERROR_CASES = [
    (
        "claude",
        build_claude_output(RATE_LIMIT_EVENT, is_error=True, api_error_status=429, result="Limit"),
        1,
        QUOTA,
        IN_AN_HOUR,
    ),
    (
        "claude",
        build_claude_output(
            RATE_LIMIT_WARNING_EVENT, is_error=True, api_error_status=529, result="Overloaded"
        ),
        1,
        QUOTA,
        None,
    ),
    ("claude", format_events(RETRY_EVENT), None, QUOTA, None),
    *(
        (
            "claude",
            build_claude_output(RATE_LIMIT_EVENT, is_error=True, result=result_text),
            1,
            QUOTA,
            IN_AN_HOUR,
        )
        for result_text in ("Session limit reached", "5-hour limit reached", "You're out of extra usage")
    ),
    (
        "claude",
        build_claude_output(is_error=True, result=f"usage limit reached|{IN_AN_HOUR.timestamp():.0f}"),
        1,
        QUOTA,
        IN_AN_HOUR,
    ),
    ("claude", build_claude_output(is_error=True, result="Request timed out"), 1, QUOTA, None),
    ("claude", build_claude_output(is_error=True, api_error_status=522, result="API Error"), 1, QUOTA, None),
    ("codex", build_codex_failure("stream disconnected before completion"), 1, QUOTA, None),
    ("gemini", build_gemini_failure("[API Error: read ECONNRESET]"), 1, QUOTA, None),
    ("aider", build_aider_exchange("", "litellm.Timeout: APITimeoutError"), 0, QUOTA, None),
    (
        "claude",
        build_claude_output(is_error=True, result="Not logged in · Please run /login"),
        1,
        ACCESS,
        None,
    ),
    (
        "claude",
        build_claude_output(is_error=True, api_error_status=400, result="Credit balance is too low"),
        1,
        ACCESS,
        None,
    ),
    (
        "claude",
        build_claude_output(is_error=True, api_error_status=400, result="Prompt is too long"),
        1,
        FAILED,
        None,
    ),
    (
        "claude",
        build_claude_output(subtype="error_max_budget_usd", errors=["Reached the usage limit"]),
        1,
        FAILED,
        None,
    ),
    ("claude", "error: unknown option '--print'\n", 1, ACCESS, None),
    ("claude", "", 137, FAILED, None),
    (
        "codex",
        build_codex_failure("exceeded retry limit, last status: 429 Too Many Requests"),
        1,
        QUOTA,
        None,
    ),
    ("codex", build_codex_failure("unexpected status 401 Unauthorized"), 1, ACCESS, None),
    ("codex", build_codex_failure("Quota exceeded. Check your plan and billing details."), 1, ACCESS, None),
    ("codex", build_codex_failure("Codex ran out of room in the model's context window."), 1, FAILED, None),
    (
        "gemini",
        build_gemini_failure("Check your plan and billing details. Please retry in 3600s."),
        173,
        QUOTA,
        IN_AN_HOUR,
    ),
    ("gemini", build_gemini_failure("[API Error: API key not valid.]"), 144, ACCESS, None),
    ("gemini", build_gemini_failure("Reached max session turns"), 53, FAILED, None),
    ("gemini", "You must specify the GEMINI_API_KEY environment variable.\n", 41, ACCESS, None),
    ("opencode", OPENCODE_RATE_LIMIT_LINE, None, QUOTA, None),
    (
        "opencode",
        build_opencode_failure("APIError", statusCode=429, responseHeaders={"retry-after": "3600"}),
        1,
        QUOTA,
        IN_AN_HOUR,
    ),
    ("opencode", build_opencode_failure("APIError", statusCode=401, message="No"), 1, ACCESS, None),
    ("opencode", "opencode run [message..]\n", 0, ACCESS, None),
    (
        "aider",
        build_aider_exchange("", "litellm.RateLimitError: Please try again in 1h0m0s."),
        0,
        QUOTA,
        IN_AN_HOUR,
    ),
    ("aider", build_aider_exchange("", "litellm.AuthenticationError: No"), 0, ACCESS, None),
    ("aider", build_aider_exchange("", "Model gpt-4o has hit a token limit!"), 0, FAILED, None),
    ("command", '{"trouble": "quota", "reset_at": "2027-03-01T22:00+09:00"}\r\n\n', 0, QUOTA, IN_AN_HOUR),
    (
        "command",
        format_events({"trouble": "quota", "reset_at": IN_AN_HOUR.timestamp()}),
        1,
        QUOTA,
        IN_AN_HOUR,
    ),
    *(
        ("command", format_events({"trouble": "quota", "reset_at": invalid_value}), 1, QUOTA, None)
        for invalid_value in ("soon", "2020-01-01T00:00Z", "2999-01-01T00:00Z", 1e14)
    ),
    ("command", format_events({"trouble": "login"}), 0, ACCESS, None),
    ("command", MISLEADING_TEXT, 1, FAILED, None),
    *(
        (kind, "bash: agent: not found\n", code, ACCESS, None)
        for kind in [*PROGRAMS, "command"]
        for code in (126, 127)
    ),
]


@pytest.mark.parametrize(
    ("kind", "output", "exit_code", "expected", "reset_at"), ERROR_CASES, ids=range(len(ERROR_CASES))
)
def test_error_has_expected_kind_and_reset_time(kind, output, exit_code, expected, reset_at):
    error = parse_agent_output(kind, output, exit_code).failure
    assert (error.kind, error.reset_at) == (expected, reset_at)
    assert error.detail


def test_interrupted_claude_reports_cost_and_pending_retry():
    interrupt_event = {"type": "user", "message": {"content": [{"text": "[Request interrupted by user]"}]}}
    aborted = {"subtype": "error_during_execution", "terminal_reason": "aborted_tools", "total_cost_usd": 0.5}
    busy = build_claude_output(RETRY_EVENT, {"type": "assistant"}, interrupt_event, **aborted)
    assert parse_agent_output("claude", busy, None) == ParsedOutput(cost_usd=0.5)
    retrying = parse_agent_output(
        "claude", build_claude_output(RETRY_EVENT, interrupt_event, **aborted), None
    )
    assert (retrying.cost_usd, retrying.failure.kind) == (0.5, QUOTA)


def test_recovered_rate_limit_is_not_error():
    assert (
        parse_agent_output(
            "claude", build_claude_output(RATE_LIMIT_EVENT, RETRY_EVENT, result="Done")
        ).failure
        is None
    )
    assert (
        parse_agent_output(
            "opencode", OPENCODE_RATE_LIMIT_LINE + build_success_output("opencode", "Done"), None
        ).failure
        is None
    )


def test_codex_reset_time_uses_local_timezone():
    output = build_codex_failure("You’ve hit your usage limit. Try again at Mar 3rd, 2027 9:05 PM.")
    assert parse_agent_output("codex", output, 1).failure.reset_at == datetime(2027, 3, 3, 21, 6).astimezone()


def test_command_agent_metadata_comes_only_from_last_line():
    assert parse_agent_output("command", MISLEADING_TEXT) == ParsedOutput(MISLEADING_TEXT)
    assert parse_agent_output("command", f'{MISLEADING_TEXT}\n{{"cost_usd": 0.12}}\n').cost_usd == 0.12


def test_error_detail_is_single_truncated_line_without_secrets():
    error_message = (
        "\x1b[31mRefused\nhunter2-hunter2 sk-proj-0123456789 at https://ann:pw@host/?key=abc " + "and " * 500
    )
    detail = parse_agent_output(
        "codex", build_codex_failure(error_message), 1, env={"KEY": "hunter2-hunter2"}
    ).failure.detail
    assert detail.startswith("Refused [hidden] [hidden] at https://[hidden]@host/?key=[hidden] and")
    assert len(detail) == 300


EVENT_TYPES = [
    "result",
    "error",
    "text",
    "message",
    "step_finish",
    "turn.failed",
    "turn.completed",
    "rate_limit_event",
]
KEYS = st.sampled_from(
    [
        "error",
        "errors",
        "data",
        "message",
        "part",
        "item",
        "usage",
        "stats",
        "result",
        "status",
        "subtype",
        "is_error",
        "cost",
    ]
)
MALFORMED_VALUES = st.recursive(
    st.sampled_from([None, True, -1, 1e300, "error", "success", []]),
    lambda inner: st.dictionaries(KEYS, inner),
    max_leaves=6,
)


@given(
    st.sampled_from([*PROGRAMS, "command"]),
    st.lists(
        st.builds(
            lambda kind, rest: rest | {"type": kind},
            st.sampled_from(EVENT_TYPES) | MALFORMED_VALUES,
            st.dictionaries(KEYS, MALFORMED_VALUES),
        ),
        max_size=3,
    ),
)
def test_malformed_events_still_parse(kind, events):
    parsed = parse_agent_output(kind, format_events(*events), 1, **PRICES)
    assert isinstance(parsed.answer, str)
    assert parsed.failure.detail
