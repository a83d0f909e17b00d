"""Execute a tool call as a request, and end its wait if the caller cancels or disconnects."""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from crewboard.bot.http.rest import await_while_connected
from crewboard.bot.mcp import tools
from crewboard.bot.mcp.results import to_compact_dict
from crewboard.bot.mcp.tools import format_tool_hint
from crewboard.bot.operations.framework import OperationRequest
from crewboard.bot.operations.framework.request import to_crewboard_error
from crewboard.bot.services import Services
from crewboard.models.core.enums import Role
from crewboard.models.core.errors import ConflictError, CrewboardError, InvalidInputError
from crewboard.models.core.field_types import View
from crewboard.models.members.auth import BearerToken
from crewboard.models.system import events

type CallId = str | int | None


@dataclass(frozen=True)
class Caller:
    credential: BearerToken
    # Used only to filter listings. Each request is authorized in its own transaction.
    role: Role
    # Returns when the connection has closed.
    receive: Receive


class ToolCallExecutor:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._active_calls: dict[asyncio.Event, tuple[BearerToken, CallId]] = {}

    async def handle_call(
        self, caller: Caller, call_id: CallId, name: str, arguments: Mapping[str, Any]
    ) -> tuple[dict[str, Any], bool]:
        """Return the result or the error fields, and whether the call failed."""
        try:
            with self._register_call(caller, call_id) as cancelled:
                return to_compact_dict(await self._execute_call(caller, cancelled, name, arguments)), False
        except ClientDisconnect:
            public_error: CrewboardError = ConflictError(
                "The wait has ended, because the call was cancelled.", "Check its effect before you retry."
            )
        except Exception as error:
            public_error = to_crewboard_error(error, f"The tool {name}")
        return public_error.to_dict() | {"hint": format_tool_hint(public_error.hint)}, True

    def cancel_call(self, credential: BearerToken, call_id: object) -> None:
        """Cancel a call. The server has no sessions, so `credential` and `call_id` identify it."""
        for cancelled, call in self._active_calls.items():
            if call == (credential, call_id):
                cancelled.set()

    @contextmanager
    def _register_call(self, caller: Caller, call_id: CallId) -> Iterator[asyncio.Event]:
        cancelled = asyncio.Event()
        self._active_calls[cancelled] = caller.credential, call_id
        try:
            yield cancelled
        finally:
            del self._active_calls[cancelled]

    async def _execute_call(
        self, caller: Caller, cancelled: asyncio.Event, name: str, arguments: Mapping[str, Any]
    ) -> View:
        operation = tools.get_tool_operation(name, caller.role)
        raw_params = tools.to_operation_params(operation, arguments)
        idempotency_key = events.validate_idempotency_key(arguments.get(tools.IDEMPOTENCY_KEY_ARGUMENT))
        request = OperationRequest(self._services, operation, caller.credential, raw_params, idempotency_key)
        result: View | None = await request.start()
        if operation.stream_condition and operation.stream_condition(request.params):
            raise InvalidInputError(
                "A tool call returns one result, so it cannot follow a log.", "`job wait ID` waits for a job."
            )
        if request.must_wait(result):
            recorded = operation.writes and result is not None
            result = await await_while_connected(
                self._services,
                request.wait_for_result(result),
                caller.receive(),
                cancelled.wait(),
                recorded=recorded,
            )
        assert result is not None
        return result
