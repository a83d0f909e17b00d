from datetime import timedelta

import pytest

from crewboard.models.core.errors import StartupError
from crewboard.models.core.schedules import CronSchedule
from crewboard.models.settings import load_settings


@pytest.fixture
def load_config(tmp_path, monkeypatch):
    def load_config(content="", **environment):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        config = tmp_path / "config.toml"
        config.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_settings(config)

    return load_config


def get_load_error(load_config, *arguments, **environment):
    with pytest.raises(StartupError) as exc_info:
        load_config(*arguments, **environment)
    return f"{exc_info.value.message} {exc_info.value.hint}"


def test_defaults_apply_without_config_file(tmp_path):
    settings = load_settings(tmp_path / "absent.toml")
    assert (settings.server.host, settings.server.port, settings.telegram.token) == ("127.0.0.1", 8765, None)
    assert settings.schedule.digest == CronSchedule("30 8 * * *")
    assert settings.stale.review == timedelta(hours=24)


def test_bom_and_crlf_are_accepted(load_config):
    text = 'timezone = "Asia/Seoul"\n[schedule]\ndigest = "09:15"\n'
    assert load_config("\ufeff" + text.replace("\n", "\r\n")) == load_config(text)


@pytest.mark.parametrize("toml_value", ['"09:15"', '"9:15 AM"', "09:15:00", '"15 9 * * *"'])
def test_schedule_time_accepts_several_formats(load_config, toml_value):
    assert load_config(f"[schedule]\ndigest = {toml_value}").schedule.digest == CronSchedule("15 9 * * *")


def test_pass_can_be_disabled(load_config):
    settings = load_config('[schedule]\ndigest = "off"\nmorning = false\nsweep_every = "OFF"')
    assert list(settings.schedule.enabled_passes) == ["evening", "self-check"]


def test_environment_overrides_file_per_key(load_config):
    settings = load_config(
        '[server]\nport = 1\nhost = "::1"\n[telegram]\ntoken = "1:file"',
        CREWBOARD_SERVER__PORT="2",
        CREWBOARD_TIMEZONE="asia/seoul",
        CREWBOARD_SCHEDULE__DIGEST="09:15",
        CREWBOARD_SCHEDULE__SWEEP_EVERY="90s",
        CREWBOARD_TELEGRAM__QUIET_HOURS="23:00-07:00",
        CREWBOARD_STALE__REVIEW="1w",
        CREWBOARD_TOKEN="a client variable, not a setting",
        TELEGRAM_BOT_TOKEN="2:environment",
    )
    assert (settings.server.host, settings.server.port, str(settings.timezone)) == ("::1", 2, "Asia/Seoul")
    assert settings.schedule.digest == CronSchedule("15 9 * * *")
    assert settings.stale.review == timedelta(weeks=1)
    assert settings.schedule.sweep_every.period == timedelta(seconds=90)
    assert settings.telegram.token.get_secret_value() == "2:environment"


@pytest.mark.parametrize(
    "content, expected_text",
    [
        ('timzone = "UTC"', "Did you mean timezone?"),
        ("[server]\nport =\u00a01", "Line 2 has a no-break space"),
        ('```toml\ntimezone = "UTC"\n```', "Line 1 is a Markdown fence"),
        ('_env_prefix = "X_"', "There is no setting “_env_prefix”."),
        ("_cli_parse_args = true", "There is no setting “_cli_parse_args”."),
        ("__pydantic_self__ = 1", "There is no setting “__pydantic_self__”."),
        pytest.param("timezone = " + "[" * 5000, "nested too deeply", id="nested"),
        ('[schedule]\ndigets = "08:30"', "Did you mean schedule.digest?"),
        ('[telegram]\ntimezone = "UTC"', "Put timezone above the file's first [section]."),
        ('timezone = "Seoul"', "Did you mean Asia/Seoul?"),
        ('timezone = "../../etc"', "not a time zone name"),
        ('[schedule]\ndigest = "25:00"', "Write it like 08:30"),
        ('[schedule]\ndigest = "0 0 30 2 *"', "Bad schedule.digest"),
        ('[schedule]\ndigest = "0 8 * * 8"', "day-of-week"),
        ("[schedule]\ndigest = 8.30", "neither a time"),
        ("[schedule]\ndigest = 08:30 am", "straight quotes"),
        ("[stale]\nreview = 24", "Write it like 90s"),
        ('[stale]\nreview = "0s"', "at least 1s"),
        ("[server]\nport = 70000", "Bad server.port"),
        ("server = 1", "keys to values"),
        ('[schedule]\nheartbeat_url = "example.org"', "starts with https://"),
        ('timezone = "UTC"'.encode("utf-16"), "in UTF-8"),
    ],
)
def test_invalid_setting_error_names_cause_and_fix(load_config, content, expected_text):
    assert expected_text in get_load_error(load_config, content)


@pytest.mark.parametrize(
    "name, value, expected_text",
    [
        ("CREWBOARD_SERVER__PROT", "1", "Did you mean server.port?"),
        ("CREWBOARD_SEVER__PORT", "1", "Did you mean server?"),
        ("CREWBOARD_SERVER", "1 2", "CREWBOARD_SERVER__PORT"),
        ("CREWBOARD_SERVER__PORT", "http", "Bad server.port"),
    ],
)
def test_invalid_variable_error_names_cause_and_fix(load_config, name, value, expected_text):
    assert expected_text in get_load_error(load_config, **{name: value})


def test_invalid_token_is_not_echoed_in_error(load_config):
    assert "secret" not in get_load_error(load_config, TELEGRAM_BOT_TOKEN="bot123:secret")
