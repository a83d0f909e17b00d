"""Leader election: lead the board while this process holds the leader lock, and stand by otherwise."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from itertools import count

from crewboard.models import migrations
from crewboard.models.core.errors import CrewboardError
from crewboard.models.store import Store, Transaction
from crewboard.models.store.database import (
    SESSION_IDLE_TIMEOUT_SECONDS,
    DatabaseSession,
    DuplicateHostError,
    SharedDatabase,
)
from crewboard.models.system import hosts, leadership
from crewboard.scheduler import host_monitor
from crewboard.scheduler.supervisor import TaskSupervisor

log = logging.getLogger(__name__)

LOOP_NAME = "database"
_LEADER_LOOP_NAME = "leading"
_HEARTBEAT_SECONDS = 1
_RETRY_SECONDS = 0.25
# A leader with no response for this long steps down, before the server can grant its lock to another process.
_LEASE_SECONDS = SESSION_IDLE_TIMEOUT_SECONDS - 1
# After an outage, other processes let the previous leader contend first, since it has the worktrees and the jobs.
_CONTENTION_DELAY_HEARTBEATS = 2

# Starts all leader-only work. It must use the store and the supervisor that it is passed.
type LeaderFunction = Callable[[Store, TaskSupervisor], AbstractAsyncContextManager[None]]
# Takes part in the election until its block exits. If there is no leader, this process leads before the block starts.
type CampaignFunction = Callable[[LeaderFunction], AbstractAsyncContextManager[None]]


@asynccontextmanager
async def join_cluster(
    store: Store, supervisor: TaskSupervisor, host: str
) -> AsyncIterator[CampaignFunction]:
    """Register this process with the board.

    Call this before acting as `host`, a name that a copied home directory would share.
    """
    if isinstance(store.database, SharedDatabase):
        election = _LeaderElection(store, store.database, supervisor, host)
        try:
            await election.join_cluster()
            yield election.run_campaign
        finally:
            await supervisor.stop(LOOP_NAME)
    else:
        await store.write(hosts.register_host, host)
        await store.write(leadership.begin_term, host)
        yield lambda leader_function: leader_function(store, supervisor)


class _LeaderElection:
    def __init__(self, store: Store, database: SharedDatabase, supervisor: TaskSupervisor, host: str) -> None:
        self._store = store
        self._database = database
        self._supervisor = supervisor
        self._host = host
        self._event_loop = asyncio.get_running_loop()
        # Each acquisition of the lock has its own `_lock_lost` event, which is never cleared.
        self._lock_acquired = asyncio.Event()
        self._lock_lost = asyncio.Event()
        self._lock_lost.set()
        self._lease_timer: asyncio.TimerHandle | None = None
        self._has_joined: asyncio.Future[None] = self._event_loop.create_future()
        self._first_term_started: asyncio.Future[None] = self._event_loop.create_future()
        self._was_last_leader = True

    async def join_cluster(self) -> None:
        self._supervisor.start_loop(LOOP_NAME, self._maintain_session)
        await self._has_joined
        await self._store.write(hosts.register_host, self._host)

    @asynccontextmanager
    async def run_campaign(self, leader_function: LeaderFunction) -> AsyncIterator[None]:
        leader_task = self._supervisor.spawn_task(self._lead_when_elected(leader_function))
        try:
            if self._lock_acquired.is_set():
                await self._first_term_started
            else:
                self._first_term_started.cancel()
                log.info("Another process leads the board. This one serves the API and stands by.")
            yield
        finally:
            leader_task.cancel()
            await asyncio.wait([leader_task])

    async def _maintain_session(self) -> None:
        health = self._supervisor.get_health(LOOP_NAME)
        join_deadline = self._event_loop.time() + SESSION_IDLE_TIMEOUT_SECONDS + 2
        while True:
            try:
                async with self._database.open_session(self._host) as session:
                    # The schema may have been upgraded while this process was disconnected.
                    await asyncio.to_thread(migrations.get_stored_revision, self._database)
                    self._store.notifier.notify_all_subscribers()
                    health.mark_healthy()
                    await self._send_heartbeats(session)
            except CrewboardError as error:
                # The session of the previous process with this home directory may not have timed out yet.
                is_transient = (
                    isinstance(error, DuplicateHostError) and self._event_loop.time() < join_deadline
                )
                if self._has_joined.done():
                    health.mark_unhealthy(error.message)
                elif not is_transient:
                    return self._has_joined.set_exception(error)
            finally:
                self._lock_lost.set()
            await asyncio.sleep(_RETRY_SECONDS)

    async def _send_heartbeats(self, session: DatabaseSession) -> None:
        for heartbeat_count in count():
            sent_at = self._event_loop.time()
            contend = self._was_last_leader or heartbeat_count >= _CONTENTION_DELAY_HEARTBEATS
            is_leader = await session.send_heartbeat(try_leader_lock=contend)
            self._was_last_leader = is_leader if contend else self._was_last_leader
            if is_leader:
                self._extend_lease(sent_at + _LEASE_SECONDS)
            if not self._has_joined.done():
                self._has_joined.set_result(None)
            await session.forward_notifications(self._store.notifier, _HEARTBEAT_SECONDS)

    def _extend_lease(self, expires_at: float) -> None:
        if self._lease_timer:
            self._lease_timer.cancel()
        if self._lock_lost.is_set():
            self._lock_lost = asyncio.Event()
            self._lock_acquired.set()
        self._lease_timer = self._event_loop.call_later(
            expires_at - self._event_loop.time(), self._lock_lost.set
        )

    async def _lead_when_elected(self, leader_function: LeaderFunction) -> None:
        health = self._supervisor.get_health(_LEADER_LOOP_NAME)
        while True:
            await self._lock_acquired.wait()
            self._lock_acquired.clear()
            lock_lost = self._lock_lost
            try:
                if not lock_lost.is_set() or not self._first_term_started.done():
                    await self._serve_term(leader_function, lock_lost)
            except Exception as error:
                if not self._first_term_started.done():
                    return self._first_term_started.set_exception(error)
                if not isinstance(error, CrewboardError):
                    log.exception("This process could not become the leader.")
                health.mark_unhealthy(f"The process {self._host} cannot lead the board. {error}")
            # If this process still holds the lock, the next heartbeat starts a new term.
            lock_lost.set()

    async def _serve_term(self, leader_function: LeaderFunction, lock_lost: asyncio.Event) -> None:
        term = await self._store.write(leadership.begin_term, self._host)

        def require_current_term(tx: Transaction) -> None:
            if leadership.get_current_term(tx) != term:
                self._event_loop.call_soon_threadsafe(lock_lost.set)
                raise leadership.LeadershipLostError

        store = self._store.copy_with_guard(require_current_term)
        async with self._supervisor.open_scope() as supervisor, leader_function(store, supervisor):
            supervisor.start_loop(
                host_monitor.MONITOR_LOOP_NAME,
                lambda: host_monitor.monitor_hosts(store, self._database, term),
            )
            self._supervisor.get_health(_LEADER_LOOP_NAME).mark_healthy()
            with suppress(asyncio.InvalidStateError):
                self._first_term_started.set_result(None)
            log.info("This process leads the board.")
            await lock_lost.wait()
            log.warning("This process is no longer the leader, and stops the leader-only services.")
