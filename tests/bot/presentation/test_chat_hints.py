import ast
import re
from pathlib import Path

import pytest
from jinja2 import Environment, nodes

from crewboard.bot.chat.parser import ParsedCommand, resolve_command
from crewboard.bot.operations import get_catalog
from crewboard.bot.operations.framework import Interface
from crewboard.bot.presentation.command_links import format_chat_command
from crewboard.bot.presentation.filters import strip_markup

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("show 12", "/show_12"),
        ("list --status in_progress", "/list_status_in_progress"),
        ("verify 3 --approve --override", "/verify_3_approve_override"),
        ("verify 3 --reject --note TEXT", "<code>/verify 3 reject TEXT</code>"),
        ("add TITLE --story 3", "<code>/add TITLE story:3</code>"),
        ("story TITLE --now", "<code>/story TITLE now:yes</code>"),
        ("member token Two_Words", "<code>/member token Two_Words</code>"),
        ("plan edit api FILE", "/plan_edit_api"),
        ("member", "/member"),
        ("doctor", "<code>crewboard doctor</code>"),
    ],
)
def test_command_is_rendered_in_chat_syntax(line, expected):
    assert format_chat_command(line) == expected


def iter_hint_commands():
    """Yield each backtick-quoted command in the source, with 1 substituted for each placeholder."""
    for path in [*ROOT.glob("models/**/*.py"), *ROOT.glob("bot/operations/**/*.py")]:
        tree = ast.parse(path.read_text())
        docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
        for node in set(ast.walk(tree)) - docstrings:
            fragments = node.values if isinstance(node, ast.JoinedStr) else [node]
            text = "".join(
                str(fragment.value) if isinstance(fragment, ast.Constant) else "1" for fragment in fragments
            )
            yield from re.findall(r"`([a-z][^`]*)`", re.sub(r"\{\w*\}", "1", text))


def test_every_hint_parses_identically_in_chat_and_cli_syntax():
    lines = {line for line in iter_hint_commands() if "crewboard " not in format_chat_command(line)}
    assert len(lines) > 20
    for line in sorted(lines):
        expected_command = resolve_command(ParsedCommand.from_text(f"/{line}".replace(" FILE", "")))
        assert (
            resolve_command(ParsedCommand.from_text(strip_markup(format_chat_command(line))))
            == expected_command
        ), line


def test_every_operation_has_template():
    templates = ROOT / "templates" / "chat"
    assert [
        name
        for name, op in get_catalog(Interface.CHAT).items()
        if not (templates / f"{op.template}.j2").exists()
    ] == []


def test_every_button_references_valid_operation_and_parameters():
    parser, checked_count = Environment(extensions=["jinja2.ext.do"], line_statement_prefix="%"), 0
    for path in ROOT.glob("templates/chat/**/*.j2"):
        for call in parser.parse(path.read_text()).find_all(nodes.Call):
            if getattr(call.node, "name", None) == "button" and isinstance(call.args[1], nodes.Const):
                parameters = get_catalog()[call.args[1].value].parameters
                assert {keyword.key for keyword in call.kwargs} <= {"on_press", *parameters}, (
                    path,
                    call.lineno,
                )
                checked_count += 1
    assert checked_count > 30
