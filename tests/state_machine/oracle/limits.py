"""Checks the limits on attempts, on agent runs and spending, and on jobs."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import timedelta

from tests.state_machine.oracle.roles import BOT, has_role, is_person
from tests.state_machine.oracle.transitions import CHECK_FIELDS

_SUBSTANTIVE_FIELDS = {"title", "plan", "acceptance", "after", *CHECK_FIELDS}
_MAX_AUTOMATIC_RETRIES = 2


@dataclass
class AttemptBudget:
    """A slice's attempt usage since a person last reset its budget."""

    min_used: int = 0
    # Every event that may be charged, so an upper bound on the attempts used.
    max_used: int = 0
    agent_has_granted: bool = False
    errors_retried_by_agents: int = 0
    errors_retried_by_bot: int = 0
    is_errored: bool = False


class AttemptLimitChecker:
    def __init__(self, budget):
        self._max_attempts = budget.attempts_per_slice
        self._budgets = defaultdict(AttemptBudget)

    def check_step(self, step):
        for event in step.events:
            if event.task_id and step.after.tasks[event.task_id].kind == "slice":
                self._apply_event(step, event, event.type.removeprefix("task:"))

    def _apply_event(self, step, event, event_name):
        attempt_budget, status = self._budgets[event.task_id], (event.data or {}).get("status")
        attempt_budget.max_used += event_name in ("rejected", "expired", "unclaimed", "reopened", "unmerged")
        attempt_budget.min_used += _is_attempt_charged(step, event, event_name)
        if (
            event_name == "retried"
            and event.actor == BOT
            and attempt_budget.is_errored
            and not _get_correction_author(step, event)
        ):
            attempt_budget.errors_retried_by_bot += 1
            assert attempt_budget.errors_retried_by_bot <= _MAX_AUTOMATIC_RETRIES, (
                f"#{event.task_id} exceeded the limit on automatic retries."
            )
        elif event_name in ("retried", "reopened") or (
            event_name == "edited" and _SUBSTANTIVE_FIELDS & set(event.text.split(", "))
        ):
            attempt_budget = self._grant_attempts(step, event, event_name, attempt_budget)
        elif event_name in ("checked", "rejected", "landed"):
            attempt_budget.errors_retried_by_bot = 0
        if event_name == "claimed" or (event_name, status) == ("rejected", "in_progress"):
            max_attempts = self._max_attempts * (1 + attempt_budget.agent_has_granted)
            assert attempt_budget.min_used < max_attempts, (
                f"#{event.task_id} continues after {attempt_budget.min_used} attempts with no grant from a person."
            )
        if event_name == "blocked" and event.text.startswith("The slice has used up"):
            assert attempt_budget.max_used >= self._max_attempts, (
                f"#{event.task_id} was stopped with attempts left."
            )
        if status:
            attempt_budget.is_errored = status == "errored"

    def _grant_attempts(self, step, event, event_name, attempt_budget):
        if is_person(step.before, _get_correction_author(step, event) or event.actor):
            self._budgets[event.task_id] = AttemptBudget(is_errored=attempt_budget.is_errored)
            return self._budgets[event.task_id]
        if not attempt_budget.agent_has_granted:
            # A reopen is charged to the budget that it replaces, which may already be exhausted.
            attempt_budget.min_used = min(attempt_budget.min_used, self._max_attempts)
        attempt_budget.agent_has_granted = True
        if event_name == "retried":
            attempt_budget.errors_retried_by_bot = 0
            attempt_budget.errors_retried_by_agents += attempt_budget.is_errored
            assert attempt_budget.errors_retried_by_agents <= 1, (
                f"Agents retried twice after an error of #{event.task_id}."
            )
        return attempt_budget


def _is_attempt_charged(step, event, event_name):
    if event_name == "unclaimed":
        attempts = step.after.attempts[event.task_id]
        has_failed = any((attempt.ended_at, attempt.outcome) == (event.at, "failed") for attempt in attempts)
        by_agent = (
            step.operation == "unclaim"
            and event.actor == step.member_name
            and not is_person(step.before, step.member_name)
        )
        return has_failed or by_agent
    if event_name == "reopened":
        return event.task_id in step.before.attempts and not is_person(step.before, event.actor)
    return event_name in ("rejected", "expired", "unmerged")


def _get_correction_author(step, event):
    """Return the author of the correction whose landing caused `event`. The grant is attributed to them."""
    plans = step.after.plans.values()
    plan = next((plan for plan in plans if event.text == f"The correction {plan.name} has landed."), None)
    return plan and step.after.tasks[plan.id].created_by


class SpendingLimitChecker:
    def __init__(self, settings):
        self._budget, self._agents = settings.budget, settings.agents
        self._renewed_at = None

    def check_step(self, step):
        for event in step.events:
            if event.type == "agent:budget_renewed":
                assert is_person(step.before, event.actor), "An agent raised the agents' budget."
                self._renewed_at = event.at
        for run_id in step.after.runs.keys() - step.before.runs.keys():
            self._check_run_start(step, step.after.runs[run_id])

    def _check_run_start(self, step, run):
        start, budget = run.started_at, self._budget
        since = max(filter(None, [start - timedelta(hours=24), self._renewed_at]))
        earlier_runs = [other for other in step.after.runs.values() if other.id < run.id]
        active_runs = [other for other in earlier_runs if not other.ended_at or other.ended_at > start]
        # A run whose agent never started is not counted.
        counted = [
            other
            for other in earlier_runs
            if other.started_at > since and (other.job_id or other in active_runs)
        ]
        dollars = sum(
            budget.usd_per_run if other in active_runs else other.cost_usd or 0 for other in counted
        )
        assert len(counted) < budget.agent_runs_per_day, f"Run {run.id} exceeds agent_runs_per_day."
        assert dollars + budget.usd_per_run <= budget.usd_per_day, f"Run {run.id} exceeds usd_per_day."
        slots = self._agents[run.agent].slots if run.agent in self._agents else 1
        assert sum(other.agent == run.agent for other in active_runs) < slots, f"Run {run.id} had no slot."
        assert not step.after.paused, f"Run {run.id} began while the bot was paused."
        assert not step.after.agents[run.agent].paused_by, (
            f"Run {run.id} started although its agent is paused."
        )


_JOB_TRANSITIONS = {
    None: {"pending", "running"},
    "pending": {"running", "cancelled"},
    "running": {"completed", "failed", "cancelled", "retrying"},
    "retrying": {"running", "cancelled"},
    "failed": {"pending"},
    "cancelled": {"pending"},
    "completed": set(),
}
_SLOT_SETTINGS = {
    "command": "max_concurrency",
    "agent": "agent_slots",
    "check": "check_slots",
    "landing": "landing_slots",
}


class JobLimitChecker:
    def __init__(self):
        self._config = dict.fromkeys(_SLOT_SETTINGS.values(), 3) | {"agent_slots": 16, "max_pending": 100_000}
        # The lane and status of each job, by id.
        self._jobs = {}

    def check_step(self, step):
        for event in step.events:
            if event.type == "queue:configured":
                assert has_role(step.before, event.actor, "owner"), (
                    f"{event.actor} changed a setting without being an owner."
                )
                self._config = event.data
            elif event.type.startswith("job:") and "status" in event.data:
                self._apply_transition(
                    step, int(event.data["job_id"][1:]), event.data["lane"], event.data["status"]
                )
        counts = Counter(self._jobs.values())
        for job in step.after.jobs.values():
            assert self._jobs[job.id] == (job.lane, job.status), (
                f"j{job.id} became {job.status} with no event."
            )
            assert job.retries <= job.max_retries, f"j{job.id} exceeds max_retries."
            if job.status == "pending" and not step.after.paused:
                assert counts[job.lane, "running"] >= self._get_slot_count(job.lane), (
                    f"j{job.id} is pending although a slot is free."
                )
        for job_id in step.before.jobs.keys() - step.after.jobs.keys():
            assert self._jobs[job_id][1] in ("completed", "failed", "cancelled"), (
                f"j{job_id} was deleted before it finished."
            )

    def _apply_transition(self, step, job_id, lane, status):
        previous_status, counts = self._jobs.get(job_id, (lane, None))[1], Counter(self._jobs.values())
        assert status in _JOB_TRANSITIONS[previous_status], (
            f"j{job_id} went from {previous_status} to {status}."
        )
        assert lane == "command" or previous_status not in ("failed", "cancelled", "retrying"), (
            f"The bot's j{job_id} ran twice."
        )
        if status == "running" and lane in _SLOT_SETTINGS:
            assert not step.after.paused, f"j{job_id} started while the bot was paused."
            assert counts[lane, "running"] < self._get_slot_count(lane), f"j{job_id} had no slot."
            older = [
                other for other, state in self._jobs.items() if other < job_id and state == (lane, "pending")
            ]
            assert previous_status == "retrying" or not older, f"j{job_id} started before {older}."
        if (lane, status) == ("command", "pending"):
            assert counts[lane, status] < self._config["max_pending"], (
                f"j{job_id} was enqueued beyond max_pending."
            )
        self._jobs[job_id] = (lane, status)

    def _get_slot_count(self, lane):
        return self._config[_SLOT_SETTINGS[lane]]
