"""Settings, from `config.toml` in the home directory and from the environment."""

from crewboard.models.settings.loader import load_settings
from crewboard.models.settings.schema import Settings

__all__ = ["Settings", "load_settings"]
