from crewboard.models.tasks import stories
from tests.support.tasks import add_claimed_slice
from tests.support.wait_utils import wait_until


def add_active_agent(board, name, role="worker"):
    member = board.add_agent(name, role)
    wait_until(lambda: member("whoami")["seen_at"])
    return member


def test_urgent_slice_is_reserved_for_least_busy_active_worker(board):
    add_active_agent(board, "absent")
    board.advance_clock("25h")
    add_active_agent(board, "idle")
    add_claimed_slice(add_active_agent(board, "busy"))
    add_active_agent(board, "judge", "orchestrator")
    urgent = board.owner("add", title="Fire", priority="urgent")["id"]
    board.owner("add", title="No hurry", priority="high")
    assert board.owner("pass", name="morning")["urgent_reserved"] == 1
    assert board.owner("show", id=urgent)["reserved_for"] == "idle"


def test_urgent_slice_without_available_worker_is_announced(chat_board):
    owner = chat_board.add_person("owner")
    chat_board.owner("add", title="Fire", priority="urgent")
    assert chat_board.owner("pass", name="morning")["urgent_announced"] == 1
    assert "Fire" in owner.wait_for_message("1 urgent slice needs a worker").text


def test_failing_story_is_reported_and_does_not_abort_pass(board, monkeypatch, tracebacks):
    original_add = stories._add_story_slice

    def fail_on_poison(tx, actor, story, title, *arguments):
        if title == "Poison":
            raise RuntimeError(title)
        return original_add(tx, actor, story, title, *arguments)

    monkeypatch.setattr(stories, "_add_story_slice", fail_on_poison)
    for body in ("- One", "- Half\n- Poison", "- Three"):
        board.owner("story", title="Story", body=body)
    result = board.owner("pass", name="morning")
    assert (result["stories_split"], result["error"]) == (2, "it failed on 1 of its items. See the log.")
    assert board.owner("show", id=2)["slices"] == []
    assert "morning pass had an error" in board.owner.request_text("status")
    assert "Poison" in tracebacks.pop()
