"""Construct, start and stop a worker's components."""

import asyncio
import hashlib
import logging
import secrets
import socket
from collections.abc import Sequence
from contextlib import AsyncExitStack

from crewboard.bot.home import Home
from crewboard.bot.presentation.terminal import render_terminal_text
from crewboard.bot.shutdown import set_stop_signal_handler
from crewboard.bot.worker.api_client import WorkerApiClient
from crewboard.bot.worker.context import WorkerContext
from crewboard.bot.worker.session import WorkerSession
from crewboard.models.agents import registry
from crewboard.models.agents.worker_protocol import AgentCapacity, RegisterRequest
from crewboard.models.core.errors import StartupError
from crewboard.models.settings import Settings
from crewboard.models.settings.schema import AgentRole
from crewboard.scheduler.agents.program import PromptRenderer
from crewboard.scheduler.git.recovery import recover_repositories
from crewboard.scheduler.git.repository import RepositoryRegistry
from crewboard.scheduler.git.worktrees import WorktreeDirectory
from crewboard.scheduler.jobs.standalone_runner import StandaloneJobRunner
from crewboard.scheduler.pipeline.worktree_manager import get_default_worktrees_directory
from crewboard.scheduler.sandbox.sandbox import Sandbox

log = logging.getLogger(__name__)


def get_worker_home(home: Home) -> Home:
    """Return the worker's subdirectory of `home`, separate from the files of a bot with the same home."""
    return Home(home.directory / "worker")


async def run_worker(home: Home, settings: Settings, urls: Sequence[str], token: str) -> None:
    """Run the worker until SIGINT or SIGTERM."""
    worker_home = get_worker_home(home)
    registration = _build_register_request(home, settings)
    repositories = RepositoryRegistry(settings)
    for project in settings.projects:
        await repositories.get_repository(project).require_usable(needs_remote=True)
    async with AsyncExitStack() as exit_stack:
        exit_stack.enter_context(worker_home.acquire_lock())
        client, jobs = WorkerApiClient(urls, token), StandaloneJobRunner(worker_home.jobs_directory)
        exit_stack.push_async_callback(client.close)
        exit_stack.enter_context(jobs.serve_jobs())
        worktrees = WorktreeDirectory(
            settings.worktrees or get_default_worktrees_directory(worker_home.directory), repositories
        )
        await recover_repositories(
            map(repositories.get_repository, settings.projects), worktrees.root_directory
        )
        sandbox = Sandbox(settings, home.directory, worktrees.root_directory)
        log.info("The sandbox is %s", render_terminal_text("sandbox", sandbox=sandbox.state.model_dump()))
        context = WorkerContext(
            settings,
            client,
            jobs,
            repositories,
            worktrees,
            PromptRenderer(home.directory / "prompts"),
            sandbox,
        )
        session = WorkerSession(context, registration)
        try:
            await _run_until_signal(asyncio.create_task(session.run()))
        finally:
            await _run_until_signal(asyncio.create_task(session.shutdown()))


async def _run_until_signal(task: asyncio.Task[None]) -> None:
    set_stop_signal_handler(task.cancel)
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()


def _build_register_request(home: Home, settings: Settings) -> RegisterRequest:
    agents = {
        name: settings.agents[name] for name in registry.list_agents_with_role(settings, AgentRole.WORK)
    }
    if not agents:
        raise StartupError(
            "This worker has no agent with the role work.",
            f"Give it an [agents.NAME] section in {home.config_path}.",
        )
    if not settings.projects:
        raise StartupError(
            "This worker has no project.",
            f"Clone the project's repository, and name the clone in a [projects.NAME] section in {home.config_path}.",
        )
    host = socket.gethostname()
    return RegisterRequest(
        instance=secrets.token_hex(8),
        home_id=hashlib.sha256(host.encode() + bytes(home.directory)).hexdigest()[:16],
        host=host,
        projects=list(settings.projects),
        agents=[
            AgentCapacity(name=name, kind=agent.kind, slots=agent.slots) for name, agent in agents.items()
        ],
    )
