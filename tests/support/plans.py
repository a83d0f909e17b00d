"""Helpers for plans and queues."""

from tests.support.wait_utils import wait_until


def add_plan(board, name, *slices, project=None, queue=None, fixes=None, **fields):
    """Add a plan. Without `slices`, `fields` describe its only slice."""
    plan = {"name": name, "project": project, "slices": list(slices) or [{"title": f"Do {name}", **fields}]}
    return board.owner("plan add", file=plan, queue=queue, fixes=fixes)


def get_first_slice_id(plan):
    return plan["slices"][0]["id"]


def get_queue_order(board, queue="default"):
    queue_item = next(item for item in board.owner("queue list")["items"] if item["name"] == queue)
    return [plan["name"] for plan in queue_item["plans"]]


def get_queue_report(board, queue="default"):
    board.wait_until_idle()
    return board.owner("queue validate", queue=queue)["queues"][queue]


def list_claimable_ids(board):
    board.wait_until_idle()
    return [task["id"] for task in board.owner("list", claimable=True)["items"]]


def finish_slice(board, worker, task_id):
    """Claim, report and approve a slice that has no project."""
    if board.owner("show", id=task_id)["status"] == "pending":
        worker("claim", id=task_id)
    worker("report", id=task_id, evidence="It works")
    board.owner("verify", id=task_id, approve=True)
    board.wait_until_idle()


def block_slice(board, worker, task_id, question="Which way?"):
    """Block a slice with `question`, and return the escalation."""
    worker("claim", id=task_id)
    worker("ask", id=task_id, question=question)
    board.wait_until_idle()
    return board.owner("show", id=task_id)["escalation"]


def wait_for_slice_status(board, task_id, status):
    wait_until(lambda: board.owner("show", id=task_id)["status"] == status, f"task {task_id} to be {status}")
    board.wait_until_idle()
