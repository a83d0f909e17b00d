"""The Node.js version for the tests that run npm packages."""

import shutil
import subprocess

MIN_NODE_VERSION = 26


def require_node_version():
    assert shutil.which("node"), f"These tests need Node.js {MIN_NODE_VERSION} or later; node is not on PATH."
    version = subprocess.check_output(["node", "--version"], text=True).strip()
    major_version = int(version.removeprefix("v").partition(".")[0])
    assert major_version >= MIN_NODE_VERSION, (
        f"These tests need Node.js {MIN_NODE_VERSION} or later; got {version}."
    )
