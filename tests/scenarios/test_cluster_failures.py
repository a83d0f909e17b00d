"""Two bot processes and three workers, each with its own clone. Every kind of component fails once."""

import time
from collections import Counter
from contextlib import ExitStack, closing
from datetime import timedelta

import pytest

from crewboard.models.tables.messages import OutboxMessage
from crewboard.models.tables.system import Event, PassRun
from tests.support.repos import ProcessBarrier, Repo
from tests.support.tcp_proxy import TcpProxy
from tests.support.wait_utils import wait_until
from tests.support.workers import RemoteWorker, get_worker_state

pytestmark = [pytest.mark.postgres, pytest.mark.timeout(600)]

SLICE_COUNT, CHAIN_COUNT = 100, 5
DAILY_PASSES = ("morning", "evening", "digest")
# The story is task 1, and each slice needs the file of its predecessor in the chain.
WORK_COMMAND = f"""n=$((CREWBOARD_TASK - 1)); echo Part $n.
[ $n -le {CHAIN_COUNT} -o -f part$((n - {CHAIN_COUNT})) ] && touch part$n; echo '{{"cost_usd": 0.01}}'"""
PLAN = {
    "name": "hundred",
    "slices": [
        {"key": f"p{n}", "title": f"Part {n}", "proves": f"test -f part{n}"}
        | ({"after": f"p{n - CHAIN_COUNT}"} if n > CHAIN_COUNT else {})
        for n in range(1, SLICE_COUNT + 1)
    ],
}
SETTINGS = {
    "schedule": {"sweep_every": "1m", **dict.fromkeys(DAILY_PASSES, "09:01")},
    "stale": {"worker": "8s", "errored": "1s", "process": "2s"},
    "budget": {"agent_runs_per_day": 500, "usd_per_day": 500, "attempts_per_slice": 10},
}


def test_plan_lands_once_despite_leader_worker_and_database_failures(new_board, postgres, tmp_path):
    origin = Repo.create(tmp_path / "origin", bare=True)
    Repo.create(tmp_path / "first", {"notes.txt": ""}).run_git("push", "--quiet", origin.path, "main")
    first = new_board(
        process=True, start=False, projects=origin.create_clone().build_settings(land="push"), **SETTINGS
    )
    first.clock.set_time(first.clock.time.replace(second=58))
    first.start()
    second = new_board(process=True, peer=first, projects=origin.create_clone().build_settings(land="push"))
    block_flag = tmp_path / "block"
    barrier = ProcessBarrier(tmp_path)
    ticked_at = time.monotonic()

    def advance_clock_until(condition, description):
        def advance_and_check():
            nonlocal ticked_at
            now = time.monotonic()
            first.clock.set_time(first.clock.time + timedelta(seconds=min(now - ticked_at, 0.5)))
            ticked_at = now
            return condition()

        wait_until(advance_and_check, description, timeout=120)

    def count_landed():
        return origin.run_git("ls-tree", "--name-only", "main").count("part")

    def wait_for_landings(count):
        advance_clock_until(lambda: count_landed() >= count, f"{count} slices to land")

    with ExitStack() as stack:
        proxies = [stack.enter_context(closing(TcpProxy(lambda bot=bot: bot.url))) for bot in (first, second)]
        workers = {}
        for name in ("ann", "bob", "cat"):
            script = f"[ {name} = cat -a -e {block_flag} ] && {{ {barrier.command}; }}\n{WORK_COMMAND}"
            workers[name] = RemoteWorker(
                tmp_path / name,
                first.add_agent(name).token,
                ",".join(proxy.url for proxy in proxies),
                projects=origin.create_clone().build_settings(),
                agents={"coder": {"kind": "command", "command": ["bash", "-c", script]}},
            ).start()
            stack.callback(workers[name].kill)
        first.owner("plan add", file=PLAN)
        first.owner("queue run")

        wait_until(lambda: count_landed() >= 20, "the first slices to land", timeout=120)
        assert first.is_leader()
        # The passes become due as the leader is killed.
        first.clock.set_time(first.clock.time + timedelta(seconds=2))
        first.kill()
        advance_clock_until(second.is_leader, "the other process to lead")
        wait_for_landings(35)
        first.start()

        block_flag.touch()
        advance_clock_until(lambda: barrier.arrival_count, "a worker to be in the middle of a slice")
        workers["cat"].kill()
        wait_for_landings(65)

        postgres.restart()
        wait_for_landings(SLICE_COUNT)
        advance_clock_until(
            lambda: second.owner("show", id=1)["status"] == "completed", "the plan to complete"
        )
        assert [workers[name].is_alive() for name in workers] == [True, True, False]
        assert get_worker_state(second.owner, "cat")["state"] == "lost"

    slices = range(2, SLICE_COUNT + 2)
    trailers = origin.run_git(
        "log", "--no-merges", "--format=%(trailers:key=Crewboard-Task,valueonly)", "main"
    )
    assert sorted(map(int, trailers.split())) == list(slices)
    events = second.read_store(lambda tx: tx.find_rows(Event))
    assert sorted(event.task_id for event in events if event.type == "task:landed") == list(slices)
    assert {event.actor for event in events if event.type == "task:reported"} == set(workers)

    passes = Counter(
        run.name for run in second.read_store(lambda tx: tx.find_rows(PassRun)) if run.finished_at
    )
    assert [passes[name] for name in DAILY_PASSES] == [1, 1, 1]
    messages = second.read_store(lambda tx: tx.find_rows(OutboxMessage))
    assert [message.template for message in messages].count("digest") == 1
    assert second.owner("escalations")["items"] == []
    for process in (first, second, *workers.values()):
        assert "Traceback" not in process.output, process.output
