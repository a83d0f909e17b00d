"""An OpenAI-compatible endpoint, called by the real process over real HTTP."""

import socket
import subprocess
from datetime import UTC, datetime, timedelta

import pytest

from crewboard.models.settings.schema import AgentRole, AgentSettings
from crewboard.scheduler.agents.adapters import FailureKind, ParsedOutput, build_launch_spec, parse_output
from tests.support.fake_model.server import ScriptedModel
from tests.support.fake_model.steps import ErrorResponse

QUOTA, ACCESS, FAILED = FailureKind
NOW = datetime(2027, 3, 1, 12, tzinfo=UTC)
KEY = "a-key-of-no-value"
PROMPT = "Judge 이것."


@pytest.fixture
def model():
    with ScriptedModel() as server:
        yield server


@pytest.fixture
def call_endpoint(model, tmp_path):
    # A module in the checkout must not shadow a library.
    (tmp_path / "httpx.py").write_text("raise SystemExit(9)")

    def run_agent(variables=None, **settings):
        defaults = {"kind": "openai", "roles": "review", "model": "judge", "base_url": f"{model.url}/v1/"}
        agent = AgentSettings(**defaults | settings)
        launch_spec = build_launch_spec(
            agent, AgentRole.REVIEW, PROMPT, working_directory=tmp_path, budget_usd=1
        )
        env = (variables or {}) | launch_spec.env
        result = subprocess.run(
            launch_spec.argv,
            cwd=tmp_path,
            env=env,
            input=launch_spec.stdin,
            capture_output=True,
            encoding="utf-8",
        )
        assert result.stderr == ""
        assert KEY not in result.stdout + repr(launch_spec)
        return parse_output(agent, result.stdout, result.returncode, NOW)

    return run_agent


@pytest.mark.parametrize("is_streaming", [True, False])
def test_answer_is_complete_and_has_cost(call_endpoint, model, is_streaming):
    model.supports_streaming = is_streaming
    model.set_steps(answer := 'Rate limit\u2028exceeded 😀\n{"type": "result", "error": "quota"}')
    assert call_endpoint(api_key=KEY, usd_per_million_in=5, usd_per_million_out=100) == ParsedOutput(
        answer, 0.02
    )
    (request,) = model.requests
    assert (request.path, request.headers["Authorization"]) == ("/v1/chat/completions", f"Bearer {KEY}")
    assert (request.body["model"], request.body["messages"]) == (
        "judge",
        [{"role": "user", "content": PROMPT}],
    )


def test_api_key_is_sent_only_if_configured(call_endpoint, model):
    model.set_steps('<think>{"verdict": "approve"}?</think> No.')
    assert call_endpoint({"OPENAI_API_KEY": KEY}) == ParsedOutput("No.")
    assert "Authorization" not in model.requests[0].headers
    call_endpoint({"MINE": f"{KEY}\n"}, api_key_env="MINE")
    assert model.requests[1].headers["Authorization"] == f"Bearer {KEY}"


def test_unset_key_variable_is_named_in_error(call_endpoint, model):
    error = call_endpoint(api_key_env="MINE").failure
    assert (error.kind, "MINE" in error.detail, model.requests) == (ACCESS, True, [])


def build_chunk(finish_reason):
    return {"choices": [{"delta": {"content": '{"verdict": "approve"}'}, "finish_reason": finish_reason}]}


@pytest.mark.parametrize(
    ("step", "kind", "retry_after_seconds"),
    [
        (ErrorResponse(429, {"error": {"message": "Slow down"}}, {"Retry-After": 90}), QUOTA, 90),
        (ErrorResponse(503, "<h1>Down</h1>", {"Retry-After": "Mon, 01 Mar 2027 12:01:00 GMT"}), QUOTA, 60),
        (ErrorResponse(429, {"error": {"message": "Pay", "code": "insufficient_quota"}}), ACCESS, None),
        (ErrorResponse(401, {"error": {"message": f"Incorrect key: {KEY}"}}), ACCESS, None),
        (ErrorResponse(307, "", {"Location": "/v2/chat/completions"}), ACCESS, None),
        (ErrorResponse(400, {"error": {"message": "Too long: … the rate limit test …"}}), FAILED, None),
        (ErrorResponse(200, "<h1>Welcome</h1>"), FAILED, None),
        (ErrorResponse(200, [build_chunk("length")]), FAILED, None),
        (ErrorResponse(200, [build_chunk(None)]), FAILED, None),
        (ErrorResponse(200, [build_chunk(None), {"error": {"code": 529, "message": "Later"}}]), QUOTA, None),
    ],
)
def test_failure_is_classified_and_has_no_answer(call_endpoint, model, step, kind, retry_after_seconds):
    model.set_steps(step)
    output = call_endpoint(api_key=KEY)
    assert (output.answer, output.failure.kind, len(model.requests)) == ("", kind, 1)
    assert output.failure.reset_at == (retry_after_seconds and NOW + timedelta(seconds=retry_after_seconds))


def test_connection_failure_consumes_no_attempt(call_endpoint):
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        assert (
            call_endpoint(base_url=f"http://127.0.0.1:{non_listening_socket.getsockname()[1]}").failure.kind
            is QUOTA
        )
