"""Fixtures for the tests that talk to the bot through Telegram."""

import pytest

from crewboard.scheduler import retry
from tests.support.telegram.users import Group


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr(retry, "DEFAULT_BACKOFF", retry.Backoff(0.02, 0.02))


@pytest.fixture
def owner(chat_board):
    return chat_board.add_person("owner")


@pytest.fixture
def worker(chat_board, owner):
    person = chat_board.add_person("worker")
    owner.assert_messages("worker has joined")
    return person


@pytest.fixture
def team(telegram, owner):
    """A group that is registered as the team chat."""
    group = Group(telegram)
    owner.send_message("/here", group)
    return group
