"""Plans run in queue order and only while the queue is on, and no runnable queue is idle."""

from itertools import combinations

from tests.state_machine.snapshot import CLOSED_STATUSES


def check_queues(step):
    for queue in step.after.queues.values():
        _check_order(step, queue)
        _check_admission(step, queue)
    for plan in step.before.plans.values():
        _check_location(step, plan)
    if step.operation == "queue validate" and step.data and not step.after.paused:
        _check_report(step)
    for event in step.events:
        if event.type == "task:claimed":
            _check_claim(step, step.after.tasks[event.task_id])


def _is_moved(step, plan):
    return step.ok and step.operation in ("queue move", "queue remove") and step.params["plan"] == plan.name


def _check_order(step, queue):
    before, after = (
        [plan.name for plan in snapshot.list_queued_plans(queue.name)]
        for snapshot in (step.before, step.after)
    )
    assert len({plan.position for plan in step.after.list_queued_plans(queue.name)}) == len(after), (
        "Two plans have the same position."
    )
    moved = step.params["plan"] if step.ok and step.operation == "queue move" else None
    unmoved_names = [name for name in before if name in after and name != moved]
    assert [name for name in after if name in unmoved_names] == unmoved_names, (
        f"The queue {queue.name} was reordered."
    )
    for index, plan in enumerate(step.after.list_queued_plans(queue.name)):
        ahead, behind = (
            [name for name in part if name in unmoved_names] for part in (after[:index], after[index + 1 :])
        )
        if plan.name == moved and step.params.get("front"):
            assert not ahead, f"{moved} is not in front."
        elif plan.name == moved and (other := step.params.get("before")):
            assert other not in unmoved_names or behind[:1] == [other], f"{moved} is not just before {other}."
        elif plan.name == moved and (other := step.params.get("after")):
            assert other not in unmoved_names or ahead[-1:] == [other], f"{moved} is not just after {other}."
        elif plan.name not in before and not plan.fixes and not _has_dependents(step.after, plan):
            assert not behind, f"{plan.name} was not appended to the queue."


def _has_dependents(snapshot, plan):
    external_tasks = [task for task in snapshot.list_open_tasks() if task.story_id != plan.id]
    return any(
        plan.id in (other.id, other.story_id)
        for task in external_tasks
        for other in snapshot.list_prerequisites(task)
    )


def _check_report(step):
    for name, report in step.data["queues"].items():
        is_running = any(plan.activated_at for plan in step.after.list_queued_plans(name))
        assert report["runner_active"] == is_running, f"The report has the wrong runner_active for {name}."
        if _is_queue_enabled(step.after, name):
            assert report["runnable"] == is_running, f"The report has the wrong runnable for {name}."


def _check_location(step, plan):
    current_plan, story = step.after.plans[plan.id], step.after.tasks[plan.id]
    if story.status in CLOSED_STATUSES:
        assert current_plan.location != "queue", f"{plan.name} has closed, and is still queued."
    elif plan.location == "queue" and not _is_moved(step, plan):
        assert (current_plan.location, current_plan.queue) == ("queue", plan.queue), (
            f"{plan.name} left its queue unfinished."
        )


def _check_admission(step, queue):
    snapshot = step.after
    plans = [plan for plan in snapshot.list_queued_plans(queue.name) if _has_work(snapshot, plan)]
    active_plans = [plan for plan in snapshot.list_queued_plans(queue.name) if plan.activated_at]
    escalation = snapshot.escalations.get(f"queue:{queue.name}")
    if not _is_queue_enabled(snapshot, queue.name):
        assert not active_plans and not queue.job_id, (
            f"The queue {queue.name} is running although it is off or parked."
        )
        return
    max_active_plans = queue.parallel_run if queue.non_blocking else 1
    assert len(active_plans) <= max_active_plans, f"The queue {queue.name} has too many active plans."
    for plan in active_plans:
        assert not _has_stopped(snapshot, plan), f"{plan.name} is active although it has stopped."
        previous_plan = step.before.plans.get(plan.id)
        # A plan that has started stays active, even if another is moved in front of it.
        if not (previous_plan and previous_plan.activated_at) or snapshot.tasks[plan.id].status == "pending":
            _check_out_of_order_admission(
                step, queue, plan, [other for other in plans if other.position < plan.position]
            )
    if not snapshot.paused:
        assert bool(active_plans) == bool(queue.job_id), f"The run of {queue.name} does not match its plans."
        if plans and not active_plans:
            assert _has_stopped(snapshot, plans[0]) or escalation, (
                f"The queue {queue.name} is idle with no escalation."
            )
        if queue.non_blocking and len(active_plans) < max_active_plans and not escalation:
            for plan in plans:
                others = [other for other in plans if other.position < plan.position or other in active_plans]
                may_wait = _has_stopped(snapshot, plan) or any(
                    _has_conflict(snapshot, plan, other) for other in others
                )
                assert plan in active_plans or may_wait, f"{plan.name} is admissible and was not admitted."
    for first_plan, other in combinations(active_plans, 2):
        has_started = "pending" not in (snapshot.tasks[first_plan.id].status, snapshot.tasks[other.id].status)
        assert has_started or not _has_path_overlap(snapshot, first_plan, other), (
            f"{first_plan.name} and {other.name} overlap."
        )


def _check_out_of_order_admission(step, queue, plan, ahead):
    has_started = step.after.tasks[plan.id].status != "pending"
    for other in ahead:
        # The other plan may have been planned or restarted only after this one had started.
        if has_started and not _has_work(step.before, other):
            continue
        assert queue.non_blocking, f"{plan.name} was admitted before {other.name}."
        assert not _has_conflict(step.after, plan, other), (
            f"{plan.name} was admitted before {other.name}, which it depends on."
        )


def _check_claim(step, task):
    """Check that a claim respects the queue.

    The bot claims in the middle of a step, when a plan may have been active in neither snapshot.
    """
    plan = step.before.plans.get(task.story_id)
    if not (plan and step.before.is_awaiting_admission(task) and step.after.is_awaiting_admission(task)):
        return
    current_plan = step.after.plans[plan.id]
    if current_plan.location == "queue":
        assert _is_queue_enabled(step.after, current_plan.queue), (
            f"#{task.id} was claimed while its queue was off or parked."
        )
        if not step.after.queues[current_plan.queue].non_blocking:
            ahead = [
                other
                for other in step.after.list_queued_plans(current_plan.queue)
                if other.position < current_plan.position
            ]
            passed = [
                other.name
                for other in ahead
                if _has_work(step.before, other) and _has_work(step.after, other)
            ]
            assert not passed, f"#{task.id} was claimed ahead of {passed}."
    else:
        assert step.after.tasks[plan.id].status in CLOSED_STATUSES, f"#{task.id} was claimed from the shelf."


def _is_queue_enabled(snapshot, name):
    escalation = snapshot.escalations.get(f"queue:{name}")
    return snapshot.queues[name].enabled_at and not (escalation and escalation.cause == "parked")


def _list_open_slices(snapshot, plan):
    return [task for task in snapshot.list_story_slices(plan.id) if task.status not in CLOSED_STATUSES]


def _has_work(snapshot, plan):
    return bool(_list_open_slices(snapshot, plan))


def _has_stopped(snapshot, plan):
    """Return whether a slice of `plan` has stopped. An error that the bot will retry does not count."""
    return any(
        task.status in ("blocked", "unmerged") or (task.status == "errored" and not task.expires_at)
        for task in snapshot.list_story_slices(plan.id)
    )


def _has_conflict(snapshot, plan, other):
    other_task_ids = {other.id, *(task.id for task in _list_open_slices(snapshot, other))}
    prerequisite_ids = {
        before.id
        for task in _list_open_slices(snapshot, plan)
        for before in snapshot.list_prerequisites(task)
    }
    return bool(prerequisite_ids & other_task_ids) or _has_path_overlap(snapshot, plan, other)


def _has_path_overlap(snapshot, first_plan, other):
    def get_paths(plan):
        slice_rows = [
            snapshot.slice_rows[task.id]
            for task in _list_open_slices(snapshot, plan)
            if task.id in snapshot.slice_rows
        ]
        written = {path for slice_row in slice_rows for path in (*slice_row.edits, *slice_row.creates)}
        return written, written | {path for slice_row in slice_rows for path in slice_row.reads}

    (first_writes, first_paths), (other_writes, other_paths) = get_paths(first_plan), get_paths(other)
    return snapshot.tasks[first_plan.id].project == snapshot.tasks[other.id].project and bool(
        first_writes & other_paths or other_writes & first_paths
    )
