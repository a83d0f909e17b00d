"""The steps that the scripted model can perform."""

from dataclasses import dataclass, field

TOKENS_IN, TOKENS_OUT = 2000, 100


@dataclass(frozen=True)
class ToolCall:
    """The model calls one of the agent program's tools."""

    tool: str
    arguments: dict


@dataclass(frozen=True)
class ErrorResponse:
    """The server responds with this error."""

    status: int
    body: dict | str
    headers: dict = field(default_factory=dict)
