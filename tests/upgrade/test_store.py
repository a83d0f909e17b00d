"""A store that 0.1.0 wrote opens whole."""

import json
import time
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import inspect
from sqlmodel import SQLModel

from crewboard.bot.operations import get_catalog
from crewboard.bot.presentation.renderer import Renderer
from crewboard.models.migrations import migrate_database
from crewboard.models.store.snapshots import list_tables
from crewboard.models.tables.members import Member
from crewboard.models.tables.messages import OutboxMessage, WebChatMessage
from tests.support.clients import Client
from tests.support.jobs import get_job_log, wait_for_job_status
from tests.support.releases import to_current_api
from tests.support.scripted_agents import wait_for_status
from tests.support.wait_utils import wait_until
from tests.support.web_client import WebClient

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("database_kind", ["sqlite", "postgres"])]

# The other fields of `status` describe the process that answers.
STORED_STATUS_FIELDS = ("agents", "counts", "escalations", "paused", "queues", "spend", "workers")


def omit_running_time(value):
    """Return `value` without the `elapsed_seconds` of unfinished jobs."""
    if isinstance(value, list):
        return [omit_running_time(item) for item in value]
    if not isinstance(value, dict):
        return value
    omitted_key = None if value.get("finished_at") else "elapsed_seconds"
    return {key: omit_running_time(item) for key, item in value.items() if key != omitted_key}


def find_sent_message(telegram, fragment, button=""):
    return next(
        message
        for message in telegram.sent
        if fragment in message.text and (not button or button in message.buttons)
    )


def test_api_answers_as_the_release_did(board, recording):
    responses = recording.list_responses(*{operation for operation, _, _ in recording["responses"]})
    assert len(responses) > 200
    for operation, params, expected in responses:
        actual = board.owner(operation, **params)
        if operation == "status":
            actual = {name: actual[name] for name in STORED_STATUS_FIELDS}
            expected = {name: expected[name] for name in STORED_STATUS_FIELDS}
        if operation == "job inspect" and expected["log"]:
            expected["log"] = str(
                board.directory / Path(expected["log"]).relative_to(recording.root_directory)
            )
        if operation == "job status":
            actual, expected = actual["lanes"], expected["lanes"]
        assert omit_running_time(actual) == omit_running_time(expected), (operation, params)


def test_every_row_is_kept_and_readable(stopped_board, database_kind):
    def count_rows():
        with stopped_board.database.open_engine_transaction() as connection:
            return sorted(
                connection.exec_driver_sql(f'SELECT count(*) FROM "{name}"').scalar()
                for name in inspect(connection).get_table_names()
            )

    row_counts = count_rows()
    migrate_database(stopped_board.database)
    assert count_rows() == row_counts
    with stopped_board.database.open_engine_transaction() as connection:
        # Reading a row fails if a column holds a value that its enum no longer has.
        empty_tables = [table.name for table in list_tables() if not connection.execute(table.select()).all()]
        assert compare_metadata(MigrationContext.configure(connection), SQLModel.metadata) == []
    assert empty_tables == ["discarded_log" if database_kind == "postgres" else "shared_output"]


def test_stored_messages_have_the_current_fields_and_the_same_buttons(stopped_board, recording):
    migrate_database(stopped_board.database)
    renderer = Renderer(stopped_board.settings, stopped_board.clock)
    result_types = {operation.template: operation.result for operation in get_catalog().values()}
    outbox = stopped_board.read_store(lambda tx: tx.find_rows(OutboxMessage))
    web_chat = stopped_board.read_store(lambda tx: tx.find_rows(WebChatMessage))
    roles = {member.name: member.role for member in stopped_board.read_store(lambda tx: tx.find_rows(Member))}

    for row in [*outbox, *web_chat]:
        if row.template and row.data:
            assert renderer.render_chat(row.template, row.data).html
        if row.template in result_types and (result := row.data.get("result")):
            assert result_types[row.template].model_validate(result).model_dump(mode="json") == result

    actual_buttons = {}
    for row in outbox:
        if row.template and not row.sent_at:
            message = renderer.render_chat(row.template, row.data, roles.get(row.recipient))
            actual_buttons[str(row.id)] = [button.data for buttons in message.rows for button in buttons]
    assert len(actual_buttons) > 150
    assert actual_buttons == {
        row_id: [data for _, data in message["buttons"]]
        for row_id, message in recording["unsent_messages"].items()
    }


def test_unsent_messages_are_delivered(board, recording, telegram):
    board.wait_until_idle()
    blocked_chat_id = board.read_store(lambda tx: tx.get_row(Member, name="absent-worker")).telegram_id
    rows = board.read_store(lambda tx: tx.find_rows(OutboxMessage))
    delivered_rows = [row for row in rows if row.sent_at and not row.failure]
    for row in rows:
        if str(row.id) in recording["unsent_messages"] and row.chat_id != blocked_chat_id:
            # A message that is updated in place may have been superseded by a later version.
            versions = [
                other for other in delivered_rows if row.message_key and other.message_key == row.message_key
            ]
            assert row in delivered_rows or any(version.id > row.id for version in versions), row
    assert find_sent_message(telegram, "The worker finished-worker")
    assert find_sent_message(telegram, "Mind the cookies")


def test_sent_buttons_and_prompts_still_work(board, recording, telegram):
    owner, worker, orchestrator = (
        recording.create_user(board, name) for name in ("owner", "worker", "orchestrator")
    )

    def get_task(title):
        return board.owner("show", id=recording.get_task_id(title))

    owner.click_button(find_sent_message(telegram, "Approve with a short button", "Approve"), "Approve")
    assert get_task("Approve with a short button")["status"] == "completed"

    confirmation = find_sent_message(telegram, "", "Approve my own work")
    assert confirmation.buttons["Approve my own work"].startswith("~")
    owner.click_button(confirmation, "Approve my own work")
    assert get_task("Approve with a long button")["basis"] == "override"

    owner.click_button(find_sent_message(telegram, "Which color?", "Green"), "Green")
    assert get_task("Choose a color")["answers"][0]["text"] == "Green"

    claim_label = f"Claim #{recording.get_task_id('Claim with a button')}"
    task_list = find_sent_message(telegram, "Claim with a button", claim_label)
    worker.click_button(task_list, claim_label)
    assert (get_task("Claim with a button")["assignee"], claim_label in task_list.buttons) == (
        "worker",
        False,
    )

    orchestrator.send_reply(find_sent_message(telegram, "What is to be done?"), "Answer an old prompt")
    (added_task,) = board.owner("list", search="Answer an old prompt")["items"]
    assert added_task["id"] == max(recording["task_ids"].values()) + 1


def test_credentials_and_idempotent_results_still_work(board, recording):
    assert Client(board, "outside-agent", recording["tokens"]["outside-agent"])("whoami")["is_agent"]

    browser = WebClient(board)
    browser.cookie, browser.key = recording["web_session"]["cookie"], recording["web_session"]["key"]
    assert len(browser.get_chat_messages()) == len(recording["web_chat_messages"])
    assert "owner" in browser.send_message("/whoami").text

    task_count = board.owner("list", all=True)["total"]
    for operation, params, key, result in recording["idempotent_requests"]:
        response = board.owner.request_operation(operation, params, {"Idempotency-Key": key})
        assert response.json() == {"ok": True, "data": to_current_api(result)}
    assert board.owner("list", all=True)["total"] == task_count


def test_pending_actions_resume(board, recording, repo):
    for agent in ("reviewer", "planner"):
        board.owner("resume", agent=agent)
    board.owner("resume")

    for title in (
        "Wait to land",
        "Wait for the reviewer",
        "Wait for the checks",
        "Wait for a verdict in chat",
    ):
        task = wait_for_status(board.owner, recording.get_task_id(title), "completed")
        assert repo.has_landed(task["attempts"][-1]["commit"])
    assert wait_for_status(board.owner, recording.get_task_id("Wait for the baseline"), "in_progress")
    story = wait_for_status(board.owner, recording.get_task_id("Publish the letters again"), "pending")
    assert [task["title"] for task in story["slices"]] == ["Make c"]
    wait_for_job_status(board, recording["pending_job"], "completed")

    # The slice's `proves` is `test -f farewell.txt`, which must fail on the base.
    repo.commit_files({"farewell.txt": None})
    board.owner("resume", agent="coder")
    competition = wait_for_status(board.owner, recording.get_task_id("Wait to compete"), "completed")
    assert sorted(attempt["outcome"] for attempt in competition["attempts"]) == ["approved", "lost", "won"]


def test_running_job_is_collected_from_the_released_shims_files(board, recording, job_records, telegram):
    job_id = recording["running_job"]
    record = job_records[job_id]
    job_directory = Path(record.name).parent
    assert get_job_log(board, job_id) == "Before the upgrade.\n"

    with (job_directory / "1.log").open("a") as log:
        log.write("After the upgrade.\n")
    event = {"ended": time.time(), "outcome": "exited", "exit_code": 7}
    record.write(f"\n{json.dumps(event)}")
    record.close()
    (board.home.jobs_directory / "reports").write_text(
        json.dumps(event | {"stem": f"{job_directory.name}/1"}) + "\n"
    )

    assert wait_for_job_status(board, job_id, "failed")["exit_code"] == 7
    assert get_job_log(board, job_id) == "Before the upgrade.\nAfter the upgrade.\n"
    # The owner's `/job wait` from before the upgrade gets its answer.
    wait_until(lambda: any(f"{job_id} failed" in message.text for message in telegram.sent))
