"""A worker's session with the bot: register, poll for runs to start and stop, and unregister."""

import asyncio
import logging
from contextlib import suppress

from crewboard.bot.client.errors import ClientError
from crewboard.bot.worker import remote_backend
from crewboard.bot.worker.api_client import WORKER_BACKOFF, NoResponseError
from crewboard.bot.worker.context import WorkerContext
from crewboard.bot.worker.remote_backend import RemoteRunBackend, RunCheckpoint
from crewboard.models.agents.worker_protocol import (
    EmptyResponse,
    PollResponse,
    RegisterRequest,
    RegisterResponse,
    RunResult,
)
from crewboard.models.core.errors import InternalError
from crewboard.models.system.hosts import VERSION
from crewboard.scheduler.pipeline.errors import to_infrastructure_error
from crewboard.scheduler.retry import call_with_retry

log = logging.getLogger(__name__)

# The bot responds within a quarter of a lease, so after this fraction the connection has dropped silently.
_POLL_TIMEOUT_LEASE_FRACTION = 0.4
_UNREGISTER_TIMEOUT_SECONDS = 3
# Time for agents to stop and for their work to be pushed and reported. The next start does the rest.
_SHUTDOWN_TIMEOUT_SECONDS = 20


class WorkerSession:
    def __init__(self, context: WorkerContext, registration: RegisterRequest) -> None:
        self._context, self._client, self._registration = context, context.client, registration
        self._runs: dict[int, RemoteRunBackend] = {}
        self._active_tasks: set[asyncio.Task[None]] = set()
        self._is_connected = True
        self._lease_seconds = 0.0
        self._lease_timer: asyncio.TimerHandle | None = None

    async def run(self) -> None:
        """Register and poll until cancelled. Raise `ClientError` if the bot rejects this worker."""
        saved_checkpoints = await asyncio.to_thread(
            remote_backend.load_checkpoints, self._context.jobs.job_directory.path
        )
        await self._client.call_with_retry("greet", EmptyResponse, version=VERSION)
        running = [checkpoint.assignment.run for checkpoint in saved_checkpoints]
        response = await self._client.call_with_retry(
            "join", RegisterResponse, registration=self._registration, running=running
        )
        self._lease_seconds = response.lease_seconds
        log.info(
            "Working for %s as %s, on %s.", self._client.url, response.name, ", ".join(response.projects)
        )
        for warning in response.warnings:
            log.warning("%s", warning)
        for checkpoint in saved_checkpoints:
            self._start_run(checkpoint).interrupt_run("it was killed and restarted.")
        await self._run_poll_loop()

    async def shutdown(self) -> None:
        if self._lease_timer:
            self._lease_timer.cancel()
        self._interrupt_runs("it was stopped.")
        if self._lease_seconds:
            with suppress(ClientError, TimeoutError):
                async with asyncio.timeout(_UNREGISTER_TIMEOUT_SECONDS):
                    await self._client.call_with_retry(
                        "leave", EmptyResponse, instance=self._registration.instance, running=list(self._runs)
                    )
        if self._active_tasks:
            log.info("Stopping the agents and submitting their work.")
            if (await asyncio.wait(self._active_tasks, timeout=_SHUTDOWN_TIMEOUT_SECONDS))[1]:
                log.warning("Some work could not be submitted. It is kept, and the next start submits it.")

    async def _run_poll_loop(self) -> None:
        self._reset_lease_timer(asyncio.get_running_loop().time())
        while True:
            response = await call_with_retry(
                self._poll_once, NoResponseError, on_failure=self._get_poll_retry_delay
            )
            self._handle_poll_response(response)

    def _get_poll_retry_delay(self, error: NoResponseError, failure_count: int) -> float:
        return min(WORKER_BACKOFF.get_delay(failure_count), self._lease_seconds / 10)

    async def _poll_once(self) -> PollResponse:
        requested_at = asyncio.get_running_loop().time()
        # After a failed poll, do not long-poll, since only a response confirms that the lease is valid.
        wait, self._is_connected = self._is_connected, False
        try:
            response = await self._client.call_once(
                "listen",
                PollResponse,
                timeout_seconds=self._lease_seconds * _POLL_TIMEOUT_LEASE_FRACTION,
                version=VERSION,
                instance=self._registration.instance,
                running=list(self._runs),
                stopping=[run_id for run_id, backend in self._runs.items() if backend.interrupt_reason],
                wait=wait,
            )
        except ClientError as error:
            if error.code != InternalError.code:
                raise
            log.warning("%s", error.message)
            raise NoResponseError(error.message) from None
        self._is_connected, self._lease_seconds = True, response.lease_seconds
        self._reset_lease_timer(requested_at)
        return response

    def _handle_poll_response(self, response: PollResponse) -> None:
        for assignment in response.assignments:
            if assignment.run not in self._runs:
                task = assignment.work_spec.task
                log.info("%s starts #%s (job j%s): %r", assignment.agent, task.id, assignment.job, task.title)
                self._start_run(RunCheckpoint(assignment=assignment))
        for run_id in response.stop:
            if backend := self._runs.get(run_id):
                backend.interrupt_run("the bot has withdrawn the run.")

    def _reset_lease_timer(self, requested_at: float) -> None:
        """Interrupt all runs when the lease expires: the bot may then reassign the slices and free their budget."""
        if self._lease_timer:
            self._lease_timer.cancel()
        reason = "its lease expired while the bot was unreachable."
        self._lease_timer = asyncio.get_running_loop().call_at(
            requested_at + self._lease_seconds, self._interrupt_runs, reason
        )

    def _interrupt_runs(self, reason: str) -> None:
        for backend in self._runs.values():
            backend.interrupt_run(reason)

    def _start_run(self, checkpoint: RunCheckpoint) -> RemoteRunBackend:
        backend = self._runs[checkpoint.assignment.run] = RemoteRunBackend(self._context, checkpoint)
        task = asyncio.create_task(self._supervise_run(backend))
        self._active_tasks.add(task)
        task.add_done_callback(self._active_tasks.discard)
        return backend

    async def _supervise_run(self, backend: RemoteRunBackend) -> None:
        try:
            await backend.run_to_completion()
            await asyncio.to_thread(remote_backend.delete_old_logs, self._context.jobs.job_directory.path)
        except ClientError:
            log.warning(
                "The work on #%s is kept, and the next start reports it.",
                backend.assignment.work_spec.task.id,
            )
        except Exception as error:
            # Otherwise the bot would wait for the run until this worker exits. A duplicate report has no effect.
            infrastructure_error = to_infrastructure_error(
                error, f"The run on task {backend.assignment.work_spec.task.id}"
            )
            with suppress(ClientError):
                await self._client.call_with_retry(
                    "finish",
                    EmptyResponse,
                    run=backend.assignment.run,
                    result=RunResult(infrastructure_error=infrastructure_error.reason),
                )
        finally:
            del self._runs[backend.assignment.run]
