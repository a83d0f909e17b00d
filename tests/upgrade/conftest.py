import fcntl
import shutil
from contextlib import ExitStack

import pytest

from tests.support.releases import FIXTURE_DIRECTORY, Recording
from tests.support.scripted_agents import ScriptedAgent, build_json_command

PLAN = build_json_command(name="letters", slices=[{"title": "Make c", "creates": ["c.txt"]}])
APPROVAL = build_json_command(verdict="approve", note="It does what the plan says.", findings=[])
# The role and the script of each agent that the recorded board was configured with.
AGENTS = {
    "coder": ("work", 'grep -q "Wait to compete" "$PROMPT" && echo bye > farewell.txt'),
    "limited-coder": ("work", "false"),
    "logged-out-coder": ("work", "false"),
    "reviewer": ("review", APPROVAL),
    "planner": ("plan", PLAN),
}


@pytest.fixture
def recording(tmp_path):
    return Recording(tmp_path)


@pytest.fixture
def repo(recording):
    return recording.create_repo()


@pytest.fixture
def stopped_board(new_board, recording, repo, telegram, database_kind, request, tmp_path):
    """A board that has never been started by this release, with the store of 0.1.0."""
    agents = {
        name: ScriptedAgent(tmp_path / name, role, script, slots=2 if name == "coder" else 1).settings
        for name, (role, script) in AGENTS.items()
    }
    settings = {
        "agents": agents,
        "budget": {"usd_per_run": 1, "attempts_per_slice": 2},
        "projects": repo.build_settings(setup="true"),
        "sandbox": {"mode": "off"},
        "server": {"public_url": "https://board.example.org"},
        "worktrees": str(tmp_path / "worktrees"),
    }
    if database_kind == "postgres":
        settings["database"] = request.getfixturevalue("postgres").create_database()
        recording.load_postgres_store(settings["database"])
    board = new_board(chat=True, start=False, **settings)
    if database_kind == "sqlite":
        recording.load_sqlite_store(board.home.store_path)
    recording.install_home(board)
    recording.load_telegram_state(telegram)
    return board


@pytest.fixture
def job_records(stopped_board):
    """The open record file of each running job, by job id, locked as the shim of 0.1.0 locks it."""
    jobs_directory = stopped_board.home.jobs_directory
    shutil.copytree(FIXTURE_DIRECTORY / "jobs", jobs_directory, dirs_exist_ok=True)
    records = {}
    with ExitStack() as stack:
        for path in jobs_directory.glob("*/1.record"):
            # Omit the shim's pid, which the bot would signal to stop the job: it is now another process's.
            path.write_text("\n".join(line for line in path.read_text().split("\n") if "keeper" not in line))
            record = stack.enter_context(path.open("a"))
            fcntl.flock(record, fcntl.LOCK_EX)
            records[path.parent.name.partition("-")[0]] = record
        yield records


@pytest.fixture
def board(stopped_board, job_records):
    """The board of 0.1.0, started by this release while its jobs are still running."""
    yield stopped_board.start()
    stopped_board.stop()
