"""A queue run admits plans, tracks their progress, and stops."""

from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta

import pytest

from crewboard.models.core.enums import BOT_ACTOR
from crewboard.models.jobs import records
from crewboard.models.jobs.commands import enqueue_job, stop_job
from crewboard.models.jobs.logs import list_lines_after
from tests.support import plans
from tests.support.plans import get_first_slice_id
from tests.support.repos import ProcessBarrier, Repo
from tests.support.wait_utils import wait_until


@pytest.fixture
def worker(board):
    return board.add_agent("coder")


def start_run(board, **options):
    return board.owner("queue run", **options)["runs"][0]["job_id"]


def get_job(board, job_id):
    board.wait_until_idle()
    return board.read_store(records.get_job, int(job_id[1:]))


def read_run_log(board, job_id):
    return [line.text for line in board.read_store(list_lines_after, int(job_id[1:]), 0)]


def test_plans_run_sequentially_and_run_ends_when_queue_is_empty(board, worker):
    a, b = (get_first_slice_id(plans.add_plan(board, name)) for name in "ab")
    run = start_run(board)
    assert start_run(board) == run
    queue_report = plans.get_queue_report(board)
    assert queue_report["runnable"] is True
    assert queue_report["runner_active"] is True
    assert queue_report["job_id"] == run
    assert plans.list_claimable_ids(board) == [a]
    plans.finish_slice(board, worker, a)
    assert (plans.list_claimable_ids(board), plans.get_queue_order(board)) == ([b], ["b"])
    plans.finish_slice(board, worker, b)
    assert get_job(board, run).status == "completed"
    assert plans.get_queue_report(board)["runner_active"] is False
    assert read_run_log(board, run)[1:6] == [
        "Plan a has its turn.",
        "a/do-a (#2) claimed, by coder",
        "a/do-a (#2) reported, by coder",
        "a/do-a (#2) approved, by owner",
        "Plan a has landed.",
    ]


def test_enabled_queue_starts_automatically_and_wakes_waiting_worker(board, worker):
    assert get_job(board, start_run(board)).status == "completed"
    with ThreadPoolExecutor() as pool:
        pending_claim = pool.submit(worker, "claim", wait="60s")
        wait_until(lambda: board.owner("status")["waiting_workers"])
        plan = plans.add_plan(board, "late")
        assert pending_claim.result()["id"] == get_first_slice_id(plan)


def test_blocked_front_ends_run_and_only_answer_restarts_it(board, worker):
    blocked_id, sibling = (
        slice_view["id"] for slice_view in plans.add_plan(board, "a", "One", "Two")["slices"]
    )
    plans.add_plan(board, "b")
    run = start_run(board)
    escalation = plans.block_slice(board, worker, blocked_id)
    queue_report = plans.get_queue_report(board)
    assert queue_report["front"]["stopped_by"] == {
        "task": blocked_id,
        "key": "one",
        "status": "blocked",
        "reason": "Which way?",
    }
    assert queue_report["runnable"] is False
    assert get_job(board, run).status == "failed"
    assert plans.list_claimable_ids(board) == []

    assert get_job(board, start_run(board)).status == "failed"
    board.owner("nudge")
    board.advance_clock("30m")
    assert board.owner("show", id=blocked_id)["status"] == "blocked"
    [queue_escalation] = board.owner("escalations")["items"]
    assert queue_escalation["queue"]["plan"] == "a"
    assert queue_escalation["queue"]["waiting"] == ["b"]
    assert queue_escalation["queue"]["parked"] is True

    board.owner("answer", id=escalation, text="Left")
    assert plans.list_claimable_ids(board) == [sibling]
    assert plans.get_queue_report(board)["job_id"] not in (None, run)


def test_started_plan_stays_active_and_unstarted_plan_is_preempted(board, worker):
    a, b, c = (get_first_slice_id(plans.add_plan(board, name)) for name in "abc")
    start_run(board)
    board.owner("queue move", plan="b", front=True)
    assert plans.list_claimable_ids(board) == [b]
    worker("claim")
    board.owner("queue move", plan="c", front=True)
    assert plans.list_claimable_ids(board) == []
    plans.finish_slice(board, worker, b)
    assert plans.list_claimable_ids(board) == [c]
    board.owner("cancel", id=c)
    assert plans.list_claimable_ids(board) == [a]
    board.owner("reopen", id=c)
    assert plans.list_claimable_ids(board) == [a]


def test_non_blocking_run_bypasses_blocker_only_for_independent_plans(board, worker):
    blocked_id = get_first_slice_id(
        plans.add_plan(board, "blocked", creates="src/a.py", reads=["README.md", "LICENSE"])
    )
    plans.add_plan(board, "consumer", reads="src/a.py", edits="b.py")
    plans.add_plan(board, "its-consumer", reads="b.py")
    plans.add_plan(board, "overlapping", edits="README.md")
    plans.add_plan(board, "dependent", after=f"#{blocked_id}")
    independent_id = get_first_slice_id(plans.add_plan(board, "independent", reads="LICENSE"))
    run = start_run(board, non_blocking=True)
    plans.block_slice(board, worker, blocked_id)
    assert plans.list_claimable_ids(board) == [independent_id]
    plans.finish_slice(board, worker, independent_id)
    assert get_job(board, run).status == "failed"
    assert board.owner("escalations")["total"] == 1
    assert any("It shares “b.py” with the plan consumer" in line for line in read_run_log(board, run))


def test_parallel_run_requires_non_blocking_and_serializes_overlapping_plans(board, worker):
    a = get_first_slice_id(plans.add_plan(board, "a", edits="src"))
    b = get_first_slice_id(plans.add_plan(board, "b", edits="src/b.py"))
    c, _ = (get_first_slice_id(plans.add_plan(board, name)) for name in "cd")
    error = board.owner.assert_error("queue run", parallel_run=2)
    # Only the commands in a hint are translated to each interface's syntax.
    assert "queue run default --non-blocking --parallel-run 2`" in error.hint
    assert "--" not in error.message
    start_run(board, non_blocking=True, parallel_run=2)
    assert plans.list_claimable_ids(board) == [a, c]
    plans.finish_slice(board, worker, a)
    assert plans.list_claimable_ids(board) == [b, c]


def test_correction_is_queued_first_and_restarts_target_after_landing(board, worker):
    board.owner("queue create", queue="docs")
    blocked_id = get_first_slice_id(plans.add_plan(board, "guide", queue="docs"))
    start_run(board, queue="docs")
    plans.block_slice(board, worker, blocked_id)
    correction_id = get_first_slice_id(plans.add_plan(board, "fix", fixes=blocked_id))
    assert plans.get_queue_order(board, "docs") == ["fix", "guide"]
    assert plans.list_claimable_ids(board) == [correction_id]
    assert board.owner("show", id=blocked_id)["status"] == "blocked"
    plans.finish_slice(board, worker, correction_id)
    assert board.owner("show", id=blocked_id)["status"] == "in_progress"
    assert board.owner("escalations")["total"] == 0


def test_agent_corrections_are_limited(new_board):
    board = new_board(budget={"attempts_per_slice": 1})
    worker, planner = board.add_agent("coder"), board.add_agent("planner", "orchestrator")
    blocked_id = get_first_slice_id(plans.add_plan(board, "api"))
    start_run(board)
    for name, status in [("first", "pending"), ("second", "blocked")]:
        worker("claim", id=blocked_id)
        worker("unclaim", id=blocked_id, reason="Too hard")
        correction = planner("plan add", file=f"name: {name}\nslices: Fix", fixes=blocked_id)
        plans.finish_slice(board, worker, get_first_slice_id(correction))
        assert board.owner("show", id=blocked_id)["status"] == status
    assert board.owner("escalations")["total"] == 1


def test_paused_queue_starts_no_further_slices(board, worker):
    one, two = (slice_view["id"] for slice_view in plans.add_plan(board, "a", "One", "Two")["slices"])
    run = start_run(board)
    worker("claim", id=one)
    board.owner("queue pause")
    plans.finish_slice(board, worker, one)
    board.advance_clock("10m")
    assert (get_job(board, run).status, plans.list_claimable_ids(board)) == ("cancelled", [])
    board.owner("nudge")
    assert plans.list_claimable_ids(board) == [two]


def test_cancelling_run_job_pauses_queue(board):
    plans.add_plan(board, "a")
    board.run_coroutine(board.services.store.write(stop_job, BOT_ACTOR, int(start_run(board)[1:])))
    assert (plans.get_queue_report(board)["state"], plans.list_claimable_ids(board)) == ("off", [])


def test_paused_bot_starts_no_plan_or_job_even_after_restart(board, tmp_path):
    a = get_first_slice_id(plans.add_plan(board, "a"))
    board.owner("pause")
    start_run(board)
    command = board.run_coroutine(board.services.store.write(enqueue_job, BOT_ACTOR, "true", cwd=tmp_path))
    board.restart().advance_clock("2h")
    assert board.owner("status")["paused"]["by"] == "owner"
    assert plans.list_claimable_ids(board) == []
    assert board.read_store(records.get_job, command.id).status == "pending"
    assert "`resume`" in plans.get_queue_report(board)["next_action"]
    board.owner("resume")
    assert plans.list_claimable_ids(board) == [a]
    wait_until(lambda: board.read_store(records.get_job, command.id).status == "completed")
    assert board.owner("escalations")["total"] == 0


@pytest.mark.slow
def test_run_survives_sigkill(new_board):
    board = new_board(process=True)
    worker = board.add_agent("coder")
    a, b = (get_first_slice_id(plans.add_plan(board, name)) for name in "ab")
    run = start_run(board)
    worker("claim", id=a)
    worker("report", id=a, evidence="It works")
    board.owner("verify", id=a, approve=True)
    board.kill()
    board.start()
    assert (plans.list_claimable_ids(board), plans.get_queue_report(board)["job_id"]) == ([b], run)


def test_unclaimed_front_escalates_until_claimed(board, worker):
    plans.add_plan(board, "a")
    start_run(board)
    board.advance_clock("50m")
    assert board.owner("escalations")["total"] == 0
    board.advance_clock("20m")
    [escalation] = board.owner("escalations")["items"]
    assert "Nobody has taken up the plan a for 1h" in escalation["text"]
    board.restart().wait_until_idle()
    board.owner("answer", id=escalation["id"], option=1)
    board.advance_clock("50m")
    assert board.owner("escalations")["total"] == 0
    board.advance_clock("20m")
    assert board.owner("escalations")["total"] == 1
    worker("claim")
    board.wait_until_idle()
    assert board.owner("escalations")["total"] == 0


def test_escalation_parks_queue_and_answer_reaches_next_worker(board, worker):
    plans.add_plan(board, "a")
    start_run(board)
    orchestrator = board.add_agent("lead", "orchestrator")
    queue_escalation = orchestrator("escalate", queue="default", text="May we drop the table?")
    board.owner("nudge")
    board.advance_clock("2h")
    assert (plans.get_queue_report(board)["state"], plans.list_claimable_ids(board)) == ("parked", [])
    board.owner("answer", id=queue_escalation["id"], text="Rename it instead")
    board.wait_until_idle()
    assert "Rename it instead" in worker("claim")["comments"][0]["text"]


def test_answer_to_queue_escalation_also_answers_blocked_slice(board, worker):
    blocked_id = get_first_slice_id(plans.add_plan(board, "a"))
    start_run(board)
    plans.block_slice(board, worker, blocked_id)
    board.owner("answer", id=board.owner("escalate", queue="default", text="It needs you")["id"], text="Left")
    assert worker("show", id=blocked_id)["answers"][0]["text"] == "Left"
    assert plans.get_queue_report(board)["runner_active"]


def test_queued_story_keeps_position_without_blocking_until_split(board, worker):
    story = board.owner("story", title="Check out", body="- Add the cart", queue="default")
    later = get_first_slice_id(plans.add_plan(board, "later"))
    start_run(board)
    assert plans.get_queue_order(board) == ["check-out", "later"]
    assert plans.list_claimable_ids(board) == [later]
    assert plans.list_claimable_ids(board) != [get_first_slice_id(board.owner("split", id=story["id"]))]
    assert [board.owner("show", id=task_id)["title"] for task_id in plans.list_claimable_ids(board)] == [
        "Add the cart"
    ]


def test_self_check_detects_stopped_loop_and_unvalidated_run(board):
    plans.add_plan(board, "a")
    run = start_run(board)
    board.run_coroutine(board.services.supervisor.stop("queues"))
    board.run_coroutine(board.services.store.write(stop_job, BOT_ACTOR, int(run[1:])))
    board.owner("pass", name="self-check")
    board.clock.set_time(board.clock.time.replace(minute=5))
    assert board.owner("pass", name="self-check")["problems"] == 2
    assert board.owner("escalations")["items"][0]["text"].splitlines() == [
        "The queues loop has not answered a nudge for 5m.",
        f"The run {run} has ended, and its queue default was never validated.",
    ]


def test_error_stops_run_after_automatic_retries_and_new_run_retries_it(new_board, tmp_path):
    repaired = tmp_path / "repaired"
    repo = Repo.create(tmp_path / "app", {"README.md": ""})
    board = new_board(projects=repo.build_settings(setup=f"test -e {repaired}"))
    task = get_first_slice_id(plans.add_plan(board, "a", run="echo more > README.md"))
    run = start_run(board)

    def exhaust_retries(run):
        for _ in range(2):
            wait_until(
                lambda: (view := board.owner("show", id=task))["status"] == "errored" and view["expires_at"]
            )
            queue_report = plans.get_queue_report(board)
            assert queue_report["job_id"] == run
            assert queue_report["front"]["stopped_by"] is None
            assert queue_report["escalation"] is None
            retry_at = board.owner("show", id=task)["expires_at"]
            board.advance_clock(datetime.fromisoformat(retry_at) + timedelta(minutes=10))
            wait_until(lambda retry_at=retry_at: board.owner("show", id=task)["expires_at"] != retry_at)
        wait_until(lambda: get_job(board, run).status == "failed")

    exhaust_retries(run)
    assert plans.get_queue_report(board)["front"]["stopped_by"]["status"] == "errored"
    assert [item["queue"]["job_id"] for item in board.owner("escalations")["items"]] == [run]
    # An agent that keeps running the queue gets one more set of retries, then the escalation stays open.
    orchestrator = board.add_agent("lead", "orchestrator")
    exhaust_retries(orchestrator("queue run")["runs"][0]["job_id"])
    escalation = plans.get_queue_report(board)["escalation"]
    assert [(run["state"], run["escalation"]) for run in orchestrator("queue run")["runs"]] == [
        ("parked", escalation)
    ]
    repaired.touch()
    start_run(board)
    plans.wait_for_slice_status(board, task, "completed")


def test_unmerged_slice_parks_queue_and_is_not_rerun(new_board, tmp_path):
    repo, barrier = Repo.create(tmp_path / "app", {"README.md": "Old\n"}), ProcessBarrier(tmp_path)
    board = new_board(projects=repo.build_settings())
    task = get_first_slice_id(plans.add_plan(board, "a", run=f"{barrier.command}; echo Ours > README.md"))
    start_run(board)
    barrier.wait_for_arrivals()
    repo.commit_files({"README.md": "Theirs\n"})
    barrier.release()
    plans.wait_for_slice_status(board, task, "unmerged")
    assert get_job(board, start_run(board)).status == "failed"
    assert f"`retry {task} --commit REF`" in plans.get_queue_report(board)["next_action"]
    [queue_escalation] = board.owner("escalations")["items"]
    assert [slice_view["status"] for slice_view in queue_escalation["queue"]["not_landed"]] == ["unmerged"]
    assert barrier.arrival_count == 1


def test_idle_front_escalation_names_its_prerequisites(board):
    pool_slice_id = board.owner("add", title="In the pool")["id"]
    plans.add_plan(board, "a", after=f"#{pool_slice_id}")
    start_run(board)
    board.advance_clock("70m")
    assert f"outside the plan: #{pool_slice_id}" in board.owner("escalations")["items"][0]["text"]
