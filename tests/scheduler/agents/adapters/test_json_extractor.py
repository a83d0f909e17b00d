import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from crewboard.scheduler.agents.adapters import extract_json_objects

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=20), inner),
    max_leaves=8,
)
OBJECTS = st.dictionaries(st.text(max_size=20), VALUES, min_size=1, max_size=3)
PROSE = st.sampled_from(
    ["", "\n", "So: ", "```json\n", "\n```\n", "if (x) { ", "} ", 'a " mark ', "{name} ", '{"a": ...} ']
)


@given(st.lists(st.tuples(PROSE, OBJECTS, st.sampled_from([None, 2])), max_size=4))
def test_objects_are_extracted_from_any_surrounding_text(parts):
    text = "".join(prose + json.dumps(value, indent=indent) for prose, value, indent in parts)
    assert extract_json_objects(text) == [value for _, value, _ in parts]


def test_object_spanning_window_boundary_is_extracted():
    for length in range(440, 520):
        value = {"note": "x" * length, "more": [False, -1.5e-9, "😀", None, {"a": "}"}]}
        assert extract_json_objects(json.dumps(value)) == [value]


def test_quoted_nested_or_truncated_objects_are_not_top_level():
    inner = {"verdict": "approve"}
    outer = {"note": json.dumps(inner), "findings": [inner]}
    assert extract_json_objects(json.dumps(outer)) == [outer]
    assert extract_json_objects(json.dumps(outer)[:-2]) == []


@pytest.mark.parametrize(
    "fragment", ["{", '{"', '{"a":', '{"a":"', "{ ", "{}", '{"a": 1, oops' + " " * 200, '{"a":' + "9" * 5000]
)
def test_answer_is_extracted_after_megabytes_of_noise(fragment):
    """A quadratic algorithm would exceed the test timeout on this input."""
    noise = fragment * (4_000_000 // len(fragment))
    assert extract_json_objects(f'{noise}\nAnd so:\n{{"verdict": "reject"}}')[-1] == {"verdict": "reject"}
