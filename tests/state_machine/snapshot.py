"""A snapshot of the store, taken once the bot has finished all background work."""

import asyncio
import copy
from collections import defaultdict

from crewboard.models.system import events, state
from crewboard.models.tables.agents import AgentRun, AgentState, Worker
from crewboard.models.tables.jobs import Job
from crewboard.models.tables.members import Member
from crewboard.models.tables.messages import Escalation
from crewboard.models.tables.plans import Plan, PlanSlice, Queue
from crewboard.models.tables.tasks import Attempt, Dependency, Recurrence, Task
from crewboard.scheduler import leader_election

CLOSED_STATUSES = ("completed", "cancelled")
STOPPED_STATUSES = ("blocked", "errored", "unmerged")
_TIMEOUT_SECONDS = 35
_IDLE_WAIT_FILES = tuple(
    f"asyncio/{name}.py" for name in ("locks", "queues", "streams", "taskgroups", "tasks")
)


class Snapshot:
    """The stored rows, read without any of the product's business logic."""

    def __init__(self, tx):
        self.tasks = {task.id: task for task in tx.find_rows(Task)}
        self.attempts = _group_rows(tx.find_rows(Attempt), lambda attempt: attempt.task_id)
        self.links = _group_rows(tx.find_rows(Dependency), lambda link: link.task_id)
        self.plans = {plan.id: plan for plan in tx.find_rows(Plan)}
        self.slice_rows = {slice_row.task_id: slice_row for slice_row in tx.find_rows(PlanSlice)}
        self.queues = {queue.name: queue for queue in tx.find_rows(Queue)}
        self.escalations = {row.subject: row for row in tx.find_rows(Escalation) if not row.closed_at}
        self.jobs = {job.id: job for job in tx.find_rows(Job)}
        self.runs = {run.id: run for run in tx.find_rows(AgentRun)}
        self.agents = {state.name: state for state in tx.find_rows(AgentState)}
        self.workers = {worker.name: worker for worker in tx.find_rows(Worker)}
        self.members = {
            row.name: copy.replace(row, seen_at=None) for row in tx.find_rows(Member) if not row.removed_at
        }
        self.recurrences = tx.find_rows(Recurrence)
        self.paused = state.is_paused(tx)

    def list_differences(self, other):
        return [name for name, rows in vars(self).items() if rows != vars(other)[name]]

    def list_slices(self, *statuses):
        tasks = self.tasks.values()
        return [task for task in tasks if task.kind == "slice" and (not statuses or task.status in statuses)]

    def list_stories(self):
        return [task for task in self.tasks.values() if task.kind == "story"]

    def list_open_tasks(self):
        return [task for task in self.tasks.values() if task.status not in CLOSED_STATUSES]

    def list_story_slices(self, story_id):
        return [task for task in self.tasks.values() if task.story_id == story_id]

    def list_prerequisites(self, task):
        return [self.tasks[link.after_id] for link in self.links.get(task.id, ())]

    def list_queued_plans(self, name):
        """Return the plans in the queue `name`, front first."""
        plans = [plan for plan in self.plans.values() if plan.location == "queue" and plan.queue == name]
        return sorted(plans, key=lambda plan: plan.position)

    def is_awaiting_admission(self, task):
        plan = self.plans.get(task.story_id)
        return bool(plan and plan.location != "pool" and not plan.activated_at)

    def is_ready(self, task):
        """Return whether `task` is pending and waits for neither a prerequisite nor its queue."""
        has_incomplete_prerequisite = any(
            other.status != "completed" for other in self.list_prerequisites(task)
        )
        return (
            task.status == "pending"
            and not has_incomplete_prerequisite
            and not self.is_awaiting_admission(task)
        )


async def wait_for_idle_snapshot(board, after_event_id, *, jobs_can_end):
    """Wait until the bot is idle, then return a snapshot and the new events. Runs on the bot's event loop.

    Pending work in the store is not consulted, so a bot that missed a wake-up is observed idle with work undone.
    """

    def read_snapshot(tx):
        running = [job for job in tx.find_rows(Job, status="running") if job.lane not in ("run", "remote")]
        if busy := [job for job in running if jobs_can_end or job.stop_requested_by or not job.pid]:
            return busy, None
        return [], (Snapshot(tx), events.list_events_after(tx, after_event_id, 1_000_000))

    loop, poll_interval = asyncio.get_running_loop(), 0.0005
    deadline = loop.time() + _TIMEOUT_SECONDS
    while True:
        if not (busy := await _find_runnable_tasks()):
            # This blocks the event loop, so no task can wake between the idle check and the read.
            busy, idle_state = board.read_store(read_snapshot)
            if idle_state:
                return idle_state
        assert loop.time() < deadline, f"The bot is not idle after {_TIMEOUT_SECONDS} s: {busy}"
        await asyncio.sleep(poll_interval)
        poll_interval = min(poll_interval * 1.6, 0.03)


async def _find_runnable_tasks():
    """Return a task that is runnable or waiting for a thread, in a list, or an empty list.

    A wake-up takes a few event loop iterations to arrive.
    """
    for _ in range(3):
        await asyncio.sleep(0)
        if runnable_task := next((task for task in asyncio.all_tasks() if not _is_idle(task)), None):
            return [runnable_task]
    return []


def _is_idle(task):
    # The election loop only listens for other processes of a PostgreSQL board, and there are none.
    if task is asyncio.current_task() or task.get_name() == leader_election.LOOP_NAME:
        return True
    if task._fut_waiter is None or task._fut_waiter.done():
        return False
    innermost = task.get_coro()
    while hasattr(innermost.cr_await, "cr_code"):
        innermost = innermost.cr_await
    return innermost.cr_code.co_filename.endswith(_IDLE_WAIT_FILES)


def _group_rows(rows, key):
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return dict(groups)
