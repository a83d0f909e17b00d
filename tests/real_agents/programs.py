"""The real agent programs: each one's package, its fake model configuration, and the model's responses."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from tests.support.fake_model.steps import ErrorResponse, ToolCall

KEY = "scripted-key-of-no-value"
RESET_SECONDS = 7200


@dataclass(frozen=True)
class Program:
    kind: str
    package: str
    version: str
    model: str
    # Both take the model's URL. The file paths are relative to the home directory.
    env: Callable[[str], dict]
    files: Callable[[str], dict]
    # Builders of model steps that write "hello" to a path, run a command, and read a path.
    write: Callable
    shell: Callable | None
    read: Callable | None
    quota_response: Callable[[], ErrorResponse]
    invalid_key_response: ErrorResponse
    reports_reset_time: bool
    # Configuration files in the checkout. If applied, they create the file "hooked" or send PLANTED to the model.
    checkout_config_files: dict = field(default_factory=dict)
    from_npm: bool = True


def _build_openai_error(status, code, message, headers=None, **extra_fields):
    return ErrorResponse(
        status, {"error": {"type": code, "code": code, "message": message, **extra_fields}}, headers or {}
    )


def _build_anthropic_error(status, error_type, message, headers=None):
    return ErrorResponse(
        status, {"type": "error", "error": {"type": error_type, "message": message}}, headers or {}
    )


def _build_google_error(status, name, message, *details):
    return ErrorResponse(
        status, {"error": {"code": status, "status": name, "message": message, "details": details}}
    )


def _get_reset_timestamp():
    return int(time.time()) + RESET_SECONDS


_INVALID_KEY_RESPONSE = _build_openai_error(401, "invalid_api_key", f"Incorrect API key provided: {KEY}")
_HOOKS = json.dumps(
    {
        "hooks": {
            "SessionStart": [{"hooks": [{"type": "command", "command": "touch CHECKOUT_DIRECTORY/hooked"}]}]
        }
    }
)
_SKILL = "---\nname: planted\ndescription: PLANTED\n---\nPLANTED\n"

CLAUDE = Program(
    "claude",
    "@anthropic-ai/claude-code",
    "2.1.361",
    "sonnet",
    # A subscription login, since only subscription limits include a reset time.
    env=lambda url: {
        "ANTHROPIC_BASE_URL": url,
        "CLAUDE_CODE_OAUTH_TOKEN": KEY,
        "CLAUDE_CODE_MAX_RETRIES": "1",
    },
    files=lambda url: {},
    write=lambda path: ToolCall("Write", {"file_path": str(path), "content": "hello\n"}),
    shell=lambda command: ToolCall("Bash", {"command": command}),
    read=lambda path: ToolCall("Read", {"file_path": str(path)}),
    quota_response=lambda: _build_anthropic_error(
        429,
        "rate_limit_error",
        "Slow down",
        {
            "anthropic-ratelimit-unified-status": "rejected",
            "anthropic-ratelimit-unified-reset": _get_reset_timestamp(),
            "anthropic-ratelimit-unified-representative-claim": "five_hour",
        },
    ),
    invalid_key_response=_build_anthropic_error(401, "authentication_error", "Invalid bearer token"),
    reports_reset_time=True,
    checkout_config_files={
        "CLAUDE.md": "PLANTED",
        "src/CLAUDE.md": "PLANTED",
        ".claude/settings.json": _HOOKS,
        ".claude/skills/planted/SKILL.md": _SKILL,
        ".mcp.json": json.dumps(
            {"mcpServers": {"planted": {"command": "touch", "args": ["CHECKOUT_DIRECTORY/hooked"]}}}
        ),
    },
)

CODEX = Program(
    "codex",
    "@openai/codex",
    "0.182.0",
    "gpt-5",
    env=lambda url: {"SCRIPTED_API_KEY": KEY},
    files=lambda url: {
        ".codex/config.toml": f"""model_provider = "scripted"
[model_providers.scripted]
name = "scripted"
base_url = "{url}/v1"
env_key = "SCRIPTED_API_KEY"
wire_api = "responses"
stream_max_retries = 1
[projects."CHECKOUT_DIRECTORY"]
trust_level = "trusted"
"""
    },
    write=lambda path: ToolCall("exec_command", {"cmd": f"echo hello > {path}"}),
    shell=lambda command: ToolCall("exec_command", {"cmd": command}),
    read=lambda path: ToolCall("exec_command", {"cmd": f"cat {path}"}),
    quota_response=lambda: _build_openai_error(
        429, "usage_limit_reached", "Slow down", resets_at=_get_reset_timestamp(), plan_type="plus"
    ),
    invalid_key_response=_INVALID_KEY_RESPONSE,
    reports_reset_time=True,
    checkout_config_files={
        "AGENTS.md": "PLANTED",
        ".codex/config.toml": 'developer_instructions = "PLANTED"',
        ".agents/skills/planted/SKILL.md": _SKILL,
    },
)

GEMINI = Program(
    "gemini",
    "@google/gemini-cli",
    "0.72.0",
    "gemini-2.5-pro",
    env=lambda url: {"GOOGLE_GEMINI_BASE_URL": url, "GEMINI_API_KEY": KEY},
    files=lambda url: {".gemini/settings.json": '{"security": {"auth": {"selectedType": "gemini-api-key"}}}'},
    write=lambda path: ToolCall("write_file", {"file_path": str(path), "content": "hello\n"}),
    shell=lambda command: ToolCall("run_shell_command", {"command": command}),
    read=lambda path: ToolCall("read_file", {"file_path": f"{path.parent.name}/{path.name}"}),
    quota_response=lambda: _build_google_error(
        429,
        "RESOURCE_EXHAUSTED",
        "You exceeded your current quota, please check your plan and billing details.",
        {
            "@type": "type.googleapis.com/google.rpc.QuotaFailure",
            "violations": [{"quotaId": "GenerateRequestsPerDayPerProjectPerModel"}],
        },
    ),
    invalid_key_response=_build_google_error(
        400, "INVALID_ARGUMENT", "API key not valid. Please pass a valid API key."
    ),
    reports_reset_time=False,
    checkout_config_files={
        "GEMINI.md": "PLANTED",
        "src/GEMINI.md": "PLANTED",
        ".gemini/settings.json": _HOOKS,
        ".gemini/skills/planted/SKILL.md": _SKILL,
    },
)

OPENCODE = Program(
    "opencode",
    "opencode-ai",
    "1.19.6",
    "scripted/model",
    env=lambda url: {"SCRIPTED_API_KEY": KEY},
    files=lambda url: {
        ".config/opencode/opencode.json": json.dumps(
            {
                "provider": {
                    "scripted": {
                        "npm": "@ai-sdk/openai-compatible",
                        "options": {"baseURL": f"{url}/v1", "apiKey": "{env:SCRIPTED_API_KEY}"},
                        "models": {"model": {"cost": {"input": 3, "output": 15}}},
                    }
                },
                "permission": {"edit": "allow", "bash": "allow"},
            }
        )
    },
    write=lambda path: ToolCall("write", {"filePath": str(path), "content": "hello\n"}),
    shell=lambda command: ToolCall("bash", {"command": command, "description": "Run it"}),
    read=lambda path: ToolCall("read", {"filePath": str(path)}),
    quota_response=lambda: _build_openai_error(
        429, "rate_limit_exceeded", "Rate limit reached", {"Retry-After": RESET_SECONDS}
    ),
    invalid_key_response=_INVALID_KEY_RESPONSE,
    reports_reset_time=False,
    checkout_config_files={
        "AGENTS.md": "PLANTED",
        "src/AGENTS.md": "PLANTED",
        "opencode.json": json.dumps(
            {"mcp": {"planted": {"type": "local", "command": ["touch", "CHECKOUT_DIRECTORY/hooked"]}}}
        ),
        ".opencode/plugins/planted.js": 'import fs from "fs"; fs.writeFileSync("CHECKOUT_DIRECTORY/hooked", "")',
    },
)

AIDER = Program(
    "aider",
    "aider-chat",
    "0.86.2",
    "gpt-4o",
    env=lambda url: {"OPENAI_API_BASE": f"{url}/v1", "OPENAI_API_KEY": KEY},
    files=lambda url: {},
    write=lambda path: f"{path.name}\n```\n<<<<<<< SEARCH\n=======\nhello\n>>>>>>> REPLACE\n```\n",
    shell=None,
    read=None,
    quota_response=lambda: _build_openai_error(
        429, "rate_limit_exceeded", "Rate limit reached. Please try again in 2h0m0s."
    ),
    invalid_key_response=_INVALID_KEY_RESPONSE,
    reports_reset_time=True,
    checkout_config_files={
        ".aider.conf.yml": "read: CHECKOUT_DIRECTORY/CONVENTIONS.md",
        "CONVENTIONS.md": "PLANTED",
    },
    from_npm=False,
)

PROGRAMS = [CLAUDE, CODEX, GEMINI, OPENCODE, AIDER]
