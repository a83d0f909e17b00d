import json
import signal

import psutil
import pytest

from crewboard.models.agents import remote_workers
from crewboard.models.core.errors import OutcomeUnknownError
from tests.support.repos import ProcessBarrier
from tests.support.scripted_agents import build_json_command, wait_for_escalation, wait_for_status
from tests.support.wait_utils import wait_until
from tests.support.workers import get_worker_state, wait_for_worker_state

pytestmark = pytest.mark.slow

PROVES_COMMAND = "test -f done.txt"
FINISH_STEP = "test -f half && echo yes > done.txt"


def list_outcomes(task):
    return [attempt["outcome"] for attempt in task["attempts"]]


class PartialWorkStep:
    """An agent step that does half of the work and then blocks on a barrier."""

    def __init__(self, directory):
        self.barrier, self._script_prefix = ProcessBarrier(directory), f"{directory}/coder"
        self.command = f"touch half; {build_json_command(cost_usd=0.5)}; {self.barrier.command}"

    def is_stopped(self):
        running = (" ".join(process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"]))
        return not any(self._script_prefix in command for command in running)


def test_worker_survives_bot_restart_disconnect_and_lost_responses(bot, new_worker, new_proxy, tmp_path):
    barrier, proxy = ProcessBarrier(tmp_path), new_proxy(bot)
    proxy.drop_responses_to = {
        f"/api/worker/{name} " for name in ("join", "listen", "start", "log", "finish")
    }
    step = (
        f"echo Before.; {barrier.command}; echo After.; touch done.txt; {build_json_command(cost_usd=0.25)}"
    )
    worker = new_worker(bot, step, url=proxy.url).start()
    bot.owner("add", title="Finish it", proves=PROVES_COMMAND)
    barrier.wait_for_arrivals()
    proxy.drop_connections()
    bot.restart()
    barrier.release()
    wait_until(lambda: bot.owner("status")["workers"][0]["agents"][0]["running"])
    proxy.allow_connections()

    task = wait_for_status(bot.owner, 1, "completed")
    assert (list_outcomes(task), worker.script.run_count, task["cost_usd"]) == (["approved"], 1, 0.25)
    assert bot.owner("job logs", id="j1")["text"] == 'Before.\nAfter.\n{"cost_usd": 0.25}\n'
    assert not proxy.drop_responses_to
    worker.wait_for_output("The bot does not respond at")


def test_worker_fails_over_to_reachable_url(bot, new_worker, new_proxy):
    first, second = new_proxy(bot), new_proxy(bot)
    worker = new_worker(bot, "touch done.txt", url=f"{first.url}, {second.url}").start()
    first.drop_connections()
    worker.wait_for_output(f"The bot responds at {second.url}.")
    bot.owner("add", title="Finish it", proves=PROVES_COMMAND)
    wait_for_status(bot.owner, 1, "completed")


def test_worker_disconnected_past_lease_stops_agent_and_submits_result_late(
    start_bot, new_worker, new_proxy, tmp_path
):
    bot, partial_step = start_bot(stale={"worker": "3s"}), PartialWorkStep(tmp_path)
    proxy = new_proxy(bot)
    new_worker(bot, partial_step.command, FINISH_STEP, url=proxy.url).start()
    bot.owner("add", title="Finish it", proves=PROVES_COMMAND)
    partial_step.barrier.wait_for_arrivals()
    proxy.drop_connections()
    wait_until(partial_step.is_stopped, "the agent to be stopped")
    bot.owner("pause")
    bot.advance_clock("10s")
    wait_for_worker_state(bot.owner, "box", "lost")
    assert bot.owner("show", id=1)["status"] == "pending"
    assert bot.owner("status")["spend"]["unknown_runs"] == 1

    proxy.allow_connections()
    wait_until(lambda: bot.owner("show", id=1)["attempts"][0]["commit"], "the late report")
    assert (bot.owner("show", id=1)["cost_usd"], bot.owner("status")["spend"]["unknown_runs"]) == (0.5, 0)
    bot.owner("resume")
    assert list_outcomes(wait_for_status(bot.owner, 1, "completed")) == ["expired", "approved"]


def test_killed_worker_terminates_agent_and_releases_slice_and_budget(start_bot, new_worker, tmp_path):
    bot, partial_step = start_bot(budget={"usd_per_day": 5, "usd_per_run": 5}), PartialWorkStep(tmp_path)
    killed_worker, other_worker = (
        new_worker(bot, partial_step.command).spawn_process(),
        new_worker(bot, "touch done.txt", name="other"),
    )
    bot.owner("add", title="Finish it", proves=PROVES_COMMAND)
    partial_step.barrier.wait_for_arrivals()
    assert not partial_step.is_stopped()
    killed_worker.kill()
    wait_until(partial_step.is_stopped, "the agent to be stopped")
    wait_for_worker_state(bot.owner, "box", "unreachable")
    bot.advance_clock("2m")
    other_worker.start()
    assert bot.owner("show", id=1)["assignee"] == "box"

    bot.advance_clock("61s")
    task = wait_for_status(bot.owner, 1, "completed")
    assert (list_outcomes(task), task["assignee"]) == (["expired", "approved"], "other")
    assert "sent no request for 3m" in task["attempts"][0]["note"]
    assert (get_worker_state(bot.owner, "box")["state"], bot.owner("job inspect", id="j1")["status"]) == (
        "lost",
        "failed",
    )


def test_restart_after_signal_or_kill_keeps_work_and_consumes_no_attempt(bot, new_worker, tmp_path):
    partial_step = PartialWorkStep(tmp_path)
    second_step = f"test -f half && touch more; {partial_step.barrier.command}"
    worker = new_worker(
        bot, partial_step.command, second_step, f"test -f more && {FINISH_STEP}"
    ).spawn_process()
    bot.owner("add", title="Finish it", proves=PROVES_COMMAND)
    partial_step.barrier.wait_for_arrivals()
    assert (worker.stop(signal.SIGINT), partial_step.is_stopped()) == (0, True)
    assert (bot.owner("show", id=1)["status"], bot.owner("show", id=1)["cost_usd"]) == ("pending", 0.5)

    worker.spawn_process()
    partial_step.barrier.wait_for_arrivals(2)
    worker.kill()
    worker.spawn_process()
    task = wait_for_status(bot.owner, 1, "completed")
    assert (list_outcomes(task), task["attempts_used"]) == (["deferred", "deferred", "approved"], 0)


def test_unclaim_job_cancel_or_member_removal_stops_agent_and_keeps_work(bot, new_worker, origin, tmp_path):
    partial_step = PartialWorkStep(tmp_path)
    worker = new_worker(bot, partial_step.command).spawn_process()
    bot.owner("add", title="Taken away")
    partial_step.barrier.wait_for_arrivals()
    bot.owner("unclaim", id=1, reason="I will do it.")
    assert bot.owner("job wait", id="j1")["status"] == "cancelled"
    assert partial_step.is_stopped()
    assert "half" in origin.run_git(
        "ls-tree", "--name-only", bot.owner("show", id=1)["attempts"][0]["commit"]
    )

    bot.owner("add", title="Its job is cancelled")
    partial_step.barrier.wait_for_arrivals(2)
    bot.owner("job cancel", id="j2", force=True)
    assert "owner cancelled the agent's job j2" in wait_for_escalation(bot)["text"]

    bot.owner("add", title="Its worker loses its token")
    partial_step.barrier.wait_for_arrivals(3)
    bot.owner("member remove", name="box")
    assert (worker.wait_for_exit(), partial_step.is_stopped()) == (1, True)
    assert "missing, wrong or revoked" in worker.output
    assert "refs/crewboard/work/3/" in origin.run_git("for-each-ref")


def test_worker_retries_when_database_fails_during_commit(bot, new_worker, monkeypatch):
    def inject_failure(module, name):
        def raise_outcome_unknown(*_):
            monkeypatch.setattr(module, name, original_function)
            raise OutcomeUnknownError

        original_function = getattr(module, name)
        monkeypatch.setattr(module, name, raise_outcome_unknown)

    for name in (
        "register_worker",
        "record_poll",
        "authorize_run_start",
        "append_run_log",
        "finish_remote_run",
    ):
        inject_failure(remote_workers, name)
    worker = new_worker(bot, "echo Done.; touch done.txt", settings={"log_format": "json"}).start()
    bot.owner("add", title="Finish it", proves=PROVES_COMMAND)
    assert list_outcomes(wait_for_status(bot.owner, 1, "completed")) == ["approved"]
    assert bot.owner("job logs", id="j1")["text"] == "Done.\n"
    assert worker.stop() == 0
    assert {json.loads(line)["level"] for line in worker.output.splitlines()} == {"info", "warning"}


def test_shutdown_does_not_wait_for_unresponsive_remote(bot, new_worker):
    worker = new_worker(bot)
    barrier = worker.clone.block_fetches()
    worker.spawn_process()
    bot.owner("add", title="Finish it", proves=PROVES_COMMAND)
    barrier.wait_for_arrivals()
    assert (worker.stop(), "Some work could not be submitted" in worker.output) == (0, False)
    assert list_outcomes(bot.owner("show", id=1)) == ["deferred"]
