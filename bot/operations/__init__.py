"""Every operation that a member can call, declared once."""

from functools import cache
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from crewboard.bot.operations.framework.help_sections import SECTION_BY_OPERATION
from crewboard.bot.operations.framework.parameters import Interface
lazy from crewboard.bot.operations.framework.registry import OPERATION_REGISTRY, Operation


@cache
def get_catalog(interface: Interface = Interface.ALL) -> dict[str, Operation[Any, Any]]:
    """Return the operations that `interface` serves, by name, in the order of `HELP_SECTIONS`."""
    for module in iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
    order = list(SECTION_BY_OPERATION)
    operations = sorted(OPERATION_REGISTRY.values(), key=lambda operation: order.index(operation.name))
    return {operation.name: operation for operation in operations if operation.interfaces & interface}


def find_operation(line: str, interface: Interface = Interface.ALL) -> Operation[Any, Any] | None:
    """Return the operation whose name starts the command line `line`."""
    candidates = [
        operation for name, operation in get_catalog(interface).items() if f"{line} ".startswith(f"{name} ")
    ]
    return max(candidates, key=lambda operation: len(operation.name), default=None)
