"""The bot process and its interfaces. Kept empty, because the CLI imports it on every call."""
