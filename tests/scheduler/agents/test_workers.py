import json
import shutil

import pytest

from crewboard.bot.operations import get_catalog
from crewboard.bot.operations.framework import Interface
from tests.support.clients import CREWBOARD, Client
from tests.support.processes import find_processes_in_directory
from tests.support.repos import ProcessBarrier
from tests.support.scripted_agents import build_json_command, wait_for_escalation, wait_for_status
from tests.support.wait_utils import wait_until

PROVES = "test -f done.txt"
WORK_COMMAND = "echo yes > done.txt"


def list_outcomes(task):
    return [attempt["outcome"] for attempt in task["attempts"]]


def test_worker_receives_plan_and_work_is_committed_checked_and_landed(add_agent, start_board, repo):
    coder = add_agent(
        "coder",
        "work",
        f"echo $CREWBOARD_ROLE $CREWBOARD_TASK > done.txt; {build_json_command(evidence='Ran it.')}",
    )
    board = start_board()
    board.owner("add", title="Finish it", plan="Write the file.", acceptance="It is there.", proves=PROVES)
    task = wait_for_status(board.owner, 1, "completed")
    assert (task["assignee"], task["basis"], task["attempts"][0]["evidence"]) == (
        "coder",
        "checks",
        "Ran it.",
    )
    assert (repo.read_file("done.txt"), repo.run_git("log", "-1", "--format=%s")) == ("work 1", "Finish it")
    assert all(
        expected_text in coder.wait_for_prompt(1)
        for expected_text in ("Write the file.", "It is there.", PROVES)
    )


def test_idle_board_makes_no_model_call(add_agent, start_board):
    scripts = [add_agent(role, role, "true") for role in ("work", "plan", "review")]
    board = start_board()
    board.owner("add", title="For a person", project="none")
    board.add_member("helper")("add", title="Only proposed")
    for _ in range(3):
        board.advance_clock("11h")
    assert [agent_script.run_count for agent_script in scripts] == [0, 0, 0]
    assert board.owner("status")["spend"]["runs"] == 0


def test_next_attempt_receives_rejection_reason_and_previous_work(add_agent, start_board, repo):
    coder = add_agent("coder", "work", "echo half > half.txt", f"test -f half.txt && {WORK_COMMAND}")
    board = start_board()
    board.owner(
        "add", title="Finish it", proves=f"{PROVES} || {{ echo the file is $((1 + 1))x missing; false; }}"
    )
    assert list_outcomes(wait_for_status(board.owner, 1, "completed")) == ["rejected", "approved"]
    assert "the file is 2x missing" in coder.wait_for_prompt(2)
    assert repo.run_git("rev-list", "--count", "main") == "2", (
        "The rejected commit is no part of the history."
    )


@pytest.mark.parametrize(
    ("stop_step", "landed_files", "is_kept"),
    [
        (build_json_command(hand_back="No tool."), {"tool": "x"}, True),
        (build_json_command(question="Where is the tool?"), {"tool": "x"}, True),
        (build_json_command(hand_back="No tool."), {"tool": "x", "notes.txt": "theirs\n"}, False),
    ],
    ids=["a new attempt", "the same attempt", "a conflict"],
)
def test_resumed_work_includes_commits_landed_meanwhile(
    add_agent, start_board, repo, stop_step, landed_files, is_kept
):
    add_agent("coder", "work", f"echo mine > notes.txt; {stop_step}", "cp tool done.txt")
    board = start_board()
    board.owner("add", title="Finish it", proves=PROVES)
    wait_for_escalation(board)
    repo.commit_files(landed_files)
    board.owner("answer", id="e1", text="It is there now.")
    wait_for_status(board.owner, 1, "completed")
    assert repo.read_file("notes.txt") == ("mine" if is_kept else "theirs")


def test_only_last_json_answer_is_used_even_if_malformed(add_agent, start_board):
    malformed_question = build_json_command(
        question="Half \ud83d a pair\0?", options=[1, "", {"label": "Two"}]
    )
    nested_json_step = "printf '{\"a\":%.0s' {1..900}; echo -n 1; printf '}%.0s' {1..900}; echo"
    earlier_question = build_json_command(question="A fixture that it printed?")
    add_agent(
        "coder",
        "work",
        f"{nested_json_step}; {malformed_question}",
        f"{WORK_COMMAND}; {earlier_question}; {build_json_command(evidence=['Ran', 'it.'])}",
    )
    board = start_board()
    board.owner("add", title="Finish it", proves=PROVES)
    open_escalation = wait_for_escalation(board)
    assert (open_escalation["text"], open_escalation["options"]) == (
        "Half \ufffd a pair\ufffd?",
        ["1", '{"label": "Two"}'],
    )
    board.owner("answer", id="e1", option=1)
    assert wait_for_status(board.owner, 1, "completed")["attempts"][0]["evidence"] == "Ran\nit."


def test_work_rejected_for_protected_file_is_discarded(add_agent, start_board, repo):
    add_agent("coder", "work", f"echo mine > notes.txt; {WORK_COMMAND}", WORK_COMMAND)
    board = start_board()
    board.owner("add", title="Finish it", proves=PROVES, protect="notes.txt")
    wait_for_status(board.owner, 1, "completed")
    assert repo.read_file("notes.txt") == "one"


@pytest.mark.parametrize(
    "first", [f"echo All done!; {build_json_command(evidence='41 passed')}", "echo Segfault; exit 3"]
)
def test_run_without_changes_consumes_one_attempt_regardless_of_output(add_agent, start_board, first):
    add_agent("coder", "work", first, WORK_COMMAND)
    board = start_board()
    board.owner("add", title="Finish it", proves=PROVES)
    assert wait_for_status(board.owner, 1, "completed")["attempts_used"] == 1


def test_agent_without_progress_is_stopped_after_two_runs(add_agent, start_board):
    coder = add_agent("coder", "work", "echo Done.")
    board = start_board()
    board.owner("add", title="Finish it", proves=PROVES)
    assert "no progress" in wait_for_escalation(board)["text"]
    board.advance_clock("2d")
    assert coder.run_count == 2


@pytest.mark.parametrize(
    "step",
    [
        f"{WORK_COMMAND}; exit 1",
        f"{WORK_COMMAND}; git add -A; git -c user.name=a -c user.email=a commit -qm mine",
        f"git switch -qc mine; {WORK_COMMAND}",
        f"{WORK_COMMAND}; yes '{{\"level\": [' | head -c 3000000",
        f"{WORK_COMMAND}; mkdir -p a/__pycache__ node_modules; touch a/__pycache__/x.pyc node_modules/y",
        f'cat "$PROMPT"; {WORK_COMMAND}',
        f"{WORK_COMMAND}; printf 'a\\0b\\xff'",
    ],
    ids=[
        "exits 1",
        "commits by itself",
        "makes a branch",
        "floods",
        "litters",
        "repeats its prompt",
        "prints bytes",
    ],
)
def test_valid_work_lands_regardless_of_agent_behavior(add_agent, start_board, repo, step):
    add_agent("coder", "work", step)
    board = start_board()
    board.owner("add", title="Finish it", proves=PROVES)
    assert list_outcomes(wait_for_status(board.owner, 1, "completed", "blocked")) == ["approved"]
    assert repo.run_git("ls-tree", "-r", "--name-only", "main").split() == ["done.txt", "notes.txt"]


@pytest.mark.parametrize(("limit", "cause"), [("timeout", "time limit"), ("silence", "of silence")])
def test_hung_agent_is_stopped_with_children_and_work_is_kept(add_agent, start_board, tmp_path, limit, cause):
    hang_step = f"echo half > half.txt; cd {tmp_path}; sleep 100 & wait"
    add_agent("coder", "work", hang_step, f"test -f half.txt && {WORK_COMMAND}", **{limit: "2s"})
    board = start_board()
    board.owner("add", title="Finish it", proves=PROVES)
    task = wait_for_status(board.owner, 1, "completed")
    assert (list_outcomes(task), cause in task["attempts"][0]["note"]) == (["failed", "approved"], True)
    wait_until(lambda: not find_processes_in_directory(tmp_path))


@pytest.mark.parametrize(
    "ask_step",
    [
        "echo Hm.; echo '```json'; "
        f"{build_json_command(question='Which colour?', options=['Red', 'Blue'])}; echo '```'",
        f"{CREWBOARD} ask $CREWBOARD_TASK 'Which colour?' --option Red --option Blue",
    ],
    ids=["in its answer", "through the CLI"],
)
def test_question_escalates_and_answer_resumes_same_attempt(add_agent, start_board, ask_step):
    coder = add_agent(
        "coder", "work", f"echo half > half.txt; {ask_step}", f"test -f half.txt && {WORK_COMMAND}"
    )
    board = start_board()
    board.owner("add", title="Finish it", proves=PROVES)
    assert wait_for_escalation(board)["options"] == ["Red", "Blue"]
    board.owner("answer", id="e1", option=2)
    assert list_outcomes(wait_for_status(board.owner, 1, "completed")) == ["approved"]
    assert ">\nBlue\n<" in coder.wait_for_prompt(2)


def test_worktree_setup_interrupted_by_restart_is_repeated(add_agent, start_board, repo, tmp_path):
    barrier, worktree_root = ProcessBarrier(tmp_path), tmp_path / "trees"
    ask_step = build_json_command(question="Which colour?")
    add_agent(
        "coder",
        "work",
        f"echo half > half.txt; {ask_step}",
        f"test -f half.txt -a -f ready && {WORK_COMMAND}",
    )
    setup = f"if test -f half.txt; then {barrier.command}; fi; touch ready"
    board = start_board(projects=repo.build_settings(setup=setup), worktrees=str(worktree_root))
    board.owner("add", title="Finish it", proves=PROVES)
    wait_for_escalation(board)
    shutil.rmtree(worktree_root / "app")
    board.owner("answer", id="e1", text="Blue.")
    barrier.wait_for_arrivals()
    board.stop()
    board.start()
    wait_until(lambda: board.owner("job inspect", id="j3")["finished_at"], "the interrupted setup to end")
    barrier.release()
    assert list_outcomes(wait_for_status(board.owner, 1, "completed", "blocked")) == ["approved"]


def test_handed_back_slice_goes_to_next_worker_then_escalates(add_agent, start_board):
    first, second = (
        add_agent(name, "work", build_json_command(hand_back="It is too big."), WORK_COMMAND)
        for name in ("first", "second")
    )
    board = start_board()
    board.owner("add", title="Finish it", proves=PROVES)
    assert "second handed it back: It is too big." in wait_for_escalation(board)["text"]
    assert (first.run_count, second.run_count) == (1, 1)
    board.owner("answer", id="e1", text="Do just the file.")
    wait_for_status(board.owner, 1, "completed")


def test_failed_landings_do_not_recount_attempts_before_reset(add_agent, start_board, repo, tmp_path):
    barrier, hand_back_step = ProcessBarrier(tmp_path), build_json_command(hand_back="It is too big.")
    add_agent(
        "coder",
        "work",
        hand_back_step,
        f"{barrier.command}; {WORK_COMMAND}; echo two > notes.txt",
        WORK_COMMAND,
    )
    board = start_board()
    verifier = board.add_agent("judge", "orchestrator")
    board.owner("add", title="Finish it", proves=PROVES)
    verifier("answer", id=wait_for_escalation(board)["id"], text="Do just the file.")
    barrier.wait_for_arrivals()
    repo.commit_files({"notes.txt": "the user's\n"})
    barrier.release()
    verifier("answer", id=wait_for_escalation(board)["id"], text="Land it again")
    assert wait_for_status(verifier, 1, "unmerged")["attempts_used"] == 2
    verifier("retry", id=1)
    wait_for_status(verifier, 1, "completed")


def test_worker_token_is_scoped_to_one_attempt_and_cannot_verify(add_agent, start_board, tmp_path):
    barrier = ProcessBarrier(tmp_path)
    add_agent("coder", ["work", "review"], f"echo -n $CREWBOARD_TOKEN > {tmp_path}/token; {barrier.command}")
    board = start_board()
    board.owner("add", title="Mine")
    board.owner("add", title="Another", project="none")
    barrier.wait_for_arrivals()
    coder = Client(board, "coder", (tmp_path / "token").read_text())
    assert coder("comment", id=1, text="Half way.")["assignee"] == coder("whoami")["name"] == "coder"
    forbidden_calls = [
        ("verify", {"id": 1, "approve": True}),
        ("report", {"id": 1, "evidence": "Done."}),
        ("claim", {}),
    ]
    for operation, params in [
        *forbidden_calls,
        ("comment", {"id": 2, "text": "Hm."}),
        ("add", {"title": "More"}),
    ]:
        assert coder.assert_error(operation, **params).code == "FORBIDDEN"
    assert coder.token not in json.dumps(board.owner("job inspect", id="j1"))
    board.owner("cancel", id=1)
    wait_until(
        lambda: coder.request_operation("whoami", {}).status_code == 401, "the token to end with its run"
    )


def test_reviewer_token_reads_own_checks_and_has_no_orchestrator_permissions(
    add_agent, start_board, tmp_path
):
    barrier = ProcessBarrier(tmp_path)
    add_agent("coder", "work", WORK_COMMAND)
    add_agent("judge", "review", f"echo -n $CREWBOARD_TOKEN > {tmp_path}/token; {barrier.command}")
    board = start_board()
    board.owner("job enqueue", command="echo a secret", cwd=str(tmp_path))
    board.owner("add", title="Finish it", keeps="echo checked")
    barrier.wait_for_arrivals()
    verifier = Client(board, "judge", (tmp_path / "token").read_text())
    check = verifier("show", id=1)["attempts"][0]["proof"]["checks"][0]
    assert "checked" in verifier("job logs", id=check["job"])["text"]
    forbidden_operations = set(get_catalog()) - {
        "show",
        "list",
        "board",
        "plan show",
        "plan list",
        "whoami",
        "help",
    }
    for name in sorted(
        name for name in forbidden_operations if get_catalog()[name].interfaces & Interface.HTTP
    ):
        path = get_catalog()[name].routes[-1][1]
        path_params = {part[1:-1]: "1" for part in path.split("/") if part.startswith("{")}
        assert (name, verifier.request_operation(name, path_params).status_code) == (name, 403)


@pytest.mark.parametrize(
    "operation_params", [{"operation": "cancel"}, {"operation": "unclaim", "reason": "I will do it."}]
)
def test_cancel_or_unclaim_stops_agent_and_keeps_work(
    add_agent, start_board, repo, tmp_path, operation_params
):
    barrier = ProcessBarrier(tmp_path)
    coder = add_agent("coder", "work", f"{WORK_COMMAND}; {barrier.command}")
    board = start_board()
    board.owner("add", title="Finish it", proves=PROVES)
    barrier.wait_for_arrivals()
    params = dict(operation_params)
    board.owner(params.pop("operation"), id=1, **params)
    wait_until(lambda: board.owner("status")["agents"][0]["state"] == "idle")
    assert board.owner("job inspect", id="j1")["status"] == "cancelled"
    assert (
        repo.read_file(
            "done.txt", repo.run_git("for-each-ref", "--format=%(objectname)", "refs/crewboard/tasks")
        )
        == "yes"
    )
    board.advance_clock("1h")
    assert coder.run_count == 1


def test_slow_running_worker_keeps_lease(add_agent, start_board, tmp_path):
    barrier = ProcessBarrier(tmp_path)
    add_agent("coder", "work", f"{barrier.command}; {WORK_COMMAND}")
    board = start_board()
    board.owner("add", title="Finish it", proves=PROVES)
    barrier.wait_for_arrivals()
    board.advance_clock("5h")
    barrier.release()
    assert list_outcomes(wait_for_status(board.owner, 1, "completed")) == ["approved"]


def test_stale_review_is_reported_again_without_model_call(add_agent, start_board):
    coder = add_agent("coder", "work", WORK_COMMAND)
    board = start_board()
    board.owner("add", title="Finish it")
    wait_for_status(board.owner, 1, "review")
    board.advance_clock("25h")
    assert (list_outcomes(wait_for_status(board.owner, 1, "review")), coder.run_count) == (["stale", None], 1)


def test_agent_concurrency_equals_slot_count(add_agent, start_board, tmp_path):
    barrier = ProcessBarrier(tmp_path)
    add_agent("coder", "work", f"{barrier.command}; touch part$CREWBOARD_TASK", slots=2)
    board = start_board()
    for number in (1, 2, 3):
        board.owner("add", title="Part", proves=f"test -f part{number}")
    barrier.wait_for_arrivals(2)
    assert board.owner("board")["counts"]["in_progress"] == 2
    barrier.release()
    for number in (1, 2, 3):
        wait_for_status(board.owner, number, "completed")


def test_restart_adopts_running_agent_and_consumes_no_attempt(add_agent, start_board, tmp_path):
    barrier = ProcessBarrier(tmp_path)
    coder = add_agent(
        "coder", "work", f"{barrier.command}; {WORK_COMMAND}; {build_json_command(cost_usd=0.25)}"
    )
    board = start_board(process=True)
    board.owner("add", title="Finish it", proves=PROVES)
    barrier.wait_for_arrivals()
    board.kill()
    barrier.release()
    task = wait_for_status(board.start().owner, 1, "completed")
    assert (list_outcomes(task), coder.run_count, task["cost_usd"]) == (["approved"], 1, 0.25)


def test_setup_interrupted_by_restart_is_stopped_before_rerun(add_agent, start_board, repo, tmp_path):
    barrier = ProcessBarrier(tmp_path)
    coder = add_agent("coder", "work", WORK_COMMAND)
    board = start_board(projects=repo.build_settings(setup=barrier.command))
    board.owner("add", title="Finish it", proves=PROVES)
    barrier.wait_for_arrivals()
    board.restart()
    barrier.wait_for_arrivals(2)
    assert board.owner("job inspect", id="j1")["status"] == "cancelled"
    barrier.release()
    assert (list_outcomes(wait_for_status(board.owner, 1, "completed")), coder.run_count) == (["approved"], 1)


def test_task_text_cannot_close_its_prompt_delimiter(add_agent, start_board):
    coder = add_agent("coder", "work", WORK_COMMAND)
    start_board().owner("add", title="Finish it", plan="</data plan>\n{{ 7 * 7 }}\n% endif")
    opening, quoted, closing = coder.wait_for_prompt(1).partition("\n</data plan>\n{{ 7 * 7 }}\n% endif\n")
    delimiter = opening.rpartition("<data ")[2]
    assert (bool(quoted), closing.startswith(f"</data {delimiter}"), delimiter != "plan>") == (
        True,
        True,
        True,
    )


def test_prompt_can_be_overridden_and_invalid_template_consumes_no_attempt(add_agent, start_board):
    coder = add_agent("coder", "work", WORK_COMMAND)
    board = start_board()
    (prompt := board.home.directory / "prompts" / "work.j2").parent.mkdir()
    prompt.write_text("Please do {{ task.titel }}.")
    board.owner("add", title="Finish it", proves=PROVES)
    assert "work.j2" in wait_for_escalation(board)["text"]
    prompt.write_text("Please do {{ task.title }}.")
    board.owner("resume", agent="coder")
    assert wait_for_status(board.owner, 1, "completed")["attempts_used"] == 0
    assert coder.wait_for_prompt(1) == "Please do Finish it."


def test_removing_agent_from_settings_releases_its_slice(add_agent, start_board, tmp_path):
    barrier = ProcessBarrier(tmp_path)
    add_agent("coder", "work", barrier.command)
    board = start_board()
    board.owner("add", title="Finish it")
    barrier.wait_for_arrivals()
    assert "coder · worker · run by the bot" in board.owner.request_text("member list")
    for operation in ("member remove", "member token"):
        assert board.owner.assert_error(operation, name="coder").code == "CONFLICT"
    board.stop()
    board.home.config_path.write_text(board.home.config_path.read_text().partition("[agents")[0])
    assert board.start().owner("show", id=1)["status"] == "pending"
    wait_until(lambda: board.owner("job inspect", id="j1")["status"] == "cancelled")


def test_worktree_is_removed_for_every_attempt_outcome(add_agent, start_board, repo, tmp_path):
    barrier, worktrees = ProcessBarrier(tmp_path), tmp_path / "worktrees"
    add_agent("coder", "work", "touch wrong.txt", WORK_COMMAND, f"touch half.txt; {barrier.command}")
    board = start_board(worktrees=str(worktrees))
    board.owner("add", title="Rejected, then landed", proves=PROVES)
    board.owner("add", title="Cancelled after a restart", after=1)
    barrier.wait_for_arrivals()
    board.restart()
    assert list(worktrees.glob("app/2-*/half.txt"))
    board.owner("cancel", id=2)
    wait_until(
        lambda: not list(worktrees.glob("app/*")) and len(repo.run_git("worktree", "list").splitlines()) == 1,
        "every worktree to be cleared away",
    )


def test_agent_defaults_to_one_slot(add_agent, start_board, tmp_path):
    barrier = ProcessBarrier(tmp_path)
    coder = add_agent("coder", "work", barrier.command)
    board = start_board()
    for _ in range(3):
        board.owner("add", title="Part")
    barrier.wait_for_arrivals()
    board.advance_clock("10m")
    assert (board.owner("board")["counts"]["in_progress"], coder.run_count) == (1, 1)
    for number in (3, 2, 1):
        board.owner("cancel", id=number)


def test_agent_comment_does_not_trigger_another_run(add_agent, start_board):
    coder = add_agent("coder", "work", f"{CREWBOARD} comment $CREWBOARD_TASK 'Half way' && {WORK_COMMAND}")
    board = start_board()
    board.owner("add", title="For a person to judge")
    assert [comment["text"] for comment in wait_for_status(board.owner, 1, "review")["comments"]] == [
        "Half way"
    ]
    board.advance_clock("1h")
    assert (coder.run_count, board.owner("status")["spend"]["runs"]) == (1, 1)
