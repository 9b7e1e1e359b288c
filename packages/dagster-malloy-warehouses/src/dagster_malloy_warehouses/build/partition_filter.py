"""The conditions that select the rows of some partitions."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime, timedelta, timezone

from msgspec import Struct

from dagster_malloy_warehouses.adapter import Adapter
from dagster_malloy_warehouses.syntax import RESULT, Syntax, select_from, subquery
from malloy_core.compile.givens import is_date
from malloy_core.compile.types import Column, CompiledQuery
from malloy_core.errors import DatabaseError

_SHORTEST_DAY = timedelta(hours=22)
# One spelling for each number, or the keys "7" and "07" would own the same rows.
_INTEGER = re.compile(r"0|-?[1-9][0-9]*")


@dataclass(frozen=True)
class Window:
    """Rows whose date or timestamp is in [start, end). Both ends are in the partitions' zone."""

    column: str
    start: datetime
    end: datetime
    local: bool = False
    """The timestamp column holds the wall-clock time of the partitions' zone, not UTC."""


class Keys(Struct, frozen=True):
    """Rows whose value is one of these partition keys."""

    column: str
    values: tuple[str, ...]


Partition = tuple[Window | Keys, ...]
"""Rows that meet every condition: one for each dimension of the partitions."""


@dataclass(frozen=True)
class PartitionFilter:
    """The rows of a result that are in any of some partitions."""

    partitions: tuple[Partition, ...]
    strict: bool = False
    """The query filters itself to these partitions, so a row outside them is an error."""


def filtered(
    adapter: Adapter, query: CompiledQuery, partition_filter: PartitionFilter
) -> CompiledQuery:
    """Return the typed query with only the partitions' rows. Runs `verify`, which may raise."""
    query = adapter.select(query)
    columns = adapter.result_columns(query.sql)
    rows = subquery(candidates(adapter, query.sql, partition_filter, columns))
    verify(adapter, rows, partition_filter, columns)
    inside = predicate(adapter, partition_filter.partitions, columns)
    return adapter.wrapped(query, "*", f"\nWHERE {inside}")


def predicate(
    syntax: Syntax, partitions: tuple[Partition, ...], columns: tuple[Column, ...]
) -> str:
    """Return the condition that holds for the rows in any of the partitions."""

    def condition(part: Window | Keys) -> str:
        if not (column := syntax.column_in(columns, part.column)):
            raise DatabaseError(
                f'The partition column "{part.column}" is not in the result. Set partition_by to '
                f"one of: {', '.join(column.name for column in columns)}."
            )
        if isinstance(part, Window):
            return _window(syntax, part, column)
        return _keys(syntax, part, column)

    terms = [" AND ".join(map(condition, partition)) or "TRUE" for partition in merged(partitions)]
    if len(terms) > 1:
        return "(" + " OR ".join(f"({term})" for term in terms) + ")"
    return f"({terms[0]})" if terms else "FALSE"


def partition_columns(partition_filter: PartitionFilter) -> list[str]:
    """Return the names of the columns that the partitions are selected by."""
    return list(
        dict.fromkeys(
            part.column for partition in partition_filter.partitions for part in partition
        )
    )


def candidates(
    syntax: Syntax, sql: str, partition_filter: PartitionFilter, columns: tuple[Column, ...]
) -> str:
    """Return a SELECT of the partitions' rows, and of those that `verify` must get to see."""
    inside = predicate(syntax, partition_filter.partitions, columns)
    if partition_filter.strict:
        return sql
    kept = " OR ".join([inside, *_null_tests(syntax, partition_filter)])
    return f"{select_from(sql)}\nWHERE {kept}"


def verify(
    adapter: Adapter, rows: str, partition_filter: PartitionFilter, columns: tuple[Column, ...]
) -> int:
    """Count the `candidates` in the relation `rows`, and raise if any is not in the partitions."""
    tests = [
        f"NOT {predicate(adapter, partition_filter.partitions, columns)}",
        *_null_tests(adapter, partition_filter),
    ]
    counts = ", ".join(f"COUNT(CASE WHEN {test} THEN 1 END)" for test in tests)
    sql = f"SELECT COUNT(*), {counts} FROM {rows} AS {RESULT}"
    [(total, outside, *nulls)] = adapter.execute(sql)
    for name, count in zip(partition_columns(partition_filter), nulls, strict=True):
        if count:
            raise DatabaseError(
                f'The partition column "{name}" is null in {count} of the rows, which no partition '
                f"would hold. Give them a value with `??`, or add `where: {name} is not null`."
            )
    if outside:
        raise DatabaseError(
            f"The query filters on the partition's givens, yet {outside} of its rows lie outside "
            "the partition, so it may produce partial aggregates. Filter and group on the same "
            "column, in the time zone of the partitions, or remove the filter."
        )
    return int(total)


def _null_tests(syntax: Syntax, partition_filter: PartitionFilter) -> list[str]:
    return [f"{syntax.quote(name)} IS NULL" for name in partition_columns(partition_filter)]


def _window(syntax: Syntax, window: Window, column: Column) -> str:
    family = syntax.family(column)
    if family == "date":
        if window.end - window.start < _SHORTEST_DAY:
            raise DatabaseError(
                f'The partition column "{column.name}" is a date, which cannot be divided among '
                "partitions shorter than a day. Partition by a timestamp, or use daily partitions."
            )
        ends = [f"DATE '{end.date()}'" for end in (window.start, window.end)]
    elif family in ("timestamp", "timestamptz"):
        offset = "+00:00" if family == "timestamptz" else ""
        bounds = (
            e if window.local else e.astimezone(timezone.utc) for e in (window.start, window.end)
        )
        type_ = column.scalar or column.type
        ends = [f"CAST('{end.replace(tzinfo=None)}{offset}' AS {type_})" for end in bounds]
    else:
        raise DatabaseError(
            f'Time partitions need a date or a timestamp, and "{column.name}" is {column.type}. '
            "Cast it, or set partition_by to another column."
        )
    name = syntax.quote(column.name)
    return f"{name} >= {ends[0]} AND {name} < {ends[1]}"


def _keys(syntax: Syntax, keys: Keys, column: Column) -> str:
    name, family = syntax.quote(column.name), syntax.family(column)
    if family in ("timestamp", "timestamptz"):
        raise DatabaseError(
            f'The partition column "{column.name}" is a timestamp, which keys cannot be matched '
            "with. Use time partitions, or cast it to a date or a string."
        )
    if family is None:  # Such as an enum or a UUID.
        name = f"CAST({name} AS {syntax.text_type})"
    values = ", ".join(_value(syntax, key, column) for key in keys.values)
    return f"{name} IN ({values})" if values else "FALSE"


def _value(syntax: Syntax, key: str, column: Column) -> str:
    match syntax.family(column):
        case "number":
            if _INTEGER.fullmatch(key):
                return key
            form = "whole numbers without leading zeros"
        case "boolean":
            if key.lower() in ("true", "false"):
                return key.upper()
            form = "true and false"
        case "date":
            if is_date(key):
                return f"DATE '{key}'"
            form = "dates such as 2024-01-31"
        case _:
            return syntax.literal(key)
    raise DatabaseError(
        f'The partition key {key!r} is not a value of "{column.name}", which is {column.type}. '
        f"Use {form} as keys, or cast the column to a string."
    )


def merged(partitions: tuple[Partition, ...]) -> list[Partition]:
    """Join partitions that differ in one dimension only, to keep a long range's SQL short."""
    cells = [tuple(map(_comparable, partition)) for partition in partitions]
    for index in range(min(map(len, partitions), default=0)):
        groups: dict[tuple[Partition, str, Partition], list[Window | Keys]] = {}
        for partition in cells:
            before, part, after = partition[:index], partition[index], partition[index + 1 :]
            groups.setdefault((before, part.column, after), []).append(part)
        cells = [
            (*before, part, *after)
            for (before, column, after), parts in groups.items()
            for part in _joined(column, parts)
        ]
    return cells


def _comparable(part: Window | Keys) -> Window | Keys:
    """Fix a window's offsets: within a zone, Python takes a repeated hour for the same one."""
    if isinstance(part, Keys):
        return part
    start, end = (
        end.replace(tzinfo=timezone(end.utcoffset() or timedelta()))
        for end in (part.start, part.end)
    )
    return replace(part, start=start, end=end)


def _joined(column: str, parts: list[Window | Keys]) -> Iterable[Window | Keys]:
    windows: list[Window] = []
    for window in sorted((p for p in parts if isinstance(p, Window)), key=lambda w: w.start):
        if windows and window.start <= windows[-1].end:
            end = max(window.end, windows[-1].end)
            windows[-1] = replace(windows[-1], end=end)
        else:
            windows.append(window)
    keys = [part for part in parts if isinstance(part, Keys)]
    values = tuple(sorted({value for part in keys for value in part.values}))
    return [*windows, Keys(column, values)] if keys else windows
