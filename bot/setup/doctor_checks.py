"""The `doctor` checks. Each is listed in `CHECKS`, and has a template of the same name in `terminal/doctor/`."""

import asyncio
import os
import re
import shlex
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx
from telegram import Bot, ChatMember, ChatMemberRestricted, User
from telegram.error import BadRequest, ChatMigrated, Forbidden, InvalidToken, TelegramError

from crewboard.bot import http_server
from crewboard.bot.home import Home
from crewboard.bot.setup.doctor import (
    Check,
    CheckObservation,
    DoctorContext,
    fault,
    note,
    ok,
    require_prerequisite,
)
from crewboard.bot.setup.telegram_api import call_telegram
from crewboard.bot.transfer.backup import reject_unmoved_board
from crewboard.models.core.enums import OWNER_NAME
from crewboard.models.core.errors import CrewboardError
from crewboard.models.members import members
from crewboard.models.messages.outbox import TEAM_CHAT_KEY, ChatAddress
from crewboard.models.migrations import REVISIONS, get_stored_revision
from crewboard.models.settings import load_settings
from crewboard.models.settings.schema import (
    AGENT_INSTALL_COMMANDS,
    AgentKind,
    AgentRole,
    AgentSettings,
    SandboxMode,
)
from crewboard.models.store.sqlite import ReadOnlySQLite
from crewboard.models.system import leadership
from crewboard.models.system.state import get_system_value
from crewboard.scheduler.environment import get_sanitized_environment
from crewboard.scheduler.git.command import run_git
from crewboard.scheduler.git.repository import Repository
from crewboard.scheduler.sandbox.sandbox import probe_sandbox

_MIN_FREE_BYTES = 100 * 1000**2
# The first version that reports prunable worktrees and has --path-format.
_MIN_GIT_VERSION = "2.31"
_STATUS_TIMEOUT_SECONDS = 10
_ENDPOINT_TIMEOUT_SECONDS = 10


def check_home(context: DoctorContext) -> Iterator[CheckObservation]:
    home = require_prerequisite(context.home)
    existing_path = _find_nearest_existing_path(home.directory)
    if not (existing_path.is_dir() and os.access(existing_path, os.W_OK | os.X_OK)):
        context.home = None
        yield fault("unusable", path=existing_path)
    elif existing_path != home.directory:
        yield note("missing", directory=home.directory)
    elif insecure_mode := _describe_insecure_mode(home.directory):
        yield fault("insecure", directory=home.directory, **insecure_mode)
    else:
        yield ok("private", directory=home.directory)
        for file in (home.config_path, home.owner_token_path):
            if file.exists() and (insecure_mode := _describe_insecure_mode(file)):
                yield note("insecure_file", name=file.name, **insecure_mode)


def check_settings(context: DoctorContext) -> Iterator[CheckObservation]:
    config_path = require_prerequisite(context.home).config_path
    context.settings = load_settings(config_path)
    yield ok("valid" if config_path.exists() else "defaults", zone=str(context.settings.timezone))


def check_store(context: DoctorContext) -> Iterator[CheckObservation]:
    if context.settings and context.settings.database:
        yield from _check_database_server(context)
        return
    path = require_prerequisite(context.home).store_path
    database = ReadOnlySQLite(path)
    if not (revision := path.exists() and get_stored_revision(database)):
        yield note("missing")
    elif corruption := database.find_corruption():
        yield fault("corrupt", path=path, corruption=corruption)
    elif not os.access(path, os.W_OK):
        yield fault("read_only", path=path)
    elif revision != REVISIONS[-1]:
        yield note("older", format=revision)
    else:
        context.database = database
        yield ok("valid", format=revision, size=path.stat().st_size)


def check_disk(context: DoctorContext) -> Iterator[CheckObservation]:
    store_path = require_prerequisite(context.home).store_path
    free_bytes = shutil.disk_usage(_find_nearest_existing_path(store_path)).free
    # An upgrade copies the store before it migrates it.
    required_bytes = _MIN_FREE_BYTES + (store_path.stat().st_size if store_path.is_file() else 0)
    if free_bytes >= required_bytes:
        yield ok("sufficient", free_bytes=free_bytes)
    else:
        yield fault("low", free_bytes=free_bytes, required_bytes=required_bytes)


def check_bot(context: DoctorContext) -> Iterator[CheckObservation]:
    home = require_prerequisite(context.home)
    if (pid := home.get_running_pid()) is None:
        settings = require_prerequisite(context.settings).server
        http_server.create_listener(settings).close()
        yield note("stopped", port=settings.port)
    elif not home.address_path.exists():
        yield note("starting", pid=pid)
    else:
        yield from _check_bot_health(home, pid)
        if home.config_path.exists() and home.config_path.stat().st_mtime > home.address_path.stat().st_mtime:
            yield note("outdated")


def check_git(context: DoctorContext) -> Iterator[CheckObservation]:
    failure_level = fault if context.settings and context.settings.projects else note
    try:
        version = asyncio.run(run_git(Path("/"), "version")).removeprefix("git version ")
    except CrewboardError:
        yield failure_level("missing", min_version=_MIN_GIT_VERSION)
        return
    if _parse_version(version) < _parse_version(_MIN_GIT_VERSION):
        yield failure_level("old", version=version, min_version=_MIN_GIT_VERSION)
    else:
        yield ok("found", version=version)


def check_projects(context: DoctorContext) -> Iterator[CheckObservation]:
    projects = require_prerequisite(context.settings).projects
    if not projects:
        yield ok("none")
    for name, project in projects.items():
        repository = Repository(name, project)
        try:
            branch = asyncio.run(repository.validate_branch())
        except CrewboardError as error:
            yield fault("unusable", message=error.message, hint=error.hint)
            continue
        remote = project.remote if repository.lands_by_push else None
        yield ok("usable", name=name, repo=project.repo, branch=branch, remote=remote)
        if not project.check:
            yield note("unchecked", name=name)
        if asyncio.run(repository.is_shallow()):
            yield note("shallow", name=name, repo=project.repo)
        if not project.setup and (project.repo / ".gitmodules").exists():
            yield note("submodules", name=name)


def check_sandbox(context: DoctorContext) -> Iterator[CheckObservation]:
    settings = require_prerequisite(context.settings).sandbox
    state = probe_sandbox(settings)
    is_required = settings.mode is SandboxMode.REQUIRED
    level = ok if state.on else fault if is_required else note
    yield level(state.disabled_reason or "on", sandbox=state, is_required=is_required)
    if state.on:
        yield from (note("absent", path=path) for path in settings.writable if not path.exists())


def check_token(context: DoctorContext) -> Iterator[CheckObservation]:
    settings = require_prerequisite(context.settings).telegram
    if settings.token is None:
        yield note("missing")
        return
    try:
        context.bot_user = call_telegram(settings, Bot.get_me)
    except InvalidToken:
        yield fault("rejected")
    except TelegramError as error:
        yield fault("unreachable", host=urlsplit(settings.api_url).hostname, error=error.message)
    else:
        yield ok("accepted", username=context.bot_user.username)


def check_webhook(context: DoctorContext) -> Iterator[CheckObservation]:
    require_prerequisite(context.bot_user)
    url = call_telegram(require_prerequisite(context.settings).telegram, Bot.get_webhook_info).url
    # Report only the hostname, because the rest of the URL often contains a secret.
    yield fault("set", host=urlsplit(url).hostname) if url else ok("none")


def check_owner(context: DoctorContext) -> Iterator[CheckObservation]:
    if require_prerequisite(context.settings).telegram.token:
        owner = context.read_store(lambda tx: members.find_member(tx, OWNER_NAME))
        yield ok("joined") if owner and owner.telegram_id else fault("absent")


def check_team_chat(context: DoctorContext) -> Iterator[CheckObservation]:
    bot_user = require_prerequisite(context.bot_user)
    team_chat = context.read_store(lambda tx: get_system_value(tx, TEAM_CHAT_KEY))
    if not team_chat:
        yield note("none")
    elif (chat_address := ChatAddress(*team_chat)).is_private:
        yield ok("private")
    else:
        yield call_telegram(
            require_prerequisite(context.settings).telegram,
            lambda bot: _check_chat_permissions(bot, bot_user, chat_address.chat_id),
        )


def check_members(context: DoctorContext) -> Iterator[CheckObservation]:
    if require_prerequisite(context.settings).telegram.token:
        unreachable = [member for member in context.read_store(members.list_members) if member.unreachable]
        for member in unreachable:
            yield fault("unreachable", name=member.name, reason=member.unreachable)
        if not unreachable:
            yield ok("reachable")


def check_agents(context: DoctorContext) -> Iterator[CheckObservation]:
    """Check each agent without running its program or calling its model, so that the check costs nothing."""
    settings = require_prerequisite(context.settings)
    for name, agent in settings.agents.items():
        agent_env = {key: value.get_secret_value() for key, value in agent.env.items()}
        check_agent = _check_agent_endpoint if agent.kind is AgentKind.OPENAI else _check_agent_program
        observation = check_agent(agent, get_sanitized_environment() | agent_env)
        yield observation.level(observation.code, name=name, roles=agent.roles, **observation.details)
    if not settings.agents:
        yield ok("none")
    elif not settings.projects and any(AgentRole.WORK in agent.roles for agent in settings.agents.values()):
        yield note("no_project")


# In the order in which they run: a check may use what an earlier one stored in the context.
CHECKS: dict[str, Check] = {
    "home": check_home,
    "settings": check_settings,
    "store": check_store,
    "disk": check_disk,
    "bot": check_bot,
    "git": check_git,
    "projects": check_projects,
    "sandbox": check_sandbox,
    "token": check_token,
    "webhook": check_webhook,
    "owner": check_owner,
    "chat": check_team_chat,
    "members": check_members,
    "agents": check_agents,
}


def _check_database_server(context: DoctorContext) -> Iterator[CheckObservation]:
    home = require_prerequisite(context.home)
    database = home.get_database(require_prerequisite(context.settings))
    reject_unmoved_board(home, database)
    if not (revision := get_stored_revision(database)):
        yield note("empty", database=str(database))
    elif revision != REVISIONS[-1]:
        yield note("older_on_server", format=revision, database=str(database))
    else:
        context.database = database
        yield ok("connected", format=revision, database=str(database))
        yield from _check_processes(context)


def _check_processes(context: DoctorContext) -> Iterator[CheckObservation]:
    database = require_prerequisite(context.database)
    processes = context.read_store(lambda tx: leadership.list_processes(tx, database, None))
    running_processes = [process for process in processes if process.running]
    if not running_processes:
        return
    if leader := next((process for process in running_processes if process.is_leader), None):
        standbys = [process.name for process in running_processes if process is not leader]
        yield ok("has_leader", leader=leader.name, standbys=standbys)
    else:
        yield fault("no_leader")
    for process in running_processes:
        if process.differing_sections:
            yield fault("settings_differ", name=process.name, sections=process.differing_sections)
    projects = require_prerequisite(context.settings).projects
    merge_projects = [name for name, project in projects.items() if project.land != "push"]
    if len(running_processes) > 1 and merge_projects:
        yield note("local_merge", projects=merge_projects)


def _check_bot_health(home: Home, pid: str) -> Iterator[CheckObservation]:
    url = home.address_path.read_text().strip()
    log_path = home.log_directory / "crewboard.log"
    token = home.owner_token_path.read_bytes().strip() if home.owner_token_path.exists() else b"missing"
    try:
        response = httpx.get(
            f"{url}/api/status",
            headers={b"Authorization": b"Bearer " + token},
            timeout=_STATUS_TIMEOUT_SECONDS,
            trust_env=False,
        )
    except httpx.LocalProtocolError:
        # The token is not a valid header value.
        yield fault("unauthorized")
    except httpx.HTTPError as error:
        yield fault("unresponsive", pid=pid, url=url, log_path=log_path, error=str(error))
    else:
        envelope = response.json()
        problems = envelope["data"]["problems"] if envelope["ok"] else [envelope["error"]["message"]]
        if response.status_code == httpx.codes.UNAUTHORIZED:
            yield fault("unauthorized")
        elif problems:
            yield from (fault("unhealthy", problem=problem, log_path=log_path) for problem in problems)
        else:
            yield ok("healthy", url=url, pid=pid)


async def _check_chat_permissions(bot: Bot, bot_user: User, chat_id: int) -> CheckObservation:
    try:
        member = await bot.get_chat_member(chat_id, bot_user.id)
        chat = await bot.get_chat(chat_id)
    except ChatMigrated:
        return note("migrated")
    except (Forbidden, BadRequest) as error:
        return fault("removed", reason=error.message.removeprefix("Forbidden: ").lower())
    restricted = member if isinstance(member, ChatMemberRestricted) else None
    if member.status in (ChatMember.LEFT, ChatMember.BANNED) or (restricted and not restricted.is_member):
        return fault("removed", reason="it was removed")
    is_admin = member.status == ChatMember.ADMINISTRATOR
    # The group's default permissions apply to everyone except its admins.
    if not is_admin and not all(
        permissions.can_send_messages for permissions in (restricted, chat.permissions) if permissions
    ):
        return fault("muted", title=chat.title)
    if is_admin or bot_user.can_read_all_group_messages:
        return ok("ready", title=chat.title, is_admin=is_admin)
    return note("privacy", title=chat.title, username=bot_user.username)


def _check_agent_program(agent: AgentSettings, env: dict[str, str]) -> CheckObservation:
    program = agent.command[0] if agent.command else str(agent.kind)
    if "/" in program and not program.startswith("/"):
        level = note if agent.kind is AgentKind.COMMAND or agent.roles == [AgentRole.WORK] else fault
        return level("relative", program=program)
    if program_path := shutil.which(program, path=env.get("PATH", os.defpath)):
        return ok("found", path=program_path, has_login=agent.kind in AGENT_INSTALL_COMMANDS)
    if shutil.which(program, os.F_OK, env.get("PATH", os.defpath)):
        return fault("not_executable", program=program)
    return fault(
        "missing",
        program=program,
        install_command=None if agent.command else AGENT_INSTALL_COMMANDS[agent.kind],
    )


def _check_agent_endpoint(agent: AgentSettings, env: dict[str, str]) -> CheckObservation:
    key = None
    if agent.api_key:
        key = agent.api_key.get_secret_value()
    elif agent.api_key_env:
        key = env.get(agent.api_key_env, "").strip()
    if agent.api_key_env and not (key and key.isascii() and key.isprintable()):
        return fault("no_key", variable=agent.api_key_env)
    url = httpx.URL(f"{agent.base_url}/models")
    details = {"host": url.netloc.decode(), "model": agent.model}
    try:
        response = httpx.get(
            url, headers={"Authorization": f"Bearer {key}"} if key else {}, timeout=_ENDPOINT_TIMEOUT_SECONDS
        )
    except httpx.HTTPError as error:
        return fault("unreachable", error=str(error) or type(error).__name__, **details)
    if response.status_code == httpx.codes.UNAUTHORIZED:
        return fault("key_rejected", **details)
    try:
        models = [str(model["id"]) for model in response.json()["data"]]
    except ValueError, LookupError, TypeError:
        return note("no_list", status=response.status_code, **details)
    if agent.model in models:
        return ok("reachable", **details)
    # Only a note, because servers accept aliases that they do not list.
    return note("unlisted", models=models[:5], **details)


def _find_nearest_existing_path(path: Path) -> Path:
    # Unlike Path.exists, os.access does not raise inside a directory without search permission.
    return next(candidate for candidate in (path, *path.parents) if os.access(candidate, os.F_OK))


def _describe_insecure_mode(path: Path) -> dict[str, Any]:
    mode = stat.S_IMODE(path.stat().st_mode)
    return {"mode": f"{mode:o}", "quoted_path": shlex.quote(str(path))} if mode & 0o077 else {}


def _parse_version(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
