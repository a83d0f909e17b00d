"""Render terminal text without the user's settings, which may be missing or invalid when a local command runs."""

from functools import cache
from typing import Any
from zoneinfo import ZoneInfo

from crewboard.bot.logging_config import redact_secrets
from crewboard.bot.presentation.renderer import Renderer
from crewboard.models.core.datetimes import get_system_time
from crewboard.models.settings import Settings


def render_terminal_text(template: str, /, **data: Any) -> str:
    """Render `template` with secrets redacted, because an error may quote one entered in the wrong field."""
    return redact_secrets(_get_default_renderer().render_terminal(template, data))


@cache
def _get_default_renderer() -> Renderer:
    return Renderer(Settings(timezone=ZoneInfo("UTC")), get_system_time)
