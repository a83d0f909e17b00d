"""Liveness: each open slice is claimable, depends on one that is, has a deadline, or is escalated."""

from datetime import timedelta
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from tests.state_machine.oracle.roles import COMPETITION
from tests.state_machine.snapshot import CLOSED_STATUSES, STOPPED_STATUSES

# The sweep runs every ten minutes.
_SWEEP_INTERVAL = timedelta(minutes=10, seconds=1)


def check_liveness(step, time, settings):
    snapshot = step.after
    for task in snapshot.list_slices():
        open_attempts = [attempt for attempt in snapshot.attempts.get(task.id, ()) if not attempt.ended_at]
        if task.status in ("proposed", "pending", "landing", "unmerged", *CLOSED_STATUSES):
            assert not open_attempts, f"#{task.id} is {task.status}, with an attempt still open."
        elif task.status in ("in_progress", "review") and task.assignee != COMPETITION:
            assert len(open_attempts) == 1, f"#{task.id} has {len(open_attempts)} open attempts."
        prerequisite_count = sum(other.status != "completed" for other in snapshot.list_prerequisites(task))
        assert task.waiting_on == prerequisite_count, (
            f"#{task.id} waits for {prerequisite_count} tasks, not {task.waiting_on}."
        )
        assert task.status in CLOSED_STATUSES or _can_make_progress(snapshot, task, settings), (
            f"#{task.id} is stuck: {task}"
        )
        if step.operation == "advance clock" and task.expires_at:
            assert task.expires_at > time - _SWEEP_INTERVAL, (
                f"#{task.id} expired at {task.expires_at}, and the sweep did not handle it."
            )
    for escalation in snapshot.escalations.values():
        if task := snapshot.tasks.get(escalation.task_id):
            allowed_statuses = {"review": ["review"], "unplanned": ["pending"]}.get(
                escalation.cause, STOPPED_STATUSES
            )
            assert task.status in allowed_statuses, (
                f"e{escalation.id} is open although #{task.id} is {task.status}."
            )
    for job in snapshot.jobs.values():
        if job.task_id and job.status in ("pending", "running") and not job.stop_requested_by:
            assert snapshot.tasks[job.task_id].status != "cancelled", (
                f"j{job.id} is active although its slice is cancelled."
            )
    _assert_no_cycles(snapshot)


def _can_make_progress(snapshot, task, settings):
    if task.pending_action not in (None, "plan", "review"):
        return snapshot.paused or _has_active_job(snapshot, task)
    match task.status:
        case "proposed":
            return True
        case "pending" if any(other.status == "cancelled" for other in snapshot.list_prerequisites(task)):
            return False
        case "pending" if task.run and snapshot.is_ready(task):
            running_command_count = sum(other.pending_action == "run" for other in snapshot.list_slices())
            return snapshot.paused or running_command_count >= settings.budget.commands_at_once
        case "pending":
            return not task.reserved_for or (task.expires_at and task.reserved_for in snapshot.members)
        case "in_progress":
            return task.expires_at and task.assignee in snapshot.members
        case "review":
            return task.expires_at
        case "errored" if task.expires_at:
            return True
        case "blocked" | "errored" | "unmerged":
            return f"task:{task.id}" in snapshot.escalations or _has_pending_correction(snapshot, task)
    return False


def _has_active_job(snapshot, task):
    """Return whether a job of `task`, or of a landing ahead of it, is blocked at the barrier."""
    if task.assignee == COMPETITION:
        return True
    landing_task_ids = (
        [other.id for other in snapshot.list_slices("landing")] if task.status == "landing" else []
    )
    jobs = [job for job in snapshot.jobs.values() if job.status in ("pending", "running")]
    return any(job.task_id in (task.id, *landing_task_ids) for job in jobs)


def _has_pending_correction(snapshot, task):
    corrections = [
        plan for plan in snapshot.plans.values() if plan.fixes == task.id and plan.location != "shelf"
    ]
    return task.pending_action == "plan" or any(
        snapshot.tasks[plan.id].status not in CLOSED_STATUSES for plan in corrections
    )


def _assert_no_cycles(snapshot):
    graph = TopologicalSorter()
    for task in snapshot.list_slices():
        if task.status not in CLOSED_STATUSES:
            graph.add(task.id, *(other.id for other in snapshot.list_prerequisites(task)))
            if task.story_id:
                graph.add(task.story_id, task.id)
                graph.add(task.id, f"admission of {task.story_id}")
    for name in snapshot.queues:
        for ahead, plan in pairwise(snapshot.list_queued_plans(name)):
            graph.add(f"admission of {plan.id}", ahead.id)
            graph.add(plan.id, f"admission of {plan.id}")
    try:
        graph.prepare()
    except CycleError as error:
        raise AssertionError(f"Dependency cycle: {error.args[1]}") from None
