"""Jobs, checks, agents and commits that far exceed their limits."""

import asyncio
import io
import json
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from crewboard.bot.operations.streams import MAX_LOG_RESPONSE_LENGTH
from crewboard.models.jobs.records import JobConfig
from crewboard.scheduler.agents import chat_completion
from crewboard.scheduler.agents.reviewer import MAX_DIFF_LENGTH
from crewboard.scheduler.git.command import GitError, run_git
from crewboard.scheduler.git.repository import MAX_CHANGED_FILES
from crewboard.scheduler.jobs import log_reader
from tests.support.clients import CREWBOARD
from tests.support.jobs import enqueue_job, get_job_log, run_job
from tests.support.oversized_input import (
    CLIENT_MEMORY_LIMIT,
    MIB,
    generate_repeated_chunks,
    run_with_memory_limit,
)
from tests.support.repos import submit_slice
from tests.support.scripted_agents import wait_for_status
from tests.support.wait_utils import wait_until

pytestmark = pytest.mark.slow

LOG_LIMIT = JobConfig().max_log_mb * MIB


def create_commit_with_files(repo, content, count):
    """Create a commit that adds `count` files with `content`. They share one blob, so it uses little disk."""

    def run_git(*arguments, stdin):
        return (
            subprocess.check_output(["git", "-C", repo.path, *arguments], input=stdin.encode())
            .decode()
            .strip()
        )

    blob = run_git("hash-object", "-w", "--stdin", stdin=content)
    subtree = run_git("mktree", stdin="".join(f"100644 blob {blob}\t{n}\n" for n in range(count)))
    tree = run_git("mktree", stdin=f"{repo.run_git('ls-tree', 'main')}\n040000 tree {subtree}\tmade{count}\n")
    return repo.run_git("commit-tree", tree, "-p", "main", "-m", "Generated")


@pytest.mark.parametrize("command", ["yes $(seq 300)", "tr '\\0' x < /dev/zero"], ids=["lines", "one line"])
def test_log_of_unbounded_job_is_readable_on_every_interface(bot, command):
    # The timeout stops the job if the test fails, since a job outlives its bot.
    job = enqueue_job(bot, command, timeout="40s")
    log_directory = Path(wait_until(lambda: bot.owner("job inspect", id=job)["log"])).parent
    wait_until(
        lambda: any(int(segment.suffix[5:]) > 2 * LOG_LIMIT for segment in log_directory.glob("*.log+*[0-9]"))
    )
    bot.owner("job cancel", id=job, force=True)
    assert sum(file.stat().st_size for file in log_directory.glob("*.log*")) <= LOG_LIMIT

    with ThreadPoolExecutor(8) as executor:
        for log in executor.map(lambda _: bot.owner("job logs", id=job), range(8)):
            assert (log["truncated"], 0 < len(log["text"]) <= MAX_LOG_RESPONSE_LENGTH) == (True, True)
    result = run_with_memory_limit(
        [CREWBOARD, "job", "logs", job], bot.owner.environment, size=CLIENT_MEMORY_LIMIT // 6
    )
    assert result.status == 0
    assert LOG_LIMIT // 2 < len(result.output) < LOG_LIMIT + 100
    assert "bytes left out" in result.output
    call = {"name": "get_job_logs", "arguments": {"id": job}}
    message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call}
    response = bot.owner.send_request(
        "POST", "/mcp", {"Accept": "application/json, text/event-stream"}, json=message
    )
    assert 0 < len(json.loads(response.text)["result"]["structuredContent"]["text"]) <= 20_000
    assert len(bot.phone.send_message(f"/job logs {job}").text) < 4096


def test_note_quotes_tail_of_oversized_check_log(bot):
    commit = bot.repo.create_detached_commits({"notes.txt": "two\n"})
    task = submit_slice(bot, bot.coder, commit, keeps=["head -c 50M /dev/zero; echo; echo It broke; false"])
    note = task["attempts"][0]["note"]
    assert "It broke" in note
    assert len(note) < 4000


def test_huge_diff_is_truncated_and_verdict_is_read_from_output_tail(bot):
    # A 40 MiB diff. Its leading NULs are not shown, and must not hide that it was truncated.
    task = submit_slice(bot, bot.coder, create_commit_with_files(bot.repo, "\0" * MIB, 40))
    assert wait_for_status(bot.owner, task["id"], "completed")["basis"] == "agent"
    prompt = bot.reviewer.wait_for_prompt(1)
    assert len(prompt) < MAX_DIFF_LENGTH
    assert "only its beginning" in prompt


@pytest.mark.parametrize(
    ("file_count", "expected_message"),
    [
        (MAX_CHANGED_FILES, "that are protected: made20000/9999."),
        (MAX_CHANGED_FILES + 1, "20,001 files, and the limit is 20,000. Add generated"),
        (100_000, "100,000 files, and the limit is 20,000. Add generated"),
    ],
)
def test_commit_is_checked_up_to_changed_file_limit(bot, file_count, expected_message):
    task = submit_slice(bot, bot.coder, create_commit_with_files(bot.repo, "", file_count), protect=["9999"])
    assert expected_message in task["attempts"][0]["note"]


def test_oversized_diff_is_not_buffered_in_memory(bot):
    """Calls git directly, because a reviewer would be given a 1 GB checkout."""
    commit = create_commit_with_files(bot.repo, "x" * MIB, 1000)
    diff = ("diff-tree", "-r", "--patch", "main", commit)
    assert len(asyncio.run(run_git(bot.repo.path, *diff, truncate_at_bytes=1000))) == 1000
    with pytest.raises(GitError, match="more than the limit of 128 MiB"):
        asyncio.run(run_git(bot.repo.path, *diff))


@pytest.mark.parametrize(
    ("status", "content_type"), [(200, "application/json"), (200, "text/event-stream"), (500, "text/html")]
)
def test_unbounded_endpoint_response_is_aborted(status, content_type, monkeypatch, capsys):
    sent_sizes = []

    class UnboundedResponseHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.wfile.write(f"HTTP/1.0 {status} So\r\nContent-Type: {content_type}\r\n\r\n".encode())
            with suppress(ConnectionError):
                sent_sizes.extend(map(self.wfile.write, generate_repeated_chunks(b"x", 100 * MIB)))

    with HTTPServer(("127.0.0.1", 0), UnboundedResponseHandler) as server:
        (server_thread := threading.Thread(target=server.handle_request)).start()
        monkeypatch.setenv(chat_completion.URL_VARIABLE, f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("NO_PROXY", "*")
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Judge this.")))
        assert chat_completion.main("model") == 1
        server_thread.join()
    assert "over 8 MiB" in capsys.readouterr().out
    assert sum(sent_sizes) < 32 * MIB


def test_log_truncated_by_timestamps_reports_continuation_cursor(board, monkeypatch):
    monkeypatch.setattr(log_reader, "MAX_LOG_TEXT_BYTES", MIB)
    job = run_job(board, "yes | head -n 200000")["id"]
    read_full_log = log_reader.JobLogReader(
        board.services.store, board.services.jobs.job_directory
    ).read_full_log
    text = board.run_coroutine(read_full_log(1, None, timestamps=True))
    cursor = re.search(rf"crewboard job logs {job} --after (\S+) ---$", text)[1]
    assert text.count(" y\n") + get_job_log(board, job, after=cursor).count("y\n") == 200_000
