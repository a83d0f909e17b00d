"""`crewboard backup`, `restore` and `move`: commands that copy the whole store."""

from pathlib import Path
from typing import Annotated

from crewboard.bot.cli.commands.output import print_result
from crewboard.bot.cli.parser import Options
from crewboard.bot.home import Home
from crewboard.bot.operations.framework import Arg, NoParams, Params
from crewboard.bot.transfer.backup import create_backup, move_to_postgres, restore_backup
from crewboard.models.settings import load_settings


class BackupParams(Params):
    file: Annotated[Path, Arg("The backup file to write", positional=True, directory=True)]
    force: Annotated[bool, Arg("Replace the file if it exists")] = False


def run_backup(params: BackupParams, options: Options) -> int:
    """Save a verified copy of the whole store. The bot can keep running."""
    home = Home.from_environment()
    result = create_backup(home, load_settings(home.config_path), params.file, replace=params.force)
    return print_result(options, "backup", result)


class RestoreParams(Params):
    file: Annotated[Path, Arg("A file that backup wrote", positional=True, directory=True)]


def run_restore(params: RestoreParams, options: Options) -> int:
    """Replace the store with a backup, and keep the replaced store.

    The bot must be stopped. It restarts paused, so that nothing runs twice before you have checked.
    """
    home = Home.from_environment()
    result = restore_backup(home, load_settings(home.config_path), params.file)
    return print_result(options, "restore", result)


def run_move(params: NoParams, options: Options) -> int:
    """Move the SQLite board to PostgreSQL, with its ids and its history.

    The target is the database in the `database` setting, which must be empty. Stop the bot first.
    """
    home = Home.from_environment()
    result = move_to_postgres(home, load_settings(home.config_path))
    return print_result(options, "move", result)
