from tests.support.repos import Repo
from tests.support.scripted_agents import ScriptedAgent, wait_for_status
from tests.support.workers import RemoteWorker


def test_setup_and_agent_cannot_read_worker_settings(bubblewrap, new_board, repo, tmp_path):
    origin = Repo.create(tmp_path / "origin", bare=True)
    repo.run_git("push", "--quiet", origin.path, "main")
    board = new_board(projects=origin.create_clone().build_settings(land="push"))
    config_hidden_check = f'test -z "$(find {tmp_path}/worker -name config.toml)"'
    agents = {
        "coder": ScriptedAgent(
            tmp_path / "coder", "work", f"{config_hidden_check} && touch done.txt"
        ).settings
    }
    projects = origin.create_clone().build_settings(setup=config_hidden_check)
    worker = RemoteWorker(
        tmp_path / "worker", board.add_agent("box").token, board.url, projects=projects, agents=agents
    )
    try:
        worker.start()
        board.owner("add", title="The work", proves="test -e done.txt")
        assert wait_for_status(board.owner, 1, "completed", "blocked", "errored")["status"] == "completed"
    finally:
        worker.kill()
    assert list((tmp_path / "worker").rglob("config.toml"))
    assert "The sandbox is on." in worker.output
