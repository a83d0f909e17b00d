"""Plans sent as messages or files, and the status message that tracks a queue run."""

import pytest

from tests.support import plans

PLAN = "name: api\nslices:\n  - title: Serve --queue <orders>\n    plan: |\n      queue: not an option\n"


@pytest.fixture
def owner(chat_board):
    chat_board.owner("queue create", queue="docs")
    return chat_board.add_person("owner")


@pytest.mark.parametrize(
    ("text", "file"),
    [
        (f"/plan add queue:docs\n{PLAN}", None),
        (f"/plan add —queue docs {PLAN}", None),
        (f"/plan_add\nqueue: docs\n{PLAN}", None),
        (
            '/plan add queue:docs {"name": "api", "slices": {"title": "Serve --queue <orders>",\n'
            '"plan": "queue: not an option"}}',
            None,
        ),
        ("/plan add --queue docs", ("plan.yaml", PLAN.replace("\n", "\r\n").encode("utf-8-sig"))),
    ],
)
def test_plan_is_read_from_message_body_or_attachment(chat_board, owner, text, file):
    assert "First in the queue docs" in owner.send_message(text, file=file).text
    [slice_task] = chat_board.owner("plan show", name="api")["slices"]
    assert (slice_task["title"], slice_task["plan"]) == ("Serve --queue <orders>", "queue: not an option")


def test_plan_add_without_arguments_prompts_and_accepts_attachment(chat_board, owner):
    assert "What is the plan?" in owner.send_message("/plan add").text
    assert "Added the plan api" in owner.send_message("", file=("plan.yaml", PLAN.encode())).text
    assert "Edited the plan api" in owner.send_message(f"/plan edit api\n{PLAN}  - title: Test it").text
    assert "Test it" in owner.send_message("/plan show api").text


def test_smart_punctuation_is_reverted_except_in_prose(chat_board, owner):
    owner.send_message(
        "/plan add\nname: api\ncwd: /\nslices:\n- title: A — “B”\n  keeps: pytest —quiet -k “cart”\n"
        "- title: “Fix: Bob's #2”\n  plan: |\n    - “C”\n    run: it — twice\n  after: [“a-b”]\n- “D: e”"
    )
    slice_task, quoted, last = chat_board.owner("plan show", name="api")["slices"]
    assert (quoted["title"], quoted["plan"]) == ("Fix: Bob's #2", "- “C”\nrun: it — twice")
    assert (quoted["waiting_on"], last["title"]) == (1, "D: e")
    assert (slice_task["title"], slice_task["keeps"]) == ("A — “B”", ['pytest --quiet -k "cart"'])


def test_attachment_is_not_downloaded_if_unauthorized_or_oversized(telegram, chat_board, owner):
    file = ("plan.yaml", PLAN.encode())
    assert "private" in chat_board.create_non_member().send_message("/plan add", file=file).text
    assert (
        "Only an orchestrator"
        in chat_board.add_person("wen", "worker").send_message("/plan add", file=file).text
    )
    assert "limit of 1 MiB" in owner.send_message("/plan add", file=("plan.yaml", b"#" * (2**20 + 1))).text
    assert "getfile" not in [method.lower() for method, _ in telegram.calls]
    assert "UTF-8" in owner.send_message("/plan add", file=("plan.yaml", PLAN.encode("utf-16"))).text
    assert "getfile" in [method.lower() for method, _ in telegram.calls]


def test_queue_run_status_message_is_edited_in_place(chat_board, owner):
    plan = plans.add_plan(chat_board, "api")
    run_message = owner.send_message("/nudge")
    assert "Queue default is running" in run_message.text
    earlier_message, run_message = run_message, owner.send_message("/nudge default")
    assert "A newer message follows this run" in earlier_message.text
    assert "Paused the queue default" in owner.send_message("/queue pause default").text
    assert "Queue default is off" in run_message.text

    run_message = owner.send_message("/queue run default docs non-blocking parallel_run:2")
    assert "non-blocking, 2 at a time" in run_message.text
    worker = chat_board.add_agent("coder")
    worker("claim", id=plans.get_first_slice_id(plan))
    worker("report", id=plans.get_first_slice_id(plan), evidence="It works")
    chat_board.wait_until_idle()
    owner.click_button(owner.assert_messages("To verify"), "Approve")
    chat_board.owner("queue run")
    chat_board.wait_until_idle()
    owner.assert_messages()
    assert all(
        expected_text in run_message.text
        for expected_text in ("Queue default is empty", "Landed: api", "Queue docs is empty")
    )


def test_every_queue_command_replies(chat_board, owner):
    plans.add_plan(chat_board, "api")
    question = owner.send_message("/queue move api")
    owner.click_button(question, "To the back of docs")
    assert "First in the queue docs" in question.text
    for command, expected_text in [
        ("/plan list", "api"),
        ("/queue list", "Queue docs is off"),
        ("/queue validate docs", "/queue_run_docs"),
        ("/plan validate api", "Plan api verifies"),
        ("/pause", "The bot is paused"),
        ("/status", "owner paused the bot"),
        ("/resume", "has resumed"),
        ("/escalate docs Wait for the release", "Parked the queue docs"),
        ("/digest", "Queue docs is parked"),
        ("/queue remove api", "Shelved"),
        ("/queue create web", "Created the queue web"),
        ("/queue delete docs", "Deleted"),
    ]:
        assert expected_text in owner.send_message(command).text


def test_misordered_queue_is_fixed_by_command_in_escalation(chat_board):
    owner = chat_board.add_person("owner")
    plans.add_plan(chat_board, "api", creates=["x.py"])
    plans.add_plan(chat_board, "client", reads=["x.py"])
    chat_board.owner("queue move", plan="client", front=True)
    # An unlabelled flag may follow a `name:value` option.
    assert "non-blocking, 2 at a time" in owner.send_message("/queue run parallel-run:2 non-blocking").text
    escalation = owner.wait_for_message("Put them in order")
    assert "/queue_move_client_after_api" in escalation.commands
    owner.send_message("/queue_move_client_after_api")
    chat_board.wait_until_idle()
    assert escalation.text.startswith("✔️ Settled e1")
