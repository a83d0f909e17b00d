"""The environment that the bot passes to child processes."""

import os


def get_sanitized_environment() -> dict[str, str]:
    """Return the bot's environment without its secrets, for a process that runs untrusted code."""
    inherited = {
        key: value
        for key, value in os.environ.items()
        if not key.upper().startswith(("CREWBOARD_", "TELEGRAM_BOT_TOKEN"))
    }
    # Set but empty, so that the CLI inside a job fails instead of authenticating as the owner.
    return inherited | {"CREWBOARD_TOKEN": ""}
