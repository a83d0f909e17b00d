"""An agent's result is valid only for the task text that was in its prompt."""

from concurrent.futures import ThreadPoolExecutor

from tests.support.repos import ProcessBarrier
from tests.support.scripted_agents import (
    APPROVE_COMMAND,
    build_json_command,
    wait_for_escalation,
    wait_for_status,
)
from tests.support.wait_utils import wait_until


def test_edit_restarts_planner_worker_and_reviewer(add_agent, start_board, repo, tmp_path):
    barrier = ProcessBarrier(tmp_path)
    planner = add_agent(
        "planner", "plan", barrier.command, build_json_command(name="one", slices=[{"title": "Finish it"}])
    )
    coder = add_agent(
        "coder", "work", f"touch half; {barrier.command}", "test -f half && echo yes > done.txt"
    )
    reviewer = add_agent(
        "judge",
        "review",
        f"{barrier.command}; {APPROVE_COMMAND}",
        build_json_command(verdict="escalate", note="Hm."),
    )
    board = start_board()
    board.owner("story", title="Old words")
    edits = [(1, {"title": "New story"}), (2, {"plan": "New plan"}), (2, {"acceptance": "New criteria"})]
    with ThreadPoolExecutor() as pool:
        pool.submit(board.owner, "split", id=1)
        for run_count, (task_id, edit) in enumerate(edits, 1):
            barrier.wait_for_arrivals(run_count)
            board.owner("edit", id=task_id, priority="high", **edit)
    wait_for_escalation(board)
    for agent, (_, edit) in zip((planner, coder, reviewer), edits, strict=True):
        assert all(expected_text in agent.wait_for_prompt(2) for expected_text in edit.values())
    task = board.owner("show", id=2)
    assert (task["status"], task["attempt"], repo.read_file("done.txt", task["commit"])) == (
        "review",
        1,
        "yes",
    )


def test_edit_triggers_new_review_of_competition_candidates(add_agent, start_board, tmp_path):
    barrier = ProcessBarrier(tmp_path)
    add_agent("coder", "work", "touch a", barrier.command, "touch b")
    reviewer = add_agent(
        "judge",
        "review",
        APPROVE_COMMAND,
        build_json_command(verdict="reject", note="It misses the new criteria."),
    )
    board = start_board()
    board.owner("pause")
    board.owner("add", title="Finish it")
    board.owner("compete", id=1, plan=["a", "b"])
    board.owner("resume")
    barrier.wait_for_arrivals()
    wait_until(lambda: (board.owner("show", id=1)["attempts"][0]["proof"] or {}).get("review"))
    board.owner("edit", id=1, acceptance="New criteria")
    assert (wait_for_status(board.owner, 1, "blocked")["reason"], reviewer.run_count) == (
        "No candidate qualified.",
        3,
    )
