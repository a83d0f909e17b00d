"""Command syntax as typed on a phone."""

import pytest

from crewboard.bot.chat.arguments import parse_arguments
from crewboard.bot.chat.parser import ParsedCommand, resolve_command
from crewboard.bot.operations import get_catalog


def parse_message(text):
    return resolve_command(ParsedCommand.from_text(text))


@pytest.mark.parametrize(
    ("text", "params"),
    [
        ("/add Fix Bob's bug priority:urgent", {"title": "Fix Bob's bug", "priority": "urgent"}),
        ("/add Fix it Priority: Urgent", {"title": "Fix it", "priority": "Urgent"}),
        *[
            (f"/add {left}Fix it{right} {dash}priority high", {"title": "Fix it", "priority": "high"})
            for dash, (left, right) in zip(("--", "—", "–", "—-"), ('""', "“”", "‘’", "«»"), strict=True)
        ],
        ("/add Fix it —plan=“one two” tag:a", {"title": "Fix it", "plan": "one two", "tag": ["a"]}),
        ("/add Ship —due next week priority:low", {"title": "Ship", "due": "next week", "priority": "low"}),
        ("/add Ship tag:a --priority low", {"title": "Ship", "tag": ["a"], "priority": "low"}),
        ("/add Ship due:fri 17:00", {"title": "Ship", "due": "fri 17:00"}),
        ("/add Ship Due: tomorrow tag:a", {"title": "Ship", "due": "tomorrow", "tag": ["a"]}),
        ("/add Ship due: fri 5pm", {"title": "Ship", "due": "fri 5pm"}),
        ("/add Show amount due: 0", {"title": "Show amount due: 0"}),
        ("/add Login — the “remember me” box", {"title": "Login — the “remember me” box"}),
        ("/add plan: the trip", {"title": "plan: the trip"}),
        ("/add See https://example.com/a:b", {"title": "See https://example.com/a:b"}),
        ("/add\nFix it\nFirst this", {"title": "Fix it", "plan": "First this"}),
        ("/add A\r\nStep\r\n  indented\r\ntags: x", {"title": "A", "plan": "Step\n  indented", "tag": ["x"]}),
        ("/add A\nStep\nacceptance:\n- green", {"title": "A", "plan": "Step", "acceptance": "\n- green"}),
        ("/story Do it now\nNow: the tests", {"title": "Do it now", "body": "Now: the tests"}),
        ("/story Checkout —now", {"title": "Checkout", "now": True}),
        ("/claim_12", {"id": "12"}),
        ("/claim_12@crew_test_bot wait:5m", {"id": "12", "wait": "5m"}),
        ("/claim wait: 10m", {"wait": "10m"}),
        ("/report 12 41 passed with --verbose", {"id": "12", "evidence": "41 passed with --verbose"}),
        ("/report #12\n41 passed\n\n0 failed", {"id": "#12", "evidence": "41 passed\n\n0 failed"}),
        ("/report 12 —evidence “41 passed”", {"id": "12", "evidence": "41 passed"}),
        ("/verify 12 Approve reran it", {"id": "12", "approve": True, "note": "reran it"}),
        ("/verify 12 reject: approve is broken", {"id": "12", "reject": True, "note": "approve is broken"}),
        ("/verify_12_approve_override", {"id": "12", "approve": True, "override": True}),
        ("/ask 3 Which?\nOptions:\n- a", {"id": "3", "question": "Which?\nOptions:\n- a"}),
        ("/edit 3 title: A new name", {"id": "3", "title": "A new name"}),
        ("/edit 3 title:A new name", {"id": "3", "title": "A new name"}),
        ("/edit 3\nplan: one\ntwo\ndue: 3d", {"id": "3", "plan": "one\ntwo", "due": "3d"}),
        ("/list mine login bug", {"mine": True, "search": "login bug"}),
        ("/list_status_in_progress_all", {"status": ["in_progress"], "all": True}),
        ("/list_kind_story", {"kind": "story"}),
        ("/member add agent worker agent", {"name": "agent", "role": "worker", "agent": True}),
    ],
)
def test_command_parses_to_expected_params(text, params):
    assert parse_message(text).params == params


@pytest.mark.parametrize(("text", "name"), [("/list —board", "board"), ("/Member  List", "member list")])
def test_alternative_spellings_resolve_to_same_command(text, name):
    assert parse_message(text).name == name


def test_reply_appends_to_list_parameter_of_prompt():
    assert parse_arguments(get_catalog()["add"], "Fix it tag:b", {"tag": "ops"}).params["tag"] == ["ops", "b"]


def test_input_error_reply_has_cause_and_command_link(owner):
    for text, cause in [
        ("/add Fix it --tag", "The option tag needs a value."),
        ("/add Fix it priority:low priority:high", "The option priority is given twice."),
        ("/add Fix it priority:hihg", "Did you mean high?"),
        ("/show 1 2", "Unexpected argument “2”."),
        ("/show twelve", "“twelve” is not a task's number."),
        ("/show 99", "There is no task 99."),
        ("/clam 1", "Did you mean /claim?"),
        ("/member lsit", "Did you mean /member_list?"),
        ("/add " + "x" * 301, "the limit is 300"),
    ]:
        reply = owner.send_message(text)
        assert cause in reply.text and reply.commands, reply


def test_done_is_alias_of_report_and_prompts_offer_only_valid_choices(owner):
    for command in (
        "/story Whole",
        "/story Split now:yes\n- Cart",
        "/queue run",
        "/job cancel j1",
        "/claim 3",
    ):
        owner.send_message(command)
    assert list(owner.send_message("/split").buttons) == ["#1 Whole"]
    assert not owner.send_message("/job retry").buttons
    assert "Reported #3" in owner.send_message("/done 3 41 passed").text
    assert "No task matches. /list_all" in owner.send_message("/list status:done").text
    assert (
        "No task matches a search for “priority:normal”" in owner.send_message("/list priority:normal").text
    )
