"""DuckDB's SQL for values and types, with the casts that Arrow and Polars need."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from dagster_malloy_warehouses.inline_rows import InlineRows
from dagster_malloy_warehouses.samples import SAMPLE_ITEMS
from dagster_malloy_warehouses.syntax import RESULT, Syntax
from dagster_malloy_warehouses.widths import digits
from malloy_core.compile.types import Column, Field

if TYPE_CHECKING:
    from duckdb.sqltypes import DuckDBPyType

_CASTS = {
    **dict.fromkeys(("union", "variant", "bit", "bignum"), "VARCHAR"),  # Their internal bytes.
    "uhugeint": "VARCHAR",  # Its upper half becomes negative.
    "time with time zone": "VARCHAR",  # It loses its offset.
    "timestamp_s": "TIMESTAMP",  # Its infinity overflows in Polars.
}
_HASHED_EXACTLY = ("BOOLEAN", "INTEGER", "BIGINT", "DOUBLE", "DATE", "TIMESTAMP")
_DECIMAL_DIGITS = 38


class DuckDBSyntax(Syntax):
    """Compares and samples values exactly, whatever their type or collation."""

    dialect = "duckdb"
    kind = "duckdb"
    case_sensitive = False

    def can_widen(self, stored: Column, new: Column) -> bool:
        return self.extends(new, stored)

    def differs(self, column: Column, left: str, right: str) -> str:
        # A collation may ignore case or accents, and a month equals 30 days.
        if "VARCHAR" in column.type or "INTERVAL" in column.type:
            left, right = hashable(left, column.type), hashable(right, column.type)
        return super().differs(column, left, right)

    def row_checksum(self, columns: tuple[Column, ...]) -> str:
        values = (hashable(self.quote(column.name), column.type) for column in columns)
        # The outer hash mixes the columns' hashes, which DuckDB only multiplies and XORs.
        return f"SUM(hash(hash({', '.join(values)})))"

    def comparable(self, column: Column, value: str) -> str:
        return value

    def beside(self, column: Column, other: Column, value: str) -> str:
        # A UNION of two decimals gives up places, if no one type holds the digits of both.
        own, others = (
            digits(c.type.lower()) if "DECIMAL" in c.type else None for c in (column, other)
        )
        if not (own and others) or sum(map(max, own, others)) <= _DECIMAL_DIGITS:
            return value
        text = self.as_text(column, value)
        return f"RTRIM(RTRIM({text}, '0'), '.')" if own[1] else text

    bitmap_types = ("INTEGER", "BIGINT", "UINTEGER", "UBIGINT")

    def repeats(self, relation: str, columns: Sequence[Column]) -> str:
        if len(columns) > 1 or columns[0].type not in self.bitmap_types:
            return super().repeats(relation, columns)
        # Each group is a bitmap of 64 neighbouring numbers. For serial keys that is ten times
        # faster than a group for each, and for scattered ones no slower.
        key = f"{RESULT}.{self.quote(columns[0].name)}"
        return (
            f"SELECT COUNT(*) AS row_count FROM {relation} AS {RESULT}\nGROUP BY {key} >> 6 "
            f"HAVING bit_count(bit_or(1::UBIGINT << ({key} & 63)::UBIGINT)) < COUNT({key})"
        )

    def shorten(self, column: Column, field: Field | None) -> str:
        if column.type.endswith("[]"):
            return f"{self.quote(column.name)}[:{SAMPLE_ITEMS + 1}]"
        if column.type == "INTERVAL":  # The driver would take a month for 30 days.
            return f"CAST({self.quote(column.name)} AS VARCHAR)"
        if self.family(column) in ("date", "timestamp", "timestamptz"):
            # The driver would give the year 9999 for infinity.
            name, either = self.quote(column.name), f"UNION(moment {column.type}, text VARCHAR)"
            text = f"CAST(CAST({name} AS VARCHAR) AS {either})"
            return f"CASE WHEN isinf({name}) THEN {text} ELSE CAST({name} AS {either}) END"
        return super().shorten(column, field)


class DuckDBRows(InlineRows):
    """DuckDB describes a list or a struct only by its type's name, which its driver can parse."""

    types: ClassVar[Mapping[str, str]] = {
        **{kind: kind.upper() for kind in InlineRows.types},
        "string": "VARCHAR",
        "integer": "BIGINT",
        "float": "DOUBLE",
        "decimal": "DECIMAL({},{})",
        "timestamptz": "TIMESTAMP WITH TIME ZONE",
    }
    single_floats = ("FLOAT",)
    record_type = "STRUCT({})"
    syntax: Any
    """The adapter, whose connection parses types."""

    def expanded(self, column: Column) -> Column:
        if not column.type.endswith("]") and not column.type.startswith("STRUCT"):
            return column
        with self.syntax.calling():
            return described(column.name, self.syntax.connection.sqltype(column.type))

    def record(self, members: dict[str, str]) -> str:
        return f"struct_pack({', '.join(f'{name} := {sql}' for name, sql in members.items())})"


def hashable(value: str, type_: str) -> str:
    """Return a value in a form that `hash` tells from others. As they are, some types collide."""
    # As bytes, since a text is hashed by its collation.
    return value if type_ in _HASHED_EXACTLY else f"encode(CAST({value} AS VARCHAR))"


def described(name: str, type_: DuckDBPyType, lists: Collection[str] = ("list", "array")) -> Column:
    """Return a column with the depth of its lists, and the members of its struct."""
    inner: Any = type_
    depth = 0
    while inner.id in lists:
        inner, depth = inner.children[0][1], depth + 1
    members = inner.children if inner.id == "struct" else ()
    fields = tuple(described(member, each, lists) for member, each in members)
    return Column(name, str(type_), str(inner) if depth and not fields else None, depth, fields)


def exported(syntax: Syntax, value: str, type_: DuckDBPyType) -> str:
    """Return the SQL that fetches a value, which is that value's own SQL if it needs no cast."""
    return _mapped(syntax, value, type_, _exported_scalar)


def with_floats(
    syntax: Syntax, value: str, type_: DuckDBPyType, change: Callable[[str], str]
) -> str:
    """Return a value with each float in it changed, however deep in lists and structs."""
    return _mapped(
        syntax, value, type_, lambda v, t: change(v) if t.id in ("float", "double") else v
    )


def _exported_scalar(value: str, type_: DuckDBPyType) -> str:
    if type_.id == "interval":  # Arrow has the hours as nanoseconds, which wrap after 292 years.
        days = f"CAST(hour({value}) // 24 AS INTEGER)"
        return f"({value} - to_hours(24::BIGINT * {days}) + to_days({days}))"
    return f"CAST({value} AS {_CASTS[type_.id]})" if type_.id in _CASTS else value


def _mapped(
    syntax: Syntax,
    value: str,
    type_: DuckDBPyType,
    scalar: Callable[[str, DuckDBPyType], str],
    depth: int = 0,
) -> str:
    if type_.id not in ("list", "array", "map", "struct", "tuple"):
        return scalar(value, type_)
    members = [(name, t) for name, t in type_.children if isinstance(t, type(type_))]
    if not all(name for name, _ in members):  # A tuple, whose members Polars cannot tell apart.
        return f"CAST({value} AS VARCHAR)"
    item = f"_item_{depth}"
    record = item if type_.id == "map" else value
    old = [
        item if type_.id in ("list", "array") else f"({record}).{syntax.quote(name)}"
        for name, _ in members
    ]
    new = [
        _mapped(syntax, each, t, scalar, depth + 1)
        for each, (_, t) in zip(old, members, strict=True)
    ]
    if new == old:
        return value
    if type_.id in ("list", "array"):
        return f"list_transform({value}, lambda {item}: {new[0]})"
    listed = ", ".join(
        f"{syntax.quote(name)} := {each}" for (name, _), each in zip(members, new, strict=True)
    )
    if type_.id == "map":
        entries = f"list_transform(map_entries({value}), lambda {item}: struct_pack({listed}))"
        return f"map_from_entries({entries})"
    return f"CASE WHEN {value} IS NOT NULL THEN struct_pack({listed}) END"
