"""One request for an operation, from any interface: authentication, authorization, validation, idempotency."""

import asyncio
import hashlib
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager, aclosing, nullcontext, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Concatenate, NoReturn

from pydantic import ValidationError
from pydantic_core import to_json

from crewboard.bot.operations.framework.parameters import Interface, Parameter, Params, remove_secret_params
from crewboard.bot.operations.framework.registry import (
    Operation,
    OperationCall,
    Stream,
    StreamItem,
)
from crewboard.bot.services import Services
from crewboard.bot.shutdown import await_unless_interrupted
from crewboard.models.core.enums import Actor
from crewboard.models.core.errors import (
    CrewboardError,
    ForbiddenError,
    InputChoice,
    InternalError,
    InvalidInputError,
    MissingInputError,
    OutcomeUnknownError,
    PersistenceError,
    ShuttingDownError,
    format_validation_error,
)
from crewboard.models.core.field_types import View
from crewboard.models.members import auth, members
from crewboard.models.members.auth import Credential, WatchLink
from crewboard.models.messages.outbox import ChatAddress
from crewboard.models.store import Transaction
from crewboard.models.system import events
from crewboard.models.tables.members import Member

log = logging.getLogger(__name__)


class RemoteTimeoutError(Exception):
    """A git remote timed out before the request changed anything, so the request can be retried."""


@dataclass(eq=False)
class OperationRequest[P: Params, R: View]:
    services: Services
    operation: Operation[P, R]
    credential: Credential
    raw_params: Mapping[str, Any]
    idempotency_key: str | None = None
    confirmed: bool = False
    chat_address: ChatAddress | None = None
    # Runs in the write transaction, so that an interface's own record commits with the change.
    on_commit: Callable[[Transaction, R | None], None] | None = None
    # Like `on_commit`, for an error whose changes are committed.
    on_committed_error: Callable[[Transaction, CrewboardError], None] | None = None
    # The maximum wait for a git remote, after which `RemoteTimeoutError` is raised.
    remote_timeout_seconds: float | None = None

    params: P = field(init=False)
    actor: Actor = field(init=False)
    _member: Member | None = field(default=None, init=False)

    async def start(self) -> R | None:
        """Run the prepare step and the transaction. If `must_wait`, `wait_for_result` gives the final result."""
        try:
            await self.validate_params()
            await self._run_prepare_step()
            return await self.run_transaction()
        finally:
            if self._member and members.is_last_seen_stale(self._member, self.services.store.clock()):
                self.services.supervisor.spawn_task(self._update_last_seen(self._member))

    async def prepare_resume(self) -> None:
        """Prepare to call `wait_for_result` on a request whose transaction ran before a restart."""
        await self.validate_params()
        await self.services.store.read(self.authorize_call)

    def must_wait(self, result: R | None) -> bool:
        condition = self.operation.wait_condition
        return result is None or bool(condition and condition(self, result))

    async def wait_for_result(self, result: R | None) -> R:
        if self.operation.wait_step and self.must_wait(result):
            try:
                with self._acquire_wait_slot(result):
                    return await self.operation.wait_step(self, result)
            except PersistenceError as error:
                if result is None or not self.operation.writes:
                    raise
                # PersistenceError means that nothing was changed, so the caller would repeat the write.
                raise OutcomeUnknownError(
                    "The change was saved, but the database failed before its outcome could be read."
                ) from error
        if result is None:
            raise TypeError(f"The operation {self.operation.name} returned None and has no wait step.")
        return result

    async def run_transaction(self) -> R | None:
        """Run the handler in a transaction. A wait step may call this repeatedly while it returns None."""
        store = self.services.store
        if self.operation.writes:
            return await store.write(self._execute_write)
        return await store.read(self._execute_read)

    async def open_stream(self) -> Stream[StreamItem]:
        """Open the stream, or raise if the request is invalid. Call after `validate_params`, instead of `start`."""
        assert self.operation.stream_step
        stream = await self.operation.stream_step(self)
        wait_limiter = self.services.wait_limiter
        # Viewers of a watch link must not use up the wait limit of the member who created it.
        holder = f"links of {self.actor.name}" if isinstance(self.credential, WatchLink) else self.actor.name
        wait_limiter.require_capacity(holder)

        async def iter_batches() -> AsyncGenerator[Sequence[StreamItem]]:
            with wait_limiter.acquire_slot(holder):
                async with aclosing(stream.batches):
                    async for batch in stream.batches:
                        yield batch

        return Stream(stream.cursor, iter_batches())

    async def run_read[T](
        self, read_function: Callable[Concatenate[OperationCall, ...], T], *arguments: Any
    ) -> T:
        """Run `read_function` in a read transaction after authorizing the caller again. For use by steps."""
        return await self.services.store.read(lambda tx: read_function(self.authorize_call(tx), *arguments))

    async def wait_until[T](
        self,
        topics: Sequence[str],
        read_function: Callable[[OperationCall], T],
        is_final: Callable[[T], object],
        timeout: timedelta | None = None,
    ) -> T:
        """Call `read_function` on each notification on `topics` until `is_final` accepts or `timeout` expires."""
        store = self.services.store
        loop = asyncio.get_running_loop()
        deadline = loop.time() + timeout.total_seconds() if timeout else None
        with store.notifier.subscribe(*topics) as subscription:
            while True:
                latest = await self.run_read(read_function)
                if is_final(latest) or not await subscription.wait(deadline and deadline - loop.time()):
                    return latest

    def build_template_data(self, result: R | None, *, waiting: bool = False) -> dict[str, Any]:
        """Return the data for the operation's template. `waiting` means that a later result replaces this one."""
        params = remove_secret_params(self.raw_params, self.operation.parameters)
        return {"result": result, "params": params, "me": self.actor.name, "waiting": waiting}

    def authorize_call(self, tx: Transaction) -> OperationCall:
        """Authenticate the caller, and raise unless they may currently use this operation."""
        self._member = auth.authenticate_member(tx, self.credential)
        self.actor = members.to_actor(self._member)
        members.require_role(self.actor, self.operation.role, f"use {self.operation.name}")
        if self._member.is_run_by_bot:
            target_id = getattr(getattr(self, "params", None), "id", None)
            auth.enforce_run_scope(tx, self.credential, self.operation.name, target_id)
        if self.operation.secret and self.chat_address and not self.chat_address.is_private:
            raise ForbiddenError(
                "The reply would contain a secret, and everyone in this group could read it.",
                "Send the command to me in private.",
            )
        return OperationCall(tx, self.actor, self.services, self.chat_address, self.confirmed)

    async def validate_params(self) -> None:
        store = self.services.store
        self.raw_params = {
            name.replace("-", "_"): value for name, value in self.raw_params.items() if value is not None
        }
        try:
            self.params = self.operation.params.model_validate(self.raw_params)
        except ValidationError as error:
            # Validation errors are shown only to an authorized caller.
            await store.read(self._raise_params_error, error)

    async def _run_prepare_step(self) -> None:
        step, condition = self.operation.prepare_step, self.operation.prepare_condition
        if step and (condition is None or condition(self)):
            await self.services.store.read(self.authorize_call)
            # The step may block on an unresponsive git remote.
            interruptions: dict[Awaitable[object], Exception] = {
                self.services.stopping.wait(): ShuttingDownError()
            }
            if self.remote_timeout_seconds:
                slow_fetch = self.services.repositories.wait_for_slow_fetch(self.remote_timeout_seconds)
                interruptions[slow_fetch] = RemoteTimeoutError()
            self.params = await await_unless_interrupted(step(self), interruptions)

    def _acquire_wait_slot(self, result: R | None) -> AbstractContextManager[None]:
        """Count an open-ended wait against the caller's limit.

        A step that only completes a result is never rejected, nor is a worker that has been assigned work.
        """
        is_open_ended = result is None or getattr(self.params, "wait", None)
        if not is_open_ended or self.operation.interfaces is Interface.WORKER:
            return nullcontext()
        recorded = self.operation.writes and result is not None
        return self.services.wait_limiter.acquire_slot(self.actor.name, recorded=recorded)

    def _execute_read(self, tx: Transaction) -> R | None:
        return self.operation.handler(self.authorize_call(tx), self.params)

    def _execute_write(self, tx: Transaction) -> R | None:
        call = self.authorize_call(tx)
        try:
            if self.idempotency_key and not self.operation.idempotent:
                result = self._call_idempotently(call)
            else:
                result = self._call_with_rate_limit(call)
        except CrewboardError as error:
            if error.keep_changes and self.on_committed_error:
                self.on_committed_error(tx, error)
            raise
        if self.on_commit:
            self.on_commit(tx, result)
        return result

    def _call_with_rate_limit(self, call: OperationCall) -> R | None:
        operation = self.operation
        rate_limiter = self.services.write_rate_limiter
        # Chat is exempt, so that a person whose token is stuck in a loop can still use it.
        if (
            self.chat_address
            or operation.interfaces is Interface.WORKER
            or not rate_limiter.is_rate_limited(operation.name)
        ):
            return operation.handler(call, self.params)
        rate_limiter.check_limit(call.tx, call.actor)
        result = operation.handler(call, self.params)
        rate_limiter.charge_request(call.actor, len(repr(self.raw_params)))
        return result

    def _call_idempotently(self, call: OperationCall) -> R | None:
        key = f"member:{call.actor.name}:{self.idempotency_key}"
        serialized_request = to_json([self.operation.name, sorted(self.raw_params.items())])
        fingerprint = hashlib.sha256(serialized_request).hexdigest()
        if stored_result := events.find_idempotent_result(call.tx, key, fingerprint):
            return self.operation.result.model_validate_json(stored_result)
        result = self._call_with_rate_limit(call)
        if result is not None:
            events.save_idempotency_record(
                call.tx, key, fingerprint, None if self.operation.secret else result.model_dump_json()
            )
        return result

    def _raise_params_error(self, tx: Transaction, error: ValidationError) -> NoReturn:
        call = self.authorize_call(tx)
        message = format_validation_error(error, self.operation.params, "option")
        hint = f"`help {self.operation.name}` shows the usage."
        if any(detail["type"] != "missing" for detail in error.errors()):
            raise InvalidInputError(message, hint)
        missing_parameter = next(
            p for p in self.operation.parameters.values() if p.required and p.name not in self.raw_params
        )
        raise _build_missing_parameter_error(call, self.operation.name, missing_parameter, message, hint)

    async def _update_last_seen(self, member: Member) -> None:
        # This write is best effort. Other writes report store errors.
        with suppress(CrewboardError):
            await self.services.store.write(members.update_last_seen, member)


def _build_missing_parameter_error(
    call: OperationCall, command: str, parameter: Parameter, message: str, hint: str
) -> CrewboardError:
    """Return the error for a missing `parameter`, with the question and choices that a chat prompt needs."""
    question = parameter.arg.question or f"{parameter.arg.help}?"
    choices = [InputChoice(word, {parameter.name: word}) for word in parameter.choices]
    list_choices = parameter.arg.list_choices
    if call.chat_address and list_choices and not (choices := list(list_choices(call))):
        return InvalidInputError(
            f"There is nothing for the command {command} to act on now.", "`board` shows the current state."
        )
    return MissingInputError(message, hint, question=question, field=parameter.name, choices=choices)


def to_crewboard_error(error: Exception, description: str) -> CrewboardError:
    """Return `error` if it is a CrewboardError. Otherwise log it and return an InternalError without details."""
    if isinstance(error, CrewboardError):
        return error
    log.error("%s failed.", description, exc_info=error)
    return InternalError()
