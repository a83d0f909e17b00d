"""A backup, an export and a worker's checkpoint from 0.1.0 open whole, and its store can be replaced or moved."""

import json
import shutil
from pathlib import Path

import pytest

from crewboard.bot.worker.remote_backend import load_checkpoints
from crewboard.models.migrations import REVISIONS, get_stored_revision
from tests.support.clients import run_cli
from tests.support.releases import FIXTURE_DIRECTORY, read_fixture_bytes, to_current_api

pytestmark = pytest.mark.slow

on_both_databases = pytest.mark.parametrize("database_kind", ["sqlite", "postgres"])


def run_command(board, *arguments):
    """Run the CLI in the home directory of `board`, and return its JSON response."""
    return json.loads(run_cli(board.environment, *arguments, "--json").stdout)


def write_fixture(name, directory):
    (directory / name).write_bytes(read_fixture_bytes(name))
    return directory / name


def assert_history_is_whole(board, recording):
    """Compare the closed tasks, which no restart changes, with the recorded ones."""
    closed_tasks = [
        task
        for _, _, task in recording.list_responses("show")
        if task["status"] in ("completed", "cancelled")
    ]
    assert len(closed_tasks) > 15
    for expected in closed_tasks:
        actual = board.owner("show", id=expected["id"])
        # The backup is not rewritten for the test's directory.
        assert actual | {"cwd": None} == expected | {"cwd": None}
    assert board.owner("list", all=True)["total"] == len(recording.list_responses("show"))


@on_both_databases
def test_backup_is_restored_and_migrated(new_board, recording, tmp_path, database_kind):
    board = new_board(start=False)
    recording.install_home(board)
    backup_path = write_fixture("backup.db", tmp_path)
    assert run_command(board, "restore", backup_path)["data"]["tasks"] == len(
        recording.list_responses("show")
    )
    assert get_stored_revision(board.database) == REVISIONS[-1]
    assert backup_path.read_bytes() == read_fixture_bytes("backup.db")
    assert_history_is_whole(board.start(), recording)


@on_both_databases
def test_replaced_store_of_the_older_format_can_be_restored(stopped_board, recording, tmp_path):
    with stopped_board.database.open_engine_transaction(writing=True) as connection:
        connection.exec_driver_sql("UPDATE task SET title = 'After the backup' WHERE status = 'unmerged'")
    result = run_command(stopped_board, "restore", write_fixture("backup.db", tmp_path))["data"]
    assert result["access_kept"]

    assert run_command(stopped_board, "restore", result["replaced"])["ok"]
    assert_history_is_whole(stopped_board.start(), recording)
    assert [task["title"] for task in stopped_board.owner("list", status="unmerged")["items"]] == [
        "After the backup"
    ]


@pytest.mark.sqlite
def test_restore_is_refused_while_the_older_stores_jobs_run(stopped_board, job_records, tmp_path):
    error = run_command(stopped_board, "restore", write_fixture("backup.db", tmp_path))["error"]
    assert all(job_id in error["message"] for job_id in job_records)
    assert get_stored_revision(stopped_board.database) == "0001"


@pytest.mark.sqlite
def test_backup_and_doctor_do_not_migrate_the_store(stopped_board, recording, tmp_path):
    assert "older format 0001" in run_cli(stopped_board.environment, "doctor").stdout
    assert run_command(stopped_board, "backup", tmp_path / "saved.db")["ok"]
    assert get_stored_revision(stopped_board.database) == "0001"
    assert run_command(stopped_board, "restore", tmp_path / "saved.db")["ok"]
    assert_history_is_whole(stopped_board.start(), recording)


@pytest.mark.postgres
def test_backup_of_an_older_postgres_store_says_how_to_take_one(stopped_board, tmp_path):
    assert "pg_dump" in run_command(stopped_board, "backup", tmp_path / "saved.db")["error"]["hint"]
    assert (get_stored_revision(stopped_board.database), (tmp_path / "saved.db").exists()) == ("0001", False)


@pytest.mark.postgres
def test_older_sqlite_store_moves_to_postgres(new_board, postgres, recording):
    board = new_board(start=False, database=postgres.create_database())
    recording.install_home(board)
    recording.load_sqlite_store(board.home.store_path)
    assert run_command(board, "move")["ok"]
    assert_history_is_whole(board.start(), recording)


def test_export_is_imported_with_every_attempt(new_board, repo, tmp_path):
    board = new_board(projects=repo.build_settings())
    export_path = write_fixture("export.json", tmp_path)
    expected_tasks = to_current_api(json.loads(export_path.read_text())["tasks"])
    assert run_command(board, "import", export_path)["data"]["created"] == len(expected_tasks)
    assert run_command(board, "import", export_path)["data"]["created"] == 0

    run_command(board, "export", tmp_path / "again.json")
    actual_tasks = {task["key"]: task for task in json.loads((tmp_path / "again.json").read_text())["tasks"]}
    for expected in expected_tasks:
        actual = actual_tasks[expected["key"]]
        for name in ("title", "plan", "acceptance", "tags", "priority", "project", "due"):
            assert actual[name] == expected[name]
        assert all(comment in actual["comments"] for comment in expected["comments"])
        assert list(map(get_importable_fields, actual["attempts"])) == list(
            map(get_importable_fields, expected["attempts"])
        )
    outcomes = {attempt["outcome"] for task in actual_tasks.values() for attempt in task["attempts"]}
    assert {"approved", "deferred", "failed", "lost", "rejected", "won"} <= outcomes


def get_importable_fields(attempt):
    """Return the fields of `attempt` that an import keeps. It drops job ids and held approvals."""
    proof = attempt["proof"]
    if proof:
        checks = [check | {"job": ""} for check in proof["checks"]]
        review = proof["review"] and proof["review"] | {"job": ""}
        proof = proof | {"checks": checks, "review": review, "approval": None}
    return attempt["worker"], attempt["started_at"], attempt["cost_usd"], attempt["approach"], proof


def test_workers_checkpoint_is_loaded(tmp_path):
    (tmp_path / "j1-salt").mkdir()
    path = Path(shutil.copy(FIXTURE_DIRECTORY / "run.json", tmp_path / "j1-salt"))
    saved = json.loads(path.read_text())
    saved["quoted"] = ["a-digest"]
    saved["assignment"]["commission"]["earlier_commit"] = "a-commit"
    path.write_text(json.dumps(saved))

    (checkpoint,) = load_checkpoints(tmp_path)
    work_spec = checkpoint.assignment.work_spec
    assert (checkpoint.tip, checkpoint.prompt_json_digests) == (saved["tip"], ["a-digest"])
    assert work_spec.start_commit == "a-commit"
    assert work_spec.task.model_dump(mode="json") == to_current_api(saved["assignment"]["commission"]["task"])
