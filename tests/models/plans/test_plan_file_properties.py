"""Every plan round-trips through serialization, and any input either parses or raises a clear error."""

import json

import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from crewboard.models.core.errors import InputTooLargeError, InvalidInputError
from crewboard.models.plans.schema import PlanSpec, SliceSpec, parse_plan

# Each token is significant to YAML, to JSON, or to the normalization of editor and phone input.
SPECIAL_TOKENS = [
    "no",
    "null",
    "~",
    "1.10",
    "007",
    "#12",
    "a: b",
    "- c",
    "*d",
    "&e",
    "!f",
    "[g,]",
    "{h}",
    "// i",
    "/* j */",
    '"',
    "'",
    "\\",
    "%",
    "|",
    ">",
    "```",
    "---",
    "<<",
    "é",
    "한글",
    "🙂",
    "word",
    "after: #3",
]

lines = st.lists(st.sampled_from(SPECIAL_TOKENS), min_size=1, max_size=4).map(" ".join)
texts = st.builds(
    str.join, st.sampled_from(["\n", "\n\n", "\n  ", "\n\t"]), st.lists(lines, min_size=1, max_size=3)
)
paths = st.lists(st.sampled_from(["a.py", "src/b c.py", "no", "1.10", "문서/x.md"]), min_size=1, unique=True)
commands = st.lists(lines.map("echo {}".format), min_size=1, max_size=2, unique=True)


@st.composite
def generate_plans(draw):
    keys = draw(
        st.lists(st.sampled_from(["a", "no", "null", "1", "1.10", "키"]), min_size=1, max_size=3, unique=True)
    )
    slices = []
    for index, key in enumerate(keys):
        optional = {"plan": texts, "reads": paths, "creates": paths, "proves": commands, "run": texts}
        optional["after"] = st.lists(st.sampled_from([*keys[:index], "#12"]), min_size=1, unique=True)
        slices.append(draw(st.fixed_dictionaries({"key": st.just(key), "title": lines}, optional=optional)))
    shuffled = st.permutations(slices)
    return draw(
        st.fixed_dictionaries({"name": st.just("api"), "slices": shuffled}, optional={"intent": texts})
    )


SERIALIZERS = [
    yaml.safe_dump,
    lambda plan: yaml.safe_dump(plan, allow_unicode=True, sort_keys=False, width=20, explicit_start=True),
    lambda plan: yaml.safe_dump(plan, allow_unicode=True, default_flow_style=True),
    lambda plan: yaml.safe_dump(plan, allow_unicode=True, default_style="|"),
    # Wrapped over several lines, this output would be detected as malformed JSON and rejected.
    lambda plan: yaml.safe_dump(plan, default_style='"', default_flow_style=True, width=10**6),
    json.dumps,
    lambda plan: json.dumps(plan, ensure_ascii=False, indent="\t"),
]
FILE_VARIANTS = [
    lambda text: text,
    lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    lambda text: f"```yaml\n{text}\n```\n",
    lambda text: f"\n# The plan\n{text}\n\n",
]
files = st.builds(lambda plan, serialize: serialize(plan), generate_plans(), st.sampled_from(SERIALIZERS))


@settings(max_examples=120)
@given(generate_plans(), st.sampled_from(SERIALIZERS), st.sampled_from(FILE_VARIANTS))
def test_plan_round_trips_through_serialization(plan, serialize, apply_variant):
    parsed = parse_plan(apply_variant(serialize(plan)))
    assert parsed.model_dump(exclude_unset=True) == plan
    order = [slice_spec.key for slice_spec in parsed.sort_slices()]
    assert sorted(order) == sorted(slice_spec["key"] for slice_spec in plan["slices"])
    for slice_spec in parsed.slices:
        assert all(order.index(key) < order.index(slice_spec.key) for key in slice_spec.after if key != "#12")


def assert_parsed_or_rejected(source):
    try:
        plan = parse_plan(source)
    except (InvalidInputError, InputTooLargeError) as error:
        assert error.message.strip() and error.hint, source
    else:
        assert len({slice_spec.key for slice_spec in plan.sort_slices()}) == len(plan.slices) > 0
        # The plan can be stored, and each key parses back to itself.
        assert parse_plan(json.loads(plan.model_dump_json())) == plan


mutations = st.tuples(
    st.floats(0, 1), st.integers(0, 6), st.sampled_from([*SPECIAL_TOKENS, *"\n\t :,?\0\x85\u2028\ud800", ""])
)


@settings(max_examples=150)
@given(files, st.lists(mutations, min_size=1, max_size=3))
def test_mutated_file_is_parsed_or_rejected_with_message(text, edits):
    for relative_offset, deleted_length, inserted_text in edits:
        index = int(relative_offset * len(text))
        text = text[:index] + inserted_text + text[index + deleted_length :]
    assert_parsed_or_rejected(text)


arbitrary_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=4) | lines,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["title", "a", "<<"]), inner),
    max_leaves=4,
)


@settings(max_examples=200)
@given(st.sampled_from([*PlanSpec.model_fields, *SliceSpec.model_fields]), arbitrary_values, st.booleans())
def test_any_field_value_is_parsed_or_rejected_with_message(field, value, is_slice_field):
    slice_spec = {"title": "A"}
    plan = {"name": "api", "slices": [slice_spec]}
    (slice_spec if is_slice_field and field in SliceSpec.model_fields else plan)[field] = value
    for source in (plan, json.dumps(plan), yaml.safe_dump(plan)):
        assert_parsed_or_rejected(source)
