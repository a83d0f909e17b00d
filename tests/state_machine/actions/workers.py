"""The requests of `crewboard worker`, sent one at a time so that other actions can interleave."""

import hashlib

from crewboard.models.system.hosts import VERSION
from tests.state_machine.actions.registry import get_id_or_missing, register_action, register_request
from tests.state_machine.actions.tasks import generate_work

REGISTER_REQUEST = {
    "instance": "one",
    "home_id": "here",
    "host": "remote",
    "projects": ["app"],
    "agents": [{"name": "coder", "kind": "command", "slots": 1}],
}
_WORK_RESULTS = [
    {"objects": [], "output_tail": "Done"},
    {"objects": [], "output_tail": "Done"},
    {"objects": [], "output_tail": "", "failure": "It ran out of time."},
    {"objects": [{"question": "Which way?"}], "output_tail": ""},
    {"objects": [{"hand_back": "It is too big."}], "output_tail": ""},
]
_ERROR_RESULTS = [
    {"infrastructure_error": "The disk is full."},
    {"interruption": "The machine is shutting down."},
    {"unavailability": {"detail": "Out of quota.", "is_transient": True}},
    {"unavailability": {"detail": "Not logged in."}},
]


def _choose_worker(simulation):
    return simulation.choose_member(candidates=simulation.snapshot.workers or ["robot"])


def _list_active_run_ids(simulation, member_name):
    return [
        run.id for run in simulation.snapshot.runs.values() if run.worker == member_name and not run.ended_at
    ]


def _choose_run(simulation):
    """Return a member and a run. The member is usually the run's worker."""
    if not any(
        _list_active_run_ids(simulation, name) for name in simulation.snapshot.workers
    ) and simulation.choose_optional(True, 0.7):
        register_worker(simulation)
        poll_for_runs(simulation)
    runs = [run for run in simulation.snapshot.runs.values() if run.worker]
    run = simulation.choose_candidate([run for run in runs if not run.ended_at], runs)
    return simulation.choose_member(candidates=[run and run.worker]), run


def start_run(simulation, member_name, run):
    digest = hashlib.sha256(str(get_id_or_missing(run)).encode()).hexdigest()
    simulation.call_operation(member_name, "worker start", run=get_id_or_missing(run), token_digest=digest)


def finish_run(simulation, member_name, run, commit, work_result, cost):
    work = {"commit": commit, "is_changed": True, **work_result}
    result = {"exit": {"outcome": "exited", "exit_code": 0}, "usage": {"cost_usd": cost}, "work": work}
    simulation.call_operation(member_name, "worker finish", run=run.id, result=result)


@register_request("worker greet")
def build_greet_params(simulation):
    return {"version": VERSION}


@register_action("worker join")
def register_worker(simulation):
    member_name = simulation.choose_member(candidates=["robot", "contractor"])
    simulation.call_operation(
        member_name,
        "worker join",
        registration=REGISTER_REQUEST,
        running=simulation.choose_optional(_list_active_run_ids(simulation, member_name), 0.7) or [],
    )


@register_action("worker listen", 3)
def poll_for_runs(simulation, member_name=None):
    member_name = member_name or _choose_worker(simulation)
    running = _list_active_run_ids(simulation, member_name)
    simulation.call_operation(
        member_name,
        "worker listen",
        version=VERSION,
        instance="one",
        running=running,
        stopping=[],
        wait=False,
    )


@register_action("worker start", 2)
def start_random_run(simulation):
    start_run(simulation, *_choose_run(simulation))


@register_action("worker log")
def send_log(simulation):
    member_name, run = _choose_run(simulation)
    log_position = run.log_position if run else 0
    simulation.call_operation(
        member_name,
        "worker log",
        run=get_id_or_missing(run),
        after=log_position,
        upto=log_position + 1,
        lines=["A line"],
    )


@register_action("worker finish", 3)
def finish_random_run(simulation):
    member_name, run = _choose_run(simulation)
    cost = simulation.rng.choice([None, 0.5, 1])
    if run and not simulation.choose_optional(True):
        if not run.token_digest:
            start_run(simulation, member_name, run)
        commit = generate_work(simulation, simulation.snapshot.tasks[run.task_id])
        finish_run(simulation, member_name, run, commit, simulation.rng.choice(_WORK_RESULTS), cost)
    else:
        simulation.call_operation(
            member_name,
            "worker finish",
            run=get_id_or_missing(run),
            result=simulation.rng.choice(_ERROR_RESULTS),
        )


@register_action("worker leave")
def unregister_worker(simulation):
    simulation.call_operation(_choose_worker(simulation), "worker leave", instance="one", running=[])
