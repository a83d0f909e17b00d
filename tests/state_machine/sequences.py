"""Scripted sequences that reach states that random actions rarely do. The oracle checks each step.

A sequence asserts nothing itself: on a board in an unusual state it may diverge, which adds coverage.
"""

from functools import partial

from tests.state_machine.actions import ACTIONS, workers
from tests.state_machine.actions.workers import REGISTER_REQUEST, finish_run, start_run


def remove_blockers(simulation):
    """Remove every condition that stops the bot from making progress."""
    simulation.set_tool_state("working")
    for worker in list(simulation.snapshot.workers.values()):
        if worker.presence == "connected" and worker.name in simulation.snapshot.members:
            simulation.call_operation(worker.name, "worker leave", instance="one", running=[])
    for agent in simulation.board.settings.agents:
        simulation.set_agent_behavior(agent, "good")
    simulation.set_barrier(is_open=True)
    if simulation.snapshot.paused:
        simulation.call_operation("owner", "resume")


class SliceDriver:
    """Creates one slice and drives it through the states that a sequence needs."""

    def __init__(
        self, simulation, project="none", *checks, creator="manager", holder="robot", **extra_params
    ):
        self.simulation, self.holder = simulation, holder
        title = simulation.environment.generate_title()
        commands = {kind: simulation.environment.build_check_command(kind, title) for kind in checks}
        cwd = str(simulation.environment.cwd) if checks and project == "none" else None
        simulation.call_operation(
            creator, "add", title=title, project=project, cwd=cwd, **commands, **extra_params
        )
        self.id = max(task.id for task in simulation.snapshot.tasks.values() if task.title == title)

    @property
    def task(self):
        return self.simulation.snapshot.tasks[self.id]

    def call_operation(self, member_name, operation, **params):
        self.simulation.call_operation(member_name, operation, id=self.id, **params)
        return self

    def claim_slice(self):
        return self.call_operation(self.holder, "claim")

    def report_work(self, quality="good"):
        return self.call_operation(
            self.holder,
            "report",
            evidence="It works",
            commit=self.simulation.environment.create_work(self.task, quality),
        )

    def approve_work(self):
        return self.call_operation("owner", "verify", approve=True)

    def reject_work(self):
        return self.call_operation("judge", "verify", reject=True, note="No test")

    def ask_question(self):
        return self.call_operation(self.holder, "ask", question="Which way?")

    def answer_escalation(self, text):
        if escalation := self.simulation.snapshot.escalations.get(f"task:{self.id}"):
            self.simulation.call_operation("manager", "answer", id=f"e{escalation.id}", text=text)
        return self

    def advance_clock(self, *durations):
        for duration in durations:
            self.simulation.advance_clock(duration)
        return self

    def set_tool_state(self, state):
        self.simulation.set_tool_state(state)
        return self

    def cancel_task(self):
        return self.call_operation("manager", "cancel")

    def reopen_task(self):
        return self.call_operation("manager", "reopen")


def _ensure_member(simulation, name, *, agent):
    if name not in simulation.snapshot.members:
        simulation.call_operation("owner", "member add", name=name, role="worker", agent=agent)


def _add_plan(simulation, *, project="none", queue=None, fixes=None, **fields):
    """Add a plan with one slice, and return that slice's driver."""
    title, name = simulation.environment.generate_title(), f"plan-{next(simulation.numbers)}"
    file = {"name": name, "project": project, "slices": [{"title": title, **fields}]}
    simulation.call_operation("manager", "plan add", file=file, queue=queue, fixes=fixes)
    driver = object.__new__(SliceDriver)
    driver.simulation, driver.holder, driver.plan = simulation, "robot", name
    driver.id = max(task.id for task in simulation.snapshot.tasks.values() if task.title == title)
    return driver


def _create_queue(simulation):
    simulation.call_operation("manager", "queue create", queue=(name := f"lane-{next(simulation.numbers)}"))
    return name


def _poll_next_run(simulation, worker, *, should_register):
    if should_register:
        simulation.call_operation(worker, "worker join", registration=REGISTER_REQUEST, running=[])
        simulation.call_operation("manager", "resume", agent=worker)
    workers.poll_for_runs(simulation, worker)
    return next(
        (run for run in simulation.snapshot.runs.values() if run.worker == worker and not run.ended_at), None
    )


def cancel_at_every_status(simulation):
    driver = SliceDriver(simulation, creator="author").cancel_task()
    driver.reopen_task().cancel_task()
    driver.reopen_task().claim_slice().cancel_task()
    driver.reopen_task().claim_slice().report_work().cancel_task()
    driver.reopen_task().claim_slice().ask_question().cancel_task()
    driver.reopen_task().claim_slice().report_work().approve_work()
    driver.reopen_task().cancel_task()


def ask_questions_and_cancel_prerequisite(simulation):
    first = SliceDriver(simulation, creator="robot").call_operation("judge", "accept")
    second = SliceDriver(simulation, after=first.id)
    first.claim_slice().call_operation("robot", "heartbeat").ask_question()
    simulation.call_operation("judge", "ack", id=f"e{simulation.snapshot.escalations[f'task:{first.id}'].id}")
    first.answer_escalation("Left").report_work().ask_question()
    first.call_operation("judge", "retry").cancel_task()
    second.answer_escalation("Go on without it").call_operation("manager", "assign", name="robot")
    second.claim_slice().report_work().approve_work()


def exhaust_attempts(simulation):
    driver = SliceDriver(simulation).claim_slice()
    max_attempts = simulation.board.settings.budget.attempts_per_slice
    for _ in range(3):
        for _ in range(max_attempts):
            driver.report_work().reject_work()
        driver.call_operation("judge", "retry").claim_slice()
    driver.call_operation("judge", "edit", plan="Try harder").claim_slice().call_operation("manager", "retry")
    for _ in range(max_attempts + 1):
        driver.claim_slice().call_operation("robot", "unclaim", reason="It is too big")
    driver.cancel_task()


def claim_in_priority_order(simulation):
    tag = f"tag{next(simulation.numbers)}"
    drivers = [
        SliceDriver(simulation, priority=priority, tag=tag)
        for priority in ("low", "urgent", "high", "urgent", "high")
    ]
    drivers[2].call_operation("manager", "assign", name="author")
    drivers[1].claim_slice().call_operation("robot", "unclaim", reason="It is too big")
    simulation.call_operation("robot", "list", claimable=True, limit=200)
    for member_name in ("robot", "robot", "author", "author", "robot", "robot"):
        simulation.call_operation(member_name, "claim", tag=tag)


def verify_own_work(simulation):
    driver = SliceDriver(simulation, holder="judge").claim_slice().report_work()
    driver.call_operation("judge", "verify", approve=True)
    driver.call_operation("judge", "verify", override=True, confirmed=True).reject_work()
    driver.call_operation("judge", "unclaim", reason="No time")
    driver.call_operation("judge", "edit", keeps="true", cwd=str(simulation.environment.cwd))
    driver.call_operation("manager", "retry")
    driver.holder = "owner"
    driver.claim_slice().report_work().call_operation("judge", "verify", approve=True)
    driver.approve_work().call_operation("owner", "verify", override=True)
    driver.call_operation("owner", "verify", override=True, confirmed=True)


def expire_leases_and_reviews(simulation):
    _ensure_member(simulation, "contractor", agent=True)
    expiring_claim = SliceDriver(simulation).claim_slice()
    expiring_review = SliceDriver(simulation, holder="author").claim_slice().report_work()
    orphan = SliceDriver(simulation, holder="contractor").claim_slice().report_work()
    simulation.call_operation("owner", "member remove", name="contractor")
    # Long enough to span a weekend that is skipped.
    expiring_claim.advance_clock("110m", "73h").report_work().cancel_task()
    expiring_review.report_work().advance_clock("73h").answer_escalation("Review it now").approve_work()
    orphan.cancel_task()
    _ensure_member(simulation, "contractor", agent=True)


def retry_infrastructure_errors(simulation):
    driver = SliceDriver(simulation, "none", "keeps").claim_slice()
    driver.set_tool_state("missing").report_work().advance_clock("40s", "3m")
    driver.call_operation("judge", "retry").advance_clock("40s", "3m")
    driver.call_operation("judge", "retry").cancel_task()
    SliceDriver(simulation, "none", "run").set_tool_state("working").advance_clock("40s")


def remove_worker_after_error(simulation):
    _ensure_member(simulation, "contractor", agent=True)
    simulation.advance_clock("25h")
    driver = SliceDriver(simulation, "app", priority="urgent")
    if run := _poll_next_run(simulation, "contractor", should_register=True):
        simulation.call_operation(
            "contractor", "worker finish", run=run.id, result={"infrastructure_error": "The disk is full."}
        )
    simulation.call_operation("owner", "member remove", name="contractor")
    driver.advance_clock("40s").cancel_task()
    _ensure_member(simulation, "contractor", agent=True)


def approve_with_failing_checks(simulation):
    driver = SliceDriver(simulation, "app", "keeps").claim_slice()
    simulation.set_barrier(is_open=False)
    driver.report_work("bad").approve_work()
    simulation.set_barrier(is_open=True)
    driver.report_work("behind").set_tool_state("missing").approve_work()
    driver.set_tool_state("working").call_operation("manager", "retry")
    SliceDriver(simulation, "app", "proves").claim_slice().report_work()


def fail_landings(simulation):
    driver = SliceDriver(simulation, "app").claim_slice()
    driver.report_work("conflicting").approve_work().answer_escalation("Land it again")
    commit = simulation.environment.create_work(driver.task, "conflicting")
    driver.call_operation("manager", "retry", commit=commit)
    driver.approve_work().answer_escalation("Have it redone")
    driver.claim_slice().report_work("obstructed").approve_work().cancel_task()


def park_queue(simulation):
    queue = _create_queue(simulation)
    first = _add_plan(simulation, queue=queue, edits=queue)
    second = _add_plan(simulation, queue=queue, reads=queue)
    third = _add_plan(simulation, queue=queue)
    first.claim_slice()
    simulation.call_operation("judge", "queue run", queue=queue)
    second.claim_slice()
    first.claim_slice().ask_question()
    third.claim_slice()
    simulation.call_operation("judge", "queue run", queue=queue, non_blocking=True, parallel_run=2)
    second.claim_slice()
    third.claim_slice().report_work().approve_work()
    _add_plan(simulation, fixes=str(first.id)).claim_slice().report_work().approve_work()
    simulation.call_operation("manager", "escalate", queue=queue, text="Is this wise?")
    first.report_work().approve_work()
    second.claim_slice()
    simulation.call_operation("manager", "nudge", queue=queue)
    second.advance_clock("75m").cancel_task()
    simulation.call_operation("manager", "queue delete", queue=queue)


def run_misordered_queue(simulation):
    queue = _create_queue(simulation)
    producer = _add_plan(
        simulation, project="app", queue=queue, creates=(path := f"new-{next(simulation.numbers)}")
    )
    consumer = _add_plan(simulation, project="app", queue=queue, reads=path)
    simulation.call_operation("manager", "queue move", plan=consumer.plan, front=True)
    simulation.call_operation("manager", "queue run", queue=queue)
    simulation.call_operation("manager", "queue remove", plan=producer.plan)
    file = {"name": consumer.plan, "slices": [{"title": consumer.task.title, "plan": "Do without it"}]}
    simulation.call_operation("manager", "plan edit", name=consumer.plan, file=file)
    for operation in ("plan validate", "plan show"):
        simulation.call_operation("manager", operation, name=producer.plan)
    consumer.cancel_task()
    producer.cancel_task()


def fill_job_queue(simulation):
    simulation.call_operation("owner", "job config", reset=True, set={"max_concurrency": 1, "max_pending": 2})
    simulation.set_barrier(is_open=False)
    last_job_id = max(simulation.snapshot.jobs, default=0)
    for _ in range(4):
        simulation.call_operation(
            "judge",
            "job enqueue",
            command=simulation.environment.wrap_command("false"),
            cwd=str(simulation.environment.cwd),
            max_retries=1,
        )
    for job_id in [job_id for job_id in simulation.snapshot.jobs if job_id > last_job_id][:2]:
        for operation, options in [("cancel", {"force": True}), ("retry", {}), ("inspect", {}), ("link", {})]:
            simulation.call_operation("judge", f"job {operation}", id=f"j{job_id}", **options)
    simulation.set_barrier(is_open=True)
    simulation.advance_clock("40s")
    for name in ("job wait", "job logs", "job retry", "job clean"):
        ACTIONS[name].run(simulation)
    simulation.call_operation("owner", "job config", reset=True)


def exhaust_budget_on_remote_worker(simulation, cost):
    simulation.advance_clock("25h")
    drivers = [SliceDriver(simulation, "app", priority="urgent") for _ in range(2)]
    for run_index in range(simulation.board.settings.budget.agent_runs_per_day + 1):
        if not (run := _poll_next_run(simulation, "robot", should_register=not run_index)):
            break
        start_run(simulation, "robot", run)
        simulation.call_operation("robot", "worker log", run=run.id, after=0, upto=1, lines=["A line"])
        finish_run(
            simulation, "robot", run, None, {"objects": [{"question": "Which way?"}], "output_tail": ""}, cost
        )
        simulation.call_operation("manager", "retry", id=run.task_id)
    if budget := simulation.snapshot.escalations.get("budget"):
        for member_name in ("judge", "manager"):
            simulation.call_operation(member_name, "answer", id=f"e{budget.id}", text="Allow as much again")
    simulation.call_operation("robot", "worker leave", instance="one", running=[])
    for driver in drivers:
        driver.cancel_task()


def add_recurrence_and_split_story(simulation):
    driver = SliceDriver(simulation, every="2d").cancel_task().advance_clock("49h")
    simulation.call_operation("manager", "recurring stop", id=f"r{simulation.snapshot.recurrences[-1].id}")
    simulation.call_operation("author", "story", title="A story", body="No list", project="none")
    driver.id = max(simulation.snapshot.tasks)
    driver.call_operation("judge", "accept").call_operation("judge", "split")
    first_title, second_title = (simulation.environment.generate_title() for _ in range(2))
    driver.answer_escalation(f"1. {first_title}\n2. {second_title}")
    driver.call_operation("author", "comment", text="At last").call_operation("author", "show").cancel_task()


def _reset_agents(simulation):
    simulation.advance_clock("25h")
    for agent in simulation.board.settings.agents:
        simulation.call_operation("manager", "resume", agent=agent)


def start_competition(simulation):
    _reset_agents(simulation)
    simulation.call_operation("manager", "pause")
    SliceDriver(simulation, "app", priority="urgent").call_operation(
        "judge", "compete", plan=["One way", "Another"]
    )
    simulation.call_operation("manager", "resume")


def request_planner_correction(simulation):
    _reset_agents(simulation)
    simulation.set_agent_behavior("coder", "unclaiming")
    simulation.set_agent_behavior("reviewer", "escalating")
    _add_plan(simulation, project="app", queue=(queue := _create_queue(simulation)), priority="urgent")
    simulation.call_operation("manager", "queue run", queue=queue)


# For boards with no agents, which would otherwise claim the slices first.
WITHOUT_AGENTS = [
    cancel_at_every_status,
    ask_questions_and_cancel_prerequisite,
    exhaust_attempts,
    verify_own_work,
    expire_leases_and_reviews,
    retry_infrastructure_errors,
    remove_worker_after_error,
    approve_with_failing_checks,
    fail_landings,
    park_queue,
    run_misordered_queue,
    fill_job_queue,
    partial(exhaust_budget_on_remote_worker, cost=0),
    partial(exhaust_budget_on_remote_worker, cost=1),
    add_recurrence_and_split_story,
    claim_in_priority_order,
]
WITH_AGENTS = [start_competition, request_planner_correction]
