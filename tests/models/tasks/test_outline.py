"""Parsing of the list in a story's text, as people type it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from crewboard.models.tasks.stories import parse_outline

BULLETS = ["- ", "* ", "+ ", "-", "– ", "— ", "•", "•\u00a0", "● ", "・", "→ ", "- [ ] ", "[ ] ", "☐ ", "a) "]
NUMBER_MARKERS = [
    "{}. ",
    "{}.",
    "{}) ",
    "({}) ",
    "{}.) ",
    "{} - ",
    "{}: ",
    "Step {}: ",
    "{}、",
    "{}．",
    "{}\ufe0f\u20e3 ",
]


def parse_items(text):
    return [(item.title, item.plan) if item.plan else item.title for item in parse_outline(text)]


@pytest.mark.parametrize("marker", BULLETS + NUMBER_MARKERS)
def test_common_list_markers_start_item(marker):
    items = parse_outline(f"To do:\n{marker.format(1)}Cart\n\n{marker.format(2)}Pay now ")
    assert [(item.title, item.numbered) for item in items] == [
        (title, marker in NUMBER_MARKERS) for title in ("Cart", "Pay now")
    ]


@pytest.mark.parametrize(
    "text, expected",
    [
        ("- Cart\n  - empty\n  - full\n- Pay", [("Cart", "- empty\n- full"), "Pay"]),
        ("- Cart\n\t- empty\n - Pay", [("Cart", "- empty"), "Pay"]),
        ("1. Cart\n- empty\na) full\n2. Pay", [("Cart", "- empty\na) full"), "Pay"]),
        ("1. Cart\n\n- empty\n- full\n\n2. Pay", [("Cart", "- empty\n- full"), "Pay"]),
        ("1. Cart\n2. Pay\n\n- Docs\n- Blog", ["Cart", "Pay", "Docs", "Blog"]),
        ("- Cart\nwith a total\n- Pay\n\nThanks!", [("Cart", "with a total"), "Pay"]),
        ("- Cart\n```\n- no item\n```\n- Pay", [("Cart", "```\n- no item\n```"), "Pay"]),
        ("```make```\n- Cart", ["Cart"]),
        ("- [x] Cart\n  done\n✅ Search\n- [ ] Pay", ["Pay"]),
        ("- Cart\n\n---\n* * *\n- Pay", ["Cart", "Pay"]),
        ("1. 2 buttons", ["2 buttons"]),
    ],
)
def test_nested_lines_belong_to_parent_item(text, expected):
    assert parse_items(text) == expected


@pytest.mark.parametrize(
    "text",
    ["1.5 million rows", "-5 degrees", "**Bold** words", "10:30 is late", "2 - 3 days", "--force it", "-"],
)
def test_prose_is_not_parsed_as_list(text):
    assert parse_items(text) == []


def test_overlong_item_is_kept_in_full_in_plan():
    ((title, plan),) = parse_items("- " + "x" * 400)
    assert (len(title), plan) == (300, "x" * 400)


@given(st.lists(st.sampled_from(["- ", "1. ", "  - ", "  1. ", "\n- ", "\n2. "]), max_size=8))
def test_no_list_line_is_dropped(markers):
    parsed_text = str(
        parse_items("\n".join(f"{marker}item{number}" for number, marker in enumerate(markers)))
    )
    assert all(f"item{number}" in parsed_text for number in range(len(markers)))
