"""Telegram's command menu, by role. It is not access control: anyone can type any command."""

import logging
from datetime import timedelta

from telegram import Bot, BotCommand, BotCommandScope, BotCommandScopeChat, BotCommandScopeChatMember
from telegram.error import BadRequest, ChatMigrated, Forbidden, TelegramError

from crewboard.bot.operations import get_catalog
from crewboard.bot.operations.framework import Interface
from crewboard.models.core.enums import Role
from crewboard.models.members import members
from crewboard.models.messages import outbox
from crewboard.models.store import Store, Transaction
from crewboard.models.store.signals import Subscription
from crewboard.scheduler.reconcile import ReconcileResult, start_reconcile_loop
from crewboard.scheduler.supervisor import TaskSupervisor

log = logging.getLogger(__name__)

LOOP_NAME = "menu"
_RETRY_DELAY = timedelta(minutes=1)
_NON_MEMBER_COMMANDS = [BotCommand("start", "Join with an invitation")]

# (chat_id, user_id). (None, None) is the default scope.
type _MenuScope = tuple[int | None, int | None]


def start_menu_loop(bot: Bot, store: Store, supervisor: TaskSupervisor) -> None:
    applied_roles: dict[_MenuScope, Role | None] = {}

    async def sync_menus(subscription: Subscription) -> ReconcileResult | None:
        # Removed members get the non-member menu.
        desired_roles = dict.fromkeys(applied_roles) | await store.read(_get_scope_roles)
        try:
            for menu_scope, role in desired_roles.items():
                if (menu_scope, role) not in applied_roles.items() and await _set_menu(bot, menu_scope, role):
                    applied_roles[menu_scope] = role
        except TelegramError:
            return ReconcileResult(store.clock() + _RETRY_DELAY)
        return None

    start_reconcile_loop(supervisor, store, LOOP_NAME, ("member", "chat"), sync_menus)


def _get_scope_roles(tx: Transaction) -> dict[_MenuScope, Role | None]:
    scope_roles: dict[_MenuScope, Role | None] = {(None, None): None}
    team_chat_id = outbox.get_team_chat(tx).chat_id
    if team_chat_id < 0:
        scope_roles[team_chat_id, None] = Role.WORKER
    for member in members.list_members(tx):
        if member.telegram_id:
            scope_roles[member.telegram_id, None] = member.role
            if team_chat_id < 0 and member.role is not Role.WORKER:
                scope_roles[team_chat_id, member.telegram_id] = member.role
    return scope_roles


async def _set_menu(bot: Bot, menu_scope: _MenuScope, role: Role | None) -> bool:
    """Set the menu of `menu_scope`. Return False if the bot has no access to that chat."""
    chat_id, user_id = menu_scope
    scope: BotCommandScope | None = None
    if chat_id:
        scope = BotCommandScopeChatMember(chat_id, user_id) if user_id else BotCommandScopeChat(chat_id)
    try:
        await bot.set_my_commands(_list_menu_commands(role or (Role.WORKER if user_id else None)), scope)
    except (BadRequest, Forbidden, ChatMigrated) as error:
        log.debug("No menu for chat %s: %s", chat_id, error.message)
        return False
    return True


def _list_menu_commands(role: Role | None) -> list[BotCommand]:
    if role is None:
        return _NON_MEMBER_COMMANDS
    entries: dict[str, str] = {}
    for operation in get_catalog(Interface.CHAT).values():
        if role.has_permissions_of(operation.role):
            word, _, subcommand = operation.name.partition(" ")
            if not subcommand:
                entries[word] = operation.summary
            elif word in entries:
                entries[word] += f", {subcommand}"
            else:
                entries[word] = subcommand
    return [BotCommand(word, summary[0].upper() + summary[1:]) for word, summary in entries.items()]
