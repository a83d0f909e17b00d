"""Runs `crewboard run` with the `ManualClock` whose file is the only argument."""

import sys
from functools import partial
from pathlib import Path

from crewboard.bot.cli import main
from crewboard.bot.cli.commands import server
from tests.support.clock import ManualClock


def run_with_manual_clock(arguments):
    server.run_bot = partial(server.run_bot, clock=ManualClock(Path(arguments[0])))
    return main(["run"])


if __name__ == "__main__":
    sys.exit(run_with_manual_clock(sys.argv[1:]))
