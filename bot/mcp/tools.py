"""Expose operations as tools: their descriptions, their arguments, and hints rewritten as tool calls."""

import json
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from crewboard.bot.operations import find_operation, get_catalog
from crewboard.bot.operations.framework import ChatPosition, Interface, Operation, Parameter
from crewboard.bot.operations.job_queries import MCP_WAIT_TIMEOUT
from crewboard.bot.presentation.command_links import QUOTED_COMMAND
from crewboard.models.core.enums import Role
from crewboard.models.core.errors import NotFoundError, format_suggestion, quote_value

_FLAG_PATTERN = re.compile(r"(?<![\w-])--([a-z][a-z-]*)")
_HELP_HINT_PATTERN = re.compile(r"`help ([^`]+)`[^.]*\.")
_FOLLOW_LOGS_PATTERN = re.compile(r"job logs (\S+) --follow")
_WAIT_OPTION_PATTERN = re.compile(r"--wait \d\w*")

IDEMPOTENCY_KEY_ARGUMENT = "idempotency_key"
_IDEMPOTENCY_KEY_SCHEMA = {
    "type": "string",
    "description": "Makes a retry safe: the call executes once per key",
}


@cache
def get_tool_operations() -> dict[str, Operation[Any, Any]]:
    return {operation.tool_name: operation for operation in get_catalog(Interface.MCP).values()}


def list_operations_for_role(role: Role) -> list[Operation[Any, Any]]:
    return [
        operation for operation in get_tool_operations().values() if role.has_permissions_of(operation.role)
    ]


def get_tool_operation(name: str, role: Role) -> Operation[Any, Any]:
    """Return the operation of the tool `name`. The request, not this function, authorizes `role`."""
    if name not in get_tool_operations():
        suggestion = format_suggestion(
            name, [operation.tool_name for operation in list_operations_for_role(role)]
        )
        raise NotFoundError(f"There is no tool {quote_value(name)}.{suggestion}", "List the tools again.")
    return get_tool_operations()[name]


def to_operation_params(operation: Operation[Any, Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a call's `arguments` to operation parameters. `id` is also an alias for a plan or queue name."""
    parameters = operation.parameters
    values = {
        name: value
        for name, value in arguments.items()
        if value is not None and name != IDEMPOTENCY_KEY_ARGUMENT
    }
    positional_names = [
        name
        for name, parameter in parameters.items()
        if parameter.arg.positional and not parameter.is_free_text
    ]
    if "id" in values and "id" not in parameters and positional_names and positional_names[0] not in values:
        values[positional_names[0]] = values.pop("id")
    defaults = {
        name: default for name, parameter in parameters.items() if (default := parameter.arg.tool_default)
    }
    return defaults | values


def describe_tool(operation: Operation[Any, Any]) -> dict[str, Any]:
    """Return the MCP tool definition of `operation`."""
    schema = operation.params.model_json_schema()
    properties = {
        name: _build_property_schema(parameter, schema["properties"][name])
        for name, parameter in operation.parameters.items()
        if parameter.arg.in_tools
    }
    if operation.writes:
        properties[IDEMPOTENCY_KEY_ARGUMENT] = _IDEMPOTENCY_KEY_SCHEMA
    return {
        "name": operation.tool_name,
        "description": _convert_flags_to_arguments(" ".join(operation.description.split())),
        "inputSchema": {
            "type": "object",
            "properties": properties,
            "required": schema.get("required", []),
            "additionalProperties": False,
        },
        "annotations": {"readOnlyHint": not operation.writes, "destructiveHint": operation.destructive},
    }


def format_tool_hint(hint: str) -> str:
    parts = QUOTED_COMMAND.split(_HELP_HINT_PATTERN.sub(_format_tool_usage, hint))
    return "".join(
        f"`{_format_tool_call(part)}`" if index % 2 else _convert_flags_to_arguments(part)
        for index, part in enumerate(parts)
    )


def _convert_flags_to_arguments(text: str) -> str:
    return _FLAG_PATTERN.sub(lambda flag: flag[1].replace("-", "_"), text)


def _build_property_schema(parameter: Parameter, schema: dict[str, Any]) -> dict[str, Any]:
    """Return the JSON schema of `parameter`, without keys that would only waste a model's context."""
    variants = [variant for variant in schema.get("anyOf", []) if variant != {"type": "null"}]
    merged = {key: value for key, value in schema.items() if key != "anyOf"}
    if len(variants) > 1:
        merged["anyOf"] = variants
    elif variants:
        merged |= variants[0]
    merged["default"] = parameter.arg.tool_default or merged.get("default")
    if parameter.name == "wait":
        merged["examples"] = [MCP_WAIT_TIMEOUT]
    merged["description"] = _format_parameter_help(parameter)
    return {
        key: value for key, value in merged.items() if value and key not in ("title", "format", "maximum")
    }


def _format_parameter_help(parameter: Parameter) -> str:
    """Return the help text of `parameter`. A tool's caller must supply what the CLI would resolve locally."""
    text = _convert_flags_to_arguments(parameter.arg.help)
    if parameter.chat is ChatPosition.FILE:
        return f"{text.partition(';')[0]}: the content itself, not a path"
    if parameter.arg.commit:
        return f"{text.partition(':')[0]}: its hash"
    if parameter.arg.directory:
        return f"{text.partition(':')[0]}. A full path on the bot's machine"
    return text.partition(":")[0] if parameter.arg.tool_default else text


def _format_tool_usage(match: re.Match[str]) -> str:
    if (operation := get_catalog(Interface.MCP).get(match[1])) is None:
        return match[0]
    names = [name for name, parameter in operation.parameters.items() if parameter.arg.in_tools]
    return f"{operation.tool_name} takes {', '.join(names) or 'no arguments'}."


def _format_tool_call(command_line: str) -> str:
    """Convert `show 3` to `task_show(id=3)`. A `command_line` with no matching tool stays a CLI command."""
    command_line = _WAIT_OPTION_PATTERN.sub(
        f"--wait {MCP_WAIT_TIMEOUT}", _FOLLOW_LOGS_PATTERN.sub(r"job wait \1", command_line)
    )
    operation = find_operation(command_line, Interface.MCP)
    arguments = None
    if operation:
        arguments = _format_call_arguments(operation, command_line.removeprefix(operation.name).split())
    if operation is None or arguments is None:
        return f"crewboard {command_line}"
    return f"{operation.tool_name}({', '.join(arguments)})" if arguments else operation.tool_name


def _format_call_arguments(operation: Operation[Any, Any], words: list[str]) -> list[str] | None:
    options = {parameter.flag: parameter for parameter in operation.parameters.values()}
    positional = (parameter for parameter in operation.parameters.values() if parameter.arg.positional)
    arguments = []
    remaining = iter(words)
    for word in remaining:
        parameter = options.get(word) or next(positional, None)
        if parameter is None or not parameter.arg.in_tools:
            return None
        value = "true"
        if not parameter.is_flag:
            value = _format_literal(next(remaining, "") if word in options else word)
        arguments.append(f"{parameter.name}={f'[{value}]' if parameter.is_list else value}")
    return arguments


def _format_literal(word: str) -> str:
    is_placeholder = word.isupper()
    if is_placeholder:
        return "…"
    return word if word.isdigit() else json.dumps(word, ensure_ascii=False)
