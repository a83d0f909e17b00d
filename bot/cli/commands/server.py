"""`crewboard run`: the bot process."""

import uvloop

from crewboard.bot.app import run_bot
from crewboard.bot.cli.commands.output import configure_command_logging
from crewboard.bot.cli.parser import Options
from crewboard.bot.home import Home
from crewboard.bot.operations.framework import NoParams
from crewboard.models.settings import load_settings


def run_server(params: NoParams, options: Options) -> int:
    """Run the bot. It needs no settings, and stops on Ctrl-C."""
    home = Home.from_environment()
    settings = load_settings(home.config_path)
    home.create_directories()
    configure_command_logging(home.log_directory, settings, options)
    uvloop.run(run_bot(home, settings))
    return 0
