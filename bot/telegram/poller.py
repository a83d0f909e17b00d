"""The poll loop. Telegram deletes an update once the offset passes it, so it advances only after the commit."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

from telegram import Bot, Update
from telegram.error import Conflict, RetryAfter, TelegramError

from crewboard.bot.services import Services
from crewboard.bot.telegram.client import describe_telegram_error, get_retry_delay
from crewboard.bot.telegram.update_handler import ALLOWED_UPDATE_TYPES, UpdateHandler
from crewboard.models.core.errors import PersistenceError, ShuttingDownError
from crewboard.models.system import events
from crewboard.scheduler.retry import call_with_retry

log = logging.getLogger(__name__)

LOOP_NAME = "telegram"
_POLL_TIMEOUT_SECONDS = 25
# Two pollers alternate, so one successful poll does not prove that the other has stopped.
_CONFLICT_EXPIRY = timedelta(minutes=1)


class Poller:
    def __init__(
        self,
        bot: Bot,
        services: Services,
        update_handler: UpdateHandler,
        on_connected: Callable[[], Awaitable[None]],
    ) -> None:
        self._bot = bot
        self._services = services
        self._update_handler = update_handler
        self._on_connected = on_connected
        self._health = services.supervisor.get_health(LOOP_NAME)
        self._is_connected = False
        self._offset: int | None = None
        self._last_conflict_at: datetime | None = None

    async def run(self) -> None:
        """Poll indefinitely. A revoked token or a second poller is reported as unhealthy, and retried."""
        # After ShuttingDownError, the current update stays at Telegram until the next start.
        with suppress(ShuttingDownError):
            while True:
                await call_with_retry(
                    self._poll_once, (TelegramError, PersistenceError), on_failure=self._record_failure
                )
                now = self._services.store.clock()
                if not self._last_conflict_at or now - self._last_conflict_at > _CONFLICT_EXPIRY:
                    self._health.mark_healthy()

    def _record_failure(self, error: Exception, failure_count: int) -> float | None:
        match error:
            case RetryAfter():
                return get_retry_delay(error)
            case TelegramError():
                if isinstance(error, Conflict):
                    self._last_conflict_at = self._services.store.clock()
                self._health.mark_unhealthy(describe_telegram_error(error))
            case PersistenceError():
                self._health.mark_unhealthy(f"{error.message} Chat commands stay queued at Telegram.")
        return None

    async def _poll_once(self) -> None:
        if not self._is_connected:
            await self._bot.get_me()
            await self._on_connected()
            self._is_connected = True
            self._health.mark_healthy()
        updates = await self._fetch_updates()
        for raw_update in updates:
            await self._handle_update(raw_update)
            self._offset = raw_update["update_id"] + 1
        if not updates:
            # All updates are confirmed. After a week without updates the next id is random, and may be below the old
            # offset.
            self._offset = None

    async def _fetch_updates(self) -> list[dict[str, Any]]:
        # Updates are fetched raw, because one that the library cannot parse would fail its whole batch permanently.
        query = {
            "offset": self._offset,
            "timeout": _POLL_TIMEOUT_SECONDS,
            "allowed_updates": list(ALLOWED_UPDATE_TYPES),
        }
        try:
            updates: list[dict[str, Any]] = await self._bot.do_api_request(
                "getUpdates", api_kwargs=query, read_timeout=_POLL_TIMEOUT_SECONDS + 10
            )
        except Conflict as conflict:
            if "webhook is active" not in conflict.message.lower():
                raise
            log.warning("Deleting the bot's webhook, because it prevents polling for updates.")
            await self._bot.delete_webhook()
            return []
        return updates

    async def _handle_update(self, raw_update: dict[str, Any]) -> None:
        key = f"telegram:{self._bot.id}:{raw_update['update_id']}"
        if await self._services.store.read(events.has_idempotency_record, key):
            return
        try:
            await self._update_handler.handle_update(Update.de_json(raw_update, self._bot), key)
        except PersistenceError, ShuttingDownError:
            raise
        except Exception:
            log.exception("Failed to handle update %s; skipping it.", raw_update["update_id"])
