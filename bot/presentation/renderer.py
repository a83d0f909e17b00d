"""Render templates. Chat and terminal share a template unless `terminal/` has one with the same name."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

from jinja2 import ChoiceLoader, Environment, FileSystemBytecodeCache, PackageLoader, StrictUndefined
from jinja2.bccache import Bucket
from markupsafe import Markup, escape
from pydantic_core import to_jsonable_python

from crewboard.bot.presentation import buttons, command_links, filters
from crewboard.bot.presentation.buttons import Message
from crewboard.bot.presentation.filters import build_filters
from crewboard.models.core.datetimes import Clock
from crewboard.models.core.enums import Role
from crewboard.models.settings import Settings

# Filters and escaping are applied to constants at compile time, so changing them also invalidates the cache.
_CACHE_VERSION = max(file.stat().st_mtime_ns for file in Path(__file__).parent.glob("*.py"))

_TEMPLATE_FUNCTIONS = {
    "button": buttons.create_button,
    "add_button_row": buttons.add_button_row,
    "set_reply_command": buttons.set_reply_command,
    "attach_log": buttons.attach_log,
    "has_reader_role": buttons.has_reader_role,
}


class TemplateBytecodeCache(FileSystemBytecodeCache):
    """A disk cache of compiled templates. Compiling one blocks the event loop for up to 30 ms.

    The files are code, so no job may be able to write to `directory`.
    A full disk or a partially written file only causes a recompile.
    """

    def __init__(self, directory: Path, kind: str) -> None:
        super().__init__(str(directory), f"{kind}-%s")

    def get_source_checksum(self, source: str) -> str:
        return super().get_source_checksum(f"{_CACHE_VERSION} {source}")

    def load_bytecode(self, bucket: Bucket) -> None:
        with suppress(OSError, EOFError, UnpicklingError):
            super().load_bytecode(bucket)

    def dump_bytecode(self, bucket: Bucket) -> None:
        with suppress(OSError):
            Path(self.directory).mkdir(exist_ok=True)
            super().dump_bytecode(bucket)


class _TemplateEnvironment(Environment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # The data is JSON, so `page.items` means the key and not the method.
        if type(obj) is dict and attribute in obj:
            return obj[attribute]
        return super().getattr(obj, attribute)

    def preprocess(self, source: str, name: str | None = None, filename: str | None = None) -> str:
        # Jinja drops the blank lines that follow a "%" line, but keeps a line that holds an empty comment.
        return super().preprocess(source.replace("\n\n", "\n{##}\n"), name, filename)


class Renderer:
    def __init__(self, settings: Settings, clock: Clock, cache_directory: Path | None = None) -> None:
        shared_filters = build_filters(settings.timezone, clock)
        self._chat = _create_environment(
            ["chat"], filters.escape_for_chat, shared_filters | {"hint": command_links.format_chat_hint}
        )
        self._chat.globals |= {
            "in_chat": True,
            "cmd": _make_command_formatter(command_links.format_chat_command),
        }
        self._terminal = _create_environment(
            ["terminal", "chat"], escape, shared_filters | {"hint": command_links.format_terminal_hint}
        )
        self._terminal.globals |= {
            "in_chat": False,
            "cmd": _make_command_formatter(command_links.format_terminal_command),
        }
        hint_filters = {
            "hint": command_links.format_chat_hint,
            "web_hint": command_links.format_web_hint,
        }
        self._web = _create_environment(
            ["web"],
            lambda text: escape(filters.strip_control_characters(text)),
            shared_filters | hint_filters,
        )
        self._web.globals |= {
            "chat": self._render_for_role,
            "linkify": command_links.linkify_chat_html,
            "cmd": self._chat.globals["cmd"],
        }
        if cache_directory:
            for kind, environment in (("chat", self._chat), ("terminal", self._terminal), ("web", self._web)):
                environment.bytecode_cache = TemplateBytecodeCache(cache_directory, kind)

    def render_page(self, template: str, data: Mapping[str, Any]) -> str:
        return _render_message(self._web, template, data, None).html

    def _render_for_role(self, template: str, data: Mapping[str, Any], role: str) -> Message:
        return self.render_chat(template, data, Role(role))

    def render_chat(self, template: str, data: Mapping[str, Any], reader_role: Role | None = None) -> Message:
        return _render_message(self._chat, template, data, reader_role)

    def render_terminal(
        self,
        template: str,
        data: Mapping[str, Any],
        reader_role: Role | None = None,
        *,
        show_next_steps: bool = True,
    ) -> str:
        """Render `template` without markup, and list its buttons as command lines."""
        message = _render_message(self._terminal, template, data, reader_role)
        command_lines = [
            (button.label, button.command.to_command_line()) for row in message.rows for button in row
        ]
        lines = [_format_next_step(line, label) for label, line in command_lines if line and show_next_steps]
        body = filters.strip_markup(message.html)
        if lines:
            body = "\n".join([body, "", "Next:", *lines])
        return filters.strip_control_characters(body)


def _format_next_step(line: str, label: str) -> str:
    """Format `line`, with `label` as a comment if that adds information."""
    extra_words = set(re.findall(r"\w+", label.lower())) - set(re.findall(r"\w+", line.lower()))
    is_option_answer = " --option " in line
    return f"  {line}  # {label}" if extra_words or is_option_answer else f"  {line}"


def _create_environment(
    directories: list[str],
    escape_text: Callable[[str], Markup],
    template_filters: Mapping[str, Callable[..., Any]],
) -> Environment:
    environment = _TemplateEnvironment(
        loader=ChoiceLoader([PackageLoader("crewboard.templates", directory) for directory in directories]),
        autoescape=True,
        # Every string that is not already markup is escaped here, so no template can omit escaping.
        finalize=lambda value: escape_text(value) if type(value) is str else "" if value is None else value,
        undefined=StrictUndefined,
        extensions=["jinja2.ext.do"],
        line_statement_prefix="%",
        auto_reload=False,
    )
    environment.filters |= template_filters
    environment.globals |= _TEMPLATE_FUNCTIONS
    return environment


def _make_command_formatter(format_command: Callable[[str], Markup]) -> Callable[..., Markup]:
    return lambda *words: format_command(" ".join(map(str, words)))


def _render_message(
    environment: Environment, template: str, data: Mapping[str, Any], reader_role: Role | None
) -> Message:
    with buttons.collect_message(reader_role) as message:
        message.html = environment.get_template(f"{template}.j2").render(to_jsonable_python(data)).strip()
    return message
