"""Generates `docs/reference.md` from the operation and command declarations."""

from collections import defaultdict
from pathlib import Path

from crewboard.bot.cli.commands import load_local_commands
from crewboard.bot.operations import get_catalog
from crewboard.bot.operations.framework import Interface
from crewboard.bot.operations.framework.parameters import extract_parameters
from crewboard.models.core import errors

FILE = Path(__file__).parents[2] / "docs" / "reference.md"

INTRODUCTION = """\
# Command reference

<!-- `make generate` writes this page from the declarations. -->

This page lists every command with its minimum role, routes and options. Each role includes the previous one:
worker, orchestrator, owner. In the CLI, every command also takes `--json`, `--quiet`, `--verbose` and `--help`,
and a write takes `--idempotency-key`. MCP arguments have the same names as REST fields.
[Interfaces](interfaces.md) explains how each interface reads its input."""


def render_reference_page():
    sections, links = defaultdict(list), defaultdict(list)
    commands = [(command, _render_local_command(command)) for command in load_local_commands()]
    commands += [(operation, _render_operation(operation)) for operation in get_catalog().values()]
    for command, text in commands:
        sections[command.help_section].append(f"### {command.name}\n\n{text}")
        links[command.help_section].append(f"[{command.name}](#{command.name.replace(' ', '-')})")
    index = _render_table(
        ["Subject", "Commands"], [[subject, ", ".join(row)] for subject, row in links.items()]
    )
    rendered_sections = [_join_paragraphs(f"## {subject}", *texts) for subject, texts in sections.items()]
    return (
        _join_paragraphs(INTRODUCTION, index, *rendered_sections, "## Error codes", _render_error_codes())
        + "\n"
    )


def _render_local_command(command):
    parameters = extract_parameters(command.params).values()
    return _join_paragraphs(
        command.description,
        f"- CLI: `{_format_usage(command.name, parameters)}`\n- Local: it works on this machine's files.",
        _render_table(
            ["CLI", "Meaning"],
            [[f"`{_format_cli_parameter(p)}`", _describe_parameter(p, command)] for p in parameters],
        ),
    )


def _render_operation(operation):
    parameters = operation.parameters.values()
    in_chat = bool(operation.interfaces & Interface.CHAT)
    over_http = bool(operation.interfaces & Interface.HTTP)
    properties = {
        "Role": operation.role,
        "Chat": in_chat and f"`/{operation.name}`{' (in private)' if operation.secret else ''}",
        "CLI": over_http and f"`{_format_usage(operation.name, parameters)}`",
        "REST": over_http and ", ".join(f"`{method} {path}`" for method, path in operation.routes),
        "MCP": operation.interfaces & Interface.MCP and f"`{operation.tool_name}`",
        "Also written": ", ".join(f"`{name}`" for name in operation.aliases),
    }
    columns = {"CLI": _format_cli_parameter, "REST": lambda p: p.name} if over_http else {}
    columns |= {"Chat": lambda p: p.chat_usage} if in_chat else {}
    rows = [
        [*(f"`{format_cell(p)}`" for format_cell in columns.values()), _describe_parameter(p, operation)]
        for p in parameters
    ]
    return _join_paragraphs(
        operation.description,
        "\n".join(f"- {label}: {value}" for label, value in properties.items() if value),
        _render_table([*columns, "Meaning"], rows),
    )


def _format_cli_parameter(parameter):
    if parameter.arg.positional:
        return parameter.metavar
    return parameter.flag if parameter.is_flag else f"{parameter.flag} {parameter.metavar}"


def _format_usage(name, parameters):
    tokens = [
        _format_cli_parameter(p) if p.required else f"[{p.metavar}]" for p in parameters if _is_in_usage(p)
    ]
    if len(tokens) < len(parameters):
        tokens.append("[OPTIONS]")
    return " ".join(["crewboard", name, *tokens])


def _is_in_usage(parameter):
    return parameter.required or parameter.arg.positional


def _describe_parameter(parameter, command):
    default = command.params.model_fields[parameter.name].default
    sentences = [
        parameter.arg.help.replace("*", r"\*").replace("<", "&lt;"),
        parameter.choices and f"One of {', '.join(parameter.choices)}",
        parameter.required and "Required",
        parameter.is_list and "Can be repeated",
        default and isinstance(default, str | int) and f"Default: {default}",
        parameter.arg.tool_default and f"Default in MCP: {parameter.arg.tool_default}",
        not parameter.arg.in_tools and "Not in MCP",
        parameter.arg.short and f"Short: `{parameter.arg.short}`",
    ]
    return " ".join(f"{sentence}." for sentence in sentences if sentence)


def _render_error_codes():
    statuses = defaultdict(set)
    for error_class in vars(errors).values():
        if (
            isinstance(error_class, type)
            and hasattr(error_class, "code")
            and not issubclass(error_class, errors.StartupError)
        ):
            statuses[error_class.code].add(str(error_class.http_status))
    return _render_table(
        ["Code", "HTTP"], [[f"`{code}`", ", ".join(sorted(statuses[code]))] for code in sorted(statuses)]
    )


def _render_table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows] if rows else []
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def _join_paragraphs(*texts):
    return "\n\n".join(filter(None, texts))
