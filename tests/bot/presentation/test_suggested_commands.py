"""Every command that a message or a hint suggests must be a valid CLI command."""

import ast
import re
from pathlib import Path

import crewboard.bot
from crewboard.bot.client import manifest
from crewboard.bot.operations import get_catalog

ROOT = Path(crewboard.bot.__file__).resolve().parents[1]


def iter_template_commands():
    for path in ROOT.glob("templates/**/*.j2"):
        text = path.read_text()
        yield from re.findall(r'\bcmd\("([^"]+)"', text)
        yield from re.findall(r'task_macros\.section\(.*, "([^"]+)"(?: ~ [\w.]+)?\)', text)


def iter_hint_commands():
    for path in [
        path for package in ("bot", "models", "scheduler") for path in ROOT.glob(f"{package}/**/*.py")
    ]:
        for call in ast.walk(ast.parse(path.read_text())):
            if isinstance(call, ast.Raise) and isinstance(call.exc, ast.Call) and call.exc.args[1:]:
                hint = re.sub(r"\{[^}]*\}", "X", ast.unparse(call.exc.args[1]))
                yield from (line.removeprefix("crewboard ") for line in re.findall("`([^`]+)`", hint))


def is_valid_command(line):
    tokens = line.removeprefix("help ").split()
    command, arguments = manifest.find_command(tokens)
    if command is None:
        return tokens[0] in ("X", "help", "--help") or line in get_catalog()
    flags = {f"--{p['name'].replace('_', '-')}": p for p in command["parameters"] if not p.get("positional")}
    free_positional_count, remaining = len(command["parameters"]) - len(flags), iter(arguments)
    for token in remaining:
        if not token.startswith("--"):
            free_positional_count -= 1
        elif token not in flags:
            return False
        elif not flags[token].get("flag"):
            next(remaining, None)
    return free_positional_count >= 0


def test_cli_accepts_every_suggested_command():
    lines = {*iter_template_commands(), *iter_hint_commands()}
    assert len(lines) > 80 and not is_valid_command("list claimable")
    assert sorted(line for line in lines if not is_valid_command(line)) == []
