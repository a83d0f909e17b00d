"""The dependency rules that import-linter cannot express, and proof that its contracts detect violations."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.boards import REPOSITORY

PACKAGES = ("bot", "scheduler", "models")
# Any other library must be added here explicitly.
MODELS_LIBRARIES = """alembic cronsim pathspec psycopg pydantic pydantic_core pydantic_settings pytimeparse2
    sqlalchemy sqlmodel tzlocal yaml"""
# Prefixes of the names with which `models` could start a process, use the network or bypass import-linter.
FORBIDDEN_IN_MODELS = """subprocess multiprocessing pty ctypes webbrowser concurrent.futures.Process asyncio.subprocess
    asyncio.create_subprocess os.system os.popen os.fork os.exec os.spawn os.posix_spawn os.kill
    socket ssl http urllib.request smtplib ftplib imaplib poplib xmlrpc wsgiref logging.handlers
    asyncio.open_ asyncio.start_ importlib.import_module crewboard.templates"""
# These import the table modules and the migrations by name.
DYNAMIC_IMPORTERS = ("models/store/snapshots.py", "models/migrations/__init__.py")
CONTRACT_VIOLATIONS = {
    "models/upward.py": "from crewboard import scheduler",
    "models/tasks/relative.py": "from ...bot import app",
    "models/driver.py": "import psycopg",
    "scheduler/git/upward.py": "from crewboard.scheduler.pipeline import landing",
    "scheduler/passes/typed.py": "if TYPE_CHECKING:\n from telegram import Bot",
    "bot/operations/interface.py": "from ..telegram import poller",
    "bot/operations/server.py": "from starlette.requests import Request",
    "bot/chat/deferred.py": "lazy from crewboard.bot.telegram import poller",
    "bot/http/sibling.py": "from crewboard.bot.telegram.poller import Poller",
    "bot/telegram/sibling.py": "def f():\n import crewboard.bot.web.routes",
    "bot/client/upward.py": "from .. import app",
    "bot/worker/direct.py": "from crewboard.bot import operations",
}


def list_used_names(source):
    """Return the names that `source` imports, in any scope, and module attributes such as `os.system`."""
    nodes, bindings, names = (
        list(ast.walk(ast.parse(source))),
        {"__import__": "importlib.import_module"},
        set(),
    )
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            bindings[alias.asname or alias.name] = name
            names.add(name)
    for node in nodes:
        base, attribute = (node.value, f".{node.attr}") if isinstance(node, ast.Attribute) else (node, "")
        if isinstance(base, ast.Name) and base.id in bindings:
            names.add(bindings[base.id] + attribute)
    return names


def find_violations(path, source):
    names = list_used_names(source)
    if path in DYNAMIC_IMPORTERS:
        names.discard("importlib.import_module")
    violations = ["a route"] if "/api/" in source else []
    if not path.startswith("models/"):
        return violations + list(names & {"importlib.import_module"})
    allowed_packages = {*sys.stdlib_module_names, *MODELS_LIBRARIES.split(), "crewboard"}
    return violations + [
        name
        for name in names
        if name.startswith(tuple(FORBIDDEN_IN_MODELS.split()))
        or name.partition(".")[0] not in allowed_packages
    ]


def test_lower_layers_use_no_forbidden_name():
    paths = [path for package in ("scheduler", "models") for path in (REPOSITORY / package).rglob("*.py")]
    assert len(paths) > 150
    sources = {str(path.relative_to(REPOSITORY)): path.read_text("utf-8") for path in paths}
    assert {path: names for path, source in sources.items() if (names := find_violations(path, source))} == {}


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("models/a.py", "def f():\n import socket"),
        ("models/a.py", "import os as system; system.popen('ls')"),
        ("models/a.py", "from asyncio import create_subprocess_exec"),
        ("models/a.py", "import urllib.request"),
        ("models/a.py", "import requests"),
        ("models/a.py", "__import__('httpx')"),
        ("scheduler/a.py", "url = f'{base}/api/tasks'"),
    ],
)
def test_forbidden_name_is_detected(path, source):
    assert find_violations(path, "import os; os.getpid()") == []
    assert find_violations(path, source)


def test_modules_have_no_import_cycle():
    script = (
        "import grimp, graphlib;"
        "graph = grimp.build_graph('crewboard', exclude_type_checking_imports=True, cache_dir=None);"
        "imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules};"
        "print(len(list(graphlib.TopologicalSorter(imports).static_order())))"
    )
    result = run_with_source(REPOSITORY / ".typing", sys.executable, "-c", script)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) > 250


def test_import_linter_reports_each_contract_violation(tmp_path):
    root = tmp_path / "crewboard"
    for package in PACKAGES:
        shutil.copytree(REPOSITORY / package, root / package, ignore=shutil.ignore_patterns("__pycache__"))
    (root / "__init__.py").touch()
    for path, source in CONTRACT_VIOLATIONS.items():
        (root / path).write_text(source)
    linter = Path(sys.executable).with_name("lint-imports")
    result = run_with_source(tmp_path, linter, "--no-cache", "--config", REPOSITORY / "pyproject.toml")
    modules = [f"crewboard.{path.removesuffix('.py').replace('/', '.')}" for path in CONTRACT_VIOLATIONS]
    assert (result.returncode, [module for module in modules if module not in result.stdout]) == (1, [])


def run_with_source(source_root, *command):
    environment = os.environ | {"PYTHONPATH": str(source_root), "COLUMNS": "1000"}
    return subprocess.run(command, cwd=source_root, env=environment, capture_output=True, text=True)
