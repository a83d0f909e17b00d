import io

import pytest

from crewboard.bot import cli
from crewboard.bot.home import Home


@pytest.fixture
def home(tmp_path):
    return Home(tmp_path / "my home")


@pytest.fixture
def crewboard(home, telegram, monkeypatch, capsys):
    """A function that runs the CLI in this process, without a TTY, and returns the exit status and all output."""
    monkeypatch.setenv("CREWBOARD_TELEGRAM__API_URL", telegram.url)

    def run_command(*arguments, stdin="", home=home):
        monkeypatch.setenv("CREWBOARD_HOME", str(home.directory))
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        capsys.readouterr()
        status = cli.main(list(arguments))
        output = "".join(capsys.readouterr())
        assert telegram.token.partition(":")[2] not in output
        return status, output

    return run_command
