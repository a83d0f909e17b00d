"""Scenarios that render every chat template, with markup and commands injected into every field."""

import json
import random
import re

from crewboard.bot.operations import get_catalog
from crewboard.bot.operations.framework import Interface
from crewboard.models.tables.messages import OutboxMessage
from tests.support.telegram import crosscheck

INJECTION_TEXT = "<i>/cancel_9</i> /cancel_9 @intruder #trap evil.com &amp;"
# The scenario must render the template of every operation in these help sections. Every command, in any section, is
# also sent without arguments.
COVERED_SECTIONS = ("Look", "Work", "Add and assign", "Decide", "Run the board", "Members", "This chat")
EXCLUDED = {
    "open",
    "job link",
    "history",
    "compete",
    "recurring list",
    "recurring stop",
    "status",
    "pause",
    "resume",
}
COVERED_OPERATIONS = [
    operation
    for operation in get_catalog(Interface.CHAT).values()
    if operation.help_section in COVERED_SECTIONS and operation.name not in EXCLUDED
]
JOB_AND_QUEUE_PREFIXES = ("job ", "plan ", "queue ", "nudge", "escalate")
NOTICE_TEMPLATES = (
    "answered cancelled commented escalation evening joined lease_ending proposed proposal_over rejected "
    "reserved resumed review review_over sent_back taken_back urgent"
)


def run_task_scenario(board, owner, worker, team, text):
    for person, command in [
        (owner, "/add Fix the login {} priority:high tag:web due:tomorrow\nRead the log. {}\nacceptance: {}"),
        (owner, "/story Checkout {} priority:urgent\n1. Cart {}\n2. Payment"),
        (owner, "/edit 1 title: Fix the sign-in {}"),
        (owner, "/assign 1 worker"),
        (worker, "/inbox"),
        (worker, "/claim 1"),
        (worker, "/heartbeat 1"),
        (owner, "/comment 1 Mind the cookies {}"),
        (worker, "/ask 1 Which browser? {}\noption: All {}\noption: Firefox"),
        (owner, "/escalations"),
        (owner, "/ack e1"),
        (owner, "/answer e1 All of them {}"),
        (worker, "/ask 1 Really? {}"),
        (owner, "/retry 1"),
        (worker, "/report 1 41 passed {}"),
        (owner, "/verify 1"),
        (owner, "/verify 1 reject No test for Safari {}"),
        (worker, "/report 1 42 passed {}"),
        (owner, "/pass evening"),
        (owner, "/verify 1 approve Reran them {}"),
        (owner, "/show 1"),
        (owner, "/reopen 1"),
        (worker, "/claim 1"),
        (owner, "/unclaim 1 Needed elsewhere {}"),
        (worker, "/claim 1"),
        (owner, "/cancel 1 Not needed {}"),
        (owner, "/split 2"),
        (worker, "/add An idea {}"),
        (owner, "/accept 5"),
        (worker, "/claim 5"),
        (worker, "/report 5 Tried it {}"),
        (owner, "/add Alone {}"),
        (owner, "/claim 6"),
        (owner, "/report 6 Works for me {}"),
        (owner, "/verify 6 approve"),
        (owner, "/verify 6 override"),
        (worker, "/story A bigger idea {}"),
        (owner, "/story Vague {} now:yes"),
        (owner, "/member add coder agent"),
        (owner, "/member token coder"),
        (owner, "/member invite guest orchestrator"),
        (owner, "/member role guest worker"),
        (owner, "/member list"),
        (owner, "/member remove guest"),
        (owner, "/member"),
        (owner, "/help add"),
        (owner, "/show {}"),
        (worker, "/whoami"),
        (worker, "/subscribe"),
        (worker, "/list claimable"),
        (owner, "/list all"),
        (owner, "/board"),
        (owner, "/status"),
    ]:
        person.send_message(command.replace("{}", text))
    for duration in ("13h", "12h", "2d", "12h"):
        board.advance_clock(duration)
    owner.send_message("/digest", team)


def run_job_and_queue_scenario(board, owner, worker, text):
    owner.send_message(f"/job echo '{text}'; exit 3\nmax-retries: 0\nmetadata: {json.dumps({text: text})}")
    owner.wait_for_message("Job j1 failed")
    for person, command in [
        (owner, "/job inspect j1"),
        (owner, "/job logs j1"),
        (owner, "/job wait j1 tail:5"),
        (owner, "/pause"),
        (owner, "/job retry j1 reset-count"),
        (owner, "/job status"),
        (owner, "/job list all"),
        (worker, "/job list all"),
        (owner, "/job cancel j1"),
        (owner, "/resume"),
        (owner, "/job watch"),
        (owner, "/job config"),
        (owner, "/job clean status:cancelled force"),
        (owner, "/plan add\nname: api\ntitle: '{}'\nintent: '{}'\nslices: [{title: '{}', creates: 'a {}'}]"),
        (owner, "/plan add\nname: client\nslices: Use it"),
        (owner, "/plan edit client\nname: client\nslices: [{title: Use it, reads: 'a {}'}]"),
        (owner, "/queue move client front"),
        (owner, "/queue create docs"),
        (owner, "/queue run"),
        (owner, "/plan validate client"),
        (owner, "/queue validate"),
        (owner, "/escalations"),
        (owner, "/queue move client after:api"),
        (worker, "/claim 2"),
        (worker, "/ask 2 Which database? {}"),
        (owner, "/plan show api"),
        (owner, "/plan list"),
        (owner, "/job logs j3"),
        (owner, "/escalate default Out of ideas {}"),
        (owner, "/queue list"),
        (owner, "/nudge default"),
        (owner, "/queue pause"),
        (owner, "/queue remove client"),
        (owner, "/queue delete docs"),
    ]:
        assert not person.send_message(command.replace("{}", text)).text.startswith("🚫"), command
        board.wait_until_idle()


def assert_well_formed(message):
    for text in message.versions:
        assert "internal error" not in text and "could not render" not in text, text
        assert not re.search(r"\n\n\n| \n|\bNone\b|^\s", text), text
    assert "/cancel_9" not in message.commands
    assert "i" not in {tag for tag, _, _ in message.spans}
    if crosscheck.HAS_TDLIB:
        assert {kind for kind, _ in crosscheck.find_tdlib_entities(message.text, message.spans)} <= {
            "BotCommand"
        }, message


def test_every_task_template_renders_well_formed_message(telegram, chat_board, owner, worker, team):
    run_task_scenario(chat_board, owner, worker, team, INJECTION_TEXT)
    used_templates = {row.template for row in chat_board.read_store(lambda tx: tx.find_rows(OutboxMessage))}
    expected = {operation.template for operation in COVERED_OPERATIONS}
    expected |= {f"notices/{name}" for name in NOTICE_TEMPLATES.split()} | {
        "confirm",
        "self_verify",
        "subcommands",
        "prompt",
    }
    assert expected - used_templates == set()
    for message in telegram.sent:
        assert_well_formed(message)


def test_every_job_and_queue_template_renders_well_formed_message(telegram, chat_board, owner, worker):
    run_job_and_queue_scenario(chat_board, owner, worker, INJECTION_TEXT)
    used_templates = {row.template for row in chat_board.read_store(lambda tx: tx.find_rows(OutboxMessage))}
    expected = {
        op.template
        for op in get_catalog(Interface.CHAT).values()
        if op.name.startswith(JOB_AND_QUEUE_PREFIXES)
    }
    # This template requires `server.public_url`; the web tests cover it.
    expected.remove("job/link")
    assert (expected | {"notices/job_ended", "notices/run_moved"}) - used_templates == set()
    for message in telegram.sent:
        assert_well_formed(message)


def test_every_command_without_arguments_and_every_button_is_handled(
    telegram, chat_board, owner, worker, team
):
    run_task_scenario(chat_board, owner, worker, team, "today")
    for name in get_catalog(Interface.CHAT):
        assert owner.send_message(f"/{name}").text, name
    exercised = set()
    # `telegram.sent` grows during iteration. Each kind of button is pressed once, and each prompt is answered.
    for message in telegram.sent:
        for data in list(message.buttons.values()):
            kind = re.sub(r"=[^&]*", "", data[1:])
            if kind not in exercised and not kind.startswith(("member token", "member remove")):
                exercised.add(kind)
                alert = owner.click_button(message, data=data)
                assert "internal error" not in alert and "no longer works" not in alert, data
        if "force_reply" in (message.reply_markup or {}) and message.headline not in exercised:
            exercised.add(message.headline)
            owner.send_reply(message, "words")
    assert len(exercised) > 30
    for message in telegram.sent:
        assert_well_formed(message)


def test_fuzzed_commands_all_get_replies_without_internal_errors(telegram, chat_board, owner):
    owner.send_message("/add Fix it")
    rng = random.Random(7)
    values = ["1", "e1", "0", "-1", "9" * 30, "", "none", "yes", "nan", "1e999", "🙂", "\x00", "'", "x" * 400]
    sent_count = 0
    for operation in COVERED_OPERATIONS * 8:
        labels = ["", "", *(form.format(name) for name in operation.parameters for form in ("{}:", "\n{}: "))]
        arguments = [rng.choice(labels) + rng.choice(values) for _ in range(rng.randint(1, 3))]
        owner.push_message(" ".join([f"/{operation.name}", *arguments]))
        sent_count += 1
    chat_board.wait_until_idle()
    assert len(owner.read_new_messages()) >= sent_count
    assert not [message for message in telegram.sent if "internal error" in message.text]
