"""Read setup values from command-line options, or else from interactive prompts."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from getpass import getpass
from typing import Any

from crewboard.bot.logging_config import redact_secrets
from crewboard.bot.presentation.terminal import render_terminal_text
from crewboard.bot.setup.config_file import ConfigFile
from crewboard.models.core.errors import InvalidInputError

_SKIP_KEYWORD = "skip"


@dataclass
class SetupPrompter:
    config: ConfigFile
    options: Mapping[str, Any]
    interactive: bool
    # Values that the prompts discovered, for the final summary.
    summary_data: dict[str, Any] = field(default_factory=dict)

    def prompt_value[T](
        self,
        name: str,
        parse: Callable[[str], T],
        *,
        default: str | None,
        hidden: bool = False,
        **template_data: Any,
    ) -> T | None:
        """Return the value as `parse` converts it, or None to leave the setting unchanged.

        `name` is the option that supplies the value, and its template in `init/`, whose last line is the prompt.
        `parse` rejects a value with a ValueError that gives the cause and the next step.
        """
        if (option_value := self.options.get(name)) is not None:
            try:
                return parse(option_value)
            except ValueError as error:
                cause = redact_secrets(f"Invalid --{name}: {_format_sentence(error)}")
                if not self.interactive:
                    raise InvalidInputError(
                        cause, "Nothing was saved. Correct the option, and run `init` again."
                    ) from None
                self.print_message(cause)
        if not self.interactive:
            return None
        displayed_default = bool(default) if hidden else default
        text = render_terminal_text(f"init/{name}", default=displayed_default, **template_data)
        introduction, _, prompt = text.rpartition("\n")
        self.print_message(f"\n{introduction}")
        while (answer := _read_input(f"{prompt} ", hidden) or default) and answer.lower() != _SKIP_KEYWORD:
            try:
                return parse(answer)
            except ValueError as error:
                cause = _format_sentence(error)
                self.print_message(
                    render_terminal_text("init/retry", cause=cause, skip_keyword=_SKIP_KEYWORD)
                )
        return None

    def print_message(self, text: str) -> None:
        # Standard output is reserved for the result, which may be JSON.
        if self.interactive:
            print(text, file=sys.stderr)


def _read_input(prompt: str, hidden: bool) -> str:
    try:
        if hidden:
            return getpass(prompt).strip()
        print(prompt, end="", file=sys.stderr, flush=True)
        return input().strip()
    except EOFError, UnicodeError:
        print(file=sys.stderr)
        raise InvalidInputError(
            "Standard input was closed, or is not valid text.", "Nothing was saved. Run `init` again."
        ) from None


def _format_sentence(error: ValueError) -> str:
    text = str(error)
    return text if text.endswith((".", "?")) else f"{text}."
