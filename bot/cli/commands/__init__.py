"""Local commands, which run in the CLI's own process. To add one, list its handler in `_HANDLER_PATHS`."""

import inspect
import io
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, get_type_hints

from pydantic import ValidationError

from crewboard.bot.cli.parser import Options, format_usage_hint
from crewboard.bot.client.errors import EXIT_FAILURE, EXIT_USAGE, ClientError, make_usage_error
from crewboard.bot.operations.framework import Params
from crewboard.models.core.errors import CrewboardError, InvalidInputError, format_validation_error
lazy from crewboard.bot.logging_config import redact_secrets
lazy from crewboard.bot.presentation.command_links import format_terminal_hint

# By help section, in display order. Each handler is imported only when its command runs.
_HANDLER_PATHS = {
    "Set up": {
        "demo": "demo:run_demo",
        "init": "setup:run_init",
        "run": "server:run_server",
        "doctor": "setup:run_doctor",
        "worker": "worker:run_remote_worker",
        "mcp": "mcp:run_mcp_proxy",
        "completion": "completion:run_completion",
    },
    "Move in and out": {
        "import": "transfer:run_import",
        "export": "transfer:run_export",
        "backup": "backup:run_backup",
        "restore": "backup:run_restore",
        "move": "backup:run_move",
    },
}


@dataclass(frozen=True)
class LocalCommand:
    name: str
    help_section: str
    # `handler(params, options)` returns the exit status. Its docstring is the help text.
    handler: Callable[[Any, Options], int]

    @property
    def description(self) -> str:
        description = inspect.getdoc(self.handler)
        assert description, f"The handler of {self.name!r} has no docstring"
        return description

    @property
    def params(self) -> type[Params]:
        params: type[Params] = get_type_hints(self.handler)["params"]
        return params


def load_local_command(name: str) -> LocalCommand:
    """Import the handler of the command `name`."""
    help_section = next(section for section, paths in _HANDLER_PATHS.items() if name in paths)
    return LocalCommand(name, help_section, resolve_name(f"{__name__}.{_HANDLER_PATHS[help_section][name]}"))


def load_local_commands() -> list[LocalCommand]:
    return [load_local_command(name) for paths in _HANDLER_PATHS.values() for name in paths]


def execute_local_command(command: LocalCommand, options: Options) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding != "utf-8":
        # The terminal's encoding may lack emoji or the characters of a member's name.
        sys.stdout.reconfigure(errors="replace")
    try:
        params = command.params.model_validate(options.params)
    except ValidationError as error:
        hint = format_usage_hint(f"crewboard {command.name}")
        raise make_usage_error(format_validation_error(error, command.params, "option"), hint) from None
    try:
        return command.handler(params, options)
    except CrewboardError as command_error:
        exit_status = EXIT_USAGE if isinstance(command_error, InvalidInputError) else EXIT_FAILURE
        message = redact_secrets(command_error.message)
        hint = format_terminal_hint(command_error.hint)
        raise ClientError(command_error.code, message, hint, exit_status) from None
