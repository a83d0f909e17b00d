import pytest

from tests.support.web_client import WebClient


@pytest.fixture
def owner(board):
    """A web client signed in as the owner."""
    return WebClient.create_signed_in(board.owner)
