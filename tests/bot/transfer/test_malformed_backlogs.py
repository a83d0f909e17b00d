import json
import random

from crewboard.bot.transfer import format_detection, normalizer
from crewboard.models.transfer.schema import ImportedTask


def get_warned_ids(result):
    return {warning.partition(":")[0] for warning in result["warnings"]}


def test_every_task_is_imported_and_each_warning_names_its_id(board, transfer):
    build_issue = transfer.build_issue
    path = transfer.write_beads_file(
        build_issue("x-1"),
        build_issue("x-1", title="Twin"),
        build_issue("x-2", "x-404", "x-1"),
        build_issue("x-3", status="pondering"),
        build_issue("x-4", title=None, description="Only a body"),
        "<<<<<<< HEAD",
        {"title": "No id"},
        build_issue("x-5", parent="x-404"),
        build_issue("x-6", "x-6", priority="whenever", created_at="01/02/2026", notes="\x00\ud800"),
    )
    result = transfer(board, "import", path)
    assert get_warned_ids(result) == {"x-1", "x-2", "x-3", "x-4", "line 6", "line 7", "x-5", "x-6"}
    tasks = transfer.get_tasks(board)
    assert list(tasks) == ["x-1", "Twin", "x-2", "x-3", "Only a body", "No id", "x-5", "x-6"]
    assert {task["status"] for task in tasks.values()} == {"proposed"}
    assert tasks["x-2"]["after"] == [tasks["x-1"]["id"]]
    assert transfer(board, "import", path)["created"] == 0


def test_deep_nesting_is_flattened_into_dependencies_within_story(board, transfer):
    build_issue = transfer.build_issue
    path = transfer.write_beads_file(
        build_issue("leaf", parent="mid"),
        build_issue("mid", "first", parent="top"),
        build_issue("top"),
        build_issue("first"),
    )
    assert get_warned_ids(transfer(board, "import", path)) == {"leaf"}
    top, leaf, mid, first = transfer.get_tasks(board).values()
    assert (top["kind"], leaf["story_id"], mid["story_id"]) == ("story", top["id"], top["id"])
    assert (leaf["after"], mid["after"]) == ([first["id"]], [leaf["id"], first["id"]])


def test_open_tasks_are_never_imported_as_completed(board, transfer):
    build_issue = transfer.build_issue
    path = transfer.write_beads_file(
        build_issue("open"),
        build_issue("a", parent="open", status="closed"),
        build_issue("shut", status="closed"),
        build_issue("b", parent="shut"),
    )
    assert get_warned_ids(transfer(board, "import", path)) == {"open", "shut"}
    open_titles = {title for title, task in transfer.get_tasks(board).items() if task["status"] == "proposed"}
    assert open_titles == {"open", "Finish: open", "shut", "b"}


def test_text_over_limit_overflows_without_truncation(board, transfer):
    comments = [{"author": "coder", "text": f"{number} {'é' * 30_000}"} for number in range(40)]
    path = transfer.write_beads_file(
        transfer.build_issue("x-1", title="T" * 400, description="d" * 70_000 + " end", comments=comments)
    )
    for _ in range(2):
        transfer(board, "import", path)
        (task,) = transfer.get_tasks(board).values()
        overflow, *other_comments = (comment["text"] for comment in task["comments"])
        assert task["plan"] + overflow.partition("\n")[2] == f"{'T' * 400}\n\n{'d' * 70_000} end"
        assert board.owner("list", search="39")["total"] == board.owner("list", search="end")["total"] == 1
        assert other_comments == [comment["text"] for comment in comments]


def test_random_dependency_graph_can_be_fully_completed(board, transfer):
    rng, ids = random.Random(3), [f"x-{number}" for number in range(40)]
    issues = [
        transfer.build_issue(id, *rng.sample(ids, 2), parent=rng.choice([*ids, *[None] * 30])) for id in ids
    ]
    result = transfer(board, "import", transfer.write_beads_file(*issues))
    assert result["created"] == 40 and any("cycle" in warning for warning in result["warnings"])
    assert not any(warning.startswith("#") for warning in result["warnings"])
    board.owner("admit")
    coder = board.add_agent("coder")
    while board.owner("board")["claimable"]:
        task = coder("claim")["id"]
        coder("report", id=task, evidence="Done")
        board.owner("verify", id=task, approve=True)
    assert board.owner("list")["total"] == 0


def test_no_field_value_drops_task_or_fails_validation(board, transfer):
    edge_values = [
        None,
        "",
        " ",
        0,
        1.5,
        True,
        [],
        {},
        [None],
        [[]],
        [{}],
        {"a": 1},
        "\x00",
        "\ufeff",
        "@",
        "9" * 400,
    ]
    transfer(board, "import", transfer.samples_directory / "issues.jsonl")
    bead = json.loads((transfer.samples_directory / "issues.jsonl").read_text("utf-8").splitlines()[2])
    taskmaster_task = json.loads((transfer.samples_directory / "tasks.json").read_text("utf-8"))["master"][
        "tasks"
    ][1]
    for task, build_document in [
        ({name: value for name, value in bead.items() if name != "_type"}, lambda tasks: tasks),
        (taskmaster_task, lambda tasks: {"tasks": tasks}),
        (
            transfer.get_tasks(board)[bead["title"]],
            lambda tasks: {"format": "crewboard", "version": 1, "tasks": tasks},
        ),
    ]:
        tasks = [task | {name: value} for name in task for value in edge_values]
        (transfer.directory / "odd.json").write_text(json.dumps(build_document(tasks)))
        backlog = format_detection.read_backlog(transfer.directory / "odd.json")
        imported_tasks = [
            ImportedTask(**record)
            for record in normalizer.iter_task_records(backlog, normalizer.normalize_structure(backlog))
        ]
        assert (
            len({imported_task.key for imported_task in imported_tasks}) == len(imported_tasks) >= len(tasks)
        )


def test_task_with_invalid_yaml_front_matter_is_imported(board, transfer):
    (tasks_directory := transfer.directory / "backlog/tasks").mkdir(parents=True)
    (tasks_directory / "task-1 - A.md").write_text(
        "---\nid: task-1\ntitle: Fix: the [login\nstatus: Done\n---\nBody"
    )
    (tasks_directory / "task-2 - Bare-one.md").write_text("Just text")
    (tasks_directory / "task-3 - C.md").write_text(
        "---\nid: 3\ntitle: !!python/object/apply:os.getpid []\ndependencies: [1]\n---\n"
    )
    assert get_warned_ids(transfer(board, "import", transfer.directory)) == {"TASK-1", "TASK-2", "TASK-3"}
    actual = [
        (title, task["status"], task["plan"], task["after"])
        for title, task in transfer.get_tasks(board).items()
    ]
    assert actual == [
        ("Fix: the [login", "completed", "Body", []),
        ("Bare one", "proposed", "Just text", []),
        ("C", "proposed", "", [1]),
    ]


def test_task_identity_is_independent_of_import_path(board, transfer):
    root = transfer.samples_directory / "backlog"
    assert transfer(board, "import", root)["created"] > 0
    for path in [*root.rglob("*.md"), *filter(lambda path: path.is_dir(), root.rglob("*"))]:
        assert (path, transfer(board, "import", path)["created"]) == (path, 0)


def test_front_matter_text_is_preserved_and_skipped_files_are_reported(board, transfer):
    (tasks_directory := transfer.directory / "backlog/tasks").mkdir(parents=True)
    (tasks_directory / "task-1 - A.md").write_text(
        "---\nid: task-1\ntitle: >-\n  Ask ops, @coder and\n  others\nstatus: To Do\n"
        "description: Soon, @coder\nassignee: [@coder]\n---\n"
    )
    (tasks_directory / "task-2 - B.md").symlink_to(tasks_directory / "task-1 - A.md")
    (tasks_directory / "later").mkdir()
    (tasks_directory / "later/task-3 - C.md").write_text("Text")
    assert get_warned_ids(transfer(board, "import", transfer.directory)) == {"task-2 - B.md", "task-3 - C.md"}
    plan = transfer.get_tasks(board)["Ask ops, @coder and others"]["plan"]
    assert plan.startswith("Soon, @coder\n") and plan.endswith("Assignee: @coder")


def test_taskmaster_tags_beside_untagged_tasks_are_imported_or_reported(board, transfer):
    old, new, odd = ({"id": 1, "title": title, "status": "pending"} for title in ("Old", "New", "Odd"))
    document = {"tasks": [old], "metadata": {"version": 1}, "next": {"tasks": [new]}, "odd": {"todo": [odd]}}
    (path := transfer.directory / "tasks.json").write_text(json.dumps(document))
    assert get_warned_ids(transfer(board, "import", path)) == {"odd"}
    assert list(transfer.get_tasks(board)) == ["Old", "New"]


def test_comment_with_unexpected_schema_keeps_its_text(board, transfer):
    transfer(
        board,
        "import",
        transfer.write_beads_file(
            transfer.build_issue("x-1", comments=[{"author": "coder", "body": "Mind the gap"}])
        ),
    )
    assert "Mind the gap" in transfer.get_tasks(board)["x-1"]["comments"][0]["text"]


def test_manually_edited_tasks_keep_text_and_parents(board, transfer):
    (tasks_directory := transfer.directory / "backlog/tasks").mkdir(parents=True)
    for id, fields, body in [
        ("1", "title: Fix bug #12 in the cart", "## Rotate the keys first\n\n## Implementation Plan\n"),
        ("1.1", "title: 'By number #1' # a remark", ""),
        ("2", "title: Lists it\nsubtasks: [task-3]", ""),
        ("3", "title: Listed", ""),
    ]:
        (tasks_directory / f"task-{id} - A.md").write_text(
            f"---\nid: task-{id}\n{fields}\nstatus: To Do\n---\n{body}"
        )
    assert transfer(board, "import", transfer.directory)["warnings"] == []
    assert [(title, task["plan"], task["story_id"]) for title, task in transfer.get_tasks(board).items()] == [
        ("Fix bug #12 in the cart", "## Rotate the keys first", None),
        ("By number #1", "", 1),
        ("Lists it", "", None),
        ("Listed", "", 3),
    ]
