"""Operation declarations and request execution.

The lazy imports let a local command declare its parameters without importing the store.
"""

from crewboard.bot.operations.framework.parameters import (
    Arg,
    ChatPosition,
    Interface,
    NoParams,
    Parameter,
    Params,
)
lazy from crewboard.bot.operations.framework.registry import (
    Operation,
    OperationCall,
    Stream,
    StreamItem,
    operation,
)
lazy from crewboard.bot.operations.framework.request import OperationRequest

__all__ = [
    "Arg",
    "ChatPosition",
    "Interface",
    "NoParams",
    "Operation",
    "OperationCall",
    "OperationRequest",
    "Parameter",
    "Params",
    "Stream",
    "StreamItem",
    "operation",
]
