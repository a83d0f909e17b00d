"""The programs that Crewboard is compared with. `make bench-peers` installs them outside the repository."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.benchmarks import isolation

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "crewboard-bench"
UV = Path(sys.executable).with_name("uv")


@dataclass(frozen=True)
class Peer:
    # The display name in the results table.
    name: str
    # The name of its directory in the cache.
    key: str
    packages: tuple[str, ...]

    @property
    def directory(self):
        return CACHE / self.key

    def find_program(self, name):
        """Return the path of the peer's program `name`, or None if the peer must be skipped."""
        is_usable = isolation.is_isolated() and (self.directory / "installed").exists()
        return next(self.directory.glob(self.PROGRAM_GLOB + name), None) if is_usable else None

    def install(self):
        if (self.directory / "installed").exists():
            print(f"{self.name} is in {self.directory}.")
            return
        shutil.rmtree(self.directory, ignore_errors=True)
        CACHE.mkdir(parents=True, exist_ok=True)
        try:
            self.download_packages()
        except (OSError, subprocess.CalledProcessError) as error:
            print(f"{self.name} could not be installed, and will be skipped: {error}")
        else:
            (self.directory / "installed").touch()
            print(f"Installed {self.name} in {self.directory}.")


@dataclass(frozen=True)
class PyPIPeer(Peer):
    # The latest Python on which the peer and its dependencies install. uv finds or downloads it.
    python: str = sys.executable
    PROGRAM_GLOB = "bin/"

    def download_packages(self):
        install_in_new_venv(self.directory, *self.packages, python=self.python)


class DebianPeer(Peer):
    """The package is extracted instead of installed, which needs no privileges and starts no service."""

    PROGRAM_GLOB = "usr/**/bin/"

    def download_packages(self):
        self.directory.mkdir()
        subprocess.run(["apt-get", "download", "-qq", *self.packages], cwd=self.directory, check=True)
        for package in self.directory.glob("*.deb"):
            subprocess.run(["dpkg", "--extract", package, self.directory], check=True)


class CondaForgePeer(Peer):
    PROGRAM_GLOB = "bin/"

    def download_packages(self):
        command = ["micromamba", "create", "-qy", "-p", self.directory, "-c", "conda-forge", *self.packages]
        subprocess.run(command, check=True)


def install_in_new_venv(venv_directory, *requirements, python=sys.executable):
    """Create a virtual environment with `requirements`, compiling bytecode as pip does."""
    subprocess.run([UV, "venv", "--quiet", "--python", python, venv_directory], check=True)
    options = ["--quiet", "--compile-bytecode", "--python", venv_directory]
    subprocess.run([UV, "pip", "install", *options, *requirements], check=True)
