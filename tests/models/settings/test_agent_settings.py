import pytest

from crewboard.models.core.errors import StartupError
from crewboard.models.settings import load_settings

ENDPOINT = 'kind = "openai"\nmodel = "m"\nbase_url = "http://localhost/v1"\n'


@pytest.fixture
def load_agent(tmp_path):
    def load_from_toml(text):
        (config := tmp_path / "config.toml").write_text(f"[agents.coder]\n{text}")
        return load_settings(config).agents["coder"]

    return load_from_toml


def test_command_and_roles_accept_plain_strings(load_agent, monkeypatch):
    monkeypatch.setenv("HOME", "/home/ann")
    agent_settings = load_agent(
        'kind = "Command"\ncommand = "~/bin/agent -v -v \'a b\'"\nroles = "Plan, review"'
    )
    assert agent_settings.command == ["/home/ann/bin/agent", "-v", "-v", "a b"]
    assert agent_settings.roles == ["plan", "review"]


def test_api_key_loads_from_environment_and_is_hidden_in_repr(load_agent, monkeypatch):
    monkeypatch.setenv("CREWBOARD_AGENTS__CODER__API_KEY", "hunter2-key")
    agent_settings = load_agent(f'{ENDPOINT}roles = ["review"]\nenv = {{ A = "hunter2" }}')
    assert agent_settings.api_key.get_secret_value() == "hunter2-key"
    assert "hunter2" not in repr(agent_settings)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("slots = 2", "agents.coder.kind is missing"),
        ('kind = "claud"', "Did you mean claude?"),
        ('kind = "claude"\nslot = 2', "Did you mean agents.coder.slots?"),
        ('kind = "claude"\nroles = []', "no roles"),
        ('kind = "claude"\napi_key = "hunter2"', "its own variables in env"),
        ('kind = "codex"\nusd_per_million_in = 2', "or neither"),
        ('kind = "command"', "needs a command"),
        ('kind = "command"\ncommand = []', "it is empty"),
        ('kind = "openai"\nroles = ["plan"]', "needs base_url and model"),
        (ENDPOINT, "cannot edit files"),
        (f'{ENDPOINT}roles = ["plan"]\napi_key_env = "sk-hunter2"', "name of an environment variable"),
    ],
)
def test_invalid_agent_error_names_cause(load_agent, text, cause):
    with pytest.raises(StartupError) as exc_info:
        load_agent(text)
    assert cause in exc_info.value.message
    assert "hunter2" not in exc_info.value.message
