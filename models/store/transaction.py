"""A transaction on the store.

It executes declared statements, and builds simple ones from keyword arguments, once for each table and set of columns.
The transactions that commit in one batch share a cache of query results.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from datetime import datetime
from functools import cache
from typing import Any

from sqlalchemy import ColumnElement, Dialect, Table, bindparam, delete, insert, literal, select, update
from sqlalchemy.engine.interfaces import DBAPICursor

from crewboard.models.settings import Settings
from crewboard.models.store.statement import CompiledStatement, Statement
from crewboard.models.tables.base import TableRow, get_column_defaults, get_table

type RowFetcher = Callable[[CompiledStatement, Mapping[str, Any]], list[Any]]

type ColumnNames = tuple[str, ...]
# In an update, this prefix distinguishes a column's match value from its new value.
_WHERE_PARAMETER_PREFIX = "where_"


class QueryCache:
    """Query results, each valid until one of its tables is written or any transaction is rolled back.

    Cascades and textual statements do not name the tables that they write, so those tables must never be cacheable.
    """

    def __init__(self) -> None:
        self._results: dict[CompiledStatement, dict[Hashable, list[Any]]] = {}
        self._queries_by_table: defaultdict[str, set[CompiledStatement]] = defaultdict(set)

    def get_or_fetch(
        self, query: CompiledStatement, values: Mapping[str, Any], fetch_rows: RowFetcher
    ) -> list[Any]:
        """Return a copy of the cached result of `query` for `values`. On a miss, call `fetch_rows` first."""
        results = self._results.setdefault(query, {})
        key = tuple(values.items())
        if key not in results:
            results[key] = fetch_rows(query, values)
            for table in query.tables:
                self._queries_by_table[table].add(query)
        return results[key].copy()

    def invalidate_table(self, table: str) -> None:
        for query in self._queries_by_table.pop(table, ()):
            self._results.pop(query, None)

    def clear_entries(self) -> None:
        self._results.clear()


class Transaction:
    """A transaction, with the timestamp `now` and the `settings` that apply throughout it.

    Write transactions are serialized, so what one has read remains valid until it ends.
    """

    __slots__ = ("_cursor", "_dialect", "_query_cache", "first_ids", "now", "settings", "topics")

    def __init__(
        self,
        cursor: DBAPICursor,
        dialect: Dialect,
        now: datetime,
        settings: Settings,
        query_cache: QueryCache | None = None,
    ) -> None:
        self._query_cache = query_cache or QueryCache()
        self._cursor = cursor
        self._dialect = dialect
        self.now = now
        self.settings = settings
        self.topics: set[str] = set()
        # For each table, the first id that `insert_row_returning` allocated.
        self.first_ids: dict[str, int] = {}

    def notify_topics(self, *topics: str) -> None:
        """Notify the subscribers of `topics` after this transaction commits."""
        self.topics.update(topics)

    def fetch_rows[R](self, statement: Statement[R], /, **values: Any) -> list[R]:
        return self._fetch_with_cache(statement, values)

    def fetch_first[R](self, statement: Statement[R], /, **values: Any) -> R | None:
        rows = self._fetch_with_cache(statement, values)
        return rows[0] if rows else None

    def fetch_column(self, statement: Statement[Any], /, **values: Any) -> list[Any]:
        return [row[0] for row in self.fetch_rows(statement, **values)]

    def fetch_scalar(self, statement: Statement[Any], /, **values: Any) -> Any:
        row = self.fetch_first(statement, **values)
        return None if row is None else row[0]

    def execute_statement_returning(self, statement: Statement[Any], /, **values: Any) -> int:
        """Execute a statement that produces no rows, and return the number of rows that it changed."""
        self._execute_compiled(statement.compile_for_dialect(self._dialect), values)
        return self._cursor.rowcount

    def execute_statement(self, statement: Statement[Any], /, **values: Any) -> None:
        """Execute a statement without reading its row count, which would need a round trip to a server."""
        self._execute_compiled(statement.compile_for_dialect(self._dialect), values)

    def execute_many(self, statement: Statement[Any], rows: Iterable[Mapping[str, Any]]) -> None:
        compiled = statement.compile_for_dialect(self._dialect)
        if compiled.written_table:
            self._query_cache.invalidate_table(compiled.written_table)
        self._cursor.executemany(compiled.sql, [compiled.bind_arguments(row) for row in rows])

    def find_rows[M: TableRow](self, model: type[M], /, **match: Any) -> list[M]:
        """Return the rows whose columns equal `match`, in primary key order. None matches no row."""
        return self._fetch_with_cache(build_select(model, tuple(match)), match)

    def get_row[M: TableRow](self, model: type[M], /, **match: Any) -> M | None:
        rows: list[M] = self._fetch_with_cache(build_select(model, tuple(match)), match)
        return rows[0] if rows else None

    def insert_row_returning[M: TableRow](self, model: type[M], /, **values: Any) -> M:
        rows: list[M] = self._fetch_with_cache(build_insert(model, tuple(values), returning=True), values)
        if "id" not in values and (allocated_id := getattr(rows[0], "id", None)):
            self.first_ids.setdefault(model.__tablename__, allocated_id)
        return rows[0]

    def insert_row(self, model: type[TableRow], /, **values: Any) -> None:
        """Insert a row without returning it."""
        statement = build_insert(model, tuple(values), returning=False)
        self._execute_compiled(statement.compile_for_dialect(self._dialect), values)

    def update_rows_returning[M: TableRow](
        self, model: type[M], match: Mapping[str, Any], /, **changes: Any
    ) -> list[M]:
        """Apply `changes` to the rows that equal `match`, and return the updated rows."""
        statement = build_update(model, tuple(match), tuple(changes), returning=True)
        return self._fetch_with_cache(statement, _add_match_parameters(changes, match))

    def update_rows(self, model: type[TableRow], match: Mapping[str, Any], /, **changes: Any) -> None:
        """Apply `changes` to the rows that equal `match`, without returning them."""
        statement = build_update(model, tuple(match), tuple(changes), returning=False)
        values = _add_match_parameters(changes, match)
        self._execute_compiled(statement.compile_for_dialect(self._dialect), values)

    def delete_rows(self, model: type[TableRow], /, **match: Any) -> int:
        return self.execute_statement_returning(build_delete(model, tuple(match)), **match)

    def _execute_compiled(self, compiled: CompiledStatement, values: Mapping[str, Any]) -> None:
        if compiled.written_table:
            self._query_cache.invalidate_table(compiled.written_table)
        self._cursor.execute(compiled.sql, compiled.bind_arguments(values))

    def _fetch_with_cache[R](self, statement: Statement[R], values: Mapping[str, Any]) -> list[R]:
        compiled = statement.compile_for_dialect(self._dialect)
        if compiled.is_cacheable:
            return self._query_cache.get_or_fetch(compiled, values, self._fetch_from_database)
        return self._fetch_from_database(compiled, values)

    def _fetch_from_database(self, compiled: CompiledStatement, values: Mapping[str, Any]) -> list[Any]:
        self._execute_compiled(compiled, values)
        return compiled.decode_rows(self._cursor.fetchall())


@cache
def build_select(model: type[TableRow], match: ColumnNames) -> Statement[Any]:
    table = get_table(model)
    return Statement(select(table).where(*_build_conditions(table, match)).order_by(*table.primary_key))


@cache
def build_insert(model: type[TableRow], columns: ColumnNames, returning: bool) -> Statement[Any]:
    table = get_table(model)
    default_values = {
        name: literal(value, table.c[name].type)
        for name, value in get_column_defaults(model).items()
        if value is not None
    }
    clause = insert(table).values(default_values | _build_bind_parameters(table, columns)).inline()
    return Statement(clause.returning(table) if returning else clause)


@cache
def build_update(
    model: type[TableRow], match: ColumnNames, columns: ColumnNames, returning: bool
) -> Statement[Any]:
    table = get_table(model)
    clause = (
        update(table)
        .where(*_build_conditions(table, match, _WHERE_PARAMETER_PREFIX))
        .values(_build_bind_parameters(table, columns))
    )
    return Statement(clause.returning(table) if returning else clause)


@cache
def build_delete(model: type[TableRow], match: ColumnNames) -> Statement[Any]:
    table = get_table(model)
    return Statement(delete(table).where(*_build_conditions(table, match)))


def _add_match_parameters(changes: dict[str, Any], match: Mapping[str, Any]) -> dict[str, Any]:
    """Add `match` to `changes` in place, and return it as the parameters for `build_update`."""
    for name, value in match.items():
        changes[_WHERE_PARAMETER_PREFIX + name] = value
    return changes


def _build_conditions(table: Table, columns: ColumnNames, prefix: str = "") -> list[ColumnElement[bool]]:
    return [table.c[name] == bindparam(prefix + name) for name in columns]


def _build_bind_parameters(table: Table, columns: ColumnNames) -> dict[str, Any]:
    return {name: bindparam(name, type_=table.c[name].type) for name in columns}
