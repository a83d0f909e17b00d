"""Extracts sections and code examples from the docs, and runs examples in a shell."""

import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.clients import CREWBOARD
from tests.support.wait_utils import TIMEOUT_SECONDS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE_BLOCK_PATTERN = re.compile(r"^```(\w*)\n(.*?)\n```", re.DOTALL | re.MULTILINE)


class Example(NamedTuple):
    page: str
    language: str
    text: str


EXAMPLES = [
    Example(page.name, language, text)
    for page in PAGES
    for language, text in CODE_BLOCK_PATTERN.findall(page.read_text(encoding="utf-8"))
]
tested_examples = set()


def get_example(page, prefix):
    """Return the only example on `page` that starts with `prefix`.

    Calling this while a test module is imported marks the example as tested.
    """
    (matching_example,) = [
        candidate for candidate in EXAMPLES if candidate.page == page and candidate.text.startswith(prefix)
    ]
    tested_examples.add(matching_example)
    return matching_example.text


def parametrize_examples(page, **prefixes):
    """Pass examples from `page` to a test, as the arguments named by the keys of `prefixes`."""
    texts = [get_example(page, prefix) for prefix in prefixes.values()]
    return pytest.mark.parametrize(list(prefixes), [texts], ids=[page])


def read_section(page, heading):
    """Return the text of `page` from the second-level `heading` up to the next such heading."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    _, remainder = text.split(f"\n## {heading}\n")
    return remainder.partition("\n## ")[0]


def run_shell(environment, script, **variables):
    """Run `script` in bash in the home directory and return its stdout. Every command must succeed."""
    environment = environment | {"PATH": f"{Path(CREWBOARD).parent}:{environment['PATH']}"} | variables
    result = subprocess.run(
        ["bash", "-ec", re.sub(r"^\$ ", "", script, flags=re.MULTILINE)],
        env=environment,
        cwd=environment["HOME"],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
