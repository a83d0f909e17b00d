import json
import shutil

import pytest


def test_beads_import_preserves_hierarchy_order_priority_text_and_comments(board, transfer):
    result = transfer(board, "import", transfer.samples_directory / "issues.jsonl")
    assert (result["created"], result["ignored"], result["warnings"]) == (4, 2, [])
    story, cart, card, keys = transfer.get_tasks(board).values()
    assert (story["kind"], story["status"], story["slices_done"], story["slices_total"]) == (
        "story",
        "proposed",
        1,
        2,
    )
    assert (cart["status"], cart["basis"], cart["closed_at"]) == (
        "completed",
        "imported",
        "2026-11-05T16:30:00Z",
    )
    assert (card["status"], card["story_id"], card["after"], card["waiting_on"]) == ("proposed", 1, [2, 4], 1)
    assert [task["priority"] for task in (story, cart, card, keys)] == ["high", "normal", "urgent", "low"]
    assert card["plan"].startswith("Number and expiry.\n\n## Design\n\nOne column.\n\n## Notes\n\nMind Amex.")
    assert (card["acceptance"], card["tags"]) == (
        "A bad number is refused.",
        ["web", "needs-design", "feature"],
    )
    assert card["comments"] == [
        {"actor": "reviewer", "at": "2026-11-06T09:00:00Z", "text": "Use the sandbox account."}
    ]
    assert keys["after"] == []
    assert board.owner("list", search="sandbox")["total"] == 1


def test_taskmaster_import_distinguishes_sibling_ids_task_ids_and_tags(board, transfer):
    assert transfer(board, "import", transfer.samples_directory / "tasks.json")["warnings"] == []
    first, api, schema, routes, client, dropped = transfer.get_tasks(board).values()
    assert (api["kind"], api["acceptance"], api["proves"], api["keeps"]) == (
        "story",
        "rm -rf everything",
        [],
        [],
    )
    assert (routes["after"], routes["priority"]) == ([first["id"], schema["id"]], "urgent")
    assert client["after"] == [routes["id"]]
    assert (dropped["status"], dropped["tags"]) == ("cancelled", ["mobile"])


def test_backlog_md_import_reads_front_matter_sections_and_directories(new_board, transfer, monkeypatch):
    board = new_board(timezone="Asia/Seoul")
    monkeypatch.chdir(transfer.directory)
    result = transfer(board, "import", transfer.samples_directory / "backlog")
    assert result["warnings"] == ["SHOP-1.10: its onStatusChange is a command, so it was omitted."]
    story, index, products, logo, fax = transfer.get_tasks(board).values()
    assert (story["title"], index["story_id"], index["after"]) == (
        "Search: by name",
        story["id"],
        [products["id"]],
    )
    assert [task["status"] for task in (story, products, logo, fax)] == [
        "proposed",
        "completed",
        "completed",
        "cancelled",
    ]
    assert index["plan"].startswith(
        "Build the index.\n\n## Comments\n\nThis heading is part of the description."
    )
    assert "1. Fold the names." in index["plan"] and "Assignee: @coder" in index["plan"]
    assert (index["acceptance"], index["due"]) == ("- [ ] #1 Accents are ignored", "2027-03-14T14:59:00Z")
    assert [(c["actor"], c["text"]) for c in index["comments"]] == [
        ("reviewer", "Mind the size."),
        ("unknown", "It is small."),
    ]
    assert "touch ran" not in json.dumps(index) and not (transfer.directory / "ran").exists()


@pytest.mark.parametrize(
    "sample, relative_path, task_count",
    [
        ("issues.jsonl", ".beads/issues.jsonl", 4),
        ("tasks.json", ".taskmaster/tasks/tasks.json", 6),
        ("backlog", ".backlog", 5),
    ],
)
def test_backlog_identity_is_independent_of_import_path(board, transfer, sample, relative_path, task_count):
    repository, source = transfer.directory / "repository", transfer.samples_directory / sample
    (repository / relative_path).parent.mkdir(parents=True, exist_ok=True)
    (shutil.copytree if source.is_dir() else shutil.copy)(source, repository / relative_path)
    assert transfer(board, "import", repository, "--dry-run")["created"] == task_count
    assert transfer.get_tasks(board) == {}
    assert transfer(board, "import", repository)["created"] == task_count
    before = transfer.get_tasks(board)
    for path in (source, repository / relative_path, repository / relative_path.split("/")[0]):
        reimport_result = transfer(board, "import", path)
        assert (reimport_result["created"], reimport_result["skipped"]) == (0, task_count)
    assert transfer.get_tasks(board) == before


def test_single_backlog_md_file_matches_task_imported_from_its_directory(board, transfer):
    assert (
        transfer(board, "import", transfer.samples_directory / "backlog/tasks/shop-2 - Products.md")[
            "completed"
        ]
        == 1
    )
    assert transfer(board, "import", transfer.samples_directory / "backlog/tasks")["skipped"] == 1


def test_different_backlog_with_same_ids_is_not_deduplicated(board, transfer):
    for description in ("A shop", "A game"):
        task = {"id": 1, "title": "Set up", "description": description, "status": "pending"}
        (transfer.directory / "tasks.json").write_text(json.dumps({"tasks": [task]}))
        assert transfer(board, "import", transfer.directory)["created"] == 1


def test_reworded_task_is_skipped_and_new_task_with_reused_id_is_imported(board, transfer):
    def build_task(id, title, description, **extra_fields):
        return {"id": id, "title": title, "description": description, "status": "pending"} | extra_fields

    def import_tasks(*tasks, options=()):
        (transfer.directory / "tasks.json").write_text(json.dumps({"master": {"tasks": tasks}}))
        result = transfer(board, "import", transfer.directory, *options)
        return result["created"], sum("reworded" in warning for warning in result["warnings"])

    first, subtask = build_task(1, "Set up", "A shop"), build_task(1, "Model", "Its lines")
    duplicate_id_tasks = [build_task(4, "Ship", "By post"), build_task(4, "Ship", "By van")]
    cart = build_task(2, "Cart", "Keep it", subtasks=[subtask])
    assert import_tasks(first, cart, build_task(3, "Pay", "By card"), *duplicate_id_tasks) == (6, 0)
    cart |= {
        "description": "Keep it for a week",
        "subtasks": [subtask, build_task(2, "View", "", dependencies=[1])],
    }
    updated_tasks = (first, cart, build_task(3, "Take payment", "By card"), *duplicate_id_tasks)
    assert import_tasks(*updated_tasks, options=["--dry-run"]) == import_tasks(*updated_tasks) == (1, 2)
    view = transfer.get_tasks(board)["View"]
    assert (view["story_id"], view["after"]) == (2, [3])
    assert import_tasks(first, cart, build_task(3, "Refunds", "In full")) == (1, 0)
    assert import_tasks(build_task(1, "Set up", "A game"), build_task(2, "Cart", "On rails")) == (2, 0)


def test_renamed_backlog_md_project_is_deduplicated_and_different_project_is_not(board, transfer):
    (tasks_directory := transfer.directory / "backlog/tasks").mkdir(parents=True)
    for name, day, expected_created_count in [("Shop", 1, 1), ("Store", 1, 0), ("Game", 2, 1)]:
        (tasks_directory.parent / "config.yml").write_text(f"project_name: {name}")
        fields = f"id: task-1\ntitle: Set up\nstatus: To Do\ncreated_date: 2026-08-0{day} 07:26"
        (tasks_directory / "task-1 - Set-up.md").write_text(f"---\n{fields}\n---\n")
        result = transfer(board, "import", transfer.directory)
        assert (result["created"], result["warnings"]) == (expected_created_count, [])


def test_import_accepts_bom_and_crlf_and_rejects_utf_16(board, transfer):
    path, issues = (
        transfer.directory / "saved",
        (transfer.samples_directory / "issues.jsonl").read_text("utf-8"),
    )
    path.write_text(issues, "utf-16")
    assert "Save it as UTF-8" in transfer.run(board, "import", path)[1]
    path.write_text(issues, "utf-8-sig", newline="\r\n")
    assert transfer(board, "import", path)["warnings"] == []
    assert "Card form for the café" in transfer.get_tasks(board)


def test_unrecognized_input_is_rejected_and_imports_nothing(board, transfer):
    for content, expected_text in [
        (b"", "is not from beads"),
        (b"id,title\n1,Hello\n", "is not from beads"),
        (b'{"version": "2.0.0", "tasks": [{"label": "build", "command": "make"}]}', "is not from beads"),
        (b"---\ntitle: A blog post\n---\nHello", "is not from beads"),
        (b"[" * 100_000, "is nested too deeply"),
        (b'{\n"master": {"tasks": [', "is not valid JSON, at line 2"),
        (b"\x89PNG\r\n\x1a\n\xff", "is not text"),
        (b'{"format": "crewboard", "version": 3, "tasks": []}', "Upgrade Crewboard"),
    ]:
        (transfer.directory / "file").write_bytes(content)
        status, output = transfer.run(board, "import", transfer.directory / "file")
        assert status == 2 and expected_text in output and "Nothing was imported" in output, output
    assert "several backlogs" in transfer.run(board, "import", transfer.samples_directory)[1]
    (transfer.directory / ".beads").mkdir()
    assert "bd export" in transfer.run(board, "import", transfer.directory)[1]
    assert transfer.get_tasks(board) == {}


def test_beads_issue_is_identified_by_id_and_normalized_creation_time(board, transfer):
    for created_at, expected_created_count in [
        ("2026-11-02T10:00:05.25-08:00", 1),
        ("2026-11-02T18:00:05Z", 0),
        ("2026-12-01T09:00:00Z", 1),
    ]:
        path = transfer.write_beads_file(transfer.build_issue("bd-1", created_at=created_at, _type="Issue"))
        assert transfer(board, "import", path)["created"] == expected_created_count
