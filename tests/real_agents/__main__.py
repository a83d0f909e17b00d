"""`make test-agents`: install the real agent programs, then test them with loopback as the only network."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.real_agents.programs import PROGRAMS
from tests.support.node import require_node_version

CACHE_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
INSTALL_DIRECTORY = Path(
    os.environ.get("AGENT_PROGRAMS") or CACHE_DIRECTORY / "crewboard-agent-programs"
).absolute()
TOOLS = ("node", "npm", "git", "unshare", "ip")


def install_program(program, tools_directory):
    directory = INSTALL_DIRECTORY / f"{program.kind}-{program.version}"
    executable = directory / ("node_modules/.bin" if program.from_npm else "bin") / program.kind
    if not (marker_file := directory / "installed").exists():
        print(f"Installing {program.package} {program.version} in {directory}", flush=True)
        if program.from_npm:
            package_spec = f"{program.package}@{program.version}"
            npm_options = ["--ignore-scripts", "--no-audit", "--no-fund", "--prefix", directory]
            run_command("npm", "install", *npm_options, package_spec)
            # An install script may start the program, so it runs with the same isolation as the tests.
            run_isolated(
                tools_directory, ["npm", "rebuild", "--prefix", directory, program.package], check=True
            )
        else:
            uv = Path(sys.executable).with_name("uv")
            # aider supports no later Python.
            run_command(uv, "venv", "--quiet", "--clear", "--python", ">=3.10,<3.13", directory)
            requirement = f"{program.package}=={program.version}"
            run_command(uv, "pip", "install", "--quiet", "--python", directory, requirement)
        marker_file.touch()
    return executable


def run_command(*argv):
    subprocess.run(argv, check=True)


def run_isolated(tools_directory, argv, *, check=False, **variables):
    """Run `argv` with an empty home, none of the caller's environment, and its own network namespace."""
    with tempfile.TemporaryDirectory() as home:
        env = {"HOME": home, "PATH": f"{tools_directory}:/usr/bin:/bin", "LANG": "C.UTF-8", **variables}
        unshare = [tools_directory / "unshare", "--net", "--map-root-user"]
        enable_loopback = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        return subprocess.run(
            [*unshare, *enable_loopback, *argv], env=env, stdin=subprocess.DEVNULL, check=check
        ).returncode


def main(arguments):
    with tempfile.TemporaryDirectory() as directory:
        tools_directory = Path(directory)
        for name in TOOLS:
            if not (tool_path := shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/sbin")):
                sys.exit(f"{name} is missing. These tests need Linux, with {', '.join(TOOLS)}.")
            (tools_directory / name).symlink_to(tool_path)
        require_node_version()
        paths = {
            f"REAL_{program.kind.upper()}": str(install_program(program, tools_directory))
            for program in PROGRAMS
        }
        suite = Path(__file__).with_name("check_programs.py")
        return run_isolated(
            tools_directory, [sys.executable, "-m", "pytest", "--timeout=300", suite, *arguments], **paths
        )


sys.exit(main(sys.argv[1:]))
