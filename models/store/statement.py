"""Statements that SQLAlchemy compiles once and the driver then executes directly.

Executing through SQLAlchemy costs several times as much as SQLite itself, and one operation runs about a dozen
statements. Values are converted by SQLAlchemy's processors, with fast paths for timestamps, JSON and booleans.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from functools import cache, lru_cache
from typing import Any, cast

from pydantic_core import from_json, to_json
from sqlalchemy import (
    JSON,
    Boolean,
    ClauseElement,
    ColumnElement,
    Dialect,
    LargeBinary,
    Table,
    UpdateBase,
    and_,
)
from sqlalchemy.sql import visitors
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.types import TypeEngine
from sqlmodel import UTCDateTime

from crewboard.models.tables.base import CACHEABLE_INFO_KEY, EnumColumnType, get_row_type

type Converter = Callable[[Any], Any]


class Statement[R]:
    """A statement whose `bindparam` values are supplied by name.

    Rows are named tuples. `R` is a tuple type, or a table class if the selected columns belong to that table.
    """

    def __init__(self, clause: ClauseElement) -> None:
        self._clause = clause
        self._compiled: dict[str, CompiledStatement] = {}

    def compile_for_dialect(self, dialect: Dialect) -> CompiledStatement:
        if (compiled := self._compiled.get(dialect.name)) is None:
            compiled = self._compiled[dialect.name] = CompiledStatement(self._clause, dialect)
        return compiled


class CompiledStatement:
    def __init__(self, clause: ClauseElement, dialect: Dialect) -> None:
        compiler = cast(SQLCompiler, clause.compile(dialect=dialect))
        required_names = {name for bind, name in compiler.bind_names.items() if bind.required}
        expanded = compiler.construct_expanded_state(dict.fromkeys(required_names))
        # Recent versions of SQLite replan a query on every execution if its limit is a bare parameter.
        self.sql = expanded.statement.replace("LIMIT ?", "LIMIT +?")

        self._argument_template: list[Any] = []
        self._required_parameters: list[tuple[int, str, Converter | None]] = []
        for index, name in enumerate(expanded.positiontup or ()):
            bind = compiler.binds.get(name)
            value = expanded.parameters[name]
            # The parameters that an IN list expands to have a processor, but no `bindparam`.
            convert = expanded.processors.get(name) if bind is None else get_encoder(bind.type, dialect)
            self._argument_template.append(convert(value) if convert and value is not None else value)
            if name in required_names:
                self._required_parameters.append((index, name, convert))

        columns = list(getattr(clause, "exported_columns", ()))
        decoders = (get_decoder(column.type, dialect) for column in columns)
        self._decoders = [(index, convert) for index, convert in enumerate(decoders) if convert]
        self._row_type = get_row_type(tuple(str(column.key) for column in columns))

        tables = _find_referenced_tables(clause)
        self.tables = {table.name for table in tables}
        self.written_table = cast(Table, clause.table).name if isinstance(clause, UpdateBase) else None
        self.is_cacheable = bool(
            tables and not self.written_table and all(CACHEABLE_INFO_KEY in table.info for table in tables)
        )

    def bind_arguments(self, parameters: Mapping[str, Any]) -> list[Any]:
        values = self._argument_template.copy()
        for index, name, convert in self._required_parameters:
            if (value := parameters[name]) is not None:
                values[index] = convert(value) if convert else value
        return values

    def decode_rows(self, raw_rows: Iterable[Sequence[Any]]) -> list[Any]:
        rows = []
        for values in map(list, raw_rows):
            for index, convert in self._decoders:
                if (value := values[index]) is not None:
                    values[index] = convert(value)
            rows.append(tuple.__new__(self._row_type, values))
        return rows


def get_encoder(column_type: TypeEngine[Any], dialect: Dialect) -> Converter | None:
    if isinstance(column_type, UTCDateTime):
        # PostgreSQL also parses it as UTC, which is the session's time zone.
        return _encode_timestamp
    if isinstance(column_type, JSON):
        return _encode_json
    if isinstance(column_type, Boolean):
        return int
    if isinstance(column_type, LargeBinary):
        # SQLAlchemy would wrap the value for psycopg's adapters, but the store sends it in text format.
        return None
    return column_type.dialect_impl(dialect).bind_processor(dialect)


def get_decoder(column_type: TypeEngine[Any], dialect: Dialect) -> Converter | None:
    if isinstance(column_type, UTCDateTime) and dialect.name == "sqlite":
        return _decode_timestamp
    if dialect.name == "postgresql" and not isinstance(column_type, EnumColumnType):
        # psycopg already returns every other type correctly, since the session's time zone is UTC.
        return None
    if isinstance(column_type, JSON):
        return _decode_json
    convert = column_type.dialect_impl(dialect).result_processor(dialect, None)
    # An enum has few values, so the cache stays small.
    return cache(convert) if convert and isinstance(column_type, EnumColumnType) else convert


def as_unindexed_filter(*conditions: ColumnElement[bool]) -> ColumnElement[bool]:
    """Combine `conditions` in a form that cannot use an index.

    PostgreSQL plans a statement once, possibly while the table is empty and all indexes have equal cost.
    """
    return and_(*conditions).is_(True)


def _encode_json(value: Any) -> str:
    return to_json(value).decode()


def _decode_json(stored_value: Any) -> Any:
    if stored_value == "[]":
        return []
    # SQLite stores a bare JSON number as a number.
    return from_json(stored_value) if type(stored_value) is str else stored_value


def _encode_timestamp(timestamp: datetime) -> str:
    if timestamp.tzinfo is None:
        raise ValueError(f"timestamp must be timezone-aware; got {timestamp!r}")
    return _format_utc_timestamp(timestamp.astimezone(UTC))


# Cached because a transaction writes the same timestamp many times.
@lru_cache(16)
def _format_utc_timestamp(utc_timestamp: datetime) -> str:
    return utc_timestamp.isoformat(" ", "microseconds").removesuffix("+00:00")


# Cached because a transaction reads that timestamp back from each row that it changes.
@lru_cache(256)
def _decode_timestamp(text: str) -> datetime:
    return datetime.fromisoformat(text + "Z")


def _find_referenced_tables(clause: ClauseElement) -> set[Table]:
    parts = (getattr(part, "table", part) for part in visitors.iterate(clause))
    return {part for part in parts if isinstance(part, Table)}
