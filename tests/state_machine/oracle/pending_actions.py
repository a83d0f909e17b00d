"""Checks that a task's `pending_action` is one that its kind and status allow."""

from tests.state_machine.snapshot import STOPPED_STATUSES

_ALLOWED_ACTIONS = {
    ("story", "pending"): {"plan"},
    ("slice", "in_progress"): {"baseline", "run", "compete"},
    ("slice", "review"): {"prove", "review"},
    ("slice", "landing"): {"land"},
    # The planner writes a correction for a stopped slice.
    **{("slice", status): {"plan"} for status in STOPPED_STATUSES},
}


def check_pending_actions(snapshot):
    for task in snapshot.tasks.values():
        if task.pending_action:
            assert task.pending_action in _ALLOWED_ACTIONS.get((task.kind, task.status), ()), (
                f"The {task.kind} #{task.id} has status {task.status} and pending_action {task.pending_action}."
            )
