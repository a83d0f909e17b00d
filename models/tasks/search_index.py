"""The search and tag index: one row per word of each task, identical on every database."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from functools import cache
from itertools import batched

from sqlalchemy import BindParameter, Boolean, Integer, bindparam, delete, insert, select

from crewboard.models.core.enums import CLOSED_STATUSES
from crewboard.models.store import Statement, Transaction
from crewboard.models.tables.system import EVENT
from crewboard.models.tables.tasks import SEARCH_WORD, Task

MAX_WORD_LENGTH = 40
# Thai, Lao, Chinese and Japanese are written without spaces, so each of their characters counts as a word.
_UNSPACED_SCRIPT_RANGES = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_WORD_PATTERN = re.compile(rf"[{_UNSPACED_SCRIPT_RANGES}]|[^\W_{_UNSPACED_SCRIPT_RANGES}]+")
_ACCENT_PATTERN = re.compile("[\u0300-\u036f]")

# The maximum number of words in one statement.
_WORD_BATCH_SIZE = 16
_WORD_PARAMETER_NAMES = [f"word{number}" for number in range(_WORD_BATCH_SIZE)]

_INSERT_WORD = Statement[None](
    insert(SEARCH_WORD).values(
        closed=bindparam("is_closed"), word=bindparam("text"), task_id=bindparam("task")
    )
)
_COMMENTS = Statement[tuple[str]](
    select(EVENT.c.text).where(EVENT.c.task_id == bindparam("task"), EVENT.c.type == "task:commented")
)


def extract_words(*texts: str) -> set[str]:
    """Return the words in `texts`, case-folded and without accents."""
    # Deduplicate first: long texts repeat words, and splitting is ten times as fast as the steps below.
    tokens: set[str] = set()
    for text in texts:
        tokens.update(text.split())
    normalized_text = " ".join(tokens).casefold()
    if not normalized_text.isascii():
        normalized_text = unicodedata.normalize(
            "NFC", _ACCENT_PATTERN.sub("", unicodedata.normalize("NFKD", normalized_text))
        )
    return {word[:MAX_WORD_LENGTH] for word in _WORD_PATTERN.findall(normalized_text)}


def format_tag_word(tag: str) -> str:
    return f"#{tag}"


def extract_task_words(task: Task, comments: Iterable[str] = ()) -> set[str]:
    words = extract_words(task.title, task.plan, task.acceptance, *task.tags, *comments)
    return words | {format_tag_word(tag) for tag in task.tags}


def get_indexed_words(tx: Transaction, task: Task) -> set[str]:
    return extract_task_words(task, tx.fetch_column(_COMMENTS, task=task.id))


def reindex_edited_task(tx: Transaction, previous_task: Task, task: Task) -> None:
    old_words, new_words = extract_task_words(previous_task), extract_task_words(task)
    if old_words != new_words:
        comment_words = extract_words(*tx.fetch_column(_COMMENTS, task=task.id))
        reindex_task(tx, task, old_words - comment_words, new_words - comment_words)


def reindex_task(tx: Transaction, task: Task, old_words: set[str], new_words: set[str]) -> None:
    _execute_word_batches(tx, _build_delete_statement, task, old_words - new_words)
    _execute_word_batches(tx, _build_insert_statement, task, new_words - old_words)


def index_new_tasks(tx: Transaction, tasks: Iterable[tuple[Task, set[str]]]) -> None:
    """Index many tasks at once. Rows are inserted in index order, so each index page is visited only once."""
    entries = sorted(
        (task.status in CLOSED_STATUSES, word, task.id) for task, words in tasks for word in words
    )
    if entries:
        tx.execute_many(
            _INSERT_WORD,
            ({"is_closed": closed, "text": word, "task": task_id} for closed, word, task_id in entries),
        )


def reindex_after_transition(tx: Transaction, previous_task: Task, task: Task) -> None:
    """Move the index rows of a task that has just been closed or reopened."""
    if (previous_task.status in CLOSED_STATUSES) != (task.status in CLOSED_STATUSES):
        words = get_indexed_words(tx, task)
        _execute_word_batches(tx, _build_delete_statement, previous_task, words)
        _execute_word_batches(tx, _build_insert_statement, task, words)


def _execute_word_batches(
    tx: Transaction, build_statement: Callable[[int], Statement[None]], task: Task, words: set[str]
) -> None:
    is_closed = task.status in CLOSED_STATUSES
    for batch in batched(sorted(words), _WORD_BATCH_SIZE, strict=False):
        parameters = dict(zip(_WORD_PARAMETER_NAMES, batch, strict=False))
        tx.execute_statement(build_statement(len(batch)), is_closed=is_closed, task=task.id, **parameters)


@cache
def _build_insert_statement(word_count: int) -> Statement[None]:
    entry = {"closed": bindparam("is_closed", type_=Boolean), "task_id": bindparam("task", type_=Integer)}
    return Statement(
        insert(SEARCH_WORD).values([entry | {"word": word} for word in _build_word_parameters(word_count)])
    )


@cache
def _build_delete_statement(word_count: int) -> Statement[None]:
    columns = SEARCH_WORD.c
    task_conditions = columns.closed == bindparam("is_closed"), columns.task_id == bindparam("task")
    return Statement(
        delete(SEARCH_WORD).where(*task_conditions, columns.word.in_(_build_word_parameters(word_count)))
    )


def _build_word_parameters(word_count: int) -> list[BindParameter[str]]:
    return [bindparam(name, type_=SEARCH_WORD.c.word.type) for name in _WORD_PARAMETER_NAMES[:word_count]]
