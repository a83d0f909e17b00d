import pytest

from tests.support.mcp import open_mcp_connections


@pytest.fixture
def connect(new_board):
    """Depends on `new_board` so that clients disconnect before their bots stop."""
    with open_mcp_connections() as connect:
        yield connect
