"""Actions on plans and queues."""

from tests.state_machine.actions.registry import register_parameterless_requests, register_request
from tests.state_machine.actions.tasks import generate_checks
from tests.state_machine.snapshot import CLOSED_STATUSES, STOPPED_STATUSES

_QUEUES = ["docs", "night"]
# The first two exist in the repository.
_PATHS = ["a", "b", "new"]

register_parameterless_requests("plan list", "queue list")


def build_plan_file(simulation, plan, *, with_paths=True):
    """Return a plan file that describes the current open slices of `plan`."""
    snapshot, slices = simulation.snapshot, []
    slice_rows = {
        task.id: snapshot.slice_rows[task.id]
        for task in snapshot.list_story_slices(plan.id)
        if task.id in snapshot.slice_rows and task.status not in CLOSED_STATUSES
    }
    for task_id, slice_row in slice_rows.items():
        task = snapshot.tasks[task_id]
        after = [
            slice_rows[other.id].key if other.id in slice_rows else f"#{other.id}"
            for other in snapshot.list_prerequisites(task)
        ]
        fields = {name: getattr(task, name) for name in ("title", "plan", "proves", "keeps", "run", "cwd")}
        paths = {name: getattr(slice_row, name) for name in ("reads", "edits", "creates") if with_paths}
        slices.append({"key": slice_row.key, "after": after, **fields, **paths})
    return {"name": plan.name, "slices": slices}


def _generate_slice(simulation, previous_slices, project):
    title = simulation.environment.generate_title()
    external_task = simulation.choose_optional(simulation.choose_task(kind=None), 0.15)
    after = [
        slice_spec["key"] for slice_spec in previous_slices[-1:] if simulation.choose_optional(True, 0.5)
    ]
    commands = generate_checks(simulation, title, 0.15)
    paths = {
        simulation.rng.choice(["reads", "edits", "edits", "creates"]): simulation.choose_optional(
            simulation.rng.choice(_PATHS), 0.6
        )
    }
    return {
        "key": title.split()[1],
        "title": title,
        "after": after + ([f"#{external_task.id}"] if external_task else []),
        "cwd": str(simulation.environment.cwd) if commands and not project else None,
        **commands,
        **paths,
    }


def _choose_plan(simulation, *locations):
    plans = simulation.snapshot.plans.values()
    open_plans = [plan for plan in plans if simulation.snapshot.tasks[plan.id].status not in CLOSED_STATUSES]
    return simulation.choose_candidate(
        [plan for plan in open_plans if not locations or plan.location in locations], plans
    )


def _get_plan_name(plan):
    return plan.name if plan else "no-such-plan"


def _choose_queue(simulation):
    return simulation.choose_candidate(
        [name for name in simulation.snapshot.queues if simulation.snapshot.list_queued_plans(name)]
        or ["default"],
        _QUEUES,
    )


@register_request("plan add", 6)
def build_plan_add_params(simulation):
    project, slices = simulation.choose_optional("app", 0.35), []
    for _ in range(simulation.rng.randint(1, 2)):
        slices.append(_generate_slice(simulation, slices, project))
    stopped = simulation.choose_optional(
        simulation.choose_candidate(simulation.snapshot.list_slices(*STOPPED_STATUSES)), 0.4
    )
    return {
        "file": {"name": f"plan-{next(simulation.numbers)}", "project": project or "none", "slices": slices},
        "queue": simulation.choose_optional(
            simulation.rng.choice([*simulation.snapshot.queues, "none"]), 0.4
        ),
        "fixes": stopped and str(simulation.choose_optional(stopped.story_id) or stopped.id),
    }


@register_request("plan edit", 3)
def build_plan_edit_params(simulation):
    plan = _choose_plan(simulation)
    file = (
        build_plan_file(simulation, plan, with_paths=not simulation.choose_optional(True))
        if plan
        else {"name": _get_plan_name(plan), "slices": []}
    )
    slices = file["slices"]
    if slices and simulation.choose_optional(True):
        simulation.rng.choice(slices)["plan"] = f"Plan {next(simulation.numbers)}"
    if slices and simulation.choose_optional(True):
        slices.pop()
    if not slices or simulation.choose_optional(True):
        slices.append(
            _generate_slice(simulation, slices, plan and simulation.snapshot.tasks[plan.id].project)
        )
    return {"name": file["name"], "file": file}


@register_request("plan validate", 2)
def build_plan_validate_params(simulation):
    return {"name": _get_plan_name(_choose_plan(simulation, "shelf") or _choose_plan(simulation))}


@register_request("plan show")
def build_plan_show_params(simulation):
    return {"name": _get_plan_name(_choose_plan(simulation))}


@register_request("queue create")
def build_queue_create_params(simulation):
    return {"queue": simulation.rng.choice(_QUEUES)}


@register_request("queue delete")
def build_queue_delete_params(simulation):
    return {"queue": simulation.choose_candidate(_QUEUES, ["default"])}


@register_request("queue move", 4)
def build_queue_move_params(simulation):
    other = _get_plan_name(_choose_plan(simulation, "queue"))
    positions = [
        {"front": True},
        {"before": other},
        {"after": other},
        {"to": simulation.choose_candidate(simulation.snapshot.queues, ["none"])},
    ]
    return {"plan": _get_plan_name(_choose_plan(simulation)), **simulation.rng.choice(positions)}


@register_request("queue remove")
def build_queue_remove_params(simulation):
    return {"plan": _get_plan_name(_choose_plan(simulation, "queue"))}


@register_request("queue validate", 3)
def build_queue_validate_params(simulation):
    return {"queue": simulation.choose_optional(_choose_queue(simulation))}


@register_request("queue run", 5)
def build_queue_run_params(simulation):
    run_options = simulation.choose_optional(
        {"non_blocking": True, "parallel_run": simulation.rng.randint(1, 3)}, 0.4
    )
    return (simulation.choose_optional({"all": True}) or {"queue": _choose_queue(simulation)}) | (
        run_options or {}
    )


@register_request("nudge")
def build_nudge_params(simulation):
    return {"queue": simulation.choose_optional(_choose_queue(simulation))}


@register_request("queue pause")
def build_queue_pause_params(simulation):
    return {"queue": simulation.choose_optional(_choose_queue(simulation), 0.7)}


@register_request("escalate")
def build_escalate_params(simulation):
    return {"queue": _choose_queue(simulation), "text": "Is this wise?"}
