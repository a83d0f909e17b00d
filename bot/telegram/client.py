"""The Telegram API client, and the interpretation of its errors."""

import warnings
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta

from telegram import Bot
from telegram.error import Conflict, EndPointNotFound, InvalidToken, RetryAfter, TelegramError
from telegram.request import HTTPXRequest
from telegram.warnings import PTBDeprecationWarning, PTBUserWarning

from crewboard.bot.logging_config import redact_secrets
from crewboard.models.settings.schema import TelegramSettings
from crewboard.scheduler import http_client

_TIMEOUT_SECONDS = 20


@asynccontextmanager
async def open_bot_client(settings: TelegramSettings) -> AsyncIterator[Bot]:
    """Create the client without making a request, so that the bot starts even if Telegram is unreachable."""
    assert settings.token
    # The poller fetches raw updates on purpose, and `get_retry_delay` accepts both types of `retry_after`.
    warnings.filterwarnings("ignore", "Please use 'Bot.getUpdates'", PTBUserWarning)
    warnings.filterwarnings("ignore", ".*`retry_after`", PTBDeprecationWarning)
    timeouts = dict.fromkeys(
        ("read_timeout", "write_timeout", "connect_timeout", "pool_timeout"), _TIMEOUT_SECONDS
    )
    options = {"verify": http_client.get_ssl_context()}
    async with HTTPXRequest(connection_pool_size=32, httpx_kwargs=options, **timeouts) as request:  # type: ignore[arg-type]
        yield Bot(
            settings.token.get_secret_value(),
            base_url=f"{settings.api_url}/bot",
            base_file_url=f"{settings.api_url}/file/bot",
            request=request,
            get_updates_request=request,
        )


def get_retry_delay(error: RetryAfter) -> float:
    delay = error.retry_after
    return delay.total_seconds() if isinstance(delay, timedelta) else delay


def describe_telegram_error(error: TelegramError) -> str:
    """Return the cause of `error` and how to fix it."""
    # A raw request reports a 404 as a missing method, and a wrong `api_url` also returns a 404.
    if isinstance(error, InvalidToken | EndPointNotFound):
        return (
            "TELEGRAM REJECTS THE BOT'S TOKEN, so chat is offline. Everything else runs, and messages stay queued. "
            "Get the token from @BotFather, set telegram.token, check telegram.api_url, and restart."
        )
    if isinstance(error, Conflict):
        return (
            "ANOTHER PROGRAM IS POLLING WITH THIS BOT'S TOKEN, and receives some of its updates. "
            "Stop it, or create a separate bot for Crewboard."
        )
    cause = redact_secrets(error.message)
    return f"Telegram cannot be reached ({cause}). Messages stay queued, and the bot keeps retrying."
