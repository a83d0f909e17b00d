"""Stores populated with the synthetic backlog, cached for one day.

Rows are inserted directly into the real tables. Columns that are not named here get their defaults.
"""

import hashlib
import os
import shutil
import tempfile
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

from crewboard.models import migrations
from crewboard.models.core.enums import (
    BOT_ACTOR,
    CLOSED_STATUSES,
    OWNER_NAME,
    AttemptOutcome,
    Role,
    Status,
    TaskKind,
    VerdictBasis,
)
from crewboard.models.members import members
from crewboard.models.settings import Settings
from crewboard.models.store import Transaction, transaction
from crewboard.models.store.sqlite import SQLite
from crewboard.models.tables.base import get_column_defaults
from crewboard.models.tables.system import Event
from crewboard.models.tables.tasks import Attempt, Task
from crewboard.models.tasks import lifecycle, records, search_index
from tests.benchmarks import backlog
from tests.benchmarks.peers import CACHE

SMALL = 100
LARGE = 100_000
EVENTS_PER_TASK = 10

_DAY = timedelta(days=1)
_BOARD_AGE = 365 * _DAY
_ASSIGNED_STATUSES = (Status.IN_PROGRESS, Status.REVIEW, Status.COMPLETED)
_EVENT_TYPES = ("task:added", "task:claimed", "task:reported", "task:rejected", "task:reported")


def copy_store(size, target):
    shutil.copy(_get_cached_store(size), target)
    # Without this, the bot's first fsync would flush the whole copy.
    with target.open("rb") as file:
        os.fsync(file.fileno())


def _get_cached_store(size):
    sources = [
        __file__,
        backlog.__file__,
        search_index.__file__,
        *sorted(migrations.MIGRATIONS_DIRECTORY.glob("versions/*.py")),
    ]
    source_hash = hashlib.sha256(b"".join(Path(source).read_bytes() for source in sources)).hexdigest()[:12]
    cache_directory = CACHE / "boards"
    cache_directory.mkdir(parents=True, exist_ok=True)
    for cached_store in cache_directory.glob("*.db"):
        if time.time() - cached_store.stat().st_mtime > _DAY.total_seconds():
            cached_store.unlink()
    store = cache_directory / f"{size}-{source_hash}.db"
    if not store.exists():
        with tempfile.TemporaryDirectory(dir=cache_directory) as build_directory:
            _build_store(size, Path(build_directory) / store.name).rename(store)
    return store


def _build_store(size, path):
    database = SQLite(path)
    migrations.migrate_database(database)
    with closing(database.create_connection(writing=True)) as connection:
        connection.execute("PRAGMA cache_size=-500000")
        database.begin_transaction(connection, writing=True)
        _populate_store(
            Transaction(connection.cursor(), database.engine.dialect, datetime.now(UTC), Settings()), size
        )
        connection.commit()
    return path


def _populate_store(tx, size):
    members.ensure_owner(tx)
    for name in backlog.WORKERS:
        members.add_member(tx, BOT_ACTOR, name, Role.WORKER, is_agent=True)
    stories = []
    for item in backlog.generate_tasks(size):
        task = _add_task(tx, item, timestamp=tx.now - _BOARD_AGE * (1 - item.id / size))
        search_index.reindex_task(tx, task, set(), search_index.extract_task_words(task))
        records.adjust_closed_count(tx, task, 1)
        _add_history(tx, task, item.worker)
        if item.is_story:
            stories.append(task.id)
    for story_id in stories:
        lifecycle.refresh_story(tx, story_id)


def _add_task(tx, item, timestamp):
    status = Status.PENDING if item.is_story else item.status
    return tx.insert_row_returning(
        Task,
        id=item.id,
        kind=TaskKind.STORY if item.is_story else TaskKind.SLICE,
        status=status,
        priority=item.priority,
        title=item.title,
        plan=item.plan,
        tags=item.tags,
        story_id=item.story_id,
        due=timestamp + 30 * _DAY if item.id % 10 == 0 else None,
        created_by=OWNER_NAME,
        created_at=timestamp,
        status_since=timestamp,
        closed_at=timestamp if status in CLOSED_STATUSES else None,
        assignee=item.worker if status in _ASSIGNED_STATUSES else None,
        attempt=int(status in _ASSIGNED_STATUSES),
        # Later than the expiry of the cached store.
        expires_at=tx.now + 2 * _DAY if status in (Status.IN_PROGRESS, Status.REVIEW) else None,
        basis=VerdictBasis.PERSON if status is Status.COMPLETED else None,
        reason="It needs a decision." if status is Status.BLOCKED else None,
        resumes_at=Status.PENDING if status is Status.BLOCKED else None,
    )


def _add_history(tx, task, worker):
    timestamp = task.created_at
    if task.attempt:
        attempt = {"task_id": task.id, "number": 1, "worker": worker, "started_at": timestamp}
        if task.status is not Status.IN_PROGRESS:
            attempt |= {"reported_at": timestamp, "evidence": "41 passed in 3.2 s"}
        if task.status is Status.COMPLETED:
            attempt |= {"ended_at": timestamp, "outcome": AttemptOutcome.APPROVED, "ended_by": OWNER_NAME}
        tx.insert_row(Attempt, **attempt)
    event = get_column_defaults(Event) | {
        "at": timestamp,
        "type": None,
        "actor": worker,
        "task_id": task.id,
    }
    events = [
        event | {"type": type, "addressee": worker if type == "task:rejected" else None}
        for type in _EVENT_TYPES * (EVENTS_PER_TASK // len(_EVENT_TYPES))
    ]
    tx.execute_many(transaction.build_insert(Event, tuple(event), False), events)
