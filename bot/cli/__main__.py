"""The entry point of `python -m crewboard.bot.cli`, which service files use."""

import sys

from crewboard.bot.cli import main

sys.exit(main())
