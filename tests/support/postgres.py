"""A temporary PostgreSQL server that listens only on a Unix socket in its own directory."""

import itertools
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg

from tests.support.wait_utils import TIMEOUT_SECONDS, wait_until

# PostgreSQL does not run as root.
_USER = None if os.geteuid() else "nobody"
# Stopping the server loses no data even with these, since the operating system keeps running.
_NON_DURABLE_OPTIONS = ("fsync=off", "full_page_writes=off", "shared_buffers=32MB", "autovacuum=off")


def find_bin_directory():
    """Return the directory of the PostgreSQL binaries, or None. Debian does not put them on PATH."""
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    return initdb and Path(initdb).resolve().parent


class Cluster:
    """A PostgreSQL cluster. With `durable` it has the default settings, which sync every commit to disk."""

    password = "s3cret-of-the-database"

    def __init__(self, parent=None, *, durable=False):
        self.directory = Path(tempfile.mkdtemp(prefix="crewboard-pg-", dir=parent))
        self._options = [] if durable else [f"--{option}" for option in _NON_DURABLE_OPTIONS]
        self._numbers = itertools.count(1)
        self._server = None

    def __enter__(self):
        (self.directory / "password").write_text(self.password)
        if _USER:
            shutil.chown(self.directory, _USER)
        options = ["--auth=password", "--pwfile=password", "--username=crew", "--encoding=UTF8", "--no-sync"]
        assert self._spawn_program("initdb", *options, "--no-locale").wait() == 0, self.log
        self.start()
        return self

    def __exit__(self, *error):
        self.simulate_crash()
        shutil.rmtree(self.directory)

    @property
    def log(self):
        return (self.directory / "log").read_text()

    def build_url(self, name="postgres"):
        return f"postgresql://crew:{self.password}@/{name}?host={self.directory}"

    def execute_sql(self, statement, url=None):
        with psycopg.connect(url or self.build_url(), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def create_database(self, template="template0", options=""):
        """Create a database and return its URL."""
        name = f"board{next(self._numbers)}"
        self.execute_sql(f"CREATE DATABASE {name} TEMPLATE {template} {options}")
        return self.build_url(name)

    def drop_test_databases(self):
        for (name,) in self.execute_sql("SELECT datname FROM pg_database WHERE datname LIKE 'board%'"):
            self.execute_sql(f"DROP DATABASE {name} (FORCE)")

    def start(self):
        if self._server is None:
            self._server = self._spawn_program("postgres", "-h", "", "-k", self.directory, *self._options)
            wait_until(self._is_ready, "PostgreSQL to start")

    def stop(self, signal_number=signal.SIGINT):
        """Stop the server as `pg_ctl stop` does, ending every session."""
        if self._server:
            self._server.send_signal(signal_number)
            self._server.wait(TIMEOUT_SECONDS)
            self._server = None

    def simulate_crash(self):
        self.stop(signal.SIGQUIT)

    def restart(self):
        self.stop()
        self.start()

    def _is_ready(self):
        assert self._server.poll() is None, self.log
        try:
            return self.execute_sql("SELECT 1")
        except psycopg.OperationalError:
            return False

    def _spawn_program(self, program, *arguments):
        environment = {"PATH": os.defpath, "PGDATA": str(self.directory / "data")}
        with (self.directory / "log").open("ab") as log:
            return subprocess.Popen(
                [find_bin_directory() / program, *arguments],
                env=environment,
                cwd=self.directory,
                user=_USER,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
