"""Run by `make test-mcp-client`. Requires Node.js; installs the official TypeScript clients from npm."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.clients import CREWBOARD
from tests.support.node import require_node_version

# docs/interfaces.md names these versions.
LIBRARIES = {"@modelcontextprotocol/sdk": "1.32.3", "@modelcontextprotocol/client": "2.6.0"}


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    require_node_version()
    install_directory = tmp_path_factory.mktemp("typescript")
    packages = [f"{name}@{version}" for name, version in LIBRARIES.items()]
    subprocess.run(
        ["npm", "install", "--ignore-scripts", "--prefix", install_directory, *packages], check=True
    )
    return shutil.copy(Path(__file__).with_name("typescript_client.mjs"), install_directory)


@pytest.mark.parametrize("transport", ["http", "stdio"])
@pytest.mark.parametrize("library", LIBRARIES)
def test_typescript_client_completes_slice(board, script, library, transport):
    tokens = board.add_agent("ada").token, board.add_agent("lead", "orchestrator").token
    command = ["node", script, library, transport, CREWBOARD, board.url, *tokens]
    subprocess.run(command, env=board.environment, check=True, timeout=90)
    assert board.owner("show", id=1)["status"] == "completed"
