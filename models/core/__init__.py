"""Enums, errors, field types and time: the definitions that every other package uses."""
