import pytest

from tests.support.repos import Repo
from tests.support.scripted_agents import ScriptedAgent


@pytest.fixture
def repo(tmp_path):
    return Repo.create(tmp_path / "app", {"notes.txt": "one\n"})


@pytest.fixture
def add_agent(tmp_path):
    """Return a factory: `add_agent("coder", "work", step, step, slots=2)`.

    Each script becomes an agent of the board that `start_board` starts.
    """

    def create_script(name, role, *steps, **settings):
        create_script.made[name] = ScriptedAgent(tmp_path / name, role, *steps, **settings)
        return create_script.made[name]

    create_script.made = {}
    return create_script


@pytest.fixture
def start_board(new_board, repo, add_agent):
    def start_with_agents(**options):
        agents = {name: agent_script.settings for name, agent_script in add_agent.made.items()}
        return new_board(**{"projects": repo.build_settings(), "agents": agents} | options)

    return start_with_agents
