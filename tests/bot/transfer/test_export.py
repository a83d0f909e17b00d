import json
import stat

from tests.support.tasks import add_reported_slice

PRESERVED_FIELDS = (
    "id",
    "key",
    "kind",
    "title",
    "plan",
    "acceptance",
    "priority",
    "tags",
    "due",
    "story_id",
    "after",
    "created_at",
    "comments",
)


def test_export_import_round_trip_preserves_every_task(new_board, transfer):
    source_board, target_board, export_path = new_board(), new_board(), transfer.directory / "board.json"
    owner, coder = source_board.owner, source_board.add_agent("coder")
    owner("story", title="Checkout ☕", body="- Cart\n- Payment", now=True)
    owner(
        "add",
        title="Keys",
        plan="Line one\n  two",
        acceptance="Works",
        tag=["ops"],
        due="3d",
        priority="high",
    )
    owner("edit", id=3, after=[2, 4])
    coder("claim", id=2)
    for verdict in ({"reject": True, "note": "No test"}, {"approve": True}):
        coder("report", id=2, evidence="3 passed")
        owner("verify", id=2, **verdict)
    coder("claim", id=4)
    for number in range(205):
        owner("comment", id=4, text=f"Note {number}")
    owner("cancel", id=owner("add", title="Dropped")["id"])

    assert transfer(source_board, "export", export_path)["tasks"] == 5
    assert stat.S_IMODE(export_path.stat().st_mode) == 0o600
    assert transfer(source_board, "import", export_path)["created"] == 0
    target_board.advance_clock("1m")
    assert transfer(target_board, "import", export_path)["warnings"] == []
    before, after = transfer.get_tasks(source_board), transfer.get_tasks(target_board)
    assert [[task[name] for name in PRESERVED_FIELDS] for task in after.values()] == [
        [task[name] for name in PRESERVED_FIELDS] for task in before.values()
    ]
    assert len(after["Keys"]["comments"]) == 205
    assert after["Cart"]["attempts"] == before["Cart"]["attempts"] != []
    assert [task["status"] for task in after.values()] == [
        "proposed",
        "completed",
        "proposed",
        "proposed",
        "cancelled",
    ]

    target_board.owner("admit")
    assert [attempt["outcome"] for attempt in target_board.add_agent("coder")("claim", id=4)["attempts"]] == [
        "expired",
        None,
    ]
    assert "already a file" in transfer.run(target_board, "export", export_path)[1]
    transfer(target_board, "export", export_path, "--force")
    assert transfer(source_board, "import", export_path)["created"] == 0


def test_checks_and_commands_are_imported_as_comment_and_never_run(new_board, transfer):
    source_board, target_board, export_path = new_board(), new_board(), transfer.directory / "board.json"
    source_board.owner("pause")
    source_board.owner(
        "add", title="Deploy", run="touch ran", keeps=["touch checked"], cwd=str(transfer.directory)
    )
    export_path.write_text(transfer.run(source_board, "export", "--json")[1])
    assert transfer(target_board, "import", export_path)["warnings"] == [
        "#1: its checks and commands are kept only as a comment."
    ]
    assert target_board.owner("admit")["had_commands"] == [1]
    target_board.owner("accept", id=1)
    task = target_board.owner("show", id=1)
    assert (task["status"], task["run"], task["keeps"], task["cwd"]) == ("pending", None, [], None)
    assert "run: touch ran\nkeeps: touch checked" in task["comments"][0]["text"]
    assert target_board.owner("job list", all=True)["total"] == 0


def test_truncated_export_is_rejected_entirely(new_board, transfer):
    source_board, target_board, export_path = new_board(), new_board(), transfer.directory / "board.json"
    for title in ("One", "Two"):
        source_board.owner("add", title=title)
    assert "holds 2 tasks" in source_board.owner.request_text("transfer read")
    export_path.write_text("\n".join(transfer.run(source_board, "export")[1].splitlines()[:2]))
    assert "not valid JSON" in transfer.run(target_board, "import", export_path)[1]
    assert transfer.get_tasks(target_board) == {}


def test_import_clears_commit_and_job_references_and_expires_stale_attempt(new_board, transfer):
    source_board, target_board, export_path = new_board(), new_board(), transfer.directory / "board.json"
    add_reported_slice(source_board.add_agent("coder"))
    export = transfer.export_board(source_board)
    (attempt,) = export["tasks"][0]["attempts"]
    attempt |= {"ended_at": attempt["reported_at"], "outcome": "stale", "commit": "a" * 40}
    review = {"by": "judge", "job": "j7", "verdict": "escalate", "note": "", "findings": [], "is_valid": True}
    attempt["proof"] = {"review": review}
    export_path.write_text(json.dumps(export))
    transfer(target_board, "import", export_path)
    (imported_attempt,) = target_board.owner("show", id=1)["attempts"]
    assert (imported_attempt["outcome"], imported_attempt["commit"]) == ("expired", None)
    assert imported_attempt["proof"]["review"] == review | {"job": ""}
    assert imported_attempt["evidence"] == f"3 passed\n\nIts commit was {'a' * 40}."


def test_open_question_is_imported_as_one_comment(new_board, transfer):
    source_board, target_board, export_path = new_board(), new_board(), transfer.directory / "board.json"
    source_board.owner("add", title="Paint")
    (coder := source_board.add_agent("coder"))("claim", id=1)
    coder("ask", id=1, question="Which colour?")
    transfer(source_board, "export", export_path)
    transfer(target_board, "import", export_path)
    (comment,) = transfer.get_tasks(target_board)["Paint"]["comments"]
    assert comment["text"] == "It was blocked when exported: Which colour?"
