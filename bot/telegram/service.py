"""Start and stop the Telegram interface. Without a token, notices are written to the bot's terminal."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from telegram import Bot

from crewboard.bot.console import Console
from crewboard.bot.presentation import Renderer
from crewboard.bot.services import Services
from crewboard.bot.telegram import client, menu, outbox_dispatcher, poller
from crewboard.bot.telegram.message_sender import MessageSender
from crewboard.bot.telegram.outbox_dispatcher import RateLimiter, render_batch
from crewboard.bot.telegram.update_handler import UpdateHandler
from crewboard.models.core.enums import OWNER_NAME
from crewboard.models.members import members, membership
from crewboard.models.messages import outbox
from crewboard.models.messages.outbox import CONSOLE, MessageBatch
from crewboard.models.store import Transaction
from crewboard.models.system import hosts
from crewboard.models.tables.messages import MessagePurpose


@asynccontextmanager
async def run_telegram_service(
    services: Services, renderer: Renderer, console: Console
) -> AsyncIterator[None]:
    settings = services.settings.telegram
    supervisor = services.supervisor
    rate_limiter = RateLimiter(enabled=settings.flood_limits)
    async with AsyncExitStack() as exit_stack:
        bot = message_sender = None
        if settings.token:
            bot = await exit_stack.enter_async_context(client.open_bot_client(settings))
            message_sender = MessageSender(bot, services, renderer, rate_limiter)

        async def deliver_batch(batch: MessageBatch) -> None:
            if message_sender and batch.first_row.chat_id != CONSOLE.chat_id:
                return await message_sender.send_batch(batch)
            if batch.first_row.purpose in (MessagePurpose.ALERT, MessagePurpose.NOTIFICATION):
                await rate_limiter.acquire_slot(batch.first_row.chat_id)
                await console.write(render_batch(renderer, batch, renderer.render_terminal))
            return await services.store.write(outbox.mark_sent, batch)

        dispatcher = outbox_dispatcher.OutboxDispatcher(services, rate_limiter, deliver_batch)
        exit_stack.push_async_callback(
            supervisor.stop, outbox_dispatcher.LOOP_NAME, poller.LOOP_NAME, menu.LOOP_NAME
        )
        exit_stack.push_async_callback(dispatcher.shutdown)
        supervisor.start_loop(outbox_dispatcher.LOOP_NAME, dispatcher.run)
        if bot:
            on_connected = partial(_on_connected, bot, services, console)
            update_handler = UpdateHandler(bot, services, dispatcher)
            update_poller = poller.Poller(bot, services, update_handler, on_connected)
            supervisor.start_loop(poller.LOOP_NAME, update_poller.run)
            exit_stack.push_async_callback(supervisor.stop, poller.LOOP_NAME)
        yield


async def _on_connected(bot: Bot, services: Services, console: Console) -> None:
    invite = await services.store.write(_create_owner_invite, bot.username)
    await services.store.write(hosts.update_host, services.jobs.host, bot_username=bot.username)
    menu.start_menu_loop(bot, services.store, services.supervisor)
    await console.print_template("connected", {"username": bot.username, "invite": invite})


def _create_owner_invite(tx: Transaction, bot_username: str) -> membership.InvitationView | None:
    owner = members.ensure_owner(tx)
    if owner.telegram_id:
        return None
    return membership.invite_member(tx, members.to_actor(owner), OWNER_NAME, None, bot_username)
