"""Real git repositories for tests, and a small pytest project to commit to one."""

import itertools
import os
import shlex
import subprocess
import sys

import psutil

from crewboard.models.core.enums import PIPELINE_ACTIONS
from tests.support.wait_utils import ACTIVE_BARRIERS, wait_until

# pytest starts several times faster without plugins.
PYTEST = f"PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 {shlex.quote(sys.executable)} -m pytest -q -p no:cacheprovider"
SAMPLE_PROJECT_FILES = {
    ".gitignore": "__pycache__/\n",
    "shop.py": "def total(prices):\n    return sum(prices)\n",
    "tests/test_total.py": "from shop import total\n\n\ndef test_total():\n    assert total([1, 2]) == 3\n",
    "RULES.md": "Prices are whole numbers.\n",
}
_IDENTITY = {f"GIT_{role}_{part}": "worker" for role in ("AUTHOR", "COMMITTER") for part in ("NAME", "EMAIL")}
_numbers = itertools.count(1)


class Repo:
    def __init__(self, path):
        self.path = path

    @classmethod
    def create(cls, path, files=None, *, bare=False):
        path.mkdir(parents=True)
        repo = cls(path)
        repo.run_git("init", "--quiet", "--initial-branch=main", *(["--bare"] if bare else []))
        if files:
            repo.commit_files(files)
        return repo

    def run_git(self, *arguments, check=True):
        environment = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"} | _IDENTITY
        # By default, each commit or fetch starts one more process to check whether maintenance is due.
        command = ["git", "-c", "maintenance.auto=false", "-C", self.path, *arguments]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert result.returncode == 0 or not check, result.stderr
        return result.stdout.strip()

    def write_files(self, files):
        """Write `files`, a mapping of path to text. A value of None deletes the file."""
        for name, text in files.items():
            if text is None:
                (self.path / name).unlink()
            else:
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                (self.path / name).write_text(text)

    def commit_files(self, files):
        self.write_files(files)
        self.run_git("add", "--all")
        self.run_git("commit", "--quiet", "--allow-empty", f"--message=Change {next(_numbers)}")
        return self.resolve_ref("HEAD")

    def add_worktree(self, start="main"):
        path = self.path.with_name(f"{self.path.name}-work{next(_numbers)}")
        self.run_git("worktree", "add", "--quiet", "--detach", path, start)
        return Repo(path)

    def create_detached_commits(self, *changes, start="main"):
        """Commit each of `changes` in a temporary worktree, as a worker would. Return the last commit."""
        worktree = self.add_worktree(start)
        commit = [worktree.commit_files(files) for files in changes][-1]
        self.run_git("worktree", "remove", "--force", worktree.path)
        return commit

    def create_clone(self):
        path = self.path.with_name(f"{self.path.name}-clone{next(_numbers)}")
        self.run_git("clone", "--quiet", self.path, path)
        return Repo(path)

    def block_fetches(self):
        """Block this repository's fetches at a barrier, and return the barrier."""
        barrier = ProcessBarrier(self.path.parent)
        self.run_git("config", "remote.origin.uploadpack", f"{barrier.command}; git upload-pack")
        return barrier

    def resolve_ref(self, ref="main"):
        return self.run_git("rev-parse", ref)

    def read_file(self, name, ref="main"):
        return self.run_git("show", f"{ref}:{name}", check=False)

    def has_landed(self, commit, ref="main"):
        return commit in self.run_git("rev-list", ref).split()

    def build_settings(self, **overrides):
        """Return the value for `new_board(projects=...)`."""
        return {"app": {"repo": str(self.path), **overrides}}


def wait_for_idle_task(client, task_id):
    """Wait until the bot has no pending action for the task, and return the task."""

    def get_task_if_idle():
        task = client("show", id=task_id)
        about_to_run = task["run"] and task["status"] == "pending" and not task["waiting_on"]
        return None if task["pending_action"] in PIPELINE_ACTIONS or about_to_run else task

    return wait_until(get_task_if_idle, f"the bot to finish with task {task_id}")


def submit_slice(board, worker, commit, title="The work", **slice_options):
    """Add a slice, claim it, report `commit`, and return the slice once it is idle."""
    task_id = board.owner("add", title=title, **slice_options)["id"]
    worker("claim", id=task_id)
    worker("report", id=task_id, evidence="All tests pass.", commit=commit)
    return wait_for_idle_task(worker, task_id)


class ProcessBarrier:
    """A point in a shell command at which it blocks until the test calls `release()`."""

    def __init__(self, directory):
        self._arrivals_path, self._release_path = (
            directory / f"{name}{next(_numbers)}" for name in ("arrived", "open")
        )
        # The loop times out, so that a failed test leaves no process running.
        wait_loop = f"for _ in $(seq 2400); do [ -e {self._release_path} ] && break; sleep 0.05; done"
        self.command = f"echo $$ >> {self._arrivals_path}; {wait_loop}"
        ACTIVE_BARRIERS.append(self)

    @property
    def arrival_count(self):
        return self._arrivals_path.read_text().count("\n") if self._arrivals_path.exists() else 0

    def wait_for_arrivals(self, count=1):
        wait_until(lambda: self.arrival_count >= count, "the command to reach its barrier")

    def get_first_process(self):
        """Return the first shell that arrived. It must not be sandboxed, since a sandbox has its own pids."""
        return psutil.Process(int(self._arrivals_path.read_text().split()[0]))

    def release(self):
        self._release_path.touch()
