"""A simulation of one board and its members. After each step it waits until idle and runs the oracle."""

import itertools
import random
from collections import Counter
from dataclasses import dataclass, field

from crewboard.models.core.datetimes import parse_duration
from tests.state_machine.oracle import Oracle
from tests.state_machine.snapshot import CLOSED_STATUSES, Snapshot, wait_for_idle_snapshot
from tests.support.clients import Client
from tests.support.wait_utils import wait_until

# One permanent member for each combination of role and agent flag.
PERMANENT_MEMBERS = {
    "owner": ("owner", False),
    "manager": ("orchestrator", False),
    "judge": ("orchestrator", True),
    "author": ("worker", False),
    "robot": ("worker", True),
}
# These members change roles, are removed and are added again.
TRANSIENT_MEMBERS = {"visitor": ("orchestrator", False), "contractor": ("worker", True)}
_INVALID_CHOICE_PROBABILITY = 0.12


@dataclass
class Step:
    # None for an external event.
    member_name: str | None
    operation: str
    params: dict
    before: Snapshot
    confirmed: bool = False
    is_repeat: bool = False
    status: int = 200
    # None if the response was requested as text.
    data: dict | None = None
    response_text: str = ""
    after: Snapshot | None = None
    events: list = field(default_factory=list)

    @property
    def ok(self):
        return self.status == 200

    def __str__(self):
        params = " ".join(f"{name}={str(value)[-300:]}" for name, value in self.params.items())
        lines = [f"{self.member_name or '*'}: {self.operation} {params}"]
        lines += [] if self.ok else [f"    error: {' '.join(self.response_text[:300].split())}"]
        for event in self.events:
            if not event.type.startswith(("job:", "pass:")):
                note = (event.text or "")[:100].replace("\n", " ")
                lines.append(f"    #{event.task_id} {event.type} by {event.actor} {event.data or ''} {note}")
        return "\n".join(lines)


class CoverageStats:
    """What a run has covered."""

    def __init__(self):
        self.step_count = 0
        self.transitions = Counter()
        self.successes = Counter()
        self.attempts = Counter()
        self.escalation_causes = Counter()

    def __str__(self):
        edges = sorted(self.transitions.items(), key=lambda item: item[1])
        return (
            f"{self.step_count} steps, {self.successes.total()} successful calls of {len(self.successes)} operations, "
            f"{self.transitions.total()} transitions of {len(edges)} kinds.\nRarest: "
            + ", ".join(f"{' '.join(edge)} {count}" for edge, count in edges[:6])
            + f"\nEscalations: {dict(self.escalation_causes)}"
        )


class Simulation:
    def __init__(self, board, environment, coverage, tracebacks):
        self.board = board
        self.environment = environment
        self.coverage = coverage
        self._tracebacks = tracebacks
        self._start_bot()
        self.rng = random.Random(0)
        # When set, this member performs the action, even if not eligible.
        self.forced_member = None
        # When set, actions choose only valid targets.
        self.is_valid_only = False
        self.history = []
        # Telegram accounts by member name, created on first use.
        self.telegram_users = {}
        self.numbers = itertools.count(1)
        self._clients = {"owner": board.owner}
        self._last_event_id = 0
        self.snapshot, _ = self._wait_until_idle()
        self._oracle = Oracle(board.settings, environment, coverage)
        for name, (role, is_agent) in (PERMANENT_MEMBERS | TRANSIENT_MEMBERS).items():
            if name != "owner":
                self.call_operation("owner", "member add", name=name, role=role, agent=is_agent)

    def call_operation(self, member_name, operation, /, *, confirmed=False, **params):
        params = {name: value for name, value in params.items() if value is not None}
        headers = {"Crewboard-Confirmed": "yes"} if confirmed else {}
        may_vary_headers = not operation.startswith(("member", "worker", "open"))
        if may_vary_headers and self.rng.random() < 0.3:
            headers["Accept"] = "text/plain"
        # `show` and `heartbeat` store no idempotency key, and each call by the holder renews the lease.
        if may_vary_headers and self.rng.random() < 0.05 and operation not in ("show", "heartbeat"):
            headers["Idempotency-Key"] = str(next(self.numbers))
        step = self._send_request(Step(member_name, operation, params, self.snapshot, confirmed), headers)
        if step.ok and "Idempotency-Key" in headers:
            self._send_request(
                Step(member_name, operation, params, self.snapshot, confirmed, is_repeat=True), headers
            )
        if step.data and "token" in step.data:
            self._clients[step.data["name"]] = Client(self.board, step.data["name"], step.data["token"])
        return step

    def call_custom_operation(self, member_name, operation, action):
        """Run a stream or chat command as a step. `action` takes the client and returns an HTTP status."""
        step = Step(member_name, operation, {}, self.snapshot)
        self.history.append(step)
        step.status = action(self._clients[member_name])
        return self._check_step(step)

    def apply_external_event(self, description, action, **params):
        step = Step(None, description, params, self.snapshot)
        self.history.append(step)
        action()
        return self._check_step(step)

    def advance_clock(self, duration):
        def advance_time():
            self.board.clock.set_time(self.board.clock.time + parse_duration(duration))
            self.board.run_coroutine(self._publish_tick())

        return self.apply_external_event("advance clock", advance_time, duration=duration)

    def restart_bot(self):
        def stop_and_start():
            self.board.stop()
            self._start_bot()

        self.apply_external_event("restart bot", stop_and_start)

    def set_barrier(self, *, is_open):
        if is_open != self.environment.is_barrier_open:
            self.apply_external_event(
                "set barrier", lambda: self.environment.set_barrier(is_open=is_open), is_open=is_open
            )

    def set_tool_state(self, state):
        if state != self.environment.tool_state:
            self.apply_external_event(
                "set tool state", lambda: self.environment.set_tool_state(state), state=state
            )

    def set_agent_behavior(self, agent, behavior, cost=0.25):
        if agent in self.board.settings.agents:
            self.apply_external_event(
                agent,
                lambda: self.environment.set_agent_behavior(agent, behavior, cost),
                behavior=behavior,
                cost=cost,
            )

    def check_main_branch(self):
        self._oracle.check_main_branch()

    def choose_optional(self, value, probability=0.3):
        return value if not self.is_valid_only and self.rng.random() < probability else None

    def choose_candidate(self, candidates, fallbacks=()):
        """Return one of `candidates`, or occasionally one of `fallbacks`. Return None if both are empty."""
        candidates, fallbacks = list(candidates), list(fallbacks)
        if fallbacks and (not candidates or self.choose_optional(True, _INVALID_CHOICE_PROBABILITY)):
            return self.rng.choice(fallbacks)
        return self.rng.choice(candidates) if candidates else None

    def choose_member(self, role="worker", *, candidates=None):
        if self.forced_member:
            return self.forced_member
        roles = {"worker": ("worker", "orchestrator", "owner"), "orchestrator": ("orchestrator", "owner")}
        current_members = [
            member for member in self.snapshot.members.values() if member.name in self._clients
        ]
        authorized_names = [
            member.name for member in current_members if member.role in roles.get(role, ["owner"])
        ]
        return self.choose_candidate(
            [name for name in authorized_names if candidates is None or name in candidates], self._clients
        )

    def choose_task(self, *statuses, kind="slice", where=lambda task: True):
        """Choose a task in `statuses`, or any open task. Prefer the newest, so that some reach late states."""
        tasks = list(self.snapshot.tasks.values())
        candidates = [
            task
            for task in tasks
            if kind in (None, task.kind)
            and (task.status in statuses if statuses else task.status not in CLOSED_STATUSES)
            and where(task)
        ]
        return self.choose_candidate(candidates[-6:] if self.rng.random() < 0.6 else candidates, tasks)

    def _start_bot(self):
        """Start the bot, and wait for its first Telegram poll.

        On connecting, the bot invites the owner. A bot that awaits Telegram's response looks idle, so that event
        would otherwise be attributed to the next step.
        """
        if not self.board.telegram:
            self.board.start()
            return
        calls = self.board.telegram.calls
        first_call_index = len(calls)
        self.board.start()

        def has_polled():
            methods = [method for method, _ in calls[first_call_index:]]
            # A poll before getMe is a late request of the previous bot.
            return "getMe" in methods and "getUpdates" in methods[methods.index("getMe") :]

        wait_until(has_polled, "the bot to poll Telegram")

    def _send_request(self, step, headers):
        self.history.append(step)
        client = self._clients[step.member_name]
        if step.operation.startswith("worker "):
            response = client.send_request(
                "POST", f"/api/{step.operation.replace(' ', '/')}", json=step.params
            )
        else:
            response = client.request_operation(step.operation, step.params, headers)
        step.status, step.response_text = response.status_code, response.text
        if step.ok and "Accept" not in headers:
            step.data = response.json()["data"]
        return self._check_step(step)

    def _check_step(self, step):
        step.after, step.events = self._wait_until_idle()
        self.snapshot = step.after
        assert not self._tracebacks, self._tracebacks.pop()
        self._oracle.check_step(step, self.board.clock.time)
        self.coverage.step_count += 1
        if step.member_name:
            self.coverage.attempts[step.operation, step.member_name] += 1
            self.coverage.successes += {step.operation: step.ok}
        return step

    def _wait_until_idle(self):
        jobs_can_end = self.environment.is_barrier_open
        snapshot, events = self.board.run_coroutine(
            wait_for_idle_snapshot(self.board, self._last_event_id, jobs_can_end=jobs_can_end)
        )
        if events:
            self._last_event_id = events[-1].id
        return snapshot, events

    async def _publish_tick(self):
        self.board.trigger_tick()
