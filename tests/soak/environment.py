"""The board under test, with its repositories, scripted agents and execution counters."""

import shlex

from tests.support.boards import ProcessBoard
from tests.support.repos import Repo
from tests.support.scripted_agents import APPROVE_COMMAND, build_json_command

# Set in the bot's environment, and therefore inherited by all of its descendants.
MARKER_VARIABLE = "SOAK_DIRECTORY"
# One project for each way of updating a branch: checked out, in a bare repository, and at a remote.
PROJECTS = ("checkout", "bare", "pushed")

# The attributes and the filter slow a checkout enough for a kill to interrupt it, as in a large repository.
_FILES = {".gitattributes": "large.bin filter=slow\nwork/* filter=slow-here\n", "large.bin": "0"}
_SLOW_FILTER = "sleep 0.1; cat"
# A real remote is not killed with the bot.
_DETACHED_RECEIVE_PACK = f"env -u {MARKER_VARIABLE} sh -c 'git receive-pack \"$0\" <&3 &' 3<&0"

_EXTRACT_KEY_COMMAND = "key=$(grep -o 'key-[a-z]*-[0-9]*' | sed -n 1p)"
_PLAN = {"name": "KEY", "slices": [{"title": "KEY-slice", "proves": ["test -f work/KEY"]}]}


class SoakEnvironment:
    def __init__(self, directory, telegram, **settings):
        self.directory, self.counter_directory = directory, directory / "counters"
        self.counter_directory.mkdir(parents=True)
        self.checkout = Repo.create(directory / "checkout", _FILES)
        bare, remote, pushed = (Repo(directory / name) for name in ("bare", "remote", "pushed"))
        for repo in (bare, remote):
            self.checkout.run_git("clone", "--quiet", "--bare", ".", repo.path)
        remote.run_git("clone", "--quiet", ".", pushed.path)
        pushed.run_git("config", "remote.origin.receivepack", _DETACHED_RECEIVE_PACK)
        self.worker_clone = self.checkout.create_clone()
        self.repos = dict(zip(PROJECTS, (self.checkout, bare, pushed), strict=True))
        # Where each project's work must end up.
        self.destinations = self.repos | {"pushed": remote}
        for repo in self.repos.values():
            repo.run_git("config", "filter.slow.smudge", _SLOW_FILTER)
        git_directory = self.checkout.path / ".git"
        self.checkout.run_git(
            "config", f"--file={git_directory}/here", "filter.slow-here.smudge", _SLOW_FILTER
        )
        self.checkout.run_git("config", f"includeIf.gitdir:{git_directory}.path", "here")

        projects = {name: {"repo": str(repo.path), "branch": "main"} for name, repo in self.repos.items()}
        projects["pushed"]["land"] = "push"
        self.worktrees = directory / "worktrees"
        self.board = ProcessBoard(
            directory / "board",
            telegram,
            real_clock=True,
            projects=projects,
            worktrees=str(self.worktrees),
            agents=self._create_agents(),
            sandbox={"writable": [str(self.counter_directory)]},
            schedule={"digest": "* * * * *", "sweep_every": "1m", "self_check_every": "1m"},
            stale={"errored": "1s"},
            budget={"agent_runs_per_day": 100_000, "usd_per_day": 100_000},
            **settings,
        )
        self.board.environment[MARKER_VARIABLE] = str(directory)

    def build_counter_command(self, name):
        """Return a shell command that increments the execution counter `name`."""
        return f"echo >> {shlex.quote(str(self.counter_directory))}/{name}"

    def count_executions(self, name):
        file = self.counter_directory / name
        return file.read_text().count("\n") if file.exists() else 0

    def _create_agents(self):
        escalate_command = build_json_command(verdict="escalate", note="A person should look.", findings=[])
        review_script = f"case $key in key-click-*) {escalate_command};; *) {APPROVE_COMMAND};; esac"
        scripts = {
            ("planner", "plan"): f'{build_json_command(**_PLAN)} | sed "s/KEY/$key/g"',
            ("coder", "work"): "sleep 0.3; mkdir -p work; echo $key >> work/$key",
            ("reviewer", "review"): review_script,
        }
        agents = {}
        for (name, role), script in scripts.items():
            (file := self.directory / name).write_text(
                f"{_EXTRACT_KEY_COMMAND}; {self.build_counter_command(f'{name}-$key')}; {script}"
            )
            agents[name] = {"kind": "command", "roles": [role], "slots": 2, "command": ["bash", str(file)]}
        return agents
