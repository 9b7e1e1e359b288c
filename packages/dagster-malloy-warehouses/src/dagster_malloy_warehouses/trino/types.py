"""Trino's types, as its protocol describes them, and the SQL that converts values between them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from dagster_malloy_warehouses.syntax import quoted
from malloy_core.compile.types import Column

_UNBOUNDED = 2**31 - 1
_STORED_AS = {
    **dict.fromkeys(("tinyint", "smallint"), "integer"),
    **dict.fromkeys(("char", "varchar", "json", "unknown"), "varchar"),
}
ZONED = "timestamp with time zone"


class Type(Struct, frozen=True):
    """A type. The parts of an array are its elements, and those of a map its keys and values."""

    name: str
    numbers: tuple[int, ...] = ()
    parts: tuple[Type, ...] = ()
    label: str = ""
    """Its name as a member of a row, or as a column."""

    @property
    def sql(self) -> str:
        """The type as a CAST takes it."""
        inner = [*map(str, self.numbers)] + [
            f"{quoted(part.label)} {part.sql}" if part.label else part.sql for part in self.parts
        ]
        first, space, rest = self.name.partition(" ")
        return f"{first}({', '.join(inner)}){space}{rest}" if inner else self.name


Conversion = Callable[[str, Type], tuple[str, Type]]
"""Takes the SQL and the type of a single value, and returns those of the converted value."""


def parse(signature: Mapping[str, Any], label: str = "") -> Type:
    """Return the type that a `typeSignature` of the protocol describes."""
    numbers, parts = [], []
    for argument in signature["arguments"]:
        value = argument["value"]
        if isinstance(value, int):
            numbers += [value] * (value != _UNBOUNDED)
        elif "typeSignature" in value:
            name = (value.get("fieldName") or {}).get("name", "")
            parts.append(parse(value["typeSignature"], name))
        else:
            parts.append(parse(value))
    return Type(signature["rawType"], tuple(numbers), tuple(parts), label)


def column(type_: Type) -> Column:
    """Return a column, or a row's member, as Malloy needs it."""
    inner, dimensions = type_, 0
    while inner.name == "array":
        inner, dimensions = inner.parts[0], dimensions + 1
    if inner.name == "row" and all(part.label for part in inner.parts):
        return Column(type_.label, type_.sql, None, dimensions, tuple(map(column, inner.parts)))
    return Column(type_.label, type_.sql, inner.sql if dimensions else None, dimensions)


def of_column(column: Column) -> Type:
    """Return a column's type as arrays and rows of single values. A map counts as one value."""
    if column.fields:
        type_ = Type("row", parts=tuple(map(of_column, column.fields)))
    else:
        type_ = Type(column.scalar or column.type)
    for _ in range(column.dimensions):
        type_ = Type("array", parts=(type_,))
    return replace(type_, label=column.name)


def evolves(stored: Column, wider: Column) -> bool:
    """Tell whether Iceberg can change a column in place. Trino matches a row's members by place."""
    if stored.type == wider.type or stored.dimensions:
        return stored.type == wider.type
    if stored.fields:
        pairs = zip(stored.fields, wider.fields, strict=False)
        return all(old.name == new.name and evolves(old, new) for old, new in pairs)
    if stored.type.startswith("decimal"):
        return stored.type.partition(",")[2] == wider.type.partition(",")[2]
    return (stored.type, wider.type) in (("integer", "bigint"), ("real", "double"))


def as_text(sql: str, type_: Type) -> tuple[str, Type]:
    """Convert a value of `of_column` to a text that no other value has."""
    if type_.name == "varbinary":
        sql = f"to_hex({sql})"
    elif type_.name.startswith(("json", "map(", "row(")):
        sql = f"json_format(CAST({sql} AS json))"
    else:
        sql = f"CAST({sql} AS varchar)"
    return sql, Type("varchar")


def for_iceberg(sql: str, type_: Type) -> tuple[str, Type]:
    """Convert a value to the nearest type that Iceberg has."""
    if type_.name in ("time", "timestamp", ZONED):
        stored = Type(type_.name, (6,))
        if type_.numbers > stored.numbers:
            # A cast rounds, and a row whose time is rounded up lies before its own watermark.
            text = f"CAST({in_utc(sql, type_)[0]} AS varchar)"
            sql = rf"regexp_replace({text}, '(\.\d{{6}})\d+', '$1')"
    elif type_.name in _STORED_AS:
        stored = Type(_STORED_AS[type_.name])
    else:
        return sql, type_
    if type_.name == "json":  # A cast takes only a JSON string or number.
        return f"json_format({sql})", stored
    if type_.name == "char":  # Its padding would count in a comparison of varchars.
        return f"rtrim(CAST({sql} AS varchar), ' ')", stored
    return (sql if stored.sql == type_.sql else f"CAST({sql} AS {stored.sql})"), stored


def in_utc(sql: str, type_: Type) -> tuple[str, Type]:
    """Move an instant to UTC. Trino sends its zone's name, which is ambiguous as clocks go back."""
    return (f"at_timezone({sql}, 'UTC')" if type_.name == ZONED else sql), type_


def converted(sql: str, type_: Type, convert: Conversion, depth: int = 0) -> tuple[str, Type]:
    """Convert each single value in a value, at any depth. Unchanged SQL means no conversion."""
    if not type_.parts:
        sql, new = convert(sql, type_)
        return sql, replace(new, label=type_.label)
    names = [f"_part_{depth}_{index}" for index in range(len(type_.parts))]
    if type_.name == "row":
        names = [f"{sql}[{index + 1}]" for index in range(len(names))]
    pairs = zip(names, type_.parts, strict=True)
    values, parts = zip(*(converted(*pair, convert, depth + 1) for pair in pairs), strict=True)
    new = replace(type_, parts=parts)
    if list(values) == names:
        return sql, new
    if type_.name == "row":
        return f"IF({sql} IS NOT NULL, CAST(ROW({', '.join(values)}) AS {new.sql}))", new
    if type_.name == "array":
        return f"transform({sql}, {names[0]} -> {values[0]})", new
    both = f"({', '.join(names)})"
    keyed = f"transform_keys({sql}, {both} -> {values[0]})"
    return f"transform_values({keyed}, {both} -> {values[1]})", new


def select_list(columns: tuple[Type, ...], convert: Conversion) -> str | None:
    """Return a SELECT's list that converts the columns, or None if none needs it."""
    names = [quoted(each.label) for each in columns]
    values = [converted(*pair, convert)[0] for pair in zip(names, columns, strict=True)]
    listed = (v if v == name else f"{v} AS {name}" for v, name in zip(values, names, strict=True))
    return None if values == names else ", ".join(listed)
