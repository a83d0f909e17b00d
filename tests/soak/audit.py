"""Compares the journal with the store, chats, execution counters and repositories after the bot stops."""

import re
import sqlite3
from collections import Counter
from contextlib import closing
from typing import NamedTuple

from crewboard.models.tables.agents import AgentRun
from crewboard.models.tables.jobs import Job
from crewboard.models.tables.messages import DeferredReply, Escalation, OutboxMessage
from crewboard.models.tables.system import Event, PassRun
from crewboard.models.tables.tasks import Attempt, Task
from tests.soak.clients import get_quoted_message_id

_CHAT_COUNT = 3
# The bot's wording for a job that was killed with it. This is acceptable only after a kill of all processes.
_INTERRUPTED_PATTERN = re.compile("was interrupted|was cut short")


class CheckResult(NamedTuple):
    description: str
    checked_count: int
    violations: list[str]


class Audit:
    def __init__(self, environment, journal, leftover_processes):
        self._environment, self._journal, self._leftover_processes = environment, journal, leftover_processes
        self._telegram = environment.board.telegram
        tables = (Task, Attempt, Event, Job, AgentRun, Escalation, PassRun, OutboxMessage, DeferredReply)
        self._rows = environment.board.read_store(lambda tx: {table: tx.find_rows(table) for table in tables})
        self._tasks = {task.id: task for task in self._rows[Task]}
        self._event_counts = Counter((event.task_id, event.type) for event in self._rows[Event])

    def run_checks(self):
        journal = self._journal
        repos = {*self._environment.repos.values(), *self._environment.destinations.values()}
        landed = [entry for entry in journal.slices if entry.project]
        effects = Counter(
            [*journal.titles, *journal.comments, *journal.passes, *(job.key for job in journal.jobs)]
        )
        programs = [(entry, program) for entry in journal.slices for program in entry.runs]
        checks = [
            ("Chat commands that got their reply", journal.chat_messages.items(), self._check_reply),
            ("Button clicks that were applied", journal.button_clicks, self._check_button_click),
            ("Jobs that ran once per try, and kept their exit code", journal.jobs, self._check_job),
            ("Agents' runs and `run` commands that ran once", programs, self._check_single_execution),
            ("Commits that landed once", landed, self._check_landing),
            ("Slices that completed with no attempt charged", journal.slices, self._check_completion),
            ("Questions that reached the chat, and kept their answer", journal.questions, self._check_answer),
            ("Repositories that are valid and clean", repos, self._check_repository),
        ]
        return [
            CheckResult(
                "Tasks, comments, jobs and passes created once",
                effects.total(),
                list(self._check_effect_counts(effects)),
            ),
            *(
                CheckResult(
                    description, len(items), [violation for item in items for violation in check(item)]
                )
                for description, items, check in checks
            ),
            CheckResult("REST writes that succeeded", len(journal.writes), journal.errors),
            CheckResult(
                "Tasks that no restart stopped or left stuck",
                len(self._tasks),
                list(self._check_nothing_stuck()),
            ),
            CheckResult(
                "Messages within Telegram's rules",
                len(self._telegram.sent),
                list(self._check_message_delivery()),
            ),
            CheckResult(
                "Store intact, log clean, no process or worktree left", 1, list(self._check_clean_shutdown())
            ),
        ]

    def count_duplicate_messages(self):
        """Count the messages that are identical to an earlier one in the same chat."""
        copies = Counter(
            (sent.chat["id"], get_quoted_message_id(sent), sent.versions[0]) for sent in self._telegram.sent
        )
        return copies.total() - len(copies)

    def list_interrupted_jobs(self):
        return [job for job in self._rows[Job] if _count_interruptions(job)]

    def _check_effect_counts(self, effects):
        actual_counts = Counter(task.title for task in self._rows[Task])
        actual_counts.update(event.text for event in self._rows[Event] if event.type == "task:commented")
        actual_counts.update(run.name.value for run in self._rows[PassRun] if run.schedule_key is None)
        actual_counts.update(_get_job_key(job) for job in self._rows[Job])
        for effect, expected_count in effects.items():
            if actual_counts[effect] != expected_count:
                yield f"{effect} was requested {expected_count} times, and created {actual_counts[effect]} times"

    def _check_reply(self, command):
        message_id, text = command
        replies = [sent for sent in self._telegram.sent if get_quoted_message_id(sent) == message_id]
        if not replies:
            yield f"{text!r} got no reply"
        elif error_reply := next((sent for sent in replies if sent.text.startswith("🚫")), None):
            yield f"{text!r} failed: {error_reply.text!r}"

    def _check_button_click(self, click):
        message, label = click
        if any(label in text for text in message.buttons):
            yield f"{label!r} was clicked, and is still shown in {message}"

    def _check_job(self, entry):
        for job in (job for job in self._rows[Job] if _get_job_key(job) == entry.key):
            execution_count = self._environment.count_executions(entry.key)
            interruption_count = _count_interruptions(job)
            if interruption_count and not self._was_active_during_full_kill(job):
                yield f"j{job.id} lost its exit code, though its shim was not killed"
            matches_stored_tries = job.tries - interruption_count <= execution_count <= job.tries
            matches_expected_tries = interruption_count or execution_count == entry.tries
            if not (matches_stored_tries and matches_expected_tries):
                yield f"j{job.id} ran {execution_count} times in {job.tries} tries, expected {entry.tries}"
            status = "failed" if entry.exit_code else "completed"
            if job.outcome != "interrupted" and (job.exit_code, job.status) != (entry.exit_code, status):
                yield f"j{job.id} exited {entry.exit_code}, and is stored as {job.status} with {job.exit_code}"

    def _check_single_execution(self, program):
        entry, name = program
        execution_count = self._environment.count_executions(f"{name}-{entry.key}")
        if not 1 <= execution_count <= 1 + self._count_interrupted_runs(entry):
            yield f"the {name} of #{entry.id} ran {execution_count} times"

    def _count_interrupted_runs(self, entry):
        owners = (entry.id, self._tasks[entry.id].story_id)
        return sum(job.task_id in owners and job.lane == "agent" for job in self.list_interrupted_jobs())

    def _check_landing(self, entry):
        repo = self._environment.destinations[entry.project]
        commit = entry.commit or self._tasks[entry.id].commit
        if not repo.has_landed(commit):
            yield f"the commit {commit} of #{entry.id} is not on the branch"
        if entry.invalid_commit and repo.has_landed(entry.invalid_commit):
            yield f"the rejected commit of #{entry.id} is on the branch"
        # A second landing would appear as a second commit that touches the file, or as a second merge.
        file_commits = repo.run_git(
            "rev-list", "--no-merges", "--full-history", "main", "--", f"work/{entry.key}"
        )
        merges = repo.run_git("rev-list", f"--grep=^Merge #{entry.id}:", "main")
        # A killed agent's partial work is committed, and its next run continues from that commit.
        file_commit_count = len(file_commits.split()) - self._count_interrupted_runs(entry)
        landing_count = max(
            file_commit_count, len(merges.split()), self._event_counts[entry.id, "task:landed"]
        )
        if landing_count != 1:
            yield f"#{entry.id} landed {landing_count} times"
        if set(repo.read_file(f"work/{entry.key}").split()) != {entry.key}:
            yield f"the work of #{entry.id} is not in the branch's files"

    def _check_completion(self, entry):
        task = self._tasks[entry.id]
        attempts = [attempt for attempt in self._rows[Attempt] if attempt.task_id == task.id]
        expected = ("completed", entry.attempts, entry.attempts - 1)
        if (task.status, len(attempts), task.attempts_used) != expected:
            notes = [attempt.note for attempt in attempts]
            yield f"#{task.id} is {task.status}, with {task.attempts_used} attempts charged: {notes}"

    def _check_answer(self, question):
        answers = [record.answer for record in self._rows[Escalation] if record.task_id == question.task]
        if not any(f"asks about #{question.task} " in sent.versions[0] for sent in self._telegram.sent):
            yield f"the question about #{question.task} never reached the chat"
        if answers[:1] != [question.answer] or self._event_counts[question.task, "task:answered"] != 1:
            yield f"#{question.task} was answered {question.answer!r}, and has {answers}"

    def _check_repository(self, repo):
        git_directory = repo.path / repo.run_git("rev-parse", "--git-dir")
        leftover_paths = [
            *git_directory.rglob("*.lock"),
            *git_directory.glob("worktrees/*"),
            *git_directory.glob("crewboard-move*"),
        ]
        yield from (f"leftover path: {path}" for path in leftover_paths)
        try:
            repo.run_git("fsck", "--strict", "--no-dangling")
        except AssertionError as error:
            yield f"git fsck fails in {repo.path}: {error}"
        if git_directory != repo.path and (changes := repo.run_git("status", "--short")):
            yield f"the checkout {repo.path} has changes: {changes}"

    def _check_nothing_stuck(self):
        yield from self._journal.timeouts
        for event in self._rows[Event]:
            if event.type in ("task:errored", "task:unmerged") and not _INTERRUPTED_PATTERN.search(
                event.text
            ):
                yield f"#{event.task_id} stopped: {event.text}"
        for job in self.list_interrupted_jobs():
            if job.task_id and not self._was_active_during_full_kill(job):
                yield f"j{job.id} of #{job.task_id} was interrupted, though its shim was not killed"
        unfinished = [
            *(task for task in self._rows[Task] if task.pending_action),
            *(job for job in self._rows[Job] if not job.finished_at),
            *(run for run in self._rows[AgentRun] if not run.ended_at),
            *(record for record in self._rows[Escalation] if not record.closed_at),
            *self._rows[DeferredReply],
        ]
        yield from (f"unfinished row: {row}" for row in unfinished)
        yield from (f"the {run.name} pass: {run.error}" for run in self._rows[PassRun] if run.error)

    def _check_message_delivery(self):
        yield from self._telegram.violations
        for row in self._rows[OutboxMessage]:
            if row.failure not in (None, "overtaken"):
                yield f"{row.template} was not delivered: {row.failure}"
        # Each kill can interrupt one in-flight message per chat.
        max_duplicates = (
            self._telegram.unacknowledged_count + _CHAT_COUNT * self._journal.kills_by_phase.total()
        )
        if self.count_duplicate_messages() > max_duplicates:
            yield f"{self.count_duplicate_messages()} messages were duplicated; at most {max_duplicates} are expected"

    def _check_clean_shutdown(self):
        board = self._environment.board
        yield from (f"leftover process: {command}" for command in self._leftover_processes)
        yield from (f"leftover path: {path}" for path in self._environment.worktrees.glob("*/*"))
        yield from re.findall(r"^Traceback .*\n(?: .*\n)*.*", board.output, re.MULTILINE)
        if not board.database.is_shared:
            with closing(sqlite3.connect(board.home.store_path)) as store:
                check_rows = [
                    *store.execute("PRAGMA integrity_check"),
                    *store.execute("PRAGMA foreign_key_check"),
                ]
            yield from (
                f"the store is corrupt: {check_row}" for check_row in check_rows if check_row != ("ok",)
            )

    def _was_active_during_full_kill(self, job):
        end = job.finished_at.timestamp() if job.finished_at else float("inf")
        return any(
            job.created_at.timestamp() < timestamp < end for timestamp in self._journal.full_kill_timestamps
        )


def _get_job_key(job):
    return job.lane == "command" and re.search(r"key-job-\d+", job.command)[0]


def _count_interruptions(job):
    return [job.outcome, *(record["outcome"] for record in job.earlier_tries or ())].count("interrupted")
