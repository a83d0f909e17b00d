"""An unresponsive remote blocks only its own project."""

import pytest

from crewboard.bot.chat import handler
from crewboard.scheduler.git import repository
from crewboard.scheduler.pipeline import dispatcher
from tests.support import plans
from tests.support.repos import submit_slice, wait_for_idle_task
from tests.support.wait_utils import wait_until

DONE_FILES = {"done.txt": "yes\n"}


@pytest.fixture
def clone(repo):
    return repo.create_clone()


def test_chat_command_is_deferred_and_executed_once(new_board, repo, clone, monkeypatch, tracebacks):
    monkeypatch.setattr(handler, "_REMOTE_TIMEOUT_SECONDS", 0.05)
    board = new_board(chat=True, projects=clone.build_settings())
    ada = board.add_person("ada")
    commit = repo.create_detached_commits(DONE_FILES)
    barrier = clone.block_fetches()
    repo.run_git("branch", "work", commit)
    for title in ("One", "Two"):
        ada.send_message(f"/claim {board.owner('add', title=title)['id']}")
    assert "is waiting for a git remote" in ada.send_message("/report 1 Done. commit:work").text
    assert "You are ada" in ada.send_message("/whoami").text

    board.restart()
    assert "is waiting for a git remote" in ada.send_message("/report 2 Done. commit:nowhere").text
    barrier.release()
    ada.wait_for_message("has no commit")
    wait_until(lambda: board.owner("show", id=1)["commit"] == commit, "the report")
    ada.wait_for_message("Reported #1")
    board.wait_until_idle()
    board.restart()
    ada.send_message("/whoami")
    message_texts = [message.text for message in ada.messages]
    assert [
        sum(expected_text in text for text in message_texts) for expected_text in ("Reported #1", "🚫")
    ] == [1, 1]


def test_queues_and_checks_of_other_projects_continue(new_board, repo, clone, monkeypatch):
    monkeypatch.setattr(dispatcher, "_MAX_CONCURRENT_VERIFICATIONS", 1)
    board = new_board(projects=repo.build_settings() | {"far": {"repo": str(clone.path), "land": "push"}})
    worker = board.add_agent("coder")
    worker("claim", id=board.owner("add", title="Far", project="far")["id"])
    board.owner("queue create", queue="far")
    remote_slice_id = plans.get_first_slice_id(plans.add_plan(board, "far", project="far", queue="far"))
    local_slice_id = plans.get_first_slice_id(plans.add_plan(board, "near", project="app"))
    board.wait_until_idle()

    barrier = clone.block_fetches()
    worker("report", id=1, evidence="Done.", commit=clone.create_detached_commits(DONE_FILES))
    barrier.wait_for_arrivals()
    commit = repo.create_detached_commits(DONE_FILES)
    landed = submit_slice(board, worker, commit, project="app", proves="test -f done.txt")
    assert landed["status"] == "completed"

    with monkeypatch.context() as patch:
        patch.setattr(repository, "_LIST_FILES_TIMEOUT_SECONDS", 0.05)
        board.owner("queue run", all=True)
        assert plans.list_claimable_ids(board) == [local_slice_id]
        assert "The remote of far has not responded" in board.owner.request_text("escalations")
    barrier.release()
    assert wait_for_idle_task(worker, 1)["status"] == "review"
    wait_until(
        lambda: board.owner("pass", name="self-check") and remote_slice_id in plans.list_claimable_ids(board),
        "the remote project's slice to become claimable",
    )
