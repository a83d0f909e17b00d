"""The command manifest, `commands.json`, which `make generate` writes from the command declarations."""

import json
import os
lazy from typing import Any

type Command = dict[str, Any]

MANIFEST_PATH = os.path.join(os.path.dirname(__file__), "commands.json")


def load_commands() -> list[Command]:
    with open(MANIFEST_PATH, encoding="utf-8") as file:
        commands: list[Command] = json.load(file)
    return commands


def find_command(arguments: list[str]) -> tuple[Command | None, list[str]]:
    """Return the command that `arguments` name, or None, and the remaining arguments."""
    word_indexes = (index for index, word in enumerate(arguments) if not word.startswith("-"))
    start_index = next(word_indexes, len(arguments))
    candidates = [
        (name.split(), command)
        for command in load_commands()
        for name in (command["name"], *command["aliases"])
    ]
    # The longest name wins, and an alias may end in flags, like `list --board`.
    for name_parts, command in sorted(candidates, key=lambda candidate: -len(candidate[0])):
        words = [word for word in name_parts if not word.startswith("-")]
        flags = name_parts[len(words) :]
        end_index = start_index + len(words)
        if arguments[start_index:end_index] == words and all(flag in arguments for flag in flags):
            remaining_arguments = arguments[:start_index] + arguments[end_index:]
            return command, [word for word in remaining_arguments if word not in flags]
    return None, arguments


def get_summary(command: Command) -> str:
    """Return the first line of the description of `command`, without its final period."""
    description: str = command["description"]
    return description.partition("\n")[0].removesuffix(".")


def get_long_option(parameter: dict[str, Any]) -> str:
    return f"--{parameter['name'].replace('_', '-')}"
