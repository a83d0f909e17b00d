"""Running bots on which benchmark cases are set up and timed."""

import json
import subprocess
import time
from contextlib import contextmanager
from datetime import UTC, datetime
from itertools import count, pairwise
from pathlib import Path

from sqlalchemy import bindparam, select, update

from crewboard.bot.operations.framework.registry import OPERATION_REGISTRY
from crewboard.models.core.enums import BOT_ACTOR, Priority, Role, Status
from crewboard.models.core.field_types import MAX_LIST_LENGTH, MAX_TEXT_LENGTH
from crewboard.models.members import members
from crewboard.models.plans.schema import MAX_SLICES
from crewboard.models.settings import Settings
from crewboard.models.store import Statement
from crewboard.models.system import events
from crewboard.models.tables.messages import ESCALATION
from crewboard.models.tables.tasks import DEPENDENCY, TASK, Dependency, Task
from crewboard.models.tasks import edits, records
from crewboard.models.tasks.edits import MAX_TOTAL_COMMENT_LENGTH
from tests.benchmarks import backlog, chats
from tests.benchmarks.operations import clients
from tests.support.telegram.users import Group

# The timed member has been the assignee of more than half of the board's slices.
TIMED_MEMBER, WORKER, REMOTE, OTHER = backlog.WORKERS
TITLE = "Fix the export of invoices"
# The maximum that leaves capacity for one more comment.
LONG_COMMENT_COUNT = MAX_TOTAL_COMMENT_LENGTH // MAX_TEXT_LENGTH - 1
CHAIN_LENGTH = 2000

_REPOSITORY_SCRIPT = (
    "git init -q -b main; git -c user.name=Bench -c user.email=bench@example.invalid commit -qm First"
)


class BenchmarkBoard:
    """A board of a given size with short texts. Cases use it to create new tasks, plans and jobs."""

    text = "It ran 41 tests in 3.2 s, and all passed."
    PLAN_SLICES = 5

    def __init__(self, program, bot, person):
        self.bot, self.person, self._numbers = bot, person, count(1)
        with self.open_transaction() as tx:
            members.update_member(tx, members.get_member(tx, TIMED_MEMBER), role=Role.OWNER, is_agent=False)
        chats.time_reply(
            person, f"/start {bot.call_api('POST', f'/api/members/{TIMED_MEMBER}/invite')['code']}"
        )
        self._rest = {name: clients.RestClient(bot, bot.issue_token(name)) for name in (WORKER, REMOTE)}
        token = bot.issue_token(TIMED_MEMBER)
        self._rest[TIMED_MEMBER] = clients.RestClient(bot, token)
        self.clients = {
            "Chat": clients.ChatClient(person),
            "CLI": clients.CliClient(program, bot, token),
            "REST": self._rest[TIMED_MEMBER],
            "MCP": clients.McpClient(bot, token),
        }
        self.team = Group(person.telegram)
        self.use_team_chat()
        self("pause", agent="robot")
        self.seed_data()

    def __call__(self, operation, /, by=TIMED_MEMBER, **params):
        """Execute `operation` without timing it, and return its data."""
        return self._rest[by].fetch_data(OPERATION_REGISTRY[operation], params)

    def get_client(self, name, operation):
        return self._rest[REMOTE] if operation.name.startswith("worker ") else self.clients[name]

    def open_transaction(self):
        return self.bot.home.get_database(Settings()).open_transaction(
            Settings(), datetime.now(UTC), writing=True
        )

    def use_team_chat(self):
        """Route notifications to the team chat, so that they are not mistaken for replies."""
        chats.time_reply(self.person, "/here", chat=self.team)

    def wait_for_empty_outbox(self):
        started_at = time.monotonic()
        while self("status")["unsent_messages"]:
            elapsed_seconds = time.monotonic() - started_at
            assert elapsed_seconds < 120, "The outbox is not empty after 120 s."
            time.sleep(elapsed_seconds / 4)

    def seed_data(self):
        """Create data so that no list is empty."""
        for _ in range(10):
            self("ask", by=WORKER, id=self.add_claimed_slice(by=WORKER), question=self.text)
            self("add", title=TITLE, every="1w")
        self.shown_plan, self.shown_job, self.shown_slice = self.add_plan(), self.run_job(), self.add_slice()

    def generate_name(self):
        return f"name{next(self._numbers)}"

    def add_slice(self, by=TIMED_MEMBER, **params):
        return self("add", by, title=TITLE, plan=self.text, **params)["id"]

    def create_prerequisites(self):
        """Return the IDs of tasks that a slice can depend on."""
        return [self("add", title=TITLE)["id"]]

    def add_claimed_slice(self, by=TIMED_MEMBER):
        return self("claim", by, id=self.add_slice())["id"]

    def build_plan_file(self, name, title=TITLE):
        slices = [
            {"key": f"s{n}", "title": title, "after": [f"s{n - 1}"][:n]} for n in range(self.PLAN_SLICES)
        ]
        slices[0]["plan"] = self.text
        return json.dumps({"name": name, "slices": slices})

    def add_plan(self, **params):
        return self("plan add", file=self.build_plan_file(self.generate_name()), **params)["name"]

    def run_job(self, last_command="true"):
        job = self("job enqueue", command=f"echo '{self.text[:-100]}'; {last_command}", max_retries=0)
        return self("job wait", id=job["id"])["id"]


class LongTextBoard(BenchmarkBoard):
    """Every text has the maximum length, and every slice has many comments of that length."""

    text = " ".join(item.title for item in backlog.generate_tasks(MAX_TEXT_LENGTH // 30))[:MAX_TEXT_LENGTH]

    def add_slice(self, by=TIMED_MEMBER, **params):
        task_id = super().add_slice(by, **params)
        with self.open_transaction() as tx:
            # The comments repeat the slice's plan, whose words are already in the search index.
            for _ in range(LONG_COMMENT_COUNT):
                events.record_event(tx, BOT_ACTOR, "task:commented", task_id, text=self.text)
        return task_id


_DEPENDENT_IDS = select(DEPENDENCY.c.task_id).where(DEPENDENCY.c.after_id == bindparam("old"))
_MOVE_DEPENDENTS = [
    update(ESCALATION)
    .where(ESCALATION.c.task_id.in_(_DEPENDENT_IDS), ESCALATION.c.closed_at.is_(None))
    .values(closed_at=ESCALATION.c.raised_at),
    update(TASK).where(TASK.c.id.in_(_DEPENDENT_IDS)).values(status=Status.PENDING, waiting_on=1),
    update(DEPENDENCY).where(DEPENDENCY.c.after_id == bindparam("old")).values(after_id=bindparam("new")),
]


class DependencyChainBoard(BenchmarkBoard):
    """Every slice has many prerequisites and thousands of direct and transitive dependents.

    Thousands more slices are reserved for another member or are queued. All of these rank first for a claim.
    """

    PLAN_SLICES = MAX_SLICES

    def seed_data(self):
        with self.open_transaction() as tx:

            def add_slices(slice_count):
                return [
                    edits.add_slice(tx, BOT_ACTOR, TITLE, priority=Priority.URGENT)
                    for _ in range(slice_count)
                ]

            def add_dependency(task, prerequisite):
                tx.insert_row(Dependency, task_id=task.id, after_id=prerequisite.id)
                records.update_task(tx, task, waiting_on=1)

            (root,) = add_slices(1)
            direct_dependents = add_slices(CHAIN_LENGTH)
            chain = add_slices(CHAIN_LENGTH)
            for task in direct_dependents:
                add_dependency(task, root)
            for previous, task in pairwise([direct_dependents[-1], *chain]):
                add_dependency(task, previous)
            for task in add_slices(CHAIN_LENGTH):
                records.update_task(tx, task, reserved_for=OTHER)
            self._root_id = root.id
            self._completed_ids = [
                task.id for task in tx.find_rows(Task, status=Status.COMPLETED)[-MAX_LIST_LENGTH:]
            ]
        self("queue create", queue="later")
        for _ in range(CHAIN_LENGTH // MAX_SLICES):
            self.add_plan(queue="later")
        super().seed_data()

    def add_slice(self, by=TIMED_MEMBER, **params):
        task_id = super().add_slice(by, after=self._completed_ids, **params)
        with self.open_transaction() as tx:
            for statement in _MOVE_DEPENDENTS:
                tx.execute_statement_returning(Statement(statement), old=self._root_id, new=task_id)
        self._root_id = task_id
        return task_id

    def create_prerequisites(self):
        return [*super().create_prerequisites(), *self._completed_ids[1:]]


@contextmanager
def run_board(context, board_class, tasks):
    """Yield a `board_class` instance on a bot with `tasks` tasks.

    With two projects, neither is the default. The agent is paused, but the bot still queries for its work.
    """
    environments = {name: context.create_environment() for name in ("app", "site")}
    for environment in environments.values():
        command = ["bash", "-ec", f"{_REPOSITORY_SCRIPT} --allow-empty"]
        subprocess.run(command, env=environment, cwd=environment["HOME"], check=True)
    settings = {
        "projects": json.dumps(
            {name: {"repo": str(Path(env["HOME"]))} for name, env in environments.items()}
        ),
        "agents": json.dumps({"robot": {"kind": "command", "roles": ["work"], "command": ["true"]}}),
        "budget__usd_per_day": 10_000,
        "server__public_url": "https://board.example.invalid",
        "schedule__sweep_every": "1w",
        "telegram__flood_limits": False,
    }
    with chats.run_bot_with_owner(context, tasks, **settings) as (bot, owner):
        yield board_class(context.crewboard, bot, type(owner)(owner.telegram, TIMED_MEMBER))
