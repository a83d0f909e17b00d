"""The SDK server behind `/mcp`. It is stateless, so clients keep working across a bot restart."""

import logging
from typing import Any
from urllib.parse import urlsplit

import mcp_types as types
from mcp.server.context import ServerRequestContext
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.server.transport_security import TransportSecuritySettings
from mcp.shared.exceptions import MCPError

from crewboard.bot.mcp import protocol, tools
from crewboard.bot.mcp.endpoint import CALLER_SCOPE_KEY
from crewboard.bot.mcp.protocol import GUIDES, Guide
from crewboard.bot.mcp.tool_calls import Caller, ToolCallExecutor
from crewboard.bot.services import Services
from crewboard.models.core.enums import Role
from crewboard.models.core.errors import quote_value

type Context = ServerRequestContext[Any, Any]

_LOOPBACK_ORIGINS = ["http://127.0.0.1:*", "http://localhost:*", "http://[::1]:*"]
_MARKDOWN_MIME_TYPE = "text/markdown"


def build_session_manager(services: Services, executor: ToolCallExecutor) -> StreamableHTTPSessionManager:
    # At INFO, the SDK logs every request.
    logging.getLogger("mcp").setLevel(logging.WARNING)
    tools_by_name = {
        name: types.Tool.model_validate(tools.describe_tool(operation))
        for name, operation in tools.get_tool_operations().items()
    }
    tools_by_role = {
        role: [tools_by_name[operation.tool_name] for operation in tools.list_operations_for_role(role)]
        for role in Role
    }

    async def list_tools(context: Context, params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=tools_by_role[_get_caller(context).role])

    async def call_tool(context: Context, params: types.CallToolRequestParams) -> types.CallToolResult:
        outcome = await executor.handle_call(
            _get_caller(context), context.request_id, params.name, params.arguments or {}
        )
        return protocol.build_tool_result(*outcome)

    server = protocol.create_server(
        on_list_tools=list_tools,
        on_call_tool=call_tool,
        on_list_prompts=_list_prompts,
        on_get_prompt=_get_prompt,
        on_list_resources=_list_resources,
        on_list_resource_templates=_list_resource_templates,
        on_read_resource=_read_resource,
    )
    return StreamableHTTPSessionManager(
        server, stateless=True, json_response=True, security_settings=_build_security_settings(services)
    )


def _build_security_settings(services: Services) -> TransportSecuritySettings:
    """Restrict Origin, but accept any Host, as REST does.

    A proxy chooses the Host, and a page that uses DNS rebinding has no token.
    """
    public_url = urlsplit(services.settings.server.public_url or services.url)
    origins = [*_LOOPBACK_ORIGINS, f"{public_url.scheme}://{public_url.netloc}"]
    return TransportSecuritySettings(validate_host=False, allowed_origins=origins)


def _get_caller(context: Context) -> Caller:
    assert context.request
    caller: Caller = context.request.scope[CALLER_SCOPE_KEY]
    return caller


def _list_guides(context: Context) -> list[Guide]:
    return [guide for guide in GUIDES if _get_caller(context).role.has_permissions_of(guide.role)]


def _get_guide(context: Context, name_or_uri: str) -> Guide:
    for guide in _list_guides(context):
        if name_or_uri in (guide.name, guide.uri):
            return guide
    raise MCPError(types.INVALID_PARAMS, f"There is no guide {quote_value(name_or_uri)} for your role.")


async def _list_prompts(context: Context, params: object) -> types.ListPromptsResult:
    prompts = [
        types.Prompt(name=guide.name, description=guide.description) for guide in _list_guides(context)
    ]
    return types.ListPromptsResult(prompts=prompts)


async def _get_prompt(context: Context, params: types.GetPromptRequestParams) -> types.GetPromptResult:
    text = types.TextContent(text=_get_guide(context, params.name).text)
    return types.GetPromptResult(messages=[types.PromptMessage(role="user", content=text)])


async def _list_resources(context: Context, params: object) -> types.ListResourcesResult:
    resources = [
        types.Resource(
            uri=guide.uri, name=guide.name, description=guide.description, mime_type=_MARKDOWN_MIME_TYPE
        )
        for guide in _list_guides(context)
    ]
    return types.ListResourcesResult(resources=resources)


async def _list_resource_templates(context: Context, params: object) -> types.ListResourceTemplatesResult:
    return types.ListResourceTemplatesResult(resource_templates=[])


async def _read_resource(
    context: Context, params: types.ReadResourceRequestParams
) -> types.ReadResourceResult:
    guide = _get_guide(context, params.uri)
    contents = types.TextResourceContents(uri=guide.uri, text=guide.text, mime_type=_MARKDOWN_MIME_TYPE)
    return types.ReadResourceResult(contents=[contents])
