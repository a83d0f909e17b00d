"""`crewboard completion`: a static script generated from `commands.json`, so that completing starts no process."""

import shlex
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated, Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from crewboard.bot.cli.commands.output import print_json
from crewboard.bot.cli.parser import Options
from crewboard.bot.client import manifest
from crewboard.bot.operations.framework import Arg, Params
from crewboard.models.core.field_types import make_enum_annotations

_COMMON_OPTIONS: list[dict[str, Any]] = [
    {"name": "json", "help": "Print the result as JSON", "flag": True},
    {"name": "quiet", "help": "Print only ids", "flag": True},
    {"name": "verbose", "help": "Print diagnostics", "flag": True},
    {"name": "help", "help": "Show the usage", "flag": True},
]


class Shell(StrEnum):
    BASH = "bash"
    ZSH = "zsh"
    FISH = "fish"


@dataclass
class CompletionCandidates:
    """Candidates for the next argument: `words` with their descriptions, and file paths if `paths` is set."""

    words: dict[str, str] = field(default_factory=dict)
    paths: bool = False


class CompletionParams(Params):
    shell: Annotated[Shell, *make_enum_annotations(Shell), Arg("Your shell", positional=True)]


def run_completion(params: CompletionParams, options: Options) -> int:
    """Print a script with which your shell completes commands and options.

    Save it where the shell loads completions, and again after an upgrade:

        crewboard completion bash > ~/.local/share/bash-completion/completions/crewboard
        crewboard completion zsh > "${fpath[1]}/_crewboard"
        crewboard completion fish > ~/.config/fish/completions/crewboard.fish
    """
    text = _render_completion_script(params.shell)
    if options.json:
        print_json({"script": text})
    else:
        print(text)
    return 0


def _render_completion_script(shell: Shell) -> str:
    environment = Environment(
        loader=PackageLoader("crewboard.templates", "completion"),
        undefined=StrictUndefined,
        line_statement_prefix="%",
        comment_start_string="{##",
    )
    environment.filters["quote"] = _quote_for_fish if shell is Shell.FISH else shlex.quote
    return environment.get_template(f"{shell}.j2").render(_build_completion_tables())


def _build_completion_tables() -> dict[str, dict[str, CompletionCandidates]]:
    """Return the candidates for arguments, options and option values, keyed by the words typed so far."""
    arguments: dict[str, CompletionCandidates] = {"": CompletionCandidates()}
    options: dict[str, CompletionCandidates] = {
        "": CompletionCandidates({"--help": "List the commands", "--version": "Show the version"})
    }
    values: dict[str, CompletionCandidates] = {}
    for command in manifest.load_commands():
        name = command["name"]
        group, _, subcommand = name.rpartition(" ")
        arguments.setdefault(group, CompletionCandidates()).words[subcommand] = manifest.get_summary(command)
        if group:
            arguments[""].words.setdefault(group, command["help_section"])
        arguments.setdefault(name, CompletionCandidates())
        options[name] = CompletionCandidates()
        for parameter in (*command["parameters"], *_COMMON_OPTIONS):
            is_path = parameter.get("file") or parameter.get("directory") or parameter.get("metavar") == "DIR"
            candidates = CompletionCandidates(dict.fromkeys(parameter.get("choices", ()), ""), bool(is_path))
            if parameter.get("positional"):
                arguments[name].words |= candidates.words
                arguments[name].paths |= candidates.paths
                continue
            flag = manifest.get_long_option(parameter)
            options[name].words[flag] = parameter["help"]
            if parameter.get("stdin"):
                options[name].words["--stdin"] = "Read the value from standard input"
            if not parameter.get("flag"):
                for option_name in filter(None, (flag, parameter.get("short"))):
                    values[f"{name} {option_name}"] = candidates
    return {"arguments": arguments, "options": options, "values": values}


def _quote_for_fish(text: str) -> str:
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"
