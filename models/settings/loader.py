"""Loading of settings. Environment variables override the file."""

import os
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfoNotFoundError

from pydantic import ValidationError
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict, SettingsError

from crewboard.models.core.errors import StartupError, format_validation_error
from crewboard.models.core.field_types import MAX_FILE_BYTES
from crewboard.models.settings.schema import Settings

_ENV_PREFIX = "CREWBOARD_"


class _LayeredSettings(BaseSettings, Settings):
    model_config = SettingsConfigDict(
        env_prefix=_ENV_PREFIX, env_nested_delimiter="__", env_ignore_empty=True
    )

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return env_settings, init_settings


def load_settings(config_path: Path) -> Settings:
    return build_settings(read_config(config_path, tomllib.loads), config_path)


def build_settings(values: dict[str, Any], config_path: Path) -> Settings:
    """Build the settings from `values` and the environment. Error messages refer to `config_path`."""
    raw_settings = values | _find_unknown_env_sections()
    token = os.environ.get("TELEGRAM_BOT_TOKEN")
    if token and isinstance(raw_settings.setdefault("telegram", {}), dict):
        raw_settings["telegram"]["token"] = token
    unknown_settings = {key: value for key, value in raw_settings.items() if key not in Settings.model_fields}
    try:
        # Validated separately, since pydantic-settings would treat a key such as `_env_prefix` as its own option.
        if unknown_settings:
            Settings.model_validate(unknown_settings)
        return _LayeredSettings(**raw_settings)
    except SettingsError as error:
        raise StartupError(
            f"A {_ENV_PREFIX} variable cannot be read: {error}.",
            f"Set one key per variable, like {_ENV_PREFIX}SERVER__PORT.",
        ) from None
    except ValidationError as error:
        raise StartupError(
            format_validation_error(error, Settings, "setting"),
            f"Correct it in {config_path}, or in its {_ENV_PREFIX} variable.",
        ) from None
    except ZoneInfoNotFoundError as error:
        raise StartupError(
            f"This machine's time zone cannot be determined: {error.args[0]}",
            f'Set it in {config_path}, like timezone = "Europe/Paris".',
        ) from None


def read_config[T](config_path: Path, parse: Callable[[str], T]) -> T:
    text = ""
    try:
        with config_path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_BYTES + 1)
        if len(text.encode()) > MAX_FILE_BYTES:
            raise StartupError(
                f"{config_path} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB.",
                "Keep only settings in it. Without the file, every setting has its default.",
            )
        return parse(text)
    except FileNotFoundError:
        return parse("")
    except RecursionError:
        raise StartupError(f"{config_path} is nested too deeply.", "Check its brackets.") from None
    except (OSError, ValueError) as error:
        raise StartupError(
            f"{config_path} cannot be read: {error}.{_describe_paste_artifact(text)}",
            'Save it as TOML in UTF-8, with straight quotes around strings and times: digest = "08:30".',
        ) from None


def _describe_paste_artifact(text: str) -> str:
    """Describe the first Markdown fence or non-breaking space in `text`, or return "".

    The line itself is not quoted, since it may contain a secret.
    """
    for line_number, line in enumerate(text.split("\n"), 1):
        if line.startswith("```"):
            return f" Line {line_number} is a Markdown fence, which is not valid TOML."
        if "\u00a0" in re.split("[#\"']", line)[0]:
            return f" Line {line_number} has a no-break space instead of a regular space."
    return ""


def _find_unknown_env_sections() -> dict[str, Any]:
    """Return the unknown sections named by environment variables, which pydantic-settings would ignore."""
    variables = (
        name.removeprefix(_ENV_PREFIX).lower() for name in os.environ if name.startswith(_ENV_PREFIX)
    )
    sections = {name.partition("__")[0] for name in variables if "__" in name}
    return {section: {} for section in sections - Settings.model_fields.keys()}
