"""Single Telegram API calls, for `init` and `doctor`."""

import asyncio
from collections.abc import Awaitable, Callable

from telegram import Bot

from crewboard.bot.telegram import client
from crewboard.models.settings.schema import TelegramSettings


def call_telegram[T](settings: TelegramSettings, api_call: Callable[[Bot], Awaitable[T]]) -> T:
    """Return the result of `api_call`.

    Never call getUpdates: it would terminate the running bot's poll, and could acknowledge its messages.
    """

    async def run_api_call() -> T:
        async with client.open_bot_client(settings) as bot:
            return await api_call(bot)

    return asyncio.run(run_api_call())
