"""The board that release 0.1.0 wrote, as stored in `tests/upgrade/release_0.1.0`."""

import itertools
import json
import lzma
import sqlite3
import subprocess
from contextlib import closing
from datetime import datetime, timedelta
from pathlib import Path

import psycopg

from tests.support.repos import Repo
from tests.support.telegram.messages import SentMessage
from tests.support.telegram.users import Chat, TelegramUser

RELEASE_COMMIT = "b349a1a"
FIXTURE_DIRECTORY = Path(__file__).parents[1] / "upgrade/release_0.1.0"
_RECORDED_ROOT = "/tmp/crewboard-fixture"

# How the API's JSON has changed since 0.1.0. This is deliberately independent of the migration's own tables.
_RENAMED_KEYS = {
    "carries": "included_task_ids",
    "let_through": "is_active",
    "made": "created_count",
    "resting_until": "cooldown_until",
    "round": "generation",
    "trouble": "error",
    "was_read": "is_valid",
}
_RENAMED_VALUES = {
    ("on", "the base"): "base",
    ("on", "the merge"): "merge",
    ("on", "the work"): "work",
    ("on", "the work with the tests as they were"): "old_tests",
    ("outcome", "put_off"): "deferred",
    ("state", "left"): "disconnected",
}


def read_fixture_bytes(name):
    return lzma.decompress((FIXTURE_DIRECTORY / f"{name}.xz").read_bytes())


def read_fixture_text(name, root_directory):
    """Return the text of the fixture `name`, with its paths moved under `root_directory`."""
    return read_fixture_bytes(name).decode().replace(_RECORDED_ROOT, str(root_directory))


def to_current_api(value):
    """Return what this release must answer where 0.1.0 answered `value`."""
    if isinstance(value, list):
        return [to_current_api(item) for item in value]
    if not isinstance(value, dict):
        return value
    converted = {}
    for key, item in value.items():
        if isinstance(item, str):
            item = _RENAMED_VALUES.get((key, item), item)
        converted[_RENAMED_KEYS.get(key, key)] = item if key == "metadata" else to_current_api(item)
    if "errand" in value:
        actions = [converted.pop("chore"), converted.pop("errand")]
        converted["pending_action"] = next(filter(None, actions), None)
    if "ending" in value:
        verb, _, exit_code = value["ending"].partition(" ")
        converted["exit_code"] = int(exit_code) if verb == "exited" else None
    return converted


class Recording(dict):
    """What 0.1.0 answered and sent for the board, and the ids and credentials that refer to it."""

    def __init__(self, root_directory):
        super().__init__(json.loads(read_fixture_text("recording.json", root_directory)))
        self.root_directory = root_directory

    def get_task_id(self, title):
        return self["task_ids"][title]

    def list_responses(self, *operations):
        """Return the operation, the parameters and the expected data of each recorded call of `operations`."""
        return [
            (operation, params, to_current_api(data))
            for operation, params, data in self["responses"]
            if operation in operations
        ]

    def create_repo(self):
        repo = Repo.create(self.root_directory / "app")
        command = ["git", "-C", repo.path, "fast-import", "--quiet"]
        subprocess.run(command, input=read_fixture_bytes("app.fast-export"), check=True)
        repo.run_git("reset", "--hard", "--quiet")
        return repo

    def install_home(self, board):
        """Give the stopped `board` the recorded time, host name and owner token."""
        board.clock.set_time(datetime.fromisoformat(self["now"]) + timedelta(seconds=1))
        board.home.jobs_directory.mkdir(mode=0o700, exist_ok=True)
        (board.home.jobs_directory / "host").write_text("fixture-host")
        board.home.owner_token_path.write_text(self["tokens"]["owner"])

    def load_sqlite_store(self, path):
        path.unlink(missing_ok=True)
        with closing(sqlite3.connect(path)) as connection:
            connection.executescript(read_fixture_text("sqlite.sql", self.root_directory))

    def load_postgres_store(self, url):
        with psycopg.connect(url) as connection:
            connection.execute(read_fixture_text("postgres.sql", self.root_directory))

    def load_telegram_state(self, telegram):
        """Give the fake `telegram` the recorded chats and messages, and continue its ids."""
        for chat_id in self["chat_ids"]:
            Chat(telegram, {"id": chat_id, "type": "private" if chat_id > 0 else "supergroup"})
        for message in self["sent_messages"]:
            rows = [[{"text": label, "callback_data": data}] for label, data in message["buttons"].items()]
            sent_message = SentMessage(message["chat"], message["message_id"], {})
            sent_message.set_content(message["text"], [], {"inline_keyboard": rows})
            telegram.sent.append(sent_message)
        telegram.ids = itertools.count(self["next_message_id"])
        telegram.next_update_id = self["next_update_id"]

    def create_user(self, board, name):
        """Return the Telegram account with which the member `name` joined."""
        user = TelegramUser(board.telegram, name, board.wait_until_idle)
        user.user = self["users"][name]
        user.id = user.user["id"]
        user.info = board.telegram.chats[user.id]
        return user
