import pytest

from tests.support.repos import wait_for_idle_task


@pytest.fixture
def board(new_board):
    return new_board()


@pytest.fixture
def added_task(board, tmp_path):
    return board.owner("add", title="Make the file", proves="test -f made", cwd=str(tmp_path))


def test_check_failing_at_claim_and_passing_at_report_completes_slice(added_task, worker, tmp_path):
    assert worker("claim")["attempts"][0]["proof"]["checks"][0]["passed"] is False
    assert worker("report", id=1, evidence="Done.", wait="30s")["attempts"][0]["outcome"] == "rejected"
    (tmp_path / "made").touch()
    task = worker("report", id=1, evidence="Really done.", wait="30s")
    assert (task["status"], task["basis"]) == ("completed", "checks")


def test_check_passing_at_claim_requires_human_review(added_task, worker, tmp_path):
    (tmp_path / "made").touch()
    worker("claim")
    worker("report", id=1, evidence="Done.")
    task = wait_for_idle_task(worker, 1)
    assert task["status"] == "review"
    assert "proves nothing" in task["attempts"][0]["proof"]["concerns"][0]


def test_report_with_commit_is_rejected(added_task, worker):
    worker("claim")
    assert (
        "takes no commit" in worker.assert_error("report", id=1, evidence="Done.", commit="abc1234").message
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"proves": "true"}, "nowhere to run"),
        ({"run": "true", "cwd": "/no/such/directory"}, "no directory"),
        ({"run": "true", "cwd": "somewhere"}, "must start with /"),
        ({"protect": "Makefile"}, "no commit"),
    ],
)
def test_unrunnable_checks_are_rejected(board, options, cause):
    assert cause in board.owner.assert_error("add", title="Work", **options).message
    assert board.owner("list")["total"] == 0


def test_baseline_of_earlier_claim_is_discarded_after_reopen(added_task, board, worker, tmp_path):
    worker("claim")
    (tmp_path / "made").touch()
    worker("report", id=1, evidence="Done.", wait="30s")
    board.owner("reopen", id=1)
    board.owner("pause")
    assert worker("claim")["pending_action"] == "baseline"
    worker("report", id=1, evidence="Did nothing.")
    board.owner("resume")
    assert wait_for_idle_task(worker, 1)["status"] == "review"
