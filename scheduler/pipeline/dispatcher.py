"""Run exactly one background coroutine for each pending action in the store."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from functools import partial

from crewboard.models.core.enums import BOT_ACTOR, TaskAction
from crewboard.models.jobs.commands import list_unfinished_jobs, stop_task_jobs
from crewboard.models.store import Transaction
from crewboard.models.store.signals import Subscription
from crewboard.models.system.state import PAUSE_TOPIC, is_paused
from crewboard.models.tables.agents import Worker
from crewboard.models.tables.jobs import Lane
from crewboard.models.tables.tasks import Task
from crewboard.models.tasks import actions, blockers, lifecycle
from crewboard.models.tasks.attempts import AttemptRef
from crewboard.models.verification import outcomes
from crewboard.models.verification.schema import LandingError, VerificationError
from crewboard.scheduler.git import remote_refs
from crewboard.scheduler.pipeline import competition, landing, run_slices, verification
from crewboard.scheduler.pipeline.context import ActionContext, PipelineServices
from crewboard.scheduler.pipeline.errors import to_infrastructure_error
from crewboard.scheduler.reconcile import TICK, KeyedTaskSet, ReconcileResult, start_reconcile_loop
from crewboard.scheduler.supervisor import TaskSupervisor

# Each verification has worktrees on disk, so a burst of reports is queued. The limit is per project, or a project with
# an unresponsive remote could occupy every slot.
_MAX_CONCURRENT_VERIFICATIONS = 8

_HANDLER_BY_ACTION: dict[TaskAction, Callable[[ActionContext], Awaitable[None]]] = {
    TaskAction.BASELINE: verification.record_baseline,
    TaskAction.RUN: run_slices.execute_run_slice,
    TaskAction.COMPETE: competition.judge_competition,
    TaskAction.PROVE: verification.verify_task,
    TaskAction.LAND: landing.land_commit,
}
# The jobs of these actions only inspect the work, so any that outlived a restart can be stopped and rerun.
_REPEATABLE_ACTIONS = (TaskAction.BASELINE, TaskAction.PROVE, TaskAction.LAND)


class ActionDispatcher:
    def __init__(self, services: PipelineServices, supervisor: TaskSupervisor) -> None:
        self._services = services
        self._store = services.store
        self._supervisor = supervisor
        self._verification_semaphores = defaultdict[str | None, asyncio.Semaphore](
            lambda: asyncio.Semaphore(_MAX_CONCURRENT_VERIFICATIONS)
        )
        # Keyed by task ID and generation.
        self._active_actions = KeyedTaskSet(supervisor)

    def start(self) -> None:
        start_loop = partial(start_reconcile_loop, self._supervisor, self._store)
        action_topics = (actions.ACTIONS_TOPIC, PAUSE_TOPIC, TICK)
        start_loop("actions", action_topics, self._dispatch_pending_actions)
        start_loop("commands", (lifecycle.WORK_AVAILABLE_TOPIC, *action_topics), self._claim_run_slices)
        start_loop("retries", ("task:errored", TICK), self._retry_errored_tasks)

    async def _dispatch_pending_actions(self, subscription: Subscription) -> None:
        self._active_actions.discard_finished_tasks()
        tasks, paused = await self._store.read(
            lambda tx: (actions.list_tasks_with_pipeline_action(tx), is_paused(tx))
        )
        task_by_key = {(task.id, task.generation): task for task in tasks}
        self._active_actions.cancel_all_except(task_by_key)
        if not paused:
            for key, task in task_by_key.items():
                context = ActionContext(self._services, task, AttemptRef.from_task(task), task.generation)
                operation = partial(self._run_to_completion, context)
                self._active_actions.ensure_running(key, operation, subscription)

    async def _claim_run_slices(self, subscription: Subscription) -> ReconcileResult:
        startable = await self._store.read(outcomes.list_startable_if_any_pending)
        if startable:
            await self._store.write(outcomes.claim_command_slices)
        return ReconcileResult(is_throttled=startable is None)

    async def _retry_errored_tasks(self, subscription: Subscription) -> ReconcileResult:
        next_retry_at = await self._store.read(blockers.get_next_retry_time)
        if next_retry_at and next_retry_at <= self._store.clock():
            await self._store.write(blockers.retry_due_slices)
        return ReconcileResult(next_retry_at)

    async def _run_to_completion(self, context: ActionContext) -> None:
        with suppress(actions.StaleGenerationError):
            await self._execute_action(context)

    async def _execute_action(self, context: ActionContext) -> None:
        action = context.task.pending_action
        assert action
        concurrency_limit: AbstractAsyncContextManager[None] = (
            self._verification_semaphores[context.task.project]
            if action is TaskAction.PROVE
            else nullcontext()
        )
        try:
            has_unfinished_jobs, is_from_remote_worker = await self._store.read(
                _read_action_preconditions, context.task
            )
            if has_unfinished_jobs and action in _REPEATABLE_ACTIONS:
                await _stop_stale_jobs(context)
            async with concurrency_limit:
                await _fetch_reported_commit(context, is_from_remote_worker=is_from_remote_worker)
                await _HANDLER_BY_ACTION[action](context)
        except VerificationError as failure:
            await context.write_if_current(outcomes.record_verification_failure, failure)
        except LandingError as landing_error:
            await context.write_if_current(outcomes.record_landing_failure, landing_error)
        except Exception as error:
            infrastructure_error = to_infrastructure_error(
                error, f"The action {action} of task {context.task.id}"
            )
            await context.write_if_current(
                blockers.record_infrastructure_error,
                infrastructure_error.reason,
                is_retryable=infrastructure_error.is_retryable,
            )


def _read_action_preconditions(tx: Transaction, task: Task) -> tuple[bool, bool]:
    """Return whether `task` has an unfinished job, and whether its assignee is a remote worker."""
    return bool(list_unfinished_jobs(tx, task.id)), tx.get_row(Worker, name=task.assignee) is not None


async def _fetch_reported_commit(context: ActionContext, *, is_from_remote_worker: bool) -> None:
    """Fetch the task's commit. A worker may have reported it to another bot process, which has its own clone."""
    task = context.task
    if task.commit is None:
        return
    if is_from_remote_worker:
        await remote_refs.fetch_commit(context.repository, task.commit, task.id)
    elif task.pending_action in (TaskAction.PROVE, TaskAction.LAND):
        await remote_refs.ensure_commit_available(
            context.services.store, context.repository, task.commit, task.id
        )


async def _stop_stale_jobs(context: ActionContext) -> None:
    """Stop the task's jobs. A check that overlaps its earlier run could fail on a port or a lock."""
    runner = context.services.jobs
    for job in await context.write_if_current(lambda tx, task: stop_task_jobs(tx, BOT_ACTOR, task.id)):
        if job.lane in (Lane.CHECK, Lane.LANDING) and job.host == runner.host:
            await runner.wait_for_job(job.id)
