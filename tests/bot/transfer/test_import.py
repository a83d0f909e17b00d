import pytest

from crewboard.bot.client.api_client import ApiClient
from tests.support.terminal import Terminal


def test_imported_completed_tasks_are_marked_and_flood_neither_chat_nor_digest(chat_board, transfer):
    owner = chat_board.add_person("owner")
    closed_at = chat_board.clock.time.isoformat()
    issues = [
        transfer.build_issue(f"x-{number}", status="closed", closed_at=closed_at) for number in range(30)
    ]
    transfer(chat_board, "import", transfer.write_beads_file(*issues, transfer.build_issue("x-open")))
    chat_board.wait_until_idle()
    owner.assert_messages()
    assert "not verified here" in owner.send_message("/show 1").text
    assert "not verified here" in chat_board.owner.request_text("list", status="completed")
    digest = owner.send_message("/digest").text
    assert "0 finished" in digest and "30 tasks were imported as finished, not verified here" in digest
    assert "Accepted 1 imported proposal" in owner.send_message("/admit").text


def test_admit_accepts_only_imported_tasks_that_can_start(board, transfer):
    issues = [
        transfer.build_issue(f"x-{number}", labels=["web"] if number < 3 else []) for number in range(230)
    ]
    transfer(
        board,
        "import",
        transfer.write_beads_file(
            transfer.build_issue("gone", status="cancelled"), transfer.build_issue("stuck", "gone"), *issues
        ),
    )
    coder = board.add_agent("coder")
    own_proposal = coder("add", title="An idea")["id"]
    assert coder.assert_error("claim").code == "NOT_CLAIMABLE"
    assert (
        coder.assert_error("admit").code == coder.assert_error("transfer add", tasks=[]).code == "FORBIDDEN"
    )
    assert board.owner("admit", tag="web")["accepted"] == 3
    result = transfer(board, "accept", "--imported")
    assert (result["accepted"], result["after_cancelled"]) == (227, [2])
    assert [task["id"] for task in board.owner("list", status="proposed")["items"]] == [own_proposal, 2]


@pytest.mark.parametrize("request_count", [1, 3])
def test_interrupted_import_completes_on_rerun(board, transfer, monkeypatch, request_count):
    issues = [
        transfer.build_issue(f"x-{n}", f"x-{n + 1}" if n < 249 else "first", parent="epic")
        for n in range(250)
    ]
    path = transfer.write_beads_file(transfer.build_issue("epic"), *issues, transfer.build_issue("first"))
    original_call, remaining_requests = ApiClient.__call__, iter(range(request_count))

    def call_until_interrupted(self, **params):
        if next(remaining_requests, None) is None:
            raise KeyboardInterrupt
        return original_call(self, **params)

    with monkeypatch.context() as patch:
        patch.setattr(ApiClient, "__call__", call_until_interrupted)
        assert transfer.run(board, "import", path)[0] == 130
    assert board.owner("admit")["incomplete"]
    transfer(board, "import", path)
    board.owner("admit")
    tasks = transfer.get_tasks(board)
    assert (len(tasks), tasks["epic"]["slices_total"]) == (252, 250)
    assert [task["title"] for task in board.owner("list", claimable=True)["items"]] == ["first"]


def test_reimport_adds_new_tasks_and_preserves_edits(board, transfer):
    issues = [transfer.build_issue("x-1"), transfer.build_issue("x-2", "x-1")]
    transfer(board, "import", transfer.write_beads_file(*issues))
    board.owner("edit", id=2, title="Renamed", after="none")
    assert (
        transfer(board, "import", transfer.write_beads_file(*issues, transfer.build_issue("x-3", "x-2")))[
            "created"
        ]
        == 1
    )
    assert {title: task["after"] for title, task in transfer.get_tasks(board).items()} == {
        "x-1": [],
        "Renamed": [],
        "x-3": [2],
    }


def test_server_rejects_commands_active_statuses_and_cycles(board):
    first, second = ({"key": key, "source": key, "title": key} for key in "ab")
    for extra in ({"run": "true"}, {"status": "pending"}, {"story": "nothing"}):
        assert board.owner.assert_error("transfer add", tasks=[first, second | extra]).code == "INVALID_INPUT"
    assert board.owner("transfer add", tasks=[first, second])["created"] == 2
    link_result = board.owner(
        "transfer link", links=[{"key": "a", "after": ["b"]}, {"key": "b", "after": ["a"]}]
    )
    assert len(link_result["warnings"]) == 1 and board.owner("show", id=2)["after"] == []


def test_import_on_tty_shows_progress_and_next_step(board, transfer):
    with Terminal(board.environment, "import", str(transfer.samples_directory / "issues.jsonl")) as terminal:
        assert terminal.wait_for_exit() == 0
        assert "Importing" in terminal.screen and "Imported 4 tasks from beads" in terminal.screen
        assert "crewboard admit" in terminal.screen


def test_new_child_of_previously_imported_slice_does_not_abort_import(board, transfer):
    transfer(board, "import", transfer.write_beads_file(transfer.build_issue("x-1")))
    result = transfer(
        board,
        "import",
        transfer.write_beads_file(transfer.build_issue("x-1"), transfer.build_issue("x-1.1", parent="x-1")),
    )
    assert result["created"] == 1 and "imported earlier as the slice #1" in result["warnings"][0]
