from crewboard.models.tables.system import PassRun
from tests.support.tasks import add_reported_slice, get_task_status


def test_deferred_reviews_are_sent_in_one_message(telegram, new_board):
    board = new_board(chat=True, schedule={"judge_at_once": False})
    owner, coder = board.add_person("owner"), board.add_agent("coder")
    tasks = [add_reported_slice(coder, title) for title in ("Cart", "Pay")]
    board.wait_until_idle()
    owner.assert_messages()
    board.advance_clock("10h")
    message = owner.assert_messages("2 slices wait for a verdict")
    assert ("Cart" in message.text, "Pay" in message.text) == (True, True)
    assert [get_task_status(board, task) for task in tasks] == ["review", "review"]


def test_evening_pass_without_reviews_sends_nothing(chat_board):
    owner = chat_board.add_person("owner")
    chat_board.advance_clock("10h")
    (run,) = chat_board.read_store(lambda tx: tx.find_rows(PassRun, name="evening"))
    assert (bool(run.finished_at), run.error, run.counts) == (True, None, {"judged": 0, "reviews_waiting": 0})
    owner.assert_messages()
