from pathlib import Path

import pytest

from tests.support.processes import find_processes_in_directory
from tests.support.repos import ProcessBarrier, Repo, submit_slice, wait_for_idle_task
from tests.support.wait_utils import wait_until

DONE_FILES = {"done.txt": "yes\n"}
PROVES = "test -f done.txt"


def test_claim_returns_base_and_branch(board, worker, repo):
    board.owner("add", title="Work", proves=PROVES)
    task = worker("claim")
    assert (task["base"], task["branch"], task["repo"]) == (repo.resolve_ref(), "main", str(repo.path))
    assert task["proves"] == [PROVES]


def test_checks_run_on_commit_not_user_checkout(board, worker, repo):
    repo.write_files(DONE_FILES)
    task = submit_slice(board, worker, repo.create_detached_commits({"other.txt": ""}), proves=PROVES)
    assert task["attempts"][0]["outcome"] == "rejected"


def test_attempt_records_each_check_with_job_and_log(board, worker, repo):
    commit = repo.create_detached_commits(DONE_FILES)
    task = submit_slice(board, worker, commit, proves=f"echo looking; {PROVES}", keeps="echo fine")
    check_results = [
        (check["kind"], check["on"], check["passed"], check["tail"])
        for check in task["attempts"][0]["proof"]["checks"]
    ]
    assert check_results == [
        ("proves", "work", True, "looking"),
        ("keeps", "work", True, "fine"),
        ("proves", "base", False, "looking"),
    ]
    assert "fails on the base (j3)" in worker.request_text("show", id=task["id"])


def test_keeps_alone_never_completes_slice(board, worker, repo):
    task = submit_slice(board, worker, repo.create_detached_commits(DONE_FILES), keeps="true")
    assert task["status"] == "review"
    board.owner("verify", id=task["id"], approve=True)
    assert wait_for_idle_task(worker, task["id"])["basis"] == "person"
    assert repo.has_landed(task["commit"])


def test_proves_script_added_by_worker_also_runs_on_base(board, worker, repo):
    commit = repo.create_detached_commits({"check.sh": "exit 0\n"})
    task = submit_slice(board, worker, commit, proves="sh ./check.sh")
    assert "proves nothing" in task["attempts"][0]["proof"]["concerns"][0]


@pytest.mark.parametrize(("last_command", "status"), [("true", "completed"), ("false", "in_progress")])
def test_early_approval_applies_only_after_checks_pass(board, worker, repo, tmp_path, last_command, status):
    barrier = ProcessBarrier(tmp_path)
    board.owner("add", title="Work", keeps=f"{barrier.command}; {last_command}")
    worker("claim")
    worker("report", id=1, evidence="Done.", commit=repo.create_detached_commits(DONE_FILES))
    barrier.wait_for_arrivals()
    assert "waits for its checks" in board.owner.request_text("verify", id=1, approve=True)
    assert worker("show", id=1)["status"] == "review"
    barrier.release()
    assert wait_for_idle_task(worker, 1)["status"] == status


def test_early_approval_by_removed_member_is_ignored(board, worker, repo, tmp_path):
    barrier = ProcessBarrier(tmp_path)
    orchestrator = board.add_member("judge", "orchestrator")
    board.owner("add", title="Work", keeps=barrier.command)
    worker("claim")
    worker("report", id=1, evidence="Done.", commit=repo.create_detached_commits(DONE_FILES))
    orchestrator("verify", id=1, approve=True)
    board.owner("member remove", name="judge")
    barrier.release()
    assert wait_for_idle_task(worker, 1)["status"] == "review"


def test_editing_checks_during_review_reruns_them(board, worker, repo):
    task = submit_slice(board, worker, repo.create_detached_commits(DONE_FILES), keeps="true")
    board.owner("edit", id=task["id"], keeps="echo stricter; false")
    assert "stricter" in wait_for_idle_task(worker, task["id"])["attempts"][0]["note"]


def test_former_assignee_cannot_edit_checks(board):
    orchestrator = board.add_agent("lead", "orchestrator")
    orchestrator("add", title="Work", proves=PROVES)
    orchestrator("claim")
    orchestrator("unclaim", id=1, reason="Too hard.")
    for change in ({"proves": "true"}, {"protect": "x"}, {"project": "none"}):
        assert orchestrator.assert_error("edit", id=1, **change).code == "FORBIDDEN"


@pytest.mark.parametrize("option", ["proves", "keeps", "run"])
def test_worker_cannot_set_shell_commands(board, worker, option):
    assert worker.assert_error("add", title="Mine", **{option: "true"}).code == "FORBIDDEN"
    worker("add", title="Mine")
    assert worker.assert_error("edit", id=1, **{option: "true"}).code == "FORBIDDEN"


@pytest.mark.parametrize(("second_file", "cause"), [("a", "same change"), ("b", "same way")])
def test_repeated_diff_or_failure_blocks_slice(board, worker, repo, second_file, cause):
    check = "echo failed in 0.${RANDOM}s at $PWD; false"
    submit_slice(board, worker, repo.create_detached_commits({"a": ""}), proves=check)
    worker("report", id=1, evidence="Now it works.", commit=repo.create_detached_commits({second_file: ""}))
    task = wait_for_idle_task(worker, 1)
    assert (task["status"], cause in task["reason"]) == ("blocked", True)
    assert "(job j1)" in board.owner("escalations")["items"][0]["tried"][0]["note"]


def test_different_failure_counts_as_progress(board, worker, repo):
    submit_slice(board, worker, repo.create_detached_commits({"a": "3 failed"}), proves="cat a; false")
    worker("report", id=1, evidence="Closer.", commit=repo.create_detached_commits({"a": "2 failed"}))
    assert wait_for_idle_task(worker, 1)["status"] == "in_progress"


def test_human_retry_allows_repeated_diff(board, worker, repo, tmp_path):
    commit = repo.create_detached_commits(DONE_FILES)
    submit_slice(board, worker, commit, proves=f"{PROVES} && test -f {tmp_path}/fixed")
    worker("report", id=1, evidence="It is flaky.", commit=commit)
    assert wait_for_idle_task(worker, 1)["status"] == "blocked"
    (tmp_path / "fixed").touch()
    board.owner("retry", id=1)
    worker("claim", id=1)
    assert worker("report", id=1, evidence="Again.", commit=commit, wait="30s")["status"] == "completed"


def test_missing_program_is_retried_twice_then_escalates_without_consuming_attempt(board, worker, repo):
    def count_errors():
        return [event["type"] for event in worker("show", id=1)["events"]].count("task:errored")

    task = submit_slice(board, worker, repo.create_detached_commits(DONE_FILES), keeps="no-such-program-here")
    for error_count, retry_delay in ((2, "30s"), (3, "2m")):
        assert (task["status"], board.owner("escalations")["total"]) == ("errored", 0)
        board.advance_clock(retry_delay)
        wait_until(lambda expected=error_count: count_errors() == expected)
        task = wait_for_idle_task(worker, 1)
    assert (task["expires_at"], task["attempts_used"]) == (None, 0)
    assert "command not found" in board.owner("escalations")["items"][0]["text"]

    board.owner("edit", id=1, keeps="true")
    board.owner("retry", id=1)
    assert (wait_for_idle_task(worker, 1)["status"], len(task["attempts"])) == ("review", 1)


@pytest.mark.parametrize(("setup", "status"), [("test ! -f done.txt", "in_progress"), ("false", "errored")])
def test_setup_failure_rejects_work_only_if_setup_passes_on_base(new_board, repo, setup, status):
    board = new_board(projects=repo.build_settings(setup=setup))
    commit = repo.create_detached_commits(DONE_FILES)
    task = submit_slice(board, board.add_agent("coder"), commit, proves=PROVES)
    assert task["status"] == status


def test_check_timeout_rejects_work(new_board, repo):
    board = new_board(projects=repo.build_settings(check="sleep 60", check_timeout="1s"))
    board.owner("add", title="Work")
    worker = board.add_agent("coder")
    worker("claim")
    worker("report", id=1, evidence="Done.", commit=repo.create_detached_commits(DONE_FILES))
    wait_until(lambda: board.advance_clock("2s") or worker("show", id=1)["attempts"][0]["note"])
    assert "timed out" in worker("show", id=1)["attempts"][0]["note"]


def test_rejection_stops_running_checks(board, worker, repo, tmp_path):
    barrier = ProcessBarrier(tmp_path)
    board.owner("add", title="Work", keeps=f"cd {tmp_path}; {barrier.command}")
    worker("claim")
    worker("report", id=1, evidence="Done.", commit=repo.create_detached_commits(DONE_FILES))
    barrier.wait_for_arrivals()
    assert find_processes_in_directory(tmp_path)
    board.owner("verify", id=1, reject=True, note="Wrong approach.")
    wait_until(lambda: not find_processes_in_directory(tmp_path), "the check to be stopped")
    assert wait_for_idle_task(worker, 1)["attempts"][0]["note"] == "Wrong approach."


def test_checks_run_immediately_when_verdicts_are_deferred(new_board, repo):
    board = new_board(projects=repo.build_settings(), schedule={"judge_at_once": False})
    commit = repo.create_detached_commits(DONE_FILES)
    task = submit_slice(board, board.add_agent("coder"), commit, proves=PROVES)
    assert (task["status"], task["attempts"][0]["proof"]["passed"]) == ("review", True)
    assert board.owner("pass", name="evening")["judged"] == 1
    assert wait_for_idle_task(board.owner, 1)["status"] == "completed"


def test_checks_run_outside_home_and_worktree_is_removed(board, worker, repo):
    task = submit_slice(board, worker, repo.create_detached_commits(DONE_FILES), proves=f"pwd; {PROVES}")
    check_directory = task["attempts"][0]["proof"]["checks"][0]["tail"]
    assert not check_directory.startswith(str(board.home.directory))
    wait_until(
        lambda: (
            not any(Path(check_directory).parent.iterdir())
            and len(repo.run_git("worktree", "list").splitlines()) == 1
        )
    )


def test_bot_git_commands_run_no_hooks(board, worker, repo, tmp_path):
    for name in ("post-checkout", "post-merge", "reference-transaction"):
        (hook := tmp_path / "hooks" / name).parent.mkdir(exist_ok=True)
        hook.write_text(f"#!/bin/sh\ntouch {tmp_path}/ran\n")
        hook.chmod(0o755)
    commit = repo.create_detached_commits(DONE_FILES)
    repo.run_git("config", "core.hooksPath", tmp_path / "hooks")
    assert submit_slice(board, worker, commit, proves=PROVES)["status"] == "completed"
    assert not (tmp_path / "ran").exists()


def test_commit_with_unrelated_history_is_rejected(board, worker, repo, tmp_path):
    other = Repo.create(tmp_path / "other", DONE_FILES)
    repo.run_git("fetch", other.path, "main")
    task = submit_slice(board, worker, other.resolve_ref(), proves=PROVES)
    assert "shares no history" in task["attempts"][0]["note"]


def test_review_message_has_diff_checks_concern_and_buttons(telegram, new_board, repo):
    board = new_board(chat=True, projects=repo.build_settings())
    owner = board.add_person("owner")
    worker = board.add_agent("coder")
    added = owner.send_message("/add Finish it\nproves: test —help ‘x’ || true\nprotect: RULES.md")
    assert "Proved by: test --help 'x' || true" in added.text
    worker("claim")
    worker("report", id=1, evidence="Done.", commit=repo.create_detached_commits(DONE_FILES))
    wait_for_idle_task(worker, 1)
    board.wait_until_idle()
    review = owner.assert_messages("1 file, +1 −0: done.txt")
    assert "proves nothing" in review.text
    owner.click_button(review, "Approve")
    wait_for_idle_task(worker, 1)
    assert "landed" in owner.send_message("/digest").text


def test_new_test_may_use_helper_added_to_existing_file(board, worker, repo):
    repo.commit_files({"tests/helpers.sh": "old() { true; }\n"})
    helpers = "old() { true; }\nnew() { test -f done.txt; }\n"
    commit = repo.create_detached_commits(
        DONE_FILES | {"tests/helpers.sh": helpers, "tests/new.sh": ". tests/helpers.sh; new\n"}
    )
    all_tests_command = "for t in tests/*; do sh $t || exit 1; done"
    task = submit_slice(board, worker, commit, proves="sh tests/new.sh", keeps=all_tests_command)
    assert task["status"] == "completed"


def test_question_stops_checks_and_answer_reruns_them(board, worker, repo, tmp_path):
    barrier = ProcessBarrier(tmp_path)
    board.owner("add", title="Work", proves=PROVES, keeps=barrier.command)
    commit = repo.create_detached_commits(DONE_FILES)
    worker("report", id=worker("claim")["id"], evidence="Done.", commit=commit)
    barrier.wait_for_arrivals()
    worker("ask", id=1, question="Is this what you meant?")
    board.owner("answer", id="e1", text="Yes")
    barrier.wait_for_arrivals(2)
    barrier.release()
    assert wait_for_idle_task(worker, 1)["status"] == "completed"


def test_check_that_cannot_fail_does_not_complete_slice(board, worker, repo):
    initial_tip = repo.resolve_ref()
    task = submit_slice(board, worker, repo.create_detached_commits(DONE_FILES), proves="exit 0")
    assert (task["status"], repo.resolve_ref()) == ("review", initial_tip)
    assert "proves nothing" in " ".join(task["attempts"][0]["proof"]["concerns"])


def test_same_diff_from_another_worker_is_not_progress(board, worker, repo):
    submit_slice(board, worker, repo.create_detached_commits(DONE_FILES), keeps="true")
    board.owner("verify", id=1, reject=True, note="Wrong approach.")
    worker("unclaim", id=1, reason="I have no other idea.")
    other = board.add_agent("other")
    other("claim", id=1)
    other("report", id=1, evidence="Done.", commit=repo.create_detached_commits(DONE_FILES))
    assert "same change" in wait_for_idle_task(other, 1)["reason"]
    assert [item["task"] for item in board.owner("escalations")["items"]] == [1]


def test_check_terminated_by_sigterm_does_not_count_as_failure(board, worker, repo):
    commit = repo.create_detached_commits({"a.txt": "a"})
    sigterm_command = "kill -TERM $$"
    trapped_sigterm_command = "{ trap 'exit 143' TERM; kill -TERM $$; }"
    for proves in (
        f"test -f a.txt || {sigterm_command}",
        f"test -f a.txt || {trapped_sigterm_command}",
        trapped_sigterm_command,
    ):
        task = submit_slice(board, worker, commit, proves=proves)
        assert (task["status"], task["attempts_used"]) == ("errored", 0)
        target_suffix = " on the base" if "||" in proves else ""
        assert f"was interrupted by SIGTERM{target_suffix} (job" in task["reason"]
