"""Checks that the docs are consistent with the code."""

import re
from typing import get_args, get_origin

import pytest
from pydantic import BaseModel

from crewboard.models.settings import Settings
from tests.docs.doc_examples import ROOT, read_section
from tests.support import reference

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def iter_setting_keys(model, prefix=""):
    for name, field in model.model_fields.items():
        annotation, path = field.annotation, f"{prefix}{name}"
        if get_origin(annotation) is dict and is_section(get_args(annotation)[1]):
            yield from iter_setting_keys(get_args(annotation)[1], f"{path}.NAME.")
        elif is_section(annotation):
            yield from iter_setting_keys(annotation, f"{path}.")
        else:
            yield path


def is_section(annotation):
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)


def get_heading_anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_reference_matches_generated_output():
    assert reference.FILE.read_text(encoding="utf-8") == reference.render_reference_page()


def test_settings_page_lists_exactly_the_setting_keys():
    section = read_section("settings.md", "Settings")
    documented_keys = set(re.findall(r"^\| `([a-z][\w.]*)` \|", section, re.MULTILINE))
    assert documented_keys == set(iter_setting_keys(Settings))


def test_readme_lists_every_page():
    listed_pages = re.findall(
        r"^\| \[[^]]+\]\(docs/([\w-]+\.md)\)", PAGES[0].read_text(encoding="utf-8"), re.MULTILINE
    )
    assert sorted(listed_pages) == [page.name for page in PAGES[2:]]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in get_heading_anchors(target)


def test_every_cited_test_exists():
    source = "".join(file.read_text(encoding="utf-8") for file in (ROOT / "tests").rglob("*.py"))
    defined_tests = set(re.findall(r"^def (test_\w+)", source, re.MULTILINE))
    pages = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    cited_tests = set(re.findall(r"\btest_\w+\b(?!\.py)", pages))
    assert cited_tests and cited_tests - defined_tests == set()


def test_every_cited_path_exists():
    pages = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    cited_paths = re.findall(r"`((?:bot|models|scheduler|templates|tests)/[\w/.]+)(?:`|::)", pages)
    assert cited_paths and [path for path in cited_paths if not (ROOT / path).exists()] == []
