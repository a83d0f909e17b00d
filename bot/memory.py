"""Reduce the bot's memory use."""

import asyncio
import ctypes
import sys
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from pydantic import BaseModel

_TRIM_INTERVAL_SECONDS = 20
# Their `__init__` modules import parts that the bot does not use: the MCP SDK's client, OAuth support and other
# server, and uvicorn's command line.
_LAZY_PACKAGES = ("mcp", "mcp.server", "uvicorn")
# Dependencies of Telegram Passport, and of the command lines of httpx and uvicorn. They are imported in `try` blocks,
# which are never lazy.
_UNUSED_DEPENDENCIES = ("cryptography", "click")


class _UnusedDependencyBlocker:
    """An import hook that makes `_UNUSED_DEPENDENCIES` appear not to be installed."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        if name in _UNUSED_DEPENDENCIES:
            raise ModuleNotFoundError(name=name)


def preload_libraries() -> None:
    """Import libraries without their unused parts. Call this at startup, before anything else imports them."""
    _import_lazy_packages()
    _import_without_unused_dependencies("telegram")


def import_with_deferred_models(name: str) -> ModuleType:
    """Import the module `name`, deferring the build of each pydantic model until its first use.

    The MCP SDK has hundreds of models, of which few are used, and no option for this.
    """
    BaseModel.model_config["defer_build"] = True
    try:
        return _import_without_unused_dependencies(name)
    finally:
        del BaseModel.model_config["defer_build"]


async def trim_heap_periodically() -> None:
    """Return freed memory to the OS.

    glibc retains what each thread frees, so one large response would grow the process permanently.
    """
    malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    while malloc_trim:
        await asyncio.sleep(_TRIM_INTERVAL_SECONDS)
        await asyncio.to_thread(malloc_trim, 0)


def _import_lazy_packages() -> None:
    # The filter also overrides the `lazy` keyword in every other module, so it must not stay installed.
    sys.set_lazy_imports_filter(lambda importer, imported, names: importer in _LAZY_PACKAGES)
    sys.set_lazy_imports("all")
    try:
        for package in _LAZY_PACKAGES:
            import_module(package)
    finally:
        sys.set_lazy_imports("normal")
        sys.set_lazy_imports_filter(None)


def _import_without_unused_dependencies(name: str) -> ModuleType:
    blocker = _UnusedDependencyBlocker()
    sys.meta_path.insert(0, blocker)
    try:
        return import_module(name)
    finally:
        sys.meta_path.remove(blocker)
