"""`make bench`: benchmark the installed wheel against its peers. See docs/benchmarks.md for the method."""

import argparse
import pkgutil
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path

from tests.benchmarks import isolation, report, rows
from tests.benchmarks.context import BenchmarkContext, install_wheel

# /tmp is often a tmpfs, where fsync costs nothing.
SCRATCH_PARENT = "/var/tmp"


def main():
    modules = [
        import_module(f"{rows.__name__}.{module_info.name}")
        for module_info in pkgutil.iter_modules(rows.__path__)
    ]
    rows_by_name = {
        row.__name__.rpartition(".")[2]: row for row in sorted(modules, key=lambda row: row.ORDER)
    }
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(rows_by_name)}; all by default")
    parser.add_argument("--install-peers", action="store_true", help="install the rows' peers, and stop")
    parser.add_argument("--publish", action="store_true", help="rewrite the table in docs/benchmarks.md")
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown_names := [name for name in arguments.rows if name not in rows_by_name]:
        parser.error(f"there is no row {unknown_names[0]}. The rows are {', '.join(rows_by_name)}")
    if arguments.publish and arguments.rows:
        parser.error("the published table comes from one run of every row")
    selected_rows = {name: rows_by_name[name] for name in arguments.rows or rows_by_name}

    if arguments.install_peers:
        for peer in dict.fromkeys(peer for row in selected_rows.values() for peer in row.PEERS):
            peer.install()
    elif arguments.scratch:
        run_benchmarks(selected_rows, BenchmarkContext(arguments.scratch), arguments.publish)
    else:
        with tempfile.TemporaryDirectory(prefix="crewboard-bench-", dir=SCRATCH_PARENT) as scratch:
            install_wheel(Path(scratch))
            isolated_command = [sys.executable, "-m", "tests.benchmarks", *sys.argv[1:], "--scratch", scratch]
            sys.exit(subprocess.call(isolation.wrap_in_network_namespace(isolated_command)))


def run_benchmarks(selected_rows, context, publish):
    isolation.enable_loopback()
    results = []
    for name, row in selected_rows.items():
        started_at = time.monotonic()
        results += row.run_benchmark(context)
        print(f"Measured {name} in {time.monotonic() - started_at:.0f} s.", file=sys.stderr)
    sections = report.render_sections(results)
    print(*sections.values(), sep="\n\n")
    if publish:
        for name, text in sections.items():
            report.publish_table(name, text)


main()
