"""A complete bot for tests: on a thread of this process, which starts fast, or as `crewboard run`."""

import asyncio
import signal
import subprocess
import sys
import threading
from concurrent.futures import Future
from datetime import datetime
from functools import cached_property
from pathlib import Path

import httpx
import tomlkit
import uvloop

from crewboard.bot.app import start_services
from crewboard.bot.home import Home
from crewboard.models.core.datetimes import parse_duration
from crewboard.models.queues import scheduler
from crewboard.models.reports import status
from crewboard.models.settings import load_settings
from crewboard.models.settings.schema import parse_database_url
from crewboard.models.system import pass_runs
from crewboard.scheduler.reconcile import TICK
from tests.support.clients import CREWBOARD, Client, build_clean_environment
from tests.support.clock import ManualClock
from tests.support.clocked_run import run_with_manual_clock
from tests.support.forks import ForkedProcess
from tests.support.telegram.users import TelegramUser
from tests.support.wait_utils import TIMEOUT_SECONDS, wait_until

REPOSITORY = Path(__file__).parents[2]


class Board:
    """A bot under test. Keyword arguments are settings: `stale={"review": "1h"}`.

    With `peer`, it is another process of that board, with the same database, settings and clock but its own home
    directory.
    """

    def __init__(self, directory, telegram=None, *, peer=None, **settings):
        self.directory, self.telegram = directory, telegram
        self.home = Home(directory / "home")
        self.home.create_directories()
        self.clock = peer.clock if peer else ManualClock(directory / "clock")
        self.environment = build_clean_environment(directory, CREWBOARD_HOME=str(self.home.directory))
        self.http = httpx.Client(timeout=90, verify=False, trust_env=False)
        self._config = {"timezone": "UTC", "server": {"port": 0}, "telegram": {"flood_limits": False}}
        if telegram:
            self._config["telegram"] = {
                "token": telegram.token,
                "api_url": telegram.url,
                "flood_limits": False,
            }
        if peer:
            self._config, self.telegram = dict(peer._config), peer.telegram
        self.update_settings(**settings)

    def update_settings(self, **settings):
        """Write `settings` to the config file. They take effect at the next start."""
        for key, value in settings.items():
            self._config[key] = self._config.get(key, {}) | value if isinstance(value, dict) else value
        self.home.config_path.write_text(tomlkit.dumps(self._config))

    @cached_property
    def settings(self):
        return load_settings(self.home.config_path)

    @property
    def database(self):
        return self.home.get_database(
            self.settings.model_copy(update={"database": parse_database_url(self._config.get("database"))})
        )

    def start(self):
        self.home.address_path.unlink(missing_ok=True)
        self._launch_bot()
        self.url = self.home.address_path.read_text()
        self.owner = Client(self, "owner", self.home.owner_token_path.read_text())
        return self

    @property
    def name(self):
        """The name of this process among the processes of its board."""
        return (self.home.jobs_directory / "host").read_text()

    def get_process_status(self, name):
        return next(process for process in self.owner("status")["processes"] if process["name"] == name)

    def is_leader(self):
        return self.get_process_status(self.name)["is_leader"]

    def restart(self):
        self.stop()
        return self.start()

    def add_member(self, name, role="worker", *, agent=False):
        return Client(self, name, self.owner("member add", name=name, role=role, agent=agent)["token"])

    def add_agent(self, name, role="worker"):
        return self.add_member(name, role, agent=True)

    def add_person(self, name, role=None):
        """Return a member who has joined through Telegram. The `name` "owner" gives the owner's account."""
        wait_until(lambda: self.owner("status")["telegram"]["username"], "the bot to reach Telegram")
        person = self.create_non_member(name)
        person.send_message(f"/start {self.owner('member invite', name=name, role=role)['code']}")
        return person

    def create_non_member(self, name="stranger"):
        return TelegramUser(self.telegram, name, self.wait_until_idle)

    def advance_clock(self, duration_or_time):
        """Advance the clock by a duration such as "2h", or to a datetime, and wait for all due work."""
        # A pending nudge or console notification would otherwise appear stuck for the whole interval.
        if self.telegram:
            wait_until(lambda: not self._poll_store(scheduler.needs_advance), "the queues to catch up")
        else:
            self.wait_until_idle()
        self.clock.set_time(
            duration_or_time
            if isinstance(duration_or_time, datetime)
            else self.clock.time + parse_duration(duration_or_time)
        )
        self.trigger_tick()
        wait_until(lambda: not self._poll_store(pass_runs.get_due_passes), "the passes to be requested")
        self.wait_until_idle()

    def wait_until_idle(self):
        """Wait until every update is handled, no pass is running, and the outbox is empty."""
        if self.telegram:
            wait_until(self.telegram.are_updates_confirmed, "the bot to confirm its updates")
        wait_until(
            lambda: self._poll_store(status.is_bot_idle), "the passes, the queues and the outbox to catch up"
        )

    def read_store(self, transaction_function, *arguments):
        """Read the store directly, for state that no interface exposes."""
        with self.database.open_transaction(self.settings, self.clock()) as tx:
            return transaction_function(tx, *arguments)

    def write_store(self, transaction_function, *arguments):
        """Write to the store directly, for state that no interface can produce. This does not wake the bot."""
        with self.database.open_transaction(self.settings, self.clock(), writing=True) as tx:
            return transaction_function(tx, *arguments)

    def _poll_store(self, transaction_function):
        return self.read_store(transaction_function)

    def _launch_bot(self):
        self.settings = load_settings(self.home.config_path)


class ThreadBoard(Board):
    _thread = None

    def _launch_bot(self):
        super()._launch_bot()
        started = Future()
        self._thread = threading.Thread(target=uvloop.run, args=[self._run_bot(started)], daemon=True)
        self._thread.start()
        self.services = started.result(TIMEOUT_SECONDS)

    async def _run_bot(self, started):
        self._loop, self._stop_event = asyncio.get_running_loop(), asyncio.Event()
        try:
            async with start_services(self.home, self.settings, self.clock) as services:
                started.set_result(services)
                await self._stop_event.wait()
        except Exception as error:
            if started.done():
                raise
            started.set_exception(error)

    def run_coroutine(self, coroutine):
        """Run `coroutine` on the bot's event loop."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(TIMEOUT_SECONDS)

    def _poll_store(self, transaction_function):
        # Use the bot's own connections, since opening one costs many times more than the read.
        return self.run_coroutine(self.services.store.read(transaction_function))

    def trigger_tick(self):
        self._loop.call_soon_threadsafe(self.services.store.notifier.publish_topics, [TICK])

    def stop(self):
        if self._thread and self._thread.is_alive() and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._stop_event.set)
            self._thread.join(TIMEOUT_SECONDS)
            assert not self._thread.is_alive(), f"The bot did not stop within {TIMEOUT_SECONDS} s."


class ProcessBoard(Board):
    """A bot in a subprocess. With `real_clock` it is the installed command; otherwise it uses `clock`."""

    process = None

    def __init__(self, directory, telegram=None, *, real_clock=False, **settings):
        super().__init__(directory, telegram, **settings)
        manual_clock_command = [sys.executable, "-m", "tests.support.clocked_run", str(self.clock.path)]
        self._command = [CREWBOARD, "run"] if real_clock else manual_clock_command
        self._output_path = directory / "output"

    @property
    def output(self):
        """The combined output of every start."""
        return self._output_path.read_text()

    def _launch_bot(self):
        super()._launch_bot()
        self.process = self.spawn_process()
        wait_until(
            lambda: self.home.address_path.exists() or self.process.poll() is not None, "the bot to start"
        )
        assert self.process.poll() is None, self.output

    def spawn_process(self):
        with self._output_path.open("ab") as output:
            return subprocess.Popen(
                self._command,
                env=self.environment,
                cwd=REPOSITORY,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def trigger_tick(self):
        # The bot re-evaluates its schedule whenever a pass ends.
        self.owner("pass", name="self-check")

    def stop(self, signal_number=signal.SIGTERM):
        if self.process:
            self.process.send_signal(signal_number)
            return self.process.wait(TIMEOUT_SECONDS)
        return None

    def kill(self):
        self.stop(signal.SIGKILL)


class ForkedBoard(ProcessBoard):
    """A real process forked after the imports are done, which saves a second per start."""

    def spawn_process(self):
        self._output_path.touch()
        return ForkedProcess(
            [str(self.clock.path)], self.environment, self._output_path, run_with_manual_clock
        )
