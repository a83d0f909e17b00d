"""Two queues run overnight on a real repository, in the real process. Any unexpected message fails."""

from datetime import UTC, datetime

import pytest

from tests.support import plans
from tests.support.repos import ProcessBarrier, Repo
from tests.support.telegram.users import Group
from tests.support.wait_utils import wait_until

pytestmark = pytest.mark.slow

API_PLAN = """\
name: api
slices:
  - key: schema
    title: Add the orders table
    creates: schema.sql
    run: echo orders > schema.sql
  - key: serve
    title: Serve the orders
    after: schema
    creates: api.txt
    run: {barrier_command}; cat settings.ini > api.txt
    proves: grep -q port api.txt
"""
CLIENT_PLAN = """\
name: client
slices:
  - title: Generate the client
    reads: api.txt
    creates: client.txt
    run: cp api.txt client.txt
"""
GUIDE_PLAN = (
    "name: guide\nslices:\n  - {title: Write the guide, edits: README.md, run: echo Guide >> README.md}\n"
)
SETTINGS_PLAN = "name: settings\nslices:\n  - {title: Add the settings, run: echo port > settings.ini}\n"
RELEASE_PLAN = "name: release\nslices:\n  - {title: Publish the client, reads: client.txt}\n"
CHANGES_PLAN = (
    "name: changes\nslices:\n  - {title: List the changes, creates: CHANGES, run: echo Orders > CHANGES}\n"
)


def make_timestamp(day, hour, minute=0):
    return datetime(2027, 1, day, hour, minute, 1, tzinfo=UTC)


def test_two_queues_run_overnight_until_digest(telegram, new_board, tmp_path):
    repo, barrier = Repo.create(tmp_path / "app", {"README.md": ""}), ProcessBarrier(tmp_path)
    board = new_board(chat=True, process=True, start=False, projects=repo.build_settings())
    board.clock.set_time(make_timestamp(4, 22))
    board.start()
    owner, team = board.add_person("owner"), Group(telegram)
    owner.send_message("/here", team)
    orchestrator, coder = board.add_agent("lead", "orchestrator"), board.add_agent("coder")

    def wait_for_landing(name):
        wait_until(lambda: orchestrator("plan show", name=name)["status"] == "completed", f"{name} to land")
        board.wait_until_idle()

    # 22:00. A dependent pair in default and independent work in docs validate, and start together.
    owner.send_message("/queue create docs", team)
    reply = owner.send_message(f"/plan add\n{API_PLAN.format(barrier_command=barrier.command)}", team)
    assert "First in the queue default" in reply.text
    reply = owner.send_message("/plan add", team, file=("client.yaml", CLIENT_PLAN.encode()))
    assert "Number 2" in reply.text
    orchestrator("plan add", file=RELEASE_PLAN)
    orchestrator("plan add", file=GUIDE_PLAN, queue="docs")
    validation = orchestrator("queue validate")
    assert [queue["runnable"] for queue in validation["queues"].values()] == [True, True]
    assert validation["cross_queue_warnings"] == []
    status_message = owner.send_message("/queue run default docs", team)
    wait_for_landing("guide")
    barrier.wait_for_arrivals()
    board.wait_until_idle()
    assert all(
        expected_text in status_message.text
        for expected_text in ("Queue default is running", "1/2", "Landed: guide")
    )
    first_run = plans.get_queue_report(board)["job_id"]

    # 23:10. The API plan is blocked. One message has all the details, and nothing is retried automatically.
    board.advance_clock(make_timestamp(4, 23, 10))
    team.assert_messages()
    barrier.release()
    plans.wait_for_slice_status(board, 3, "blocked")
    escalation_message = team.assert_messages("Queue default is parked at #3 Serve the orders")
    for expected_text in (
        "settings.ini",
        "Tried",
        "Queue default · plan api",
        first_run,
        "Landed: #2 Add the orders table",
        "Not landed: #3 Serve the orders (blocked)",
        "Behind it: client, release",
    ):
        assert expected_text in escalation_message.text
    assert {"Try again", "Cancel it", "Plan", "Queue"} <= set(escalation_message.buttons)
    attempts = orchestrator("show", id=3)["attempt"]
    board.advance_clock(make_timestamp(4, 23, 40))
    assert orchestrator("show", id=3)["attempt"] == attempts
    assert plans.get_queue_report(board)["runner_active"] is False
    assert "Queue default is parked" in status_message.text

    # The other queue continues, and adding a plan restarts it without a nudge.
    orchestrator("plan add", file=CHANGES_PLAN, queue="docs")
    wait_for_landing("changes")

    # A correction is placed at the front. After it lands, the API plan is retried and the client plan runs.
    orchestrator("plan add", file=SETTINGS_PLAN, fixes=3)
    wait_for_landing("client")
    assert repo.read_file("client.txt") == "port"
    assert ("Settled" in escalation_message.text, escalation_message.buttons) == (True, {})
    team.assert_messages()

    # 00:10. The release needs a person's answer, so default stays parked. The question is repeated once.
    board.advance_clock(make_timestamp(5, 0, 10))
    release = coder("claim")
    coder("ask", id=release["id"], question="May I publish with the production key?", option=["Yes", "No"])
    board.wait_until_idle()
    message = team.assert_messages("coder asks about #7 Publish the client")
    assert "Landed: settings, api, client" in message.text
    board.advance_clock(make_timestamp(5, 4, 20))
    question = team.assert_messages("May I publish")
    board.advance_clock(make_timestamp(5, 7))
    team.assert_messages()

    # 08:30. The digest lists what landed, what is parked and why. A button press restarts the queue.
    owner.click_button(question, "I'm on it")
    board.advance_clock(make_timestamp(5, 8, 30))
    digest = team.assert_messages("1 thing needs you, 6 finished")
    for expected_text in (
        "Queue default is parked",
        "Landed: settings, api, client",
        "#7 blocked",
        "Landed: guide, changes",
    ):
        assert expected_text in digest.text
    assert digest.text.count("May I publish with the production key?") == 1
    owner.click_button(question, "Yes")
    assert "Queue default is running" in status_message.text
    team.assert_messages()
    owner.assert_messages()

    assert board.stop() == 0
    assert "Traceback" not in board.output
