"""The output of local commands: results and logs, as --json, --quiet and --verbose select."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from crewboard.bot.cli.parser import Options
lazy from crewboard.bot.logging_config import configure_logging
lazy from crewboard.bot.presentation.terminal import render_terminal_text
lazy from crewboard.models.settings import Settings


def print_json(data: Mapping[str, Any]) -> None:
    print(to_json({"ok": True, "data": data}, ensure_ascii=True).decode())


def print_result(options: Options, template: str, result: Mapping[str, Any]) -> int:
    """Print `result` in the format that `options` selects, and return the exit status."""
    if options.json:
        print_json(result)
    elif not options.quiet:
        print(render_terminal_text(template, **result, verbose=options.verbose))
    return 0


def configure_command_logging(log_directory: Path, settings: Settings, options: Options) -> None:
    level = logging.DEBUG if options.verbose else logging.ERROR if options.quiet else logging.INFO
    configure_logging(log_directory, level, as_json=settings.log_format == "json")
