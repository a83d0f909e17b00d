import json
import signal
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from crewboard.models.settings import load_settings
from tests.support.clients import build_clean_environment
from tests.support.terminal import Terminal

REVOKED_TOKEN = "424242:a-token-that-was-revoked-long-ago"
QUIET_HOURS_SETTING = 'quiet_hours = "23:00-07:00"'


@pytest.fixture
def init_at_terminal(home, telegram, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    environment = build_clean_environment(
        tmp_path,
        CREWBOARD_HOME=str(home.directory),
        CREWBOARD_TELEGRAM__API_URL=telegram.url,
        TZ="Asia/Tokyo",
    )
    return lambda *arguments, **variables: Terminal(environment | variables, "init", *arguments)


def read_config(home):
    return tomllib.loads(home.config_path.read_text())


def write_config(home, text):
    home.create_directories()
    home.config_path.write_text(text)


def test_invalid_input_reprompts_and_token_is_never_echoed(init_at_terminal, home, telegram):
    with init_at_terminal() as terminal:
        for token in ("my_bot", REVOKED_TOKEN, f" “{telegram.token}” "):
            terminal.answer_prompt("Enter to continue without Telegram): ", token)
        for zone in ("Seoul", "asia/seoul"):
            terminal.answer_prompt("default: Asia/Tokyo): ", zone)
        terminal.answer_prompt("without one): ", "")
        assert terminal.wait_for_exit() == 0
        screen = terminal.screen
    assert read_config(home) == {"timezone": "Asia/Seoul", "telegram": {"token": telegram.token}}
    for expected_text in (
        "/newbot",
        "not a bot token",
        "rejects the token",
        "@crew_test_bot",
        "Did you mean Asia/Seoul?",
    ):
        assert expected_text in screen
    assert "crewboard run" in screen.splitlines()[-1]
    assert "424242" not in screen
    assert (home.directory.stat().st_mode & 0o777, home.config_path.stat().st_mode & 0o777) == (0o700, 0o600)


def test_empty_input_keeps_existing_values(init_at_terminal, home, telegram):
    write_config(home, before := f"timezone='Europe/Paris'\ntelegram.token   = '{telegram.token}'\n")
    with init_at_terminal() as terminal:
        terminal.answer_prompt("Enter to keep the token in config.toml): ", "")
        terminal.answer_prompt("default: Europe/Paris): ", "")
        terminal.answer_prompt("without one): ", "")
        assert terminal.wait_for_exit() == 0
        assert "Nothing to change" in terminal.screen
    assert (home.config_path.read_text(), home.config_path.stat().st_mode & 0o777) == (before, 0o600)


def test_rejected_token_can_be_skipped_and_concurrent_edit_is_preserved(init_at_terminal, home):
    with init_at_terminal("--token", REVOKED_TOKEN) as terminal:
        terminal.answer_prompt("without Telegram): ", "skip")
        home.config_path.write_text("[server]\nport = 9000\n")
        terminal.answer_prompt("Asia/Tokyo): ", "")
        terminal.answer_prompt("without one): ", "")
        assert terminal.wait_for_exit() == 0
    assert read_config(home) == {"timezone": "Asia/Tokyo", "server": {"port": 9000}}


@pytest.mark.parametrize(("key", "status"), [("Ctrl-C", 130), ("Ctrl-D", 2)])
def test_interrupted_init_saves_nothing(init_at_terminal, home, telegram, key, status):
    with init_at_terminal("--token", telegram.token) as terminal:
        if key == "Ctrl-D":
            terminal.answer_prompt("Asia/Tokyo): ", "\x04")
        else:
            terminal.wait_for_prompt("Asia/Tokyo): ")
            terminal.process.send_signal(signal.SIGINT)
        assert terminal.wait_for_exit() == status
        assert "Traceback" not in terminal.screen
    assert not home.config_path.exists()


def test_yes_option_skips_prompts_on_tty(init_at_terminal, home):
    with init_at_terminal("--yes", "--timezone", "UTC") as terminal:
        assert terminal.wait_for_exit() == 0
    assert read_config(home) == {"timezone": "UTC"}


def test_options_work_without_tty(crewboard, home, telegram):
    status, output = crewboard(
        "init", "--token", "-", "--timezone", "utc", "--json", stdin=f"{telegram.token}\r\n"
    )
    data = json.loads(output)["data"]
    assert (status, data["username"], data["changed"]) == (0, "crew_test_bot", ["telegram.token", "timezone"])
    assert load_settings(home.config_path).telegram.token.get_secret_value() == telegram.token
    assert [method for method, _ in telegram.calls] == ["getMe"]


@pytest.mark.parametrize(
    "text",
    [
        f'# Mine\n\n[server]  # near\nport = 9000\n\n[telegram]\n# old\ntoken = "1:x"  # prod\n{QUIET_HOURS_SETTING}\n',
        f"\ufeff# Mine\r\n[telegram]\r\n{QUIET_HOURS_SETTING}  # night\r\n[server]\r\nport = 9000",
        f"telegram.{QUIET_HOURS_SETTING}  # night\nserver.port = 9000\ntelegram.flood_limits = true",
        f"telegram = {{ {QUIET_HOURS_SETTING} }}  # night\n[server]\nport = 9000\n",
        f'timezone = "Mars"  # far\n[server]\nport = 9000\n[telegram]\ntoken = 5\n{QUIET_HOURS_SETTING}\n',
    ],
    ids=["sections", "from Windows", "dotted keys", "inline table", "invalid values"],
)
def test_other_settings_and_comments_are_preserved(crewboard, home, telegram, text):
    write_config(home, text)
    assert crewboard("init", "--token", telegram.token, "--timezone", "Asia/Seoul", "--quiet") == (0, "")
    settings = load_settings(home.config_path)
    assert (str(settings.timezone), settings.server.port) == ("Asia/Seoul", 9000)
    assert settings.telegram.token.get_secret_value() == telegram.token
    assert settings.telegram.quiet_hours
    for line in text.splitlines():
        assert line.partition("#")[2] in home.config_path.read_text()
    assert home.config_path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("text", "arguments", "cause"),
    [
        ("# Mine\n", ["--timezone", "Mars"], "not a time zone name"),
        ("# Mine\n", ["--timezone", REVOKED_TOKEN], "[secret]"),
        (f'server.port = 1\nschedule.digest = "{REVOKED_TOKEN}"', [], "[secret]"),
        ("# Mine\n", ["--token", REVOKED_TOKEN, "--timezone", "UTC"], "Telegram rejects the token"),
        ("# Mine\n", ["--token", "-"], "The token is empty"),
        ("digest = 08:30am\n", ["--timezone", "UTC"], "cannot be read"),
        ("[server]\nprot = 1\n", ["--timezone", "UTC"], "Did you mean server.port?"),
        ('telegram = "on"\n', ["--timezone", "UTC"], "should be a section"),
        ('timezone = "Mars"\n', [], "not a time zone name"),
    ],
)
def test_error_names_cause_and_leaves_config_unchanged(crewboard, home, text, arguments, cause):
    write_config(home, text)
    status, output = crewboard("init", *arguments)
    has_invalid_option = bool({"--token", "Mars", REVOKED_TOKEN} & set(arguments))
    assert (status, home.config_path.read_text()) == (2 if has_invalid_option else 1, text)
    assert cause in output


@st.composite
def generate_config_text(draw):
    """Generate TOML with sections in any order and style, and comments and blank lines anywhere."""
    sections = {
        "telegram": [QUIET_HOURS_SETTING, "token = '1:x'", "flood_limits = false"],
        "server": ["port = 9000", 'host = "localhost"'],
        "stale": ['review = "1h"'],
    }
    top_level_lines = ['timezone = "UTC"'] if draw(st.booleans()) else []
    section_lines = []
    for name in draw(st.lists(st.sampled_from(list(sections)), unique=True)):
        keys = draw(st.lists(st.sampled_from(sections[name]), unique=True))
        style = draw(st.sampled_from(["section", "dotted", "inline"]))
        if style == "section":
            section_lines += [f"[{name}]", *keys]
        elif style == "dotted":
            top_level_lines += [f"{name}.{key}" for key in keys]
        else:
            top_level_lines.append(f"{name} = {{ {', '.join(keys)} }}")
    endings = st.sampled_from(["", "\n", "  # beside", "\n# below", "\n\n# above"])
    return "\n".join(
        line + draw(endings) for line in [*draw(st.permutations(top_level_lines)), *section_lines]
    )


@given(text=generate_config_text())
def test_only_specified_settings_change_in_any_file_layout(crewboard, home, text):
    write_config(home, text)
    expected = read_config(home) | {"timezone": "Asia/Seoul"}
    expected.setdefault("telegram", {})["token"] = "2:y"
    assert crewboard("init", "--token", "2:y", "--offline", "--timezone", "Asia/Seoul")[0] == 0
    assert read_config(home) == expected
    assert home.config_path.read_text().count("#") == text.count("#")


def test_unverifiable_token_is_saved_only_with_offline_option(crewboard, home, telegram):
    telegram.inject_fault("getMe", None, times=9)
    status, output = crewboard("init", "--token", telegram.token)
    assert (status, home.config_path.exists()) == (2, False)
    assert "--offline" in output
    assert "not checked" in crewboard("init", "--token", telegram.token, "--offline")[1]
    assert read_config(home) == {"telegram": {"token": telegram.token}}


def test_token_from_environment_is_not_written_to_disk(init_at_terminal, home, telegram):
    with init_at_terminal(TELEGRAM_BOT_TOKEN=telegram.token) as terminal:
        terminal.answer_prompt("Enter to keep the token in TELEGRAM_BOT_TOKEN): ", "")
        terminal.answer_prompt("Asia/Tokyo): ", "")
        terminal.answer_prompt("without one): ", "")
        assert terminal.wait_for_exit() == 0
        assert "was not copied" in terminal.screen
    assert read_config(home) == {"timezone": "Asia/Tokyo"}


def test_init_warns_when_environment_variable_overrides_setting(crewboard, monkeypatch):
    monkeypatch.setenv("CREWBOARD_TIMEZONE", "Europe/Paris")
    assert "CREWBOARD_TIMEZONE is set, and overrides" in crewboard("init", "--timezone", "UTC")[1]


def test_symlinked_config_remains_symlink(crewboard, home, tmp_path):
    home.create_directories()
    home.config_path.symlink_to(target := tmp_path / "dotfile.toml")
    target.write_text("# Mine\n")
    crewboard("init", "--timezone", "UTC")
    assert home.config_path.is_symlink()
    assert target.read_text() == '# Mine\ntimezone = "UTC"\n'


def test_init_suggests_restart_when_bot_is_running(crewboard, board):
    assert "start it again" in crewboard("init", "--timezone", "Asia/Seoul", home=board.home)[1]
