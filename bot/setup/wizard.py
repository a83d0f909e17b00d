"""The `init` prompts. Each has a function in `SETUP_STEPS`, an option of `init`, and a template in `terminal/init/`."""

import os
import shutil
from contextlib import suppress
from zoneinfo import ZoneInfoNotFoundError

from telegram import Bot
from telegram.error import InvalidToken, TelegramError
from tzlocal import get_localzone_name

from crewboard.bot.presentation.terminal import render_terminal_text
from crewboard.bot.setup.project_wizard import prompt_for_project
from crewboard.bot.setup.prompts import SetupPrompter
from crewboard.bot.setup.telegram_api import call_telegram
from crewboard.models.core.errors import format_suggestion, quote_value
from crewboard.models.settings.schema import (
    AGENT_INSTALL_COMMANDS,
    AgentRole,
    parse_bot_token,
    parse_timezone,
)

_DEFAULT_AGENT_ROLES = {"worker": AgentRole.WORK, "planner": AgentRole.PLAN, "reviewer": AgentRole.REVIEW}
_NO_AGENT = "none"


# Placeholders for the prompted keys, so that `init` can fix an invalid value.
_PLACEHOLDER_SETTINGS = {"telegram.token": "", "timezone": "UTC"}
_QUOTE_CHARACTERS = "\"'`“”‘’"


def find_overriding_variable(key: str) -> str | None:
    """Return the name of the environment variable that overrides `key`, or None if none is set."""
    names = [f"CREWBOARD_{key.replace('.', '__').upper()}"]
    if key == "telegram.token":
        names.append("TELEGRAM_BOT_TOKEN")
    return next((name for name in names if os.environ.get(name)), None)


def prompt_for_token(prompter: SetupPrompter) -> None:
    settings = prompter.config.build_settings(_PLACEHOLDER_SETTINGS).telegram
    variable = find_overriding_variable("telegram.token")
    saved_token = str(prompter.config.get_value("telegram.token") or "")
    current_token = os.environ[variable] if variable else saved_token

    def validate_token(text: str) -> str:
        token = parse_bot_token(text.strip().strip(_QUOTE_CHARACTERS))
        if token is None:
            raise ValueError("The token is empty")
        if not prompter.options["offline"]:
            try:
                username = call_telegram(settings.model_copy(update={"token": token}), Bot.get_me).username
            except TelegramError as error:
                cause = None if isinstance(error, InvalidToken) else error.message
                raise ValueError(render_terminal_text("init/invalid_token", network_error=cause)) from None
            prompter.summary_data["username"] = username
            prompter.print_message(render_terminal_text("init/valid_token", username=username))
        return token.get_secret_value()

    token = prompter.prompt_value(
        "token", validate_token, default=current_token, hidden=True, variable=variable
    )
    # A user who keeps the token in the environment may not want it written to disk.
    if token and (prompter.options["token"] or not variable or token != current_token.strip()):
        prompter.config.set_value("telegram.token", token)


def prompt_for_timezone(prompter: SetupPrompter) -> None:
    current_zone = prompter.config.get_value("timezone") or _get_system_timezone()
    if zone := prompter.prompt_value("timezone", parse_timezone, default=str(current_zone)):
        prompter.config.set_value("timezone", zone.key)


def prompt_for_agent(prompter: SetupPrompter) -> None:
    """Offer the agent programs on PATH, without running any of them."""
    installed = [str(kind) for kind in AGENT_INSTALL_COMMANDS if shutil.which(kind)]
    configured = prompter.config.get_value("agents")

    def parse_agent_kind(text: str) -> str | None:
        if (kind := text.strip().lower()) == _NO_AGENT:
            return None
        if kind not in AGENT_INSTALL_COMMANDS:
            suggestion = format_suggestion(kind, AGENT_INSTALL_COMMANDS)
            raise ValueError(
                f"{quote_value(text)} is not one of {', '.join(AGENT_INSTALL_COMMANDS)}.{suggestion}"
            )
        if kind not in installed:
            raise ValueError(f"{kind} is not on PATH. Install it with: {AGENT_INSTALL_COMMANDS[kind]}")
        if configured and any(
            prompter.config.get_value(f"agents.{name}.kind") != kind for name in _DEFAULT_AGENT_ROLES
        ):
            raise ValueError("config.toml already defines agents. Edit them in that file")
        return kind

    if prompter.options["agent"] is None and (configured or not installed):
        return
    # There is no default, because an agent spends money and runs commands.
    kind = prompter.prompt_value("agent", parse_agent_kind, default=None, installed=installed)
    if kind and not configured:
        for name, role in _DEFAULT_AGENT_ROLES.items():
            prompter.config.set_value(f"agents.{name}.kind", kind)
            prompter.config.set_value(f"agents.{name}.roles", [str(role)])


SETUP_STEPS = (prompt_for_token, prompt_for_timezone, prompt_for_project, prompt_for_agent)


def _get_system_timezone() -> str:
    with suppress(ZoneInfoNotFoundError, ValueError):
        return parse_timezone(get_localzone_name()).key
    return "UTC"
