import pytest

from crewboard.bot.chat.parser import ParsedCommand, resolve_command
from crewboard.models.tables.jobs import Job
from crewboard.models.tables.messages import ChatMessage, DeferredReply, LongButton, OutboxMessage
from tests.support.jobs import JobBarrier, run_job, wait_for_job_status
from tests.support.telegram.users import Group


@pytest.mark.parametrize(
    ("message", "expected_params"),
    [
        ("/job make test", {"command": "make test"}),
        ("/job pytest —timeout 5 —env x -c a.ini", {"command": "pytest --timeout 5 --env x -c a.ini"}),
        ("/job git commit -m “Bob’s fix — at last”", {"command": 'git commit -m "Bob\'s fix — at last"'}),
        ("/job bash -c ‘ls –all’", {"command": "bash -c 'ls --all'"}),
        ('/job echo "“kept” —as is"', {"command": 'echo "“kept” —as is"'}),
        ("/job go test ./… » out; git checkout — a", {"command": "go test ./... >> out; git checkout -- a"}),
        ('/job "./my script"', {"command": '"./my script"'}),
        ("/job npm run env:check", {"command": "npm run env:check"}),
        ("/job echo 'a cwd:/x'", {"command": "echo 'a cwd:/x'"}),
        ("/job make cwd:/app max-retries:0", {"command": "make", "cwd": "/app", "max_retries": "0"}),
        ("/job timeout:1m env:A=1 env:B=2 make", {"command": "make", "timeout": "1m", "env": ["A=1", "B=2"]}),
        ("/job make\nmake test\nCwd: /my app", {"command": "make\nmake test", "cwd": "/my app"}),
        ("/job cat <<E\ntimeout: 5\nE", {"command": "cat <<E\ntimeout: 5\nE"}),
        ("/job enqueue —command “sleep 60” —cwd /tmp", {"command": "sleep 60", "cwd": "/tmp"}),
        ("/job --cwd /tmp -c ls --cwd x", {"command": "ls --cwd x", "cwd": "/tmp"}),
        ("/job enqueue watch date", {"command": "watch date"}),
    ],
)
def test_shell_command_is_parsed_with_smart_punctuation_reverted(message, expected_params):
    command = resolve_command(ParsedCommand.from_text(message))
    assert (command.name, command.params) == ("job enqueue", expected_params)


def test_only_plain_job_command_runs_shell_text():
    assert resolve_command(ParsedCommand.from_text("/job_lsit")) is None
    assert resolve_command(ParsedCommand.from_text("/job")) is None
    assert resolve_command(ParsedCommand.from_text("/job_inspect_j1")).params == {"id": "j1"}


def test_submitter_is_notified_of_job_result_and_can_retry(chat_board):
    owner = chat_board.add_person("owner")
    reply = owner.send_message(
        f"/job echo '<b>/pause</b>'; test -e fixed cwd:{chat_board.directory} max-retries:0"
    )
    assert "Job j1 enqueued" in reply.text
    assert "retries: none" in reply.text
    failed = owner.wait_for_message("Job j1 failed: exit code 1")
    assert failed.text.endswith("<b>/pause</b>")
    assert failed.commands == []
    (chat_board.directory / "fixed").touch()
    owner.click_button(failed, "Retry")
    owner.wait_for_message("Job j1 completed")


def test_cancel_button_stops_running_job(chat_board):
    owner, barrier = chat_board.add_person("owner"), JobBarrier(chat_board.directory / "barrier")
    reply = owner.send_message(f"/job {barrier.wait_command}")
    wait_for_job_status(chat_board, "j1", "running")
    owner.click_button(reply, "Cancel")
    assert owner.wait_for_message("Job j1 cancelled by owner") is reply
    assert "Retry" in reply.buttons


def test_long_log_is_sent_as_tail_and_attachment(chat_board):
    owner = chat_board.add_person("owner")
    run_job(chat_board, "seq 5000")
    run_job(chat_board, "echo short")
    assert owner.send_message("/job logs j1").text.endswith("4999\n5000")
    assert owner.messages[-1].document == "".join(f"{n}\n" for n in range(1, 5001)).encode()
    assert owner.send_message("/job logs j2") is owner.messages[-1]


def test_group_chat_shows_neither_commands_nor_logs(chat_board, telegram):
    owner, group = chat_board.add_person("owner"), Group(telegram)
    run_job(chat_board, "echo hunter2")
    assert "in private" in owner.send_message("/job logs j1", group).text
    for command in ("/job list all", "/job inspect j1", "/job wait j1", "/job inspect"):
        assert "hunter2" not in repr(owner.send_message(command, group))


def test_environment_value_from_chat_is_not_stored_after_job_completes(chat_board):
    owner = chat_board.add_person("owner")
    assert "Bad cwd" in owner.send_message("/job true env:KEY=hunter2 cwd:/absent").text
    assert "command is missing" in owner.send_message("/job enqueue env:KEY=hunter2").text
    assert (
        "Only an orchestrator"
        in chat_board.add_person("bob", "worker").send_message("/job true env:KEY=hunter2").text
    )
    owner.send_message("/job echo ${#KEY} env:KEY=hunter2")
    assert owner.wait_for_message("Job j1 completed").text.endswith("\n7")
    for table in (OutboxMessage, ChatMessage, LongButton, DeferredReply, Job):
        assert "hunter2" not in repr(chat_board.read_store(lambda tx, table=table: tx.find_rows(table))), (
            table
        )


def test_worker_cannot_enqueue_job(chat_board):
    assert "Only an orchestrator" in chat_board.add_person("bob", "worker").send_message("/job true").text
    assert chat_board.owner("job list", all=True)["total"] == 0


def test_every_job_command_replies(chat_board):
    owner = chat_board.add_person("owner")
    assert "/job_status" in owner.send_message("/job").text
    owner.send_reply(owner.send_message("/job enqueue"), "echo “a b”")
    assert owner.wait_for_message("Job j1 completed").text.endswith("\na b")
    assert "0 of 3 running" in owner.send_message("/job status").text
    assert "/job_inspect_j1" in owner.send_message("/job list all").text
    assert "Try 1" in owner.send_message("/job_inspect_j1").text
    assert "job:completed j1" in owner.send_message("/job watch").text
    assert "max_concurrency: 5" in owner.send_message("/job config set:max_concurrency=5").text
    question = owner.send_message("/job clean")
    owner.click_button(question, "Yes")
    assert question.text == "Deleted 1 job: j1"
