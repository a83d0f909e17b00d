"""Parse the command line: a command's arguments and the files that they name, or a request for the command list."""

import argparse
import os
import re
import sys
lazy import subprocess
lazy from importlib.metadata import version
lazy from typing import Any, NoReturn

from crewboard.bot.client import manifest
from crewboard.bot.client.errors import ClientError, format_suggestion, make_usage_error
from crewboard.bot.client.manifest import Command, get_long_option

_HEADER = "Crewboard runs a task board for coding agents and people.\n\nusage: crewboard COMMAND [OPTIONS]"
_FOOTER = "Every command takes --json, --quiet, --verbose and --help."

# Matches the server's limit.
MAX_FILE_BYTES = 1 << 20

# argparse reads "-v is broken" as an option. No argument can contain NUL, so a NUL prefix marks it as text.
_DASH_PREFIXED_TEXT = re.compile(r"-[^=\s]*\s")
_TEXT_MARKER = "\0"


class Options:
    """The options that every command takes, and in `params` the values of the command's own parameters."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.json: bool = values.pop("json", False)
        self.quiet: bool = values.pop("quiet", False)
        self.verbose: bool = values.pop("verbose", False)
        self.idempotency_key: str | None = values.pop("idempotency_key", None)
        self.params = values


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise make_usage_error(f"{message[0].upper()}{message[1:]}.", format_usage_hint(self.prog))


def parse_arguments(command: Command, arguments: list[str]) -> Options:
    parser = _build_parser(command)
    marked_arguments = [
        _TEXT_MARKER + word if _DASH_PREFIXED_TEXT.match(word) else word for word in arguments
    ]
    namespace, unknown_arguments = parser.parse_known_intermixed_args(marked_arguments)
    if unknown_arguments:
        raise _make_unknown_argument_error(command, unknown_arguments[0], parser.prog)
    values = {name: _sanitize_value(value) for name, value in vars(namespace).items() if value is not None}
    for parameter in command["parameters"]:
        if parameter.get("stdin") and values.pop("stdin"):
            values[parameter["name"]] = "-"
        if parameter.get("defaults_to_cwd"):
            values.setdefault(parameter["name"], ".")
    stdin_names = _find_stdin_parameters(command, values)
    if len(stdin_names) > 1:
        parser.error("only one text argument can be read from standard input")
    for name in stdin_names:
        text = read_standard_input()
        values[name] = (
            text if values[name] == "-" else [text if item == "-" else item for item in values[name]]
        )
    for parameter in command["parameters"]:
        name = parameter["name"]
        if parameter.get("file") and name not in stdin_names:
            # The unsanitized value, because a file name need not be valid UTF-8.
            values[name] = _read_text_file(getattr(namespace, name).removeprefix(_TEXT_MARKER))
        if parameter.get("directory") and name in values:
            values[name] = os.path.abspath(os.path.expanduser(values[name]))
        if parameter.get("commit") and values.get(name, "").startswith(("HEAD", "@")):
            values[name] = _resolve_local_commit(values[name])
    return Options(values)


def format_usage_hint(program: str) -> str:
    return f"`{program} --help` shows the usage."


def read_standard_input() -> str:
    content = sys.stdin.buffer.read(MAX_FILE_BYTES + 1)
    _check_input_size(content, "Standard input", "Send only the relevant part, such as the end of a log.")
    return content.decode("utf-8-sig", errors="replace")


def print_overview(arguments: list[str]) -> int:
    if "--version" in arguments:
        print(f"crewboard {version('crewboard')}")
        return 0
    commands = manifest.load_commands()
    if words := [word for word in arguments if not word.startswith("-")][:2]:
        group = words[0]
        commands = _get_group_commands(commands, words)
        if not {"--help", "-h"} & set(arguments):
            subcommands = ", ".join(command["name"].partition(" ")[2] for command in commands)
            raise make_usage_error(
                f"`{group}` needs one of: {subcommands}.",
                f"`crewboard {group} --help` describes each subcommand.",
            )
    print(_HEADER, *_format_sections(commands), _FOOTER, sep="\n\n")
    return 0


def _build_parser(command: Command) -> _ArgumentParser:
    parser = _ArgumentParser(
        prog=f"crewboard {command['name']}",
        description=command["description"],
        allow_abbrev=False,
        # With an explicit width, argparse does not import shutil to measure the terminal.
        formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(
            prog, max_help_position=28, width=100
        ),
    )
    for parameter in command["parameters"]:
        _add_parameter(parser, parameter)
    common_options = parser.add_argument_group("common options")
    common_options.add_argument("--json", action="store_true", help="Print the result as JSON")
    common_options.add_argument(
        "-q", "--quiet", action="store_true", help="Print only ids, or the primary value"
    )
    common_options.add_argument(
        "-v", "--verbose", action="store_true", help="Print diagnostics to standard error"
    )
    if command["routes"] and not command["routes"][0].startswith("GET"):
        common_options.add_argument(
            "--idempotency-key", metavar="KEY", help="Requests with the same key take effect only once"
        )
    return parser


def _add_parameter(parser: _ArgumentParser, parameter: dict[str, Any]) -> None:
    help_text = parameter["help"]
    if choices := parameter.get("choices"):
        help_text += f" ({', '.join(choices)})"
    if parameter.get("list"):
        help_text += " (can be repeated)"
    is_required = parameter.get("required", False)
    argument_options: dict[str, Any] = {"help": help_text.replace("%", "%%"), "default": None}
    if parameter.get("positional"):
        if parameter.get("list"):
            argument_options["nargs"] = "+" if is_required else "*"
        elif not is_required:
            argument_options["nargs"] = "?"
        parser.add_argument(parameter["name"], metavar=parameter["metavar"], **argument_options)
        return
    if parameter.get("flag"):
        argument_options["action"] = "store_true"
    else:
        argument_options["action"] = "append" if parameter.get("list") else "store"
        argument_options["metavar"] = parameter["metavar"]
    flags = [flag for flag in (parameter.get("short"), get_long_option(parameter)) if flag]
    if parameter.get("stdin"):
        exclusive_group = parser.add_mutually_exclusive_group(required=is_required)
        exclusive_group.add_argument(*flags, **argument_options)
        exclusive_group.add_argument(
            "--stdin", action="store_true", help=f"Read {parameter['metavar']} from standard input"
        )
        return
    parser.add_argument(*flags, required=is_required, **argument_options)


def _make_unknown_argument_error(command: Command, argument: str, program: str) -> ClientError:
    long_options = [get_long_option(parameter) for parameter in command["parameters"]]
    if argument.startswith("-"):
        suggestion = format_suggestion(argument, [*long_options, "--json"])
    elif f"--{argument}" in long_options:
        suggestion = f" Did you mean --{argument}?"
    else:
        suggestion = " Put quotes around text that contains spaces."
    return make_usage_error(
        f"Unexpected argument {_sanitize_value(argument)!r}.{suggestion}", format_usage_hint(program)
    )


def _sanitize_value(value: Any) -> Any:
    """Remove `_TEXT_MARKER` from each string in `value`, and replace bytes that are not valid UTF-8."""
    if isinstance(value, list):
        return [_sanitize_value(item) for item in value]
    if isinstance(value, str):
        return os.fsencode(value.removeprefix(_TEXT_MARKER)).decode(errors="replace")
    return value


def _find_stdin_parameters(command: Command, values: dict[str, Any]) -> list[str]:
    """Return the name of each free-text parameter, once for each of its values that is "-"."""
    names = []
    for parameter in command["parameters"]:
        if parameter.get("free_text"):
            value = values.get(parameter["name"])
            items = value if isinstance(value, list) else [value]
            names += [parameter["name"] for item in items if item == "-"]
    return names


def _read_text_file(path: str) -> str:
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise make_usage_error(
            f"{path!r} cannot be read: {error.strerror}.", "Pass a file path, or - for standard input."
        ) from None
    _check_input_size(content, repr(path), "Split it into several files.")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise make_usage_error(f"{path!r} is not valid UTF-8 text.", "Save it as UTF-8.") from None


def _check_input_size(content: bytes, source: str, hint: str) -> None:
    if len(content) > MAX_FILE_BYTES:
        raise make_usage_error(f"{source} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB.", hint)


def _resolve_local_commit(ref: str) -> str:
    try:
        git_command = ["git", "rev-parse", "--verify", "--quiet", f"{ref}^{{commit}}"]
        return subprocess.run(git_command, capture_output=True, text=True, check=True).stdout.strip()
    except OSError, subprocess.CalledProcessError:
        raise make_usage_error(
            f"git cannot resolve {ref!r} in the current directory.",
            "Run the command in your checkout, or pass the commit hash.",
        ) from None


def _get_group_commands(commands: list[Command], words: list[str]) -> list[Command]:
    """Return the subcommands of the group that `words` name, or raise a usage error if they name none."""
    group = words[0]
    group_commands = [command for command in commands if command["name"].startswith(f"{group} ")]
    if group_commands and len(words) == 1:
        return group_commands
    unknown_name = " ".join(words) if group_commands else group
    help_command = f"crewboard {group} --help" if group_commands else "crewboard --help"
    suggestion = format_suggestion(unknown_name, [command["name"] for command in commands])
    raise make_usage_error(
        f"There is no command {unknown_name!r}.{suggestion}", f"`{help_command}` lists the commands."
    )


def _format_sections(commands: list[Command]) -> list[str]:
    name_width = max(len(command["name"]) for command in commands)
    sections: dict[str, list[str]] = {}
    for command in commands:
        line = f"  {command['name']:{name_width}}  {manifest.get_summary(command)}"
        sections.setdefault(command["help_section"], []).append(line)
    return ["\n".join([heading, *lines]) for heading, lines in sections.items()]
