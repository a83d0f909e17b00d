"""`python -m tests.support.screenshot` takes the README's screenshot of a board with scripted agents."""

import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support import plans
from tests.support.boards import REPOSITORY, ThreadBoard
from tests.support.repos import Repo
from tests.support.scripted_agents import APPROVE_COMMAND, ScriptedAgent, build_json_command, wait_for_status
from tests.support.web_client import launch_chromium, sign_in_browser

_SLICES_PER_DAY = (2, 3, 1, 4, 2, 0, 0, 3, 5, 2, 4, 3, 0)
_CHECKOUT_PLAN_SLICES = (
    {"key": "cart", "title": "Keep carts between visits"},
    {"key": "tax", "title": "Work out tax by region", "after": ["cart"]},
    {"key": "pay", "title": "Take card payments", "after": ["cart"]},
    {"key": "receipt", "title": "Email a receipt", "after": ["tax", "pay"]},
    {"key": "docs", "title": "Document the checkout", "after": ["cart", "receipt"]},
)


@contextmanager
def start_board_with_history(directory):
    repo = Repo.create(directory / "app", {"notes.txt": "one\n"})
    work_command = 'touch "done-$CREWBOARD_TASK"; echo "The change is made, and its test passes."'
    work_script = f"{work_command}; {build_json_command(cost_usd=0.85)}"
    agents = {
        "coder": ScriptedAgent(directory / "coder", "work", work_script).settings,
        "reviewer": ScriptedAgent(
            directory / "reviewer", "review", f"{APPROVE_COMMAND}; {build_json_command(cost_usd=0.2)}"
        ).settings,
    }
    disabled_schedule = dict.fromkeys(("morning", "evening", "digest"), "off")
    board = ThreadBoard(
        directory / "board", projects=repo.build_settings(), agents=agents, schedule=disabled_schedule
    ).start()
    try:
        for count in _SLICES_PER_DAY:
            for _ in range(count):
                _add_completed_slice(board, "Tidy up")
            board.advance_clock("1d")
        for title in ("Cache the product list", "Fix the login redirect", "Index orders by date"):
            _add_completed_slice(board, title)
        _add_current_tasks(board)
        yield board
    finally:
        board.stop()


def _add_completed_slice(board, title):
    next_task_id = board.owner("list", all=True)["total"] + 1
    task = board.owner("add", title=title, proves=[f"test -e done-{next_task_id}"])
    wait_for_status(board.owner, task["id"], "completed")


def _add_current_tasks(board):
    worker, tester = board.add_agent("worker"), board.add_agent("tester")
    cart, tax, pay, *_ = (
        task["id"]
        for task in plans.add_plan(board, "checkout", *_CHECKOUT_PLAN_SLICES, project="none")["slices"]
    )
    board.owner("queue run")
    board.wait_until_idle()
    plans.finish_slice(board, worker, cart)
    worker("claim", id=tax)
    tester("claim", id=pay)
    tester("ask", id=pay, question="Should a declined card keep the cart?", option=["Keep it", "Empty it"])
    search = board.owner("add", title="Search by product code", project="none", priority="high")["id"]
    tester("claim", id=search)
    tester("report", id=search, evidence="41 tests pass. p95 is 80 ms on 100,000 products.")
    board.owner("add", title="Rate-limit the login form", project="none", priority="urgent")


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as scratch,
        start_board_with_history(Path(scratch)) as board,
        launch_chromium() as browser,
    ):
        tab = browser.new_page(viewport={"width": 1360, "height": 794})
        sign_in_browser(tab, board.owner)
        tab.locator("#transcript").get_by_text("To verify").last.wait_for()
        tab.screenshot(path=REPOSITORY / "docs/board.png")
