"""The command line: a thin client of the running bot.

Startup dominates a command's run time. So, except for local commands, this package imports only the standard
library, and imports lazily whatever a successful request does not need, including `typing`.
"""

import errno
import gc
import os
import sys

from crewboard.bot.cli.parser import Options, parse_arguments
from crewboard.bot.client import manifest
from crewboard.bot.client.errors import EXIT_FAILURE, ClientError
lazy from crewboard.bot import memory
lazy from crewboard.bot.cli.commands import execute_local_command, load_local_command
lazy from crewboard.bot.cli.parser import print_overview
lazy from crewboard.bot.cli.remote import run_remote_command, run_resumable_command

EXIT_INTERRUPTED = 130


def main(arguments: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        try:
            return _dispatch_command(arguments)
        except ClientError as client_error:
            return client_error.print_report(as_json="--json" in arguments)
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except BrokenPipeError:
        # The reader closed the pipe, which is not an error.
        _redirect_to_devnull(sys.stdout.fileno())
        return 0
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        return _report_full_disk(error)


def _dispatch_command(arguments: list[str]) -> int:
    if arguments[:1] == ["help"]:
        arguments = [*arguments[1:], "--help"]
    command, remaining_arguments = manifest.find_command(arguments)
    if command is None:
        return print_overview(arguments)
    options = parse_arguments(command, remaining_arguments)
    if command.get("resumable"):
        return run_resumable_command(command, options)
    if command["routes"]:
        return run_remote_command(command, options)
    return _run_local_command(command["name"], options)


def _run_local_command(name: str, options: Options) -> int:
    # Importing the handler creates permanent objects. Garbage collection, during the import and at exit, would add
    # about 40% to the CPU time of `export`.
    gc.disable()
    if name == "run":
        memory.preload_libraries()
    command = load_local_command(name)
    gc.freeze()
    gc.enable()
    return execute_local_command(command, options)


def _redirect_to_devnull(descriptor: int) -> None:
    """Redirect `descriptor` to the null device, so that Python's flush at exit does not fail again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def _report_full_disk(error: OSError) -> int:
    _redirect_to_devnull(sys.stdout.fileno())
    message = f"The output could not be written: {error.strerror}."
    hint = "Free some disk space. The command may have taken effect, so check before you repeat it."
    try:
        ClientError("PERSISTENCE_ERROR", message, hint, EXIT_FAILURE).print_report(as_json=False)
    except OSError:
        _redirect_to_devnull(sys.stderr.fileno())
    return EXIT_FAILURE
