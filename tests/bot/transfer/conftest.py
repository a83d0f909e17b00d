import json
from pathlib import Path

import pytest

from crewboard.bot import cli


class TransferCli:
    """Runs the CLI in this process and reads back a board's contents."""

    samples_directory = Path(__file__).with_name("samples")

    def __init__(self, directory, monkeypatch, capfd):
        self.directory, self._monkeypatch, self._capfd = directory, monkeypatch, capfd

    def run(self, board, *arguments):
        self._monkeypatch.setenv("CREWBOARD_HOME", str(board.home.directory))
        self._capfd.readouterr()
        status = cli.main(list(map(str, arguments)))
        return status, "".join(self._capfd.readouterr())

    def __call__(self, board, *arguments):
        status, output = self.run(board, *arguments, "--json")
        assert status == 0, output
        # The bot also runs in this process, so its notices are mixed into `output`.
        return json.JSONDecoder().raw_decode(output, output.index('{"ok"'))[0]["data"]

    def export_board(self, board):
        self(board, "export", path := self.directory / "snapshot.json", "--force")
        return json.loads(path.read_text())

    def get_tasks(self, board):
        return {task["title"]: task for task in self.export_board(board)["tasks"]}

    def write_beads_file(self, *issues):
        path = self.directory / "issues.jsonl"
        defaults = {"status": "open", "issue_type": "task"}
        lines = [
            issue if isinstance(issue, str) else json.dumps(defaults | {"title": issue.get("id")} | issue)
            for issue in issues
        ]
        path.write_text("\n".join(lines))
        return path

    @staticmethod
    def build_issue(id, *after, parent=None, **fields):
        links = [(prerequisite_id, "blocks") for prerequisite_id in after]
        if parent:
            links.append((parent, "parent-child"))
        return {
            "id": id,
            "dependencies": [{"depends_on_id": target_id, "type": kind} for target_id, kind in links],
        } | fields


@pytest.fixture
def transfer(tmp_path, monkeypatch, capfd):
    return TransferCli(tmp_path, monkeypatch, capfd)
