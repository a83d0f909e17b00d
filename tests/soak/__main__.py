"""`make soak`: the full crash test. See docs/reliability.md."""

import argparse
import secrets
import shutil
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from tqdm import tqdm

from tests.soak.runner import run_soak
from tests.support import postgres


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(1_000_000))
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--database", choices=("sqlite", "postgres"), default="sqlite")
    options = parser.parse_args()
    if options.kills < 1:
        parser.error(f"--kills must be at least 1; got {options.kills}.")
    if options.database == "postgres" and not postgres.find_bin_directory():
        parser.error("PostgreSQL's programs are not installed. On Debian: sudo apt install postgresql")

    directory = Path(tempfile.mkdtemp(prefix="crewboard-soak-")).resolve()
    print(f"Seed {options.seed}, on {options.database}, in {directory}", flush=True)
    with ExitStack() as exit_stack:
        settings = {}
        if options.database == "postgres":
            settings["database"] = exit_stack.enter_context(postgres.Cluster(durable=True)).create_database()
        progress = exit_stack.enter_context(tqdm(total=options.kills, unit="kill", leave=False, disable=None))
        report = run_soak(directory, options.seed, options.kills, on_kill=progress.update, **settings)
    print(report)
    if report.violations:
        sys.exit(f"\nThe bot's home, its output and the repositories are kept in {directory}.")
    shutil.rmtree(directory)


main()
