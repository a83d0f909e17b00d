"""The state outside the bot: a repository, the tools that commands need, and the agents' behavior."""

import fcntl
import itertools
import os
import re
import subprocess

from tests.support.repos import Repo
from tests.support.scripted_agents import APPROVE_COMMAND, build_json_command

TOOL_STATES = {"working": "", "missing": "no-such-program; exit", "failing": "exit 1"}

_EXTRACT_MARKER = "$(grep -o 'mark[0-9][0-9]*' <<< \"$PROMPT\" | head -1)"
_CHANGE_COMMAND = 'echo "$RANDOM$$" > "work-$CREWBOARD_TASK"'
_PLAN_COMMAND_TEMPLATE = 'printf \'{{"name": "planned-%s", "slices": [{}]}}\\n\' "$CREWBOARD_TASK-$$"'
# The first behavior of each agent is the successful one.
AGENT_BEHAVIORS = {
    "coder": {
        "good": f'{_CHANGE_COMMAND}; mark={_EXTRACT_MARKER}; touch "proof-$mark"; rm -f "bad-$mark"',
        "bad": f'{_CHANGE_COMMAND}; touch "bad-{_EXTRACT_MARKER}"',
        "idle": "true",
        "crashing": "false",
        "asking": build_json_command(question="Which way?", options=["Left", "Right"]),
        "unclaiming": build_json_command(hand_back="It is too big."),
    },
    "reviewer": {
        "good": APPROVE_COMMAND,
        "rejecting": build_json_command(verdict="reject", note="No test.", findings=[]),
        "escalating": build_json_command(verdict="escalate", note="I cannot tell.", findings=[]),
        "unparsable": "echo Perhaps",
    },
    "planner": {
        "good": _PLAN_COMMAND_TEMPLATE.format('{"title": "Planned"}'),
        "two slices": _PLAN_COMMAND_TEMPLATE.format('{"title": "One"}, {"title": "Two", "after": "one"}'),
        "invalid": _PLAN_COMMAND_TEMPLATE.format('{"title": "One", "reads": "nowhere"}'),
        "asking": build_json_command(question="What for?"),
    },
}
_ROLES = {"coder": "work", "reviewer": "review", "planner": "plan"}


def get_task_marker(task):
    """Return the word in the title of `task` that its checks and files are named after."""
    return next(iter(re.findall(r"mark\d+", task.title)), f"task{task.id}")


class ExternalEnvironment:
    def __init__(self, directory):
        self.directory, self.cwd = directory, directory / "cwd"
        self.cwd.mkdir(parents=True)
        self.repo = Repo.create(directory / "repo", {"shared": "first\n", "a": "", "b": ""})
        self._root_commit = self.repo.resolve_ref()
        self.repo.commit_files({"shared": "second\n"})
        self._numbers = itertools.count(1)
        # The files of each commit created here, by hash.
        self.commits = {}
        self._barrier_file, self.is_barrier_open = (directory / "barrier").open("w"), True
        self.set_tool_state("working")
        for agent in AGENT_BEHAVIORS:
            self.set_agent_behavior(agent, "good", 0.25)

    def build_agent_settings(self, names):
        return {
            name: {"kind": "command", "roles": _ROLES[name], "command": ["bash", str(self.directory / name)]}
            for name in names
        }

    def set_agent_behavior(self, agent, behavior, cost):
        cost_command = "" if cost is None else build_json_command(cost_usd=cost)
        lines = [
            "PROMPT=$(cat)",
            self._barrier_command,
            AGENT_BEHAVIORS[agent][behavior],
            "code=$?",
            cost_command,
            "exit $code",
        ]
        self._replace_file(agent, "\n".join(lines))

    def set_tool_state(self, state):
        self.tool_state = state
        self._replace_file("tools", TOOL_STATES[state])

    def set_barrier(self, *, is_open):
        """Open or close the barrier. While it is closed every job blocks, so members act on unfinished work."""
        fcntl.flock(self._barrier_file, fcntl.LOCK_UN if is_open else fcntl.LOCK_EX)
        self.is_barrier_open = is_open

    def wrap_command(self, command):
        return f"{self._barrier_command}; . {self.directory / 'tools'}; {command}"

    def generate_title(self):
        return f"Slice mark{next(self._numbers)}"

    def build_check_command(self, kind, title):
        marker = title.split()[1]
        return self.wrap_command(
            {
                "proves": f"test -e proof-{marker}",
                "keeps": f"test ! -e bad-{marker}",
                "run": f"echo $$ > ran-{marker}; touch proof-{marker}; rm -f bad-{marker}",
            }[kind]
        )

    def create_work(self, task, quality):
        """Do the work of `task`, and return the commit if it has a project.

        `quality` is good, bad, empty, behind (needs a merge), conflicting, or obstructed (by a file in the
        checkout).
        """
        marker, number = get_task_marker(task), next(self._numbers)
        if not task.project:
            (self.cwd / f"proof-{marker}").touch()
            (self.cwd / f"bad-{marker}").unlink(missing_ok=True)
            if quality == "bad":
                (self.cwd / f"bad-{marker}").touch()
            return None
        files = {
            f"work-{number}": "",
            f"proof-{marker}": "",
            f"bad-{marker}": "" if quality == "bad" else None,
        }
        if quality == "conflicting":
            files["shared"] = f"version {number}\n"
        elif quality == "obstructed":
            (self.repo.path / f"work-{number}").write_text("Not yet committed.")
        parent_commit = self._root_commit if quality in ("behind", "conflicting") else "refs/heads/main^0"
        return self._create_commit(number, parent_commit, {} if quality == "empty" else files)

    def clean_checkout(self):
        self.repo.run_git("clean", "--quiet", "--force")

    def close(self):
        self._barrier_file.close()

    @property
    def _barrier_command(self):
        return f"flock --shared {self.directory / 'barrier'} true"

    def _create_commit(self, number, parent_commit, files):
        """Commit with one `git fast-import` process, where a worktree would need five."""
        lines = [f"commit refs/heads/work{number}", "mark :1", f"committer worker <worker> {number} +0000"]
        lines += ["data <<END", f"Work {number}", "END", f"from {parent_commit}"]
        for name, text in files.items():
            lines += [f"D {name}"] if text is None else [f"M 644 inline {name}", f"data {len(text)}", text]
        script = "\n".join([*lines, "", "get-mark :1", ""]).replace("\n\n\n", "\n\n")
        command = ["git", "-C", self.repo.path, "fast-import", "--quiet"]
        environment = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
        result = subprocess.run(command, input=script, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        self.commits[result.stdout.strip()] = {name for name, text in files.items() if text is not None}
        return result.stdout.strip()

    def _replace_file(self, name, text):
        """Replace the file atomically, so that a shell reading the old version does not see it change."""
        (self.directory / "temporary").write_text(text + "\n")
        (self.directory / "temporary").replace(self.directory / name)
