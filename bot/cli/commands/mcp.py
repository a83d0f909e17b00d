"""`crewboard mcp`: the MCP server on standard input and output."""

import asyncio

from crewboard.bot.cli.parser import Options
from crewboard.bot.client import connection
from crewboard.bot.client.errors import EXIT_FAILURE, ClientError
from crewboard.bot.mcp import stdio_proxy
from crewboard.bot.operations.framework import NoParams
from crewboard.models.core.errors import UnauthorizedError


def run_mcp_proxy(params: NoParams, options: Options) -> int:
    """Serve the bot's MCP tools over standard input and output.

    An agent program starts this command, with the agent's own token in CREWBOARD_TOKEN. CREWBOARD_URL names a bot
    on another machine.
    """
    if not connection.get_environment_token():
        raise ClientError(
            UnauthorizedError.code,
            "CREWBOARD_TOKEN is empty or malformed, and an agent never acts as the owner by default.",
            "`crewboard member add NAME --agent` creates a token. Set it in this MCP server's env.",
            EXIT_FAILURE,
        )
    asyncio.run(stdio_proxy.serve_stdio())
    return 0
