"""An operation's parameters: typed fields, each with an `Arg` that defines how the interfaces present it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, Flag, auto
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ConfigDict

from crewboard.models.core.errors import InputChoice

if TYPE_CHECKING:
    from crewboard.bot.operations.framework.registry import OperationCall


class Params(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, defer_build=True)


class NoParams(Params):
    pass


class Interface(Flag):
    CHAT = auto()
    # REST, and the CLI, which is its client.
    HTTP = auto()
    MCP = auto()
    ALL = CHAT | HTTP | MCP
    # Routes that only `crewboard worker` calls. They return only JSON, and are not listed in help.
    WORKER = auto()


class ChatPosition(Enum):
    """The part of a chat message's unlabelled text that a parameter takes."""

    WORD = "one word, in the order declared"
    LINE = "the rest of the first line"
    BODY = "the lines after the first"
    REST = "the rest of the message"
    # On the command line it is a path, which the client reads.
    FILE = "the rest of the message, not parsed for labels; or an attached document"


@dataclass(frozen=True)
class Arg:
    help: str
    # Needs no flag on the command line. In chat it takes one word, unless `chat` is set.
    positional: bool = False
    chat: ChatPosition | None = None
    short: str | None = None
    metavar: str | None = None
    # The value may contain spaces. On the command line, "-" reads it from standard input.
    free_text: bool = False
    # Shell text. In chat, smart dashes and quotes are converted back to ASCII.
    shell: bool = False
    # Only the handler receives the value. It is never stored in a message, button or prompt.
    secret: bool = False
    # A file system path, or a commit. The CLI client resolves "." and HEAD, since the bot's own would differ.
    directory: bool = False
    commit: bool = False
    # If omitted on the command line, the value is the client's working directory.
    defaults_to_cwd: bool = False
    # On the command line, --stdin supplies the value instead.
    stdin: bool = False
    # Whether the MCP tool exposes the parameter, and its default there if that differs.
    in_tools: bool = True
    tool_default: str | int | None = None
    # If the value is missing in chat: the prompt, and a function that lists choices to show as buttons.
    question: str | None = None
    list_choices: Callable[[OperationCall], Sequence[InputChoice]] | None = None

    def __get_pydantic_json_schema__(
        self, schema: Any, handler: Callable[[Any], dict[str, Any]]
    ) -> dict[str, Any]:
        return handler(schema) | {"description": self.help}


@dataclass(frozen=True)
class Parameter:
    """One field of a `Params` model, with the metadata that the interfaces need."""

    name: str
    arg: Arg
    required: bool
    is_flag: bool
    is_list: bool
    choices: tuple[str, ...]

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def metavar(self) -> str:
        default = "TEXT" if self.is_free_text and not self.arg.positional else self.name.upper()
        return self.arg.metavar or default

    @property
    def chat(self) -> ChatPosition | None:
        return self.arg.chat or (ChatPosition.WORD if self.arg.positional else None)

    @property
    def chat_usage(self) -> str:
        if self.chat is ChatPosition.BODY:
            return "further lines"
        if self.chat is ChatPosition.FILE:
            return "further lines, or an attached file"
        if self.chat or self.is_flag:
            return self.name if self.is_flag else self.name.upper()
        return f"{self.name}:{'|'.join(self.choices) if 0 < len(self.choices) < 5 else self.metavar}"

    @property
    def is_free_text(self) -> bool:
        return self.arg.free_text or self.arg.shell or self.chat not in (None, ChatPosition.WORD)


def remove_secret_params(
    raw_params: Mapping[str, Any], parameters: Mapping[str, Parameter]
) -> dict[str, Any]:
    secret_names = {name for name, parameter in parameters.items() if parameter.arg.secret}
    return {name: value for name, value in raw_params.items() if name not in secret_names}


def extract_parameters(model: type[Params]) -> dict[str, Parameter]:
    """Return the parameters of `model` in declaration order, positional parameters first."""
    properties = model.model_json_schema().get("properties", {})
    parameters = []
    for name, field in model.model_fields.items():
        schema = properties[name].get("anyOf", [properties[name]])[0]
        arg = next(marker for marker in field.metadata if isinstance(marker, Arg))
        choices = tuple(schema.get("items", schema).get("enum", ()))
        json_type = schema.get("type")
        parameters.append(
            Parameter(name, arg, field.is_required(), json_type == "boolean", json_type == "array", choices)
        )
    parameters.sort(key=lambda parameter: not parameter.arg.positional)
    return {parameter.name: parameter for parameter in parameters}
