"""Write the systemd or launchd service file for the bot. The user starts the service."""

import hashlib
import os
import plistlib
import shlex
import sys
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from crewboard.bot.home import Home
from crewboard.bot.setup.prompts import SetupPrompter
from crewboard.models.core.errors import StartupError, quote_value
from crewboard.models.core.files import write_private_file

_SYSTEMD_UNIT_TEMPLATE = """\
# Written by `crewboard init`. Make changes with `systemctl --user edit`, which init does not overwrite.
[Unit]
Description=Crewboard

[Service]
ExecStart={command}
{environment}
Restart=on-failure
RestartSec=5
# Stop only the bot. Its jobs keep running, and it adopts them after a restart.
KillMode=process
# A job that runs out of memory must not stop the bot.
OOMPolicy=continue

[Install]
WantedBy=default.target
"""


class ServiceManager(StrEnum):
    SYSTEMD = "systemd"
    LAUNCHD = "launchd"


@dataclass(frozen=True)
class ServiceFile:
    manager: ServiceManager
    home: Home

    @property
    def name(self) -> str:
        """The service name, which is unique per home directory."""
        if self.home.directory == Path.home() / ".crewboard":
            return "crewboard"
        return f"crewboard-{hashlib.sha256(bytes(self.home.directory)).hexdigest()[:8]}"

    @property
    def path(self) -> Path:
        if self.manager is ServiceManager.LAUNCHD:
            return Path.home() / "Library/LaunchAgents" / f"{self.name}.plist"
        config_directory = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
        return config_directory / "systemd/user" / f"{self.name}.service"

    def write(self) -> dict[str, object]:
        """Write the file and return data for the final summary. An existing file that differs is backed up."""
        is_systemd = self.manager is ServiceManager.SYSTEMD
        text = self._render_systemd_unit() if is_systemd else self._render_launchd_plist()
        backup_path = None
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if self.path.exists() and self.path.read_bytes() != text.encode():
                backup_path = self.path.replace(f"{self.path}.before-init")
            write_private_file(self.path, text)
        except OSError as error:
            raise StartupError(
                f"The settings were saved, but {self.path} cannot be written: {error.strerror}.",
                "Check its directory's permissions, and run `init` again.",
            ) from None
        return {
            "manager": self.manager,
            "file": str(self.path),
            "backup": backup_path and str(backup_path),
            "start": self._start_commands,
        }

    @property
    def _start_commands(self) -> list[str]:
        if self.manager is ServiceManager.LAUNCHD:
            return [f"launchctl bootstrap gui/{os.getuid()} {shlex.quote(str(self.path))}"]
        return [
            "systemctl --user daemon-reload",
            f"systemctl --user enable --now {self.name}",
            "loginctl enable-linger",
        ]

    @property
    def _command(self) -> list[str]:
        # With -P, a directory named crewboard in the working directory cannot shadow the package.
        return [sys.executable, "-P", "-m", "crewboard.bot.cli", "run"]

    @property
    def _environment(self) -> dict[str, str]:
        """A service gets a minimal PATH by default, in which jobs would find neither agents nor the user's tools."""
        directories = [directory for directory in os.get_exec_path() if directory.startswith("/")]
        return {
            "CREWBOARD_HOME": str(self.home.directory),
            "PATH": os.pathsep.join(dict.fromkeys(directories)),
        }

    def _render_systemd_unit(self) -> str:
        command = " ".join(map(_quote_for_systemd, self._command))
        assignments = [_quote_for_systemd(f"{name}={value}") for name, value in self._environment.items()]
        environment = "\n".join(f"Environment={assignment}" for assignment in assignments)
        return _SYSTEMD_UNIT_TEMPLATE.format(command=command, environment=environment)

    def _render_launchd_plist(self) -> str:
        job = {
            "Label": self.name,
            "ProgramArguments": self._command,
            "EnvironmentVariables": self._environment,
            "RunAtLoad": True,
            "KeepAlive": {"SuccessfulExit": False},
            # Otherwise launchd kills the remaining processes in the bot's process group.
            "AbandonProcessGroup": True,
            "StandardErrorPath": str(self.home.log_directory / "launchd.log"),
        }
        return plistlib.dumps(job).decode()


def prompt_for_service(prompter: SetupPrompter, home: Home) -> ServiceFile | None:
    """Return the service file to write after the settings have been saved, or None."""
    detected_manager = _detect_service_manager()
    if not (detected_manager or prompter.options["service"]):
        return None

    def parse_answer(answer: str) -> ServiceFile | None:
        word = answer.strip().lower()
        if word in ("n", "no"):
            return None
        if word in ("y", "yes"):
            return ServiceFile(detected_manager or ServiceManager.SYSTEMD, home)
        if word in tuple(ServiceManager):
            return ServiceFile(ServiceManager(word), home)
        raise ValueError(f"{quote_value(answer)} is not one of yes, no, systemd, launchd")

    return prompter.prompt_value("service", parse_answer, default="no", manager=detected_manager)


def _detect_service_manager() -> ServiceManager | None:
    if sys.platform == "darwin":
        return ServiceManager.LAUNCHD
    runtime_directory = os.environ.get("XDG_RUNTIME_DIR")
    if runtime_directory and Path(runtime_directory, "systemd").is_dir():
        return ServiceManager.SYSTEMD
    return None


def _quote_for_systemd(text: str) -> str:
    escaped = text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n").replace("%", "%%")
    return f'"{escaped}"'
