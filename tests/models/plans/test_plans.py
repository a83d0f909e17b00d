"""Adding, validating, editing and showing plans."""

import pytest

from tests.support import plans
from tests.support.repos import Repo

SCHEMA = {"key": "schema", "title": "Add the table", "creates": "src/orders.py"}
CLIENT = {"key": "client", "title": "Make the client", "after": "schema", "reads": "src/orders.py"}


@pytest.fixture
def repo(tmp_path):
    return Repo.create(tmp_path / "app", {"README.md": "", "src/app.py": ""})


@pytest.fixture
def project_board(new_board, repo):
    return new_board(projects=repo.build_settings())


def edit_plan(board, name, *slices):
    return board.owner("plan edit", name=name, file={"name": name, "slices": list(slices)})


def test_verified_plan_joins_default_queue_and_is_not_claimable(project_board):
    plan = plans.add_plan(project_board, "api", SCHEMA, CLIENT | {"edits": ["src", "README.md"]})
    assert (plan["verified"], plan["queue"], plan["project"]) == (True, "default", "app")
    assert [(task["key"], task["after"], task["stage"]) for task in plan["slices"]] == [
        ("schema", [], 1),
        ("client", ["schema"], 2),
    ]
    added_slice = project_board.owner("add", title="Added by hand", story=plan["id"])
    assert plans.list_claimable_ids(project_board) == []
    assert "held back by its plan" in project_board.owner.request_text("show", id=added_slice["id"])
    assert project_board.owner.assert_error("claim").code == "NOT_CLAIMABLE"
    error = project_board.owner.assert_error("claim", id=added_slice["id"])
    assert "waits in the queue default" in error.message
    assert "queue run default" in error.hint


def test_missing_path_shelves_plan_until_path_exists(project_board, repo):
    plan = plans.add_plan(project_board, "api", key="client", edits="src/missing.py")
    assert (plan["verified"], plan["queue"]) == (False, None)
    assert plan["verification_errors"] == [
        "Slice client, edits: “src/missing.py” does not exist in app, and no slice creates it."
    ]
    assert "shelved" in project_board.owner.assert_error("claim", id=plans.get_first_slice_id(plan)).message
    assert "does not verify" in project_board.owner.assert_error("queue move", plan="api", front=True).message
    repo.commit_files({"src/missing.py": ""})
    assert project_board.owner("plan validate", name="api")["queue"] == "default"


def test_cited_path_must_be_created_by_prerequisite_slice(project_board):
    plan = plans.add_plan(project_board, "api", SCHEMA, CLIENT | {"after": []})
    assert "created by the slice schema, which is not in its after" in plan["verification_errors"][0]
    middle = {"key": "middle", "title": "In between", "after": "schema"}
    assert edit_plan(project_board, "api", SCHEMA, middle, CLIENT | {"after": "middle"})["queue"] == "default"


def test_created_directory_covers_its_contents(project_board):
    plans.add_plan(project_board, "first", creates=["gen", "lib/one.py"])
    assert plans.add_plan(project_board, "second", reads=["gen/client.py", "lib"])["verified"]
    assert not plans.add_plan(project_board, "third", reads="generated")["verified"]


@pytest.mark.parametrize(
    ("slices", "expected_text"),
    [
        (
            [SCHEMA, CLIENT | {"after": "shcema"}],
            "Slice client: Bad after: no slice has the key “shcema”. Did you",
        ),
        ([CLIENT | {"after": "#99"}], "Slice client: There is no task 99"),
        ([SCHEMA | {"run": "make"}], "Slice schema: The slice's commands have nowhere to run"),
        ([SCHEMA | {"run": "make", "cwd": "src"}], "Slice schema: Bad cwd"),
    ],
)
def test_rejected_plan_stores_nothing(board, slices, expected_text):
    error = board.owner.assert_error("plan add", file={"name": "api", "slices": slices})
    assert expected_text in error.message
    assert board.owner("list", all=True)["total"] == board.owner("plan list", all=True)["total"] == 0


def test_unusable_repository_error_names_cause(new_board, tmp_path, repo):
    projects = {
        "bare": {"repo": str(Repo.create(tmp_path / "bare").path)},
        "wrong-branch": {"repo": str(repo.path), "branch": "develop"},
    }
    board = new_board(projects=projects)
    for project, expected_text in [
        ("bare", "no commits"),
        ("wrong-branch", "no branch “develop”"),
        ("other", "no project"),
    ]:
        error = board.owner.assert_error("plan add", file=f"name: a\nproject: {project}\nslices: A")
        assert expected_text in error.message


def test_plan_names_are_unique_and_only_orchestrators_add_plans(board):
    plans.add_plan(board, "api")
    assert board.owner.assert_error("plan add", file="name: API\nslices: A").code == "CONFLICT"
    assert "Did you mean api?" in board.owner.assert_error("plan show", name="apo").message
    error = board.owner.assert_error("plan add", file="name: b\nslices: A", queue="dosc")
    assert error.code == "QUEUE_NOT_FOUND"
    worker = board.add_member("wen")
    assert worker.assert_error("plan add", file="name: b\nslices: A").code == "FORBIDDEN"
    assert worker.assert_error("story", title="Jump the queue", queue="default").code == "FORBIDDEN"
    assert worker("plan show", name="api")["name"] == "api"


def test_edit_keeps_evidence_and_restarts_only_changed_slices(board):
    worker = board.add_member("wen")
    a, b, c, d = ({"key": key, "title": key.upper()} for key in "abcd")
    ids = [task["id"] for task in plans.add_plan(board, "api", a, b, c, d, queue="none")["slices"]]
    plans.finish_slice(board, worker, ids[0])
    plans.block_slice(board, worker, ids[1])
    plans.block_slice(board, worker, ids[2])
    worker("claim", id=ids[3])
    worker("report", id=ids[3], evidence="Half of it")

    edited = edit_plan(board, "api", b | {"plan": "Go left"}, c, {"title": "New", "after": "a"})

    statuses = ["completed", "in_progress", "blocked", "cancelled", "pending"]
    assert [task["status"] for task in edited["slices"]] == statuses
    assert [task["last_attempt"]["evidence"] for task in edited["slices"][:4:3]] == [
        "It works",
        "Half of it",
    ]
    changed = {"name": "api", "slices": [a | {"title": "Other work"}]}
    error = board.owner.assert_error("plan edit", name="api", file=changed)
    assert "Slice a: Task 2 is completed" in error.message
    assert "not api" in board.owner.assert_error("plan edit", name="api", file="name: b\nslices: A").message


def test_edit_can_reverse_dependency_between_slices(board):
    a, b = {"key": "a", "title": "A"}, {"key": "b", "title": "B"}
    plans.add_plan(board, "api", a, b | {"after": "a"})
    assert [task["after"] for task in edit_plan(board, "api", a | {"after": "b"}, b)["slices"]] == [["b"], []]


def test_landed_plan_rejoins_queue_when_slice_is_added(board):
    plan = plans.add_plan(board, "api", "One")
    board.owner("queue run")
    plans.finish_slice(board, board.add_member("wen"), plans.get_first_slice_id(plan))
    board.owner("queue pause")
    assert edit_plan(board, "api", "One", "Two")["queue"] == "default"
    assert plans.list_claimable_ids(board) == []


def test_commands_without_project_run_in_directory_of_plan_add(board, tmp_path):
    text = "name: a\nslices:\n- {title: Touch, run: touch done}\n"
    board.owner.run_cli("plan", "add", "-", stdin=text, cwd=tmp_path)
    board.owner.run_cli("plan", "edit", "a", "-", stdin=text, cwd="/")
    run = board.owner.run_cli("queue", "run", "--quiet").stdout.strip()
    assert board.owner.run_cli_json("job", "wait", run)["data"]["status"] == "completed"
    assert "Plan a has landed." in board.owner.run_cli("job", "logs", run).stdout
    assert (tmp_path / "done").exists()


def test_cli_reads_file_or_stdin_and_renders_dependency_order(board, tmp_path):
    text = "name: api\nslices:\n- {key: a, title: First}\n- {title: Left, after: a}\n- {title: Right, after: a}\n"
    (tmp_path / "plan.yaml").write_text(text.replace("\n", "\r\n"), encoding="utf-8-sig")
    added = board.owner.run_cli("plan", "add", "plan.yaml", cwd=tmp_path)
    assert ("\n⚪ #2 First [a] · pending\n↓\n┌ ⚪ #3 Left · pending\n└ ⚪ #4 Right · pending") in added.stdout
    extra_slices = "- {title: Next, after: left}\n- {title: Last, after: next}\n"
    edited = board.owner.run_cli("plan", "edit", "api", "-", stdin=text + extra_slices)
    assert "Right · pending\n↳ ⚪ #5 Next · after left · pending\n↳ ⚪ #6 Last · pending" in edited.stdout

    (tmp_path / "utf16.yaml").write_text(text, encoding="utf-16")
    for name, expected_text in [
        ("utf16.yaml", "UTF-8"),
        ("missing.yaml", "No such file"),
        ("/dev/zero", "1 MiB"),
    ]:
        result = board.owner.run_cli("plan", "add", name, cwd=tmp_path)
        assert (result.returncode != 0, expected_text in result.stderr) == (True, True), result.stderr


def test_plan_project_changes_only_together_with_slices(new_board, tmp_path):
    board = new_board(projects=Repo.create(tmp_path / "app", {"a": ""}).build_settings())
    plan = {"name": "api", "project": "none", "slices": ["One"]}
    board.owner("plan add", file=plan)
    assert "plan edit 1 FILE" in board.owner.assert_error("edit", id=1, project="app").hint
    board.owner("plan edit", name="1", file=plan | {"project": "app"})
    assert [board.owner("show", id=task_id)["project"] for task_id in (1, 2)] == ["app", "app"]
