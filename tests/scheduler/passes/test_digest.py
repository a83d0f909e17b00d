from tests.support.tasks import add_claimed_slice, add_reported_slice, complete_slice


def test_digest_lists_items_needing_attention_first(board):
    owner, coder = board.owner, board.add_agent("coder")
    complete_slice(coder, owner("add", title="Finished")["id"])
    coder("ask", id=add_claimed_slice(coder, "Asked"), question="Which colour?")
    add_reported_slice(coder, "Reported")
    coder("add", title="Proposed")
    owner("add", title="Late", due="2027-01-01")
    add_claimed_slice(coder, "Held")
    text = owner.request_text("digest")
    offsets = [
        text.index(word) for word in ("Which colour?", "Reported", "Proposed", "Late", "Finished", "Held")
    ]
    assert offsets == sorted(offsets)
    assert "3 things need you, 1 finished" in text


def test_finished_task_appears_in_exactly_one_digest(board):
    complete_slice(board.add_agent("coder"), board.owner("add", title="One")["id"])
    assert board.owner("digest")["finished"]["total"] == 1
    assert [board.owner("pass", name="digest")["completed"] for _ in range(2)] == [1, 0]
