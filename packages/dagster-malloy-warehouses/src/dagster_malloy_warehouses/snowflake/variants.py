"""Finds the shape of Snowflake's semi-structured columns, which only their data can tell."""

from __future__ import annotations

import re
from collections.abc import Iterable

from msgspec import Struct, field
from msgspec.structs import replace

from dagster_malloy_warehouses.adapter import Adapter
from dagster_malloy_warehouses.snowflake.syntax import SEMI_STRUCTURED
from malloy_core.compile.types import Column

_SAMPLE_ROWS = 100_000
_STEP = re.compile(r"(\[\*\])|\['(.*?)'\](?=[.\[]|\Z)|\.?([^.\[]+)", re.DOTALL)
_NUMBERS = {"INTEGER", "DECIMAL", "DOUBLE"}
# Malloy casts the numbers in an array to DOUBLE, which would round an id of more than 53 bits.
# So a member that holds such an integer is read as text.
_TYPE = (
    "IFF(TYPEOF(value) = 'INTEGER' AND REGEXP_COUNT(path, '[[][0-9]') > 0"
    f" AND ABS(AS_DOUBLE(value)) >= {2**53}, 'BIGINT', TYPEOF(value))"
)


class _Shape(Struct):
    types: set[str] = field(default_factory=set)
    members: dict[str | None, _Shape] = field(default_factory=dict)
    """By name. An array's elements are under None."""


def shaped(adapter: Adapter, relation: str, columns: tuple[Column, ...]) -> tuple[Column, ...]:
    """Return the columns, with the records, arrays and scalars that a sample of each holds."""
    pairs = ", ".join(
        f"'c{index}', CAST({adapter.quote(column.name)} AS VARIANT)"
        for index, column in enumerate(columns)
        if column.type in SEMI_STRUCTURED
    )
    if not pairs:
        return columns
    sample = f"SELECT OBJECT_CONSTRUCT({pairs}) AS o FROM {relation} LIMIT {_SAMPLE_ROWS}"
    found = adapter.execute(
        r"SELECT DISTINCT REGEXP_REPLACE(path, '\\[[0-9]+\\]', '[*]'),"
        f" {_TYPE}\nFROM ({sample}), TABLE(FLATTEN(INPUT => o, RECURSIVE => TRUE))"
    )
    return with_shapes(columns, found)


def with_shapes(
    columns: tuple[Column, ...], found: Iterable[tuple[str, str | None]]
) -> tuple[Column, ...]:
    """Return the columns, given each path in them and the TYPEOF of a value there."""
    root = _Shape()
    for path, type in found:
        if type in (None, "NULL_VALUE"):
            continue
        shape = root
        for element, quoted, plain in _STEP.findall(path):
            name = None if element else plain or re.sub(r"[\\']'", "'", quoted)
            shape = shape.members.setdefault(name, _Shape())
        shape.types.add(str(type))
    return tuple(
        _described(column, root.members.get(f"c{index}", _Shape({column.type})))
        if column.type in SEMI_STRUCTURED
        else column
        for index, column in enumerate(columns)
    )


def _described(column: Column, shape: _Shape) -> Column:
    if shape.types == {"ARRAY"}:
        deeper = replace(column, dimensions=column.dimensions + 1)
        return _described(deeper, shape.members.get(None, _Shape()))
    if shape.types == {"OBJECT"} and shape.members:
        members = sorted((str(name), member) for name, member in shape.members.items())
        fields = tuple(_described(Column(name, "VARIANT"), member) for name, member in members)
        return replace(column, fields=fields)
    if "BIGINT" in shape.types:
        return replace(column, scalar="varchar")
    if shape.types and shape.types <= _NUMBERS:
        return replace(column, scalar="integer" if shape.types == {"INTEGER"} else "double")
    # Values of several types stay opaque, as do objects that are always empty.
    opaque = len(shape.types) != 1 or shape.types == {"OBJECT"}
    return replace(column, scalar="variant" if opaque else min(shape.types).lower())
