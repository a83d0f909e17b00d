"""Any input, including phone autocorrections, is either parsed as intended or rejected with an error message."""

import re
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from crewboard.bot.chat.parser import ParsedCommand, resolve_command
from crewboard.bot.chat.shell_arguments import find_shell_parameter
from crewboard.bot.operations import get_catalog
from crewboard.bot.operations.framework import ChatPosition, Interface
from crewboard.bot.presentation import Command
from crewboard.models.core.errors import InvalidInputError, format_validation_error

OPERATIONS = get_catalog(Interface.CHAT)
OPTIONS = sorted({name for operation in OPERATIONS.values() for name in operation.parameters})
QUOTES = ['""', "“”", "„“", "«»", "''", "‘’"]
# French keyboards and text pasted from web pages produce the no-break space.
SPACES = [" ", "  ", "\u00a0"]
# None of these is an option or a complete quoted string.
WORDS = [
    "fix",
    "Bob's",
    "it’s",
    "41",
    "p95",
    "a.py",
    "로그인",
    "🙂",
    "<b>",
    "&amp;",
    "—",
    "-v",
    "--verbose",
    "x:y",
]
WORDS += ["https://a.co/x?y=1", "(really)", "50%", "@team", "/tmp", "naïve", "a=b"]

prose_values = st.lists(st.sampled_from(WORDS), min_size=1, max_size=5).map(" ".join)
word_values = st.sampled_from(["a1", "12", "x-y", "high", "10m", "한글", "a.b"])


def parse_message(text):
    return resolve_command(ParsedCommand.from_text(text))


def build_value_strategy(parameter):
    if parameter.is_flag:
        return st.just(True)
    if parameter.arg.shell:
        return st.sampled_from(["make", "pytest -q tests/a.py", "ls --all | wc -l"])
    if parameter.choices:
        return st.sampled_from(parameter.choices)
    return prose_values if parameter.is_free_text else word_values


@st.composite
def generate_command(draw):
    """Generate any operation with any subset of its options, each in any documented syntax."""
    plain_operations = [
        candidate
        for candidate in OPERATIONS.values()
        if not (find_shell_parameter(candidate) or candidate.file_parameter)
    ]
    operation, space = draw(st.sampled_from(plain_operations)), draw(st.sampled_from(SPACES))
    name = draw(st.sampled_from([str.lower, str.capitalize, str.upper]))(operation.name)
    name = draw(st.sampled_from([name.replace(" ", space), name.replace(" ", "_")]))
    if space not in name:
        name += draw(st.sampled_from(["", "@crew_test_bot"]))
    params, leading_tokens, flags, labels, lines = {}, [f"/{name}"], [], [], []
    for parameter in operation.parameters.values():
        if not (parameter.required or draw(st.booleans())):
            continue
        value = draw(build_value_strategy(parameter))
        params[parameter.name] = [value] if parameter.is_list else value
        left, right = draw(st.sampled_from(QUOTES[:4] if re.search("['’]", str(value)) else QUOTES))
        quoted = f"{left}{value}{right}" if " " in str(value) or draw(st.booleans()) else value
        label = draw(st.sampled_from([parameter.name, parameter.name.capitalize()]))
        flag = draw(st.sampled_from(["--", "—", "–"])) + parameter.flag[2:]
        if parameter.arg.positional:
            leading_tokens.append(value)
        elif parameter.is_flag:
            flags.append(flag)
        else:
            syntax_variants = [
                (flags, f"{flag}{space}{quoted}"),
                (flags, f"{flag}={quoted}"),
                (labels, f"{label}:{quoted}"),
            ]
            destination, formatted_option = draw(
                st.sampled_from([*syntax_variants, (lines, f"{label}:{space}{value}")])
            )
            destination.append(formatted_option)
    line_ending = draw(st.sampled_from(["\n", "\r\n", " \n"]))
    text = line_ending.join([space.join([*leading_tokens, *flags, *labels]), *lines]) + draw(
        st.sampled_from(["", " ", "\n"])
    )
    return text, Command(operation.name, params)


@settings(max_examples=400)
@given(generate_command())
def test_every_command_parses_to_expected_params(example):
    text, expected = example
    assert parse_message(text) == expected


@given(generate_command())
def test_command_round_trips_through_callback_data(example):
    command = example[1]
    decoded = Command.from_query_string(command.to_query_string())
    assert decoded.name == command.name
    assert decoded.params == {
        name: "1" if value is True else value[0] if isinstance(value, list) else value
        for name, value in command.params.items()
    }


@given(
    st.sampled_from(["report 1", "comment 1", "unclaim 1", "answer e1"]),
    st.lists(prose_values, min_size=1, max_size=4),
)
def test_prose_keeps_line_breaks_and_indentation(command, lines):
    text = "\n  ".join(lines)
    parsed = parse_message(f"/{command} {text}")
    rest_parameter = next(p.name for p in parsed.operation.parameters.values() if p.chat is ChatPosition.REST)
    assert parsed.params == {"id": command.split()[1], rest_parameter: text}


SHELL_TOKENS = [
    "make",
    "-q",
    "--force",
    "--timeout=5",
    "'a  b'",
    '"c d"',
    "|",
    "&&",
    "$HOME",
    "*.py",
    "run:dev",
    "\\\n",
    "a=b",
]


@given(
    st.lists(st.sampled_from(SHELL_TOKENS), max_size=6),
    st.sampled_from(["/job ", "/job enqueue ", "/job_enqueue\n"]),
)
def test_smart_punctuation_in_shell_command_is_reverted(tokens, prefix):
    command = " ".join(["run", *tokens, "now"])
    autocorrected = re.sub("'(.*?)'", r"‘\1’", re.sub('"(.*?)"', r"“\1”", command)).replace("--", "—")
    assert (
        parse_message(prefix + command).params
        == parse_message(prefix + autocorrected).params
        == {"command": command}
    )


TEXT_FRAGMENTS = [*" \n:=_\"'“”‘’#,\u00a0", " --", " —", "1", "e1", "yes", "high", "17:00", "🙂", *OPTIONS]
fragment_lists = st.lists(
    st.sampled_from(TEXT_FRAGMENTS) | st.sampled_from(" \n:") | st.text(max_size=3), max_size=14
)


@settings(max_examples=400)
@given(st.sampled_from(list(OPERATIONS)), st.sampled_from(" _\n"), fragment_lists)
def test_any_text_is_parsed_or_rejected_with_error_message(name, separator, fragments):
    try:
        if command := parse_message(f"/{name}{separator}{''.join(fragments)}"):
            assert set(command.params) <= set(command.operation.parameters)
            command.operation.params.model_validate(command.params)
    except InvalidInputError as input_error:
        assert input_error.hint.startswith("`help ")
    except ValidationError as error:
        assert format_validation_error(error, command.operation.params, "option")


@settings(max_examples=400)
@given(st.data())
def test_no_word_is_silently_dropped(data):
    operation = data.draw(
        st.sampled_from([candidate for candidate in OPERATIONS.values() if candidate.parameters])
    )
    syntax_fragments = [
        *' \n\n"“”',
        *(form.format(name) for name in operation.parameters for form in ("{}:", "--{} ", "{} ")),
    ]
    fragments = data.draw(st.lists(st.sampled_from(syntax_fragments) | st.just("W{} "), max_size=10))
    text = "".join(fragment.format(number) for number, fragment in enumerate(fragments))
    try:
        command = parse_message(f"/{operation.name} {text}")
    except InvalidInputError:
        return
    assert Counter(re.findall(r"W\d", str(command.params))) == Counter(re.findall(r"W\d", text)), text
