"""Helpers that put a slice in a given state through the public interfaces."""


def add_claimed_slice(worker, title="A slice", **options):
    task = worker.board.owner("add", title=title, **options)
    return worker("claim", id=task["id"])["id"]


def add_reported_slice(worker, title="A slice", **options):
    return worker("report", id=add_claimed_slice(worker, title, **options), evidence="3 passed")["id"]


def complete_slice(worker, task_id):
    worker("claim", id=task_id)
    worker("report", id=task_id, evidence="3 passed")
    return worker.board.owner("verify", id=task_id, approve=True)


def exhaust_attempts(worker, task_id):
    while get_task_status(worker.board, task_id) == "pending":
        worker("claim", id=task_id)
        worker("unclaim", id=task_id, reason="Too big")


def get_task_status(board, task_id):
    return board.owner("show", id=task_id)["status"]


def get_item_ids(page):
    return [item["id"] for item in page["items"]]
