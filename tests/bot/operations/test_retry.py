"""The attempt limit, and the operations that reset it."""

from tests.support.repos import Repo, submit_slice, wait_for_idle_task
from tests.support.tasks import add_claimed_slice, add_reported_slice, exhaust_attempts, get_task_status


def test_rejections_expiries_and_agent_unclaims_count_as_attempts(board, owner, coder):
    task = add_claimed_slice(coder)
    coder("unclaim", id=task, reason="Too big")
    coder("claim", id=task)
    board.advance_clock("3h")
    coder("claim", id=task)
    coder("report", id=task, evidence="3 passed")
    assert owner("verify", id=task, reject=True, note="No test")["status"] == "blocked"
    (escalation,) = owner("escalations")["items"]
    assert [attempt["outcome"] for attempt in escalation["tried"]] == ["unclaimed", "expired", "rejected"]
    assert coder.assert_error("claim", id=task).code == "NOT_CLAIMABLE"


def test_attempt_limit_is_configurable(new_board):
    board = new_board(budget={"attempts_per_slice": 1})
    task = add_reported_slice(board.add_agent("coder"))
    assert board.owner("verify", id=task, reject=True, note="No")["status"] == "blocked"


def test_human_retry_answer_or_edit_resets_attempts(owner, coder):
    owner("add", title="Hard")
    for reset_attempts in (
        lambda: owner("retry", id=1),
        lambda: owner("answer", id=owner("show", id=1)["escalation"], text="Try smaller steps"),
        lambda: owner("edit", id=1, plan="Smaller steps"),
    ):
        exhaust_attempts(coder, 1)
        reset_attempts()
        task = owner("show", id=1)
        assert (task["status"], task["attempts_used"], task["escalation"]) == ("pending", 0, None)
    assert len(task["attempts"]) == 9


def test_agent_can_reset_attempts_only_once_by_any_operation(board, owner, coder, reviewer):
    owner("add", title="Hard")
    exhaust_attempts(coder, 1)
    reviewer("retry", id=1)
    exhaust_attempts(coder, 1)
    assert reviewer.assert_error("retry", id=1).code == "MAX_RETRIES_EXCEEDED"
    assert reviewer.assert_error("answer", id="e2", option=1).code == "MAX_RETRIES_EXCEEDED"
    assert reviewer.assert_error("edit", id=1, plan="Again").code == "MAX_RETRIES_EXCEEDED"
    reviewer("cancel", id=1)
    assert reviewer.assert_error("reopen", id=1).code == "MAX_RETRIES_EXCEEDED"
    owner("reopen", id=1)
    assert get_task_status(board, 1) == "pending"


def test_priority_change_does_not_unblock_slice(owner, coder):
    exhaust_attempts(coder, owner("add", title="Hard")["id"])
    assert owner("edit", id=1, priority="high")["status"] == "blocked"


def test_retry_restores_status_before_block(owner, coder):
    task = add_reported_slice(coder)
    assert owner.assert_error("retry", id=task).code == "INVALID_STATUS"
    coder("ask", id=task, question="Is this enough?")
    assert coder.assert_error("retry", id=task).code == "FORBIDDEN"
    assert owner("retry", id=task)["status"] == "review"


def test_commit_option_does_not_bypass_agent_retry_limit_on_infrastructure_error(new_board, tmp_path):
    repo = Repo.create(tmp_path / "app", {"notes.txt": "one\n"})
    board = new_board(projects=repo.build_settings(check="no-such-program"))
    commit = repo.create_detached_commits({"new.txt": "two\n"})
    reviewer = board.add_agent("reviewer", "orchestrator")
    task = submit_slice(board, board.add_agent("coder"), commit)["id"]
    reviewer("retry", id=task, commit=commit)
    assert wait_for_idle_task(reviewer, task)["status"] == "errored"
    assert reviewer.assert_error("retry", id=task, commit=commit).code == "MAX_RETRIES_EXCEEDED"
    assert board.owner("retry", id=task, commit=commit)["status"] == "review"
