"""Render a template and its data as a chat message or as terminal text."""

from crewboard.bot.presentation.buttons import Button, ButtonAction, Message
from crewboard.bot.presentation.command_links import Command
from crewboard.bot.presentation.renderer import Renderer

__all__ = ["Button", "ButtonAction", "Command", "Message", "Renderer"]
