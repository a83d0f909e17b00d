"""One run of the crash test: set up, kill the bot repeatedly under load, let it drain, and audit."""

import time
from contextlib import suppress
from dataclasses import dataclass
from random import Random

from crewboard.models.tables.messages import DeferredReply
from tests.soak.audit import Audit, CheckResult
from tests.soak.clients import RetryingClients, WaitTimeoutError
from tests.soak.crash_injector import CrashInjector
from tests.soak.environment import SoakEnvironment
from tests.soak.flaky_telegram import FlakyTelegram
from tests.soak.journal import Journal
from tests.soak.load import LoadGenerator
from tests.support.wait_utils import wait_until

_DRAIN_TIMEOUT_SECONDS = 240
_MAX_VIOLATIONS_SHOWN = 8


@dataclass
class SoakReport:
    statistics: dict[str, str]
    check_results: list[CheckResult]

    @property
    def violations(self):
        return [violation for check_result in self.check_results for violation in check_result.violations]

    def __str__(self):
        width = max(len(check_result.description) for check_result in self.check_results)
        lines = [f"{name + ':':<12}{value}" for name, value in self.statistics.items()]
        lines += ["", f"{'':<{width}}  Checked  Faults"]
        lines += [
            f"{description:<{width}}  {checked_count:>7,}  {len(violations):>6}"
            for description, checked_count, violations in self.check_results
        ]
        for check_result in self.check_results:
            if check_result.violations:
                lines += [
                    "",
                    f"{check_result.description}:",
                    *(f"  {violation}" for violation in check_result.violations[:_MAX_VIOLATIONS_SHOWN]),
                ]
        return "\n".join(lines)


def run_soak(directory, seed, kills, *, timeout=_DRAIN_TIMEOUT_SECONDS, on_kill=lambda: None, **settings):
    """Run the crash test and return its report.

    `timeout` is the number of seconds allowed for all work to finish after the last kill. Other keyword arguments
    are board settings.
    """
    started_at, journal = time.monotonic(), Journal()
    with FlakyTelegram(Random(f"{seed} telegram")) as telegram:
        environment = SoakEnvironment(directory, telegram, **settings)
        crash_injector = CrashInjector(environment, journal, Random(f"{seed} killer"))
        try:
            crash_injector.kill_during_first_start()
            on_kill()
            crash_injector.start()
            clients = RetryingClients(environment.board, journal, crash_injector.is_up)
            load = LoadGenerator(environment, journal, clients, seed)
            telegram.enable_faults()
            load.start()
            try:
                crash_injector.kill_repeatedly(kills - 1, on_kill)
                telegram.disable_faults()
                clients.set_deadline(timeout)
            except BaseException:
                clients.set_deadline(0)
                raise
            finally:
                load.stop()
            _wait_until_idle(environment, journal, clients)
            audit = Audit(environment, journal, _stop_bot(crash_injector))
        finally:
            crash_injector.kill_spawned_processes()
            environment.board.http.close()
    return SoakReport(
        _build_statistics(journal, telegram, audit, time.monotonic() - started_at), audit.run_checks()
    )


def _wait_until_idle(environment, journal, clients):
    def call_as_owner(operation):
        return clients.call_rest(clients.owner, operation)

    try:
        # The polling and sending loops count as unhealthy until a poll and a message succeed.
        clients.wait_for_reply(clients.push_message("/whoami"))
        clients.wait_until(environment.board.telegram.are_updates_confirmed, "updates to be confirmed")
        clients.wait_until(
            lambda: not environment.board.read_store(lambda tx: tx.find_rows(DeferredReply)),
            "deferred replies to be sent",
        )
        clients.wait_until(lambda: not call_as_owner("job list")["total"], "jobs to end")
        clients.wait_until(
            lambda: not any(loop["error"] for loop in call_as_owner("status")["loops"]), "loops to be healthy"
        )
        # This closes the escalation that a self-check opens while Telegram is failing.
        journal.passes.append("self-check")
        clients.call_rest(clients.owner, "pass", name="self-check")
        clients.wait_until(lambda: not call_as_owner("status")["unsent_messages"], "an empty outbox")
        clients.wait_until(lambda: not any(environment.worktrees.glob("*/*")), "worktrees to be removed")
    except WaitTimeoutError as timeout_error:
        journal.timeouts.append(f"timed out waiting for {timeout_error}")


def _stop_bot(crash_injector):
    """Stop the bot, and return the pids and command lines of the processes that outlive it."""
    assert crash_injector.stop() == 0
    with suppress(AssertionError):
        wait_until(lambda: not crash_injector.find_spawned_processes(), timeout=20)
    return [process.as_dict(["pid", "cmdline"]) for process in crash_injector.find_spawned_processes()]


def _build_statistics(journal, telegram, audit, seconds):
    def format_counts(counts):
        return ", ".join(f"{count} {name}" for name, count in sorted(counts.items()))

    return {
        "Kills": f"{journal.kills_by_phase.total()} in {seconds:.0f} s",
        "Phases": format_counts(journal.kills_by_phase),
        "Scopes": format_counts(journal.kills_by_scope),
        "Telegram": ", ".join(f"{name}: {count}" for name, count in sorted(telegram.fault_counts.items())),
        "Messages": f"{audit.count_duplicate_messages()} of {len(telegram.sent):,} were duplicates; "
        f"Telegram had accepted {telegram.unacknowledged_count} without a response",
        "REST": f"{len(set(journal.retried_writes))} writes were retried",
        "Jobs": f"{len(audit.list_interrupted_jobs())} were killed with the bot, and were recorded as interrupted",
    }
