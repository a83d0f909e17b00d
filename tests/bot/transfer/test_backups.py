import shutil
import sqlite3
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from crewboard.bot.home import Home
from crewboard.models import migrations
from tests.support.repos import ProcessBarrier, Repo
from tests.support.scripted_agents import ScriptedAgent
from tests.support.telegram.users import Group
from tests.support.wait_utils import wait_until
from tests.support.web_client import WebClient


def list_titles(board):
    return [task["title"] for task in board.owner("list")["items"]]


@pytest.mark.sqlite
def test_backup_during_writes_is_private_and_restores_on_another_host(new_board, transfer):
    board, other, backup_path = new_board(), new_board(start=False), transfer.directory / "saved.db"
    board.owner("add", title="Before")
    with ThreadPoolExecutor(1) as pool:
        pending_writes = pool.submit(lambda: [board.owner("add", title="During") for _ in range(40)])
        backup_result = transfer(board, "backup", backup_path)
        pending_writes.result()
    assert stat.S_IMODE(backup_path.stat().st_mode) == 0o600
    assert [path.name for path in transfer.directory.glob("*saved*")] == ["saved.db"]
    other.home.store_path.unlink()
    assert transfer(other, "restore", backup_path)["replaced"] is None
    assert len(list_titles(other.start())) == backup_result["tasks"] >= 1


def test_backup_overwrites_only_with_force_and_never_the_store(board, transfer):
    (backup_path := transfer.directory / "saved.db").write_text("Existing")
    assert transfer.run(board, "backup", backup_path)[0] == 1 and backup_path.read_text() == "Existing"
    assert transfer(board, "backup", backup_path, "--force")["tasks"] == 0
    assert "own files" in transfer.run(board, "backup", board.home.store_path, "--force")[1]
    assert "cannot be written" in transfer.run(board, "backup", transfer.directory / "nowhere/saved.db")[1]


def test_restore_saves_replaced_store_and_reuses_no_revoked_access_or_id(new_board, transfer):
    board, backup_path = new_board(), transfer.directory / "saved.db"
    removed_member, remaining_member = board.add_agent("removed"), board.add_agent("remaining")
    board.owner("add", title="Before")
    transfer(board, "backup", backup_path)
    board.owner("add", title="After")
    board.owner("member remove", name="removed")
    assert "The bot is running" in transfer.run(board, "restore", backup_path)[1]
    board.stop()
    replaced = Path(transfer(board, "restore", backup_path)["replaced"])
    assert list_titles(board.start()) == ["Before"]
    assert (
        removed_member.assert_error("whoami").code == "UNAUTHORIZED"
        and remaining_member("whoami")["name"] == "remaining"
    )
    assert board.owner("add", title="Next")["id"] == 3
    board.stop()
    transfer(board, "restore", replaced)
    assert list_titles(board.start()) == ["Before", "After"]


def test_restore_reruns_and_resends_nothing_until_resume(telegram, new_board, transfer, capfd):
    board, backup_path = new_board(chat=True), transfer.directory / "saved.db"
    owner = board.add_person("owner")
    board.owner("pause")
    board.owner("job enqueue", command="true", cwd=str(transfer.directory))
    board.add_agent("coder")("add", title="An idea")
    board.wait_until_idle()
    owner.read_new_messages()
    transfer(board, "backup", backup_path)
    board.stop()
    with closing(sqlite3.connect(backup_path)) as backup, backup:
        backup.execute("DELETE FROM system_value WHERE name LIKE 'pause%'")
        backup.execute("UPDATE outbox SET sent_at = NULL WHERE template = 'notices/proposed'")
    result = transfer(board, "restore", backup_path)
    assert (result["unfinished_jobs"], result["dropped_messages"]) == (1, 1)
    capfd.readouterr()
    board.start().wait_until_idle()
    assert "It starts nothing until `crewboard resume`." in capfd.readouterr().out
    owner.assert_messages()
    assert board.owner("job inspect", id="j1")["status"] == "pending"
    assert board.owner("resume")["changed"]
    assert board.owner("job wait", id="j1")["status"] == "completed"


def test_restore_fails_while_job_absent_from_backup_is_running(board, transfer):
    transfer(board, "backup", backup_path := transfer.directory / "saved.db")
    board.owner("job enqueue", command="until [ -e go ]; do sleep 0.05; done", cwd=str(transfer.directory))
    try:
        wait_until(lambda: board.owner("job inspect", id="j1")["pid"], "the job to start")
        board.stop()
        assert "Jobs are still running: j1" in transfer.run(board, "restore", backup_path)[1]
    finally:
        (transfer.directory / "go").touch()


def test_restore_rejects_invalid_or_newer_backup(board, transfer):
    board.owner("add", title="Kept")
    transfer(board, "backup", valid_backup_path := transfer.directory / "good.db")
    board.stop()
    for content, statement, expected_text in [
        (b"", None, "is empty"),
        (b"Hello" * 100, None, "not a backup"),
        (valid_backup_path.read_bytes()[:50_000], None, "damaged"),
        (b"", "CREATE TABLE other (x)", "something other than"),
        (
            valid_backup_path.read_bytes(),
            "UPDATE alembic_version SET version_num = '9999'",
            "Upgrade Crewboard",
        ),
    ]:
        (backup_path := transfer.directory / "bad.db").write_bytes(content)
        if statement:
            with closing(sqlite3.connect(backup_path)) as connection, connection:
                connection.execute(statement)
        status, output = transfer.run(board, "restore", backup_path)
        assert status == 2 and expected_text in output, output
    assert list_titles(board.start()) == ["Kept"]


@pytest.mark.sqlite
def test_restore_replaces_and_saves_corrupt_store(board, transfer):
    board.owner("add", title="Kept")
    transfer(board, "backup", backup_path := transfer.directory / "saved.db")
    board.stop()
    board.home.store_path.write_bytes(b"Corrupt" * 1000)
    replaced = Path(transfer(board, "restore", backup_path)["replaced"])
    assert Home(replaced.parent).store_path.read_bytes() == b"Corrupt" * 1000
    assert list_titles(board.start()) == ["Kept"]


def test_restore_keeps_sessions_revoked_and_former_member_chat_hidden(board, transfer):
    member = board.add_member("tester")
    web_client, link = WebClient.create_signed_in(member), member("open")["link"]
    web_client.send_message("Between us")
    transfer(board, "backup", backup_path := transfer.directory / "saved.db")
    board.owner("member remove", name="tester")
    board.advance_clock("1m")
    successor = board.add_member("tester")
    board.stop()
    transfer(board, "restore", backup_path)
    board.start()
    assert web_client.get("/").status_code == WebClient(board).submit_sign_in_link(link).status_code == 401
    assert "Between us" not in WebClient.create_signed_in(successor).get_page("/chat")


def test_restore_keeps_current_team_chat(telegram, new_board, transfer):
    board = new_board(chat=True)
    owner = board.add_person("owner")
    old_group, current_group = Group(telegram), Group(telegram)
    owner.send_message("/here", old_group)
    board.wait_until_idle()
    transfer(board, "backup", backup_path := transfer.directory / "saved.db")
    owner.send_message("/here", current_group)
    board.wait_until_idle()
    board.stop()
    transfer(board, "restore", backup_path)
    assert board.start().owner("status")["telegram"]["team_chat"] == current_group.id


def test_backup_during_agent_run_contains_neither_api_key_nor_token(new_board, transfer, tmp_path):
    barrier, backup_path = ProcessBarrier(tmp_path), tmp_path / "saved.db"
    step = f"printf %s $CREWBOARD_TOKEN > {tmp_path}/token; {barrier.command}"
    coder = ScriptedAgent(tmp_path / "coder", "work", step, env={"API_KEY": "the-agents-key"})
    repo = Repo.create(tmp_path / "app", {"notes.txt": "one\n"})
    board = new_board(projects=repo.build_settings(), agents={"coder": coder.settings})
    board.owner("add", title="The work")
    barrier.wait_for_arrivals()
    transfer(board, "backup", backup_path)
    barrier.release()
    secrets = (b"the-agents-key", (tmp_path / "token").read_bytes())
    assert [secret in backup_path.read_bytes() for secret in secrets] == [False, False]


def test_restore_keeps_member_removed_when_store_has_older_schema(board, transfer, monkeypatch):
    removed_member, backup_path = board.add_agent("removed"), transfer.directory / "saved.db"
    transfer(board, "backup", backup_path)
    board.owner("member remove", name="removed")
    board.stop()
    with (
        board.database.open_engine_transaction(writing=True) as store,
        closing(sqlite3.connect(backup_path)) as backup,
    ):
        store.exec_driver_sql(downgrade_statement := "ALTER TABLE member RENAME COLUMN subscribed TO digests")
        backup.execute(downgrade_statement)
    migrations_directory = shutil.copytree(migrations.MIGRATIONS_DIRECTORY, transfer.directory / "migrations")
    for migration_path in migrations_directory.glob("versions/*.py"):
        migration_path.write_text(migration_path.read_text().replace("subscribed", "digests"))
    (migrations_directory / "versions/9000_next.py").write_text(
        f"from alembic import op\nrevision, down_revision = '9000', {migrations.REVISIONS[-1]!r}\n"
        "def upgrade(): op.execute('ALTER TABLE member RENAME COLUMN digests TO subscribed')\n"
    )
    monkeypatch.setattr(migrations, "MIGRATIONS_DIRECTORY", migrations_directory)
    monkeypatch.setattr(migrations, "REVISIONS", [*migrations.REVISIONS, "9000"])
    assert transfer(board, "restore", backup_path)["access_kept"]
    board.start()
    assert removed_member.assert_error("whoami").code == "UNAUTHORIZED"
