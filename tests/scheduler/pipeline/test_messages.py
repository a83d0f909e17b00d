"""Chat messages about verification and landing."""

import pytest

from tests.support.repos import submit_slice, wait_for_idle_task

DONE_FILES = {"done.txt": "yes\n"}


@pytest.fixture
def board(telegram, new_board, repo):
    return new_board(chat=True, projects=repo.build_settings(check="test -f notes.txt"))


@pytest.fixture
def owner(board):
    return board.add_person("owner")


def test_report_prompts_until_commit_is_valid_and_keeps_evidence(board, repo):
    commit = repo.create_detached_commits({"wrong.txt": ""})
    person = board.add_person("worker")
    board.owner("add", title="Work", proves="echo no done.txt here; test -f done.txt")
    person.send_message("/claim 1")
    person.wait_for_message("Must keep passing: test -f notes.txt")
    assert "Which commit" in person.send_message("/report 1 41 passed").text
    assert "has no commit “typo”" in person.send_message("typo").text
    assert "Reply to finish" in person.send_message("it is on my branch").text
    person.push_message(commit[:8])
    rejection = person.wait_for_message("Rejected")
    assert "(job j1)" in rejection.text
    assert "no done.txt here" in rejection.text
    assert board.owner("show", id=1)["attempts"][0]["evidence"] == "41 passed"


def test_review_message_names_commit_and_reason_for_human_review(board, owner, worker, repo):
    task = submit_slice(board, worker, repo.create_detached_commits(DONE_FILES))
    review = owner.wait_for_message("To verify").text
    assert task["commit"][:10] in review
    assert "no proves" in review


def test_conflict_is_mentioned_once(board, owner, worker, repo):
    commit = repo.create_detached_commits(DONE_FILES | {"notes.txt": "the worker's\n"})
    repo.commit_files({"notes.txt": "the user's\n"})
    submit_slice(board, worker, commit, proves="test -f done.txt")
    assert owner.wait_for_message("Needs a decision").text.count("conflicts with main") == 1


def test_blocker_message_lists_every_job_and_only_last_log(board, owner):
    board.owner("add", title="Build", run="echo no rule | tr a-z A-Z; exit 2")
    text = owner.wait_for_message("Needs a decision").text
    assert ("(job j1)" in text, "(job j2)" in text, text.count("NO RULE")) == (True, True, 1)


def test_digest_marks_slice_landed_only_if_branch_advanced(board, owner):
    for number, command in enumerate(("true", "touch made"), 1):
        board.owner("add", title=command, run=command)
        wait_for_idle_task(board.owner, number)
    finished = [line for line in owner.send_message("/digest").text.splitlines() if line.startswith("✅")]
    assert {"touch" in line: "landed" in line for line in finished} == {True: True, False: False}
