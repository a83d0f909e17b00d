"""Actions on slices, stories and escalations."""

from tests.state_machine.actions.registry import (
    get_id_or_missing,
    register_action,
    register_parameterless_requests,
    register_request,
)
from tests.state_machine.oracle.responses import list_claimable_slices
from tests.state_machine.snapshot import CLOSED_STATUSES, STOPPED_STATUSES

PRIORITIES = ["low", "normal", "high", "urgent"]
TAGS = ["red", "blue"]
_QUALITIES = ["good"] * 5 + ["bad", "bad", "empty", "behind", "behind", "conflicting", "obstructed"]

register_parameterless_requests(
    "board", "inbox", "digest", "history", "escalations", "recurring list", "transfer read", "admit"
)


def generate_checks(simulation, title, probability):
    kinds = [kind for kind in ("proves", "keeps") if simulation.choose_optional(True, probability)]
    if simulation.choose_optional(True, probability / 2):
        kinds.append("run")
    return {kind: simulation.environment.build_check_command(kind, title) for kind in kinds}


def generate_work(simulation, task):
    previous_commits = [
        attempt.commit for attempt in simulation.snapshot.attempts.get(task.id, ()) if attempt.commit
    ]
    if task.project and previous_commits and simulation.choose_optional(True, 0.1):
        return previous_commits[-1]
    return simulation.environment.create_work(task, simulation.rng.choice(_QUALITIES))


def unblock_agents(simulation):
    """Unblock the agents before a request that waits for the planner or the reviewer."""
    if simulation.board.settings.agents:
        simulation.set_barrier(is_open=True)
        # They would queue behind a remote worker's run, which ends only through a later action or a timeout.
        if any(worker.presence == "connected" for worker in simulation.snapshot.workers.values()):
            simulation.advance_clock("4m")


def _choose_holder(simulation, task):
    return simulation.choose_member(candidates=[task and task.assignee])


def _choose_attempt_number(simulation, task):
    return task and simulation.choose_optional(max(1, task.attempt - simulation.rng.randint(0, 1)), 0.15)


@register_action("add", 8)
def add_task(simulation):
    title = simulation.environment.generate_title()
    story = simulation.choose_optional(simulation.choose_task(kind="story"), 0.25)
    project = simulation.choose_optional("app", 0.4) or "none"
    commands = generate_checks(simulation, title, 0.25)
    simulation.call_operation(
        simulation.choose_member(
            "worker" if simulation.choose_optional(True) and not commands else "orchestrator"
        ),
        "add",
        title=title,
        project=project,
        cwd=str(simulation.environment.cwd) if commands and project == "none" else None,
        story=story and story.id,
        after=simulation.choose_optional(get_id_or_missing(simulation.choose_task(kind=None)), 0.3),
        priority=simulation.choose_optional(simulation.rng.choice(PRIORITIES), 0.5),
        tag=simulation.choose_optional(simulation.rng.choice(TAGS)),
        due=simulation.choose_optional("1d", 0.1),
        every=simulation.choose_optional("2d", 0.03),
        **commands,
    )


@register_action("story", 3)
def add_story(simulation):
    bullet = simulation.rng.choice(["- ", "1. ", ""])
    body = "\n".join(
        bullet + simulation.environment.generate_title() for _ in range(simulation.rng.randint(1, 2))
    )
    if now := simulation.choose_optional(True, 0.4):
        unblock_agents(simulation)
    simulation.call_operation(
        simulation.choose_member("orchestrator" if now else "worker"),
        "story",
        title="A story",
        body=body,
        project=simulation.choose_optional("app", 0.2) or "none",
        queue=simulation.choose_optional(simulation.choose_candidate(simulation.snapshot.queues), 0.25),
        now=now,
    )


@register_request("split", 2)
def build_split_params(simulation):
    unblock_agents(simulation)
    return {
        "id": get_id_or_missing(
            simulation.choose_task("pending", kind="story", where=lambda task: not task.slices_total)
        )
    }


@register_action("edit", 6)
def edit_task(simulation):
    task = (
        simulation.choose_task(*STOPPED_STATUSES)
        if simulation.choose_optional(True)
        else simulation.choose_task(kind=None)
    )
    changes = [{"plan": f"Plan {next(simulation.numbers)}"}, {"priority": simulation.rng.choice(PRIORITIES)}]
    if task and not simulation.is_valid_only:
        changes += [{"after": get_id_or_missing(simulation.choose_task(kind=None))}] * 2 + [{"after": "none"}]
        changes += [{"project": simulation.rng.choice(["app", "none"])}]
    if task and "mark" in task.title and not simulation.is_valid_only:
        kind = simulation.rng.choice(["keeps", "keeps", "proves", "run"])
        command = (
            "none" if getattr(task, kind) else simulation.environment.build_check_command(kind, task.title)
        )
        changes += [{kind: command, "cwd": None if task.project else str(simulation.environment.cwd)}] * 2
    simulation.call_operation(
        simulation.choose_member("orchestrator"),
        "edit",
        id=get_id_or_missing(task),
        **simulation.rng.choice(changes),
    )


@register_request("accept", 3)
def build_accept_params(simulation):
    return {"id": get_id_or_missing(simulation.choose_task("proposed", kind=None))}


@register_request("assign", 2)
def build_assign_params(simulation):
    return {
        "id": get_id_or_missing(simulation.choose_task("pending")),
        "name": simulation.choose_candidate(simulation.snapshot.members, ["visitor", "contractor"]),
    }


@register_action("claim", 12)
def claim_task(simulation):
    member_name = simulation.choose_member()
    claim_filter = {
        "tag": simulation.choose_optional(simulation.rng.choice(TAGS), 0.15),
        "project": simulation.choose_optional("app", 0.15),
    }
    if simulation.rng.random() < 0.5:
        claimable_slices = list_claimable_slices(simulation.snapshot, member_name)
        task = simulation.choose_candidate(claimable_slices, simulation.snapshot.tasks.values())
        claim_filter = {"id": get_id_or_missing(task)}
    # The response is delayed until the bot has seen the `proves` check of such a slice fail.
    if any(
        task.proves and not task.project and claim_filter.get("id", task.id) == task.id
        for task in list_claimable_slices(simulation.snapshot, member_name)
    ):
        simulation.set_barrier(is_open=True)
    simulation.call_operation(member_name, "claim", **claim_filter)


@register_action("report", 12)
def report_task(simulation):
    task = simulation.choose_task("in_progress")
    commit = generate_work(simulation, task) if task and simulation.choose_optional(True, 0.95) else None
    evidence = f"Run {next(simulation.numbers)} passed"
    simulation.call_operation(
        _choose_holder(simulation, task),
        "report",
        id=get_id_or_missing(task),
        evidence=evidence,
        commit=commit,
        attempt=_choose_attempt_number(simulation, task),
    )


@register_action("unclaim", 3)
def unclaim_task(simulation):
    task = simulation.choose_task("in_progress")
    member_name = simulation.choose_optional(simulation.choose_member("orchestrator")) or _choose_holder(
        simulation, task
    )
    simulation.call_operation(member_name, "unclaim", id=get_id_or_missing(task), reason="It is too big")


@register_action("heartbeat")
def send_heartbeat(simulation):
    task = simulation.choose_task("in_progress")
    simulation.call_operation(_choose_holder(simulation, task), "heartbeat", id=get_id_or_missing(task))


@register_action("ask", 3)
def ask_question(simulation):
    task = simulation.choose_task("in_progress", "review")
    options = simulation.choose_optional(["Left", "Cancel it"])
    simulation.call_operation(
        _choose_holder(simulation, task),
        "ask",
        id=get_id_or_missing(task),
        question="Which way?",
        option=options,
    )


@register_request("comment")
def build_comment_params(simulation):
    return {"id": get_id_or_missing(simulation.choose_task(kind=None)), "text": "A <b>remark</b>"}


@register_action("verify", 12)
def verify_task(simulation):
    task = simulation.choose_task("review")
    member_name = simulation.choose_optional(
        _choose_holder(simulation, task), 0.2
    ) or simulation.choose_member("orchestrator")
    verdict = simulation.rng.choice(
        [{"approve": True}] * 4
        + [{"reject": True, "note": simulation.choose_optional("No test", 0.9)}] * 3
        + [{"override": True, "confirmed": simulation.rng.random() < 0.7}]
    )
    simulation.call_operation(
        member_name,
        "verify",
        id=get_id_or_missing(task),
        attempt=_choose_attempt_number(simulation, task),
        **verdict,
    )


@register_request("retry", 5)
def build_retry_params(simulation):
    task = simulation.choose_task(*STOPPED_STATUSES)
    includes_commit = task and task.project and simulation.choose_optional(True)
    return {
        "id": get_id_or_missing(task),
        "commit": generate_work(simulation, task) if includes_commit else None,
    }


@register_request("cancel", 3)
def build_cancel_params(simulation):
    return {"id": get_id_or_missing(simulation.choose_task(kind=None))}


@register_request("reopen", 3)
def build_reopen_params(simulation):
    return {"id": get_id_or_missing(simulation.choose_task(*CLOSED_STATUSES, kind=None))}


@register_request("compete", 2)
def build_compete_params(simulation):
    task = simulation.choose_task("pending", "in_progress", "blocked", where=lambda task: task.project)
    return {"id": get_id_or_missing(task), "plan": ["One way", "Another"]}


@register_request("answer", 6)
def build_answer_params(simulation):
    escalation = simulation.choose_candidate(simulation.snapshot.escalations.values())
    free_text = simulation.rng.choice(
        ["Do as you think best", f"- {simulation.environment.generate_title()}"]
    )
    text = (
        simulation.choose_optional(free_text)
        or simulation.choose_candidate(escalation.options if escalation else [])
        or free_text
    )
    return {"id": f"e{get_id_or_missing(escalation)}", "text": text}


@register_request("ack")
def build_ack_params(simulation):
    return {
        "id": f"e{get_id_or_missing(simulation.choose_candidate(simulation.snapshot.escalations.values()))}"
    }


@register_request("show", 3)
def build_show_params(simulation):
    return {"id": get_id_or_missing(simulation.choose_task(kind=None))}


@register_request("list", 3)
def build_list_params(simulation):
    return simulation.choose_optional({"mine": True}) or {"claimable": True, "limit": 200}


@register_request("recurring stop")
def build_recurring_stop_params(simulation):
    return {"id": f"r{get_id_or_missing(simulation.choose_candidate(simulation.snapshot.recurrences))}"}


@register_action("transfer add")
@register_action("transfer link")
def import_story(simulation):
    """Import as the client does: the tasks, immediately followed by their links."""
    member_name, key = simulation.choose_member("orchestrator"), f"key{next(simulation.numbers)}"
    tasks = [{"key": key, "source": key, "title": "An import", "kind": "story"}]
    for suffix in "ab":
        status = simulation.rng.choice(["proposed", "proposed", "completed", "cancelled"])
        title = simulation.environment.generate_title()
        tasks.append({"key": key + suffix, "source": key, "title": title, "story": key, "status": status})
    simulation.call_operation(member_name, "transfer add", tasks=tasks, project="none")
    simulation.call_operation(
        member_name,
        "transfer link",
        links=[{"key": key}, {"key": f"{key}a"}, {"key": f"{key}b", "after": [f"{key}a"]}],
    )
