import json

from tests.support.clients import CREWBOARD, Client
from tests.support.repos import ProcessBarrier, Repo
from tests.support.scripted_agents import (
    ScriptedAgent,
    build_json_command,
    wait_for_escalation,
    wait_for_status,
)
from tests.support.wait_utils import wait_until
from tests.support.workers import get_worker_state, wait_for_worker_state

PROVES_COMMAND = "test -f done.txt"
WORK_STEP = "echo yes > done.txt"


def list_outcomes(task):
    return [attempt["outcome"] for attempt in task["attempts"]]


def read_job_log(board, job="j1"):
    return board.owner("job logs", id=job)["text"]


def test_slice_is_set_up_executed_pushed_verified_and_landed(start_bot, new_worker, origin, tmp_path):
    bot, barrier = start_bot({"setup": "echo Setting up.; touch made-by-setup"}), ProcessBarrier(tmp_path)
    reply = build_json_command(evidence="Ran it.", cost_usd=0.25)
    step = f"echo Half way.; {barrier.command}; test -f made-by-setup && {WORK_STEP}; {reply}"
    worker = new_worker(bot, step).start()
    wait_for_worker_state(bot.owner, "box", "waiting")
    bot.owner("add", title="Finish it", plan="Write the file.", proves=PROVES_COMMAND)

    barrier.wait_for_arrivals()
    wait_until(
        lambda: read_job_log(bot) == "Setting up.\nHalf way.\n", "the log to arrive while the agent runs"
    )
    job = bot.owner("job inspect", id="j1")
    assert (job["lane"], job["status"], job["label"]) == ("remote", "running", "box/coder: work #1")
    assert "box/coder: running · work #1 (j1)" in bot.owner.request_text("status")
    assert bot.add_member("curious").assert_error("job logs", id="j1").code == "FORBIDDEN"
    barrier.release()

    task = wait_for_status(bot.owner, 1, "completed")
    assert (task["assignee"], task["basis"], task["cost_usd"]) == ("box", "checks", 0.25)
    assert task["attempts"][0]["evidence"] == "Ran it."
    assert "Write the file." in worker.script.wait_for_prompt(1)
    assert origin.run_git("ls-tree", "--name-only", "main").split() == ["done.txt", "notes.txt"]
    assert origin.run_git("for-each-ref", "--format=%(refname)").split() == [
        f"refs/crewboard/work/1/{task['commit']}",
        "refs/heads/main",
    ]
    assert bot.owner("job inspect", id="j1")["status"] == "completed"
    assert bot.owner("status")["spend"]["usd"] == 0.25
    wait_until(lambda: len(worker.clone.run_git("worktree", "list").splitlines()) == 1, "its worktree to go")

    assert worker.stop() == 0
    assert get_worker_state(bot.owner, "box")["state"] == "disconnected"
    assert ": disconnected · last seen " in bot.owner.request_text("status")


def test_next_run_gets_rejection_and_answer_and_resumes_from_last_commit(bot, new_worker, origin):
    ask_step = f"test -f one && touch two; {CREWBOARD} ask $CREWBOARD_TASK 'Which colour?' --option Red"
    worker = new_worker(bot, "touch one", ask_step, f"test -f one -a -f two && {WORK_STEP}").start()
    bot.owner("add", title="Finish it", proves=f"{PROVES_COMMAND} || {{ echo $((1 + 1))x missing; false; }}")
    assert wait_for_escalation(bot)["options"] == ["Red"]
    bot.owner("answer", id="e1", option=1)
    assert list_outcomes(wait_for_status(bot.owner, 1, "completed")) == ["rejected", "approved"]
    assert (
        "2x missing" in worker.script.wait_for_prompt(2),
        ">\nRed\n<" in worker.script.wait_for_prompt(3),
    ) == (True, True)
    assert origin.run_git("rev-list", "--count", "main") == "2"


def test_worker_runs_only_its_projects_and_obeys_caps_and_pauses(new_board, origin, new_worker):
    projects = {name: origin.create_clone().build_settings(land="push")["app"] for name in ("app", "other")}
    bot = new_board(projects=projects, budget={"usd_per_day": 6, "usd_per_run": 5})
    worker = new_worker(bot, f"touch part$CREWBOARD_TASK; {build_json_command(cost_usd=2)}", slots=2).start()
    wait_for_worker_state(bot.owner, "box", "waiting")
    bot.owner("pause")
    bot.owner("add", title="Not its project", project="other")
    bot.owner("add", title="No project", project="none")
    for number in (3, 4):
        bot.owner("add", title="Part", project="app", proves=f"test -f part{number}")
    bot.advance_clock("1s")
    bot.owner("pause", agent="box")
    bot.owner("resume")
    bot.advance_clock("1s")
    assert bot.owner("board")["counts"]["pending"] == 4

    bot.owner("resume", agent="BOX")
    assert "$2.00 of their $6.00" in wait_for_escalation(bot)["text"]
    wait_for_status(bot.owner, 3, "completed")
    assert worker.script.run_count == 1
    bot.owner("answer", id="e1", option=2)
    wait_for_status(bot.owner, 4, "completed")
    assert bot.owner("board")["counts"]["pending"] == 2


def test_quota_starts_cooldown_and_login_failure_escalates_without_using_attempt(bot, new_worker):
    quota = build_json_command(trouble="quota", detail="Limit reached.")
    login = build_json_command(trouble="login", detail="Please log in.")
    new_worker(bot, f"touch half; {quota}", login, f"test -f half && {WORK_STEP}").start()
    bot.owner("add", title="Finish it", proves=PROVES_COMMAND)
    wait_until(lambda: get_worker_state(bot.owner, "box")["agents"][0]["state"] == "resting")
    assert (bot.owner("show", id=1)["status"], bot.owner("escalations")["items"]) == ("pending", [])
    bot.owner("resume", agent="box")
    assert "box/coder cannot run" in wait_for_escalation(bot)["text"]
    bot.owner("answer", id="e1", option=1)
    task = wait_for_status(bot.owner, 1, "completed")
    assert (list_outcomes(task), task["attempts_used"]) == (["deferred", "deferred", "approved"], 0)


def test_hang_hand_back_and_setup_failure_are_handled_as_in_local_runs(bot, new_worker, tmp_path):
    setup = f"test ! -e {tmp_path}/broken || {{ echo No compiler.; false; }}"
    steps = ("touch half; sleep 100", build_json_command(hand_back="It is too big."))
    new_worker(bot, *steps, silence="1s", project={"setup": setup}).start()
    bot.owner("add", title="Finish it", proves=PROVES_COMMAND)
    assert "box handed it back: It is too big." in wait_for_escalation(bot)["text"]
    assert "of silence" in bot.owner("show", id=1)["attempts"][0]["note"]
    (tmp_path / "broken").touch()
    bot.owner("add", title="Another")
    assert "No compiler." in wait_for_status(bot.owner, 2, "errored")["reason"]
    assert bot.owner("status")["spend"]["runs"] == 2
    bot.advance_clock("1m")
    wait_for_status(bot.owner, 2, "pending")


def test_agent_gets_run_scoped_token_and_no_token_is_logged(bot, new_worker, tmp_path):
    barrier = ProcessBarrier(tmp_path)
    large_output_command = "printf 'a\\0b\\xff\\n'; yes flood | head -c 3000000; printf 'The end'"
    step = f"env; echo -n $CREWBOARD_TOKEN > {tmp_path}/token; {barrier.command}; {large_output_command}; {WORK_STEP}"
    worker = new_worker(bot, step, token=bot.add_agent("box", "orchestrator").token).start("--verbose")
    bot.owner("add", title="Mine", proves=PROVES_COMMAND)
    barrier.wait_for_arrivals()
    agent = Client(bot, "box", (tmp_path / "token").read_text())
    assert agent("comment", id=1, text="Half way.")["assignee"] == "box"
    for operation, params in [
        ("claim", {}),
        ("job enqueue", {"command": "true"}),
        ("job logs", {"id": "j1"}),
    ]:
        assert agent.assert_error(operation, **params).code == "FORBIDDEN"
    assert agent.send_request("POST", "/api/worker/finish", json={"run": 1, "result": {}}).status_code == 403
    wait_until(lambda: "CREWBOARD_TOKEN=[secret]" in read_job_log(bot))
    barrier.release()

    wait_for_status(bot.owner, 1, "completed")
    assert agent.request_operation("whoami", {}).status_code == 401
    assert (read_job_log(bot).endswith("flood\nThe end\n"), "left out ---" in read_job_log(bot)) == (
        True,
        True,
    )
    visible_output = read_job_log(bot) + json.dumps(bot.owner("job inspect", id="j1")) + worker.output
    assert agent.token not in visible_output
    files = [path.read_bytes() for path in worker.home.rglob("*") if path.is_file()]
    assert not any(worker.token.encode() in text for text in [*files, visible_output.encode()])


def test_local_landing_works_with_worker_that_cloned_bot_repository(new_board, origin, new_worker):
    repo = origin.create_clone()
    bot = new_board(projects=repo.build_settings())
    worker = new_worker(bot, "touch one", f"test -f one && {WORK_STEP}", WORK_STEP)
    worker.clone.run_git("remote", "set-url", "origin", repo.path)
    worker.start()
    bot.owner("add", title="First", proves="test -f one")
    bot.owner("add", title="Second", proves=PROVES_COMMAND, after=1)
    assert list_outcomes(wait_for_status(bot.owner, 2, "completed")) == ["approved"]

    repo.commit_files({"unpushed": ""})
    worker.clone.run_git("remote", "set-url", "origin", origin.path)
    bot.owner("add", title="Third")
    assert 'set land = "push"' in wait_for_escalation(bot)["text"]
    assert (worker.script.run_count, bot.owner("show", id=3)["status"]) == (2, "pending")


def test_unreachable_remote_starts_cooldown_and_rejected_push_escalates(bot, new_worker, origin):
    worker = new_worker(bot, WORK_STEP).start()
    worker.clone.run_git("remote", "set-url", "origin", f"{origin.path}-gone")
    bot.owner("add", title="Finish it", proves=PROVES_COMMAND)
    wait_until(lambda: "git fetch failed" in (get_worker_state(bot.owner, "box")["agents"][0]["error"] or ""))

    worker.clone.run_git("remote", "set-url", "origin", origin.path)
    origin.run_git("config", "receive.hideRefs", "refs/crewboard")
    bot.owner("resume", agent="box")
    text = wait_for_escalation(bot)["text"]
    assert "could not be pushed" in text
    assert worker.clone.read_file("done.txt", text.rpartition("commit ")[2].rstrip(".")) == "yes"
    assert (worker.script.run_count, bot.owner("show", id=1)["attempts_used"]) == (1, 0)


def test_closed_task_refs_are_pruned_from_remote_and_commits_are_kept_locally(bot, new_worker, origin):
    worker = new_worker(bot, "touch $CREWBOARD_TASK.txt").start()
    for title in ("Given up", "Still open"):
        bot.owner("add", title=title)
    cancelled_commit, open_commit = (wait_for_status(bot.owner, id, "review")["commit"] for id in (1, 2))
    worker.stop()
    bot.owner("cancel", id=1)
    other_board_ref = f"refs/crewboard/work/1/{origin.resolve_ref()}"
    origin.run_git("update-ref", other_board_ref, "main")

    bot.advance_clock("25h")
    expected_refs = [other_board_ref, f"refs/crewboard/work/2/{open_commit}"]
    wait_until(
        lambda: (
            origin.run_git("for-each-ref", "--format=%(refname)", "refs/crewboard").split() == expected_refs
        )
    )
    assert (
        Repo(bot.settings.projects["app"].repo).resolve_ref(f"refs/crewboard/tasks/1/{cancelled_commit}")
        == cancelled_commit
    )


def test_reviewer_token_reads_checks_but_not_remote_agent_log(start_bot, new_worker, tmp_path):
    barrier = ProcessBarrier(tmp_path)
    step = f"echo -n $CREWBOARD_TOKEN > {tmp_path}/token; {barrier.command}"
    bot = start_bot(agents={"judge": ScriptedAgent(tmp_path / "judge", "review", step).settings})
    new_worker(bot, WORK_STEP).start()
    bot.owner("add", title="Finish it", proves=PROVES_COMMAND)
    barrier.wait_for_arrivals()
    reviewer = Client(bot, "judge", (tmp_path / "token").read_text())
    check = bot.owner("show", id=1)["attempts"][0]["proof"]["checks"][0]
    assert reviewer("job logs", id=check["job"])["id"] == check["job"]
    assert reviewer.assert_error("job logs", id="j1").code == "FORBIDDEN"
