"""Actions on jobs and job streams."""

from tests.state_machine.actions.registry import (
    get_id_or_missing,
    register_action,
    register_parameterless_requests,
    register_request,
)

_FINISHED_STATUSES = ("completed", "failed", "cancelled")

register_parameterless_requests("job status", "job list")


def _choose_job_id(simulation, *statuses, allow_invalid=True):
    jobs = simulation.snapshot.jobs.values()
    candidates = [job for job in jobs if not statuses or job.status in statuses]
    return f"j{get_id_or_missing(simulation.choose_candidate(candidates, jobs if allow_invalid else ()))}"


@register_request("job enqueue", 4)
def build_enqueue_params(simulation):
    command = simulation.environment.wrap_command(simulation.rng.choice(["echo done", "false"]))
    return {
        "command": command,
        "cwd": str(simulation.environment.cwd),
        "max_retries": simulation.rng.randint(0, 2),
    }


for _name in ("job inspect", "job link"):
    register_request(_name)(lambda simulation: {"id": _choose_job_id(simulation)})
for _name in ("job wait", "job logs"):
    register_request(_name)(
        lambda simulation: {"id": _choose_job_id(simulation, *_FINISHED_STATUSES, allow_invalid=False)}
    )


@register_request("job cancel", 3)
def build_cancel_params(simulation):
    return {
        "id": _choose_job_id(simulation, "pending", "running", "retrying"),
        "force": not simulation.choose_optional(True),
    }


@register_request("job retry", 2)
def build_retry_params(simulation):
    return {
        "id": _choose_job_id(simulation, "failed", "cancelled"),
        "reset_count": simulation.choose_optional(True),
    }


@register_request("job clean")
def build_clean_params(simulation):
    lanes = simulation.choose_optional(["command", "check", "agent", "run", "remote"], 0.5)
    return {"status": list(_FINISHED_STATUSES), "lane": lanes, "force": True}


@register_action("job config", 2)
def configure_jobs(simulation):
    setting = simulation.rng.choice(["max_concurrency", "max_pending", "check_slots", "agent_slots"])
    change = simulation.choose_optional({"reset": True}) or {"set": {setting: simulation.rng.randint(1, 2)}}
    simulation.call_operation(simulation.choose_member("owner"), "job config", **change)


def _register_stream_action(operation, path):
    def open_stream(client):
        headers = {"Authorization": f"Bearer {client.token}"}
        with client.board.http.stream("GET", client.board.url + path, headers=headers) as response:
            return response.status_code

    register_action(operation)(
        lambda simulation: simulation.call_custom_operation(
            simulation.choose_member(), operation, open_stream
        )
    )


_register_stream_action("watch", "/api/events")
_register_stream_action("job watch", "/api/jobs/watch")
