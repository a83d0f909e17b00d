"""Assignment of work to idle local agents and polling remote workers.

One transaction claims the slice and reserves the budget.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterator

from sqlalchemy import and_, bindparam, exists, or_, select

from crewboard.models.agents import (
    availability,
    budget,
    competitions,
    plan_results,
    registry,
    runs,
    work_results,
)
from crewboard.models.agents.worker_protocol import Assignment, PollResponse
from crewboard.models.core.enums import BOT_ACTOR, AttemptOutcome, Priority, Status, TaskAction, TaskKind
from crewboard.models.jobs.logs import begin_run
from crewboard.models.jobs.records import get_job
from crewboard.models.settings.schema import AgentRole
from crewboard.models.store import Statement, Transaction
from crewboard.models.system.state import is_paused
from crewboard.models.tables.agents import AGENT_RUN, WORKER, AgentRun, Worker, WorkerPresence
from crewboard.models.tables.jobs import Lane
from crewboard.models.tables.members import MEMBER
from crewboard.models.tables.tasks import ATTEMPT, TASK, Task
from crewboard.models.tasks import actions, claims, review_requests, submissions
from crewboard.models.tasks.attempts import IS_USED_IN_CURRENT_SET, AttemptRef, update_attempt
from crewboard.models.tasks.records import get_task

# Review and planning precede new work, so that a tight budget leaves work landed rather than half done.
_ROLE_PRIORITY = (AgentRole.REVIEW, AgentRole.PLAN, AgentRole.WORK)

_was_just_revoked = and_(
    ATTEMPT.c.number == TASK.c.attempt,
    ATTEMPT.c.ended_by != BOT_ACTOR.name,
    ATTEMPT.c.ended_by != ATTEMPT.c.worker,
)
# A member who revokes a slice from one of the bot's workers does not intend the next one to claim it immediately.
_is_bot_attempt = or_(
    ATTEMPT.c.approach.is_not(None),
    exists().where(MEMBER.c.name == ATTEMPT.c.worker, MEMBER.c.is_run_by_bot).correlate(ATTEMPT),
)
_is_own_attempt = ATTEMPT.c.worker == bindparam("claimant")
_was_unclaimed_in_current_set = _is_own_attempt & IS_USED_IN_CURRENT_SET
_is_excluded = exists().where(
    ATTEMPT.c.task_id == TASK.c.id,
    ATTEMPT.c.outcome == AttemptOutcome.UNCLAIMED,
    or_(_was_unclaimed_in_current_set, _was_just_revoked & (_is_own_attempt | _is_bot_attempt)),
)

_eligible_slices = (
    select(TASK)
    .order_by(TASK.c.priority, TASK.c.id)
    .where(
        *claims.READY,
        claims.NOT_RESERVED_FOR_ANOTHER,
        TASK.c.project.is_not(None),
        TASK.c.reserved_for.is_not(None) | ~_is_excluded,
    )
)
_BEST_ELIGIBLE = Statement[Task](_eligible_slices.limit(1))
_BEST_ELIGIBLE_IN_PROJECT = Statement[Task](_eligible_slices.where(claims.IN_PROJECT).limit(1))
_IS_ELIGIBLE = Statement[tuple[int]](
    _eligible_slices.with_only_columns(TASK.c.id).where(TASK.c.id == bindparam("task"))
)
_ANY_READY_IN_PROJECT = Statement[tuple[int]](
    select(TASK.c.id).where(*claims.READY, TASK.c.project.is_not(None), claims.IN_PROJECT).limit(1)
)
_IS_EXCLUDED = Statement[tuple[int]](select(TASK.c.id).where(TASK.c.id == bindparam("task"), _is_excluded))

_assignee_runs = exists().where(AGENT_RUN.c.task_id == TASK.c.id, AGENT_RUN.c.worker == TASK.c.assignee)
# After a rejection or an answer, a slice stays assigned to its worker.
# Slices that the member claimed manually are excluded.
_HELD_BETWEEN_RUNS = Statement[Task](
    select(TASK)
    .join(WORKER, WORKER.c.name == TASK.c.assignee)
    .where(TASK.c.kind == TaskKind.SLICE, TASK.c.status == Status.IN_PROGRESS)
    .where(TASK.c.pending_action.is_(None), TASK.c.project.is_not(None))
    .where(_assignee_runs, ~_assignee_runs.where(AGENT_RUN.c.ended_at.is_(None)))
    .order_by(TASK.c.priority, TASK.c.id)
)


def find_best_slice(tx: Transaction, name: str, project: str | None = None) -> Task | None:
    return tx.fetch_first(
        _BEST_ELIGIBLE_IN_PROJECT if project else _BEST_ELIGIBLE, claimant=name, project=project
    )


def has_ready_slice_in_project(tx: Transaction, project: str) -> bool:
    return tx.fetch_first(_ANY_READY_IN_PROJECT, project=project) is not None


def is_excluded_for_all_agents(tx: Transaction, task: Task) -> bool:
    """Return whether `task` is excluded for every agent, regardless of the agent's name."""
    return tx.fetch_first(_IS_EXCLUDED, task=task.id, claimant="") is not None


def is_eligible_for_agent(tx: Transaction, name: str, task_id: int) -> bool:
    return tx.fetch_first(_IS_ELIGIBLE, task=task_id, claimant=name) is not None


def start_local_runs(tx: Transaction) -> list[AgentRun]:
    """Start runs for idle local agents, and return all active local runs, existing and new."""
    _resolve_unserviceable_requests(tx)
    if not is_paused(tx):
        for role in _ROLE_PRIORITY:
            for name in registry.list_agents_with_role(tx.settings, role):
                while _try_start_local_run(tx, name, role):
                    pass
    return [run for run in runs.list_active_runs(tx) if not run.worker]


def can_run_role(tx: Transaction, role: AgentRole) -> bool:
    """Return whether a request for `role` will be served soon, not delayed by a quota, a cap or a pause."""
    has_available_agent = any(
        availability.is_available(tx, name) for name in registry.list_agents_with_role(tx.settings, role)
    )
    return (
        has_available_agent
        and not is_paused(tx)
        and (budget.has_remaining_budget(tx) or bool(runs.list_active_runs(tx)))
    )


def start_remote_runs(tx: Transaction) -> None:
    held_by_worker = _reconcile_held_slices(tx)
    ready_projects = _find_ready_projects(tx)
    if not (held_by_worker or ready_projects) or is_paused(tx):
        return
    active_runs = runs.list_active_remote_runs(tx)
    worker_load = Counter(run.worker for run in active_runs)
    agent_load = Counter(run.agent for run in active_runs)
    # Round-robin, starting with the least loaded worker.
    worker_queue = deque(sorted(registry.list_polling_workers(tx), key=lambda name: worker_load[name]))
    while worker_queue and (ready_projects or any(held_by_worker.values())):
        worker = tx.find_rows(Worker, name=worker_queue.popleft())[0]
        held_tasks = held_by_worker.get(worker.name)
        eligible_projects = ready_projects.intersection(worker.projects)
        agent = _find_idle_agent(tx, worker, agent_load) if held_tasks or eligible_projects else None
        if agent is None:
            continue
        task = held_tasks.pop(0) if held_tasks else _find_best_slice_for_worker(tx, worker, eligible_projects)
        if task is None:
            continue
        if not budget.has_remaining_budget(tx):
            budget.escalate_exhausted_budget(tx)
            return
        _start_remote_run(tx, worker, agent, task)
        agent_load[agent] += 1
        ready_projects = _find_ready_projects(tx)
        worker_queue.append(worker.name)


def build_poll_response(
    tx: Transaction, worker: Worker, running: Collection[int], stopping: Collection[int]
) -> PollResponse:
    """Return the worker's new assignments and the runs that it must stop.

    An assignment is repeated until the worker acknowledges it, so a lost response loses no work.
    """
    runs_by_id = {run.id: run for run in runs.list_active_worker_runs(tx, worker.name)}
    return PollResponse(
        assignments=[
            _build_assignment(tx, run)
            for run in runs_by_id.values()
            if not (run.id in running or run.token_digest)
        ],
        stop=[
            run_id
            for run_id in running
            if run_id not in stopping and (run_id not in runs_by_id or must_stop_run(tx, runs_by_id[run_id]))
        ],
        lease_seconds=tx.settings.stale.worker.total_seconds(),
    )


def must_stop_run(tx: Transaction, run: AgentRun) -> bool:
    return bool(run.ended_at or get_job(tx, runs.get_run_job_id(run)).stop_requested_by)


def _try_start_local_run(tx: Transaction, name: str, role: AgentRole) -> bool:
    active_runs = runs.list_active_runs(tx)
    if sum(run.agent == name for run in active_runs) >= tx.settings.agents[name].slots:
        return False
    active_attempts = {AttemptRef.from_run(run) for run in active_runs}
    requests = _iter_requests(tx, name, role)
    request = next(((task, ref) for task, ref in requests if ref not in active_attempts), None)
    if request is None or not availability.is_available(tx, name):
        return False
    if not budget.has_remaining_budget(tx):
        budget.escalate_exhausted_budget(tx)
        return False
    task, attempt_ref = request
    if role is AgentRole.WORK and task.pending_action is TaskAction.COMPETE:
        update_attempt(tx, attempt_ref, worker=name)
    elif role is AgentRole.WORK and task.status is Status.PENDING:
        task = claims.claim_slice(tx, work_results.get_worker_actor(tx, name), task)
        attempt_ref = AttemptRef.from_task(task)
    runs.create_run(tx, name, role, task, attempt_ref)
    return True


def _iter_requests(tx: Transaction, name: str, role: AgentRole) -> Iterator[tuple[Task, AttemptRef]]:
    """Yield the tasks and attempts that the agent `name` could run in `role`, in order of preference."""
    if role is AgentRole.WORK:
        tasks = work_results.list_held_slices(tx, name)
    else:
        tasks = actions.list_tasks_awaiting_agent(tx, role)
    yield from ((task, AttemptRef.from_task(task)) for task in tasks)
    yield from competitions.list_candidates_awaiting(tx, role)
    if role is AgentRole.WORK and (best_slice := find_best_slice(tx, name)):
        yield best_slice, AttemptRef.from_task(best_slice)


def _resolve_unserviceable_requests(tx: Transaction) -> None:
    active_task_ids = {run.task_id for run in runs.list_active_runs(tx)}
    for name in registry.list_agents_with_role(tx.settings, AgentRole.WORK):
        worker = work_results.get_worker_actor(tx, name)
        for task in work_results.list_held_slices(tx, name):
            if task.id in active_task_ids or submissions.resubmit_if_review_expired(tx, worker, task):
                continue
            if not availability.is_available(tx, name):
                work_results.defer_slice(tx, task, f"{name} cannot run now.")
    if not registry.list_agents_with_role(tx.settings, AgentRole.WORK):
        for _, candidate in competitions.list_candidates_awaiting(tx, AgentRole.WORK):
            competitions.eliminate_candidate(tx, candidate, "No agent has the role work any more.")
    if not registry.list_agents_with_role(tx.settings, AgentRole.REVIEW):
        for task in actions.list_tasks_awaiting_agent(tx, AgentRole.REVIEW):
            review_requests.request_review(tx, actions.finish_agent_request(tx, task))
    has_planner = bool(registry.list_agents_with_role(tx.settings, AgentRole.PLAN))
    for task in actions.list_tasks_awaiting_agent(tx, AgentRole.PLAN):
        is_waiting_for_correction = task.kind is TaskKind.SLICE and task.id not in active_task_ids
        if task.kind is TaskKind.STORY and not has_planner:
            actions.finish_agent_request(tx, task)
        elif is_waiting_for_correction and not can_run_role(tx, AgentRole.PLAN):
            plan_results.abandon_planning(tx, task, "the planner cannot run now.")
    plan_results.escalate_uncorrected_slices(tx)


def _reconcile_held_slices(tx: Transaction) -> dict[str, list[Task]]:
    """Return the slices that their workers should continue, by worker name."""
    held_by_worker = defaultdict(list)
    for task in tx.fetch_rows(_HELD_BETWEEN_RUNS):
        worker = tx.find_rows(Worker, name=task.assignee)[0]
        if submissions.resubmit_if_review_expired(tx, work_results.get_worker_actor(tx, worker.name), task):
            continue
        has_available_agent = any(
            availability.is_available(tx, agent) for agent in registry.get_agent_slots(worker)
        )
        is_connected = worker.presence is WorkerPresence.CONNECTED
        if has_available_agent and is_connected and task.project in worker.projects:
            held_by_worker[worker.name].append(task)
        else:
            work_results.defer_slice(tx, task, f"{worker.name} cannot run now.")
    return held_by_worker


def _find_ready_projects(tx: Transaction) -> set[str]:
    return {project for project in tx.settings.projects if has_ready_slice_in_project(tx, project)}


def _find_idle_agent(tx: Transaction, worker: Worker, load: Counter[str]) -> str | None:
    idle_agents = (agent for agent, slots in registry.get_agent_slots(worker).items() if load[agent] < slots)
    return next((agent for agent in idle_agents if availability.is_available(tx, agent)), None)


def _find_best_slice_for_worker(tx: Transaction, worker: Worker, eligible_projects: set[str]) -> Task | None:
    candidates = filter(None, (find_best_slice(tx, worker.name, project) for project in eligible_projects))
    return min(candidates, key=lambda task: (list(Priority).index(task.priority), task.id), default=None)


def _start_remote_run(tx: Transaction, worker: Worker, agent: str, task: Task) -> None:
    if task.status is Status.PENDING:
        task = claims.claim_slice(tx, work_results.get_worker_actor(tx, worker.name), task)
    run = runs.create_run(tx, agent, AgentRole.WORK, task, AttemptRef.from_task(task))
    job = begin_run(
        tx,
        BOT_ACTOR,
        runs.format_run_label(run),
        lane=Lane.REMOTE,
        host=worker.host,
        task_id=task.id,
        attempt=task.attempt,
    )
    tx.update_rows_returning(AgentRun, {"id": run.id}, worker=worker.name, job_id=job.id)
    tx.notify_topics(registry.get_worker_topic(worker.name))


def _build_assignment(tx: Transaction, run: AgentRun) -> Assignment:
    task = get_task(tx, run.task_id)
    job = get_job(tx, runs.get_run_job_id(run))
    project = tx.settings.projects.get(task.project) if task.project else None
    return Assignment(
        run=run.id,
        job=job.id,
        salt=job.salt,
        agent=run.agent.partition("/")[2],
        budget_usd=run.charged_usd,
        work_spec=work_results.build_work_spec(tx, AttemptRef.from_run(run)),
        setup=project.setup if project else None,
    )
