"""Read a result's fields: their tags, their types, and the rows of their nests."""

from collections.abc import Mapping, Sequence
from datetime import date, datetime
from decimal import Decimal
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from dagster_malloy_warehouses.samples import SAMPLE_ITEMS
from malloy_core.compile.types import Field

Row = Mapping[str, Any]
Tags = Mapping[str, Any]

MAX_DEPTH = 20
"""How many levels of lists and records are shown."""
_TYPES: dict[type, str] = {
    int: "number",
    float: "number",
    Decimal: "number",
    date: "date",
    datetime: "timestamp",
    dict: "record",
}


class Rows(Struct, frozen=True):
    """A result or a nest. `total` is None if a nest has more rows than were sampled."""

    fields: Sequence[Field]
    tags: Tags
    rows: Sequence[Row]
    total: int | None
    outline: Sequence[Row] = ()
    series: int = 0
    """See `Sample.outline` and `Sample.series`."""


def nested(field: Field, row: Row) -> Rows:
    value = row.get(field.name) or []
    items = [item or {} for item in (value if isinstance(value, list) else [value])]
    total = len(items) if len(items) <= SAMPLE_ITEMS else None
    return Rows(field.fields, field.tags, items[:SAMPLE_ITEMS], total)


def is_nest(field: Field) -> bool:
    return bool(field.fields) and field.dimensions <= 1


def is_number(field: Field) -> bool:
    return field.type == "number" and not field.dimensions


def is_time(field: Field) -> bool:
    return field.type in ("date", "timestamp", "timestamptz") and not field.dimensions


def label(field: Field) -> str:
    return tag_text(field.tags, "label") or field.name


def tag(tags: Tags, *path: str) -> Any:
    """Return a tag's value or None. The path `"x", "limit"` reads `# x { limit=5 }`."""
    found: Any = tags
    for name in path:
        found = found.get(name) if isinstance(found, Mapping) else None
    return found.get("=", True) if isinstance(found, dict) else found


def has(tags: Tags, *names: str) -> bool:
    """Whether any of these tags is set, and not removed with `# -name`."""
    return any(tags.get(name, False) is not False for name in names)


def is_true(tags: Tags, name: str) -> bool:
    return tag(tags, name) in (True, "true")


def tag_text(tags: Tags, *path: str) -> str:
    value = tag(tags, *path)
    return "" if value is None or isinstance(value, bool | list) else str(value)


def tag_count(tags: Tags, *path: str) -> int | None:
    text = tag_text(tags, *path).removesuffix(".0")
    return int(text) if text.isdecimal() and len(text) < 20 else None


def shown(fields: Sequence[Field], rows: Sequence[Row], depth: int = 0) -> tuple[Field, ...]:
    """Return the fields that are not hidden. Unknown types are inferred from the values."""
    if not fields:
        names = dict.fromkeys(name for row in rows for name in row)
        fields = [Field(str(name), "unknown") for name in names]
    return tuple(
        _described(field, rows, depth, may_measure=index > 0 or len(rows) == 1)
        for index, field in enumerate(fields)
        if not _is_hidden(field)
    )


def _is_hidden(field: Field) -> bool:
    return has(field.tags, "hidden") or (bool(field.fields) and all(map(_is_hidden, field.fields)))


def _type_of(value: Any, depth: int) -> str:
    if isinstance(value, dict) and (
        depth >= MAX_DEPTH or not all(isinstance(k, str) for k in value)
    ):
        return "unknown"  # Shown as text in one cell.
    return _TYPES.get(type(value), "unknown")


def _described(field: Field, rows: Sequence[Row], depth: int, *, may_measure: bool) -> Field:
    if field.type not in ("unknown", "record") or field.dimensions > 1:
        return field
    values = [value for row in rows if (value := row.get(field.name)) is not None]
    listed = any(isinstance(value, list) for value in values)
    items = [item for value in values for item in (value if isinstance(value, list) else [value])]
    items = [item for item in items if item is not None]
    types = {_type_of(item, depth) for item in items}
    if types == {"record"} or (field.type == "record" and not types):
        return replace(field, type="record", fields=shown(field.fields, items, depth + 1))
    kind = types.pop() if len(types) == 1 and not listed else "unknown"
    measure = field.measure or (kind == "number" and may_measure)
    return replace(field, type=kind, fields=(), measure=measure)
