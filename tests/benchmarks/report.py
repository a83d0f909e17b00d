"""Benchmark results compared with their targets, and their tables. A skipped peer's value is None."""

import os
import platform
import re
import sqlite3
from pathlib import Path
from typing import NamedTuple

import psutil

DOCS_PATH = Path(__file__).parents[2] / "docs/benchmarks.md"


class Figure(NamedTuple):
    work: str
    crewboard: str
    beside: str
    ratio: str
    target: str
    met: str


class Table(NamedTuple):
    """A row-specific table, published between the HTML comments that contain its `name`."""

    name: str
    heading: list[str]
    rows: list[list[str]]

    def __str__(self):
        lines = [self.heading, ["---"] * len(self.heading), *self.rows]
        return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def compare_speedup(label, value, peer, peer_value, *, times, unit="ms"):
    """Require a speedup of at least `times`. A `unit` that ends in /s is a rate, where higher is better."""
    ratio = peer_value and (value / peer_value if unit.endswith("/s") else peer_value / value)
    target = f"at least {times}×"

    def evaluate_target():
        # With one decimal place, a ratio just below the target would round to the target.
        return f"{ratio:.{1 if ratio >= times else 2}f}× as fast", ratio >= times

    return _build_comparison(label, value, peer, peer_value, unit, target, evaluate_target)


def compare_slowdown(label, value, peer, peer_value, *, times, unit="ms"):
    """Require that `value` is at most `times` as long as `peer_value`."""
    ratio = peer_value and value / peer_value
    target = f"at most {times}×"
    return _build_comparison(
        label, value, peer, peer_value, unit, target, lambda: (f"{ratio:.2f}× as long", ratio <= times)
    )


def compare_without_target(label, value, peer, peer_value, *, unit="ms"):
    peer_text = f"{peer}: {_format_amount(peer_value, unit)}"
    return Figure(label, _format_amount(value, unit), peer_text, f"{value / peer_value:.2f}× as long", "", "")


def compare_overhead(label, value, peer, peer_value, *, by, unit="ms"):
    overhead = peer_value and value - peer_value
    target = f"at most +{by} {unit}"
    return _build_comparison(
        label, value, peer, peer_value, unit, target, lambda: (f"{overhead:+.1f} {unit}", overhead <= by)
    )


def compare_to_limit(label, value, *, limit, unit="ms"):
    return Figure(
        label, _format_amount(value, unit), "", "", f"under {limit} {unit}", _format_verdict(value < limit)
    )


def _build_comparison(label, value, peer, peer_value, unit, target, evaluate_target):
    if peer_value is None:
        return Figure(label, _format_amount(value, unit), f"{peer}: skipped", "", target, "skipped")
    ratio, is_met = evaluate_target()
    return Figure(
        label,
        _format_amount(value, unit),
        f"{peer}: {_format_amount(peer_value, unit)}",
        ratio,
        target,
        _format_verdict(is_met),
    )


def _format_amount(value, unit):
    return f"{value:,.{0 if value >= 100 else 1 if value >= 1 else 2}f} {unit}"


def _format_verdict(is_met):
    return "yes" if is_met else "**no**"


def render_sections(results):
    """Return the text of each table, keyed by name."""
    figures = [result for result in results if isinstance(result, Figure)]
    table = Table("figures", [name.capitalize() for name in Figure._fields], figures)
    row_tables = {result.name: str(result) for result in results if isinstance(result, Table)}
    return {table.name: f"{table}\n\n{describe_host()}"} | row_tables


def describe_host():
    cpuinfo_path = Path("/proc/cpuinfo")
    model = cpuinfo_path.exists() and re.search(r"model name\s*: (.*)", cpuinfo_path.read_text())
    return (
        f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB; {platform.system()}, "
        f"Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}."
    )


def publish_table(name, text):
    pattern = rf"(?<=<!-- {name} -->\n).*(?=<!-- /{name} -->)"
    page, match_count = re.subn(pattern, lambda _: f"{text}\n", DOCS_PATH.read_text(), flags=re.DOTALL)
    assert match_count, f"{DOCS_PATH} has no <!-- {name} --> and <!-- /{name} --> comments."
    DOCS_PATH.write_text(page)
