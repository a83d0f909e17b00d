"""Plan files as people save and type them."""

import json

import pytest
import yaml

from crewboard.models.core.errors import InvalidInputError
from crewboard.models.plans.schema import parse_plan

VALID_PLAN = """\
name: api
intent: Serve the orders.
slices:
  - key: schema
    title: Add the orders table
    creates: [src/orders.py]
  - key: client
    title: Regenerate the client
    after: [schema]
    reads: [src/orders.py]
    run: make client
"""
FIELDS = yaml.safe_load(VALID_PLAN)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + VALID_PLAN,
        VALID_PLAN.replace("\n", "\r\n"),
        VALID_PLAN.replace("[", "").replace("]", ""),
        VALID_PLAN.replace("  ", "\u00a0\u00a0"),
        VALID_PLAN.replace(": ", ":\u00a0"),
        VALID_PLAN.replace("name:", "Name:").replace("title:", "Title:"),
        VALID_PLAN.replace("src/orders.py", "./src//orders.py"),
        VALID_PLAN.replace("src/orders.py", "src\\orders.py"),
        VALID_PLAN + "    keeps:\n    protect: ~\n",
        f"---\n{VALID_PLAN}---\n",
        f"```yaml\n{VALID_PLAN}```",
        "\ufeff" + json.dumps(FIELDS, indent="\t"),
        "// Bob's \"plan\n" + json.dumps(FIELDS, indent=1).replace(",\n", ", /* a,\n] */ // b\n # c\n"),
        json.dumps(FIELDS).replace("]}]}", "],}]}").replace('client"}]', 'client"},]'),
    ],
)
def test_file_variants_parse_to_same_plan(text):
    assert parse_plan(text) == parse_plan(FIELDS)


@pytest.mark.parametrize("title", ["no", "2027", "1.10", "007", "12:30", "2027-01-04", "true", "1e3"])
def test_title_is_not_coerced_to_other_type(title):
    assert parse_plan(f"name: 2027\nslices:\n- title: {title}").slices[0].title == title


def test_comment_syntax_inside_json_string_is_preserved():
    command = 'curl "http://x/#a" /*,] # b'
    plan = parse_plan(json.dumps({"name": "a", "slices": [{"title": "b", "run": command}]}))
    assert plan.slices[0].run == command


def test_json_numbers_and_booleans_are_parsed_as_text():
    plan = parse_plan('{"name": 2027, "slices": [{"title": 1.10, "run": true}, {"title": "\\ud83d\\ude00"}]}')
    assert [(slice_spec.title, slice_spec.run) for slice_spec in plan.slices] == [
        ("1.10", "true"),
        ("😀", None),
    ]


def test_missing_slice_keys_are_derived_from_titles():
    plan = parse_plan("name: a\nslices: [Fix it, Fix it, {key: fix-it-2, title: Other}]")
    assert [slice_spec.key for slice_spec in plan.slices] == ["fix-it", "fix-it-3", "fix-it-2"]


def test_yaml_anchors_share_fields():
    plan = parse_plan("name: a\nslices:\n- &first {title: A, keeps: make lint}\n- {<<: *first, title: B}")
    assert [(slice_spec.title, slice_spec.keeps) for slice_spec in plan.slices] == [
        ("A", ["make lint"]),
        ("B", ["make lint"]),
    ]


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 30))


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        (VALID_PLAN + "    run: again\n", "duplicate key on line 12: “run”"),
        ('/* a\nb */ {\n// c\n"name" "a"\n}', 'not JSON. Line 4, “"name" "a"”'),
        ('{"name": "a", "name": "b"}', "duplicate key: “name”"),
        (VALID_PLAN.replace("key: client", "key: schema"), "Slices 1 and 2 have a duplicate key: “schema”"),
        (
            VALID_PLAN.replace("reads", "raeds"),
            "Slice 2, “client”: There is no field “raeds”. Did you mean reads?",
        ),
        (VALID_PLAN.replace("intent", "intnet"), "no field “intnet”. Did you mean intent?"),
        (
            VALID_PLAN.replace("    title: Add the orders table\n", ""),
            "Slice 1, “schema”: The field title is missing",
        ),
        (
            VALID_PLAN.replace("creates: [src/orders.py]", "after: client"),
            "cycle: schema after client after schema",
        ),
        (VALID_PLAN.replace("[schema]", "[client]"), "cycle: client after client"),
        (
            VALID_PLAN.replace("reads: [src", "reads: [src/../.."),
            "“client”: Bad reads: “src/../../orders.py” is outside",
        ),
        (
            VALID_PLAN.replace("creates: [src", "creates: [/etc"),
            "“schema”: Bad creates: “/etc/orders.py” is outside",
        ),
        (VALID_PLAN.replace("make client", "! grep x y"), "Line 11 has a YAML tag"),
        (VALID_PLAN.replace("make client", "!!python/object/apply:os.getcwd []"), "Line 11 has a YAML tag"),
        (VALID_PLAN.replace("[schema]", "#12"), "On line 9, YAML takes the task's number for a comment"),
        (VALID_PLAN.replace("Add the", "Fix: the"), "Line 5, “title: Fix: the orders table”"),
        (VALID_PLAN + "  - Fix: the cart\n", "no field “fix”. A title that contains “: ” needs quotes."),
        (VALID_PLAN.replace("    run", "\trun"), "Line 11 is indented with a tab"),
        (VALID_PLAN + "    protect: *.lock\n", "Line 12"),
        (VALID_PLAN.replace("name: api", "name: Orders API"), "such as orders-api"),
        (VALID_PLAN + "---\n" + VALID_PLAN, "2 documents"),
        (ALIAS_BOMB, "With its aliases expanded"),
        ("a: &a [*a]", "the alias “*a”"),
        ("- " * 20 + "x", "nested more than 10 deep"),
        ("[" * 200_000, "nest"),
        ("name: a\nslices: [" + "x," * 201 + "]", "201 slices, and the limit is 200"),
        ("name: a\nslices: []", "no slices"),
        ("name: a\x00", "control characters"),
        ("Just some words", "not a plan"),
        ("# nothing\n", "empty"),
    ],
    ids=lambda value: value[:40].encode("unicode_escape").decode(),
)
def test_invalid_file_error_names_cause(text, expected_text):
    with pytest.raises(InvalidInputError) as exc_info:
        parse_plan(text)
    assert expected_text in exc_info.value.message
