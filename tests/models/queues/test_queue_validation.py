"""Plan order in queues, and the problems that `queue validate` reports."""

import pytest

from tests.support import plans
from tests.support.repos import Repo


@pytest.fixture
def repo(tmp_path):
    return Repo.create(tmp_path / "app", {"README.md": "", "src/app.py": ""})


@pytest.fixture
def project_board(new_board, repo):
    board = new_board(projects=repo.build_settings())
    board.owner("queue create", queue="docs")
    return board


def test_plans_can_be_moved_and_removed(board):
    for name in "abcd":
        plans.add_plan(board, name)
    board.owner("queue create", queue="Docs")
    for move, expected in [
        ({"plan": "d", "front": True}, "dabc"),
        ({"plan": "d", "after": "b"}, "abdc"),
        ({"plan": "c", "before": "b"}, "acbd"),
        ({"plan": "a", "to": "default"}, "cbda"),
        ({"plan": "b", "to": "docs"}, "cda"),
        ({"plan": "d", "before": "b"}, "ca"),
    ]:
        board.owner("queue move", **move)
        assert "".join(plans.get_queue_order(board)) == expected
    assert plans.get_queue_order(board, "docs") == ["d", "b"]
    for move in [{}, {"front": True, "after": "c"}, {"before": "a"}, {"before": "b", "to": "default"}]:
        assert board.owner.assert_error("queue move", plan="a", **move).code == "INVALID_INPUT"

    assert board.owner("queue remove", plan="d")["location"] == "shelf"
    assert "still contains b" in board.owner.assert_error("queue delete", queue="docs").message
    pooled = board.owner("queue move", plan="b", to="none")
    assert plans.list_claimable_ids(board) == [plans.get_first_slice_id(pooled)]
    board.owner("queue delete", queue="docs")
    board.owner("plan validate", name="d")
    assert plans.get_queue_order(board) == ["c", "a", "d"]


def test_consumer_before_producer_is_order_problem(project_board):
    plans.add_plan(project_board, "api", creates="src/orders.py")
    plans.add_plan(project_board, "client", reads="src/orders.py")
    assert plans.get_queue_report(project_board)["order_problems"] == []
    assert "`queue run default`" in plans.get_queue_report(project_board)["next_action"]

    project_board.owner("queue move", plan="client", front=True)
    queue_report = plans.get_queue_report(project_board)
    assert [
        (problem["type"], problem["plan"], problem["path"]) for problem in queue_report["order_problems"]
    ] == [("later_plan_creates_cited_path", "client", "src/orders.py")]
    assert (queue_report["runnable"], queue_report["front"]["verified"]) == (False, True)
    assert "`queue move client --after api`" in queue_report["next_action"]

    project_board.owner("queue move", plan="api", to="docs")
    assert (
        plans.get_queue_report(project_board)["order_problems"][0]["type"] == "other_queue_creates_cited_path"
    )
    project_board.owner("queue move", plan="client", after="api")
    assert plans.get_queue_report(project_board, "docs")["runnable"]


def test_queues_citing_same_path_produce_warning(project_board):
    plans.add_plan(project_board, "api", edits="src", reads="README.md")
    plans.add_plan(
        project_board, "guide", queue="docs", reads=["src/app.py", "README.md"], creates="guide.md"
    )
    warnings = project_board.owner("queue validate")["cross_queue_warnings"]
    assert [(warning["queues"], warning["path"], warning["written"]) for warning in warnings] == [
        (["default", "docs"], "src/app.py", True),
        (["default", "docs"], "README.md", False),
    ]
    assert "It shares paths with docs" in project_board.owner.request_text("queue run", all=True)


def test_invalid_plan_parks_queue_until_it_verifies(project_board, repo):
    plan = plans.add_plan(project_board, "api", edits="src/app.py")
    repo.commit_files({"src/app.py": None})
    front = plans.get_queue_report(project_board)["front"]
    assert (front["verified"], len(front["verification_errors"])) == (False, 1)
    assert project_board.owner("escalations")["total"] == 0

    project_board.owner("queue run")
    project_board.advance_clock("10m")
    [escalation] = project_board.owner("escalations")["items"]
    assert "Plan api no longer verifies" in escalation["text"]
    assert plans.get_queue_report(project_board)["state"] == "parked"
    assert plans.list_claimable_ids(project_board) == []

    # The bot is not notified of commits, so the self-check detects this one.
    repo.commit_files({"src/app.py": ""})
    project_board.advance_clock("10m")
    assert plans.list_claimable_ids(project_board) == [plans.get_first_slice_id(plan)]
    assert project_board.owner("escalations")["total"] == 0


def test_cycle_through_dependencies_and_queue_order_is_rejected_by_every_operation(board):
    first = plans.add_plan(board, "first")
    second = plans.add_plan(board, "second", after=f"#{plans.get_first_slice_id(first)}")
    third = plans.add_plan(board, "third")
    pool_slice = board.owner("add", title="In the pool", after=plans.get_first_slice_id(third))
    correction = {"name": "fix", "slices": [{"title": "Fix", "after": f"#{second['id']}"}]}
    errors = [
        board.owner.assert_error("queue move", plan="second", front=True),
        board.owner.assert_error("edit", id=plans.get_first_slice_id(first), after=pool_slice["id"]),
        board.owner.assert_error("add", title="More", story=first["id"], after=third["id"]),
        board.owner.assert_error("plan add", file=correction, fixes="first"),
    ]
    assert all("would make a cycle" in error.message for error in errors), errors
    assert plans.get_queue_order(board) == ["first", "second", "third"]


def test_reopening_slice_cannot_create_cycle(board):
    prerequisite = plans.add_plan(board, "prerequisite")
    dependent = plans.add_plan(
        board, "dependent", {"title": "Wait", "after": f"#{prerequisite['id']}"}, {"title": "Stay"}
    )
    board.owner("cancel", id=plans.get_first_slice_id(dependent))
    board.owner("queue move", plan="dependent", front=True)
    error = board.owner.assert_error("reopen", id=plans.get_first_slice_id(dependent))
    assert "would make a cycle" in error.message


def test_repaired_plan_is_queued_before_its_dependents(board):
    plans.add_plan(board, "first")
    broken = plans.add_plan(
        board, "broken", {"title": "Make", "creates": "a"}, {"title": "Use", "reads": "a"}
    )
    pool_slice = board.owner("add", title="In the pool", after=plans.get_first_slice_id(broken))
    plans.add_plan(board, "waiting", after=f"#{pool_slice['id']}")
    assert plans.get_queue_order(board) == ["first", "waiting"]
    board.owner("plan edit", name="broken", file={"name": "broken", "slices": ["Make", "Use"]})
    assert plans.get_queue_order(board) == ["first", "broken", "waiting"]


def test_edit_that_blocks_plan_admits_next_plan(board):
    blocked_plan, second, third = (plans.add_plan(board, name) for name in ("blocked", "second", "third"))
    board.owner("queue run", non_blocking=True)
    plans.block_slice(board, board.add_agent("coder"), plans.get_first_slice_id(blocked_plan))
    board.owner("edit", id=plans.get_first_slice_id(second), after=blocked_plan["id"])
    assert plans.list_claimable_ids(board) == [plans.get_first_slice_id(third)]
