"""Print the bot's messages to its terminal."""

import asyncio
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from crewboard.bot.logging_config import STDOUT
from crewboard.bot.presentation import Renderer

_CONSOLE_WRITE_TIMEOUT_SECONDS = 2


class Console:
    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer

    @property
    def is_service_log(self) -> bool:
        """Whether systemd or launchd captures standard output."""
        is_service = "JOURNAL_STREAM" in os.environ or os.environ.get("XPC_SERVICE_NAME", "0") != "0"
        return is_service and not os.isatty(1)

    async def print_template(self, template: str, data: Mapping[str, Any]) -> None:
        """Print `template`. If the terminal is blocked, wait at most `_CONSOLE_WRITE_TIMEOUT_SECONDS`."""
        text = self._renderer.render_terminal(template, data)
        with suppress(TimeoutError):
            await asyncio.wait_for(self.write(text), _CONSOLE_WRITE_TIMEOUT_SECONDS)

    async def write(self, text: str) -> None:
        await asyncio.wrap_future(STDOUT.write(f"{text}\n\n"))
