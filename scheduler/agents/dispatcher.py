"""Dispatch agent runs to the bot's own agents and to remote workers. An idle board starts no agent."""

from collections.abc import Awaitable, Callable
from datetime import datetime
from functools import partial

from crewboard.models.agents import availability, dispatch, registry, remote_workers, runs
from crewboard.models.agents.runs import RunUsage
from crewboard.models.core.enums import BOT_ACTOR
from crewboard.models.jobs.commands import stop_job
from crewboard.models.settings.schema import AgentRole
from crewboard.models.store import Store, Transaction
from crewboard.models.store.signals import Subscription
from crewboard.models.system.state import PAUSE_TOPIC
from crewboard.models.tables.agents import AgentRun, RunOutcome
from crewboard.models.tasks import actions, lifecycle
from crewboard.models.tasks.records import get_task
from crewboard.scheduler.agents import local_backend, planner, reviewer
from crewboard.scheduler.agents.program import PromptRenderer, PromptRenderError
from crewboard.scheduler.agents.run_context import AgentRunContext
from crewboard.scheduler.pipeline.context import PipelineServices
from crewboard.scheduler.pipeline.errors import to_infrastructure_error
from crewboard.scheduler.reconcile import (
    TICK,
    KeyedTaskSet,
    ReconcileResult,
    run_reconcile_loop,
    start_reconcile_loop,
)
from crewboard.scheduler.supervisor import TaskSupervisor

_LOCAL_WAKE_TOPICS = (
    registry.AGENTS_TOPIC,
    lifecycle.WORK_AVAILABLE_TOPIC,
    actions.ACTIONS_TOPIC,
    PAUSE_TOPIC,
    "plan",
    TICK,
)
_REMOTE_WAKE_TOPICS = (registry.WORKERS_TOPIC, *_LOCAL_WAKE_TOPICS)
_REMOTE_LOOP_NAME = "workers"
_EXECUTOR_BY_ROLE: dict[AgentRole, Callable[[AgentRunContext], Awaitable[None]]] = {
    AgentRole.WORK: local_backend.execute_local_work_run,
    AgentRole.PLAN: planner.execute_plan_run,
    AgentRole.REVIEW: reviewer.execute_review_run,
}


class AgentDispatcher:
    def __init__(
        self, services: PipelineServices, supervisor: TaskSupervisor, prompts: PromptRenderer
    ) -> None:
        self._services = services
        self._store = services.store
        self._supervisor = supervisor
        self._prompts = prompts
        self._active_runs = KeyedTaskSet(supervisor)

    def start(self) -> None:
        # Even with no agents configured, runs and requests from an earlier configuration may need finalizing.
        topics = _LOCAL_WAKE_TOPICS if self._store.settings.agents else [TICK]
        start_reconcile_loop(self._supervisor, self._store, "agents", topics, self._dispatch_local_runs)
        self._supervisor.start_loop(
            _REMOTE_LOOP_NAME, partial(_dispatch_remote_runs, self._store, self._supervisor)
        )

    async def _dispatch_local_runs(self, subscription: Subscription) -> ReconcileResult:
        self._active_runs.discard_finished_tasks()
        for run in await self._store.write(dispatch.start_local_runs):
            self._active_runs.ensure_running(run.id, partial(self._execute_run, run), subscription)
        return ReconcileResult(await self._store.read(availability.get_next_cooldown_end))

    async def _execute_run(self, run: AgentRun) -> None:
        task = await self._store.read(get_task, run.task_id)
        context = AgentRunContext(self._services, self._prompts, run, task)
        try:
            if run.agent in registry.list_agents_with_role(self._store.settings, run.role):
                await _EXECUTOR_BY_ROLE[run.role](context)
            else:
                await self._stop_job(context)
                await context.finalize_run(
                    RunOutcome.ABORTED, note=f"The agent no longer has the role {run.role}."
                )
        except actions.StaleGenerationError:
            await context.finalize_run(RunOutcome.ABORTED)
        except PromptRenderError as error:
            await context.defer_run(runs.AgentUnavailable(detail=str(error)))
        except Exception as error:
            infrastructure_error = to_infrastructure_error(error, f"The run of {run.agent} on task {task.id}")
            await self._stop_job(context)
            await self._store.write(runs.fail_run, context.run, context.usage, infrastructure_error)

    async def _stop_job(self, context: AgentRunContext) -> None:
        """Stop the run's job. A job that outlived its run would keep spending outside every budget cap."""
        if context.run.job_id and context.usage == RunUsage():
            await self._store.write(stop_job, BOT_ACTOR, context.run.job_id)
            context.usage = RunUsage(was_stopped=True)


async def _dispatch_remote_runs(store: Store, supervisor: TaskSupervisor) -> None:
    # No heartbeat could arrive while the bot or its store was down, so each worker gets a full lease to reconnect.
    grace_period_end = store.clock() + store.settings.stale.worker

    async def dispatch_runs(subscription: Subscription) -> ReconcileResult:
        return ReconcileResult(await store.write(_run_remote_dispatch_cycle, grace_period_end))

    # A board without workers must not pay for a write after every change.
    with store.notifier.subscribe(registry.WORKERS_TOPIC, TICK) as subscription:
        while not await store.read(lambda tx: registry.list_workers(tx) or runs.list_active_remote_runs(tx)):
            await subscription.wait()
    await run_reconcile_loop(
        store, supervisor.get_health(_REMOTE_LOOP_NAME), _REMOTE_WAKE_TOPICS, dispatch_runs
    )


def _run_remote_dispatch_cycle(tx: Transaction, grace_period_end: datetime) -> datetime | None:
    """Expire leases and start runs. Return the time at which the next cycle is due even without a notification."""
    if tx.now >= grace_period_end:
        remote_workers.expire_timed_out_workers(tx)
    dispatch.start_remote_runs(tx)
    next_expiry = registry.get_next_worker_expiry(tx)
    deadlines = [next_expiry and max(next_expiry, grace_period_end), availability.get_next_cooldown_end(tx)]
    return min(filter(None, deadlines), default=None)
