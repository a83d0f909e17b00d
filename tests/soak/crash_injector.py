"""Starts `crewboard run` and kills it in a randomly chosen phase and scope."""

import os
import signal
import threading
import time
from contextlib import suppress

import psutil

from tests.soak.environment import MARKER_VARIABLE
from tests.soak.flaky_telegram import HANG_SECONDS
from tests.support.wait_utils import wait_until

PHASE_WEIGHTS = {"starting": 3, "recovering": 3, "working": 8, "inside git": 6}
# "tree" also kills the bot's git commands. "everything" adds its jobs and their shims, as stopping a container does.
SCOPE_WEIGHTS = {"process": 6, "group": 5, "tree": 7, "everything": 2}
# Periodically the bot stays alive until a message that Telegram never responds to has timed out.
_KILLS_BETWEEN_TIMEOUTS = 40
_GIT_LOCKS = ("index.lock", "worktrees/*/index.lock")
_TIMEOUT_SECONDS = 120


class CrashInjector:
    def __init__(self, environment, journal, random):
        self._environment = environment
        self._board = environment.board
        self._journal = journal
        self._random = random
        # Set while `board.url` is the address of a running bot.
        self.is_up = threading.Event()
        # Duration of the last start, and of its part after the imports. Lifetimes are multiples of these, so that the
        # bot makes the same progress on a busy machine.
        self._start_seconds, self._init_seconds = 1, 0.3

    def start(self):
        self._launch_bot()
        self._wait_until_ready()

    def kill_repeatedly(self, kill_count, on_kill):
        """Kill and restart the bot `kill_count` times. It is running before and after the call."""
        phases = self._sample_weighted_keys(PHASE_WEIGHTS, kill_count)
        scopes = self._sample_weighted_keys(SCOPE_WEIGHTS, kill_count)
        for kill_number, (phase, scope) in enumerate(zip(phases, scopes, strict=True), 1):
            if kill_number % _KILLS_BETWEEN_TIMEOUTS == 0:
                self._wait_for_telegram_timeout(
                    after_accepting=kill_number // _KILLS_BETWEEN_TIMEOUTS % 2 == 1
                )
            self._wait_for_phase(phase)
            self._kill_bot(phase, scope)
            on_kill()
            self._launch_bot()
        self._wait_until_ready()

    def kill_during_first_start(self):
        """Kill the bot while it creates its home directory and store."""
        self._launch_bot()
        self._wait_for_phase("starting")
        self._kill_bot("starting", "group")

    def stop(self):
        self.is_up.clear()
        return self._board.stop()

    def find_spawned_processes(self):
        """Return every process that descends from a bot started by this object."""
        processes = psutil.process_iter(["environ"])
        return [
            p
            for p in processes
            if (p.info["environ"] or {}).get(MARKER_VARIABLE) == str(self._environment.directory)
        ]

    def kill_spawned_processes(self):
        _kill_simultaneously(self.find_spawned_processes)

    def _sample_weighted_keys(self, weights, count):
        """Return `count` weighted random keys, including each key at least once if `count` allows."""
        random_keys = self._random.choices(list(weights), list(weights.values()), k=count)
        sample = [*weights, *random_keys][:count]
        self._random.shuffle(sample)
        return sample

    def _launch_bot(self):
        board = self._board
        board.home.address_path.unlink(missing_ok=True)
        self._launched_at, self._imported_at = time.monotonic(), None
        board.process = board.spawn_process()

    def _wait_for_phase(self, phase):
        uniform = self._random.uniform
        if phase == "starting":
            self._wait_for_imports()
            time.sleep(uniform(0, self._init_seconds))
            return
        self._wait_until_ready()
        if phase == "recovering":
            time.sleep(uniform(0, self._init_seconds))
            return
        if self._random.random() < 0.1:
            self._board.telegram.schedule_hang(after_accepting=self._random.random() < 0.5)
        time.sleep(uniform(0.3, 2) * self._start_seconds)
        if phase == "inside git":
            self._wait_for_git_lock(self._random.choice(_GIT_LOCKS), 2 * self._start_seconds)

    def _wait_for_imports(self):
        if self._imported_at is None:
            lock, pid = self._board.home.lock_path, str(self._board.process.pid)
            self._wait_for_startup_condition(lambda: lock.exists() and lock.read_text() == pid)
            self._imported_at = time.monotonic()

    def _wait_until_ready(self):
        if not self.is_up.is_set():
            self._wait_for_imports()
            self._wait_for_startup_condition(self._board.home.address_path.exists)
            now = time.monotonic()
            self._start_seconds, self._init_seconds = now - self._launched_at, now - self._imported_at
            self._board.url = self._board.home.address_path.read_text()
            self.is_up.set()

    def _wait_for_startup_condition(self, condition):
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while not condition():
            may_still_start = self._board.process.poll() is None and time.monotonic() < deadline
            assert may_still_start, f"The bot did not start:\n{self._board.output[-2000:]}"
            time.sleep(0.01)

    def _wait_for_git_lock(self, pattern, seconds):
        git_directories = [
            repo.path / ("" if name == "bare" else ".git") for name, repo in self._environment.repos.items()
        ]
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not any(
            any(git_directory.glob(pattern)) for git_directory in git_directories
        ):
            time.sleep(0.005)

    def _wait_for_telegram_timeout(self, *, after_accepting):
        self._wait_until_ready()
        telegram = self._board.telegram
        before = telegram.fault_counts["timeout"]
        telegram.schedule_hang(after_accepting=after_accepting)
        wait_until(
            lambda: telegram.fault_counts["timeout"] > before,
            "a Telegram timeout",
            HANG_SECONDS + _TIMEOUT_SECONDS,
        )

    def _kill_bot(self, phase, scope):
        process = self._board.process
        assert process.poll() is None, f"The bot exited before the kill:\n{self._board.output[-2000:]}"
        self.is_up.clear()
        if scope == "process":
            process.kill()
        elif scope == "group":
            os.killpg(process.pid, signal.SIGKILL)
        elif scope == "tree":
            bot = psutil.Process(process.pid)
            _kill_simultaneously(lambda: [bot, *bot.children(recursive=True)])
        else:
            self.kill_spawned_processes()
            self._journal.full_kill_timestamps.append(time.time())
        process.wait()
        self._board.telegram.notify_bot_killed()
        self._journal.kills_by_phase[phase] += 1
        self._journal.kills_by_scope[scope] += 1


def _kill_simultaneously(find_processes):
    """Suspend all processes before killing any, so none observes another's exit or spawns an untracked child."""
    suspended = set()
    while new_processes := set(find_processes()) - suspended:
        for process in new_processes:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        suspended |= new_processes
    # Kill parents first, since a suspended process is resumed when its process group is orphaned.
    for process in sorted(suspended, key=lambda process: process.create_time()):
        with suppress(psutil.NoSuchProcess):
            process.kill()
