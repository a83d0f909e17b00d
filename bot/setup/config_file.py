"""Edit individual keys of the user's `config.toml`, preserving the rest of the file."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomlkit

from crewboard.models.core.errors import StartupError
from crewboard.models.core.files import write_private_file
from crewboard.models.settings import Settings
from crewboard.models.settings.loader import build_settings, read_config


class ConfigFile:
    """Keys are dotted, like "telegram.token". Changes are buffered until `save_changes`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.changes: dict[str, Any] = {}

    def get_value(self, key: str) -> Any:
        value: Any = tomllib.loads(self._render_with_changes(self.changes))
        for name in key.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        return value

    def set_value(self, key: str, value: Any) -> None:
        if self.get_value(key) != value:
            self.changes[key] = value

    def build_settings(self, overrides: Mapping[str, Any] | None = None) -> Settings:
        """Return the settings that would apply after `save_changes`, with `overrides` applied too."""
        text = self._render_with_changes({**self.changes, **(overrides or {})})
        return build_settings(tomllib.loads(text), self.path)

    def save_changes(self) -> None:
        self.build_settings()
        try:
            if self.changes or not self.path.exists():
                # Resolve symlinks, so that a file in a dotfiles directory stays there.
                write_private_file(self.path.resolve(), self._render_with_changes(self.changes))
            else:
                self.path.chmod(0o600)
        except OSError as error:
            raise StartupError(
                f"{self.path} cannot be written: {error.strerror}.",
                "Nothing was changed. Check the directory's permissions and free space.",
            ) from None

    def _render_with_changes(self, changes: Mapping[str, Any]) -> str:
        # Read the file each time, so that an edit made during a prompt is not lost.
        document = read_config(self.path, _parse_editable_document)
        for key, value in changes.items():
            *sections, name = key.split(".")
            table: Any = document
            for section in sections:
                table = table.setdefault(section, {})
                if not isinstance(table, dict):
                    raise StartupError(
                        f"In {self.path}, {section} is a value, and it should be a section.",
                        f"Remove that line, or write [{section}] with its keys below it.",
                    )
            table[name] = value
        return document.as_string()


def _parse_editable_document(text: str) -> tomlkit.TOMLDocument:
    # tomlkit accepts some documents that tomllib, the bot's parser, rejects.
    tomllib.loads(text)
    # tomlkit would also append a new key directly to a last line that has no newline.
    return tomlkit.parse(text and text.removesuffix("\n") + "\n")
