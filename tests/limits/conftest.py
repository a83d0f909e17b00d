import sys

import pytest

from tests.support import oversized_input
from tests.support.boards import ProcessBoard
from tests.support.repos import Repo
from tests.support.scripted_agents import APPROVE_COMMAND, ScriptedAgent
from tests.support.telegram.server import FakeTelegram

# Prints more small JSON objects than a log retains, then the verdict.
_VERBOSE_REVIEW_SCRIPT = f"""yes '{{"type": "a"}}' | head -n 2000000; {APPROVE_COMMAND}"""


@pytest.fixture(scope="session")
def _memory_limited_bot(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("Only Linux caps a process's memory.")
    directory = tmp_path_factory.mktemp("capped")
    repo = Repo.create(directory / "app", {"notes.txt": "one\n"})
    reviewer = ScriptedAgent(directory / "reviewer", "review", _VERBOSE_REVIEW_SCRIPT)
    settings = {"projects": repo.build_settings(), "agents": {"reviewer": reviewer.settings}}
    with FakeTelegram() as telegram:
        board = ProcessBoard(directory / "board", telegram, real_clock=True, **settings)
        board.repo, board.reviewer = repo, reviewer
        try:
            oversized_input.set_memory_limit(board.start().process.pid)
            board.phone, board.coder = board.add_person("owner"), board.add_agent("coder")
            yield board
        finally:
            board.stop()
            board.http.close()


@pytest.fixture
def bot(_memory_limited_bot):
    """One memory-limited `crewboard run` shared by these tests. It must be healthy after each one."""
    yield _memory_limited_bot
    health = _memory_limited_bot.http.get(f"{_memory_limited_bot.url}/health").json()["data"]
    assert health == {"status": "ok"}
    assert "Traceback" not in _memory_limited_bot.output
