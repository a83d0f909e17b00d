"""The demo scenario, with its repository, settings and clock.

It calls the regular operations as the owner, and prints the resulting board state.
"""

import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import UTC, datetime, time, timedelta
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

from crewboard.bot.demo import scripted_agent
from crewboard.bot.operations import get_catalog
from crewboard.bot.operations.framework import OperationRequest
from crewboard.bot.services import Services
from crewboard.models.core.datetimes import get_system_time
from crewboard.models.core.enums import STOPPED_STATUSES, Status
from crewboard.models.core.errors import StartupError
from crewboard.models.members.auth import BearerToken
from crewboard.models.reports import status
from crewboard.models.settings import Settings
from crewboard.models.system import events, pass_runs
from crewboard.models.tables.messages import OutboxMessage
from crewboard.models.tasks.views import TaskDetail
from crewboard.scheduler.git.command import run_git
from crewboard.scheduler.reconcile import TICK

START_TIME = time(22)
ANSWER_TIME = time(7, 40)
DIGEST_TIME = time(8, 30)

_REPOSITORY_FILES = {
    ".gitignore": "__pycache__/\n",
    "shop.py": "def total(prices):\n    return sum(prices)\n",
    "test_total.py": scripted_agent.TEST_FILE_TEMPLATE.format(
        "total", "self.assertEqual(shop.total([150, 50]), 200)"
    ),
}
_GIT_IDENTITY_OPTIONS = ("-c", "user.name=Crewboard", "-c", "user.email=crewboard@localhost")
_STATUS_TIMEOUT_SECONDS = 60
_STORY = {
    "title": "Discount codes at the checkout",
    "body": "Take a percentage off, and show what was saved.",
}


class DemoClock:
    """A clock that starts on the previous evening, runs at normal speed, and can be advanced."""

    def __init__(self, zone: ZoneInfo) -> None:
        self._zone = zone
        local_now = get_system_time().astimezone(zone)
        # The scenario ends at the most recent digest time.
        self._end_date = local_now.date()
        if local_now.time() < DIGEST_TIME:
            self._end_date -= timedelta(days=1)
        self.set_time(START_TIME)

    def __call__(self) -> datetime:
        return get_system_time() - self._offset

    def set_time(self, target_time: time | None) -> None:
        """Set the clock to `target_time`, or to the real time if it is None."""
        if target_time is None:
            self._offset = timedelta()
            return
        day = self._end_date - timedelta(days=1) if target_time == START_TIME else self._end_date
        self._offset = get_system_time() - datetime.combine(day, target_time, self._zone).astimezone(UTC)


async def create_demo_repository(path: Path) -> None:
    await run_git(path.parent, "init", "--quiet", "--initial-branch=main", path.name)
    for name, text in _REPOSITORY_FILES.items():
        (path / name).write_text(text, encoding="utf-8")
    await run_git(path, "add", "--all")
    await run_git(path, *_GIT_IDENTITY_OPTIONS, "commit", "--quiet", "--message=Open the shop")


def build_demo_settings(directory: Path, repository: Path) -> Settings:
    agent_settings = {
        "kind": "command",
        "command": [sys.executable, "-I", scripted_agent.__file__],
        "model": "scripted",
    }
    roles = {"planner": "plan", "coder": "work", "reviewer": "review"}
    return Settings.model_validate(
        {
            "server": {"port": 0},
            # The agents are Crewboard's own script, and the sandbox would leave cache directories behind.
            "sandbox": {"mode": "off"},
            "telegram": {"flood_limits": False},
            "worktrees": directory / "worktrees",
            "projects": {"shop": {"repo": repository, "check": scripted_agent.UNITTEST_COMMAND}},
            "agents": {name: agent_settings | {"roles": [role]} for name, role in roles.items()},
        }
    )


@dataclass
class DemoScenario:
    services: Services
    clock: DemoClock
    repository: Path
    # Called with a scene's name and its template data.
    print_scene: Callable[..., Awaitable[None]]

    async def run(self) -> None:
        story = await self.call_operation("story", **_STORY, queue="default", now=True)
        first_id, second_id = (slice_task.id for slice_task in story.slices)
        slices = [await self.call_operation("show", id=task_id) for task_id in (first_id, second_id)]
        await self.print_scene("planned", story=story, slices=slices)
        await self.call_operation("queue run")

        landed_task = await self._wait_for_status(first_id, Status.COMPLETED)
        await self.print_scene("check_failed", task=landed_task)
        await self.print_scene("landed", task=landed_task)

        blocked_task = await self._wait_for_status(second_id, Status.BLOCKED)
        (escalation,) = (await self.call_operation("escalations")).items
        await self.print_scene("parked", escalation=escalation)

        await self._advance_clock(ANSWER_TIME)
        answered_escalation = await self.call_operation("answer", id=blocked_task.escalation, option=1)
        completed_task = await self._wait_for_status(second_id, Status.COMPLETED)
        await self.print_scene("answered", escalation=answered_escalation, task=completed_task)

        await self._advance_clock(DIGEST_TIME)
        await self.print_scene("digest", result=await self._get_latest_digest())
        await self.print_scene("history", log=await run_git(self.repository, "log", "--format=%h %s", "main"))

    async def call_operation(self, operation: str, **params: Any) -> Any:
        owner = BearerToken(self.services.home.owner_token_path.read_text())
        request = OperationRequest(self.services, get_catalog()[operation], owner, params)
        return await request.wait_for_result(await request.start())

    async def _wait_for_status(self, task_id: int, expected: Status) -> TaskDetail:
        with self.services.store.notifier.subscribe(events.get_task_topic(task_id)) as subscription:
            while (task := await self.call_operation("show", id=task_id)).status is not expected:
                if task.status in STOPPED_STATUSES or not await subscription.wait(_STATUS_TIMEOUT_SECONDS):
                    raise StartupError(
                        f"The demo failed: #{task.id} is {task.status}, not {expected}. {task.reason or ''}",
                        "The demo needs git, bash and python3 on PATH. `doctor` checks this machine.",
                    )
        task_detail: TaskDetail = task
        return task_detail

    async def _advance_clock(self, target_time: time) -> None:
        """Advance the clock to `target_time`, then wait for the passes that became due."""
        store = self.services.store
        # The self-check would report any unfinished work as stalled for hours.
        await self._wait_until_idle()
        self.clock.set_time(target_time)
        store.notifier.publish_topics([TICK])
        await self._wait_until_idle()

    async def _wait_until_idle(self) -> None:
        store = self.services.store
        with store.notifier.subscribe(pass_runs.PASS_FINISHED_TOPIC) as subscription:
            while await store.read(lambda tx: pass_runs.get_due_passes(tx) or not status.is_bot_idle(tx)):
                await subscription.wait(0.05)

    async def _get_latest_digest(self) -> Any:
        digest_messages = await self.services.store.read(
            lambda tx: tx.find_rows(OutboxMessage, template="digest")
        )
        return digest_messages[-1].data["result"]
