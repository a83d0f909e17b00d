"""Generate `commands.json` from the command declarations. The CLI never imports this module."""

import json
from typing import Any

from crewboard.bot.cli.commands import LocalCommand, load_local_commands
from crewboard.bot.client.manifest import Command
from crewboard.bot.operations import get_catalog
from crewboard.bot.operations.framework import ChatPosition, Interface, Operation, Parameter
from crewboard.bot.operations.framework.parameters import extract_parameters


def generate_manifest() -> str:
    local_commands = [_describe_local_command(command) for command in load_local_commands()]
    operations = [_describe_operation(operation) for operation in get_catalog(Interface.HTTP).values()]
    return json.dumps(local_commands + operations, indent=1, ensure_ascii=False) + "\n"


def _describe_local_command(command: LocalCommand) -> Command:
    parameters = extract_parameters(command.params)
    return _describe_command(command.name, command.help_section, command.description, parameters)


def _describe_operation(operation: Operation[Any, Any]) -> Command:
    entry = _describe_command(
        operation.name, operation.help_section, operation.description, operation.parameters
    )
    entry["role"] = operation.role
    entry["aliases"] = operation.aliases
    entry["routes"] = [" ".join(route) for route in operation.routes]
    # A read that waits or streams can resume after a disconnect.
    if not operation.writes and (operation.wait_step or operation.stream_step):
        entry["resumable"] = True
        entry["streams"] = bool(operation.stream_step)
    return entry


def _describe_command(
    name: str, help_section: str, description: str, parameters: dict[str, Parameter]
) -> Command:
    return {
        "name": name,
        "help_section": help_section,
        "description": description,
        "aliases": [],
        "routes": [],
        "parameters": [_describe_parameter(parameter) for parameter in parameters.values()],
    }


def _describe_parameter(parameter: Parameter) -> dict[str, Any]:
    attributes = {
        "name": parameter.name,
        "help": parameter.arg.help,
        "metavar": None if parameter.is_flag else parameter.metavar,
        "short": parameter.arg.short,
        "choices": parameter.choices,
        "positional": parameter.arg.positional,
        "required": parameter.required,
        "flag": parameter.is_flag,
        "list": parameter.is_list,
        "free_text": parameter.is_free_text,
        "file": parameter.chat is ChatPosition.FILE,
        "directory": parameter.arg.directory,
        "commit": parameter.arg.commit,
        "defaults_to_cwd": parameter.arg.defaults_to_cwd,
        "stdin": parameter.arg.stdin,
    }
    return {attribute: value for attribute, value in attributes.items() if value}
