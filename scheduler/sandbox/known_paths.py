"""Well-known paths on this host: what builds and agents write, and what runs outside the sandbox."""

import os
import shutil
import site
import sys
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path

from crewboard.models.settings.schema import AgentKind, AgentSettings
from crewboard.scheduler.sandbox.path_utils import ensure_directories

# Keyed by the program whose presence on PATH indicates that the cache is in use.
_CACHE_PATHS_BY_PROGRAM = {
    "npm": "~/.npm",
    "yarn": "~/.yarn/berry",
    "cargo": "~/.cargo/registry ~/.cargo/git",
    "go": "~/go/pkg",
    "java": "~/.m2 ~/.gradle",
    "sbt": "~/.ivy2 ~/.sbt",
    "dotnet": "~/.nuget",
    "dart": "~/.pub-cache",
}
_CONFIGURED_CACHE_PATHS = "$CACHE $npm_config_cache $GOCACHE $GOMODCACHE $GRADLE_USER_HOME $PIP_CACHE_DIR"
# These programs install by hard link or store interpreters, so writing to the user's cache could modify installed code,
# including the bot. The sandbox has separate caches.
_SEPARATE_CACHES = {
    "UV_CACHE_DIR": "uv",
    "UV_PYTHON_INSTALL_DIR": "python",
    "PNPM_HOME": "pnpm",
    "BUN_INSTALL_CACHE_DIR": "bun",
}
# Where each agent program stores its login and sessions.
_STATE_DIRECTORIES = {
    AgentKind.CLAUDE: "$CLAUDE_CONFIG_DIR|~/.claude",
    AgentKind.CODEX: "$CODEX_HOME|~/.codex",
    AgentKind.GEMINI: "$GEMINI_CLI_HOME/.gemini|~/.gemini",
    AgentKind.OPENCODE: "$CONFIG/opencode $DATA/opencode $STATE/opencode",
    AgentKind.AIDER: "~/.aider",
}
_STATE_FILES = {AgentKind.CLAUDE: "~/.claude.json"}
_READ_ONLY_KEY_FILES = {AgentKind.AIDER: "~/.aider.conf.yml ~/.env", AgentKind.GEMINI: "~/.env"}
# Programs that are installed inside a login directory.
_AGENT_INSTALL_PATHS = "~/.claude/local ~/.codex/packages"
_RUNTIME_SOCKET_NAMES = ("docker.sock", "podman", "containerd", "systemd/private")
_XDG_DEFAULTS = {"CACHE": ".cache", "CONFIG": ".config", "DATA": ".local/share", "STATE": ".local/state"}
_PACKAGES = ("bot", "scheduler", "models", "templates")


class KnownPaths:
    """Well-known paths, as resolved by a process with the environment `env`."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self._env = dict(env)
        self._search_path = env.get("PATH", os.defpath)
        self.home = Path(self._get_absolute_path("HOME", Path.home()))
        self._roots = {
            "~": str(self.home),
            "$RUNTIME": self._get_absolute_path("XDG_RUNTIME_DIR", f"/run/user/{os.getuid()}"),
            **{
                f"${kind}": self._get_absolute_path(f"XDG_{kind}_HOME", self.home / _XDG_DEFAULTS[kind])
                for kind in _XDG_DEFAULTS
            },
        }

    def apply_agent_env(self, agent: AgentSettings | None) -> KnownPaths:
        if not (agent and agent.env):
            return self
        return KnownPaths(self._env | {name: value.get_secret_value() for name, value in agent.env.items()})

    def expand_patterns(self, *pattern_lists: str) -> list[Path]:
        """Expand whitespace-separated path patterns.

        Each starts with `/`, `~`, an XDG directory such as `$CONFIG`, or a variable, which may be unset. In
        `first|second`, the first alternative that is set is used.
        """
        paths: list[Path] = []
        for pattern in " ".join(pattern_lists).split():
            paths += next(filter(None, map(self._expand_pattern, pattern.split("|"))), [])
        return paths

    def is_flag_enabled(self, variable: str) -> bool:
        return self._env.get(variable, "").lower() not in ("", "0", "false")

    @cached_property
    def temporary_directories(self) -> list[Path]:
        return self.expand_patterns("/tmp /var/tmp $TMPDIR")

    def iter_cache_directories(self) -> Iterator[Path]:
        yield from self.expand_patterns(_CONFIGURED_CACHE_PATHS)
        for program, patterns in _CACHE_PATHS_BY_PROGRAM.items():
            if shutil.which(program, path=self._search_path):
                yield from self.expand_patterns(patterns)

    @cached_property
    def cache_variables(self) -> dict[str, str]:
        directory = Path(self._roots["$CACHE"], "crewboard-sandbox")
        separate = {variable: str(directory / name) for variable, name in _SEPARATE_CACHES.items()}
        # A hard link cannot cross mounts, and uv would warn about that on every install.
        return separate | {"UV_LINK_MODE": "copy"}

    def ensure_state_paths(self, kind: AgentKind) -> list[Path]:
        """Return the paths that an agent program writes. Create missing directories, to allow mounting them."""
        directories = self._expand_for_agent_kind(_STATE_DIRECTORIES, kind)
        files = self._expand_for_agent_kind(_STATE_FILES, kind)
        if kind is AgentKind.COMMAND:
            return [path for path in (*directories, *files) if path.exists()]
        return [*ensure_directories(directories), *files]

    def list_login_paths(self, kind: AgentKind) -> list[Path]:
        # A directory named .env is a virtual environment.
        keys = [
            path
            for path in self._expand_for_agent_kind(_READ_ONLY_KEY_FILES, kind)
            if not os.path.isdir(path)  # noqa: PTH112
        ]
        return [
            *self._expand_for_agent_kind(_STATE_DIRECTORIES, kind),
            *self._expand_for_agent_kind(_STATE_FILES, kind),
            *keys,
        ]

    @cached_property
    def trusted_directories(self) -> list[Path]:
        """Directories with programs or configuration that the bot or its git would use."""
        programs = [
            Path(directory) for directory in self._search_path.split(os.pathsep) if directory.startswith("/")
        ]
        user_site = [Path(site.getusersitepackages())] if site.ENABLE_USER_SITE else []
        return [*programs, *user_site, *self.expand_patterns("$CONFIG/git ~/.ssh"), self.boards_directory]

    @cached_property
    def boards_directory(self) -> Path:
        return Path(self._roots["$CACHE"], "crewboard")

    @cached_property
    def trusted_files(self) -> list[Path]:
        return self.expand_patterns("$GIT_CONFIG_GLOBAL|~/.gitconfig $GIT_CONFIG_SYSTEM")

    @cached_property
    def installed_code(self) -> list[Path]:
        python = [Path(entry) for entry in (sys.prefix, sys.base_prefix, *sys.path) if entry.startswith("/")]
        packages = [Path(__file__).parents[2] / name for name in _PACKAGES]
        return [*python, *packages, *self.expand_patterns("$UV_CACHE_DIR|$CACHE/uv", _AGENT_INSTALL_PATHS)]

    @cached_property
    def escape_sockets(self) -> list[Path]:
        """Sockets whose server executes arbitrary commands. A socket on a read-only mount still accepts connections."""
        user_id = os.getuid()
        return self.expand_patterns(
            f"$TMUX_TMPDIR/tmux-{user_id}|/tmp/tmux-{user_id} /run/screen $RUNTIME/bus",
            *(f"/run/{name} $RUNTIME/{name}" for name in _RUNTIME_SOCKET_NAMES),
            # The system bus requires a password from users other than root.
            "/run/dbus" if user_id == 0 else "",
        )

    def _expand_for_agent_kind(
        self, patterns_by_kind: Mapping[AgentKind, str], kind: AgentKind
    ) -> list[Path]:
        # A `command` agent may be a wrapper script for any agent program.
        if kind is AgentKind.COMMAND:
            return self.expand_patterns(*patterns_by_kind.values())
        return self.expand_patterns(patterns_by_kind.get(kind, ""))

    def _expand_pattern(self, pattern: str) -> list[Path]:
        root, _, relative_path = pattern.partition("/")
        if not root or root in self._roots:
            return [Path(self._roots.get(root, "/"), relative_path)]
        # Some variables, such as KUBECONFIG, hold a list of paths.
        values = self._env.get(root.removeprefix("$"), "").split(os.pathsep)
        return [Path(value, relative_path) for value in values if value.startswith("/")]

    def _get_absolute_path(self, variable: str, default: Path | str) -> str:
        value = self._env.get(variable, "")
        return value if value.startswith("/") else str(default)
