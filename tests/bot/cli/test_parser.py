import pytest

from crewboard.bot.cli import parser
from crewboard.bot.client import manifest
from crewboard.bot.client.errors import ClientError


def parse_params(line):
    return parser.parse_arguments(*manifest.find_command(line.split())).params


def test_chat_style_flag_gets_cli_flag_suggestion():
    with pytest.raises(ClientError, match="Did you mean --approve"):
        parse_params("verify 1 approve")


def test_only_one_value_of_repeated_option_can_be_read_from_stdin(monkeypatch):
    monkeypatch.setattr(parser, "read_standard_input", lambda: "Piped")
    assert parse_params("compete 1 --plan Typed --plan -")["plan"] == ["Typed", "Piped"]
    with pytest.raises(ClientError, match="Only one text"):
        parse_params("compete 1 --plan - --plan -")
