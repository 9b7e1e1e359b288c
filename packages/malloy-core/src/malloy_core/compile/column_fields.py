"""A database's columns as fields, for results that Malloy never sees."""

import re
from collections.abc import Iterator
from functools import lru_cache

from msgspec.structs import replace

from malloy_core.compile.types import Column, Field

_TYPES = {
    "string": r"(n?(var)?char(acter)?( varying)?|bpchar|text|string|name|citext)",
    "boolean": r"bool(ean)?",
    "date": r"date",
    "timestamptz": r"timestamp(tz|_tz|_ltz| with time zone)",
    "timestamp": r"timestamp(_ntz|_[mn]?s| without time zone)?|datetime",
    "json": r"jsonb?",
    "integer": r"u?(tiny|small)int|integer|int[24]?",
    "bigint": r"u?(big|huge)int|uinteger|int8|int64",
    "decimal": r"(big)?(decimal|numeric)|number",
    "float": r"real|float(4|8|64)?|double( precision)?",
}
_NUMBERS = ("integer", "bigint", "decimal", "float")
_SIZE = re.compile(r" ?\(\d+(?:, ?(\d+))?\)")
_LISTS = re.compile(r"(\[\d*\])*$")
_TOKEN = re.compile(r"\"(?:[^\"]|\"\")*\"|'(?:[^']|'')*'|.", re.DOTALL)
_MEMBER = re.compile(r'\s*(?:"((?:[^"]|"")*)"|(\w+)) (.*)', re.DOTALL)
_SAMPLED = ("VARIANT", "OBJECT", "ARRAY")
"""On Snowflake, all else that is known of these comes from a sample of their values."""


@lru_cache(4096)
def field_of(column: Column) -> Field:
    """Return the field that holds a column's values as they are."""
    field = Field(column.name, "sql native", database_type=column.type, is_column=True)
    if column.type in _SAMPLED:
        return field
    scalar, dimensions, members = column.type, column.dimensions, column.fields
    if dimensions:
        scalar = column.scalar or scalar
    elif not members and (lists := _LISTS.search(scalar)):  # DuckDB gives only the type's text.
        scalar, dimensions = scalar[: lists.start()], lists[0].count("[")
        members = tuple(_members(scalar[7:-1])) if scalar.startswith("STRUCT(") else ()
    field = replace(field, dimensions=dimensions)
    if members:
        return replace(field, type="record", fields=tuple(map(field_of, members)))
    names = (_SIZE.sub("", each).lower() for each in (scalar, column.scalar or ""))
    kinds = (kind for name in names for kind, form in _TYPES.items() if re.fullmatch(form, name))
    if (kind := next(kinds, field.type)) not in _NUMBERS:
        return replace(field, type=kind)
    size = _SIZE.search(column.type) if kind == "decimal" else None
    scale = int(size[1] or 0) if size else None
    return replace(field, type="number", number_type=kind, scale=scale)


def _members(listed: str) -> Iterator[Column]:
    """Split what stands between the parentheses of DuckDB's STRUCT."""
    depth = start = 0
    for token in _TOKEN.finditer(f"{listed},"):
        depth += {"(": 1, ")": -1}.get(token[0], 0)
        if token[0] == "," and not depth:
            if member := _MEMBER.fullmatch(listed[start : token.start()]):
                yield Column(member[2] or member[1].replace('""', '"'), member[3])
            start = token.end()
