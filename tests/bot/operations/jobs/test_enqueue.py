import json

import pytest

from tests.support.jobs import JobBarrier, enqueue_job, get_job_log, run_job, wait_for_job_status
from tests.support.wait_utils import wait_until


def test_enqueue_output_shows_position_and_retries(board):
    barrier = JobBarrier(board.directory / "barrier")
    for _ in range(6):
        enqueue_job(board, barrier.wait_command)
    wait_for_job_status(board, "j3", "running")
    assert board.owner.run_cli("job", "enqueue", "--command", "true", "--cwd", "/tmp").stdout == (
        "Job enqueued successfully\n"
        "  ID:        j7\n"
        "  Position:  4 (3 pending ahead)\n"
        "  Status:    pending\n"
        "  Retries:   up to 3 if it fails\n"
        "\n"
        "Use `crewboard job inspect j7` to view details\n"
        "Use `crewboard job logs j7 --follow` to stream output\n"
    )
    assert board.owner("job inspect", id="j5")["position"] == 2
    barrier.release()
    assert board.owner("job wait", id="j7")["exit_code"] == 0


def test_cli_resolves_cwd_against_its_working_directory(board):
    (subdirectory := board.directory / "app" / "src").mkdir(parents=True)
    default_cwd_job = board.owner.run_cli_json("job", "enqueue", "-c", "pwd", cwd=subdirectory)["data"]
    response = board.owner.run_cli_json("job", "enqueue", "-c", "pwd", "--cwd", "..", cwd=subdirectory)
    parent_cwd_job = response["data"]
    assert (default_cwd_job["cwd"], parent_cwd_job["cwd"]) == (str(subdirectory), str(subdirectory.parent))


def test_stdin_script_with_bom_and_crlf_is_normalized(board):
    job_id = board.owner.run_cli(
        "job", "enqueue", "--stdin", "-q", stdin="\ufeffecho a &&\r\necho b\r\n"
    ).stdout.strip()
    board.owner("job wait", id=job_id)
    assert get_job_log(board, job_id) == "a\nb\n"


@pytest.mark.parametrize("arguments", [[], ["--stdin", "-c", "true"]])
def test_command_requires_exactly_one_source(board, arguments):
    result = board.owner.run_cli("job", "enqueue", *arguments)
    assert result.returncode == 2
    assert "--stdin" in result.stderr


def test_command_with_leading_dash_is_not_parsed_as_bash_option(board):
    assert run_job(board, "--version")["exit_code"] == 127


def test_environment_values_reach_job_and_are_never_shown(board):
    options = ["--env", "KEY=a=b c", "--env", "EMPTY=", "--metadata", '{"task_dir": "x", "n": [1]}']
    response = board.owner.run_cli_json("job", "enqueue", "-c", 'echo "$KEY|$EMPTY|$CREWBOARD_JOB"', *options)
    job = response["data"]
    assert (job["env"], job["metadata"]) == (["EMPTY", "KEY"], {"task_dir": "x", "n": [1]})
    assert "a=b" not in json.dumps([job, board.owner("job wait", id="j1")])
    assert get_job_log(board, "j1") == "a=b c||j1\n"


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"command": " \n"}, "Bad command: it is empty"),
        ({"command": "e\0c\0h\0o\0"}, "NUL"),
        ({"command": "é" * 60_000}, "120,000 bytes"),
        ({"cwd": "/no/such/directory"}, "has no accessible directory /no/such/directory"),
        ({"cwd": "/etc/passwd"}, "has no accessible directory"),
        ({"cwd": "/" + "x" * 9000}, "has no accessible directory"),
        ({"cwd": "src"}, "not an absolute path"),
        ({"cwd": "~nobody-at-all"}, "not an absolute path"),
        ({"metadata": "{'a': 1}"}, "not JSON"),
        ({"metadata": [1]}, "JSON object"),
        ({"max_retries": -1}, "Bad max_retries"),
        ({"timeout": "soon"}, "not a duration"),
        ({"timeout": "0s"}, "greater than zero"),
        ({"env": ["KEY"]}, "KEY=VALUE"),
        ({"env": {"A B": "1"}}, "not a valid variable name"),
        ({"env": {"A": ["1"]}}, "not a string"),
    ],
)
def test_invalid_input_is_rejected_before_enqueue(board, params, cause):
    error = board.owner.assert_error("job enqueue", **{"command": "true"} | params)
    assert (error.status, error.code) == (400, "INVALID_INPUT")
    assert cause in error.message
    assert board.owner("job list", all=True)["total"] == 0


def test_full_queue_rejects_new_jobs(board):
    barrier = JobBarrier(board.directory / "barrier")
    board.owner("job config", set=["max_concurrency=1", "max_pending=1"])
    wait_for_job_status(board, enqueue_job(board, barrier.wait_command), "running")
    enqueue_job(board, "true")
    assert board.owner.assert_error("job enqueue", command="true").code == "QUEUE_FULL"
    barrier.release()


def test_repeated_request_enqueues_once(board):
    request = ("job enqueue", {"command": "true", "cwd": "/"}, {"Idempotency-Key": "once"})
    assert [board.owner.request_operation(*request).json()["data"]["id"] for _ in range(2)] == ["j1", "j1"]
    assert board.owner("job list", all=True)["total"] == 1


@pytest.mark.sqlite
def test_full_disk_is_reported_and_loses_no_accepted_job(board):
    barrier = JobBarrier(board.directory / "barrier")
    wait_for_job_status(board, enqueue_job(board, f"{barrier.wait_command}; exit 7"), "running")

    def limit_pages(pages):
        board.run_coroutine(
            board.services.store.write(
                lambda tx: tx._cursor.execute(f"PRAGMA max_page_count={pages}").fetchall()
            )
        )

    limit_pages(1)
    error = board.owner.assert_error("job enqueue", command="echo " + "x" * 90_000)
    assert (error.status, error.code) == (503, "PERSISTENCE_ERROR")
    limit_pages(1_000_000)
    barrier.release()
    assert board.owner("job wait", id="j1")["exit_code"] == 7
    assert board.owner("job list", all=True)["total"] == 1


def test_default_concurrency_limit_is_enforced(board):
    barrier = JobBarrier(board.directory / "barrier")
    job_ids = [enqueue_job(board, barrier.wait_command) for _ in range(35)]
    wait_until(lambda: board.owner("job status")["running"] >= 3)
    board.owner("pass", name="self-check")
    assert [board.owner("job status")[status] for status in ("running", "pending")] == [3, 32]
    barrier.release()
    assert board.owner("job wait", id=job_ids[-1])["status"] == "completed"
