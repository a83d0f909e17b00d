"""Application wiring, startup and shutdown."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from copy import replace

from crewboard.bot import http_server, memory
from crewboard.bot.chat import deferred_replies
from crewboard.bot.chat.handler import ChatCommandHandler
from crewboard.bot.console import Console
from crewboard.bot.home import Home
from crewboard.bot.operations.admin import list_pass_states
from crewboard.bot.presentation import Renderer
from crewboard.bot.presentation.renderer import TemplateBytecodeCache
from crewboard.bot.services import Services
from crewboard.bot.shutdown import set_stop_signal_handler, start_shutdown_watchdog
from crewboard.bot.telegram.service import run_telegram_service
from crewboard.bot.transfer.backup import reject_unmoved_board
from crewboard.models.agents import availability
from crewboard.models.core.datetimes import Clock, get_system_time
from crewboard.models.core.enums import BOT_ACTOR
from crewboard.models.core.files import write_private_file
from crewboard.models.members import auth, members
from crewboard.models.migrations import migrate_database
from crewboard.models.settings import Settings
from crewboard.models.store import Store, Transaction
from crewboard.models.system import pass_runs
from crewboard.models.system.state import get_pause_state
from crewboard.models.tasks import leases
from crewboard.scheduler import host_monitor, leader_election
from crewboard.scheduler.agents.dispatcher import AgentDispatcher
from crewboard.scheduler.agents.program import PromptRenderer
from crewboard.scheduler.claim_waiters import ClaimWaiterQueue
from crewboard.scheduler.git import remote_refs
from crewboard.scheduler.git.recovery import recover_repositories
from crewboard.scheduler.git.repository import RepositoryRegistry
from crewboard.scheduler.jobs.runner import JobRunner
from crewboard.scheduler.passes.recurrences import start_recurrence_loop
from crewboard.scheduler.passes.scheduler import PassScheduler
from crewboard.scheduler.pipeline.context import PipelineServices
from crewboard.scheduler.pipeline.dispatcher import ActionDispatcher
from crewboard.scheduler.pipeline.worktree_manager import WorktreeManager, get_default_worktrees_directory
from crewboard.scheduler.queue_runner import QueueRunner
from crewboard.scheduler.sandbox.sandbox import Sandbox
from crewboard.scheduler.supervisor import TaskSupervisor


async def run_bot(home: Home, settings: Settings, clock: Clock = get_system_time) -> None:
    """Run the bot until SIGINT or SIGTERM."""
    stop_requested = asyncio.Event()
    startup_task = asyncio.current_task()

    def request_shutdown() -> None:
        if not stop_requested.is_set():
            stop_requested.set()
            start_shutdown_watchdog()
            # Startup can block on the database, or on a git process of the previous bot.
            if startup_task:
                startup_task.cancel()

    set_stop_signal_handler(request_shutdown)
    with suppress(asyncio.CancelledError):
        async with start_services(home, settings, clock) as services:
            startup_task = None
            services.supervisor.spawn_task(memory.trim_heap_periodically())
            await stop_requested.wait()


@asynccontextmanager
async def start_services(home: Home, settings: Settings, clock: Clock) -> AsyncIterator[Services]:
    async with AsyncExitStack() as exit_stack:
        exit_stack.enter_context(home.acquire_lock())
        worktrees_directory = settings.worktrees or get_default_worktrees_directory(home.directory)
        database = home.get_database(settings)
        sandbox = Sandbox(settings, home.directory, worktrees_directory, database.list_credential_files())
        listener = exit_stack.enter_context(http_server.create_listener(settings.server))
        if database.is_shared:
            # `database` has already read PGPASSWORD, and jobs must not inherit it.
            os.environ.pop("PGPASSWORD", None)
        reject_unmoved_board(home, database)
        migrate_database(database)
        store = Store(database, settings, clock)
        exit_stack.push_async_callback(store.close)

        supervisor = TaskSupervisor(clock)
        exit_stack.push_async_callback(supervisor.stop)
        url = http_server.get_local_url(listener)
        job_runner = JobRunner(store, supervisor, home.jobs_directory, url)
        start_election = await exit_stack.enter_async_context(
            leader_election.join_cluster(store, supervisor, job_runner.host)
        )
        await _ensure_owner_token(home, store, job_runner.host if database.is_shared else None)
        services = Services(
            home,
            settings,
            store,
            supervisor,
            ClaimWaiterQueue(store),
            job_runner,
            RepositoryRegistry(settings),
            sandbox,
            url,
        )
        renderer = Renderer(settings, clock, home.template_cache_directory)
        console = Console(renderer)

        # Start this first, so that no sweep evaluates a slice before its job has been adopted or collected.
        await exit_stack.enter_async_context(job_runner.serve_jobs())
        services.claim_waiters.start(supervisor)
        await recover_repositories(
            map(services.repositories.get_repository, settings.projects), worktrees_directory
        )
        worktrees = WorktreeManager(worktrees_directory, store, services.repositories)
        worktrees.start_cleanup_loop(supervisor)

        def start_leading(store: Store, supervisor: TaskSupervisor) -> AbstractAsyncContextManager[None]:
            return _start_leader_services(
                replace(services, store=store, supervisor=supervisor), worktrees, renderer, console
            )

        sign_in_link = None
        if not console.is_service_log:
            sign_in_link = await store.write(_create_owner_sign_in_link, services.url)
        startup_info = {
            "url": services.url,
            "home": str(home.directory),
            "database": str(database) if database.is_shared else None,
            "process": job_runner.host,
            "zone": str(settings.timezone),
            "passes": await store.read(list_pass_states),
            "paused": await store.read(get_pause_state),
            "has_token": settings.telegram.token is not None,
            "sandbox": sandbox.state.model_dump(),
            "sign_in": sign_in_link,
        }
        await exit_stack.enter_async_context(start_election(start_leading))
        if database.is_shared:
            count_waiting_claims = services.claim_waiters.__len__
            supervisor.start_loop(
                host_monitor.REPORT_LOOP_NAME,
                lambda: host_monitor.publish_host_state(
                    store, supervisor, job_runner.host, count_waiting_claims
                ),
            )
        await console.print_template("started", startup_info)
        await exit_stack.enter_async_context(http_server.serve_http(services, renderer, listener))
        write_private_file(home.address_path, services.url)
        exit_stack.callback(home.address_path.unlink, missing_ok=True)
        exit_stack.callback(store.retry_policy.disable_retries)
        yield services


@asynccontextmanager
async def _start_leader_services(
    services: Services, worktrees: WorktreeManager, renderer: Renderer, console: Console
) -> AsyncIterator[None]:
    """Start the leader-only services.

    When leadership is lost, `services.store` rejects writes and the supervised loops end.
    """
    store, supervisor = services.store, services.supervisor
    await store.write(_initialize_leader_state)
    pipeline_services = PipelineServices(
        store, services.jobs, services.repositories, worktrees, services.sandbox
    )
    ActionDispatcher(pipeline_services, supervisor).start()
    prompts = PromptRenderer(
        services.home.directory / "prompts",
        TemplateBytecodeCache(services.home.template_cache_directory, "prompt"),
    )
    AgentDispatcher(pipeline_services, supervisor, prompts).start()
    remote_refs.start_ref_pruning_loop(store, supervisor, services.repositories)
    await QueueRunner(store, supervisor, services.repositories).start()
    PassScheduler(store, supervisor).start()
    start_recurrence_loop(store, supervisor)
    await deferred_replies.resume_deferred_replies(services)
    await ChatCommandHandler(services).resume_postponed_commands()
    async with run_telegram_service(services, renderer, console):
        yield


def _initialize_leader_state(tx: Transaction) -> None:
    auth.ensure_signing_key(tx)
    availability.sync_agent_members(tx)
    pass_runs.record_startup(tx)
    leases.extend_leases_after_downtime(tx)


def _create_owner_sign_in_link(tx: Transaction, url: str) -> auth.SignInLink:
    owner = members.to_actor(members.ensure_owner(tx))
    return auth.create_sign_in_link(tx, owner, tx.settings.server.public_url or url)


async def _ensure_owner_token(home: Home, store: Store, host: str | None) -> None:
    """Reissue the owner token file if it is missing or invalid. The local CLI authenticates with it."""
    saved_token = ""
    if home.owner_token_path.exists():
        saved_token = home.owner_token_path.read_text(errors="replace").strip()
    if await store.read(auth.BearerToken(saved_token).find_member) is None:
        token = await store.write(lambda tx: auth.issue_token(tx, BOT_ACTOR, members.ensure_owner(tx), host))
        write_private_file(home.owner_token_path, token)
