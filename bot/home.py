"""The bot's home directory."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from crewboard.bot.client import connection
from crewboard.models.core.errors import StartupError
from crewboard.models.settings import Settings
from crewboard.models.store.database import Database
from crewboard.models.store.store import create_database


@dataclass(frozen=True)
class Home:
    directory: Path

    @classmethod
    def from_environment(cls) -> Home:
        return cls(Path(connection.get_home_directory()))

    @property
    def config_path(self) -> Path:
        return self.directory / "config.toml"

    @property
    def store_path(self) -> Path:
        return self.directory / "crewboard.db"

    @property
    def log_directory(self) -> Path:
        return self.directory / "logs"

    @property
    def jobs_directory(self) -> Path:
        return self.directory / "jobs"

    @property
    def template_cache_directory(self) -> Path:
        return self.directory / "compiled"

    @property
    def owner_token_path(self) -> Path:
        return self.directory / connection.OWNER_TOKEN_FILE

    @property
    def address_path(self) -> Path:
        return self.directory / connection.ADDRESS_FILE

    @property
    def lock_path(self) -> Path:
        return self.directory / "run.lock"

    def get_database(self, settings: Settings) -> Database:
        return create_database(settings.database, self.store_path)

    def get_running_pid(self) -> str | None:
        """Return the process id of the bot running in this home directory, or None."""
        if not self.lock_path.exists():
            return None
        with self.lock_path.open() as lock_file:
            try:
                fcntl.flock(lock_file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return lock_file.read()
        return None

    def create_directories(self) -> None:
        try:
            self.log_directory.mkdir(parents=True, exist_ok=True)
            self.directory.chmod(0o700)
        except OSError as error:
            raise StartupError(
                f"The home directory {self.directory} cannot be used: {error.strerror}.",
                "Set CREWBOARD_HOME to a directory that you own.",
            ) from None

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Hold the home directory's exclusive lock. The OS releases it however the process exits."""
        self.create_directories()
        with self.lock_path.open("a+") as lock_file:
            try:
                fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                lock_file.seek(0)
                raise StartupError(
                    f"Crewboard is already running in {self.directory}, as process {lock_file.read()}.",
                    "Stop that process first, or set CREWBOARD_HOME to run a second board.",
                ) from None
            lock_file.truncate(0)
            lock_file.write(str(os.getpid()))
            lock_file.flush()
            yield
