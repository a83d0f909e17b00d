"""Code shared by the HTTP and stdio transports: the server, its guides for agents, and tool results."""

from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from typing import Any

import mcp_types as types
from jinja2 import Environment, PackageLoader
from mcp.server.lowlevel import Server
from pydantic_core import to_json

from crewboard.models.core.enums import Role


@dataclass(frozen=True)
class Guide:
    """A guide, served both as a prompt and as a resource, because few clients show both."""

    role: Role
    description: str

    @property
    def name(self) -> str:
        return f"{self.role}_guide"

    @property
    def uri(self) -> str:
        return f"crewboard://guides/{self.role}"

    @property
    def text(self) -> str:
        return render_guide_template(self.role)


GUIDES = (
    Guide(Role.WORKER, "How to claim a slice, do it and report it"),
    Guide(Role.ORCHESTRATOR, "How to verify work, write plans and keep queues moving"),
)


def create_server(**handlers: Any) -> Server[Any]:
    return Server(
        "crewboard",
        title="Crewboard",
        version=version("crewboard"),
        instructions=render_guide_template("instructions"),
        # Otherwise the SDK lists the tools on every call, to find header parameters that no tool has.
        get_tool_input_schema=lambda name: None,
        **handlers,
    )


def build_tool_result(data: dict[str, Any], is_error: bool) -> types.CallToolResult:
    text = types.TextContent(text=to_json(data).decode())
    return types.CallToolResult(content=[text], structured_content=data, is_error=is_error)


@cache
def render_guide_template(name: str) -> str:
    environment = Environment(loader=PackageLoader("crewboard.templates", "prompts/mcp"))
    return environment.get_template(f"{name}.j2").render()
