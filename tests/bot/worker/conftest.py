import itertools

import pytest

from tests.support.repos import Repo
from tests.support.scripted_agents import ScriptedAgent
from tests.support.tcp_proxy import TcpProxy
from tests.support.workers import RemoteWorker


@pytest.fixture
def origin(tmp_path):
    """The git remote that the bot and its workers share."""
    origin = Repo.create(tmp_path / "origin", bare=True)
    Repo.create(tmp_path / "first", {"notes.txt": "one\n"}).run_git("push", "--quiet", origin.path, "main")
    return origin


@pytest.fixture
def start_bot(new_board, origin):
    def start_board(project=None, **options):
        return new_board(
            projects=origin.create_clone().build_settings(**{"land": "push"} | (project or {})), **options
        )

    return start_board


@pytest.fixture
def bot(start_bot):
    return start_bot()


@pytest.fixture
def new_worker(tmp_path, origin):
    """A factory of unstarted workers: `new_worker(bot, step, step, slots=2)`. Each has one agent, `coder`, which runs
    the steps.
    """
    numbers, workers = itertools.count(1), []

    def create_worker(board, *steps, name="box", token=None, url=None, project=None, settings=None, **agent):
        number = next(numbers)
        script, clone = (
            ScriptedAgent(tmp_path / f"coder{number}", "work", *steps or ["true"], **agent),
            origin.create_clone(),
        )
        default_settings = {
            "projects": clone.build_settings(**project or {}),
            "agents": {"coder": script.settings},
        }
        token = board.add_agent(name).token if token is None else token
        worker = RemoteWorker(
            tmp_path / f"worker{number}", token, url or board.url, **default_settings | (settings or {})
        )
        worker.script, worker.clone, worker.token = script, clone, token
        workers.append(worker)
        return worker

    yield create_worker
    for worker in workers:
        worker.kill()
        assert "Traceback" not in worker.output, worker.output


@pytest.fixture
def new_proxy():
    proxies = []
    yield lambda board: proxies.append(TcpProxy(lambda: board.url)) or proxies[-1]
    for proxy in proxies:
        proxy.close()
