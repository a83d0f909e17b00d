"""The adapter for aider."""

import re

from crewboard.scheduler.agents.adapters.base import (
    Adapter,
    FinishedRun,
    Invocation,
    LaunchSpec,
    ParsedOutput,
)
from crewboard.scheduler.agents.adapters.error_classifier import classify_error, parse_startup_failure

_BASE_ARGUMENTS = (
    *("--message-file=/dev/stdin", "--yes-always"),
    *("--no-auto-commits", "--no-dirty-commits", "--no-gitignore"),
    *("--no-pretty", "--no-stream", "--no-fancy-input", "--no-detect-urls", "--no-suggest-shell-commands"),
    *("--no-check-update", "--no-analytics", "--no-show-release-notes", "--no-show-model-warnings"),
    # aider prints plain text and always exits 0. This transcript separates the model's output from aider's own.
    "--llm-history-file=/dev/stderr",
)
_READ_ONLY_ARGUMENTS = ("--chat-mode=ask", "--no-git")
# Otherwise aider wraps its error messages and, because --yes-always confirms every prompt, opens their URLs.
_ENV = {"COLUMNS": "100000", "BROWSER": "true"}
_RESPONSE_PATTERN = re.compile(
    r"^LLM RESPONSE [\dT:-]+\n((?:ASSISTANT .*\n)*+)\n*+(?:Tokens: (.*(?:\nCost: .*)?))?", re.MULTILINE
)
_SESSION_COST_PATTERN = re.compile(r"\$(\d{1,9}\.\d+) session\.$")
_ERROR_PATTERN = re.compile(r"^litellm\..*|^Model .* has hit a token limit!", re.MULTILINE)


def _build_launch_spec(invocation: Invocation) -> LaunchSpec:
    # aider would interpret a message that starts with / or ! as a command.
    prompt = f"\n{invocation.prompt}"
    if invocation.may_edit:
        return LaunchSpec(invocation.build_argv("aider", *_BASE_ARGUMENTS), _ENV, prompt, (".aider*",))
    return LaunchSpec(
        invocation.wrap_in_empty_directory(
            invocation.build_argv("aider", *_BASE_ARGUMENTS, *_READ_ONLY_ARGUMENTS)
        ),
        _ENV,
        prompt,
    )


def _parse_output(run: FinishedRun) -> ParsedOutput:
    if not (responses := list(_RESPONSE_PATTERN.finditer(run.output))):
        return parse_startup_failure(run)
    last_response = responses[-1]
    answer = "\n".join(line.removeprefix("ASSISTANT ") for line in last_response[1].split("\n")).strip()
    usage = next((response[2] for response in reversed(responses) if response[2]), "")
    cost = float(cost_match[1]) if (cost_match := _SESSION_COST_PATTERN.search(usage)) else None
    if answer:
        return ParsedOutput(answer, cost)
    error_match = _ERROR_PATTERN.search(run.output, last_response.end(1))
    return ParsedOutput(
        "", cost, classify_error(error_match[0] if error_match else "The model gave no answer.", run.now)
    )


ADAPTER = Adapter(_build_launch_spec, _parse_output)
