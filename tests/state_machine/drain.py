"""Shows that nothing is stuck, by finishing every open task using only the actions that the board offers.

Nothing is cancelled, and nothing is retried unless an escalation requests it.
"""

from tests.state_machine.actions.plans import build_plan_file
from tests.state_machine.oracle.responses import list_claimable_slices
from tests.state_machine.sequences import remove_blockers
from tests.state_machine.snapshot import CLOSED_STATUSES

_MAX_ITERATIONS = 100
_ANSWERS_BY_CAUSE = {"budget": "Allow as much again", "unplanned": "Make it one slice"}


def drain_board(simulation):
    simulation.is_valid_only = True
    # These two members have held no task, so separation of duties restricts neither.
    for name, role in [("finisher", "worker"), ("approver", "orchestrator")]:
        simulation.call_operation("owner", "member add", name=name, role=role)
    for agent in simulation.board.settings.agents:
        simulation.call_operation("approver", "resume" if agent == "planner" else "pause", agent=agent)
    simulation.environment.clean_checkout()
    remove_blockers(simulation)
    for recurrence in simulation.snapshot.recurrences:
        simulation.call_operation("approver", "recurring stop", id=f"r{recurrence.id}")
    for _ in range(_MAX_ITERATIONS):
        if not simulation.snapshot.list_open_tasks():
            return simulation.check_main_branch()
        actions = (_advance_open_tasks, _answer_escalations, _unblock_queues, _advance_clock)
        if not any(_has_action_progressed(simulation, action) for action in actions):
            break
    raise AssertionError(f"No available action advances these tasks: {simulation.snapshot.list_open_tasks()}")


def _has_action_progressed(simulation, action):
    before = simulation.snapshot
    action(simulation)
    return bool(
        {"tasks", "plans", "slice_rows", "escalations"} & set(before.list_differences(simulation.snapshot))
    )


def _advance_open_tasks(simulation):
    for task_id in [task.id for task in simulation.snapshot.list_open_tasks()]:
        for _ in range(4):
            if not _advance_task(simulation, simulation.snapshot.tasks[task_id]):
                break


def _advance_task(simulation, task):
    if task.status == "proposed":
        return simulation.call_operation("approver", "accept", id=task.id).ok
    if task.kind == "story":
        needs_split = not (
            task.slices_total or task.pending_action or f"task:{task.id}" in simulation.snapshot.escalations
        )
        return (
            task.status == "pending"
            and needs_split
            and simulation.call_operation("approver", "split", id=task.id).ok
        )
    if task.status == "pending" and task.reserved_for not in (None, "finisher"):
        return simulation.call_operation("approver", "assign", id=task.id, name="finisher").ok
    if task.status == "pending" and task in list_claimable_slices(simulation.snapshot, "finisher"):
        return simulation.call_operation("finisher", "claim", id=task.id).ok
    if task.status == "in_progress" and task.assignee != "finisher":
        return simulation.call_operation(
            "approver", "unclaim", id=task.id, reason="The test is draining the board"
        ).ok
    if task.status == "in_progress":
        commit = simulation.environment.create_work(task, "good")
        return simulation.call_operation("finisher", "report", id=task.id, evidence="Done", commit=commit).ok
    return (
        task.status == "review"
        and simulation.call_operation("approver", "verify", id=task.id, approve=True).ok
    )


def _answer_escalations(simulation):
    for subject in list(simulation.snapshot.escalations):
        escalation = simulation.snapshot.escalations.get(subject)
        if escalation and escalation.cause not in ("unrunnable", "untaken"):
            default_answer = (
                "Left" if escalation.cause == "question" else next(iter(escalation.options), "Noted")
            )
            simulation.call_operation(
                "approver",
                "answer",
                id=f"e{escalation.id}",
                text=_ANSWERS_BY_CAUSE.get(escalation.cause, default_answer),
            )


def _unblock_queues(simulation):
    """Follow the hints that a rejected claim and a queue report give to an orchestrator."""
    for name, queue in simulation.snapshot.queues.items():
        if simulation.snapshot.list_queued_plans(name) and not queue.enabled_at:
            simulation.call_operation("approver", "queue run", queue=name)
    for plan in list(simulation.snapshot.plans.values()):
        if simulation.snapshot.tasks[plan.id].status in CLOSED_STATUSES:
            continue
        if plan.location == "shelf":
            simulation.call_operation("approver", "plan validate", name=plan.name)
        escalation = simulation.snapshot.escalations.get(f"queue:{plan.queue}")
        is_named = escalation and escalation.cause == "unrunnable" and f"Plan {plan.name} " in escalation.text
        if is_named or simulation.snapshot.plans[plan.id].location == "shelf":
            edit_step = simulation.call_operation(
                "approver",
                "plan edit",
                name=plan.name,
                file=build_plan_file(simulation, plan, with_paths=False),
            )
            if "would make a cycle" in edit_step.response_text:
                for other in simulation.snapshot.list_queued_plans(plan.queue):
                    simulation.call_operation("approver", "queue move", plan=other.name, to="none")


def _advance_clock(simulation):
    """Advance past the retry delay after an infrastructure error, and past the agent budget window."""
    simulation.advance_clock("25h")
