"""`crewboard worker`: a remote worker process."""

import os
from typing import Annotated

import uvloop

from crewboard.bot.cli.commands.output import configure_command_logging
from crewboard.bot.cli.parser import Options
from crewboard.bot.client import connection
from crewboard.bot.client.connection import ServerAddress
from crewboard.bot.client.errors import EXIT_FAILURE, ClientError, make_usage_error
from crewboard.bot.home import Home
from crewboard.bot.operations.framework import Arg, Params
from crewboard.bot.worker.app import get_worker_home, run_worker
from crewboard.models.core.errors import UnauthorizedError
from crewboard.models.core.field_types import DelimitedList
from crewboard.models.settings import load_settings


class WorkerParams(Params):
    url: Annotated[
        DelimitedList[str],
        Arg("The bot's URL, instead of CREWBOARD_URL. Given several, the worker uses one that responds"),
    ] = []


def run_remote_worker(params: WorkerParams, options: Options) -> int:
    """Work on slices on this machine, for a remote bot. It stops on Ctrl-C.

    CREWBOARD_TOKEN holds the worker's own token. This machine's config.toml defines its agents and projects.
    """
    token = _require_worker_token()
    urls = params.url or os.environ.get("CREWBOARD_URL", "").replace(",", " ").split()
    if not urls:
        raise make_usage_error("The bot's URL is not set.", "Pass --url, or set CREWBOARD_URL.")
    urls = [ServerAddress(url).url for url in urls]
    home = Home.from_environment()
    settings = load_settings(home.config_path)
    worker_home = get_worker_home(home)
    worker_home.create_directories()
    configure_command_logging(worker_home.log_directory, settings, options)
    try:
        uvloop.run(run_worker(home, settings, urls, token))
    except ClientError as error:
        if error.code == UnauthorizedError.code:
            error.hint = (
                "Set CREWBOARD_TOKEN to a new token. The owner issues one with `crewboard member token NAME`."
            )
        raise
    return 0


def _require_worker_token() -> str:
    if token := connection.get_environment_token():
        return token
    raise ClientError(
        UnauthorizedError.code,
        "A worker needs a token of its own, and CREWBOARD_TOKEN is empty or malformed.",
        "The bot's owner creates one with `crewboard member add NAME --role worker --agent`.",
        EXIT_FAILURE,
    )
