"""Checks the transition table and the separation of duties by replaying the event log."""

from collections import defaultdict
from dataclasses import dataclass, field
from datetime import datetime

from tests.state_machine.oracle.roles import BOT, COMPETITION, RUNNER, can_orchestrate, has_role, is_person
from tests.state_machine.snapshot import STOPPED_STATUSES

_ROWS = """
accepted  | proposed                   | pending             | orchestrator
claimed   | pending                    | in_progress         | anyone
unclaimed | in_progress                | pending             | holder orchestrator
expired   | in_progress                | pending             | bot
reported  | in_progress                | review              | holder
approved  | review                     | completed landing   | orchestrator
rejected  | review                     | in_progress pending | orchestrator
sent_back | review                     | in_progress pending | bot
landed    | landing                    | completed           | bot
unmerged  | landing                    | unmerged            | bot
blocked   | pending in_progress review | blocked             | holder bot
errored   | in_progress review landing | errored             | bot
retried   | blocked                    | pending in_progress review         | orchestrator
retried   | errored                    | pending in_progress review landing | orchestrator
retried   | unmerged                   | pending review landing             | orchestrator
cancelled | proposed pending in_progress review blocked errored unmerged | cancelled | orchestrator
reopened  | completed cancelled        | pending             | orchestrator
"""
# The permitted actors, by event, source status and target status.
TRANSITION_TABLE = {
    (event, source, target): actor_kinds
    for (event,), sources, targets, actor_kinds in (
        map(str.split, row.split("|")) for row in _ROWS.strip().splitlines()
    )
    for source in sources
    for target in targets
}
CHECK_FIELDS = {"proves", "keeps", "protect", "run", "cwd", "project"}


@dataclass
class TaskState:
    """A task's state, derived only from its events."""

    status: str | None = None
    since: datetime | None = None
    holder: str | None = None
    reserved_for: str | None = None
    past_holders: set = field(default_factory=set)
    # The status that the task had when it last stopped.
    stopped_from_status: str | None = None
    has_passed_checks: bool = False
    commit: str | None = None
    # Owners who have confirmed an override to approve their own work.
    overriding_owners: set = field(default_factory=set)


class TransitionChecker:
    def __init__(self, settings, environment, coverage):
        self._settings, self._environment, self._coverage = settings, environment, coverage
        self.task_states = defaultdict(TaskState)
        self.approved_commits, self.landed_commits = set(), set()

    def check_step(self, step):
        if step.operation == "verify" and step.ok and step.confirmed and step.params.get("override"):
            self.task_states[step.params["id"]].overriding_owners.add(step.member_name)
        for event in step.events:
            if event.task_id and event.type.startswith("task:"):
                self._apply_event(step, event, event.type.removeprefix("task:"))
        for task in step.after.tasks.values():
            task_state = self.task_states[task.id]
            assert task.status == task_state.status, f"#{task.id} became {task.status} with no event."
            if task.kind == "slice" and task.status in ("in_progress", "review"):
                assert task.assignee == task_state.holder, (
                    f"#{task.id} was assigned to {task.assignee} with no event."
                )
        for task_id, attempts in step.before.attempts.items():
            for old, new in zip(attempts, step.after.attempts[task_id], strict=False):
                assert old.evidence in (None, new.evidence), f"#{task_id} has lost an attempt's evidence."
                assert old.outcome in (None, new.outcome), f"An attempt at #{task_id} has ended twice."
            assert len(step.after.attempts[task_id]) >= len(attempts), f"#{task_id} has lost an attempt."

    def _apply_event(self, step, event, event_name):
        task_state = self.task_states[event.task_id]
        task = step.after.tasks[event.task_id]
        data = event.data or {}
        if event_name in ("reserved", "lapsed"):
            task_state.reserved_for = data["member"] if event_name == "reserved" else None
        elif event_name == "checked":
            task_state.has_passed_checks = True
        elif event_name == "edited" and CHECK_FIELDS & set(event.text.split(", ")):
            assert can_orchestrate(step.before, event.actor), f"A worker changed the checks of #{task.id}."
            assert event.actor not in task_state.past_holders, (
                f"The checks of #{task.id} were changed by {event.actor}, a past holder."
            )
            task_state.has_passed_checks = False
        if "status" not in data:
            return
        if event_name in ("added", "imported"):
            assert task_state.status is None, f"The id {task.id} was assigned twice."
            may_be_pending = event_name == "added" and can_orchestrate(step.before, event.actor)
            assert data["status"] != "pending" or may_be_pending, (
                f"#{task.id} was created as pending instead of proposed."
            )
        elif task.kind == "slice":
            self._check_transition(step, event, event_name, task_state, task)
            self._record_transition(event, event_name, task_state, step)
        task_state.status, task_state.since, task_state.reserved_for = data["status"], event.at, None

    def _check_transition(self, step, event, event_name, task_state, task):
        edge, actor = (event_name, task_state.status, event.data["status"]), event.actor
        assert edge in TRANSITION_TABLE, f"#{task.id} made a transition that is not in the table: {edge}."
        is_candidate = task_state.holder == COMPETITION and actor in self._settings.agents
        actor_matches = {
            "anyone": True,
            "holder": actor == task_state.holder or is_candidate,
            "orchestrator": can_orchestrate(step.before, actor),
            "bot": actor == BOT,
        }
        assert any(actor_matches[actor_kind] for actor_kind in TRANSITION_TABLE[edge]), (
            f"{actor} is not permitted this transition of #{task.id}: {edge}."
        )
        self._coverage.transitions[edge] += 1
        if rule := getattr(self, f"_when_{event_name}", None):
            rule(step, event, task_state, task)

    def _when_claimed(self, step, event, task_state, task):
        actor = event.actor
        allowed_actors = {step.member_name, RUNNER, COMPETITION, *self._settings.agents, *step.after.workers}
        assert actor in allowed_actors, f"#{task.id} was claimed for {actor}, who sent no request."
        incomplete_prerequisites = [
            other.id
            for other in step.after.list_prerequisites(task)
            if self.task_states[other.id].status != "completed"
        ]
        assert not incomplete_prerequisites, (
            f"#{task.id} was claimed before {incomplete_prerequisites} had completed."
        )
        assert task_state.reserved_for in (None, actor) or actor == COMPETITION, (
            f"#{task.id} was reserved for {task_state.reserved_for}, not {actor}."
        )
        assert bool(task.run) == (actor == RUNNER), (
            f"#{task.id} has run={task.run!r} and was claimed by {actor}."
        )

    def _when_approved(self, step, event, task_state, task):
        attempt = _get_ended_attempt(step, event)
        assert attempt.basis, f"The verdict on #{task.id} has no basis."
        if event.actor in task_state.past_holders:
            is_owner = has_role(step.before, event.actor, "owner") and is_person(step.before, event.actor)
            assert is_owner and event.actor in task_state.overriding_owners, (
                f"{event.actor} approved own work on #{task.id}."
            )
        assert (attempt.basis == "override") == (event.actor in task_state.past_holders), (
            f"#{task.id} has the wrong basis."
        )
        if task.project or task.proves or task.keeps or task.run:
            assert task_state.has_passed_checks, f"#{task.id} was approved before its checks had passed."
        files = self._environment.commits.get(attempt.commit, ())
        fails = any(check.endswith(f"! -e {name}") for check in task.keeps for name in files)
        assert not fails, f"#{task.id} was approved with a commit that fails its check."
        assert event.actor != BOT or task.proves or task.run, f"The bot approved #{task.id} with no proof."
        if not task.run:
            assert (event.data["status"] == "landing") == bool(task.project), (
                f"#{task.id} skipped its landing."
            )
        task_state.commit = attempt.commit
        self.approved_commits.add(attempt.commit)

    def _when_landed(self, step, event, task_state, task):
        self.landed_commits.add(task_state.commit)

    def _when_rejected(self, step, event, task_state, task):
        assert event.text, f"#{task.id} was rejected with no note."
        if event.data["status"] == "pending":
            is_blocked = any(
                e.type == "task:blocked" and (e.task_id, e.at) == (task.id, event.at) for e in step.events
            )
            assert is_blocked or task.run or task_state.holder not in step.before.members, (
                f"#{task.id} lost its holder."
            )

    def _when_sent_back(self, step, event, task_state, task):
        assert event.at - task_state.since >= self._settings.stale.review, f"#{task.id} was sent back early."

    def _when_expired(self, step, event, task_state, task):
        if task_state.holder not in step.before.workers:
            stale = self._settings.stale
            lease = stale.person_lease if is_person(step.before, task_state.holder) else stale.agent_lease
            assert event.at - task_state.since >= lease, f"The lease on #{task.id} ended early."

    def _when_retried(self, step, event, task_state, task):
        target = event.data["status"]
        if _is_retry_with_commit(step, event):
            return
        if task_state.status == "unmerged":
            assert target in ("pending", "landing"), f"#{task.id} returned to review with no new commit."
        elif task_state.stopped_from_status == "in_progress" and task_state.holder not in (
            RUNNER,
            *step.before.members,
        ):
            assert target == "pending", f"#{task.id} was returned to a removed member."
        else:
            assert target == task_state.stopped_from_status, (
                f"#{task.id} stopped at {task_state.stopped_from_status}, and resumed at {target}."
            )
        if event.actor == BOT and task_state.status != "errored":
            is_corrected = any(e.type == "plan:landed" for e in step.events)
            assert is_corrected or step.operation == "reopen", f"#{task.id} was retried without a request."

    def _record_transition(self, event, event_name, task_state, step):
        target = event.data["status"]
        if event_name in ("claimed", "reported") or (
            event_name == "retried" and _is_retry_with_commit(step, event)
        ):
            task_state.holder = event.actor
            task_state.past_holders.add(event.actor)
        if target in ("pending", "cancelled"):
            task_state.holder = None
        if target in STOPPED_STATUSES:
            task_state.stopped_from_status = task_state.status
        if target == "review":
            task_state.has_passed_checks = False
        elif target in ("pending", "in_progress"):
            task_state.overriding_owners.clear()


def _is_retry_with_commit(step, event):
    is_requested = step.operation == "retry" and "commit" in step.params and event.actor == step.member_name
    return is_requested and event.data["status"] == "review"


def _get_ended_attempt(step, event):
    return next(attempt for attempt in step.after.attempts[event.task_id] if attempt.ended_at == event.at)
