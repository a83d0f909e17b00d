"""The adapter for OpenAI-compatible endpoints, which `chat_completion` calls in a separate process."""

import sys

from crewboard.scheduler.agents import chat_completion
from crewboard.scheduler.agents.adapters.base import (
    Adapter,
    FinishedRun,
    Invocation,
    LaunchSpec,
    ParsedOutput,
)
from crewboard.scheduler.agents.adapters.error_classifier import classify_error, parse_retry_after
from crewboard.scheduler.agents.adapters.json_extractor import (
    find_last_event,
    get_number,
    get_string,
    parse_events,
)

_KEY_VARIABLE = "CREWBOARD_ENDPOINT_KEY"


def _build_launch_spec(invocation: Invocation) -> LaunchSpec:
    agent = invocation.agent
    # The URL may contain a password, so it is not passed in the arguments, which are visible.
    env = {chat_completion.URL_VARIABLE: f"{agent.base_url}/chat/completions"}
    assert agent.model, "an agent of kind openai must have a model"
    argv = [sys.executable, "-I", "-m", chat_completion.__name__, agent.model]
    if agent.api_key:
        env[_KEY_VARIABLE] = agent.api_key.get_secret_value()
    if key_variable := _KEY_VARIABLE if agent.api_key else agent.api_key_env:
        argv.append(key_variable)
    return LaunchSpec(argv, env, invocation.prompt)


def _parse_output(run: FinishedRun) -> ParsedOutput:
    result = find_last_event(parse_events(run.output), "result")
    usage = result.get("usage")
    cost = get_number(usage, "cost")
    if cost is None:
        cost = run.calculate_cost(get_number(usage, "prompt_tokens"), get_number(usage, "completion_tokens"))
    if error_message := get_string(result, "error"):
        reset_at = parse_retry_after(get_string(result, "retry_after"), run.now)
        return ParsedOutput(
            "", cost, classify_error(error_message, run.now, get_number(result, "status"), reset_at)
        )
    answer = get_string(result, "answer").strip()
    # Some servers include the reasoning, which may contain draft verdicts.
    return ParsedOutput(
        answer.partition("</think>")[2].strip() if answer.startswith("<think>") else answer, cost
    )


ADAPTER = Adapter(_build_launch_spec, _parse_output)
