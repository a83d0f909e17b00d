"""Simulated users. Each repeats one workload and records the expected results in the journal."""

import threading
import traceback
from random import Random

from tests.soak.clients import WaitTimeoutError
from tests.soak.environment import PROJECTS
from tests.soak.journal import ExpectedJob, ExpectedQuestion, ExpectedSlice
from tests.support.clients import OperationError

_STOPPED_STATUSES = ("blocked", "errored", "unmerged")
_MAX_RETRIES = 3
_QUEUE = "night"


class LoadGenerator:
    def __init__(self, environment, journal, clients, seed):
        clients.call_rest(clients.owner, "queue create", queue=_QUEUE)
        self._stop_requested = threading.Event()
        self._threads = [
            threading.Thread(target=self._repeat_workload, args=[workload, user], daemon=True)
            for workload in _WORKLOADS
            for user in [SimulatedUser(environment, journal, clients, Random(f"{seed} {workload.__name__}"))]
        ]

    def start(self):
        for thread in self._threads:
            thread.start()

    def stop(self):
        """Wait for every user to finish its current workload, and start no new ones."""
        self._stop_requested.set()
        for thread in self._threads:
            thread.join()

    def _repeat_workload(self, workload, user):
        while True:
            try:
                workload(user)
            except WaitTimeoutError as timeout_error:
                user.journal.timeouts.append(f"{workload.__name__} timed out waiting for {timeout_error}")
            except OperationError as error:
                user.journal.errors.append(f"{workload.__name__} failed: {error}")
            except Exception:
                user.journal.errors.append(traceback.format_exc())
            if self._stop_requested.wait(user.random.uniform(0, 2)):
                return


class SimulatedUser:
    def __init__(self, environment, journal, clients, random):
        self.environment, self.journal, self.clients, self.random = environment, journal, clients, random

    def call_as_owner(self, operation, /, **params):
        return self.clients.call_rest(self.clients.owner, operation, **params)

    def call_as_worker(self, operation, /, **params):
        return self.clients.call_rest(self.clients.worker, operation, **params)

    def send_chat_commands(self):
        title, comment = self._generate_title("chat"), self.journal.generate_key("comment")
        task_id = self.call_as_owner("add", title=self._generate_title("rest"), project="none")["id"]
        self.clients.push_message(f"/add {title} project:none")
        self.journal.comments.append(comment)
        self.clients.push_message(f"/comment {task_id} {comment}")
        self.clients.push_message(self.random.choice(["/board", f"/show {task_id}", "/status"]))
        self.clients.wait_for_reply(
            self.clients.push_message(f"/job enqueue --max-retries 0 {self._build_job_command(tries=1)}")
        )

    def send_rest_requests(self):
        task_id = self.call_as_owner("add", title=self._generate_title("rest"), project="none")["id"]
        self.journal.comments.append(comment := self.journal.generate_key("comment"))
        self.call_as_worker("comment", id=task_id, text=comment)
        retries = int(self.random.random() < 0.2)
        job = self.call_as_owner(
            "job enqueue", command=self._build_job_command(tries=1 + retries), max_retries=retries
        )
        self.clients.wait_until(
            lambda: self.call_as_owner("job inspect", id=job["id"])["finished_at"], f"{job['id']} to end"
        )

    def run_passes(self):
        self.journal.passes += ["sweep", "evening", "digest"]
        self.call_as_owner("pass", name="sweep")
        self.clients.push_message("/pass evening")
        choices = self.clients.wait_for_reply(self.clients.push_message("/pass"))
        self.clients.click_button(choices, "digest")
        self.clients.wait_until(lambda: "has run" in choices.text, "the outcome of a pass")

    def ask_and_answer_question(self):
        task_id = self.call_as_owner("add", title=(key := self._generate_title("ask")), project="none")["id"]
        self.call_as_worker("claim", id=task_id)
        self.journal.questions.append(question := ExpectedQuestion(task_id, key))
        self.call_as_worker("ask", id=task_id, question="Which way?", option=["Left", "Right"])
        question_message = self._wait_for_team_message(f"asks about #{task_id} ")
        question.answer = self.random.choice(["Left", "Right", f"Straight on, {key}"])
        if question.answer in question_message.buttons:
            self.clients.click_button(question_message, question.answer)
        else:
            self.clients.push_message(question.answer, self.clients.team_chat, reply_to=question_message)
        self.clients.wait_until(
            lambda: self.call_as_worker("show", id=task_id)["answers"], f"the answer about #{task_id}"
        )
        self.call_as_worker("report", id=task_id, evidence="Went that way.")
        self.clients.click_button(
            self.clients.wait_for_reply(self.clients.push_message(f"/show {task_id}")), "Approve"
        )
        self._wait_for_completion(ExpectedSlice(task_id, key))

    def submit_commit(self):
        """Submit a commit. Some are preceded by an invalid one, and the reviewer escalates some to a person."""
        project = self.random.choice(PROJECTS)
        key = self._generate_title(self.random.choice(["commit", "click"]))
        # Set the project only after reserving the task, or the bot's own worker would claim it.
        task_id = self.call_as_owner("add", title=key, project="none")["id"]
        self.call_as_owner("assign", id=task_id, name=self.clients.worker.name)
        self.call_as_owner("edit", id=task_id, project=project, proves=[f"test -f work/{key}"])
        base = self.call_as_worker("claim", id=task_id)["base"]
        entry = ExpectedSlice(task_id, key, project, runs=("reviewer",))
        if self.random.random() < 0.25:
            entry.attempts, entry.invalid_commit = 2, self._create_commit(project, base, f"not-{key}")
            self.call_as_worker("report", id=task_id, evidence="It passes.", commit=entry.invalid_commit)
            self._wait_for_task(task_id, lambda task: task["attempt"] > 1)
        entry.commit = self._create_commit(project, base, key)
        self.call_as_worker("report", id=task_id, evidence="It passes.", commit=entry.commit)
        if key.startswith("key-click"):
            self._wait_for_task(task_id, lambda task: task["status"] == "review" and task["escalation"])
            self.clients.click_button(
                self._wait_for_team_message(f"Needs your verdict: #{task_id} "), "Approve"
            )
        self._wait_for_completion(entry)

    def run_queued_plan(self):
        project = self.random.choice(PROJECTS)
        keys = [self._generate_title("run"), self._generate_title("run")]
        slices = [
            {"key": key, "title": key, "after": keys[:index], "run": self._build_run_command(key)}
            for index, key in enumerate(keys)
        ]
        plan = {"name": self._generate_title("plan"), "project": project, "slices": slices}
        added = self.call_as_owner("plan add", file=plan, queue=_QUEUE)
        self.call_as_owner("queue run", queue=[_QUEUE])
        for task, key in zip(added["slices"], keys, strict=True):
            self._wait_for_completion(ExpectedSlice(task["id"], key, project, runs=("run", "reviewer")))

    def run_story(self):
        project, key = self.random.choice(PROJECTS), self._generate_title("story")
        story = self.call_as_owner("story", title=key, project=project)["id"]
        self.journal.passes.append("morning")
        self.call_as_owner("pass", name="morning")
        (task,) = self._wait_for_task(story, lambda story: story["slices"])["slices"]
        self._wait_for_completion(
            ExpectedSlice(task["id"], key, project, runs=("planner", "coder", "reviewer"))
        )

    def run_agent_slice(self):
        key = self._generate_title("agent")
        task = self.call_as_owner("add", title=key, project="checkout", proves=[f"test -f work/{key}"])
        self._wait_for_completion(ExpectedSlice(task["id"], key, "checkout", runs=("coder", "reviewer")))

    def _generate_title(self, kind):
        self.journal.titles.append(key := self.journal.generate_key(kind))
        return key

    def _build_job_command(self, tries):
        key, exit_code = self.journal.generate_key("job"), self.random.choice([0, 0, 1, 3, 42])
        self.journal.jobs.append(ExpectedJob(key, exit_code, tries if exit_code else 1))
        seconds = self.random.choice([0, 0.2, 1, 2])
        return f"{self.environment.build_counter_command(key)}; sleep {seconds}; echo {key}; exit {exit_code}"

    def _build_run_command(self, key):
        counter_command = self.environment.build_counter_command(f"run-{key}")
        return f"{counter_command}; sleep 0.3; mkdir -p work; echo {key} >> work/{key}"

    def _create_commit(self, project, base, key):
        """Commit in a clone, so that every lock and worktree in the project's repository belongs to the bot."""
        repo = self.environment.repos[project]
        clone = self.environment.worker_clone
        clone.run_git("fetch", "--quiet", self.environment.destinations[project].path, "main")
        clone.run_git("checkout", "--quiet", "--detach", base)
        commit = clone.commit_files({f"work/{key}": f"{key}\n"})
        clone.run_git("push", "--quiet", repo.path, f"{commit}:refs/heads/{key}")
        return commit

    def _wait_for_team_message(self, fragment):
        return self.clients.wait_for_message(
            self.clients.team_chat, lambda sent: fragment in sent.versions[0], f"“{fragment}”"
        )

    def _wait_for_completion(self, entry):
        self.journal.slices.append(entry)
        self._wait_for_task(entry.id, lambda task: task["status"] == "completed")

    def _wait_for_task(self, task_id, condition):
        """Wait until the task satisfies `condition`.

        A stopped slice is retried so that the test can continue. The audit checks why it stopped.
        """
        retries = 0

        def poll_task():
            nonlocal retries
            task = self.call_as_owner("show", id=task_id)
            if task["status"] in _STOPPED_STATUSES and task["escalation"]:
                if (retries := retries + 1) > _MAX_RETRIES:
                    raise WaitTimeoutError(f"#{task_id} to recover from: {task['reason']}")
                self.call_as_owner("retry", id=task_id)
            return task if condition(task) else None

        return self.clients.wait_until(poll_task, f"#{task_id} to progress")


_WORKLOADS = (
    SimulatedUser.send_chat_commands,
    SimulatedUser.send_rest_requests,
    SimulatedUser.run_passes,
    SimulatedUser.ask_and_answer_question,
    SimulatedUser.submit_commit,
    SimulatedUser.run_queued_plan,
    SimulatedUser.run_story,
    SimulatedUser.run_agent_slice,
)
