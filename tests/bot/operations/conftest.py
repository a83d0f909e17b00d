import pytest


@pytest.fixture
def owner(board):
    return board.owner


@pytest.fixture
def coder(board):
    """An agent member with the worker role."""
    return board.add_agent("coder")


@pytest.fixture
def reviewer(board):
    """An agent member with the orchestrator role."""
    return board.add_agent("reviewer", "orchestrator")
