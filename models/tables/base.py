"""The base class of tables, and column and index factories for both SQLite and PostgreSQL.

A table class declares a schema, and is never instantiated. Its rows are named tuples with the same field names, which
cost a fraction of a SQLModel instance to build. The class also annotates those rows, so mypy sees it as what they
are: an immutable tuple, which `copy.replace` can copy and which has none of pydantic's methods.
"""

from collections import namedtuple
from enum import StrEnum
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, dataclass_transform

from sqlalchemy import JSON, BigInteger, Dialect, Index, Integer, SmallInteger, String, Table, text
from sqlalchemy.types import TypeDecorator
from sqlmodel import Field, SQLModel

if TYPE_CHECKING:
    from pydantic.fields import FieldInfo

    @dataclass_transform(frozen_default=True, kw_only_default=True)
    class TableRow(tuple[Any, ...]):
        __tablename__: ClassVar[str]
        model_fields: ClassVar[dict[str, FieldInfo]]

        def __init_subclass__(cls, *, table: bool) -> None: ...

        def _asdict(self) -> dict[str, Any]: ...

else:
    TableRow = SQLModel

# Without this, SQLite reuses the highest id after its row is deleted.
NEVER_REUSE_IDS = {"sqlite_autoincrement": True}
# For a table that most write transactions read and few change. Transactions in one batch share cached reads of it.
CACHEABLE_INFO_KEY = "cacheable"
CACHEABLE_TABLE = {"info": {CACHEABLE_INFO_KEY: True}}


class EnumColumnType(TypeDecorator[StrEnum]):
    def __init__(self, enum_type: type[StrEnum]) -> None:
        super().__init__()
        self.enum_type = enum_type


class _TextEnum(EnumColumnType):
    """An enum stored as its string value, so that a new member needs no migration."""

    impl = String
    cache_ok = True

    def process_result_value(self, value: str | None, dialect: Dialect) -> StrEnum | None:
        return None if value is None else self.enum_type(value)


class _OrdinalEnum(EnumColumnType):
    """An enum stored as its index, so that it sorts in declaration order."""

    impl = SmallInteger
    cache_ok = True

    def __init__(self, enum_type: type[StrEnum]) -> None:
        super().__init__(enum_type)
        self._members = tuple(enum_type)

    def process_bind_param(self, value: StrEnum | None, dialect: Dialect) -> int | None:
        return None if value is None else self._members.index(value)

    def process_result_value(self, value: int | None, dialect: Dialect) -> StrEnum | None:
        return None if value is None else self._members[value]


def get_table(model: type[TableRow]) -> Table:
    return SQLModel.metadata.tables[model.__tablename__]


def get_column_defaults(model: type[TableRow]) -> dict[str, Any]:
    return {name: field.default for name, field in model.model_fields.items() if not field.is_required()}


def build_row[M: TableRow](model: type[M], /, **columns: Any) -> M:
    """Return a row of `model` that is not stored. An omitted column has its default, or else None."""
    values = dict.fromkeys(model.model_fields) | get_column_defaults(model) | columns
    row: M = get_row_type(tuple(model.model_fields))(**values)
    return row


@cache
def get_row_type(column_names: tuple[str, ...]) -> Any:
    """Return the named tuple class for `column_names`. A name that is not an identifier becomes positional."""
    return namedtuple("Row", column_names, rename=True)


def _make_column(column_type: Any, **options: Any) -> Any:
    return Field(sa_type=column_type, **options)


def make_enum_column(enum_type: type[StrEnum], **options: Any) -> Any:
    return _make_column(_TextEnum(enum_type), **options)


def make_ordinal_column(enum_type: type[StrEnum], **options: Any) -> Any:
    return _make_column(_OrdinalEnum(enum_type), **options)


def make_json_column(**options: Any) -> Any:
    return _make_column(JSON(none_as_null=True), **options)


def make_bigint_column(**options: Any) -> Any:
    """Return a 64-bit integer column. Telegram's ids overflow PostgreSQL's INTEGER."""
    return _make_column(BigInteger().with_variant(Integer(), "sqlite"), **options)


def make_c_collated_column(**options: Any) -> Any:
    """Return a text column that sorts by code point, regardless of the database's locale."""
    return _make_column(String().with_variant(String(collation="C"), "postgresql"), **options)


def make_partial_index(name: str, condition: str, *columns: str, unique: bool = False) -> Index:
    # Migrations create the index, with the same condition on both databases. Passing `postgresql_where` here would
    # only load SQLAlchemy's PostgreSQL dialect into a bot that uses SQLite.
    return Index(name, *columns, unique=unique, sqlite_where=text(condition))
