import copy
import json
import shutil
import socket
import sqlite3
from contextlib import closing

import pytest

from crewboard.bot.setup.doctor_checks import CHECKS
from tests.support.telegram.users import Group
from tests.support.wait_utils import wait_until

ADMIN_RIGHTS = (
    "can_be_edited is_anonymous can_manage_chat can_delete_messages can_manage_video_chats can_restrict_members "
    "can_promote_members can_change_info can_invite_users can_post_stories can_edit_stories can_delete_stories"
)
MEMBER_RIGHTS = (
    "can_send_messages can_send_audios can_send_documents can_send_photos can_send_videos can_send_video_notes "
    "can_send_voice_notes can_send_polls can_send_other_messages can_add_web_page_previews can_react_to_messages "
    "can_edit_tag can_change_info can_invite_users can_pin_messages can_manage_topics"
)
ADMIN_MEMBERSHIP = {"status": "administrator"} | dict.fromkeys(ADMIN_RIGHTS.split(), False)
MUTED_MEMBERSHIP = {"status": "restricted", "is_member": True, "until_date": 0} | dict.fromkeys(
    MEMBER_RIGHTS.split(), False
)


@pytest.fixture
def doctor(crewboard, monkeypatch):
    """A function that runs `doctor`, asserts invariants common to all findings, and returns them by "check:code"."""
    monkeypatch.setenv("CREWBOARD_SERVER__PORT", "0")

    def run_doctor(home):
        status, output = crewboard("doctor", "--json", home=home)
        data = json.loads(output)["data"]
        faults = [finding for finding in data["findings"] if finding["level"] == "fault"]
        assert (status, data["healthy"]) == ((1, False) if faults else (0, True))
        assert all(finding["message"] for finding in data["findings"])
        assert all(fault["remedy"] for fault in faults)
        return {f"{finding['check']}:{finding['code']}": finding for finding in data["findings"]}

    return run_doctor


@pytest.fixture
def team(chat_board, telegram):
    group = Group(telegram)
    chat_board.add_person("owner").send_message("/here", group)
    return group


def list_faults(findings):
    return [name for name, finding in findings.items() if finding["level"] == "fault"]


def read_home_files(home):
    return {path: path.read_bytes() for path in home.directory.rglob("*") if path.is_file()}


def execute_sql(home, sql):
    with closing(sqlite3.connect(home.store_path, isolation_level=None)) as connection:
        return connection.execute(sql).fetchone()


def test_unconfigured_host_has_no_faults_and_is_not_modified(doctor, home):
    findings = doctor(home)
    assert (list_faults(findings), home.directory.exists()) == ([], False)
    assert "crewboard init" in findings["token:missing"]["remedy"]


@pytest.mark.sqlite
def test_working_setup_passes_every_check(doctor, crewboard, chat_board, team, telegram):
    telegram.bot_membership[team.id] = ADMIN_MEMBERSHIP
    chat_board.home.config_path.chmod(0o600)
    findings = doctor(chat_board.home).values()
    assert [(finding["check"], finding["level"]) for finding in findings] == [(name, "ok") for name in CHECKS]
    assert crewboard("doctor", "--quiet", home=chat_board.home) == (0, "")
    assert crewboard("doctor", home=chat_board.home)[1].endswith("No faults.\n")


@pytest.mark.sqlite
def test_doctor_modifies_no_file_and_makes_only_read_calls_to_telegram(doctor, chat_board, team, telegram):
    chat_board.stop()
    before = read_home_files(chat_board.home)
    initial_call_count = len(telegram.calls)
    assert {"store:valid", "bot:stopped", "owner:joined"} <= doctor(chat_board.home).keys()
    assert read_home_files(chat_board.home) == before
    assert [method for method, _ in telegram.calls[initial_call_count:]] == [
        "getMe",
        "getWebhookInfo",
        "getChatMember",
        "getChat",
    ]


@pytest.mark.sqlite
def test_doctor_reads_wal_after_crash_without_modifying_it(doctor, new_board):
    board = new_board(chat=True, process=True)
    board.add_person("owner")
    board.kill()
    files = (board.home.store_path, board.home.store_path.with_suffix(".db-wal"))
    before = [file.read_bytes() for file in files]
    assert {"store:valid", "bot:stopped", "owner:joined"} <= doctor(board.home).keys()
    assert [file.read_bytes() for file in files] == before


def test_world_readable_home_is_fault_and_quiet_prints_only_faults(crewboard, home):
    home.create_directories()
    home.directory.chmod(0o755)
    home.config_path.write_text("server.port = 0")
    status, output = crewboard("doctor", "--quiet")
    assert (status, output.count("FAULT"), "is valid" in output) == (1, 1, False)
    assert f"chmod 700 '{home.directory}'" in output


def test_regular_file_at_home_path_is_single_fault(doctor, home):
    home.directory.touch()
    assert list_faults(doctor(home)) == ["home:unusable"]


def test_invalid_settings_are_reported_with_secrets_redacted(doctor, home, telegram):
    home.create_directories()
    home.config_path.write_text(f'timezone = "{telegram.token}"\n[telegram]\ntokn = 1')
    findings = doctor(home)
    assert list_faults(findings) == ["settings:error"]
    assert "Did you mean telegram.token?" in findings["settings:error"]["message"]
    assert "token:skipped" in findings


def corrupt_page(home, page):
    with home.store_path.open("r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(b"\xff" * 4096)


def corrupt_task_table(home):
    corrupt_page(home, *execute_sql(home, "SELECT rootpage FROM sqlite_master WHERE name = 'task'"))


@pytest.mark.parametrize(
    ("corrupt_store", "cause"),
    [
        (lambda home: corrupt_page(home, 1), "cannot be read"),
        (corrupt_task_table, "is corrupt"),
        (
            lambda home: execute_sql(home, "INSERT INTO token (digest, member) VALUES ('x', 'y')"),
            "a missing member",
        ),
        (
            lambda home: execute_sql(home, "UPDATE alembic_version SET version_num = '9999'"),
            "a newer Crewboard",
        ),
        (lambda home: execute_sql(home, "DROP TABLE alembic_version"), "other than a Crewboard store"),
    ],
)
@pytest.mark.sqlite
def test_invalid_store_is_reported_and_not_modified(doctor, new_board, corrupt_store, cause):
    home = new_board(start=False).home
    corrupt_store(home)
    before = read_home_files(home)
    findings = doctor(home)
    (fault,) = list_faults(findings)
    assert fault.startswith("store:")
    assert cause in findings[fault]["message"]
    assert read_home_files(home) == before


def test_low_disk_space_is_reported(doctor, home, monkeypatch):
    usage = copy.replace(shutil.disk_usage("/"), free=5_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert "Only 5.0 MB" in doctor(home)["disk:low"]["message"]


def test_port_in_use_is_reported(doctor, home, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.setenv("CREWBOARD_SERVER__PORT", str(listener.getsockname()[1]))
        assert "Cannot listen" in doctor(home)["bot:error"]["message"]


def test_unresponsive_bot_with_home_lock_is_reported(doctor, home):
    with home.acquire_lock(), socket.socket() as non_listening_socket:
        assert "bot:starting" in doctor(home)
        non_listening_socket.bind(("127.0.0.1", 0))
        home.address_path.write_text(f"http://127.0.0.1:{non_listening_socket.getsockname()[1]}")
        assert list_faults(doctor(home)) == ["bot:unresponsive"]


@pytest.mark.parametrize("token", ["cb_outdated", ""])
def test_invalid_owner_token_is_reported(doctor, board, token):
    board.home.owner_token_path.write_text(token)
    assert list_faults(doctor(board.home)) == ["bot:unauthorized"]


def test_settings_changed_since_bot_start_are_reported(doctor, crewboard, board):
    crewboard("init", "--timezone", "UTC", home=board.home)
    assert "bot:outdated" not in doctor(board.home)
    board.update_settings(timezone="Asia/Seoul")
    assert "Restart" in doctor(board.home)["bot:outdated"]["remedy"]


def test_revoked_token_fails_bot_and_token_checks(doctor, chat_board, team, telegram):
    telegram.revoke_token()
    wait_until(lambda: not chat_board.owner("status")["healthy"])
    assert list_faults(doctor(chat_board.home)) == ["bot:unhealthy", "token:rejected"]


def test_unreachable_telegram_is_not_reported_as_invalid_token(doctor, new_board, telegram):
    telegram.inject_fault("getMe", None)
    assert list_faults(doctor(new_board(chat=True, start=False).home))[0] == "token:unreachable"


def test_webhook_is_reported_but_not_removed_and_absent_owner_is_reported(doctor, new_board, telegram):
    telegram.webhook = True
    findings = doctor(new_board(chat=True, start=False).home)
    assert (list_faults(findings), telegram.webhook) == (["webhook:set", "owner:absent"], True)
    assert "/hook" not in findings["webhook:set"]["message"]
    assert "chat:none" in findings


def test_bot_membership_status_in_team_chat_is_reported(doctor, chat_board, team, telegram):
    chat_board.stop()

    def get_chat_finding():
        (finding,) = (item for item in doctor(chat_board.home).values() if item["check"] == "chat")
        return finding["level"], finding["code"]

    assert get_chat_finding() == ("note", "privacy")
    telegram.privacy_mode = False
    assert get_chat_finding() == ("ok", "ready")
    telegram.bot_membership[team.id] = MUTED_MEMBERSHIP
    assert get_chat_finding() == ("fault", "muted")
    telegram.bot_membership[team.id] = {"status": "left"}
    assert get_chat_finding() == ("fault", "removed")
    telegram.bot_membership.clear()
    telegram.read_only_chats.add(team.id)
    assert get_chat_finding() == ("fault", "muted")
    telegram.bot_membership[team.id] = ADMIN_MEMBERSHIP
    assert get_chat_finding() == ("ok", "ready")
    team.remove_bot()
    assert get_chat_finding() == ("fault", "removed")
    team.upgrade_to_supergroup(announced=False)
    assert get_chat_finding() == ("note", "migrated")


def test_member_who_blocked_bot_is_reported(doctor, chat_board, team):
    chat_board.add_person("worker").block_bot()
    chat_board.wait_until_idle()
    findings = doctor(chat_board.home)
    assert list_faults(findings) == ["members:unreachable"]
    assert findings["members:unreachable"]["message"].startswith("worker cannot be reached")


def test_check_that_raises_is_fault_and_other_checks_still_run(doctor, chat_board, team, telegram):
    telegram.inject_fault("getWebhookInfo", 502, "Bad Gateway")
    findings = doctor(chat_board.home)
    assert list_faults(findings) == ["webhook:failed"]
    assert "members:reachable" in findings
