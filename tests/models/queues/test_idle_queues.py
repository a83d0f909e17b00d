"""A queue neither idles while it has runnable work, nor bypasses a pending decision."""

import pytest

from tests.support import plans
from tests.support.plans import get_first_slice_id


@pytest.mark.parametrize("dependency_field", ["after", "reads"])
def test_active_plan_yields_to_front_plan_it_now_depends_on(board, dependency_field):
    worker = board.add_agent("coder")
    active_plan = plans.add_plan(board, "a", "One", "Two")
    prerequisite_id = get_first_slice_id(plans.add_plan(board, "b", creates=["x.py"]))
    board.owner("queue run")
    plans.finish_slice(board, worker, get_first_slice_id(active_plan))
    board.owner("queue move", plan="b", front=True)
    second_slice = {
        "title": "Two",
        dependency_field: f"#{prerequisite_id}" if dependency_field == "after" else "x.py",
    }
    board.owner("plan edit", name="a", file={"name": "a", "slices": ["One", second_slice]})
    assert plans.list_claimable_ids(board) == [prerequisite_id]
    plans.finish_slice(board, worker, prerequisite_id)
    assert plans.list_claimable_ids(board) == [active_plan["slices"][1]["id"]]


def test_escalation_survives_run_all_and_answer_starts_disabled_queue(board):
    board.owner("queue create", queue="docs")
    parked_id = get_first_slice_id(plans.add_plan(board, "a"))
    independent_id = get_first_slice_id(plans.add_plan(board, "b", queue="docs"))
    escalation = board.owner("escalate", queue="default", text="May we drop the table?")
    runs = board.owner("queue run", all=True)["runs"]
    assert [(run["state"], bool(run["job_id"])) for run in runs] == [("parked", False), ("running", True)]
    assert plans.list_claimable_ids(board) == [independent_id]
    board.owner("answer", id=escalation["id"], text="Go on")
    assert plans.list_claimable_ids(board) == [parked_id, independent_id]
