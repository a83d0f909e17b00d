"""The operation registry. Every interface derives its commands, routes and help from it."""

import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, get_args, get_type_hints

from crewboard.bot.operations.framework.help_sections import SECTION_BY_OPERATION
from crewboard.bot.operations.framework.parameters import (
    ChatPosition,
    Interface,
    Parameter,
    Params,
    extract_parameters,
)
from crewboard.bot.services import Services
from crewboard.models.core.enums import Actor, Role
from crewboard.models.core.field_types import View
from crewboard.models.messages.outbox import ChatAddress
from crewboard.models.store import Transaction

if TYPE_CHECKING:
    from crewboard.bot.operations.framework.request import OperationRequest


type PrepareStep[P: Params, R: View] = Callable[[OperationRequest[P, R]], Awaitable[P]]
type WaitStep[P: Params, R: View] = Callable[[OperationRequest[P, R], R | None], Awaitable[R]]
type StreamStep[P: Params, R: View] = Callable[[OperationRequest[P, R]], Awaitable[Stream[StreamItem]]]


class StreamItem(View):
    # Pass it as the parameter `after` to resume the stream after this item.
    cursor: str

    def to_terminal_text(self) -> str | None:
        """Return the text that a terminal prints, or None to render the operation's template with `item`."""
        return None


@dataclass(frozen=True)
class Stream[Item: StreamItem]:
    """Batches are read from the store on demand, so a slow reader blocks nothing."""

    # The position at which the stream starts.
    cursor: str
    batches: AsyncGenerator[Sequence[Item]]


@dataclass(frozen=True, slots=True)
class OperationCall:
    """The context of a handler, which runs on one of the store's threads, inside `tx`."""

    tx: Transaction
    actor: Actor
    services: Services
    # The chat that the request came from, or None for other interfaces.
    chat_address: ChatAddress | None
    # True if a person has confirmed the operation's confirmation request.
    confirmed: bool


@dataclass(eq=False)
class Operation[P: Params, R: View]:
    name: str
    # May return None for "no result yet" if the operation has a wait step.
    handler: Callable[[OperationCall, P], R | None]
    role: Role
    # (method, path) pairs. A client uses the first route whose path parameters it has.
    routes: tuple[tuple[str, str], ...]
    writes: bool
    interfaces: Interface
    # The result contains a secret: it is never stored for idempotent replay, and never shown in a group.
    secret: bool
    # Alternative names for the operation.
    aliases: tuple[str, ...]
    # The operation's name as an MCP tool.
    tool_name: str
    # The operation can stop, replace or delete something. An MCP client may ask its user before calling it.
    destructive: bool
    # Repeating the operation has no further effect, so no idempotency record is stored.
    idempotent: bool
    prepare_step: PrepareStep[P, R] | None = field(default=None, init=False)
    prepare_condition: Callable[[OperationRequest[P, R]], object] | None = field(default=None, init=False)
    wait_step: WaitStep[P, R] | None = field(default=None, init=False)
    wait_condition: Callable[[OperationRequest[P, R], R], object] | None = field(default=None, init=False)
    stream_step: StreamStep[P, R] | None = field(default=None, init=False)
    stream_condition: Callable[[P], object] | None = field(default=None, init=False)

    @cached_property
    def params(self) -> type[P]:
        params: type[P] = get_type_hints(self.handler)["params"]
        return params

    @cached_property
    def result(self) -> type[R]:
        return_type = get_type_hints(self.handler)["return"]
        result: type[R] = (get_args(return_type) or [return_type])[0]
        return result

    @cached_property
    def stream_item(self) -> type[StreamItem] | None:
        return get_args(get_type_hints(self.stream_step)["return"])[0] if self.stream_step else None

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        return extract_parameters(self.params)

    @cached_property
    def has_title(self) -> bool:
        """Whether the first line in chat is a title, in which a plain word is never parsed as a flag."""
        return any(p.chat is ChatPosition.LINE and p.required for p in self.parameters.values())

    @cached_property
    def file_parameter(self) -> Parameter | None:
        return next((p for p in self.parameters.values() if p.chat is ChatPosition.FILE), None)

    def format_chat_usage(self, parameter: Parameter) -> str:
        return f"{parameter.name}:yes" if parameter.is_flag and self.has_title else parameter.chat_usage

    @property
    def description(self) -> str:
        return inspect.getdoc(self.handler) or ""

    @property
    def summary(self) -> str:
        return self.description.partition("\n")[0].removesuffix(".")

    @property
    def help_section(self) -> str:
        """The heading under which help lists the operation."""
        return SECTION_BY_OPERATION[self.name]

    @property
    def template(self) -> str:
        return self.name.replace(" ", "/")

    def register_prepare_step(
        self,
        step: PrepareStep[P, R],
        condition: Callable[[OperationRequest[P, R]], object] | None = None,
    ) -> None:
        """Register `step`: repeatable reads that run before the transaction and refine the parameters."""
        self.prepare_step = step
        self.prepare_condition = condition

    def register_wait_step(
        self, condition: Callable[[OperationRequest[P, R], R], object] | None = None
    ) -> Callable[[WaitStep[P, R]], None]:
        """Return a decorator that registers the step to run after the commit.

        The step runs if the handler returned None, or a result that `condition` accepts.
        """

        def register_step(step: WaitStep[P, R]) -> None:
            self.wait_step = step
            self.wait_condition = condition

        return register_step

    def register_stream_step(
        self, condition: Callable[[P], object] | None = None
    ) -> Callable[[StreamStep[P, R]], None]:
        """Return a decorator that registers a stream to replace the handler over HTTP. Chat uses the handler.

        With `condition`, REST's JSON streams only for parameters that it accepts; text and the WebSocket always
        stream. The parameters must include `after`, which takes an item's cursor. Without `condition` the operation
        has no single result, so it is not an MCP tool.
        """

        def register_step(step: StreamStep[P, R]) -> None:
            self.stream_step = step
            self.stream_condition = condition
            if condition is None:
                self.interfaces &= ~Interface.MCP

        return register_step


OPERATION_REGISTRY: dict[str, Operation[Any, Any]] = {}


def operation[P: Params, R: View](
    name: str,
    *routes: str,
    role: Role,
    writes: bool | None = None,
    interfaces: Interface = Interface.ALL,
    secret: bool = False,
    aliases: tuple[str, ...] = (),
    tool_name: str | None = None,
    destructive: bool = False,
    idempotent: bool = False,
) -> Callable[[Callable[[OperationCall, P], R | None]], Operation[P, R]]:
    """Declare `handler(call, params)`. Its docstring is the help, and its template has the operation's name.

    The operation writes unless its route is a GET, and is destructive if its route is a PUT, PATCH or DELETE.
    Without `routes` it exists only in chat. A `secret` operation is excluded from MCP, where its result would stay
    in a model's context.
    """

    def register_handler(handler: Callable[[OperationCall, P], R | None]) -> Operation[P, R]:
        parsed_routes = tuple((method, path) for method, path in map(str.split, routes))
        method, path = parsed_routes[0] if parsed_routes else ("", "")
        served_by = interfaces if parsed_routes else Interface.CHAT
        tool_prefix = "task_" if path.startswith("/api/tasks") else ""
        OPERATION_REGISTRY[name] = Operation(
            name,
            handler,
            role,
            parsed_routes,
            writes=method != "GET" if writes is None else writes,
            interfaces=served_by & ~Interface.MCP if secret else served_by,
            secret=secret,
            aliases=aliases,
            tool_name=tool_name or tool_prefix + name.replace(" ", "_"),
            destructive=destructive or method in ("PUT", "PATCH", "DELETE"),
            idempotent=idempotent,
        )
        return OPERATION_REGISTRY[name]

    return register_handler
